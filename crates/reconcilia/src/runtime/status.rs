//! Writes the status: the author's part and the runtime's conditions, in one write that is sent only on a change.

use std::sync::{Arc, OnceLock, atomic::Ordering::SeqCst};

use anyhow::anyhow;
use serde_json::{Value, json};

use super::{
    conditions::{Authored, Verdict, compose, status_of, timestamp},
    context::PassContext,
    effects::Effects,
    schedule::Done,
    state::PrimaryState,
};
use crate::{
    apply::StatusChange,
    cluster::{ApiError, Cause},
    failure::{Failure, When},
    json::{digest_of, merge_patch, same},
    object::Object,
    plan::has_null_fields,
};

pub(super) async fn write_status(
    cx: &PassContext,
    state: &mut PrimaryState,
    mut effects: Effects,
    mut verdict: Option<Verdict<'_>>,
) -> anyhow::Result<()> {
    let (controller, primary) = (&cx.controller, &cx.pass.primary);
    let generation = cx.object().generation.filter(|_| controller.keeps_status());
    if let Some(name) = controller.settings.condition.as_ref().filter(|_| generation.is_some()) {
        effects.conditions.extend(verdict.take().and_then(|verdict| verdict.as_condition(name)));
    }
    if verdict.zip(generation).is_none() && effects.status.is_empty() && effects.conditions.is_empty() {
        return Ok(());
    }
    let edits: Vec<_> = effects
        .status
        .into_iter()
        .collect::<Result<_, _>>()
        .map_err(|why| anyhow!("the status does not serialise: {why}"))?;
    state.typed_conditions.note_attempt(&edits);
    let removable = state.typed_conditions.removable();
    let authored = Authored {
        edits: &edits,
        conditions: &effects.conditions,
        removable,
        reserved: &controller.shared.own_conditions,
    };
    let now = timestamp(controller.shared.environment());
    let composed = |old: &Value, now: &str| compose(old, &authored, verdict, generation, now);
    let kind = controller.kind();
    // Only an author's edit brings a null, or removes one.
    let has_nulls = || {
        let latest = status_of(&cx.inbox().latest());
        has_null_fields(&latest) || has_null_fields(&composed(&latest, &now))
    };
    let schema = match !edits.is_empty() && !kind.is_built_in() && has_nulls() {
        true => Box::pin(controller.shared.clusters.home().schema(kind)).await?,
        false => Arc::default(),
    };
    let status_of = |object: &Object| schema.drop_absent_in_status(status_of(object));
    let wanted = |old: &Value, now: &str| schema.drop_absent_in_status(composed(old, now));
    let fingerprint = |old: &Value| digest_of(json!([old, wanted(old, "")]));
    let found_as_wanted = OnceLock::new();
    let patch = |object: &Object| {
        if has_passed_on(cx, object) {
            return None;
        }
        let old = status_of(object);
        let new = wanted(&old, &now);
        if same(&old, &new) {
            found_as_wanted.get_or_init(|| old);
            return None;
        }
        if state.futile_status.as_ref().is_some_and(|futile| *futile == fingerprint(&old)) {
            return None;
        }
        // A merge patch cannot carry a null as a value.
        if has_null_fields(&new) {
            Some(StatusChange::Whole(new))
        } else {
            merge_patch(&old, &new).map(StatusChange::Patch)
        }
    };
    let has_no_subresource = |error: &ApiError| matches!(error.cause, Cause::NotServed | Cause::NotFound);
    let stored = match primary.edit_status(patch).await {
        Err(error) if error.downcast_ref().is_some_and(has_no_subresource) => primary.refresh().await?,
        stored => stored?,
    };
    // The last state that `patch` was asked about needed none, so there is nothing to compare again.
    if let Some(stored) = found_as_wanted.get() {
        state.futile_status = None;
        state.typed_conditions.note_written(&edits, stored);
        return Ok(());
    }
    let Some(stored) = stored.map(|stored| status_of(&stored)) else { return Ok(()) };
    // What the server prunes or rewrites would differ in every pass.
    let still_wanted = wanted(&stored, &now);
    let rest = merge_patch(&stored, &still_wanted);
    state.futile_status = (!same(&stored, &still_wanted)).then(|| fingerprint(&stored));
    state.typed_conditions.note_written(&edits, &stored);
    if let Some(Value::Object(rest)) = rest
        && !controller.told_of_pruning.swap(true, SeqCst)
    {
        let (fields, kind) = (Vec::from_iter(rest.keys().cloned()).join(", "), controller.kind().resource());
        let message =
            format!("the installed CRD {kind} does not keep status {fields} as written; apply the output of `crds`");
        cx.warn("StatusPruned", &message);
    }
    Ok(())
}

/// Whether a primary has left our scope during the job, and another instance speaks for it.
///
/// That one would not notice a status of ours, and so would leave it standing.
fn has_passed_on(cx: &PassContext, now: &Object) -> bool {
    let (primaries, known) = (&cx.controller.primaries, cx.inbox().after_own_writes(cx.object()));
    now.version != known.version
        && !primaries.is_held_by_us(now)
        && !primaries.admit(now)
        && (primaries.finalizer.other_holder(&now.meta()).is_some() || status_of(now) != status_of(&known))
}

/// Reports a failure in the log, an Event and the status, unless it only means that the work must start over.
pub(super) async fn report_failure(
    cx: &PassContext,
    state: &mut PrimaryState,
    effects: Effects,
    failure: &Failure,
    reason: &str,
) -> Done {
    if failure.when == When::Stale {
        tracing::debug!("starting over: {}", failure.message);
        return Done::retry(When::Stale);
    }
    cx.warn(reason, &failure.message);
    match write_status(cx, state, effects, Some(Verdict::Failed(failure))).await {
        Ok(()) => Done::retry(failure.when),
        Err(error) => {
            tracing::warn!("{}", cx.pass.failure(&error).message);
            Done::retry(failure.when.min(When::Backoff))
        }
    }
}

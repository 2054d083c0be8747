//! Deletes an object whose immutable field differs, and puts it back if its successor cannot be made.

use std::sync::Arc;

use anyhow::anyhow;
use serde_json::json;

use super::{applier::CONFLICT_TRIES, history::Predecessor, pass::Pass, removal::remove_object};
use crate::{
    cluster::ApiError,
    failure::{Retry, shorten},
    object::Object,
    plan::{Action, DeleteOptions, Operation, Progress, REFUSED, Refused, Target, deletion, has_finished, put_back},
};

/// How often a create may fail for what could be a passing reason, before the old object is put back.
const CREATE_TRIES: u32 = 3;

/// Deletes the object if its node allows that, and otherwise returns `refusal` with the way out.
pub(super) async fn make_way(
    pass: &Pass,
    target: &Target<'_>,
    live: &Arc<Object>,
    refusal: anyhow::Error,
) -> anyhow::Result<Progress> {
    let propagation = deletion(target, &live.value()).map_err(|advice| refusal.context(advice))?;
    if pass.inbox().is_ending() || pass.inbox().retains() {
        return Err(Retry::stale("the primary changed"));
    }
    tracing::info!(node = target.marker.node, "an immutable field of {} changed", target.address);
    let predecessor = Predecessor { object: live.clone(), failed_creates: 0 };
    pass.inbox().histories.edit(&target.address, |history| history.predecessor = Some(predecessor));
    remove_object(pass, &target.as_owned(live), DeleteOptions { propagation, ..DeleteOptions::default() }).await
}

/// Takes note that the successor was not created, and returns the old object if it is time to put that back.
pub(super) fn give_up(pass: &Pass, target: &Target, error: &ApiError) -> Option<Arc<Object>> {
    let old = pass.inbox().histories.find(&target.address, |history| {
        let predecessor = history.predecessor.as_mut().filter(|_| !error.is_outdated())?;
        predecessor.failed_creates += 1;
        (error.is_final() || predecessor.failed_creates >= CREATE_TRIES).then(|| predecessor.object.clone())
    })?;
    // Work that has ended would run again.
    (!has_finished(&target.address.kind, &old.value())).then_some(old)
}

pub(super) fn restoration(pass: &Pass, target: &Target, old: &Object, error: &ApiError) -> Action {
    let refused =
        Refused { desired: fingerprint(pass, target), cause: shorten(&pass.secrets.scrub(error.to_string()), 500) };
    let mut body = put_back(&target.address.kind, old.value(), &refused);
    // Its old signature is for its old uid.
    if target.marker.signed.is_some() {
        target.marker.stamp(target.identity, &mut body);
    }
    target.action(Operation::Create { body, by_apply: false })
}

/// A create makes every field ours. This gives each back to the manager who had it.
pub(super) async fn return_of_fields(
    pass: &Pass,
    target: &Target<'_>,
    old: &Object,
    mut restored: Arc<Object>,
) -> anyhow::Result<()> {
    let patch = json!({"metadata": {"managedFields": old.value()["metadata"]["managedFields"]}});
    // A controller writes the status of a new object at once.
    for _ in 0..CONFLICT_TRIES {
        let action = target.action(Operation::Mark { live: restored.clone(), patch: patch.clone() });
        if pass.applier.try_on(&target.as_owned(&restored), &action).await?.is_some() {
            break;
        }
        let Some(now) = pass.owned().refresh(&target.address).await?.filter(|now| now.uid == restored.uid) else {
            break;
        };
        restored = now;
    }
    Ok(())
}

/// Fails if the object was put back for the state that is still desired. If that has changed, it returns the action
/// that takes the note off.
pub(super) fn check_not_put_back(pass: &Pass, target: &Target, live: &Arc<Object>) -> anyhow::Result<Option<Action>> {
    match Refused::read(&live.meta()) {
        Some(refused) if refused.desired == fingerprint(pass, target) => Err(Retry::never(anyhow!(
            "{} was put back as it was, until its desired state changes or its annotation {REFUSED} is removed: {}",
            target.address,
            refused.cause
        ))),
        Some(_) => {
            let patch = json!({"metadata": {"annotations": {REFUSED: null}}});
            Ok(Some(target.action(Operation::Mark { live: live.clone(), patch })))
        }
        None => Ok(None),
    }
}

/// A Secret's hash leaves out its values, so there any change to the primary's spec counts as one to the desired state.
fn fingerprint(pass: &Pass, target: &Target) -> String {
    match pass.primary.at_start.generation.filter(|_| target.address.kind.is_secret()) {
        Some(generation) => format!("{}.{generation}", target.hash()),
        None => target.hash(),
    }
}

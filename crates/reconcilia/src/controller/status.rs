//! The status: the author's part and the runtime's conditions, in one write that is sent only on a change.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use serde_json::{Value, json};

use super::{
    outcome::{AuthorStatus, Condition, Effects},
    visit::Visit,
};
use crate::{
    failure::{Failure, When},
    json::{digest_of, drop_nulls, items, merge_patch},
    object::Object,
};

/// What the runtime has to say of a primary.
#[derive(Debug, Clone, Copy)]
pub(super) enum Phase<'a> {
    Ready,
    Waiting(&'a str),
    Failed(&'a Failure),
    Paused,
    Terminating(&'a str),
}

const OURS: [&str; 4] = ["Ready", "Reconciling", "Stalled", "Paused"];

impl Phase<'_> {
    /// As kstatus has it, `Reconciling` and `Stalled` are there only while true.
    fn conditions(self) -> Vec<Condition> {
        let (reason, message, abnormal) = match self {
            Self::Ready => ("Reconciled", "", None),
            Self::Waiting(why) => ("Waiting", why, Some("Reconciling")),
            Self::Failed(Failure { message, when: When::Never }) => ("Failed", &**message, Some("Stalled")),
            Self::Failed(failure) => ("Failed", &*failure.message, Some("Reconciling")),
            Self::Terminating(why) => ("Terminating", why, Some("Reconciling")),
            Self::Paused => ("Paused", "reconcilia.dev/paused is true", Some("Paused")),
        };
        let condition =
            |name: &str, holds| Condition { name: name.into(), holds, reason: reason.into(), message: message.into() };
        let ready = (!matches!(self, Self::Paused)).then(|| condition("Ready", abnormal.is_none()));
        ready.into_iter().chain(abnormal.map(|name| condition(name, true))).collect()
    }
}

pub(super) fn now(environment: &crate::environment::Environment) -> String {
    format!("{:.0}", environment.now())
}

pub(super) fn shorten(text: &str, most: usize) -> String {
    if text.len() <= most { text.into() } else { format!("{}…", &text[..text.floor_char_boundary(most)]) }
}

/// What a handler has to say of a primary.
#[derive(Default)]
struct Said {
    status: Option<AuthorStatus>,
    conditions: Vec<Condition>,
}

/// The status that `old` becomes. `generation` is the one that the handler saw, and is set only for our own kinds.
fn compose(old: &Value, said: &Said, phase: Option<Phase>, generation: Option<i64>, now: &str) -> Value {
    let mut status = old.as_object().cloned().unwrap_or_default();
    let mut conditions = items(&old["conditions"]).to_vec();
    let mut updates = Vec::new();
    if let Some(AuthorStatus { fields: Value::Object(fields), known }) = &said.status {
        let known = known.map(|known| known(old)).unwrap_or_default();
        let is_ours = |name: &str| name == "conditions" || name == "observedGeneration" && generation.is_some();
        status.retain(|name, _| is_ours(name) || known.get(name).is_none());
        status.extend(fields.clone().into_iter().filter(|(name, _)| !is_ours(name)));
        updates.extend(
            fields.get("conditions").map(items).unwrap_or_default().iter().filter(|new| new.is_object()).cloned(),
        );
    }
    let written = |condition: &Condition| {
        let Condition { name, holds, reason, message } = condition;
        let (status, message) = (if *holds { "True" } else { "False" }, shorten(message, 4000));
        json!({"type": name, "status": status, "reason": reason, "message": message, "observedGeneration": generation})
    };
    updates.extend(said.conditions.iter().map(written));
    let is_reserved = |condition: &Value| OURS.iter().any(|name| condition["type"] == *name);
    updates.retain(|condition| generation.is_none() || !is_reserved(condition));
    if let Some(phase) = phase.filter(|_| generation.is_some()) {
        let ours = phase.conditions();
        if !matches!(phase, Phase::Paused) {
            conditions.retain(|old| !is_reserved(old) || ours.iter().any(|new| old["type"] == new.name));
            status.insert("observedGeneration".into(), json!(generation));
        }
        updates.extend(ours.iter().map(written));
    }
    for mut new in updates {
        let position = conditions.iter().position(|old| old["type"] == new["type"]);
        let unchanged = position.map(|position| &conditions[position]).filter(|old| old["status"] == new["status"]);
        new["lastTransitionTime"] =
            unchanged.and_then(|old| old.get("lastTransitionTime")).cloned().unwrap_or(json!(now));
        match position {
            Some(position) => conditions[position] = new,
            None => conditions.push(new),
        }
    }
    if !conditions.is_empty() {
        status.insert("conditions".into(), conditions.into());
    }
    let mut status = Value::Object(status);
    drop_nulls(&mut status);
    status
}

pub(super) fn status_of(object: &Object) -> Value {
    #[derive(Default, serde::Deserialize)]
    struct WithStatus {
        status: Option<serde_json::Map<String, Value>>,
    }
    let mut status = Value::Object(object.part::<WithStatus>().status.unwrap_or_default());
    drop_nulls(&mut status);
    status
}

impl Visit {
    pub(super) async fn write_status(&self, effects: Effects, phase: Option<Phase<'_>>) -> anyhow::Result<()> {
        let (controller, primary) = (&self.controller, &self.life.primary);
        let generation = self.generation.filter(|_| controller.keeps_status);
        if phase.zip(generation).is_none() && effects.status.is_none() && effects.conditions.is_empty() {
            return Ok(());
        }
        let status = effects.status.transpose().context("the status does not serialise")?;
        let said = Said { status, conditions: effects.conditions };
        let (wanted, now) =
            (|old: &Value, now: &str| compose(old, &said, phase, generation, now), now(controller.environment()));
        let fingerprint = |old: &Value| digest_of(json!([old, wanted(old, "")]));
        let futile = self.life.notes.lock().futile_status.clone();
        let patch = |object: &Object, _: &_| {
            let old = status_of(object);
            let patch = merge_patch(&old, &wanted(&old, &now))?;
            (futile.as_ref().is_none_or(|futile| *futile != fingerprint(&old))).then(|| json!({"status": patch}))
        };
        let stored = match primary.edit_status(patch).await {
            Err(error) if error.is_not_served() || matches!(error.cause, crate::cluster::Cause::NotFound) => {
                primary.refresh().await?
            }
            stored => stored?,
        };
        let Some(stored) = stored.map(|stored| status_of(&stored)) else { return Ok(()) };
        // What the server prunes or rewrites would differ in every pass.
        let rest = merge_patch(&stored, &wanted(&stored, &now));
        self.life.notes.lock().futile_status = rest.as_ref().map(|_| fingerprint(&stored));
        if let Some(Value::Object(rest)) = rest
            && !controller.told_of_pruning.swap(true, SeqCst)
        {
            let (fields, kind) = (Vec::from_iter(rest.keys().cloned()).join(", "), controller.kind().resource());
            let message = format!(
                "the installed CRD {kind} does not keep status {fields} as written; apply the output of `crds`"
            );
            controller.warn(&self.life, "StatusPruned", &message);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(status: &Value) -> Vec<String> {
        let line = |c: &Value| format!("{} {} {}", c["type"], c["status"], c["lastTransitionTime"]).replace('"', "");
        items(&status["conditions"]).iter().map(line).collect()
    }

    #[test]
    fn transition_times_move_only_on_a_transition() {
        let failure = Failure { message: "b".into(), when: When::Never };
        let step = |old: &Value, phase, now| compose(old, &Said::default(), Some(phase), Some(1), now);
        let waiting = step(&json!({"conditions": [{"type": "Theirs", "status": "True"}]}), Phase::Waiting("a"), "t1");
        let stalled = step(&waiting, Phase::Failed(&failure), "t2");
        assert_eq!(summary(&stalled), ["Theirs True null", "Ready False t1", "Stalled True t2"]);
        let ready = step(&stalled, Phase::Ready, "t3");
        assert_eq!(summary(&ready), ["Theirs True null", "Ready True t3"]);
        assert_eq!(step(&ready, Phase::Ready, "t4"), ready);
        assert_eq!(summary(&step(&ready, Phase::Paused, "t5"))[1..], ["Ready True t3", "Paused True t5"]);
    }

    #[test]
    fn a_field_that_the_author_stops_setting_goes_and_a_strangers_stays() {
        let status = AuthorStatus { fields: json!({"a": 2}), known: Some(|_| json!({"a": 1, "b": 1})) };
        let said = Said { status: Some(status), ..Said::default() };
        let new = compose(&json!({"a": 1, "b": 1, "theirs": 1}), &said, Some(Phase::Ready), None, "t");
        assert_eq!(new, json!({"a": 2, "theirs": 1}));
    }
}

//! Works out a primary's status from the old one, the author's part and the runtime's conditions.

use serde_json::{Value, json};

use super::effects::{AuthorStatus, Condition};
use crate::{
    environment::Environment,
    failure::{Failure, When},
    json::{drop_nulls, items},
    object::Object,
};

/// What the runtime has to say of a primary.
#[derive(Debug, Clone, Copy)]
pub(super) enum Verdict<'a> {
    Ready,
    Waiting(&'a str),
    Failed(&'a Failure),
    Paused,
    Terminating(&'a str),
}

const OURS: [&str; 4] = ["Ready", "Reconciling", "Stalled", "Paused"];

impl Verdict<'_> {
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

/// The date as a condition or an Event holds it.
pub(super) fn timestamp(environment: &Environment) -> String {
    format!("{:.0}", environment.now())
}

pub(super) fn shorten(text: &str, most: usize) -> String {
    if text.len() <= most { text.into() } else { format!("{}…", &text[..text.floor_char_boundary(most)]) }
}

/// What a handler has to say of a primary.
#[derive(Default)]
pub(super) struct Authored {
    pub status: Option<AuthorStatus>,
    pub conditions: Vec<Condition>,
}

/// The status that `old` becomes. `generation` is the one that the handler saw, and is set only for our own kinds.
pub(super) fn compose(
    old: &Value,
    authored: &Authored,
    verdict: Option<Verdict>,
    generation: Option<i64>,
    now: &str,
) -> Value {
    let mut status = old.as_object().cloned().unwrap_or_default();
    let mut conditions = items(&old["conditions"]).to_vec();
    let mut updates = Vec::new();
    if let Some(AuthorStatus { fields: Value::Object(fields), known }) = &authored.status {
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
    updates.extend(authored.conditions.iter().map(written));
    let is_reserved = |condition: &Value| OURS.iter().any(|name| condition["type"] == *name);
    updates.retain(|condition| generation.is_none() || !is_reserved(condition));
    if let Some(verdict) = verdict.filter(|_| generation.is_some()) {
        let ours = verdict.conditions();
        if !matches!(verdict, Verdict::Paused) {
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

pub(crate) fn status_of(object: &Object) -> Value {
    #[derive(Default, serde::Deserialize)]
    struct WithStatus {
        status: Option<serde_json::Map<String, Value>>,
    }
    let mut status = Value::Object(object.part::<WithStatus>().status.unwrap_or_default());
    drop_nulls(&mut status);
    status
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
        let step = |old: &Value, verdict, now| compose(old, &Authored::default(), Some(verdict), Some(1), now);
        let waiting = step(&json!({"conditions": [{"type": "Theirs", "status": "True"}]}), Verdict::Waiting("a"), "t1");
        let stalled = step(&waiting, Verdict::Failed(&failure), "t2");
        assert_eq!(summary(&stalled), ["Theirs True null", "Ready False t1", "Stalled True t2"]);
        let ready = step(&stalled, Verdict::Ready, "t3");
        assert_eq!(summary(&ready), ["Theirs True null", "Ready True t3"]);
        assert_eq!(step(&ready, Verdict::Ready, "t4"), ready);
        assert_eq!(summary(&step(&ready, Verdict::Paused, "t5"))[1..], ["Ready True t3", "Paused True t5"]);
    }

    #[test]
    fn a_field_that_the_author_stops_setting_goes_and_a_strangers_stays() {
        let status = AuthorStatus { fields: json!({"a": 2}), known: Some(|_| json!({"a": 1, "b": 1})) };
        let authored = Authored { status: Some(status), ..Authored::default() };
        let new = compose(&json!({"a": 1, "b": 1, "theirs": 1}), &authored, Some(Verdict::Ready), None, "t");
        assert_eq!(new, json!({"a": 2, "theirs": 1}));
    }
}

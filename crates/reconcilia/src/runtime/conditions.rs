//! Works out a primary's status from the old one, the author's part and the runtime's conditions.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    effects::Condition,
    status_edit::{Reach, StatusEdit, edited, name_of, set_condition},
};
use crate::{
    environment::Environment,
    failure::{Failure, When, shorten},
    json::items,
    object::Object,
};

/// What the runtime has to say of a primary.
#[derive(Debug, Clone, Copy)]
pub(super) enum Verdict<'a> {
    Ready,
    /// It is ready, and another owner of one of its objects desires other content.
    Disputed(&'a str),
    Waiting(&'a str),
    Failed(&'a Failure),
    Paused,
    Terminating(&'a str),
}

/// A condition's message is cut after so many bytes, and then gets an ellipsis.
pub(crate) const LONGEST_MESSAGE: usize = 4000;

impl Verdict<'_> {
    /// As kstatus has it, `Reconciling` and `Stalled` are there only while true.
    fn conditions(self) -> Vec<Condition> {
        let (reason, message, abnormal) = match self {
            Self::Ready => ("Reconciled", "", None),
            Self::Disputed(why) => ("Conflict", why, None),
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

    /// What `Ready` would say, under another name.
    pub fn as_condition(self, name: &str) -> Option<Condition> {
        let ready = self.conditions().into_iter().find(|condition| condition.name == "Ready")?;
        Some(Condition { name: name.into(), ..ready })
    }
}

/// The date as a condition or an Event holds it.
pub(super) fn timestamp(environment: &Environment) -> String {
    format!("{:.0}", environment.now())
}

/// What a handler has to say of a primary.
#[derive(Default)]
pub(super) struct Authored<'a> {
    pub edits: &'a [StatusEdit],
    pub conditions: &'a [Condition],
    /// The only conditions that a replacement of the status may remove, if it may not remove all.
    pub removable: Option<&'a BTreeSet<String>>,
    /// The conditions in which reconcilers report. No edit removes them.
    pub reserved: &'a [String],
}

/// The status that `old` becomes. `generation` is the one that the handler saw, and is set only for our own kinds.
pub(super) fn compose(
    old: &Value,
    authored: &Authored,
    verdict: Option<Verdict>,
    generation: Option<i64>,
    now: &str,
) -> Value {
    let reach = Reach { keeps_status: generation.is_some(), removable: authored.removable };
    let mut status = edited(old, authored.edits, reach);
    let mut conditions = items(&status["conditions"]).to_vec();
    let is_lost = |old: &&Value| {
        authored.reserved.iter().any(|name| old["type"] == *name)
            && !conditions.iter().any(|it| it["type"] == old["type"])
    };
    let lost = Vec::from_iter(items(&old["conditions"]).iter().filter(is_lost).cloned());
    conditions.extend(lost);
    let mut updates = Vec::from_iter(authored.conditions.iter().filter(|new| reach.has_condition(&new.name)).cloned());
    if let Some(verdict) = verdict.filter(|_| generation.is_some()) {
        let ours = verdict.conditions();
        if !matches!(verdict, Verdict::Paused) {
            conditions
                .retain(|old| reach.has_condition(name_of(old)) || ours.iter().any(|new| old["type"] == new.name));
            status["observedGeneration"] = json!(generation);
        }
        updates.extend(ours);
    }
    for Condition { name, holds, reason, message } in updates {
        let (status, message) = (if holds { "True" } else { "False" }, shorten(&message, LONGEST_MESSAGE));
        let mut new = json!({"type": name, "status": status, "reason": reason, "message": message});
        generation.into_iter().for_each(|generation| new["observedGeneration"] = json!(generation));
        set_condition(&mut conditions, new);
    }
    if !conditions.is_empty() {
        status["conditions"] = continued(items(&old["conditions"]), conditions, now).into();
    }
    status
}

/// Gives each condition its old place, and its old transition time unless its status has changed.
fn continued(old: &[Value], mut conditions: Vec<Value>, now: &str) -> Vec<Value> {
    for new in conditions.iter_mut().filter(|new| new.is_object() && !old.contains(new)) {
        let unchanged = old.iter().find(|old| old["type"] == new["type"] && old["status"] == new["status"]);
        new["lastTransitionTime"] =
            unchanged.and_then(|old| old.get("lastTransitionTime")).cloned().unwrap_or(json!(now));
    }
    conditions.sort_by_key(|new| old.iter().position(|old| old["type"] == new["type"]).unwrap_or(old.len()));
    conditions
}

pub(super) fn status_of(object: &Object) -> Value {
    #[derive(Default, serde::Deserialize)]
    struct WithStatus {
        status: Option<serde_json::Map<String, Value>>,
    }
    Value::Object(object.part::<WithStatus>().status.unwrap_or_default())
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
        let edits = [StatusEdit::Replace { fields: json!({"a": 2}), round_trip: |_| Some(json!({"a": 1, "b": 1})) }];
        let authored = Authored { edits: &edits, ..Authored::default() };
        let new = compose(&json!({"a": 1, "b": 1, "theirs": 1}), &authored, Some(Verdict::Ready), None, "t");
        assert_eq!(new, json!({"a": 2, "theirs": 1}));
    }

    #[test]
    fn a_replacement_leaves_another_reconcilers_condition() {
        let edits = [StatusEdit::Replace { fields: json!({"conditions": []}), round_trip: |all| Some(all.clone()) }];
        let authored = Authored { edits: &edits, reserved: &["BackupReady".into()], ..Authored::default() };
        let old = json!({"conditions": [{"type": "BackupReady", "status": "True"}, {"type": "Old", "status": "True"}]});
        let new = compose(&old, &authored, Some(Verdict::Ready), Some(1), "t");
        assert_eq!(summary(&new), ["BackupReady True null", "Ready True t"]);
    }

    #[test]
    fn a_replacement_leaves_a_condition_of_the_same_outcome_as_it_was() {
        let edits = [StatusEdit::Replace { fields: json!({"conditions": []}), round_trip: |all| Some(all.clone()) }];
        let conditions = [Condition { name: "Own".into(), holds: true, reason: "A".into(), message: "b".into() }];
        let authored = Authored { edits: &edits, conditions: &conditions, ..Authored::default() };
        let first = compose(&json!({}), &authored, Some(Verdict::Ready), Some(1), "t1");
        assert_eq!(compose(&first, &authored, Some(Verdict::Ready), Some(1), "t2"), first);
    }
}

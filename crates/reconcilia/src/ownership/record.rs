//! What nodes and timers record on their primary, and the annotations by which a user asks them to act again.
//!
//! Each sort of record has an annotation, which holds a JSON map by name. docs/ownership.md gives the formats. Anyone
//! who can edit the primary can edit a record, so none authorises a write to another object.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::identity::Identity;
use crate::object::{Key, Meta};

/// The annotation that holds one sort of record.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Ledger {
    Runs,
    Held,
    Operations,
    Generated,
    Ticks,
    Ignored,
}

pub(crate) trait Record: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    const LEDGER: Ledger;
}

impl Ledger {
    const ALL: [Self; 6] = [Self::Runs, Self::Held, Self::Operations, Self::Generated, Self::Ticks, Self::Ignored];

    fn purpose(self) -> &'static str {
        match self {
            Self::Runs => "keyed-runs",
            Self::Held => "held",
            Self::Operations => "operations",
            Self::Generated => "generated",
            Self::Ticks => "ticks",
            Self::Ignored => "ignored",
        }
    }

    pub fn has_purpose(purpose: &str) -> bool {
        Self::ALL.iter().any(|ledger| ledger.purpose() == purpose)
    }

    /// Whether two states of a primary differ in a record or in a request.
    pub fn differ(identity: &Identity, a: &Meta, b: &Meta) -> bool {
        let is_watched = |name: &&String| {
            Request::is_named(name) || Self::ALL.iter().any(|ledger| **name == identity.key(ledger.purpose()))
        };
        let names = a.annotations.keys().chain(b.annotations.keys());
        names.filter(|name| a.annotation(name) != b.annotation(name)).any(|name| is_watched(&name))
    }

    fn damaged(self, identity: &Identity) -> String {
        format!("the annotation {} is damaged; mend it or remove it", identity.key(self.purpose()))
    }

    pub fn entries(self, identity: &Identity, meta: &Meta) -> anyhow::Result<BTreeMap<String, Value>> {
        let text = meta.annotation(&identity.key(self.purpose())).unwrap_or("{}");
        serde_json::from_str(text).with_context(|| self.damaged(identity))
    }

    pub fn read<T: Record>(identity: &Identity, meta: &Meta, name: &str) -> anyhow::Result<Option<T>> {
        let entry = T::LEDGER.entries(identity, meta)?.remove(name);
        entry.map(serde_json::from_value).transpose().with_context(|| T::LEDGER.damaged(identity))
    }

    /// The merge patch that makes `change` to the entries. There is none if they stay as they are, or are damaged.
    pub fn patch(
        self,
        identity: &Identity,
        meta: &Meta,
        change: impl FnOnce(&mut BTreeMap<String, Value>),
    ) -> Option<Value> {
        let old = self.entries(identity, meta).ok()?;
        let mut new = old.clone();
        change(&mut new);
        let text = (!new.is_empty()).then(|| json!(new).to_string());
        (new != old).then(|| json!({"metadata": {"annotations": {identity.key(self.purpose()): text}}}))
    }
}

/// What a user can ask of a node. Each new text in the annotation is one request, and taking it off is none.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Rerun,
    Rotate,
}

impl Request {
    fn prefix(self) -> &'static str {
        match self {
            Self::Rerun => "rerun.reconcilia.dev/",
            Self::Rotate => "rotate.reconcilia.dev/",
        }
    }

    pub fn is_named(annotation: &str) -> bool {
        [Self::Rerun, Self::Rotate].iter().any(|request| annotation.starts_with(request.prefix()))
    }

    pub fn annotation(self, node: &str) -> String {
        format!("{}{node}", self.prefix())
    }

    pub fn read(self, primary: &Meta, node: &str) -> Option<String> {
        primary.annotation(&self.annotation(node)).filter(|text| !text.is_empty()).map(str::to_owned)
    }
}

/// How far a [`Run`](crate::Run) has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RunState {
    /// It has not ended. It may not have begun.
    Running,
    /// The Job is complete, or the Pod has succeeded.
    Succeeded,
    /// It has ended in any other way.
    Failed,
    /// It was to run at most once, and vanished before its result was recorded.
    Unknown,
}

/// The latest run of a node that [`Workflow::run`](crate::Workflow::run) has declared. It outlasts its Job or Pod.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// What it runs for.
    pub key: String,
    /// How far it has come.
    pub state: RunState,
    /// The termination message of its last container to end, which that wrote to `/dev/termination-log`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
    /// What Kubernetes gives as the cause of its failure.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub failure: String,
    #[serde(default)]
    pub(crate) namespace: String,
    #[serde(default)]
    pub(crate) name: String,
    /// The last request to run again that has been met.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<String>,
    /// The one object that may start, if it runs at most once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uid: Option<String>,
    /// The `ttlSecondsAfterFinished` that is held back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ttl: Option<i64>,
}

impl Run {
    /// The namespace and the name of its Job or Pod.
    pub fn object(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

impl Record for Run {
    const LEDGER: Ledger = Ledger::Runs;
}

/// The progress of a node that [`Workflow::operation`](crate::Workflow::operation) has declared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// What it runs for. That stays as it is until it has finished or starts over.
    pub key: String,
    /// The step that it is at, unless it has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) results: BTreeMap<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<String>,
}

impl Operation {
    /// Whether this step has finished.
    pub fn has_done(&self, step: &str) -> bool {
        self.results.contains_key(step)
    }

    /// What a step gave to [`Step::done_with`](crate::Step::done_with). It is an error if the step has not finished.
    pub fn result<T: DeserializeOwned>(&self, step: &str) -> anyhow::Result<T> {
        let result = self.results.get(step).with_context(|| format!("the step {step:?} has not finished"))?;
        T::deserialize(result).with_context(|| format!("the result of the step {step:?} does not decode"))
    }
}

impl Record for Operation {
    const LEDGER: Ledger = Ledger::Operations;
}

/// The value that a node has last let through.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct HeldValue(pub Value);

impl Record for HeldValue {
    const LEDGER: Ledger = Ledger::Held;
}

/// That values have been generated for a Secret, which is named `NAMESPACE/NAME`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GeneratedKeys {
    pub keys: BTreeSet<String>,
    /// The last request for a rotation that has been met.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
}

impl Record for GeneratedKeys {
    const LEDGER: Ledger = Ledger::Generated;
}

/// By JSON pointer, the ignored fields of a StatefulSet that is being made again, which is named `NAMESPACE/NAME`.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct IgnoredValues(pub BTreeMap<String, Value>);

impl Record for IgnoredValues {
    const LEDGER: Ledger = Ledger::Ignored;
}

/// How far a timer that outlives the process has come.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct TickRecord {
    /// No tick is owed up to this time.
    pub through: Timestamp,
    /// When the last tick that succeeded was due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due: Option<Timestamp>,
}

impl Record for TickRecord {
    const LEDGER: Ledger = Ledger::Ticks;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity() -> Identity {
        Identity::new("op", "default")
    }

    fn meta(name: &str, text: &str) -> Meta {
        Meta { annotations: [(name.into(), text.into())].into(), ..Meta::default() }
    }

    fn round_trips<T: Record>(annotation: &str, stored: Value) {
        let record: T = Ledger::read(&identity(), &meta(annotation, &json!({"a": stored}).to_string()), "a")
            .unwrap()
            .expect(annotation);
        assert_eq!(json!(record), stored);
    }

    /// Clusters hold these annotations. They must read the same in every release.
    #[test]
    fn each_record_is_read_and_written_as_documented() {
        let run = json!({
            "key": "1", "state": "Failed", "output": "o", "failure": "f", "namespace": "n", "name": "j",
            "request": "r", "uid": "u", "ttl": 5,
        });
        round_trips::<Run>("keyed-runs.reconcilia.dev/op", run);
        round_trips::<HeldValue>("held.reconcilia.dev/op", Value::Null);
        let operation = json!({"key": "1", "step": "b", "results": {"a": null}, "request": "r"});
        round_trips::<Operation>("operations.reconcilia.dev/op", operation);
        round_trips::<GeneratedKeys>("generated.reconcilia.dev/op", json!({"keys": ["password"], "request": "r"}));
        round_trips::<IgnoredValues>("ignored.reconcilia.dev/op", json!({"/spec/replicas": 5}));
        let time = "2030-01-01T00:00:00Z";
        round_trips::<TickRecord>("ticks.reconcilia.dev/op", json!({"through": time, "due": time}));
    }

    #[test]
    fn a_damaged_record_is_an_error_and_is_left_as_it_is() {
        for text in ["[", r#"{"a": 7}"#] {
            let error = Ledger::read::<Run>(&identity(), &meta("keyed-runs.reconcilia.dev/op", text), "a").unwrap_err();
            assert!(error.to_string().contains("keyed-runs.reconcilia.dev/op is damaged"));
        }
        let damaged = meta("held.reconcilia.dev/op", "[");
        assert_eq!(Ledger::Held.patch(&identity(), &damaged, |all| _ = all.insert("a".into(), json!(1))), None);
    }
}

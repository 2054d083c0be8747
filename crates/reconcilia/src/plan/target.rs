//! One desired object, and the actions that take a live object there.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{anyhow, bail};
use serde_json::{Value, json};

use super::{
    action::{Action, Operation, Propagation},
    desired::{Desired, has_empties},
    fields::Fields,
    pointer::set_at,
    quirks::controlled_field,
    run::{TTL, has_ttl},
};
use crate::{
    json::{digest_of, items, remove_at},
    object::{Address, Key, Kind, Meta, Object},
    ownership::{Identity, MARKER, Marker, Owned, Reading, RecordedRun},
};

/// It gets the desired object and the live one.
type DriftTest = Box<dyn Fn(&Value, &Object) -> anyhow::Result<bool> + Send + Sync>;

/// The options of a node that makes Kubernetes objects.
#[derive(Default)]
pub(crate) struct ObjectRules {
    pub adopt: bool,
    pub create_only: bool,
    pub recreate: Recreate,
    pub foreground: bool,
    /// Whether the objects are left to the garbage collector when the primary goes.
    pub collected: bool,
    /// JSON pointers to the fields that are set only on creation.
    pub ignored: Vec<String>,
    /// JSON pointers to the lists and maps in which nobody else may have an entry.
    pub exclusive: Vec<String>,
    pub drift: Option<DriftTest>,
}

impl ObjectRules {
    /// Fails if the object may not be where it is desired. Without `targets`, any namespace is allowed.
    pub fn check_address(
        &self,
        address: &Address,
        owner: &Key,
        targets: Option<&BTreeSet<String>>,
    ) -> anyhow::Result<()> {
        address.key.check().map_err(|why| anyhow!("cannot make {address}: {why}"))?;
        let home = owner.namespace();
        match address.key.namespace() {
            None if address.kind.is_namespaced() => bail!("{address} needs a namespace, since its primary has none"),
            away if self.collected && home.is_some() && away != home => {
                bail!("{address} is left to the garbage collector, which cannot reach beyond the primary's namespace")
            }
            Some(away) if Some(away) != home && targets.is_some_and(|targets| !targets.contains(away)) => {
                bail!("cannot make {address}: {away} is not among this operator's target namespaces")
            }
            _ => Ok(()),
        }
    }

    pub fn propagation(&self) -> Propagation {
        if self.foreground { Propagation::Foreground } else { Propagation::Background }
    }
}

/// Whether an object is deleted and made again when no update can reach its desired state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Recreate {
    #[default]
    Never,
    UnlessDataIsLost,
    EvenIfDataIsLost,
}

/// By what right a primary may write to a live object.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ownership {
    Ours,
    /// It is marked for this other uid of our name. The server must first confirm that this primary exists.
    Namesakes(String),
    /// It has no marker, and a namesake has retained it or its node may adopt it.
    ToAdopt,
    /// It was ours until someone replaced it by a state without our marker.
    Replaced,
}

#[derive(Clone)]
pub(crate) struct Target<'a> {
    pub identity: &'a Identity,
    pub primary_kind: &'a Kind,
    pub rules: &'a ObjectRules,
    pub address: Address,
    pub desired: &'a Desired,
    pub marker: Marker,
    /// Whether it is a Job whose result the primary records.
    pub is_recorded_run: bool,
    pub may_create: bool,
}

impl Target<'_> {
    /// Both ways of creating fail on an existing object, so neither can touch a stranger's.
    ///
    /// `predecessor` is the object that was deleted to make way for this one.
    pub fn create(&self, predecessor: Option<&Value>) -> anyhow::Result<Action> {
        let mut body = self.successor(predecessor.unwrap_or(&Value::Null))?;
        // A POST costs the server half as much, but only an apply records that we hold a field that is dropped as empty.
        let may_be_dropped =
            |(name, value): (&String, &Value)| has_empties(value) && !(name == "metadata" && *value == json!({}));
        let by_apply = self.desired.body.as_object().into_iter().flatten().any(may_be_dropped);
        if by_apply {
            // No existing object has this version, so the apply can only create.
            body["metadata"]["resourceVersion"] = json!("1");
        }
        Ok(self.action(Operation::Create { body, by_apply }))
    }

    /// A create by POST, which accepts a list that has a key twice.
    pub fn post(&self, predecessor: Option<&Value>) -> anyhow::Result<Action> {
        let body = self.successor(predecessor.unwrap_or(&Value::Null))?;
        Ok(self.action(Operation::Create { body, by_apply: false }))
    }

    /// A new object as it is created, with the values that `old` has in the ignored fields.
    pub(super) fn successor(&self, old: &Value) -> anyhow::Result<Value> {
        let (mut body, fields) = (self.manifest()?, self.fields(old));
        for pointer in &self.rules.ignored {
            if let Some(place) = fields.place(pointer, &body) {
                set_at(&mut body, pointer, place.live.clone());
            }
        }
        if self.is_recorded_run {
            remove_at(&mut body, TTL);
        }
        Ok(body)
    }

    /// Fails unless the live object is this primary's, or may become so.
    ///
    /// `was_ours` says that this process has seen that very uid with our marker, which did not ask for retention.
    pub fn ownership(&self, live: &Meta, was_ours: bool) -> anyhow::Result<Ownership> {
        let (address, us) = (&self.address, &self.marker);
        let way_out = match us.stateful_set {
            Some(_) => "it may hold data, so choose another name, or have the operator `adopt` it",
            None => "delete it or choose another name",
        };
        match Marker::read(&address.kind, &address.key, live) {
            Reading::Marked(theirs) if theirs.operator != us.operator || theirs.owner.id != us.owner.id => {
                let (owner, operator) = (&theirs.owner.id, &theirs.operator);
                bail!("{address} exists and is owned by {owner} of operator {operator}; choose another name")
            }
            Reading::Marked(theirs) if theirs.owner.uid != us.owner.uid => Ok(Ownership::Namesakes(theirs.owner.uid)),
            Reading::Marked(_) => Ok(Ownership::Ours),
            Reading::Unreadable(why) => bail!("{address} {why}, so it is left alone; {way_out}"),
            Reading::Unmarked => {
                let authors = items(&self.desired.body["metadata"]["ownerReferences"]);
                let mut others = live.owner_references.iter().filter(|other| !us.is_owner(other));
                let is_desired = |uid: &str| authors.iter().any(|reference| reference["uid"] == uid);
                match others.find(|other| other.controller == Some(true) || !is_desired(&other.uid)) {
                    Some(other) => bail!("{address} exists and is owned by {} {}; {way_out}", other.kind, other.name),
                    None if was_ours && !us.retain && live.annotation(MARKER).is_none() => Ok(Ownership::Replaced),
                    None if self.rules.adopt || us.former(live).is_some() => Ok(Ownership::ToAdopt),
                    None => bail!("{address} exists and is not owned by this {}; {way_out}", us.owner.id.kind),
                }
            }
        }
    }

    /// Whether the live object is marked as retained, and is not to be.
    pub fn ends_retention(&self, live: &Meta) -> bool {
        let is_retained =
            || matches!(Marker::read(&self.address.kind, &self.address.key, live), Reading::Marked(it) if it.retain);
        !self.marker.retain && is_retained()
    }

    /// The live object with the marker that it is to have. Its [`ownership`](Self::ownership) must have been checked.
    pub fn as_owned(&self, live: &Arc<Object>) -> Owned {
        Owned { address: self.address.clone(), object: live.clone(), marker: self.marker.clone() }
    }

    /// The action that gives the live object our marker, labels and ownerReference, unless it has them.
    pub fn mark(&self, live: &Arc<Object>) -> Option<Action> {
        Action::mark(self.identity, &self.as_owned(live), Some(self.primary_kind))
    }

    /// Whether an object that has our marker as it should be has lost our labels or our ownerReference.
    pub fn is_stripped(&self, live: &Arc<Object>) -> bool {
        live.meta().annotation(MARKER) == Some(&self.marker.text()) && self.mark(live).is_some()
    }

    /// The action that gives a Job the TTL that was held back, unless it has it.
    pub fn start_ttl(&self, live: &Arc<Object>, value: &Value) -> Option<Action> {
        let ttl = self.desired.body.pointer(TTL).filter(|ttl| value.pointer(TTL) != Some(ttl))?;
        let is_set_once = self.rules.create_only || self.rules.ignored.iter().any(|pointer| pointer == TTL);
        let mut patch = Value::Null;
        set_at(&mut patch, TTL, ttl.clone());
        (!is_set_once || !has_ttl(value)).then(|| self.action(Operation::Mark { live: live.clone(), patch }))
    }

    /// What stands in for a Job that has run and is gone, so that those who read its node go on as before.
    pub fn finished_job(&self, run: &RecordedRun) -> anyhow::Result<Object> {
        let mut job = self.manifest()?;
        job["metadata"]["uid"] = json!(run.uid);
        job["status"] = match &run.failure {
            None => json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]}),
            Some(why) => json!({"conditions": [{"type": "Failed", "status": "True", "message": why}]}),
        };
        Ok(Object::parse(&job.to_string())?)
    }

    pub fn action(&self, operation: Operation) -> Action {
        Action { address: self.address.clone(), operation }
    }

    pub(super) fn fields<'a>(&'a self, live: &'a Value) -> Fields<'a> {
        Fields::of(live, &self.identity.manager(), self.address.kind.api_version())
    }

    /// The whole desired object, with our marker.
    pub(super) fn manifest(&self) -> anyhow::Result<Value> {
        let mut body = self.desired.manifest(&self.address.kind, &self.hash());
        self.marker.stamp(self.identity, &mut body);
        if self.marker.wants_reference() || body["metadata"]["ownerReferences"].is_array() {
            let references = &mut body["metadata"]["ownerReferences"];
            let authors: Option<Vec<_>> = serde_json::from_value(references.take())?;
            *references = json!(self.marker.references(self.primary_kind, &authors.unwrap_or_default()));
        }
        Ok(body)
    }

    pub fn hash(&self) -> String {
        self.desired.hash(&self.address.kind, &self.rules.ignored)
    }

    /// A digest that also covers a Secret's values, and so must never leave the process.
    pub fn private_digest(&self) -> String {
        digest_of(self.desired.body.clone())
    }

    /// The fields that an update leaves as they are.
    pub(super) fn ignored(&self) -> Vec<&str> {
        let mut ignored: Vec<_> = self.rules.ignored.iter().map(String::as_str).collect();
        ignored.extend(controlled_field(&self.address.kind, &self.desired.body));
        ignored.extend((self.is_recorded_run && has_ttl(&self.desired.body)).then_some(TTL));
        ignored
    }
}

#[cfg(test)]
mod tests;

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
    ownership::{Identity, MARKER, MOST_OWNERS, Marker, Owned, Reading, RecordedRun},
};

/// It gets the desired object and the live one.
type DriftTest = Box<dyn Fn(&Value, &Object) -> anyhow::Result<bool> + Send + Sync>;

/// The options of a node that makes Kubernetes objects.
#[derive(Default)]
pub(crate) struct ObjectRules {
    pub adopt: bool,
    pub create_only: bool,
    pub recreate: Recreate,
    pub shares: Shares,
    pub foreground: bool,
    /// Whether the objects are left to the garbage collector when the primary goes.
    pub collected: bool,
    pub unreferenced: bool,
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

/// Which of a node's objects may have several owners.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Shares {
    #[default]
    None,
    Annotated,
    All,
}

impl Shares {
    pub fn includes(self, desired: &Desired) -> bool {
        let is_annotated = || desired.body["metadata"]["annotations"]["reconcilia.dev/shared"] == "true";
        self == Self::All || self == Self::Annotated && is_annotated()
    }
}

/// By what right a primary may write to a live object.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ownership {
    Ours,
    /// It is marked for this other uid of our name. The server must first confirm that this primary exists.
    Namesakes(String),
    /// It has no marker, and a namesake has retained it or its node may adopt it.
    ToAdopt,
    /// Other primaries share it, and this one is to as well.
    ToJoin,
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
    /// The ServiceAccount that creates and updates it, unless the operator does.
    pub account: Option<Key>,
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
            Reading::Marked(theirs) => self.right_under(*theirs, live),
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

    fn right_under(&self, theirs: Marker, live: &Meta) -> anyhow::Result<Ownership> {
        let (address, us, key) = (&self.address, &self.marker, self.marker.owner.id.key());
        let is_our_kind = theirs.operator == us.operator && theirs.owner.id.has_kind_of(&us.owner.id);
        let is_alone = theirs.owners().all(|owner| owner.id == us.owner.id);
        let uid = theirs.owners().find(|owner| is_our_kind && owner.id == us.owner.id).map(|owner| &owner.uid);
        // A Secret may lead to the primary's own cluster. Anywhere else, a primary of our name is a stranger.
        let is_our_home = theirs.home == us.home || is_alone && uid == Some(&us.owner.uid);
        if !is_our_kind || !is_our_home || uid.is_none() && !us.may_join(&theirs) {
            let (owner, operator) = (&theirs.owner.id, &theirs.operator);
            let place = if is_our_home { "" } else { ", from another cluster" };
            bail!("{address} exists and is owned by {owner} of operator {operator}{place}; choose another name");
        }
        match uid {
            _ if !is_alone && us.shared.is_none() => {
                bail!("{address} still has other owners than {key}; keep it shared")
            }
            _ if us.shared.is_none() && theirs.shared.as_ref().is_some_and(|shared| shared.retain) => {
                bail!("{address} is retained by an owner that has left; keep it shared")
            }
            _ if !is_alone && us.is_another_instances(self.identity, live) => {
                bail!("{address} is shared among the primaries of another instance; choose another name")
            }
            None if theirs.owners().count() >= MOST_OWNERS => {
                bail!("{address} has {MOST_OWNERS} owners, and may have no more")
            }
            None => Ok(Ownership::ToJoin),
            Some(uid) if *uid != us.owner.uid => Ok(Ownership::Namesakes(uid.clone())),
            Some(_) => Ok(Ownership::Ours),
        }
    }

    /// Says who else owns the object and desires other content. It fails unless ours is the content that it keeps.
    pub fn conflict(&self) -> anyhow::Result<Option<String>> {
        let Some(shared) = &self.marker.shared else { return Ok(None) };
        let ours = shared.get(&self.marker.owner.id).map(|own| &own.desires);
        let mut others = shared.all().iter().filter(|other| Some(&other.desires) != ours);
        let Some(first) = others.next() else { return Ok(None) };
        let more = Some(others.count()).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
        let (address, first, more) = (&self.address, &first.owner.id, more.unwrap_or_default());
        let why =
            format!("{address} is in conflict: it is shared with {first}{more}, for which other content is desired");
        if ours == Some(&shared.content) { Ok(Some(why)) } else { bail!("{why}; it changes once all its owners agree") }
    }

    /// Whether the live object is marked as retained, and is not to be.
    pub fn ends_retention(&self, live: &Meta) -> bool {
        let is_retained = || match Marker::read(&self.address.kind, &self.address.key, live) {
            Reading::Marked(marker) => marker.view(&self.marker.owner.id.key()).is_some_and(|it| it.retain),
            Reading::Unmarked | Reading::Unreadable(_) => false,
        };
        !self.marker.retain && is_retained()
    }

    /// The live object with the marker that it is to have. Its [`ownership`](Self::ownership) must have been checked.
    pub fn as_owned(&self, live: &Arc<Object>) -> Owned {
        Owned { address: self.address.clone(), object: live.clone(), marker: self.marker.clone() }
    }

    /// Whether the live object is this primary's and needs no [`mark`](Self::mark). The object remembers a yes.
    pub fn has_marked(&self, live: &Arc<Object>) -> bool {
        if live.bears.holds(&self.marker) {
            return true;
        }
        let has_marked =
            matches!(self.ownership(&live.meta(), false), Ok(Ownership::Ours)) && self.mark(live).is_none();
        if has_marked {
            live.bears.note(&self.marker);
        }
        has_marked
    }

    /// The action that gives the live object our marker, labels and ownerReference, unless it has them.
    pub fn mark(&self, live: &Arc<Object>) -> Option<Action> {
        if live.bears.holds(&self.marker) {
            return None;
        }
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
        Action { account: self.account.clone(), ..Action::new(&self.address, operation) }
    }

    pub(super) fn fields<'a>(&'a self, live: &'a Value) -> Fields<'a> {
        Fields::of(live, self.identity.managers(), self.address.kind.api_version())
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

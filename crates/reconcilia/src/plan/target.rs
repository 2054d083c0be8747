//! One desired object, and the actions that take a live object there.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{anyhow, bail};
use serde_json::{Value, json};

use super::{
    action::{Action, Operation},
    desired::{Desired, HASH, has_empties},
    fields::Fields,
};
use crate::{
    failure::guarded,
    json::remove_at,
    object::{Address, Kind, Meta, Object},
    ownership::{Identity, Marker, Owned, Reading},
};

/// It gets the desired object and the live one.
type DriftTest = Box<dyn Fn(&Value, &Object) -> anyhow::Result<bool> + Send + Sync>;

/// The options of a node that makes Kubernetes objects.
#[derive(Default)]
pub(crate) struct ObjectRules {
    pub adopt: bool,
    pub create_only: bool,
    pub recreate: bool,
    pub foreground: bool,
    /// Whether the objects are left to the garbage collector when the primary goes.
    pub collected: bool,
    /// JSON pointers to the fields that are set only on creation.
    pub ignored: Vec<String>,
    pub drift: Option<DriftTest>,
}

/// By what right a primary may write to a live object.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Ownership {
    Ours,
    /// It is an earlier namesake's, or is to be adopted. The server must first confirm that this primary exists.
    ToTakeOver,
}

/// What to do when an update is refused for changing an immutable field.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum OnImmutable {
    Recreate,
    /// The object is retained, so it is never deleted.
    Report,
    /// The node has not asked for recreation.
    ReportWithAdvice,
}

pub(crate) struct Target<'a> {
    pub identity: &'a Identity,
    pub primary_kind: &'a Kind,
    pub rules: &'a ObjectRules,
    pub address: Address,
    pub desired: &'a Desired,
    pub marker: Marker,
}

impl Target<'_> {
    /// Fails if the object may not be where it is desired. Without `targets`, any namespace is allowed.
    pub fn check_address(&self, targets: Option<&BTreeSet<String>>) -> anyhow::Result<()> {
        let (address, owner) = (&self.address, self.marker.owner.id.key());
        address.key.check().map_err(|why| anyhow!("cannot make {address}: {why}"))?;
        let home = owner.namespace();
        match address.key.namespace() {
            None if address.kind.is_namespaced() => bail!("{address} needs a namespace, since its primary has none"),
            away if self.rules.collected && home.is_some() && away != home => {
                bail!("{address} is left to the garbage collector, which cannot reach beyond the primary's namespace")
            }
            Some(away) if Some(away) != home && targets.is_some_and(|targets| !targets.contains(away)) => {
                bail!("cannot make {address}: {away} is not among this operator's target namespaces")
            }
            _ => Ok(()),
        }
    }

    /// Both ways of creating fail on an existing object, so neither can touch a stranger's.
    pub fn create(&self) -> anyhow::Result<Action> {
        let mut body = self.manifest(self.desired)?;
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

    /// Fails unless the live object is this primary's, or may become so.
    pub fn ownership(&self, live: &Meta) -> anyhow::Result<Ownership> {
        let (address, us) = (&self.address, &self.marker);
        let way_out = "delete it or choose another name";
        match Marker::read(&address.kind, &address.key, live) {
            Reading::Marked(theirs) if theirs.operator != us.operator || theirs.owner.id != us.owner.id => {
                let (owner, operator) = (&theirs.owner.id, &theirs.operator);
                bail!("{address} exists and is owned by {owner} of operator {operator}; choose another name")
            }
            Reading::Marked(theirs) if theirs.owner.uid != us.owner.uid => Ok(Ownership::ToTakeOver),
            Reading::Marked(_) => Ok(Ownership::Ours),
            Reading::Unreadable(why) => bail!("{address} {why}, so it is left alone; {way_out}"),
            Reading::Unmarked => {
                let mut controllers = live.owner_references.iter().filter(|other| other.controller == Some(true));
                match controllers.find(|other| !us.is_owner(other)) {
                    Some(other) => bail!("{address} exists and is owned by {} {}; {way_out}", other.kind, other.name),
                    None if self.rules.adopt => Ok(Ownership::ToTakeOver),
                    None => bail!("{address} exists and is not owned by this {}; {way_out}", us.owner.id.kind),
                }
            }
        }
    }

    /// The live object with the marker that it is to have. Its [`ownership`](Self::ownership) must have been checked.
    pub fn as_owned(&self, live: &Arc<Object>) -> Owned {
        Owned { address: self.address.clone(), object: live.clone(), marker: self.marker.clone() }
    }

    /// The action that gives the live object our marker, labels and ownerReference, unless it has them.
    pub fn mark(&self, live: &Arc<Object>) -> Option<Action> {
        Action::mark(self.identity, &self.as_owned(live), Some(self.primary_kind))
    }

    /// The action that mends a marked object, unless it is as desired.
    pub fn update(&self, live: &Arc<Object>) -> anyhow::Result<Option<Action>> {
        if self.rules.create_only {
            return Ok(None);
        }
        let (value, manager) = (live.value(), self.identity.manager());
        let fields = Fields::of(&value, &manager, self.address.kind.api_version());
        if !self.has_drifted(live, &value, &fields)? {
            return Ok(None);
        }
        let body = self.manifest(&self.sparing_ignored(&value, &fields))?;
        Ok(Some(self.action(Operation::Update { live: live.clone(), managed_fields: fields.handover(&body), body })))
    }

    pub fn on_immutable(&self) -> OnImmutable {
        match (self.rules.recreate, self.marker.retain) {
            (true, false) => OnImmutable::Recreate,
            (true, true) => OnImmutable::Report,
            (false, _) => OnImmutable::ReportWithAdvice,
        }
    }

    fn action(&self, operation: Operation) -> Action {
        Action { address: self.address.clone(), operation }
    }

    fn manifest(&self, desired: &Desired) -> anyhow::Result<Value> {
        let mut body = desired.manifest(&self.address.kind, &self.hash());
        self.marker.stamp(self.identity, &mut body);
        if self.marker.wants_reference() {
            let references = &mut body["metadata"]["ownerReferences"];
            let authors: Option<Vec<_>> = serde_json::from_value(references.take())?;
            *references = json!(self.marker.references(self.primary_kind, &authors.unwrap_or_default()));
        }
        Ok(body)
    }

    fn hash(&self) -> String {
        self.desired.hash(&self.address.kind, &self.rules.ignored)
    }

    fn is_ignored(&self, pointer: &str) -> bool {
        let is_within =
            |outer| pointer.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        self.rules.ignored.iter().map(String::as_str).any(is_within)
    }

    fn has_drifted(&self, object: &Object, live: &Value, fields: &Fields) -> anyhow::Result<bool> {
        let (kind, body) = (&self.address.kind, &self.desired.body);
        if let Some(test) = &self.rules.drift {
            return guarded(|| test(&self.desired.manifest(kind, &self.hash()), object));
        }
        // A Secret's values are not in the hash, so they are compared.
        let mut data = body["data"].as_object().into_iter().flatten().filter(|_| kind.is_secret());
        Ok(live["metadata"]["annotations"][HASH] != self.hash()
            || data.any(|(name, value)| live["data"][name] != *value && !self.is_ignored(&format!("/data/{name}")))
            || fields.missing(body).iter().any(|pointer| !self.is_ignored(pointer)))
    }

    /// An ignored field keeps its live value while we hold it, since leaving it out would reset it.
    fn sparing_ignored(&self, live: &Value, fields: &Fields) -> Desired {
        let mut desired = self.desired.clone();
        let missing = if self.rules.ignored.is_empty() { Vec::new() } else { fields.missing(&desired.body) };
        for ignored in &self.rules.ignored {
            let is_theirs = missing.contains(ignored);
            match (desired.body.pointer_mut(ignored), live.pointer(ignored)) {
                (Some(ours), Some(value)) if !is_theirs => *ours = value.clone(),
                _ => remove_at(&mut desired.body, ignored),
            }
        }
        desired
    }
}

#[cfg(test)]
mod tests;

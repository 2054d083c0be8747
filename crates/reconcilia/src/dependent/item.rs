//! Makes one Kubernetes object as it is desired: creates it, or checks that it is ours and mends it.

use std::sync::Arc;

use anyhow::{anyhow, bail};
use serde_json::{Value, json};

use super::{
    Managed, Pass,
    desired::{Desired, HASH, has_empties},
    fields::Fields,
};
use crate::{
    cluster::{Answer, ApiError, Write},
    failure::{Retry, guarded},
    json::{merge_patch, remove_at},
    object::{Key, Kind, Meta, Object},
    ownership::{CONFLICT_TRIES, Manner, Marker, Owned, Reading, Removed, guard},
};

pub(super) enum Applied {
    Live(Arc<Object>),
    /// It can be made again once it is gone.
    Terminating(String),
}

/// One desired object.
pub(super) struct Item<'a> {
    pub pass: &'a Pass,
    pub node: usize,
    pub managed: &'a Managed,
    pub desired: &'a Desired,
    pub marker: Marker,
}

impl Item<'_> {
    fn kind(&self) -> &Kind {
        &self.managed.kind
    }

    fn key(&self) -> &Key {
        &self.desired.key
    }

    pub async fn apply(&self) -> anyhow::Result<Applied> {
        self.check_place().map_err(Retry::never)?;
        let (estate, kind, key) = (self.pass.estate(), self.kind(), self.key());
        let mut live = estate.cache(kind).and_then(|cache| cache.get(key));
        for _ in 0..CONFLICT_TRIES {
            let attempt = match &live {
                None => self.create().await,
                Some(object) => Box::pin(self.update(object)).await,
            };
            match attempt {
                Ok(Some(applied)) => return Ok(applied),
                Ok(None) => {}
                Err(error) if error.downcast_ref().is_some_and(ApiError::is_outdated) => {}
                Err(error) => return Err(error),
            }
            live = estate.caches.home().refresh(kind, key).await?;
        }
        bail!("cannot write {kind} {key}: it keeps changing")
    }

    /// What is there of it, whatever became of its write.
    pub fn cached(&self) -> Option<Arc<Object>> {
        let estate = self.pass.estate();
        let owned = estate.owned(self.kind(), estate.cache(self.kind())?.get(self.key())?)?;
        (owned.marker.owner == self.marker.owner).then_some(owned.object)
    }

    fn check_place(&self) -> anyhow::Result<()> {
        let (kind, key, home) = (self.kind(), self.key(), self.pass.primary.key.namespace());
        key.check().map_err(|why| anyhow!("cannot make {kind} {key}: {why}"))?;
        let is_allowed = |namespace| self.pass.estate().targets.as_ref().is_none_or(|all| all.contains(namespace));
        match key.namespace() {
            None if kind.is_namespaced() => bail!("{kind} {key} needs a namespace, since its primary has none"),
            away if self.managed.collected && home.is_some() && away != home => {
                bail!(
                    "{kind} {key} is left to the garbage collector, which cannot reach beyond the primary's namespace"
                )
            }
            Some(away) if Some(away) != home && !is_allowed(away) => {
                bail!("cannot make {kind} {key}: {away} is not among this operator's target namespaces")
            }
            _ => Ok(()),
        }
    }

    fn manifest(&self, desired: &Desired) -> anyhow::Result<Value> {
        let estate = self.pass.estate();
        let mut body = desired.manifest(self.kind(), &self.hash());
        self.marker.stamp(&estate.identity, &mut body);
        if self.marker.wants_reference() {
            let metadata = &mut body["metadata"];
            let authors: Option<Vec<_>> = serde_json::from_value(metadata["ownerReferences"].take())?;
            metadata["ownerReferences"] = json!(self.marker.references(&estate.kind, &authors.unwrap_or_default()));
        }
        Ok(body)
    }

    fn hash(&self) -> String {
        self.desired.hash(self.kind(), &self.managed.ignored)
    }

    async fn write(&self, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        Ok(match self.pass.estate().write(&self.pass.primary.key, self.kind(), self.key(), write).await? {
            Answer::Stored(object) => Some(object),
            Answer::Removed(_) => None,
        })
    }

    /// Both ways of creating fail on an existing object, so neither can touch a stranger's.
    async fn create(&self) -> anyhow::Result<Option<Applied>> {
        let (pass, kind, key) = (self.pass, self.kind(), self.key());
        if pass.primary.is_ending() {
            return Err(Retry::stale("the primary is being deleted"));
        }
        let mut body = self.manifest(self.desired)?;
        // A POST costs the server half as much. Only an apply records that we hold a field that is dropped as empty.
        let is_bare =
            |(name, value): (&String, &Value)| name == "metadata" && *value == json!({}) || !has_empties(value);
        let write = if self.desired.body.as_object().into_iter().flatten().all(is_bare) {
            Write::Create(&body)
        } else {
            body["metadata"]["resourceVersion"] = json!("1");
            Write::Apply(&body)
        };
        pass.memory.doubt(kind, key);
        let answer = self.write(write).await;
        // A conflict may be with an object of ours that has lost its labels.
        if !answer.as_ref().is_err_and(|error| error.may_have_happened() || error.is_outdated()) {
            pass.memory.settled(kind, key);
        }
        let object = match answer {
            Err(error) if error.code() == Some(404) && self.awaits_planned_namespace() => {
                Some(Arc::new(Object::parse(&body.to_string())?))
            }
            answer => answer?,
        };
        Ok(object.map(|object| self.wrote("create", Value::Null, object)))
    }

    fn awaits_planned_namespace(&self) -> bool {
        let progress = self.pass.progress.lock();
        let namespaces =
            progress.planned.iter().filter(|step| step.kind.as_ref().is_some_and(|kind| kind.name() == "Namespace"));
        namespaces.into_iter().any(|step| Some(&*step.name) == self.key().namespace())
    }

    fn wrote(&self, verb: &'static str, before: Value, object: Arc<Object>) -> Applied {
        if self.pass.is_dry() {
            self.pass.plan(verb, Some(self.kind()), self.key().to_string(), before, object.value());
        } else {
            tracing::debug!("{verb}d {} {}", self.kind(), self.key());
        }
        Applied::Live(object)
    }

    /// `None` means that the object has to be read again.
    async fn update(&self, found: &Arc<Object>) -> anyhow::Result<Option<Applied>> {
        let (estate, kind, key) = (self.pass.estate(), self.kind(), self.key());
        let permitted = self.permit(&found.meta()).await;
        if permitted.is_err() {
            self.pass.memory.settled(kind, key);
        }
        permitted?;
        if found.deleting {
            estate.mark(kind, found, &self.marker, true).await?;
            return Ok(Some(Applied::Terminating(format!("{kind} {key} is terminating, and will be made again"))));
        }
        let Some(object) = estate.mark(kind, found, &self.marker, true).await? else { return Ok(None) };
        self.pass.memory.settled(kind, key);
        let live = object.value();
        let manager = estate.identity.manager();
        let fields = Fields::of(&live, &manager, kind.api_version());
        if self.managed.create_only || !self.has_drifted(&object, &live, &fields)? {
            let unmarked = !Arc::ptr_eq(found, &object);
            return Ok(Some(if unmarked {
                self.wrote("change", found.value(), object)
            } else {
                Applied::Live(object)
            }));
        }

        let mut body = self.manifest(&self.sparing_ignored(&live, &fields))?;
        let mut base = object;
        if let Some(entries) = fields.handover(&body) {
            let mut patch = json!({"metadata": {"managedFields": entries}});
            guard(&mut patch, &base, &base.meta());
            let Some(handed_over) = self.write(Write::Merge(&patch)).await? else { return Ok(None) };
            base = handed_over;
        }
        guard(&mut body, &base, &base.meta());
        match self.write(Write::Apply(&body)).await {
            Ok(Some(object)) if self.pass.is_dry() => self.foresee(found, object, &body).await.map(Some),
            Ok(object) => Ok(object.map(|object| self.wrote("change", Value::Null, object))),
            Err(error) if error.is_immutable() && self.managed.recreate && !self.marker.retain => {
                self.recreate(base).await
            }
            Err(error) if error.is_immutable() && !self.managed.recreate => Err(anyhow::Error::from(error)
                .context("an immutable field differs, and the node has no `recreate_if_immutable`")),
            Err(error) => Err(error.into()),
        }
    }

    /// Fails unless the object is this primary's, or may become so.
    async fn permit(&self, meta: &Meta) -> anyhow::Result<()> {
        let (kind, key, us) = (self.kind(), self.key(), &self.marker);
        let way_out = "delete it or choose another name";
        match Marker::read(kind, key, meta) {
            Reading::Marked(theirs) if theirs.operator != us.operator || theirs.owner.place != us.owner.place => {
                let (owner, operator) = (&theirs.owner.place, &theirs.operator);
                bail!("{kind} {key} exists and is owned by {owner} of operator {operator}; choose another name")
            }
            Reading::Marked(theirs) if theirs.owner.uid != us.owner.uid => self.pass.inherit().await,
            Reading::Marked(_) => Ok(()),
            Reading::Unreadable(why) => bail!("{kind} {key} {why}, so it is left alone; {way_out}"),
            Reading::Unmarked => {
                let mut controllers = meta.owner_references.iter().filter(|other| other.controller == Some(true));
                match controllers.find(|other| !us.is_owner(other)) {
                    Some(other) => {
                        bail!("{kind} {key} exists and is owned by {} {}; {way_out}", other.kind, other.name)
                    }
                    None if self.managed.adopt => self.pass.inherit().await,
                    None => bail!("{kind} {key} exists and is not owned by this {}; {way_out}", us.owner.place.kind),
                }
            }
        }
    }

    fn is_ignored(&self, pointer: &str) -> bool {
        self.managed.ignored.iter().any(|ignored| is_within(pointer, ignored))
    }

    fn has_drifted(&self, object: &Object, live: &Value, fields: &Fields) -> anyhow::Result<bool> {
        let body = &self.desired.body;
        if let Some(test) = &self.managed.drift {
            return guarded(|| test(&self.desired.manifest(self.kind(), &self.hash()), object));
        }
        let mut data = body["data"].as_object().into_iter().flatten().filter(|_| self.kind().is_secret());
        Ok(live["metadata"]["annotations"][HASH] != self.hash()
            || data.any(|(name, value)| live["data"][name] != *value && !self.is_ignored(&format!("/data/{name}")))
            || fields.missing(body).iter().any(|pointer| !self.is_ignored(pointer)))
    }

    /// An ignored field keeps its live value while we hold it, since leaving it out would reset it.
    fn sparing_ignored(&self, live: &Value, fields: &Fields) -> Desired {
        let mut desired = self.desired.clone();
        let missing = if self.managed.ignored.is_empty() { Vec::new() } else { fields.missing(&desired.body) };
        for ignored in &self.managed.ignored {
            let is_theirs = missing.contains(ignored);
            match (desired.body.pointer_mut(ignored), live.pointer(ignored)) {
                (Some(ours), Some(value)) if !is_theirs => *ours = value.clone(),
                _ => remove_at(&mut desired.body, ignored),
            }
        }
        desired
    }

    async fn recreate(&self, object: Arc<Object>) -> anyhow::Result<Option<Applied>> {
        let owned = Owned { kind: self.kind().clone(), object, marker: self.marker.clone() };
        let manner = Manner { retain: false, foreground: self.managed.foreground };
        Ok(match self.pass.remove_object(&owned, manner).await? {
            Removed::Terminating(why) => Some(Applied::Terminating(why)),
            Removed::Gone if self.pass.is_dry() => {
                let object = Object::parse(&self.manifest(self.desired)?.to_string())?;
                Some(self.wrote("create", Value::Null, Arc::new(object)))
            }
            Removed::Gone => {
                tracing::info!(node = self.pass.nodes()[self.node].name, "an immutable field changed");
                None
            }
        })
    }

    /// A dry run's handover has no effect, so its apply removed too little. This has the server show the rest.
    async fn foresee(&self, found: &Object, applied: Arc<Object>, body: &Value) -> anyhow::Result<Applied> {
        let (before, mut after) = (found.value(), applied.value());
        let manager = self.pass.estate().identity.manager();
        after["metadata"]["managedFields"] = before["metadata"]["managedFields"].clone();
        let after = Fields::of(&after, &manager, self.kind().api_version()).pruned(body);
        let mut patch = merge_patch(&before, &after).unwrap_or_default();
        guard(&mut patch, found, &found.meta());
        let object = self.write(Write::Merge(&patch)).await?.unwrap_or(applied);
        Ok(self.wrote("change", before, object))
    }
}

fn is_within(pointer: &str, outer: &str) -> bool {
    pointer.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

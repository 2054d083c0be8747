//! All that the primaries of one kind own, as the caches show it.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{Hold, Identity, Marker, OWNER_UID, Reading};
use crate::{
    cluster::Permit,
    cluster::{Answer, ApiError, Query, Write},
    cluster::{Cache, CacheSpec, Clusters, Content, Scope, Writer},
    object::Namespaces,
    object::Selector,
    object::{Key, Kind, Meta, Object},
};

/// An object whose marker names a primary of ours.
#[derive(Debug, Clone)]
pub(crate) struct Owned {
    pub kind: Kind,
    pub object: Arc<Object>,
    pub marker: Marker,
}

impl Owned {
    /// The garbage collector takes our reference away on `--cascade=orphan`, and from an object that has another owner.
    pub fn lost_reference(&self) -> bool {
        let is_ours = |reference: &OwnerReference| reference.uid == self.marker.owner.uid;
        self.marker.wants_reference()
            && !self.object.deleting
            && !self.object.meta().owner_references.iter().any(is_ours)
    }

    /// Whether it is evidence that its owner was deleted with `--cascade=orphan`.
    pub fn shows_orphaning(&self) -> bool {
        self.lost_reference() && self.object.meta().owner_references.is_empty()
    }
}

pub(crate) struct Estate {
    pub caches: Arc<Clusters>,
    pub permit: Permit,
    pub client: kube::Client,
    pub dry_run: bool,
    pub identity: Identity,
    pub hold: Hold,
    /// The primaries' kind.
    pub kind: Kind,
    pub controller: usize,
    /// Where dependents may be made, besides their primary's namespace. `None` stands for anywhere.
    pub targets: Option<BTreeSet<String>>,
    /// A cache per kind of dependent, with its index by owner.
    holdings: Vec<(Arc<Cache>, usize)>,
}

impl Estate {
    pub fn new(
        caches: Arc<Clusters>,
        (permit, dry_run): (Permit, bool),
        identity: Identity,
        hold: Hold,
        (controller, kind): (usize, Kind),
        targets: Option<BTreeSet<String>>,
    ) -> Self {
        let client = caches.home().authors_client(&permit);
        Self { caches, permit, client, dry_run, identity, hold, kind, controller, targets, holdings: Vec::new() }
    }

    /// Watches our objects of `kind`.
    pub fn watch(&mut self, kind: &Kind) {
        if self.cache(kind).is_some() {
            return;
        }
        let reach = self.targets.clone().map_or(Scope::Fixed(Namespaces::All), Scope::WatchedAnd);
        let spec = CacheSpec::new(kind, self.identity.dependents(), reach);
        let cache = self.caches.home().cache(CacheSpec { content: Content::ObjectAndManagedFields, ..spec });
        let (operator, primaries, kind) = (self.identity.operator.clone(), self.kind.clone(), kind.clone());
        let index = cache.add_index(Arc::new(move |object| {
            let marker = ours(&operator, &primaries, Marker::read(&kind, &object.key, &object.meta()));
            Vec::from_iter(marker.map(|marker| marker.owner.place.key().to_string()))
        }));
        self.holdings.push((cache, index));
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Arc<Cache>> {
        self.holdings.iter().map(|(cache, _)| cache)
    }

    pub fn cache(&self, kind: &Kind) -> Option<&Arc<Cache>> {
        self.holdings().find(|cache| cache.spec.kind == *kind)
    }

    /// The marker, if this operator wrote it for a primary of this kind.
    pub fn marker(&self, reading: Reading) -> Option<Marker> {
        ours(&self.identity.operator, &self.kind, reading)
    }

    pub fn owned(&self, kind: &Kind, object: Arc<Object>) -> Option<Owned> {
        let marker = self.marker(Marker::read(kind, &object.key, &object.meta()))?;
        Some(Owned { kind: kind.clone(), object, marker })
    }

    /// What is marked for a primary of this name, whatever its uid.
    pub fn owned_by(&self, owner: &Key) -> Vec<Owned> {
        self.owned_by_except(owner, |_, _| false)
    }

    pub fn owned_by_except(&self, owner: &Key, is_left_out: impl Fn(&Kind, &Key) -> bool) -> Vec<Owned> {
        let (owner, mut owned) = (owner.to_string(), Vec::new());
        for (cache, index) in &self.holdings {
            let (kind, objects) = (&cache.spec.kind, cache.indexed(*index, &owner).into_iter());
            let objects = objects.filter(|object| !is_left_out(kind, &object.key));
            owned.extend(objects.filter_map(|object| self.owned(kind, object)));
        }
        owned
    }

    /// Every primary that something is marked for.
    pub fn owners(&self) -> BTreeSet<Key> {
        let owners = self.holdings.iter().flat_map(|(cache, index)| cache.index_values(*index));
        owners.map(|owner| Key::parse(&owner)).collect()
    }

    /// Asks the server what is marked for a primary, for where no cache of ours would show it.
    pub async fn search(&self, kind: &Kind, owner: &Key, uid: &str) -> Result<Vec<Owned>, ApiError> {
        let namespaces: BTreeSet<Option<&str>> = match &self.targets {
            Some(targets) if kind.is_namespaced() => {
                targets.iter().map(String::as_str).chain(owner.namespace()).map(Some).collect()
            }
            _ => BTreeSet::from([None]),
        };
        let mut found = Vec::new();
        for namespace in namespaces {
            let query = Query { labels: Selector::equal(OWNER_UID, uid).to_string(), ..Query::new(kind, namespace) };
            let objects = self.caches.home().list(&query).await?;
            found.extend(objects.into_iter().filter_map(|object| self.owned(kind, object)));
        }
        found.retain(|owned| owned.marker.owner.uid == uid && owned.marker.owner.place.key() == *owner);
        Ok(found)
    }

    pub fn writer(&self, lane: &Key) -> Writer {
        Writer { controller: self.controller, lane: lane.clone() }
    }

    /// Writes to a dependent of `owner`.
    pub async fn write(&self, owner: &Key, kind: &Kind, key: &Key, write: Write<'_>) -> Result<Answer, ApiError> {
        self.send(owner, kind, key, &self.identity.manager(), write).await
    }

    pub async fn send(
        &self,
        lane: &Key,
        kind: &Kind,
        key: &Key,
        manager: &str,
        write: Write<'_>,
    ) -> Result<Answer, ApiError> {
        match self.dry_run {
            true => self.caches.home().dry_run(kind, key, manager, write).await,
            false => self.caches.home().write(&self.permit, kind, key, manager, Some(&self.writer(lane)), write).await,
        }
    }
}

fn ours(operator: &str, primaries: &Kind, reading: Reading) -> Option<Marker> {
    match reading {
        Reading::Marked(marker) if marker.operator == operator && marker.owner.place.is_a(primaries) => Some(*marker),
        _ => None,
    }
}

/// Makes a write depend on the very state that it was computed from.
pub(crate) fn guard(body: &mut serde_json::Value, object: &Object, meta: &Meta) {
    let metadata = crate::json::map_at(body, "metadata");
    metadata["uid"] = (*object.uid).into();
    metadata["resourceVersion"] = meta.resource_version.as_str().into();
}

//! Typed reads of the caches, for authors.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    cache::Reach,
    cache_set::{CacheSet, Origin},
    permit::Premise,
};
use crate::object::{Key, Kind, KubeObject, Object};

/// Reads the caches of one reconciler, at no cost to the server. They reflect the operator's own writes.
///
/// It holds the primaries, the dependents, the observed kinds and those given to `Setup::watch`. Reading another
/// kind is an error. Of a local and a remote object with one key it gives the remote one, unless only the metadata of
/// that is cached.
///
/// In a handler it is also an error to read what cannot be watched at the moment, since that may be incomplete.
#[derive(Clone)]
pub struct Reader {
    objects: Arc<dyn Objects>,
    origin: Origin,
    /// The kind that `DynamicPrimary` stands for.
    primaries: Option<Kind>,
}

/// What stands behind a [`Reader`]. An object may be given more than once, and then the first counts.
pub(crate) trait Objects: Send + Sync {
    fn get(&self, origin: Origin, kind: &Kind, key: &Key) -> anyhow::Result<Option<Arc<Object>>>;
    fn all(&self, origin: Origin, kind: &Kind) -> anyhow::Result<Vec<Arc<Object>>>;
    fn indexed(&self, origin: Origin, kind: &Kind, index: &str, value: &str) -> anyhow::Result<Vec<Arc<Object>>>;
}

impl Objects for CacheSet {
    fn get(&self, origin: Origin, kind: &Kind, key: &Key) -> anyhow::Result<Option<Arc<Object>>> {
        let caches = self.of(origin, kind)?;
        caches.iter().try_for_each(|cache| cache.check_has(Some(key)))?;
        Ok(caches.iter().find_map(|cache| cache.get(key)))
    }

    fn all(&self, origin: Origin, kind: &Kind) -> anyhow::Result<Vec<Arc<Object>>> {
        let caches = self.of(origin, kind)?;
        caches.iter().try_for_each(|cache| cache.check_has(None))?;
        Ok(caches.iter().flat_map(|cache| cache.all()).collect())
    }

    fn indexed(&self, origin: Origin, kind: &Kind, index: &str, value: &str) -> anyhow::Result<Vec<Arc<Object>>> {
        Ok(self.indexes(origin, kind, index)?.iter().flat_map(|index| index.get(value)).collect())
    }
}

/// The caches as one job may read them.
struct CurrentOnly {
    caches: Arc<CacheSet>,
    premise: Arc<Premise>,
}

impl CurrentOnly {
    fn check_all(&self, origin: Origin, kind: &Kind) -> anyhow::Result<()> {
        let reach = Reach::PrimaryIn(self.premise.home());
        self.caches.of(origin, kind)?.iter().try_for_each(|cache| {
            self.premise.check_read(cache, reach)?;
            self.premise.note(cache.check_has(None))
        })
    }
}

impl Objects for CurrentOnly {
    fn get(&self, origin: Origin, kind: &Kind, key: &Key) -> anyhow::Result<Option<Arc<Object>>> {
        for cache in self.caches.of(origin, kind)? {
            self.premise.check_read(&cache, Reach::Namespace(key.namespace()))?;
            self.premise.note(cache.check_has(Some(key)))?;
            if let Some(found) = cache.get(key) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn all(&self, origin: Origin, kind: &Kind) -> anyhow::Result<Vec<Arc<Object>>> {
        self.check_all(origin, kind)?;
        self.caches.all(origin, kind)
    }

    fn indexed(&self, origin: Origin, kind: &Kind, index: &str, value: &str) -> anyhow::Result<Vec<Arc<Object>>> {
        self.check_all(origin, kind)?;
        self.caches.indexed(origin, kind, index, value)
    }
}

impl Default for Reader {
    fn default() -> Self {
        Self::new(Arc::new(CacheSet::default()))
    }
}

impl Reader {
    pub(crate) fn new(objects: Arc<dyn Objects>) -> Self {
        Self { objects, origin: Origin::Any, primaries: None }
    }

    pub(crate) fn with_primaries(self, kind: &Kind) -> Self {
        Self { primaries: Some(kind.clone()), ..self }
    }

    fn kind<K: KubeObject>(&self) -> Kind {
        let kind = Kind::of::<K>();
        self.primaries.clone().filter(|_| kind.is_dynamic_primary()).unwrap_or(kind)
    }

    pub(crate) fn for_job(caches: &Arc<CacheSet>, premise: &Arc<Premise>) -> Self {
        Self::new(Arc::new(CurrentOnly { caches: caches.clone(), premise: premise.clone() }))
    }

    /// Reads only what is watched with [`Watch::through`](crate::Watch::through). A remote object that is gone is then
    /// absent, although its local copy exists.
    pub fn remote(&self) -> Self {
        Self { origin: Origin::Remote, ..self.clone() }
    }

    /// Reads only what is watched through the operator's own client.
    pub fn local(&self) -> Self {
        Self { origin: Origin::Local, ..self.clone() }
    }

    /// One object, if it is cached.
    pub fn get<K: KubeObject>(&self, key: &Key) -> anyhow::Result<Option<K>> {
        let kind = self.kind::<K>();
        Ok(self.objects.get(self.origin, &kind, key)?.map(|object| object.decode(&kind)).transpose()?)
    }

    /// The keys of all cached objects of a kind, in order, those that do not decode included.
    pub fn keys<K: KubeObject>(&self) -> anyhow::Result<Vec<Key>> {
        Ok(distinct(self.objects.all(self.origin, &self.kind::<K>())?).into_keys().collect())
    }

    /// All cached objects of a kind, in order. Those that do not decode are left out.
    pub fn list<K: KubeObject>(&self) -> anyhow::Result<Vec<K>> {
        Ok(decoded(self.objects.all(self.origin, &self.kind::<K>())?))
    }

    /// The objects for which the index that `Setup::index` declared gives `value`, in order.
    pub fn indexed<K: KubeObject>(&self, index: &str, value: &str) -> anyhow::Result<Vec<K>> {
        Ok(decoded(self.objects.indexed(self.origin, &self.kind::<K>(), index, value)?))
    }
}

fn distinct(objects: Vec<Arc<Object>>) -> BTreeMap<Key, Arc<Object>> {
    let mut distinct = BTreeMap::new();
    for object in objects {
        distinct.entry(object.key.clone()).or_insert(object);
    }
    distinct
}

fn decoded<K: KubeObject>(objects: Vec<Arc<Object>>) -> Vec<K> {
    let kind = Kind::of::<K>();
    distinct(objects).into_values().filter_map(|object| object.decode(&kind).ok()).collect()
}

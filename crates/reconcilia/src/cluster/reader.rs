//! Typed reads of the caches, for authors.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};

use super::{
    cache::{Cache, Content},
    index::Index,
    store::Indexer,
};
use crate::object::{Key, Kind, KubeObject, Object};

/// Reads the caches of one reconciler, at no cost to the server. They reflect the operator's own writes.
///
/// It holds the primaries, the dependents, the observed kinds and those given to `Setup::watch`. Reading another
/// kind is an error.
#[derive(Clone, Default)]
pub struct Reader {
    caches: Vec<Arc<Cache>>,
    indexes: Vec<Arc<Index>>,
}

impl Reader {
    pub(crate) fn add(&mut self, cache: &Arc<Cache>) {
        if !self.caches.iter().any(|known| Arc::ptr_eq(known, cache)) {
            self.caches.push(cache.clone());
            self.caches.sort_by_key(|cache| cache.spec.content == Content::Metadata);
        }
    }

    pub(crate) fn caches(&self) -> &[Arc<Cache>] {
        &self.caches
    }

    pub(crate) fn add_index(&mut self, kind: &Kind, name: &str, indexer: &Indexer) -> anyhow::Result<()> {
        for cache in self.of(kind)?.into_iter().cloned().collect::<Vec<_>>() {
            self.indexes.push(Arc::new(Index::new(name, &cache, indexer.clone())));
        }
        Ok(())
    }

    /// One object, if it is cached.
    pub fn get<K: KubeObject>(&self, key: &Key) -> anyhow::Result<Option<K>> {
        let kind = Kind::of::<K>();
        let found = self.of(&kind)?.into_iter().find_map(|cache| cache.get(key));
        Ok(found.map(|object| object.decode(&kind)).transpose()?)
    }

    /// The keys of all cached objects of a kind, in order, those that do not decode included.
    pub fn keys<K: KubeObject>(&self) -> anyhow::Result<Vec<Key>> {
        Ok(distinct(self.of(&Kind::of::<K>())?.into_iter().flat_map(|cache| cache.all())).into_keys().collect())
    }

    /// All cached objects of a kind, in order. Those that do not decode are left out.
    pub fn list<K: KubeObject>(&self) -> anyhow::Result<Vec<K>> {
        Ok(decoded(self.of(&Kind::of::<K>())?.into_iter().flat_map(|cache| cache.all())))
    }

    /// The objects for which the index that `Setup::index` declared gives `value`, in order.
    pub fn indexed<K: KubeObject>(&self, index: &str, value: &str) -> anyhow::Result<Vec<K>> {
        let kind = Kind::of::<K>();
        let mut found = self.indexes.iter().filter(|it| it.name == index && it.cache.spec.kind == kind).peekable();
        found.peek().with_context(|| format!("{kind} has no index {index:?}; declare it with `Setup::index`"))?;
        Ok(decoded(found.flat_map(|index| index.get(value))))
    }

    fn of(&self, kind: &Kind) -> anyhow::Result<Vec<&Arc<Cache>>> {
        let caches: Vec<_> = self.caches.iter().filter(|cache| cache.spec.kind == *kind).collect();
        ensure!(!caches.is_empty(), "{kind} is not cached; observe it in the workflow or declare `Setup::watch`");
        Ok(caches)
    }
}

fn distinct(objects: impl Iterator<Item = Arc<Object>>) -> BTreeMap<Key, Arc<Object>> {
    let mut distinct = BTreeMap::new();
    for object in objects {
        distinct.entry(object.key.clone()).or_insert(object);
    }
    distinct
}

fn decoded<K: KubeObject>(objects: impl Iterator<Item = Arc<Object>>) -> Vec<K> {
    let kind = Kind::of::<K>();
    distinct(objects).into_values().filter_map(|object| object.decode(&kind).ok()).collect()
}

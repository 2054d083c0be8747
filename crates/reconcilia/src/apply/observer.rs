//! One observed node's cache, and which primaries read which of its objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{anyhow, ensure};
use parking_lot::Mutex;

use crate::{
    cluster::{Cache, Clusters, Content, Reach, Rewinds},
    failure::Retry,
    object::{Key, Object},
};

pub(crate) struct Observer {
    pub cache: Arc<Cache>,
    /// No other lock is taken under this one.
    interests: Mutex<Interests>,
}

#[derive(Default)]
struct Interests {
    by_primary: BTreeMap<Key, Vec<Interest>>,
    /// The primaries that read each object.
    readers: BTreeMap<Key, BTreeSet<Key>>,
}

#[derive(Clone)]
struct Interest {
    object: Key,
    /// The whole object, where the cache holds only metadata.
    fetched: Option<Fetched>,
}

#[derive(Clone)]
struct Fetched {
    whole: Arc<Object>,
    rewinds: Rewinds,
}

impl Observer {
    pub(super) fn new(cache: Arc<Cache>) -> Self {
        Self { cache, interests: Mutex::default() }
    }

    /// The primaries that a change to this object triggers.
    pub fn readers(&self, object: &Key) -> Vec<Key> {
        self.interests.lock().readers.get(object).into_iter().flatten().cloned().collect()
    }

    pub(super) fn is_unread(&self) -> bool {
        self.interests.lock().by_primary.is_empty()
    }

    /// Replaces the objects that a primary reads. This must come before the read, so that no change falls between.
    pub(super) fn set_interests(&self, primary: &Key, objects: &[Key]) {
        let Interests { by_primary, readers } = &mut *self.interests.lock();
        let mut fetched = BTreeMap::new();
        for old in by_primary.remove(primary).unwrap_or_default() {
            if readers.get_mut(&old.object).is_some_and(|all| all.remove(primary) && all.is_empty()) {
                readers.remove(&old.object);
            }
            fetched.extend(old.fetched.map(|whole| (old.object, whole)));
        }
        for object in objects {
            readers.entry(object.clone()).or_default().insert(primary.clone());
        }
        if !objects.is_empty() {
            let interest = |object: &Key| Interest { object: object.clone(), fetched: fetched.get(object).cloned() };
            by_primary.insert(primary.clone(), objects.iter().map(interest).collect());
        }
    }

    /// Reads the object at `position` among a primary's interests. It is fetched if only its metadata is cached.
    pub(super) async fn read(
        &self,
        clusters: &Clusters,
        primary: &Key,
        position: usize,
        key: &Key,
    ) -> anyhow::Result<Option<Arc<Object>>> {
        let (cache, kind) = (&self.cache, &self.cache.spec.kind);
        key.check().map_err(|why| Retry::never(anyhow!("cannot observe {kind} {key}: {why}")))?;
        ensure!(key.namespace().is_some() || !kind.is_namespaced(), "the observed {kind} {key} needs a namespace");
        ensure!(cache.covers(key.namespace()), "cannot observe {kind} {key}: its namespace is not watched");
        cache.check_current(Reach::Namespace(key.namespace()))?;
        let (rewinds, Some(cached)) = (cache.rewinds(), cache.get(key)) else { return Ok(None) };
        if cache.spec.content != Content::Metadata {
            return Ok(Some(cached));
        }
        let is_current = |it: &Fetched| {
            it.rewinds == rewinds && it.whole.uid == cached.uid && it.whole.version >= cached.version.max(1)
        };
        let known = self.with_interest(primary, position, |interest| interest.fetched.clone());
        if let Some(Fetched { whole, .. }) = known.flatten().filter(is_current) {
            return Ok(Some(whole));
        }
        let whole = clusters.get(cache.cluster).get(kind, key).await?;
        self.with_interest(primary, position, |interest| {
            interest.fetched = whole.clone().map(|whole| Fetched { whole, rewinds })
        });
        Ok(whole)
    }

    fn with_interest<T>(&self, primary: &Key, position: usize, with: impl FnOnce(&mut Interest) -> T) -> Option<T> {
        self.interests.lock().by_primary.get_mut(primary)?.get_mut(position).map(with)
    }

    /// The objects that a primary named when the node last ran.
    pub(super) fn last_named(&self, primary: &Key) -> Vec<Key> {
        self.interests.lock().by_primary.get(primary).into_iter().flatten().map(|it| it.object.clone()).collect()
    }

    /// The same, as far as they exist.
    pub(super) fn last_read(&self, primary: &Key) -> Vec<Arc<Object>> {
        let interests = self.interests.lock().by_primary.get(primary).cloned().unwrap_or_default();
        let current = |interest: Interest| {
            let cached = self.cache.get(&interest.object)?;
            if self.cache.spec.content == Content::Metadata { Some(interest.fetched?.whole) } else { Some(cached) }
        };
        interests.into_iter().filter_map(current).collect()
    }
}

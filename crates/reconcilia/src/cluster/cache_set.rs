//! The caches that one reconciler reads, and its indexes. A cache can join at any time.

use std::sync::Arc;

use anyhow::ensure;
use parking_lot::RwLock;

use super::{
    cache::{Cache, Content},
    index::Index,
    index_entries::Indexer,
};
use crate::object::{ClusterId, Kind};

/// Which caches a read goes to. Remote ones are those of `Watch::through`.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Any,
    Local,
    Remote,
}

impl Origin {
    fn includes(self, cache: &Cache) -> bool {
        match self {
            Self::Any => true,
            Self::Local => cache.cluster == ClusterId::HOME,
            Self::Remote => cache.cluster != ClusterId::HOME,
        }
    }
}

/// Whole objects come before metadata, and then a remote object comes before the local copy that may bear its name.
fn precedence(cache: &Cache) -> impl Ord + use<> {
    (cache.spec.content == Content::Metadata, Origin::Local.includes(cache))
}

/// An index that an author has declared.
pub(crate) struct IndexSpec {
    pub kind: Kind,
    pub name: String,
    pub indexer: Indexer,
}

#[derive(Default)]
pub(crate) struct CacheSet {
    declared: Vec<IndexSpec>,
    /// No other lock is taken under this one.
    members: RwLock<Members>,
}

#[derive(Default)]
struct Members {
    /// Both lists are in the order of their precedence.
    caches: Vec<Arc<Cache>>,
    indexes: Vec<Arc<Index>>,
}

impl CacheSet {
    pub fn new(declared: Vec<IndexSpec>) -> Self {
        Self { declared, members: RwLock::default() }
    }

    pub fn add(&self, cache: &Arc<Cache>) {
        if self.caches().iter().any(|known| Arc::ptr_eq(known, cache)) {
            return;
        }
        let declared = self.declared.iter().filter(|index| index.kind == cache.spec.kind);
        let indexes: Vec<_> = declared.map(|it| Arc::new(Index::new(&it.name, cache, it.indexer.clone()))).collect();
        let mut members = self.members.write();
        members.indexes.extend(indexes);
        members.caches.push(cache.clone());
        members.caches.sort_by_key(|cache| precedence(cache));
        members.indexes.sort_by_key(|index| precedence(&index.cache));
    }

    /// Fails if an index is declared on a kind that is not cached.
    pub fn check_indexes(&self) -> anyhow::Result<()> {
        self.declared.iter().try_for_each(|index| self.of(Origin::Any, &index.kind).map(drop))
    }

    pub fn caches(&self) -> Vec<Arc<Cache>> {
        self.members.read().caches.clone()
    }

    pub(super) fn of(&self, origin: Origin, kind: &Kind) -> anyhow::Result<Vec<Arc<Cache>>> {
        let mut caches = self.caches();
        caches.retain(|cache| cache.spec.kind == *kind);
        ensure!(!caches.is_empty(), "{kind} is not cached; observe it in the workflow or declare `Setup::watch`");
        caches.retain(|cache| origin.includes(cache));
        let wanted = if matches!(origin, Origin::Remote) { "with" } else { "without" };
        ensure!(!caches.is_empty(), "{kind} is not cached from there; watch it {wanted} `Watch::through`");
        Ok(caches)
    }

    pub(super) fn indexes(&self, origin: Origin, kind: &Kind, name: &str) -> anyhow::Result<Vec<Arc<Index>>> {
        self.of(origin, kind)?;
        let mut indexes = self.members.read().indexes.clone();
        indexes.retain(|index| index.name == name && index.cache.spec.kind == *kind && origin.includes(&index.cache));
        ensure!(!indexes.is_empty(), "{kind} has no index {name:?}; declare it with `Setup::index`");
        Ok(indexes)
    }
}

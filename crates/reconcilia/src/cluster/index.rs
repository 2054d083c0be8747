//! An index whose values come from an author's function.
//!
//! Whoever reads it brings it up to date first, so that the function never runs in a watch or under the store's lock.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    cache::Cache,
    index_entries::{IndexEntries, Indexer},
};
use crate::object::Object;

pub(crate) struct Index {
    pub name: String,
    pub cache: Arc<Cache>,
    tracker: usize,
    /// Only readers of this index take this lock. The author's function runs under it, and the store's lock is taken.
    entries: Mutex<IndexEntries>,
}

impl Index {
    pub fn new(name: &str, cache: &Arc<Cache>, indexer: Indexer) -> Self {
        let tracker = cache.with_store(|store| store.add_tracker());
        Self { name: name.into(), cache: cache.clone(), tracker, entries: Mutex::new(IndexEntries::new(indexer)) }
    }

    /// The objects for which the function gives `value`.
    pub fn get(&self, value: &str) -> Vec<Arc<Object>> {
        let mut index = self.entries.lock();
        for change in self.cache.with_store(|store| store.take_tracked(self.tracker)) {
            index.replace(change.old.as_deref(), change.new.as_deref());
        }
        index.keys_with(value).filter_map(|key| self.cache.get(key)).collect()
    }
}

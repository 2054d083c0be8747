//! The keys of objects, by the values that a function gives for them.

use std::{collections::BTreeSet, sync::Arc};

use crate::object::{Key, Object};

pub(crate) type Indexer = Arc<dyn Fn(&Object) -> Vec<String> + Send + Sync>;

/// A value, and an object that has it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    value: Box<str>,
    key: Key,
}

pub(super) struct IndexEntries {
    indexer: Indexer,
    entries: BTreeSet<Entry>,
}

impl IndexEntries {
    pub fn new(indexer: Indexer) -> Self {
        Self { indexer, entries: BTreeSet::new() }
    }

    /// Follows one key from one state to the next.
    pub fn replace(&mut self, old: Option<&Object>, new: Option<&Object>) {
        let entries = |object: &Object| {
            let key = object.key.clone();
            (self.indexer)(object).into_iter().map(move |value| Entry { value: value.into(), key: key.clone() })
        };
        for entry in old.into_iter().flat_map(entries) {
            self.entries.remove(&entry);
        }
        self.entries.extend(new.into_iter().flat_map(entries));
    }

    pub fn keys_with<'a>(&'a self, value: &'a str) -> impl Iterator<Item = &'a Key> {
        let from = self.entries.range(Entry { value: value.into(), key: Key::named("") }..);
        from.take_while(move |entry| *entry.value == *value).map(|entry| &entry.key)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn values(&self) -> Vec<String> {
        let mut values: Vec<&str> = self.entries.iter().map(|entry| &*entry.value).collect();
        values.dedup();
        values.into_iter().map(str::to_owned).collect()
    }
}

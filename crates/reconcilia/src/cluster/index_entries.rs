//! The keys of objects, by the values that a function gives for them.

use std::{collections::BTreeSet, sync::Arc};

use arcstr::ArcStr;

use crate::object::{Key, Object};

pub(crate) type Indexer = Arc<dyn Fn(&Object) -> Vec<String> + Send + Sync>;

/// A value, and an object that has it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    value: ArcStr,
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
        if let Some(old) = old {
            for value in (self.indexer)(old) {
                self.entries.remove(&Entry { value: value.into(), key: old.key.clone() });
            }
        }
        if let Some(new) = new {
            for value in (self.indexer)(new) {
                // The entries of one value share its text.
                let value = self.with(&value).next().map_or_else(|| ArcStr::from(&value), |it| it.value.clone());
                self.entries.insert(Entry { value, key: new.key.clone() });
            }
        }
    }

    pub fn keys_with<'a>(&'a self, value: &'a str) -> impl Iterator<Item = &'a Key> {
        self.with(value).map(|entry| &entry.key)
    }

    fn with<'a>(&'a self, value: &'a str) -> impl Iterator<Item = &'a Entry> {
        let from = self.entries.range(Entry { value: value.into(), key: Key::named("") }..);
        from.take_while(move |entry| entry.value == value)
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

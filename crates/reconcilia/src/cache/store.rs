//! The objects of one cache: what the watch has shown, and on top of that what our own requests have.
//!
//! This is a state machine without I/O. Reads see both layers. Changes are reported from the watch alone, in its
//! order, and one that is the echo of a write of ours names the writer.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use crate::api::{Key, Object};

/// The lane that sent a write. Its echo still triggers every other lane that cares.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Writer {
    pub controller: usize,
    pub lane: Key,
}

/// One step in the life of one uid. A replaced object is a departure and then an arrival.
#[derive(Debug, Clone)]
pub(crate) struct Change {
    /// The state before; for a departure, the last known one.
    pub old: Option<Arc<Object>>,
    pub new: Option<Arc<Object>>,
    pub writer: Option<Writer>,
    /// Whether it comes from the first list.
    pub initial: bool,
    /// Whether it is a departure only in that the watch has ended, which says nothing about the object.
    pub unwatched: bool,
}

impl Change {
    fn new(old: Option<Arc<Object>>, new: Option<Arc<Object>>) -> Self {
        Self { old, new, writer: None, initial: false, unwatched: false }
    }

    pub fn states(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.new.iter().chain(&self.old)
    }
}

/// What an answer showed.
#[derive(Debug, Clone)]
pub(crate) enum Known {
    Present(Arc<Object>),
    /// This uid was deleted, or left the selector.
    Absent(Box<str>),
}

pub(crate) type Indexer = Arc<dyn Fn(&Object) -> Vec<String> + Send + Sync>;

/// A value of an index, and an object that has it.
type Entry = (Box<str>, Key);

/// What is known of one key beyond the watch.
#[derive(Default)]
struct Pending {
    /// With the version that the watch must reach, and the store's clock when it was learnt.
    ahead: Option<(Known, u64, u64)>,
    writes_in_flight: u32,
    /// Changes that came while a write was in flight. Only its answer tells whether one is its echo.
    held: Vec<Change>,
    own: Vec<(Echo, Writer)>,
}

#[derive(PartialEq)]
enum Echo {
    Version(u64),
    Departure(Box<str>),
}

/// A list in progress.
#[derive(Default)]
pub(crate) struct Relist {
    began: u64,
    listed: HashSet<Key>,
}

#[derive(Default)]
pub(crate) struct Store {
    seen: HashMap<Key, Arc<Object>>,
    pending: HashMap<Key, Pending>,
    /// How far each watch has come, by its namespace. The empty name is the watch on all.
    progress: HashMap<String, u64>,
    indexes: Vec<(Indexer, BTreeSet<Entry>)>,
    clock: u64,
}

impl Store {
    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        let seen = self.seen.get(key);
        match self.pending.get(key).and_then(|pending| pending.ahead.as_ref()) {
            None => seen,
            Some((Known::Present(ours), ..)) => seen.filter(|seen| seen.version > ours.version).or(Some(ours)),
            Some((Known::Absent(uid), version, _)) => seen.filter(|seen| seen.uid != *uid && seen.version > *version),
        }
        .cloned()
    }

    pub fn all(&self) -> Vec<Arc<Object>> {
        let unseen = self.pending.keys().filter(|key| !self.seen.contains_key(key));
        self.seen.keys().chain(unseen).filter_map(|key| self.get(key)).collect()
    }

    /// What the watch has shown, as arrivals.
    pub fn replay(&self) -> Vec<Change> {
        self.seen.values().map(|object| Change { initial: true, ..Change::new(None, Some(object.clone())) }).collect()
    }

    pub fn len(&self) -> usize {
        self.seen.len()
    }

    pub fn add_index(&mut self, indexer: Indexer) -> usize {
        let entries = self.all().iter().flat_map(|object| entries(&indexer, object)).collect();
        self.indexes.push((indexer, entries));
        self.indexes.len() - 1
    }

    pub fn indexed(&self, index: usize, value: &str) -> Vec<Arc<Object>> {
        let entries = self.indexes[index].1.range((value.into(), Key::named(""))..);
        entries.take_while(|(found, _)| **found == *value).filter_map(|(_, key)| self.get(key)).collect()
    }

    pub fn index_values(&self, index: usize) -> Vec<String> {
        let mut values: Vec<&str> = self.indexes[index].1.iter().map(|(value, _)| &**value).collect();
        values.dedup();
        values.into_iter().map(str::to_owned).collect()
    }

    pub fn advance(&mut self, watch: &str, version: u64) {
        match self.progress.get_mut(watch) {
            Some(progress) => *progress = version,
            None => drop(self.progress.insert(watch.into(), version)),
        }
    }

    /// The watch showed this state.
    pub fn applied(&mut self, object: Arc<Object>) -> Vec<Change> {
        self.edit(&object.key.clone(), |store| store.insert(object))
    }

    /// The watch showed that this object, in its last state, is gone.
    pub fn removed(&mut self, last: Arc<Object>) -> Vec<Change> {
        self.edit(&last.key.clone(), |store| {
            store.seen.remove(&last.key);
            vec![Change::new(Some(last), None)]
        })
    }

    pub fn begin_relist(&mut self) -> Relist {
        self.clock += 1;
        Relist { began: self.clock, listed: HashSet::new() }
    }

    pub fn listed(&mut self, relist: &mut Relist, object: Arc<Object>) -> Vec<Change> {
        let key = object.key.clone();
        relist.listed.insert(key.clone());
        let same = |seen: &Arc<Object>| seen.uid == object.uid && seen.version == object.version && seen.version != 0;
        if self.seen.get(&key).is_some_and(same) {
            return Vec::new();
        }
        // One step may now hold another writer's change beside ours, so none counts as an echo.
        if let Some(pending) = self.pending.get_mut(&key) {
            pending.own.clear();
        }
        self.edit(&key, |store| store.insert(object))
    }

    /// Ends the list of one watch: whatever it did not show is gone.
    pub fn end_relist(&mut self, relist: Relist, watch: &str, version: u64) -> Vec<Change> {
        self.advance(watch, version);
        let unlisted = self.seen.keys().filter(|key| !relist.listed.contains(key));
        let keys = unlisted.chain(self.pending.keys()).filter(|key| watch.is_empty() || key.namespace() == Some(watch));
        let mut changes = Vec::new();
        for key in keys.cloned().collect::<BTreeSet<_>>() {
            changes.extend(self.edit(&key, |store| {
                let mut gone =
                    Vec::from_iter((!relist.listed.contains(&key)).then(|| store.seen.remove(&key)).flatten());
                let outdated = |(known, at, learnt): &mut (Known, u64, u64)| {
                    *learnt < relist.began || matches!(known, Known::Present(_)) && *at <= version
                };
                let ahead = store.pending.get_mut(&key).and_then(|pending| pending.ahead.take_if(outdated));
                // We made it, and it went before any watch showed it.
                if let Some((Known::Present(ours), ..)) = ahead
                    && store.seen.get(&key).into_iter().chain(&gone).all(|other| other.uid != ours.uid)
                {
                    gone.push(ours);
                }
                gone.into_iter().map(|last| Change::new(Some(last), None)).collect()
            }));
        }
        changes
    }

    pub fn begin_write(&mut self, key: &Key) {
        self.pending.entry(key.clone()).or_default().writes_in_flight += 1;
    }

    pub fn end_write(&mut self, key: &Key) -> Vec<Change> {
        self.edit(key, |store| {
            if let Some(pending) = store.pending.get_mut(key) {
                pending.writes_in_flight = pending.writes_in_flight.saturating_sub(1);
            }
            Vec::new()
        })
    }

    /// Takes in an answer. `writer` is set if a write of ours brought this state about.
    pub fn learn(&mut self, key: &Key, known: Known, writer: Option<&Writer>) -> Vec<Change> {
        self.edit(key, |store| {
            let current = store.get(key);
            let pending = store.pending.entry(key.clone()).or_default();
            let (echo, version) = match &known {
                Known::Present(object) => {
                    let newest = pending.ahead.as_ref().is_none_or(|(_, at, _)| *at < object.version);
                    (Echo::Version(object.version), newest.then_some(object.version))
                }
                Known::Absent(uid) => {
                    (Echo::Departure(uid.clone()), current.filter(|now| now.uid == *uid).map(|now| now.version))
                }
            };
            pending.own.extend(writer.map(|writer| (echo, writer.clone())));
            if let Some(version) = version {
                pending.ahead = Some((known, version, store.clock));
            }
            Vec::new()
        })
    }

    fn insert(&mut self, object: Arc<Object>) -> Vec<Change> {
        match self.seen.insert(object.key.clone(), object.clone()) {
            Some(old) if old.uid != object.uid => vec![Change::new(Some(old), None), Change::new(None, Some(object))],
            old => vec![Change::new(old, Some(object))],
        }
    }

    /// Changes one key, keeps the indexes in step, and returns the changes that can be reported now.
    fn edit(&mut self, key: &Key, edit: impl FnOnce(&mut Self) -> Vec<Change>) -> Vec<Change> {
        let before = self.get(key);
        let changes = edit(self);
        let changes = self.settle(key, changes);
        let after = self.get(key);
        let state = |object: &Option<Arc<Object>>| object.as_ref().map(|object| (object.version, object.uid.clone()));
        if state(&before) != state(&after) || after.as_ref().is_some_and(|after| after.version == 0) {
            for (indexer, index) in &mut self.indexes {
                for entry in before.iter().flat_map(|object| entries(indexer, object)) {
                    index.remove(&entry);
                }
                index.extend(after.iter().flat_map(|object| entries(indexer, object)));
            }
        }
        changes
    }

    fn settle(&mut self, key: &Key, changes: Vec<Change>) -> Vec<Change> {
        let Some(pending) = self.pending.get_mut(key) else { return changes };
        let progress = key.namespace().and_then(|watch| self.progress.get(watch)).or_else(|| self.progress.get(""));
        pending.ahead.take_if(|(known, version, _)| {
            let still_shown = |uid| self.seen.get(key).is_some_and(|seen| seen.uid == uid);
            progress.is_some_and(|progress| progress >= version)
                && !matches!(known, Known::Absent(uid) if still_shown(uid.clone()))
        });
        pending.held.extend(changes);
        if pending.writes_in_flight > 0 {
            return Vec::new();
        }
        let mut changes = std::mem::take(&mut pending.held);
        for change in &mut changes {
            let echo = match (&change.old, &change.new) {
                (_, Some(new)) => Echo::Version(new.version),
                (old, None) => Echo::Departure(old.as_ref().map(|old| old.uid.clone()).unwrap_or_default()),
            };
            change.writer = pending.own.iter().position(|(own, _)| *own == echo).map(|at| pending.own.remove(at).1);
        }
        if pending.ahead.is_none() {
            self.pending.remove(key);
        }
        changes
    }
}

fn entries(indexer: &Indexer, object: &Object) -> Vec<Entry> {
    indexer(object).into_iter().map(|value| (value.into(), object.key.clone())).collect()
}

#[cfg(test)]
mod tests;

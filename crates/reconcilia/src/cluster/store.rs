//! The objects of one cache: what the watch has shown, and on top of that what our own requests have.
//!
//! This is a state machine without I/O. Reads see both layers. Changes are reported from the watch alone, in its
//! order, and one that is the echo of a write of ours names the writer.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map},
    sync::Arc,
};

use super::{
    change::{Change, Writer},
    index_entries::{IndexEntries, Indexer},
    passed_over::{Owners, PassedOver},
    timeline::goes_back,
};
use crate::object::{Key, Object};

/// Watches are named by their namespace, and this names the watch across all of them.
pub(super) const ALL_NAMESPACES: &str = "";

fn covers(watch: &str, key: &Key) -> bool {
    watch == ALL_NAMESPACES || key.namespace() == Some(watch)
}

/// What an answer showed.
#[derive(Debug, Clone)]
pub(super) enum Known {
    Present(Arc<Object>),
    /// This uid was deleted.
    Absent(Box<str>),
    /// This uid exists at this version, outside the selector.
    Unselected {
        uid: Box<str>,
        version: u64,
    },
}

impl Known {
    fn uid(&self) -> &str {
        match self {
            Self::Present(object) => &object.uid,
            Self::Absent(uid) | Self::Unselected { uid, .. } => uid,
        }
    }
}

/// The store's own clock, which advances when a list begins and when it ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tick(u64);

/// What is known of one key beyond the watch.
#[derive(Default)]
struct Pending {
    ahead: Option<Ahead>,
    writes_in_flight: u32,
    /// Changes that came while a write was in flight. Only its answer tells whether one is its echo.
    held: Vec<Change>,
    expected: Vec<ExpectedEcho>,
}

/// An answer that the watch has not caught up with.
struct Ahead {
    known: Known,
    /// The version that the watch must reach.
    version: u64,
    learnt: Tick,
}

/// A write of ours that the watch has yet to report.
struct ExpectedEcho {
    echo: Echo,
    writer: Writer,
}

enum Echo {
    Version(u64),
    Deletion(Box<str>),
    /// The watch reports an exit from the selector with the version of the write that caused it. If the labels were
    /// gone before our write, that is another version, and the exit is somebody else's doing.
    Exit(u64),
}

impl Echo {
    fn matches(&self, change: &Change) -> bool {
        match (self, &change.old, &change.new) {
            (Self::Version(version), _, Some(new)) => new.version == *version,
            (Self::Deletion(uid), Some(last), None) => last.uid == *uid,
            (Self::Exit(version), Some(last), None) => last.version == *version,
            _ => false,
        }
    }
}

/// A list in progress.
pub(super) struct Relist {
    began: Tick,
    listed: BTreeSet<Key>,
    /// What its changes are to say.
    pub initial: bool,
    pub rewound: bool,
}

#[derive(Default)]
pub(super) struct Store {
    seen: BTreeMap<Key, Arc<Object>>,
    /// What the watch has shown and only other replicas keep. No key is both here and in `seen`.
    passed_over: PassedOver,
    pending: BTreeMap<Key, Pending>,
    /// The version that each watch has reached, by its namespace.
    progress: BTreeMap<String, u64>,
    indexes: Vec<IndexEntries>,
    /// For each tracker, how reads have changed since it last asked.
    trackers: Vec<BTreeMap<Key, Change>>,
    clock: Tick,
    last_list_ended: Tick,
}

impl Store {
    pub fn now(&self) -> Tick {
        self.clock
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        let seen = self.seen.get(key);
        let Some(ahead) = self.pending.get(key).and_then(|pending| pending.ahead.as_ref()) else {
            return seen.cloned();
        };
        let newer = seen.filter(|seen| seen.version > ahead.version);
        match &ahead.known {
            Known::Present(ours) => newer.or(Some(ours)),
            Known::Absent(uid) => newer.filter(|newer| newer.uid != *uid),
            Known::Unselected { uid, version } => newer.filter(|newer| newer.uid != *uid || newer.version > *version),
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

    /// The same for one key, unless it has been passed over.
    pub fn seen(&self, key: &Key) -> Option<&Arc<Object>> {
        self.seen.get(key)
    }

    /// The keys of all that one watch has shown.
    pub fn keys_of(&self, watch: &str) -> impl Iterator<Item = &Key> {
        self.seen.keys().chain(self.passed_over.keys()).filter(move |key| covers(watch, key))
    }

    pub fn passed_over(&self) -> &PassedOver {
        &self.passed_over
    }

    pub fn len(&self) -> usize {
        self.seen.len()
    }

    /// The function is not asked again about an object whose status alone has changed.
    pub fn add_index(&mut self, indexer: Indexer) -> usize {
        let mut index = IndexEntries::new(indexer);
        self.all().iter().for_each(|object| index.replace(None, Some(object)));
        self.indexes.push(index);
        self.indexes.len() - 1
    }

    pub fn indexed(&self, index: usize, value: &str) -> Vec<Arc<Object>> {
        self.indexes[index].keys_with(value).filter_map(|key| self.get(key)).collect()
    }

    pub fn is_index_empty(&self, index: usize) -> bool {
        self.indexes[index].is_empty()
    }

    pub fn index_values(&self, index: usize) -> Vec<String> {
        self.indexes[index].values()
    }

    /// Starts to record how reads change, with all that they show now as arrivals.
    pub fn add_tracker(&mut self) -> usize {
        let arrival = |object: Arc<Object>| (object.key.clone(), Change::new(None, Some(object)));
        self.trackers.push(self.all().into_iter().map(arrival).collect());
        self.trackers.len() - 1
    }

    /// For each key that has changed since the last call, what a read showed then and what it shows now.
    pub fn take_tracked(&mut self, tracker: usize) -> Vec<Change> {
        std::mem::take(&mut self.trackers[tracker]).into_values().collect()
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
            store.passed_over.forget(&last.key);
            vec![Change::new(Some(last), None)]
        })
    }

    /// The same under a field selector. An answer that is ahead was only presumed to match it, and nothing would take it out.
    pub fn left_or_removed(&mut self, last: Arc<Object>) -> Vec<Change> {
        self.edit(&last.key.clone(), |store| {
            store.seen.remove(&last.key);
            store.passed_over.forget(&last.key);
            if let Some(pending) = store.pending.get_mut(&last.key) {
                pending.ahead.take_if(|ahead| matches!(&ahead.known, Known::Present(known) if known.uid == last.uid));
            }
            vec![Change::new(Some(last), None)]
        })
    }

    /// The watch showed a state that only other replicas keep.
    pub fn pass_over(&mut self, object: &Object, owners: Owners) -> Vec<Change> {
        self.edit(&object.key, |store| {
            store.passed_over.note(object, owners);
            Vec::from_iter(store.seen.remove(&object.key).map(|last| Change::new(Some(last), None)))
        })
    }

    /// The same where a list did.
    pub fn pass_over_listed(&mut self, relist: &mut Relist, object: &Object, owners: Owners) -> Vec<Change> {
        relist.listed.insert(object.key.clone());
        self.pass_over(object, owners).into_iter().map(|change| Change { rewound: relist.rewound, ..change }).collect()
    }

    /// Drops an object that another replica now keeps, unless the watch has shown a newer state.
    pub fn evict(&mut self, object: &Object, owners: Owners) -> Vec<Change> {
        let Some(seen) = self.seen.get(&object.key).filter(|seen| seen.version <= object.version).cloned() else {
            return Vec::new();
        };
        self.pass_over(&seen, owners).into_iter().map(|change| Change { unwatched: true, ..change }).collect()
    }

    /// Stores an object if it is the state that was passed over. Any later one is the watch's to bring.
    pub fn take_in(&mut self, object: Arc<Object>) -> Vec<Change> {
        if self.passed_over.version(&object.key) != Some(object.version) {
            return Vec::new();
        }
        self.applied(object).into_iter().map(|change| Change { initial: true, listed: true, ..change }).collect()
    }

    pub fn begin_relist(&mut self) -> Relist {
        self.clock.0 += 1;
        Relist { began: self.clock, listed: BTreeSet::new(), initial: false, rewound: false }
    }

    /// Whether a list can show this object only if the cluster has gone back in time.
    pub fn is_belied_by(&self, relist: &Relist, listed: &Object) -> bool {
        let seen = self.seen.get(&listed.key);
        // The watch has passed this version, so it has shown this very state, and nothing since.
        let is_unheard_of = (1..=self.progress_at(&listed.key).unwrap_or(0)).contains(&listed.version)
            && seen.is_none_or(|seen| seen.version != listed.version || seen.uid != listed.uid)
            && self.passed_over.version(&listed.key) != Some(listed.version);
        let ahead = self.pending.get(&listed.key).and_then(|pending| pending.ahead.as_ref());
        let ahead = ahead.filter(|ahead| ahead.learnt < relist.began);
        // An answer about a later namesake has told that what the watch shows is gone.
        let is_outlived = seen.zip(ahead).is_some_and(|(seen, ahead)| {
            seen.uid == listed.uid && *seen.uid != *ahead.known.uid() && seen.version < ahead.version
        });
        let undoes_answer = ahead.is_some_and(|ahead| match &ahead.known {
            Known::Present(known) => goes_back(known, listed),
            Known::Absent(uid) => *uid == listed.uid,
            Known::Unselected { uid, version } => *uid == listed.uid && listed.version < *version,
        });
        is_unheard_of || is_outlived || undoes_answer || seen.is_some_and(|seen| goes_back(seen, listed))
    }

    /// The highest version that one watch, or an answer that came before `relist`, has shown.
    pub fn highest_version(&self, relist: &Relist, watch: &str) -> u64 {
        let aheads = self.pending.values().filter_map(|pending| pending.ahead.as_ref());
        let answered = aheads.filter(|ahead| ahead.learnt < relist.began).map(|ahead| ahead.version);
        answered.chain(self.progress.get(watch).copied()).max().unwrap_or(0)
    }

    pub fn listed(&mut self, relist: &mut Relist, object: Arc<Object>) -> Vec<Change> {
        let key = object.key.clone();
        relist.listed.insert(key.clone());
        let same = self.seen.get(&key).filter(|seen| seen.is_same_state(&object)).cloned();
        if same.is_some() && !relist.rewound {
            return Vec::new();
        }
        self.edit_unversioned(&key, |store| {
            if let Some(pending) = store.pending.get_mut(&key) {
                // One step may now hold another writer's change beside ours, so none counts as an echo.
                pending.expected.clear();
                pending.ahead.take_if(|ahead| relist.rewound && ahead.learnt < relist.began);
            }
            let Relist { initial, rewound, .. } = *relist;
            let changes = store.insert(same.unwrap_or(object));
            changes.into_iter().map(|change| Change { initial, listed: true, rewound, ..change }).collect()
        })
    }

    /// Ends the list of one watch: whatever it did not show is gone.
    pub fn end_relist(&mut self, relist: Relist, watch: &str, version: u64) -> Vec<Change> {
        self.advance(watch, version);
        self.clock.0 += 1;
        self.last_list_ended = self.clock;
        self.passed_over.retain(|key| !covers(watch, key) || relist.listed.contains(key));
        let unlisted = self.seen.keys().filter(|key| !relist.listed.contains(key));
        let keys = unlisted.chain(self.pending.keys()).filter(|key| covers(watch, key));
        let mut changes = Vec::new();
        for key in keys.cloned().collect::<BTreeSet<_>>() {
            changes.extend(self.edit(&key, |store| {
                let mut gone =
                    Vec::from_iter((!relist.listed.contains(&key)).then(|| store.seen.remove(&key)).flatten());
                let outdated = |ahead: &mut Ahead| {
                    ahead.learnt < relist.began || matches!(ahead.known, Known::Present(_)) && ahead.version <= version
                };
                let ahead = store.pending.get_mut(&key).and_then(|pending| pending.ahead.take_if(outdated));
                // An object that we made may have been deleted before any watch showed it.
                if let Some(Ahead { known: Known::Present(ours), .. }) = ahead
                    && store.seen.get(&key).into_iter().chain(&gone).all(|other| other.uid != ours.uid)
                {
                    gone.push(ours);
                }
                gone.into_iter()
                    .map(|last| Change { rewound: relist.rewound, ..Change::new(Some(last), None) })
                    .collect()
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

    /// Takes in the answer to a request. `writer` is set if a write of ours brought this state about.
    pub fn learn(&mut self, key: &Key, known: Known, sent: Tick, writer: Option<&Writer>) -> Vec<Change> {
        self.edit(key, |store| {
            let shown = store.get(key);
            let shown_version = |uid: &str| shown.filter(|shown| *shown.uid == *uid).map(|shown| shown.version);
            let missed = match &known {
                Known::Present(object) if store.has_missed(object, sent) => {
                    vec![Change::new(Some(object.clone()), None)]
                }
                _ => Vec::new(),
            };
            let pending = store.pending.entry(key.clone()).or_default();
            let (echo, version) = match &known {
                Known::Present(object) => {
                    let is_newest = pending.ahead.as_ref().is_none_or(|ahead| ahead.version < object.version);
                    (Echo::Version(object.version), is_newest.then_some(object.version))
                }
                Known::Absent(uid) => (Echo::Deletion(uid.clone()), shown_version(uid)),
                Known::Unselected { uid, version } => (Echo::Exit(*version), shown_version(uid)),
            };
            pending.expected.extend(writer.map(|writer| ExpectedEcho { echo, writer: writer.clone() }));
            if let Some(version) = version {
                pending.ahead = Some(Ahead { known, version, learnt: store.clock });
            }
            missed
        })
    }

    /// Whether an object that an answer shows has come and gone in a gap between two watches. That is so if a list
    /// which is newer than the answer ended meanwhile without it. No event will ever report its departure.
    fn has_missed(&self, object: &Object, sent: Tick) -> bool {
        let held = self.pending.get(&object.key).into_iter().flat_map(|pending| &pending.held);
        let mut shown = self.seen.get(&object.key).into_iter().chain(held.flat_map(Change::states));
        self.last_list_ended > sent
            && (1..=self.progress_at(&object.key).unwrap_or(0)).contains(&object.version)
            && shown.all(|shown| shown.uid != object.uid)
    }

    /// The version that the watch which covers `key` has reached.
    pub fn progress_at(&self, key: &Key) -> Option<u64> {
        key.namespace()
            .and_then(|watch| self.progress.get(watch))
            .or_else(|| self.progress.get(ALL_NAMESPACES))
            .copied()
    }

    fn insert(&mut self, object: Arc<Object>) -> Vec<Change> {
        self.passed_over.forget(&object.key);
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
            if before.as_ref().zip(after.as_ref()).is_none_or(|(before, after)| !after.is_same_beside_status(before)) {
                self.reindex(before.as_deref(), after.as_deref());
            }
            self.track(key, before, after);
        }
        changes
    }

    /// The same, where a version may have come round a second time.
    fn edit_unversioned(&mut self, key: &Key, edit: impl FnOnce(&mut Self) -> Vec<Change>) -> Vec<Change> {
        let before = self.get(key);
        let changes = edit(self);
        let changes = self.settle(key, changes);
        let after = self.get(key);
        self.reindex(before.as_deref(), after.as_deref());
        self.track(key, before, after);
        changes
    }

    fn reindex(&mut self, before: Option<&Object>, after: Option<&Object>) {
        self.indexes.iter_mut().for_each(|index| index.replace(before, after));
    }

    fn track(&mut self, key: &Key, before: Option<Arc<Object>>, after: Option<Arc<Object>>) {
        for tracker in &mut self.trackers {
            match tracker.entry(key.clone()) {
                btree_map::Entry::Vacant(free) => drop(free.insert(Change::new(before.clone(), after.clone()))),
                // An object that came and went unread leaves no trace, so a tracker that nobody asks stays bounded.
                btree_map::Entry::Occupied(unread) if unread.get().old.is_none() && after.is_none() => {
                    drop(unread.remove())
                }
                btree_map::Entry::Occupied(mut unread) => unread.get_mut().new = after.clone(),
            }
        }
    }

    /// Forgets an answer that the watch has caught up with, and releases the changes that no write holds back.
    fn settle(&mut self, key: &Key, changes: Vec<Change>) -> Vec<Change> {
        let progress = self.progress_at(key);
        let Some(pending) = self.pending.get_mut(key) else { return changes };
        let seen = self.seen.get(key);
        pending.ahead.take_if(|ahead| {
            let awaits_departure = seen.is_some_and(|seen| match &ahead.known {
                Known::Present(_) => false,
                Known::Absent(uid) => seen.uid == *uid,
                Known::Unselected { uid, version } => seen.uid == *uid && seen.version <= *version,
            });
            progress >= Some(ahead.version) && !awaits_departure
        });
        pending.held.extend(changes);
        if pending.writes_in_flight > 0 {
            return Vec::new();
        }
        let mut changes = std::mem::take(&mut pending.held);
        for change in &mut changes {
            let position = pending.expected.iter().position(|expected| expected.echo.matches(change));
            change.writer = position.map(|position| pending.expected.remove(position).writer);
        }
        if pending.ahead.is_none() {
            self.pending.remove(key);
        }
        changes
    }
}

#[cfg(test)]
mod tests;

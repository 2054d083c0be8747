//! One cache: a store, the health of the watches that fill it, and those who listen to its changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use anyhow::anyhow;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::{sync::Notify, time::Instant};

use super::{
    change::{Change, Writer},
    health::{Absence, Activity, Epoch, Health, Sight},
    index_entries::Indexer,
    passed_over::Owners,
    portion::{Portion, Sharing},
    share::Share,
    store::{ALL_NAMESPACES, Store},
    timeline::{Rewinds, Timeline},
};
use crate::{
    failure::Retry,
    object::{Address, ClusterId, Key, Kind, Namespaces, Object, Packer, Selector},
};

/// What a cache holds. Those who ask a cluster for the same get the same cache.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct CacheSpec {
    pub kind: Kind,
    pub labels: Selector,
    pub fields: String,
    pub scope: Scope,
    pub content: Content,
    pub sharing: Sharing,
    /// Whether it is closed again once it is not needed. Such a cache is never shared.
    pub is_on_demand: bool,
}

impl CacheSpec {
    pub fn new(kind: &Kind, labels: Selector, scope: Scope) -> Self {
        let scope = if kind.is_namespaced() { scope } else { Scope::Fixed(Namespaces::All) };
        Self {
            kind: kind.clone(),
            labels,
            fields: String::new(),
            scope,
            content: Content::Object,
            sharing: Sharing::Whole,
            is_on_demand: false,
        }
    }

    /// Whether an object that leaves the cache has been deleted.
    pub fn selects_all(&self) -> bool {
        self.labels.selects_all() && self.fields.is_empty()
    }
}

/// The namespaces that a cache covers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Scope {
    Fixed(Namespaces),
    /// The namespaces in which primaries are watched, and these.
    WatchedAnd(BTreeSet<String>),
}

impl Scope {
    pub const WATCHED: Self = Self::WatchedAnd(BTreeSet::new());

    pub fn resolve(&self, watched: &Namespaces) -> Namespaces {
        match self {
            Self::Fixed(namespaces) => namespaces.clone(),
            Self::WatchedAnd(further) => watched.union(&Namespaces::Only(further.clone())),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Metadata,
    Object,
    ObjectAndManagedFields,
}

/// Some of a cache's watches. Without a namespace, either takes in all of them.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Reach<'a> {
    /// The one that covers this namespace.
    Namespace(Option<&'a str>),
    /// All that a primary in this namespace can need. Other primaries' namespaces are not among them.
    PrimaryIn(Option<&'a str>),
}

impl Reach<'_> {
    pub const ALL: Self = Self::Namespace(None);
}

/// It runs in the watch's task and under the cache's lock, so it must never call an author's function.
type Listener = Box<dyn Fn(&Change) + Send + Sync>;

pub(crate) struct Cache {
    pub cluster: ClusterId,
    pub spec: CacheSpec,
    /// This lock is held from a change until it has been reported, which keeps the reports in order.
    listeners: Mutex<Vec<Listener>>,
    /// This lock may be taken under `listeners`, and no other is taken under it.
    store: RwLock<Store>,
    /// The health of each watch, by its namespace. Only the timeline's locks are taken under this one.
    watches: RwLock<BTreeMap<String, Health>>,
    pub(super) timeline: Arc<Timeline>,
    pub(super) portion: Portion,
    /// No other lock is taken under this one.
    packer: Mutex<Packer>,
    served_changes: AtomicU64,
    pub(super) retry: Notify,
}

impl Cache {
    pub(super) fn new(cluster: ClusterId, spec: CacheSpec, timeline: Arc<Timeline>, share: Arc<Share>) -> Self {
        Self {
            cluster,
            portion: Portion::new(share, spec.sharing),
            spec,
            listeners: Mutex::default(),
            store: RwLock::default(),
            watches: RwLock::default(),
            timeline,
            packer: Mutex::default(),
            served_changes: AtomicU64::new(0),
            retry: Notify::new(),
        }
    }

    pub fn address(&self, key: &Key) -> Address {
        Address::new(self.cluster, &self.spec.kind, key)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.store.read().get(key)
    }

    pub fn all(&self) -> Vec<Arc<Object>> {
        self.store.read().all()
    }

    pub fn len(&self) -> usize {
        self.store.read().len()
    }

    /// Adds an index whose function is the library's own and reads no status, and returns its number. An author's function
    /// would run under the store's lock here, so it goes into an [`Index`](super::index::Index).
    pub fn add_index(&self, indexer: Indexer) -> usize {
        self.store.write().add_index(indexer)
    }

    pub fn indexed(&self, index: usize, value: &str) -> Vec<Arc<Object>> {
        self.store.read().indexed(index, value)
    }

    pub fn is_index_empty(&self, index: usize) -> bool {
        self.store.read().is_index_empty(index)
    }

    /// Each value that an index has.
    pub fn index_values(&self, index: usize) -> Vec<String> {
        self.store.read().index_values(index)
    }

    /// Starts to record how reads change, and returns the number of that record.
    pub fn track(&self) -> usize {
        self.store.write().add_tracker()
    }

    /// How reads have changed since the last call. Unlike a listener, it hears of our own writes at once.
    pub fn take_tracked(&self, tracker: usize) -> Vec<Change> {
        self.store.write().take_tracked(tracker)
    }

    /// Reports what the cache holds as arrivals, and every change from then on.
    pub fn listen(&self, listener: impl Fn(&Change) + Send + Sync + 'static) {
        let mut listeners = self.listeners.lock();
        let present = self.store.read().replay();
        present.iter().for_each(&listener);
        listeners.push(Box::new(listener));
    }

    /// Reports what the cache holds as arrivals, with no change coming in between.
    pub fn replay(&self, listener: impl Fn(&Change)) {
        let _in_order = self.listeners.lock();
        let present = self.store.read().replay();
        present.iter().for_each(listener);
    }

    /// Returns once the listeners have heard of every watch event that a read could already show.
    pub fn wait_for_listeners(&self) {
        drop(self.listeners.lock());
    }

    pub fn covers(&self, namespace: Option<&str>) -> bool {
        let watches = self.watches.read();
        watches.contains_key(ALL_NAMESPACES) || namespace.is_some_and(|namespace| watches.contains_key(namespace))
    }

    pub fn is_filled(&self) -> bool {
        self.watches.read().values().all(|health| health.listed_in.is_some())
    }

    /// Whether the watch that covers a primary in `namespace` has ever listed.
    pub fn is_filled_in(&self, namespace: &str) -> bool {
        let watches = self.watches.read();
        watches.get(ALL_NAMESPACES).or(watches.get(namespace)).is_some_and(|health| health.listed_in.is_some())
    }

    /// Looks for something among the watches that `reach` takes in.
    pub(super) fn find<T>(&self, reach: Reach, find: impl Fn(&Health, Sight) -> Option<T>) -> Option<T> {
        let (watches, past) = (self.watches.read(), self.timeline.past());
        let find = |health: &Health| find(health, health.sight(past));
        let named = |namespace: &str| watches.get(namespace).and_then(find);
        match (reach, &self.spec.scope) {
            (Reach::Namespace(Some(namespace)), _) => named(ALL_NAMESPACES).or_else(|| named(namespace)),
            (Reach::PrimaryIn(Some(namespace)), Scope::WatchedAnd(further)) => {
                [ALL_NAMESPACES, namespace].into_iter().chain(further.iter().map(String::as_str)).find_map(named)
            }
            _ => watches.values().find_map(find),
        }
    }

    /// Whether the watches that `reach` takes in show the cluster as it is.
    pub fn is_current(&self, reach: Reach) -> bool {
        self.find(reach, |_, sight| (sight != Sight::Current).then_some(())).is_none()
    }

    /// Whether each of them has either worked or failed. A list alone does not tell.
    pub fn is_proven(&self, reach: Reach) -> bool {
        let is_open = |health: &Health, sight: Sight| match sight {
            Sight::Current => !health.was_accepted && health.absence.is_none(),
            _ => health.problem().is_none(),
        };
        self.find(reach, |health, sight| is_open(health, sight).then_some(())).is_none()
    }

    /// Fails unless they are current. While they are only listing, the error says to start over.
    pub fn check_current(&self, reach: Reach) -> anyhow::Result<()> {
        if self.is_current(reach) {
            return Ok(());
        }
        let failing =
            |_: &Health, sight: Sight| if let Sight::Failing(why) = sight { Some(anyhow!("{why}")) } else { None };
        Err(self.find(reach, failing).unwrap_or_else(|| Retry::stale(self.still_listing())))
    }

    fn still_listing(&self) -> String {
        format!("still listing {}", self.spec.kind.resource())
    }

    /// Whether a watch that `reach` takes in is about to be current, so that it is worth waiting for.
    pub fn is_awaited(&self, reach: Reach) -> bool {
        let is_about_to_start = matches!((reach, &self.spec.scope), (Reach::PrimaryIn(home @ Some(_)), Scope::WatchedAnd(_)) if !self.covers(home));
        is_about_to_start || self.find(reach, |_, sight| (sight == Sight::Awaited).then_some(())).is_some()
    }

    /// Whether nothing that may be relied on dates from before `epoch`.
    pub(super) fn is_listed_since(&self, epoch: Epoch) -> bool {
        let is_older = |health: &Health, sight: Sight| sight == Sight::Current && health.listed_in < Some(epoch);
        epoch == Epoch::default()
            || self.find(Reach::ALL, |health, sight| is_older(health, sight).then_some(())).is_none()
    }

    /// Whether one watch is open, or only being renewed, so that it has missed nothing.
    pub(super) fn is_unbroken(&self, namespace: &str) -> bool {
        let is_it = |health: &Health| health.absence.is_none() && health.sight(self.timeline.past()) == Sight::Current;
        self.watches.read().get(namespace).is_some_and(is_it)
    }

    /// How often the cluster has gone back in time.
    pub fn rewinds(&self) -> Rewinds {
        self.timeline.past().rewinds
    }

    /// Whether the watch that covers `namespace` has listed since the count became `rewinds`.
    pub(super) fn is_in_timeline(&self, namespace: Option<&str>, rewinds: Rewinds) -> bool {
        self.find(Reach::Namespace(namespace), |health, _| (health.rewinds != rewinds).then_some(())).is_none()
    }

    /// When a failing watch of its cluster has last worked again.
    pub fn recovered_at(&self) -> Option<Instant> {
        self.timeline.past().recovered_at
    }

    /// Whether the server says that it does not have this kind, at any version.
    pub fn is_unserved(&self) -> bool {
        self.watches.read().values().any(|health| health.absence == Some(Absence::Kind))
    }

    /// How often the kind has come or gone. The server's first answer does not count, since no job starts before it.
    pub fn served_changes(&self) -> u64 {
        self.served_changes.load(SeqCst)
    }

    /// Cuts short the backoff of the watches that are failing.
    pub fn retry_now(&self) {
        self.retry.notify_waiters();
    }

    /// Why watches are failing.
    pub fn problems(&self) -> Vec<String> {
        self.watches.read().values().filter_map(Health::problem).map(str::to_owned).collect()
    }

    /// The same, and that a first list has not ended or a later one is overdue.
    pub fn shortcomings(&self) -> Vec<String> {
        let is_late = |health: &Health, sight: Sight| {
            (health.problem().is_none() && (health.listed_in.is_none() || sight == Sight::Overdue)).then_some(())
        };
        self.problems().into_iter().chain(self.find(Reach::ALL, is_late).map(|()| self.still_listing())).collect()
    }

    pub(super) fn store(&self) -> RwLockReadGuard<'_, Store> {
        self.store.read()
    }

    /// Changes the store in a way that there is nothing to report of.
    pub(super) fn with_store<T>(&self, change: impl FnOnce(&mut Store) -> T) -> T {
        change(&mut self.store.write())
    }

    /// Changes the store, and reports the changes that this returns.
    pub(super) fn edit(&self, edit: impl FnOnce(&mut Store) -> Vec<Change>) {
        let listeners = self.listeners.lock();
        let changes = edit(&mut self.store.write());
        for change in &changes {
            listeners.iter().for_each(|listener| listener(change));
        }
    }

    /// Whether an object belongs in this replica's share of the cache.
    pub(super) fn keeps(&self, object: &Object) -> bool {
        self.foreign_owners(object).is_none()
    }

    pub(super) fn foreign_owners(&self, object: &Object) -> Option<Owners> {
        self.portion.foreign_owners(&self.spec.kind, object)
    }

    /// Whether it has passed over an object that it is now to keep.
    pub(super) fn lacks(&self, key: &Key) -> bool {
        let owners = self.store.read().passed_over().owners(key);
        owners.is_some_and(|owners| self.portion.keeps_those_of(owners))
    }

    /// Stores an object that it [`lacks`](Self::lacks). That is no news to the lane of `reader`.
    pub(super) fn take_in(&self, object: Object, reader: Option<&Writer>) {
        if self.lacks(&object.key) {
            let object = self.for_store(object);
            let as_echo = |change| Change { writer: reader.cloned(), ..change };
            self.edit(|store| store.take_in(object).into_iter().map(as_echo).collect());
        }
    }

    /// Fails if other replicas keep what an author asks for: one object, or else all. A later try finds it here too.
    pub(super) fn check_has(&self, key: Option<&Key>) -> anyhow::Result<()> {
        let foreign_owners = |key| {
            let store = self.store.read();
            store.passed_over().owners(key).filter(|_| store.get(key).is_none())
        };
        let has_it = match key.map(foreign_owners) {
            Some(None) => true,
            Some(Some(owners)) if self.portion.keeps_those_of(owners) => {
                // It is on its way. A mapper does not try again, and the end of a list that was asked for makes up for that.
                self.portion.share.ask_for_list();
                false
            }
            _ => self.is_listed_since(self.portion.make_whole()),
        };
        if has_it { Ok(()) } else { Err(Retry::stale(self.still_listing())) }
    }

    /// Drops what belongs to buckets that this replica has given up.
    pub fn evict(&self) {
        let all = if self.portion.keeps_all() { Vec::new() } else { self.all() };
        for object in all {
            self.foreign_owners(&object).into_iter().for_each(|owners| self.edit(|store| store.evict(&object, owners)));
        }
    }

    /// The answer to a write is not packed like this, since it stays just until its echo.
    pub(super) fn for_store(&self, object: Object) -> Arc<Object> {
        let mut object = self.trim(&object).unwrap_or(object).packed(&mut self.packer.lock());
        self.get(&object.key).inspect(|earlier| object.follow(earlier));
        Arc::new(object)
    }

    /// A copy without what this cache does not keep, if the object has any of that.
    pub(super) fn trim(&self, object: &Object) -> Option<Object> {
        match self.spec.content {
            Content::ObjectAndManagedFields => None,
            Content::Metadata => object.metadata_only(),
            Content::Object => object.without_managed_fields(),
        }
    }

    /// Updates a watch's health, and returns what it was.
    pub(super) fn report(&self, namespace: &str, update: impl FnOnce(&mut Health)) -> Health {
        let mut watches = self.watches.write();
        let Some(health) = watches.get_mut(namespace) else { return Health::new(self.timeline.past()) };
        let before = health.clone();
        update(health);
        let is_unserved = |health: &Health| health.absence == Some(Absence::Kind);
        if before.listed_in.is_some() && is_unserved(health) != is_unserved(&before) {
            self.served_changes.fetch_add(1, SeqCst);
        }
        if before.problem().is_some() && health.activity == Activity::Watching {
            self.timeline.note_recovery();
        }
        if *health != before {
            self.timeline.health_changed.raise();
        }
        before
    }

    /// Takes note that a list is getting on, which is news only if it was overdue.
    pub(super) fn note_progress(&self, namespace: &str) {
        let mut watches = self.watches.write();
        let Some(health) = watches.get_mut(namespace) else { return };
        if health.sight(self.timeline.past()) == Sight::Overdue {
            self.timeline.health_changed.raise();
        }
        if let Activity::Listing(since) = &mut health.activity {
            *since = Instant::now();
        }
    }

    /// Takes note of which watches there are to be, and drops what the others have shown.
    pub(super) fn set_watches(&self, namespaces: &BTreeSet<String>) {
        let mut watches = self.watches.write();
        let ended: Vec<_> = watches.extract_if(.., |namespace, _| !namespaces.contains(namespace)).collect();
        for namespace in namespaces {
            watches.entry(namespace.clone()).or_insert_with(|| Health::new(self.timeline.past()));
        }
        drop(watches);
        for (namespace, _) in ended {
            self.empty(&namespace);
        }
        self.timeline.health_changed.raise();
    }

    /// Drops what one watch has shown.
    pub(super) fn empty(&self, namespace: &str) {
        self.edit(|store| {
            let relist = store.begin_relist();
            let mut changes = store.end_relist(relist, namespace, 0);
            changes.iter_mut().for_each(|change| change.unwatched = true);
            changes
        });
    }
}

//! One cache: a store, the health of the watches that fill it, and those who listen to its changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Notify, watch};

use super::store::{ALL_NAMESPACES, Change, Indexer, Store};
use crate::object::{Address, ClusterId, Key, Kind, Namespaces, Object, Selector};

/// What a cache holds. Those who ask a cluster for the same get the same cache.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct CacheSpec {
    pub kind: Kind,
    pub labels: Selector,
    pub fields: String,
    pub scope: Scope,
    pub content: Content,
}

impl CacheSpec {
    pub fn new(kind: &Kind, labels: Selector, scope: Scope) -> Self {
        let scope = if kind.is_namespaced() { scope } else { Scope::Fixed(Namespaces::All) };
        Self { kind: kind.clone(), labels, fields: String::new(), scope, content: Content::Object }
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

/// Counts the times that all watches were started again from a new list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(super) u64);

/// How one watch is doing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Health {
    /// When a list was last read to its end, or the server last said that the kind does not exist.
    pub listed_in: Option<Epoch>,
    pub unserved: bool,
    pub problem: Option<String>,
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
    /// The health of each watch, by its namespace. No other lock is taken under this one.
    watches: RwLock<BTreeMap<String, Health>>,
    health_changed: watch::Sender<()>,
    served_changes: AtomicU64,
    pub(super) retry: Notify,
}

impl Cache {
    pub(super) fn new(cluster: ClusterId, spec: CacheSpec, health_changed: watch::Sender<()>) -> Self {
        Self {
            cluster,
            spec,
            listeners: Mutex::default(),
            store: RwLock::default(),
            watches: RwLock::default(),
            health_changed,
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

    /// Adds an index whose function is the library's own, and returns its number. An author's function would run
    /// under the store's lock here, so it goes into an [`Index`](super::index::Index).
    pub fn add_index(&self, indexer: Indexer) -> usize {
        self.store.write().add_index(indexer)
    }

    pub fn indexed(&self, index: usize, value: &str) -> Vec<Arc<Object>> {
        self.store.read().indexed(index, value)
    }

    /// Each value that an index has.
    pub fn index_values(&self, index: usize) -> Vec<String> {
        self.store.read().index_values(index)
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

    /// Whether all that a primary in `namespace` can need is there. Other primaries' namespaces do not hold it up.
    pub fn is_filled_for(&self, namespace: Option<&str>) -> bool {
        let (Scope::WatchedAnd(further), Some(namespace)) = (&self.spec.scope, namespace) else {
            return self.is_filled();
        };
        let watches = self.watches.read();
        let needed = [ALL_NAMESPACES, namespace].into_iter().chain(further.iter().map(String::as_str));
        (watches.contains_key(ALL_NAMESPACES) || watches.contains_key(namespace))
            && needed.filter_map(|namespace| watches.get(namespace)).all(|health| health.listed_in.is_some())
    }

    /// Whether nothing in it dates from before `epoch`.
    pub(super) fn is_listed_since(&self, epoch: Epoch) -> bool {
        self.watches.read().values().all(|health| health.listed_in.is_none_or(|listed_in| listed_in >= epoch))
    }

    /// Whether the server says that it does not have this kind, at any version.
    pub fn is_unserved(&self) -> bool {
        self.watches.read().values().any(|health| health.unserved)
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
        self.watches.read().values().filter_map(|health| health.problem.clone()).collect()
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
        let Some(health) = watches.get_mut(namespace) else { return Health::default() };
        let before = health.clone();
        update(health);
        if before.listed_in.is_some() && health.unserved != before.unserved {
            self.served_changes.fetch_add(1, SeqCst);
        }
        if *health != before {
            self.health_changed.send_replace(());
        }
        before
    }

    /// Takes note of which watches there are to be, and drops what the others have shown.
    pub(super) fn set_watches(&self, namespaces: &BTreeSet<String>) {
        let mut watches = self.watches.write();
        let ended: Vec<_> = watches.extract_if(.., |namespace, _| !namespaces.contains(namespace)).collect();
        for namespace in namespaces {
            watches.entry(namespace.clone()).or_default();
        }
        drop(watches);
        for (namespace, _) in ended {
            self.empty(&namespace);
        }
        self.health_changed.send_replace(());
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

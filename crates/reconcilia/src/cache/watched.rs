//! One cache: a store, the watches that feed it, and those who listen to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Selector, feed,
    store::{Change, Indexer, Store},
};
use crate::api::{Api, Key, Kind, Object, Query};

/// What a cache holds. Those who ask for the same get the same cache.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Spec {
    pub kind: Kind,
    pub labels: Selector,
    pub fields: String,
    pub reach: Reach,
    pub content: Content,
}

impl Spec {
    pub fn new(kind: &Kind, labels: Selector, reach: Reach) -> Self {
        let reach = if kind.is_namespaced() { reach } else { Reach::Cluster };
        Self { kind: kind.clone(), labels, fields: String::new(), reach, content: Content::Object }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Reach {
    Cluster,
    Namespaces(BTreeSet<String>),
    /// The namespaces in which primaries are watched, and these.
    WatchedAnd(BTreeSet<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Metadata,
    Object,
    ObjectAndManagedFields,
}

/// How one watch is doing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Health {
    /// A list has been read to its end, or the server has said that the kind does not exist.
    pub filled: bool,
    /// The same, since the watch was last started.
    pub fresh: bool,
    pub unserved: bool,
    pub problem: Option<String>,
}

struct Feed {
    health: Health,
    task: Option<AbortOnDropHandle<()>>,
}

type Listener = Box<dyn Fn(&Change) + Send + Sync>;

pub(crate) struct Cache {
    pub spec: Spec,
    pub api: Api,
    pub(super) watch_length: Duration,
    store: RwLock<Store>,
    /// Locked from a change until it has been reported, which keeps reports in order. Listeners may read the store.
    listeners: Mutex<Vec<Listener>>,
    /// By namespace. The empty name is the watch on all.
    feeds: RwLock<BTreeMap<String, Feed>>,
    health_changed: watch::Sender<()>,
}

impl Cache {
    pub(super) fn new(spec: Spec, api: Api, watch_length: Duration, health_changed: watch::Sender<()>) -> Self {
        let (store, listeners, feeds) = Default::default();
        Self { spec, api, watch_length, store, listeners, feeds, health_changed }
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

    pub fn covers(&self, namespace: Option<&str>) -> bool {
        let feeds = self.feeds.read();
        feeds.contains_key("") || namespace.is_some_and(|namespace| feeds.contains_key(namespace))
    }

    pub fn is_filled(&self) -> bool {
        self.feeds.read().values().all(|feed| feed.health.filled)
    }

    /// Whether all that a primary in `namespace` can need is there. Other primaries' namespaces do not hold it up.
    pub fn is_filled_for(&self, namespace: Option<&str>) -> bool {
        let (Reach::WatchedAnd(fixed), Some(namespace)) = (&self.spec.reach, namespace) else {
            return self.is_filled();
        };
        let feeds = self.feeds.read();
        let needed = ["", namespace].into_iter().chain(fixed.iter().map(String::as_str));
        (feeds.contains_key("") || feeds.contains_key(namespace))
            && needed.filter_map(|namespace| feeds.get(namespace)).all(|feed| feed.health.filled)
    }

    /// Whether nothing in it dates from before the last [`Caches::refresh`](super::Caches::refresh).
    pub fn is_fresh(&self) -> bool {
        self.feeds.read().values().all(|feed| feed.health.fresh || !feed.health.filled)
    }

    /// Whether the server says that it does not have this kind, at any version.
    pub fn is_unserved(&self) -> bool {
        self.feeds.read().values().any(|feed| feed.health.unserved)
    }

    /// Why watches are failing.
    pub fn problems(&self) -> Vec<String> {
        self.feeds.read().values().filter_map(|feed| feed.health.problem.clone()).collect()
    }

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

    pub(super) fn query(&self, namespace: &str) -> Query {
        Query {
            labels: self.spec.labels.to_string(),
            fields: self.spec.fields.clone(),
            metadata_only: self.spec.content == Content::Metadata,
            ..Query::new(&self.spec.kind, Some(namespace).filter(|namespace| !namespace.is_empty()))
        }
    }

    /// Updates a watch's health, and returns what it was.
    pub(super) fn report(&self, namespace: &str, update: impl FnOnce(&mut Health)) -> Health {
        let mut feeds = self.feeds.write();
        let Some(feed) = feeds.get_mut(namespace) else { return Health::default() };
        let before = feed.health.clone();
        update(&mut feed.health);
        if feed.health != before {
            self.health_changed.send_replace(());
        }
        before
    }

    /// Starts and stops watches to suit the namespaces in which primaries are watched. `None` stands for all.
    pub(super) fn follow(self: &Arc<Self>, watched: Option<&BTreeSet<String>>) {
        let wanted = match (&self.spec.reach, watched) {
            (Reach::Namespaces(fixed), _) => fixed.clone(),
            (Reach::WatchedAnd(fixed), Some(watched)) => fixed | watched,
            (Reach::Cluster | Reach::WatchedAnd(_), _) => BTreeSet::from([String::new()]),
        };
        let mut feeds = self.feeds.write();
        let dropped: Vec<_> =
            feeds.extract_if(.., |namespace, _| !wanted.contains(namespace)).map(|(n, _)| n).collect();
        for namespace in wanted {
            let start = |namespace: &String| Feed { health: Health::default(), task: Some(self.spawn(namespace)) };
            feeds.entry(namespace).or_insert_with_key(start);
        }
        drop(feeds);
        for namespace in dropped {
            self.empty(&namespace);
        }
        self.health_changed.send_replace(());
    }

    pub(super) fn empty(&self, namespace: &str) {
        self.edit(|store| {
            let relist = store.begin_relist();
            let mut changes = store.end_relist(relist, namespace, 0);
            changes.iter_mut().for_each(|change| change.unwatched = true);
            changes
        });
    }

    /// Starts every watch again from a new list.
    pub(super) async fn refresh(self: &Arc<Self>) {
        let tasks: Vec<_> = self.feeds.write().values_mut().filter_map(|feed| feed.task.take()).collect();
        for task in tasks {
            task.abort();
            let _ = task.await;
        }
        for (namespace, feed) in self.feeds.write().iter_mut() {
            feed.health.fresh = false;
            feed.task.get_or_insert_with(|| self.spawn(namespace));
        }
    }

    fn spawn(self: &Arc<Self>, namespace: &str) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(feed::run(self.clone(), namespace.to_owned())))
    }

    /// Stops the watches and lets go of the listeners, which hold their controllers.
    pub(super) fn close(&self) {
        self.feeds.write().values_mut().for_each(|feed| feed.task = None);
        self.listeners.lock().clear();
    }
}

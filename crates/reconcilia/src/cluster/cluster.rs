//! One cluster: its client, its discovery and its caches.
//!
//! A cache can be opened at any time. The answer to each read and write goes into the caches that cover the object.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::{Mutex, RwLock};
use tokio_util::task::AbortOnDropHandle;

use super::{
    cache::{Cache, CacheSpec},
    change::Writer,
    client::Client,
    collection::{self, Query},
    connect::Dialer,
    discovery,
    error::ApiError,
    health::Epoch,
    permit::Permit,
    reflector::Reflector,
    schemas::Schemas,
    share::Share,
    store::{ALL_NAMESPACES, Known, Tick},
    timeline::{Rewinds, Timeline, goes_back},
    write::{self, Answer, Mode, Sender, Write, Written},
};
use crate::{
    environment::Environment,
    metrics::Metrics,
    object::{ClusterId, Key, Kind, Namespaces, Object, TypeName},
    plan::Schema,
    signal::Signal,
};

/// What the clusters of one operator have in common.
#[derive(Clone)]
pub(crate) struct ClusterSettings {
    /// How many jobs may send requests at once.
    pub workers: usize,
    pub watch_timeout: Duration,
    pub metrics: Arc<Metrics>,
    pub environment: Environment,
    pub share: Arc<Share>,
    pub dialer: Dialer,
}

pub(crate) struct Cluster {
    pub id: ClusterId,
    /// The Secret that registers it, if one does.
    pub secret: Option<Key>,
    client: Arc<Client>,
    schemas: Schemas,
    settings: ClusterSettings,
    timeline: Arc<Timeline>,
    epoch: Signal<Epoch>,
    /// This lock is held while watches start or stop, and every lock of a cache may be taken under it.
    watches: Mutex<Watches>,
    /// No other lock is taken under this one.
    caches: RwLock<Vec<Arc<Cache>>>,
}

#[derive(Default)]
struct Watches {
    /// Where primaries are watched. No watch runs before that is known, or after the cluster is closed.
    watched: Option<Namespaces>,
    /// For each cache, in the order of their opening, the task of each watch by its namespace.
    tasks: Vec<BTreeMap<String, AbortOnDropHandle<()>>>,
}

impl Cluster {
    pub(super) fn new(id: ClusterId, client: kube::Client, settings: ClusterSettings, health_changed: Signal) -> Self {
        let client = Arc::new(Client::new(client, id == ClusterId::HOME, settings.workers, settings.metrics.clone()));
        Self {
            id,
            secret: None,
            client,
            schemas: Schemas::default(),
            timeline: Arc::new(Timeline::new(health_changed, settings.metrics.restores.clone())),
            settings,
            epoch: Signal::default(),
            watches: Mutex::default(),
            caches: RwLock::default(),
        }
    }

    pub(super) fn registered_by(self, secret: Option<Key>) -> Self {
        Self { secret, ..self }
    }

    /// The cache for `spec`. A new one starts to fill at once, if it is known where primaries are watched.
    pub fn cache(&self, spec: CacheSpec) -> Arc<Cache> {
        let mut watches = self.watches.lock();
        if let Some(open) = self.caches.read().iter().find(|cache| cache.spec == spec && !spec.is_on_demand) {
            return open.clone();
        }
        let cache = Arc::new(Cache::new(self.id, spec, self.timeline.clone(), self.settings.share.clone()));
        self.caches.write().push(cache.clone());
        watches.tasks.push(BTreeMap::new());
        self.run_watches(&mut watches);
        cache
    }

    /// Ends the watches of a cache for good. Its listeners hear that its objects are no longer watched.
    pub fn close_cache(&self, cache: &Arc<Cache>) {
        let mut watches = self.watches.lock();
        let Some(position) = self.caches().iter().position(|open| Arc::ptr_eq(open, cache)) else { return };
        self.caches.write().remove(position);
        watches.tasks.remove(position);
        cache.set_watches(&BTreeSet::new());
    }

    pub fn caches(&self) -> Vec<Arc<Cache>> {
        self.caches.read().clone()
    }

    /// Starts and stops watches to suit the namespaces in which primaries are watched.
    pub(super) fn follow(&self, watched: &Namespaces) {
        let mut watches = self.watches.lock();
        watches.watched = Some(watched.clone());
        self.run_watches(&mut watches);
    }

    /// Makes every watch list again. One that is unbroken goes on meanwhile, and any other starts over.
    pub(super) async fn relist(&self, epoch: Epoch) {
        self.epoch.change(|current| *current = epoch);
        let mut broken = Vec::new();
        for (tasks, cache) in self.watches.lock().tasks.iter_mut().zip(self.caches()) {
            broken.extend(tasks.extract_if(.., |namespace, _| !cache.is_unbroken(namespace)));
        }
        for (_, task) in broken {
            task.abort();
            let _ = task.await;
        }
        self.run_watches(&mut self.watches.lock());
    }

    /// Brings a new cluster in step with the operator's others.
    pub(super) fn join(&self, epoch: Epoch, watched: Option<Namespaces>) {
        self.epoch.change(|current| *current = epoch);
        self.watches.lock().watched = watched;
    }

    pub(super) fn close(&self) {
        let mut watches = self.watches.lock();
        watches.watched = None;
        watches.tasks.iter_mut().for_each(BTreeMap::clear);
    }

    fn run_watches(&self, Watches { watched, tasks }: &mut Watches) {
        let Some(watched) = watched else { return };
        for (cache, tasks) in self.caches().iter().zip(tasks) {
            let scope = cache.spec.scope.resolve(watched);
            let wanted: BTreeSet<String> =
                scope.each().into_iter().map(|namespace| namespace.unwrap_or(ALL_NAMESPACES).into()).collect();
            tasks.retain(|namespace, _| wanted.contains(namespace));
            cache.set_watches(&wanted);
            for namespace in wanted {
                tasks.entry(namespace).or_insert_with_key(|namespace| {
                    let reflector = Reflector {
                        client: self.client.clone(),
                        cache: cache.clone(),
                        namespace: namespace.clone(),
                        epoch: self.epoch.clone(),
                        watch_timeout: self.settings.watch_timeout,
                        environment: self.settings.environment.clone(),
                    };
                    AbortOnDropHandle::new(tokio::spawn(reflector.run()))
                });
            }
        }
    }

    /// Where primaries are watched.
    pub fn watched(&self) -> Namespaces {
        self.watches.lock().watched.clone().unwrap_or(Namespaces::NONE)
    }

    /// How often it has gone back in time.
    pub fn rewinds(&self) -> Rewinds {
        self.timeline.past().rewinds
    }

    /// The client that authors get. Its writes end with `permit`.
    pub fn authors_client(&self, permit: &Permit) -> kube::Client {
        permit.restrict(self.client.inner.clone())
    }

    /// The permissions that have lately been found missing.
    pub fn denials(&self) -> Vec<String> {
        self.client.denials.recent()
    }

    /// Checks that there is a server, and that it accepts our credentials.
    pub async fn ping(&self) -> Result<(), ApiError> {
        discovery::ping(&self.client).await
    }

    /// What tells it from other clusters in any process.
    pub async fn identify(&self) -> Result<String, ApiError> {
        self.client.cluster_id().await
    }

    /// Fails unless a ServiceAccount may read an object, if that exists.
    pub async fn check_may_get(&self, account: &Key, kind: &Kind, key: &Key) -> Result<(), ApiError> {
        self.client.check_may_get(account, kind, key).await
    }

    /// Finds a kind such as `Deployment.apps` at any version. `None` means that the server said it serves none.
    pub async fn discover(&self, qualified: &str) -> Result<Option<Kind>, ApiError> {
        discovery::find_kind(&self.client, qualified).await
    }

    /// Finds a kind at one version. `None` means that the server said it does not serve that.
    pub async fn discover_at(&self, type_name: &TypeName) -> Result<Option<Kind>, ApiError> {
        discovery::find_version(&self.client, type_name).await
    }

    /// Whether the server has a kind at another API version.
    pub async fn serves(&self, kind: &Kind, api_version: &str) -> Result<bool, ApiError> {
        discovery::serves(&self.client, kind, api_version).await
    }

    pub async fn schema(&self, kind: &Kind) -> Result<Arc<Schema>, ApiError> {
        self.schemas.of(&self.client, kind).await
    }

    /// Logs a warning of the server's, unless that has been done.
    pub fn log_warning(&self, warning: &str) {
        self.client.log_warning(warning);
    }

    /// The latest state of an object that any cache has.
    pub fn cached(&self, kind: &Kind, key: &Key) -> Option<Arc<Object>> {
        let caches = self.caches().into_iter().filter(|cache| cache.spec.kind == *kind);
        caches.filter_map(|cache| cache.get(key)).max_by_key(|object| object.version)
    }

    /// Lists from the server. The caches do not learn from it. A namespace that does not exist is empty.
    pub async fn list(&self, query: &Query) -> Result<Vec<Arc<Object>>, ApiError> {
        let mut objects = Vec::new();
        match collection::list(&self.client, query, |object| objects.push(Arc::new(object))).await {
            Ok(_) => Ok(objects),
            Err(error) if self.client.is_for_lack_of(query.namespace.as_deref(), &error.cause).await => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    }

    /// The same for a kind that may be too large to hold: only the keys of the objects that are `wanted`.
    #[cfg(feature = "webhooks")]
    pub async fn list_keys(&self, query: &Query, wanted: impl Fn(&Object) -> bool) -> Result<Vec<Key>, ApiError> {
        let mut keys = Vec::new();
        collection::list(&self.client, query, |object| keys.extend(wanted(&object).then_some(object.key))).await?;
        Ok(keys)
    }

    /// Reads into a cache what it passed over of the primary of `reader`, before that one's bucket came here.
    ///
    /// It lists by name, which needs no right that the watch does not.
    pub async fn fill_in(&self, cache: &Cache, reader: &Writer) -> anyhow::Result<()> {
        const AT_ONCE: usize = 4;
        let read = async |key: Key| {
            if cache.lacks(&key) {
                let query = Query::of_cache(&cache.spec, key.namespace()).named(key.name());
                collection::list(&self.client, &query, |object| cache.take_in(object, Some(reader))).await?;
            }
            ensure!(!cache.lacks(&key), "the watch has yet to show what became of {}", cache.address(&key));
            Ok(())
        };
        let keys = cache.store().passed_over().of(&reader.lane);
        stream::iter(keys).map(read).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Reads an object from the server. The caches do not learn from it.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        self.client.get(kind, key).await
    }

    /// Reads an object from the server, and brings the caches up to the answer.
    pub async fn refresh(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        let waiting = self.awaiting_answer(kind, key);
        let found = self.client.get(kind, key).await?;
        for waiting in &waiting {
            // Only what the cache showed before we asked is known to be gone.
            let is_gone = |cached: &&Arc<Object>| found.as_ref().is_none_or(|found| found.uid != cached.uid);
            if let Some(gone) = waiting.cached.as_ref().filter(is_gone) {
                waiting.learn(key, Known::Absent(gone.uid.clone()), None);
            }
            if let Some(found) = &found {
                waiting.check_order(found, false);
                waiting.learn_state(found, None);
            }
        }
        Ok(found)
    }

    /// Sends a write once. If there is a `writer`, the watch's report of this write will name it.
    pub async fn write(
        &self,
        permit: &Permit,
        kind: &Kind,
        key: &Key,
        sender: impl Into<Sender<'_>>,
        writer: Option<&Writer>,
        write: Write<'_>,
    ) -> Result<Written, ApiError> {
        let in_flight = InFlight::begin(self.awaiting_answer(kind, key), key);
        let written = write::send(&self.client, Mode::Live(permit), kind, key, sender.into(), write).await?;
        for waiting in &in_flight.caches {
            match &written.answer {
                Answer::Removed(uid) => waiting.learn(key, Known::Absent(uid.clone()), writer),
                Answer::Stored(object) => {
                    // A write that changed nothing answers with a version that somebody else made.
                    let surely_ours =
                        written.is_created || write.base().is_some_and(|base| base.parse() != Ok(object.version));
                    waiting.check_order(object, written.is_created);
                    waiting.learn_state(object, writer.filter(|_| surely_ours));
                }
            }
        }
        Ok(written)
    }

    /// Asks the server what it would answer to a write. Nothing is stored, so it needs no permit.
    pub async fn dry_run(
        &self,
        kind: &Kind,
        key: &Key,
        sender: impl Into<Sender<'_>>,
        write: Write<'_>,
    ) -> Result<Answer, ApiError> {
        Ok(write::send(&self.client, Mode::DryRun, kind, key, sender.into(), write).await?.answer)
    }

    fn awaiting_answer(&self, kind: &Kind, key: &Key) -> Vec<AwaitingAnswer> {
        let covering = self.caches().into_iter().filter(|it| it.spec.kind == *kind && it.covers(key.namespace()));
        let awaiting = |cache: Arc<Cache>| {
            let (rewinds, store) = (cache.rewinds(), cache.store());
            let (sent, cached, progress) = (store.now(), store.get(key), store.progress_at(key).unwrap_or(0));
            drop(store);
            let is_comparable = cache.is_in_timeline(key.namespace(), rewinds);
            AwaitingAnswer { cache, sent, rewinds, is_comparable, cached, progress }
        };
        covering.map(awaiting).collect()
    }
}

/// A cache that covers the object of a request, and how it stood when the request was sent.
struct AwaitingAnswer {
    cache: Arc<Cache>,
    sent: Tick,
    rewinds: Rewinds,
    /// Whether its versions were the cluster's, and not those of a future that is known to be lost.
    is_comparable: bool,
    cached: Option<Arc<Object>>,
    progress: u64,
}

impl AwaitingAnswer {
    /// Tells the cluster's watches if an answer is older than what the cache knew before.
    fn check_order(&self, answer: &Object, is_created: bool) {
        let is_older = self.cached.as_ref().is_some_and(|cached| goes_back(cached, answer))
            || is_created && (1..=self.progress).contains(&answer.version);
        if is_older && self.is_comparable {
            let address = self.cache.address(&answer.key);
            self.cache.timeline.rewind(self.rewinds, format_args!("{address} is older than it was"));
        }
    }

    fn learn(&self, key: &Key, known: Known, writer: Option<&Writer>) {
        if self.rewinds == self.cache.rewinds() {
            self.cache.edit(|store| store.learn(key, known, self.sent, writer));
        }
    }

    fn learn_state(&self, object: &Arc<Object>, writer: Option<&Writer>) {
        let (cache, cached) = (&self.cache, self.cache.get(&object.key));
        // Only the server can evaluate a field selector, so a new object has to come by the watch.
        let is_selected = cache.spec.labels.matches(object) && (cache.spec.fields.is_empty() || cached.is_some());
        let known = match cached {
            _ if is_selected && cache.keeps(object) => {
                Known::Present(cache.trim(object).map_or_else(|| object.clone(), Arc::new))
            }
            Some(cached) if cached.version > object.version => return,
            _ => Known::Unselected { uid: object.uid.clone(), version: object.version },
        };
        self.learn(&object.key, known, writer);
    }
}

/// Ends the write in the stores also when its future is dropped.
struct InFlight<'a> {
    caches: Vec<AwaitingAnswer>,
    key: &'a Key,
}

impl<'a> InFlight<'a> {
    fn begin(caches: Vec<AwaitingAnswer>, key: &'a Key) -> Self {
        caches.iter().for_each(|waiting| waiting.cache.with_store(|store| store.begin_write(key)));
        Self { caches, key }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        for waiting in &self.caches {
            waiting.cache.edit(|store| store.end_write(self.key));
        }
    }
}

//! Watches, stores and indexes. Reads and writes go through here, so that the caches reflect them at once.

mod feed;
mod reader;
mod selector;
mod store;
mod watch;
mod watched;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::RwLock;

use self::store::Known;
pub use self::{reader::Reader, watch::Watch};
pub(crate) use self::{
    selector::Selector,
    store::{Change, Indexer, Writer},
    watched::{Cache, Content, Reach, Spec},
};
use crate::api::{Answer, Api, ApiError, Key, Kind, Object, Write};

/// All of an operator's caches of one cluster.
pub(crate) struct Caches {
    pub api: Api,
    watch_length: Duration,
    caches: RwLock<Vec<Arc<Cache>>>,
    /// The caches of other clusters, which follow this one's life but see none of its writes.
    remote: RwLock<Vec<Arc<Cache>>>,
    health_changed: tokio::sync::watch::Sender<()>,
}

impl Caches {
    pub fn new(api: Api, watch_length: Duration) -> Self {
        let (caches, remote, health_changed) = Default::default();
        Self { api, watch_length, caches, remote, health_changed }
    }

    /// The cache for `spec`. It stays empty until [`follow`](Self::follow).
    pub fn cache(&self, spec: Spec) -> Arc<Cache> {
        let mut caches = self.caches.write();
        caches.iter().find(|cache| cache.spec == spec).cloned().unwrap_or_else(|| {
            caches.push(self.build(spec, self.api.clone()));
            caches[caches.len() - 1].clone()
        })
    }

    pub fn remote_cache(&self, spec: Spec, client: kube::Client) -> Arc<Cache> {
        let cache = self.build(spec, Api::new(client, self.api.fence.clone(), self.api.metrics.clone()));
        self.remote.write().push(cache.clone());
        cache
    }

    fn build(&self, spec: Spec, api: Api) -> Arc<Cache> {
        Arc::new(Cache::new(spec, api, self.watch_length, self.health_changed.clone()))
    }

    pub fn all(&self) -> Vec<Arc<Cache>> {
        self.caches.read().iter().chain(&*self.remote.read()).cloned().collect()
    }

    /// Starts or stops watches to suit the namespaces in which primaries are watched. `None` stands for all.
    pub fn follow(&self, watched: Option<&BTreeSet<String>>) {
        self.all().iter().for_each(|cache| cache.follow(watched));
    }

    /// Lists everything again, so that a new leader can know its caches to be as fresh as its election.
    pub async fn refresh(&self) {
        for cache in self.all() {
            cache.refresh().await;
        }
    }

    pub fn close(&self) {
        self.all().iter().for_each(|cache| cache.close());
    }

    /// Signals when a watch starts, fills, fails or recovers.
    pub fn health_changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.health_changed.subscribe()
    }

    /// Ends once `test`, which must depend on the watches' health alone, holds.
    pub async fn until(&self, test: impl Fn() -> bool) {
        let mut changes = self.health_changes();
        while !test() {
            let _ = changes.changed().await;
        }
    }

    /// Reads an object from the server.
    pub async fn read(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        let caches = self.holding(kind, key);
        let before: Vec<_> = caches.iter().map(|cache| cache.get(key)).collect();
        let found = self.api.get(kind, key).await?;
        for (cache, before) in caches.iter().zip(before) {
            // Only what the cache showed before we asked is known to be gone.
            if let Some(before) = before.filter(|before| found.as_ref().is_none_or(|found| found.uid != before.uid)) {
                cache.edit(|store| store.learn(key, Known::Absent(before.uid.clone()), None));
            }
            if let Some(found) = &found {
                learn(cache, found, None);
            }
        }
        Ok(found)
    }

    pub async fn write(
        &self,
        kind: &Kind,
        key: &Key,
        manager: &str,
        writer: &Writer,
        write: Write<'_>,
    ) -> Result<Answer, ApiError> {
        let caches = if self.api.fence.is_dry_run() { Vec::new() } else { self.holding(kind, key) };
        let in_flight = InFlight::begin(caches, key);
        let answer = self.api.write(kind, key, manager, write).await?;
        for cache in &in_flight.caches {
            match &answer {
                Answer::Removed(uid) => cache.edit(|store| store.learn(key, Known::Absent(uid.clone()), Some(writer))),
                Answer::Stored(object) => {
                    // A write that changed nothing answers with a version that somebody else made.
                    let surely_ours = matches!(write, Write::Create(_))
                        || write.base().is_some_and(|base| base.parse() != Ok(object.version));
                    learn(cache, object, surely_ours.then_some(writer));
                }
            }
        }
        Ok(answer)
    }

    fn holding(&self, kind: &Kind, key: &Key) -> Vec<Arc<Cache>> {
        let caches = self.caches.read();
        caches.iter().filter(|cache| cache.spec.kind == *kind && cache.covers(key.namespace())).cloned().collect()
    }
}

fn learn(cache: &Cache, object: &Arc<Object>, writer: Option<&Writer>) {
    let current = cache.get(&object.key);
    // Only the server can evaluate a field selector, so a new object has to come by the watch.
    let selected = cache.spec.labels.matches(object) && (cache.spec.fields.is_empty() || current.is_some());
    let known = match current {
        _ if selected => Known::Present(cache.trim(object).map_or_else(|| object.clone(), Arc::new)),
        Some(current) if current.version > object.version => return,
        _ => Known::Absent(object.uid.clone()),
    };
    cache.edit(|store| store.learn(&object.key, known, writer));
}

/// Ends the write in the stores also when its future is dropped.
struct InFlight<'a> {
    caches: Vec<Arc<Cache>>,
    key: &'a Key,
}

impl<'a> InFlight<'a> {
    fn begin(caches: Vec<Arc<Cache>>, key: &'a Key) -> Self {
        for cache in &caches {
            cache.edit(|store| {
                store.begin_write(key);
                Vec::new()
            });
        }
        Self { caches, key }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        for cache in &self.caches {
            cache.edit(|store| store.end_write(self.key));
        }
    }
}

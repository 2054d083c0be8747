//! Objects that are read and watched, and never written.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use parking_lot::Mutex;

use super::{Env, Observed, Output, Pass, call, pass::sum_up};
use crate::{
    cluster::{Cache, Content},
    failure::{Failure, Retry},
    object::{Key, Object},
};

/// One observed node's cache, and which primaries read which of its objects.
pub(crate) struct Observer {
    pub cache: Arc<Cache>,
    readers: Mutex<HashMap<Key, Vec<Key>>>,
}

impl Observer {
    pub(super) fn new(cache: Arc<Cache>) -> Self {
        Self { cache, readers: Mutex::default() }
    }

    pub fn readers(&self, object: &Key) -> Vec<Key> {
        self.readers.lock().get(object).cloned().unwrap_or_default()
    }
}

/// While this lives, a change to the object triggers the primary.
pub(super) struct Interest {
    observer: Arc<Observer>,
    object: Key,
    reader: Key,
    /// The whole object, where the cache holds only metadata.
    fetched: Option<Arc<Object>>,
}

impl Interest {
    fn new(observer: &Arc<Observer>, object: Key, reader: &Key) -> Self {
        observer.readers.lock().entry(object.clone()).or_default().push(reader.clone());
        Self { observer: observer.clone(), object, reader: reader.clone(), fetched: None }
    }

    fn current(&self) -> Option<Arc<Object>> {
        let cached = self.observer.cache.get(&self.object)?;
        if self.observer.cache.spec.content == Content::Metadata { self.fetched.clone() } else { Some(cached) }
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let mut all = self.observer.readers.lock();
        let Some(readers) = all.get_mut(&self.object) else { return };
        if let Some(position) = readers.iter().position(|reader| *reader == self.reader) {
            readers.swap_remove(position);
        }
        if readers.is_empty() {
            all.remove(&self.object);
        }
    }
}

impl Pass {
    /// Reads each object that a node names, and says what the node waits for.
    pub(super) async fn observe(&self, node: usize, observed: &Observed, env: &Env) -> Result<Option<String>, Failure> {
        let observer = self.dependents.observers[node].as_ref().context("the node has no watch")?;
        let (kind, primary) = (&observed.kind, &self.primary.key);
        let place =
            |key: Key| Key::at(key.namespace().or(primary.namespace()).filter(|_| kind.is_namespaced()), key.name());
        let keys: Vec<Key> = call(&observed.keys, env).await?.into_iter().map(place).collect();

        // The interest comes before the read, so that no change can fall between them.
        let interests = keys.iter().map(|key| Interest::new(observer, key.clone(), primary)).collect();
        let earlier = self.memory.interests.lock().insert(node, interests).unwrap_or_default();
        let (mut live, mut results) = (Vec::new(), Vec::new());
        for (position, key) in keys.iter().enumerate() {
            let fetched = earlier.iter().find(|interest| interest.object == *key).and_then(|old| old.fetched.clone());
            results.push(read(&self.estate().caches, &observer.cache, key, fetched).await.and_then(|found| {
                let Some(object) = found else {
                    let spec = &observer.cache.spec;
                    let or =
                        if spec.labels.selects_all() && spec.fields.is_empty() { "" } else { ", or is not watched" };
                    return Ok((!observed.may_be_absent).then(|| format!("{kind} {key} does not exist{or}")));
                };
                if observer.cache.spec.content == Content::Metadata
                    && let Some(interest) =
                        self.memory.interests.lock().get_mut(&node).and_then(|all| all.get_mut(position))
                {
                    interest.fetched = Some(object.clone());
                }
                let value = object.value();
                self.note_secret(kind, || value.clone());
                live.push(object);
                Ok(self.waits_for(node, || &value, || Ok(None))?.map(|why| format!("{kind} {key}: {why}")))
            }));
        }
        self.progress.lock().outputs.insert(node, Output::Objects(kind.clone(), live));
        sum_up(results)
    }

    /// The objects that the node named when it last ran.
    pub(super) fn last_observed(&self, node: usize) -> Vec<Arc<Object>> {
        self.memory.interests.lock().get(&node).into_iter().flatten().filter_map(Interest::current).collect()
    }
}

async fn read(
    clusters: &crate::cluster::Clusters,
    cache: &Cache,
    key: &Key,
    fetched: Option<Arc<Object>>,
) -> anyhow::Result<Option<Arc<Object>>> {
    let kind = &cache.spec.kind;
    key.check().map_err(|why| Retry::never(anyhow!("cannot observe {kind} {key}: {why}")))?;
    ensure!(key.namespace().is_some() || !kind.is_namespaced(), "the observed {kind} {key} needs a namespace");
    ensure!(cache.covers(key.namespace()), "cannot observe {kind} {key}: its namespace is not watched");
    let Some(cached) = cache.get(key) else { return Ok(None) };
    Ok(match fetched {
        _ if cache.spec.content != Content::Metadata => Some(cached),
        Some(fetched) if fetched.uid == cached.uid && fetched.version >= cached.version.max(1) => Some(fetched),
        _ => clusters.get(cache.cluster).get(kind, key).await?,
    })
}

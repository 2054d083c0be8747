//! The watches of an observed node whose kinds the primaries choose. Each lasts while some primary reads its kind.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::observer::Observer;
use crate::{
    cluster::{Cluster, Watch},
    object::{Key, Kind, TypeName},
};

type Subscriber = Box<dyn Fn(&Arc<Observer>) + Send + Sync>;

pub(crate) struct MixedObserver {
    pub(super) cluster: Arc<Cluster>,
    watch: Watch,
    /// It is held while a watch opens or closes, so that none closes under a primary that has just asked for it.
    by_kind: Mutex<BTreeMap<TypeName, Arc<Observer>>>,
    subscriber: OnceLock<Subscriber>,
}

impl MixedObserver {
    pub(super) fn new(watch: &Watch, cluster: Arc<Cluster>) -> Self {
        Self { cluster, watch: watch.clone(), by_kind: Mutex::default(), subscriber: OnceLock::new() }
    }

    /// Has `subscriber` called for each watch that opens. This comes before the first pass.
    pub fn subscribe(&self, subscriber: impl Fn(&Arc<Observer>) + Send + Sync + 'static) {
        let _ = self.subscriber.set(Box::new(subscriber));
    }

    pub(super) fn all(&self) -> Vec<Arc<Observer>> {
        self.by_kind.lock().values().cloned().collect()
    }

    /// The kind, if its watch works, so that the server need not be asked about it.
    pub(super) fn served(&self, type_name: &TypeName) -> Option<Kind> {
        let observer = self.by_kind.lock().get(type_name).cloned()?;
        observer.cache.problems().is_empty().then(|| observer.cache.spec.kind.clone())
    }

    /// Replaces the objects of one kind that a primary reads.
    pub(super) fn set_interests(
        &self,
        primary: &Key,
        (type_name, kind): (&TypeName, &Kind),
        objects: &[Key],
    ) -> Result<Arc<Observer>, String> {
        let mut by_kind = self.by_kind.lock();
        // Its CRD may have been replaced by one with another plural or scope.
        if by_kind.get(type_name).is_none_or(|observer| observer.cache.spec.kind != *kind) {
            let observer = Arc::new(Observer::new(self.watch.open_on_demand(kind, &self.cluster)?));
            self.subscriber.get().iter().for_each(|subscriber| subscriber(&observer));
            by_kind.insert(type_name.clone(), observer).iter().for_each(|old| self.cluster.close_cache(&old.cache));
        }
        let observer = by_kind[type_name].clone();
        observer.set_interests(primary, objects);
        Ok(observer)
    }

    pub fn close_unread(&self) {
        let mut by_kind = self.by_kind.lock();
        for (_, observer) in by_kind.extract_if(.., |_, observer| observer.is_unread()) {
            self.cluster.close_cache(&observer.cache);
        }
    }
}

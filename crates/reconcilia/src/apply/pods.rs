//! The Pods of a primary's workloads.

use std::sync::Arc;

use crate::{
    cluster::{Cache, CacheSpec, Sharing},
    object::{Key, Kind, Object, Selector},
    plan::{PODS_OF, PRIMARY, named_primary, primary_reference},
};

use super::owned_objects::OwnedObjects;

/// The Pods whose templates this operator has labelled.
pub(crate) struct Pods {
    pub cache: Arc<Cache>,
    by_primary: usize,
    primary_kind: Kind,
}

impl Pods {
    pub(super) fn watch(owned: &OwnedObjects) -> Self {
        let spec = CacheSpec::new(&Kind::pods(), Selector::equal(PODS_OF, &owned.identity.operator), owned.scope());
        let cache = owned
            .clusters
            .home()
            .cache(CacheSpec { sharing: owned.sharing(&spec.kind, Sharing::ByPodTemplate), ..spec });
        let by_primary = cache.add_index(Arc::new(|pod| Vec::from_iter(pod.meta().annotations.get(PRIMARY).cloned())));
        Self { cache, by_primary, primary_kind: owned.primary_kind.clone() }
    }

    /// The primary that a Pod names. Anyone can make a Pod that does, so this is good for no more than a trigger.
    pub fn primary_of(&self, pod: &Object) -> Option<Key> {
        let meta = pod.meta();
        let (kind, key) = named_primary(&meta)?;
        (kind == self.primary_kind.qualified()).then_some(key)
    }

    /// The Pods that one workload of `primary` controls.
    pub(super) fn of(&self, primary: &Key, kind: &Kind, workload: &Object) -> Vec<Arc<Object>> {
        let mut pods = self.cache.indexed(self.by_primary, &primary_reference(&self.primary_kind, primary));
        pods.retain(|pod| pod.key.namespace() == workload.key.namespace() && is_controlled(pod, kind, workload));
        pods
    }
}

/// A Deployment's Pod belongs to a ReplicaSet, which is told by its name so that ReplicaSets need no watch.
fn is_controlled(pod: &Object, kind: &Kind, workload: &Object) -> bool {
    let meta = pod.meta();
    let Some(controller) = meta.owner_references.iter().find(|owner| owner.controller == Some(true)) else {
        return false;
    };
    let is_its_replica_set =
        |hash: &String| controller.kind == "ReplicaSet" && controller.name == format!("{}-{hash}", workload.key.name());
    controller.uid == *workload.uid
        || kind.is("apps", "Deployment") && meta.labels.get("pod-template-hash").is_some_and(is_its_replica_set)
}

//! What election and sharding have in common: reading, watching and writing Leases.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    cluster::{ApiError, Cache, CacheSpec, ClusterSettings, Clusters, Permit, Scope, Term, Write},
    object::{Key, Kind, Namespaces, Object, Selector},
    plan::Propagation,
    runtime::Shared,
};

/// The duration of a Lease, and the times that follow from it.
#[derive(Clone, Copy)]
pub(super) struct LeaseTimes(pub Duration);

impl LeaseTimes {
    pub fn seconds(self) -> u128 {
        self.0.as_millis().div_ceil(1000)
    }

    pub fn retry_period(self) -> Duration {
        self.0 * 2 / 15
    }

    /// The term is counted from the sending, since another replica may have seen the update at any time after that.
    pub fn term_from(self, sent: Instant) -> Term {
        Term::Until(sent + self.0 * 2 / 3)
    }

    /// How long work may go on winding down after the permit has ended. The Lease outlasts the permit by a third.
    pub fn margin(self) -> Duration {
        self.0 / 5
    }
}

pub(super) fn holder(lease: &Object) -> Option<String> {
    lease.value()["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty()).map(str::to_owned)
}

pub(super) fn duration_of(lease: &Object) -> Duration {
    Duration::from_secs(lease.value()["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0).min(i32::MAX as u64))
}

/// The `leaseTransitions` that a new holder writes.
pub(super) fn next_transition(lease: Option<&Object>) -> i64 {
    let transitions = lease.and_then(|lease| lease.value()["spec"]["leaseTransitions"].as_i64());
    transitions.map_or(0, |count| count.saturating_add(1) % i64::from(i32::MAX))
}

/// The Leases in the operator's namespace. Dropping it stops their watch.
pub(super) struct LeaseApi {
    pub clusters: Clusters,
    pub cache: Arc<Cache>,
    namespace: String,
}

impl LeaseApi {
    /// Watches the Lease of this name, or else all, on the tokio runtime that this is called in.
    pub fn new(client: kube::Client, shared: &Shared, name: Option<&str>) -> Self {
        let namespace = shared.namespace.clone();
        let clusters = Clusters::new(client, ClusterSettings { workers: 1, ..shared.clusters.settings.clone() });
        // With no selector, a Lease that loses its label does not pass for one that is gone.
        let scope = Scope::Fixed(Namespaces::Only([namespace.clone()].into()));
        let spec = CacheSpec::new(&Kind::of::<Lease>(), Selector::default(), scope);
        let fields = name.map(|name| format!("metadata.name={name}")).unwrap_or_default();
        let cache = clusters.home().cache(CacheSpec { fields, ..spec });
        clusters.follow(&Namespaces::All);
        Self { clusters, cache, namespace }
    }

    pub fn key(&self, name: &str) -> Key {
        Key::new(&self.namespace, name)
    }

    /// A name for this process as a holder, which no other has or will have.
    pub fn new_identity(&self) -> String {
        let environment = &self.clusters.settings.environment;
        format!("{}_{}", environment.process(), environment.random_suffix())
    }

    /// The time as a Lease has it. It is there for people, and no replica goes by it.
    pub fn now(&self) -> String {
        format!("{:.6}", self.clusters.settings.environment.now())
    }

    /// Asks the server, and brings the cache up to the answer.
    pub async fn read(&self, name: &str) -> Result<Option<Arc<Object>>, ApiError> {
        self.clusters.home().refresh(&self.cache.spec.kind, &self.key(name)).await
    }

    /// Patches this very `state`, or creates the Lease if there is none.
    pub async fn write(
        &self,
        name: &str,
        state: Option<&Object>,
        mut body: Value,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let Some(state) = state else {
            body["metadata"]["name"] = json!(name);
            return self.send(name, Write::Create(&body)).await;
        };
        state.guard(&mut body, &state.meta());
        self.send(name, Write::Merge(&body)).await
    }

    /// Takes the holder out of this very state.
    pub async fn vacate(&self, lease: &Object) -> Result<(), ApiError> {
        self.write(lease.key.name(), Some(lease), json!({"spec": {"holderIdentity": null}})).await.map(drop)
    }

    /// Deletes this very state.
    pub async fn delete(&self, lease: &Object) -> Result<(), ApiError> {
        let version = lease.meta().resource_version.clone();
        let delete = Write::Delete { uid: &lease.uid, version: Some(&version), propagation: Propagation::Background };
        self.send(lease.key.name(), delete).await.map(drop)
    }

    async fn send(&self, name: &str, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        let (cluster, permit, key) = (self.clusters.home(), Permit::new(Term::Unlimited), self.key(name));
        Ok(cluster.write(&permit, &self.cache.spec.kind, &key, "reconcilia", None, write).await?.answer.stored())
    }
}

impl Drop for LeaseApi {
    fn drop(&mut self) {
        self.clusters.close();
    }
}

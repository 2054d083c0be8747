//! Watches the Leases of a namespace, and writes those of the members and the buckets.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::roster::{Names, SHARDS_OF};
use crate::{
    cluster::{ApiError, Cache, CacheSpec, ClusterSettings, Clusters, Permit, Scope, Term, Write},
    object::{Key, Kind, Namespaces, Object, Selector},
    operator::{election::LeaseTimes, options::Options},
    plan::Propagation,
    runtime::Shared,
    signal::Signal,
};

pub(super) struct Leases {
    pub clusters: Clusters,
    pub cache: Arc<Cache>,
    pub changed: Signal,
    pub names: Names,
    pub times: LeaseTimes,
    /// This process, as the Leases name it.
    pub identity: String,
    namespace: String,
}

impl Leases {
    /// The watch runs on the tokio runtime that this is called in.
    pub fn new(client: kube::Client, shared: &Shared, options: &Options) -> Self {
        let namespace = options.lease_namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        let clusters = Clusters::new(client, ClusterSettings { workers: 1, ..shared.clusters.settings.clone() });
        // With no selector, a Lease that loses its label does not pass for one that is gone.
        let scope = Scope::Fixed(Namespaces::Only([namespace.clone()].into()));
        let cache = clusters.home().cache(CacheSpec::new(&Kind::of::<Lease>(), Selector::default(), scope));
        let changed = Signal::default();
        let raised = changed.clone();
        cache.listen(move |_| raised.raise());
        clusters.follow(&Namespaces::All);
        let (operator, environment) = (shared.identity.operator.clone(), shared.environment());
        Self {
            names: Names { installation: options.installation(&operator), operator },
            times: LeaseTimes(options.lease_duration),
            identity: format!("{}_{}", environment.process(), environment.random_suffix()),
            clusters,
            cache,
            changed,
            namespace,
        }
    }

    pub fn own_name(&self) -> String {
        self.names.member(&self.identity)
    }

    pub fn key(&self, name: &str) -> Key {
        Key::new(&self.namespace, name)
    }

    /// The time as a Lease has it. It is there for people, and no replica goes by it.
    pub fn now(&self) -> String {
        format!("{:.6}", self.clusters.settings.environment.now())
    }

    pub fn jitter(&self, most: Duration) -> Duration {
        self.clusters.settings.environment.jitter(most)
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
            body["metadata"]["labels"] = json!({SHARDS_OF: self.names.operator});
            return self.send(name, Write::Create(&body)).await;
        };
        state.guard(&mut body, &state.meta());
        self.send(name, Write::Merge(&body)).await
    }

    /// Takes the holder out of this very state.
    pub async fn vacate(&self, lease: &Object) -> Result<(), ApiError> {
        self.write(lease.key.name(), Some(lease), json!({"spec": {"holderIdentity": null}})).await.map(drop)
    }

    pub async fn delete(&self, lease: &Object) -> Result<(), ApiError> {
        let version = lease.meta().resource_version;
        let delete = Write::Delete { uid: &lease.uid, version: Some(&version), propagation: Propagation::Background };
        self.send(lease.key.name(), delete).await.map(drop)
    }

    async fn send(&self, name: &str, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        let (cluster, permit, key) = (self.clusters.home(), Permit::new(Term::Unlimited), self.key(name));
        Ok(cluster.write(&permit, &self.cache.spec.kind, &key, "reconcilia", None, write).await?.answer.stored())
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.clusters.close();
    }
}

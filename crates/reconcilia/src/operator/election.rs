//! Leader election on a Lease.
//!
//! Every update depends on the resourceVersion that was read. Expiry is judged by how long this process has seen the
//! Lease unchanged, on its own monotonic clock, so clocks need not agree.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::options::Options;
use crate::{
    cluster::{
        Answer, ApiError, Cache, CacheSpec, Cluster, ClusterSettings, Clusters, Permit, Reach, Scope, Term, Write,
    },
    object::{Key, Kind, Namespaces, Object, Selector},
    runtime::Shared,
};

pub(super) struct Election {
    clusters: Clusters,
    cache: Arc<Cache>,
    changed: Arc<Notify>,
    key: Key,
    identity: String,
    duration: Duration,
    /// The Lease as our last update left it. Only the election takes this lock, and no other is taken under it.
    held: Mutex<Option<Arc<Object>>>,
    leading: Gauge,
}

/// A state of the Lease, and when we may take it if it is still in that state.
struct Sighting {
    lease: Option<Arc<Object>>,
    expiry: Instant,
}

impl Sighting {
    /// The version does not tell, since it may come round again after a restore.
    fn is_of(&self, lease: &Object) -> bool {
        self.lease.as_ref().is_some_and(|seen| seen.is_same_state(lease))
    }
}

pub(super) fn holder(lease: &Object) -> Option<String> {
    lease.value()["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty()).map(str::to_owned)
}

pub(super) fn duration_of(lease: &Object) -> Duration {
    Duration::from_secs(lease.value()["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0).min(i32::MAX as u64))
}

impl Election {
    /// The watch of the Lease runs on the tokio runtime that this is called in.
    pub fn new(client: kube::Client, shared: &Shared, options: &Options) -> Self {
        let name = options.installation(&shared.identity.operator);
        let namespace = options.lease_namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        let metrics = shared.clusters.settings.metrics.clone();
        let leading = metrics.leader.get_or_create_owned(&[("name", name.clone())]);
        let clusters = Clusters::new(client, ClusterSettings { workers: 1, ..shared.clusters.settings.clone() });
        let spec = CacheSpec::new(
            &Kind::of::<Lease>(),
            Selector::default(),
            Scope::Fixed(Namespaces::Only([namespace.clone()].into())),
        );
        let cache = clusters.home().cache(CacheSpec { fields: format!("metadata.name={name}"), ..spec });
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        cache.listen(move |_| notify.notify_one());
        clusters.follow(&Namespaces::All);
        let environment = &clusters.settings.environment;
        let (key, identity) =
            (Key::new(&namespace, &name), format!("{}_{}", environment.process(), environment.random_suffix()));
        Self {
            clusters,
            cache,
            changed,
            key,
            identity,
            duration: options.lease_duration,
            held: Mutex::default(),
            leading,
        }
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        self.clusters.home()
    }

    fn retry_period(&self) -> Duration {
        self.duration * 2 / 15
    }

    /// How long work may go on winding down after the permit has ended. The Lease outlasts the permit by a third.
    pub fn margin(&self) -> Duration {
        self.duration / 5
    }

    /// Ends once we hold the lease, and `permit` allows writes.
    pub async fn acquire(&self, permit: &Permit) {
        self.clusters.until(|| self.cache.is_filled()).await;
        let mut seen: Option<Sighting> = None;
        let (mut complaint, mut rewinds) = (String::new(), self.cache.rewinds());
        loop {
            self.clusters.until(|| self.cache.is_current(Reach::ALL) || !self.cache.problems().is_empty()).await;
            let is_restored = std::mem::replace(&mut rewinds, self.cache.rewinds()) != rewinds;
            let lease = self.cache.get(&self.key);
            if is_restored {
                // The Lease may not name the replica that leads, so nobody takes it until that one has noticed.
                let wait = lease.as_deref().map_or(self.duration, duration_of).max(self.duration);
                seen = Some(Sighting { lease: lease.clone(), expiry: Instant::now() + wait });
            }
            // A Lease that is deleted under its holder is waited out too, since the holder does not know yet.
            if let Some(lease) = lease.as_ref().filter(|lease| !seen.as_ref().is_some_and(|seen| seen.is_of(lease))) {
                let is_taken = holder(lease).is_some_and(|holder| holder != self.identity);
                let wait = if is_taken { duration_of(lease) } else { Duration::ZERO };
                seen = Some(Sighting { lease: Some(lease.clone()), expiry: Instant::now() + wait });
            }
            let expiry = seen.as_ref().map_or_else(Instant::now, |seen| seen.expiry);
            if expiry > Instant::now() {
                tokio::select! {
                    biased;
                    () = self.changed.notified() => {}
                    () = self.clusters.until(|| self.cache.rewinds() != rewinds) => {}
                    () = sleep_until(expiry) => {}
                }
                continue;
            }
            match timeout(self.duration / 2, self.claim(lease, permit)).await {
                Ok(Ok(())) => break,
                Ok(Err(error)) if error.is_outdated() => drop(self.read().await),
                Ok(Err(error)) if error.to_string() != complaint => {
                    complaint = error.to_string();
                    tracing::warn!("{complaint}");
                }
                _ => {}
            }
            let _ = timeout(self.retry_period(), self.changed.notified()).await;
        }
        tracing::info!("leading, with the lease {}", self.key);
        self.leading.set(1);
    }

    /// Renews the lease, and ends with the reason when it is no longer surely ours.
    pub async fn keep(&self, permit: &Permit) -> String {
        let renew = async {
            loop {
                sleep(self.retry_period()).await;
                let lease = self.held.lock().clone();
                let attempt = async {
                    match self.claim(lease, permit).await {
                        // The answer to our last renewal may have been lost, or the cluster may have been restored.
                        Err(error) if error.is_outdated() && !self.reread().await? => Ok(false),
                        Err(error) if error.is_outdated() => {
                            let lease = self.held.lock().clone();
                            self.claim(lease, permit).await.map(|()| true)
                        }
                        result => result.map(|()| true),
                    }
                };
                match timeout(self.retry_period() * 2, attempt).await {
                    Ok(Ok(true)) => {}
                    Ok(Ok(false)) => return "it was deleted or taken",
                    Ok(Err(error)) => tracing::warn!("{error}"),
                    Err(_) => tracing::warn!("renewing the lease {} got no answer", self.key),
                }
            }
        };
        let why = tokio::select! {
            biased;
            _ = permit.ended() => "it could not be renewed in time",
            why = renew => why,
        };
        self.leading.set(0);
        format!("{}: {why}", self.key)
    }

    /// Hands the lease on, so that a standby need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            let lease = if self.reread().await? { self.held.lock().clone() } else { return Ok(()) };
            self.write(lease, json!({"holderIdentity": null})).await
        };
        match timeout(self.duration / 3, release).await {
            Ok(Ok(())) => tracing::info!("released the lease {}", self.key),
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("releasing the lease {} got no answer", self.key),
        }
    }

    async fn read(&self) -> Result<Option<Arc<Object>>, ApiError> {
        self.clusters.home().refresh(&self.cache.spec.kind, &self.key).await
    }

    /// Says whether the Lease still names us.
    async fn reread(&self) -> Result<bool, ApiError> {
        let lease = self.read().await?.filter(|lease| holder(lease).as_ref() == Some(&self.identity));
        Ok(lease.map(|lease| *self.held.lock() = Some(lease)).is_some())
    }

    async fn claim(&self, lease: Option<Arc<Object>>, permit: &Permit) -> Result<(), ApiError> {
        let (sent, now) = (Instant::now(), format!("{:.6}", self.clusters.settings.environment.now()));
        let seconds = self.duration.as_millis().div_ceil(1000);
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        if lease.as_deref().and_then(holder).as_ref() != Some(&self.identity) {
            let transitions = lease.as_ref().and_then(|lease| lease.value()["spec"]["leaseTransitions"].as_i64());
            spec["leaseTransitions"] =
                json!(transitions.map_or(0, |count| count.saturating_add(1) % i64::from(i32::MAX)));
            spec["acquireTime"] = json!(now);
        }
        self.write(lease, spec).await?;
        // The term is counted from the sending, since a standby may have seen the update at any time after that.
        permit.set_term(Term::Until(sent + self.duration * 2 / 3));
        Ok(())
    }

    async fn write(&self, lease: Option<Arc<Object>>, spec: Value) -> Result<(), ApiError> {
        let mut body = json!({"metadata": {"name": self.key.name()}, "spec": spec});
        lease.iter().for_each(|lease| lease.guard(&mut body, &lease.meta()));
        let write = if lease.is_some() { Write::Merge(&body) } else { Write::Create(&body) };
        if let Answer::Stored(lease) = self
            .clusters
            .home()
            .write(&Permit::new(Term::Unlimited), &self.cache.spec.kind, &self.key, "reconcilia", None, write)
            .await?
            .answer
        {
            *self.held.lock() = Some(lease);
        }
        Ok(())
    }
}

impl Drop for Election {
    fn drop(&mut self) {
        self.clusters.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_whose_version_has_come_round_again_is_waited_out_anew() {
        let lease = |uid: &str, holder: &str| {
            let metadata = json!({"name": "op", "uid": uid, "resourceVersion": "81"});
            Object::parse(&json!({"metadata": metadata, "spec": {"holderIdentity": holder}}).to_string()).unwrap()
        };
        let seen = Sighting { lease: Some(Arc::new(lease("one", "dead"))), expiry: Instant::now() };
        assert!(seen.is_of(&lease("one", "dead")));
        assert!(!seen.is_of(&lease("one", "leading")) && !seen.is_of(&lease("two", "dead")));
    }
}

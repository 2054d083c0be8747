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

pub(super) struct Election {
    clusters: Clusters,
    cache: Arc<Cache>,
    changed: Arc<Notify>,
    key: Key,
    identity: String,
    pub times: LeaseTimes,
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
    /// The watch of the Lease runs on the tokio runtime that this is called in. Without an `identity`, it is this process's.
    pub fn new(client: kube::Client, shared: &Shared, options: &Options, identity: Option<&str>) -> Self {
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
        let own = || format!("{}_{}", environment.process(), environment.random_suffix());
        let (key, identity) = (Key::new(&namespace, &name), identity.map_or_else(own, str::to_owned));
        Self {
            clusters,
            cache,
            changed,
            key,
            identity,
            times: LeaseTimes(options.lease_duration),
            held: Mutex::default(),
            leading,
        }
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        self.clusters.home()
    }

    /// The Lease as far as we know it, if it names us.
    pub fn ours(&self) -> Option<Arc<Object>> {
        // The cache shows a new Lease only once the watch has.
        let known = self.cache.get(&self.key).or_else(|| self.held.lock().clone());
        known.filter(|lease| holder(lease).as_ref() == Some(&self.identity))
    }

    /// Whether this process has brought that state about. Of the shards, that one shows as the leader in the metrics.
    pub fn has_written(&self, lease: &Object) -> bool {
        let has_written = self.held.lock().as_ref().is_some_and(|held| held.version == lease.version);
        self.leading.set(has_written.into());
        has_written
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Ends once we hold the lease, with the time at which our claim was sent.
    pub async fn acquire(&self) -> Instant {
        self.clusters.until(|| self.cache.is_filled()).await;
        let mut seen: Option<Sighting> = None;
        let (mut complaint, mut rewinds) = (String::new(), self.cache.rewinds());
        loop {
            self.clusters.until(|| self.cache.is_current(Reach::ALL) || !self.cache.problems().is_empty()).await;
            let is_restored = std::mem::replace(&mut rewinds, self.cache.rewinds()) != rewinds;
            let lease = self.cache.get(&self.key);
            if is_restored {
                // The Lease may not name the replica that leads, so nobody takes it until that one has noticed.
                let wait = lease.as_deref().map_or(self.times.0, duration_of).max(self.times.0);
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
            match timeout(self.times.0 / 2, self.claim(lease)).await {
                Ok(Ok(sent)) => return sent,
                Ok(Err(error)) if error.is_outdated() => drop(self.read().await),
                Ok(Err(error)) if error.to_string() != complaint => {
                    complaint = error.to_string();
                    tracing::warn!("{complaint}");
                }
                _ => {}
            }
            let _ = timeout(self.times.retry_period(), self.changed.notified()).await;
        }
    }

    /// Renews the lease, and ends with the reason when it is no longer surely ours.
    pub async fn lead(&self, permit: &Permit) -> String {
        tracing::info!("leading, with the lease {}", self.key);
        self.leading.set(1);
        let renew = async {
            loop {
                sleep(self.times.retry_period()).await;
                let lease = self.held.lock().clone();
                let attempt = async {
                    match self.claim(lease).await {
                        // The answer to our last renewal may have been lost, or the cluster may have been restored.
                        Err(error) if error.is_outdated() && !self.reread().await? => Ok(None),
                        Err(error) if error.is_outdated() => {
                            let lease = self.held.lock().clone();
                            self.claim(lease).await.map(Some)
                        }
                        result => result.map(Some),
                    }
                };
                match timeout(self.times.retry_period() * 2, attempt).await {
                    Ok(Ok(Some(sent))) => permit.set_term(self.times.term_from(sent)),
                    Ok(Ok(None)) => return "it was deleted or taken",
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
            self.read().await?;
            let Some(lease) = self.ours() else { return Ok(()) };
            self.vacate(lease).await
        };
        match timeout(self.times.0 / 3, release).await {
            Ok(Ok(())) => tracing::info!("released the lease {}", self.key),
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("releasing the lease {} got no answer", self.key),
        }
    }

    /// Takes the holder out of this very state.
    pub async fn vacate(&self, lease: Arc<Object>) -> Result<(), ApiError> {
        self.write(Some(lease), json!({"holderIdentity": null})).await
    }

    /// Asks the server, and brings the cache up to the answer.
    pub async fn read(&self) -> Result<Option<Arc<Object>>, ApiError> {
        let lease = self.clusters.home().refresh(&self.cache.spec.kind, &self.key).await?;
        if self.cache.get(&self.key).is_none() {
            self.held.lock().clone_from(&lease);
        }
        Ok(lease)
    }

    /// Says whether the Lease still names us.
    async fn reread(&self) -> Result<bool, ApiError> {
        let lease = self.read().await?.filter(|lease| holder(lease).as_ref() == Some(&self.identity));
        Ok(lease.map(|lease| *self.held.lock() = Some(lease)).is_some())
    }

    /// Takes or renews this very state, and returns the time at which that was sent.
    pub async fn claim(&self, lease: Option<Arc<Object>>) -> Result<Instant, ApiError> {
        let (sent, now) = (Instant::now(), format!("{:.6}", self.clusters.settings.environment.now()));
        let seconds = self.times.seconds();
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        if lease.as_deref().and_then(holder).as_ref() != Some(&self.identity) {
            let transitions = lease.as_ref().and_then(|lease| lease.value()["spec"]["leaseTransitions"].as_i64());
            spec["leaseTransitions"] =
                json!(transitions.map_or(0, |count| count.saturating_add(1) % i64::from(i32::MAX)));
            spec["acquireTime"] = json!(now);
        }
        self.write(lease, spec).await.map(|()| sent)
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

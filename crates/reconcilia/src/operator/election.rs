//! Leader election on a Lease.
//!
//! Every update depends on the resourceVersion that was read. Expiry is judged by how long this process has seen the
//! Lease unchanged, on its own monotonic clock, so clocks need not agree.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    lease::{LeaseApi, LeaseTimes, duration_of, holder, next_transition},
    options::Options,
};
use crate::{
    cluster::{ApiError, Cluster, Permit, Reach},
    object::{Key, Object},
    runtime::Shared,
};

pub(super) struct Election {
    api: LeaseApi,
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

impl Election {
    /// The watch of the Lease runs on the tokio runtime that this is called in. Without an `identity`, it is this process's.
    pub fn new(client: kube::Client, shared: &Shared, options: &Options, identity: Option<&str>) -> Self {
        let name = options.installation(&shared.identity.operator);
        let leading = shared.metrics().leader.get_or_create_owned(&[("name", name.clone())]);
        let (api, changed) = (LeaseApi::new(client, shared, Some(&name)), Arc::new(Notify::new()));
        let notify = changed.clone();
        api.cache.listen(move |_| notify.notify_one());
        Self {
            key: api.key(&name),
            identity: identity.map_or_else(|| api.new_identity(), str::to_owned),
            times: LeaseTimes(options.lease_duration),
            held: Mutex::default(),
            api,
            changed,
            leading,
        }
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        self.api.clusters.home()
    }

    /// The Lease as far as we know it, if it names us.
    pub fn ours(&self) -> Option<Arc<Object>> {
        // The cache shows a new Lease only once the watch has.
        let known = self.api.cache.get(&self.key).or_else(|| self.held.lock().clone());
        known.filter(|lease| holder(lease).as_ref() == Some(&self.identity))
    }

    /// Whether this process has brought that state about.
    pub fn has_written(&self, lease: &Object) -> bool {
        self.held.lock().as_ref().is_some_and(|held| held.version == lease.version)
    }

    /// Says in the metrics whether this process leads.
    pub fn report_leading(&self, is_leading: bool) {
        self.leading.set(is_leading.into());
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Ends once we hold the lease, with the time at which our claim was sent.
    pub async fn acquire(&self) -> Instant {
        let LeaseApi { clusters, cache, .. } = &self.api;
        clusters.until(|| cache.is_filled()).await;
        let mut seen: Option<Sighting> = None;
        let (mut complaint, mut rewinds) = (String::new(), cache.rewinds());
        loop {
            clusters.until(|| cache.is_current(Reach::ALL) || !cache.problems().is_empty()).await;
            let is_restored = std::mem::replace(&mut rewinds, cache.rewinds()) != rewinds;
            let lease = cache.get(&self.key);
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
                    () = clusters.until(|| cache.rewinds() != rewinds) => {}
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
        self.report_leading(true);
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
        self.report_leading(false);
        format!("{}: {why}", self.key)
    }

    /// Hands the lease on, so that a standby need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            let Some(lease) = self.read_ours().await? else { return Ok(()) };
            self.api.vacate(&lease).await
        };
        match timeout(self.times.0 / 3, release).await {
            Ok(Ok(())) => tracing::info!("released the lease {}", self.key),
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("releasing the lease {} got no answer", self.key),
        }
    }

    /// Asks the server, and brings the cache up to the answer.
    pub async fn read(&self) -> Result<Option<Arc<Object>>, ApiError> {
        let lease = self.api.read(self.key.name()).await?;
        if self.api.cache.get(&self.key).is_none() {
            self.held.lock().clone_from(&lease);
        }
        Ok(lease)
    }

    /// The server's answer, if it names us. After a restore, the cache may have another state under the same version.
    pub async fn read_ours(&self) -> Result<Option<Arc<Object>>, ApiError> {
        Ok(self.read().await?.filter(|lease| holder(lease).as_ref() == Some(&self.identity)))
    }

    /// Says whether the Lease still names us.
    async fn reread(&self) -> Result<bool, ApiError> {
        Ok(self.read_ours().await?.map(|lease| *self.held.lock() = Some(lease)).is_some())
    }

    /// Takes or renews this very state, and returns the time at which that was sent.
    pub async fn claim(&self, lease: Option<Arc<Object>>) -> Result<Instant, ApiError> {
        let (sent, now) = (Instant::now(), self.api.now());
        let seconds = self.times.seconds();
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        if lease.as_deref().and_then(holder).as_ref() != Some(&self.identity) {
            spec["leaseTransitions"] = json!(next_transition(lease.as_deref()));
            spec["acquireTime"] = json!(now);
        }
        if let Some(written) = self.api.write(self.key.name(), lease.as_deref(), json!({"spec": spec})).await? {
            *self.held.lock() = Some(written);
        }
        Ok(sent)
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

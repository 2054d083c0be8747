//! Keeps this replica's own Lease, which says that it is alive and which buckets it may be working on.

use std::sync::Arc;

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    holdings::Holdings,
    leases::Leases,
    roster::{BUCKETS, LEAVING},
    wakeups::{self, WAKEUPS},
};
use crate::{
    cluster::ApiError,
    object::Object,
    operator::lease::holder,
    runtime::{Outbox, Wakeup},
    signal::Signal,
};

/// A write of our own Lease that was answered.
#[derive(Clone, Copy)]
pub(super) struct Renewal {
    pub sent: Instant,
    pub version: u64,
}

pub(super) struct Membership<'a> {
    leases: &'a Leases,
    holdings: &'a Signal<Holdings>,
    outbox: &'a Outbox,
    /// As our last write left it.
    lease: Option<Arc<Object>>,
    batches: u64,
}

impl<'a> Membership<'a> {
    pub fn new(leases: &'a Leases, holdings: &'a Signal<Holdings>, outbox: &'a Outbox) -> Self {
        Self { leases, holdings, outbox, lease: None, batches: 0 }
    }

    /// Joins, and renews until the Lease is no longer ours. Then it says why.
    pub async fn keep(&mut self, renewed: &Signal<Option<Renewal>>) -> &'static str {
        let (period, holdings, outbox) = (self.leases.times.retry_period(), self.holdings, self.outbox);
        let mut complaint = String::new();
        loop {
            let (sent, said) = (Instant::now(), holdings.change(Holdings::begin_renewal));
            let wakeups = outbox.begin_sending(wakeups::MOST_AT_ONCE);
            let failure = match timeout(period * 2, self.renew(said, &wakeups)).await {
                Ok(Ok(Ok(version))) => {
                    renewed.change(|renewal| *renewal = Some(Renewal { sent, version }));
                    holdings.change(Holdings::end_renewal);
                    None
                }
                Ok(Ok(Err(why))) => return why,
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some(format!("renewing the lease {} got no answer", self.leases.own_name())),
            };
            if let Some(failure) = failure {
                if std::mem::replace(&mut complaint, failure) != complaint {
                    tracing::warn!("{complaint}");
                }
                outbox.end_sending(wakeups);
                sleep(period / 2).await;
                continue;
            }
            complaint.clear();
            outbox.end_sending([]);
            let is_news = |now: Holdings| {
                now.listed() != said.listed() || now.is_leaving != said.is_leaving || now.claimed != now.granted
            };
            tokio::select! {
                biased;
                () = sleep_until(sent + period) => {}
                // A handover's changes come in a burst, and one write is to tell of many.
                _ = holdings.until(is_news) => sleep(period / 50).await,
                () = outbox.changed.until(|()| !outbox.is_empty()) => sleep(period / 20).await,
            }
        }
    }

    /// Returns the new version, or else why the Lease is no longer ours.
    async fn renew(&mut self, said: Holdings, wakeups: &[Wakeup]) -> Result<Result<u64, &'static str>, ApiError> {
        match self.write(said, wakeups).await {
            // The answer to our last write may have been lost.
            Err(error) if error.is_outdated() => match self.reread().await? {
                Ok(()) => self.write(said, wakeups).await.map(Ok),
                Err(why) => Ok(Err(why)),
            },
            written => written.map(Ok),
        }
    }

    async fn write(&mut self, said: Holdings, wakeups: &[Wakeup]) -> Result<u64, ApiError> {
        let Leases { identity, times, .. } = self.leases;
        let mut annotations = json!({BUCKETS: said.listed().to_string(), LEAVING: said.is_leaving.to_string()});
        if !wakeups.is_empty() {
            self.batches += 1;
            annotations[WAKEUPS] = json!(wakeups::encode(self.batches, wakeups));
        }
        let spec = json!({"holderIdentity": identity, "leaseDurationSeconds": times.seconds(), "renewTime": self.leases.api.now()});
        let body = json!({"metadata": {"annotations": annotations}, "spec": spec});
        let written = self.leases.write(&self.leases.own_name(), self.lease.as_deref(), body).await?;
        Ok(written.map_or(0, |written| self.lease.insert(written).version))
    }

    async fn reread(&mut self) -> Result<Result<(), &'static str>, ApiError> {
        let (live, known) = (self.leases.api.read(&self.leases.own_name()).await?, self.lease.as_ref());
        Ok(match live {
            // Its namespace may be yet to come.
            None if known.is_none() => Ok(()),
            None => Err("it was deleted"),
            Some(live) if holder(&live).as_ref() != Some(&self.leases.identity) => Err("it was revoked"),
            Some(live) if !self.leases.names.has_label(&live) => Err("it has lost its label"),
            // Our claims may have been undone with it.
            Some(live) if known.is_some_and(|known| live.uid != known.uid || live.version < known.version) => {
                Err("the cluster has gone back in time")
            }
            Some(live) => {
                self.lease = Some(live);
                Ok(())
            }
        })
    }
}

/// Frees all our buckets at once, so no work on any may be left.
pub(super) async fn resign(leases: &Leases) -> Result<(), ApiError> {
    let is_ours =
        |lease: &Arc<Object>| holder(lease).as_ref() == Some(&leases.identity) && leases.names.has_label(lease);
    let vacate = async || match leases.api.read(&leases.own_name()).await?.filter(is_ours) {
        Some(lease) => leases.api.vacate(&lease).await,
        None => Ok(()),
    };
    match vacate().await {
        // A renewal that was cut off may land at any moment, but only one.
        Err(error) if error.is_outdated() => vacate().await,
        vacated => vacated,
    }
}

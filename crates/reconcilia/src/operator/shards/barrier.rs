//! Keeps unsharded replicas out: the members hold the election's Lease together, under one identity.
//!
//! One of them renews it. Each works only while it can prove that to have happened lately, and its own Lease is renewed too.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{leases::Leases, member::Renewal, roster::Roster};
use crate::{
    cluster::{ApiError, Permit, Query},
    object::Object,
    operator::election::Election,
    signal::Signal,
};

/// The holder of the election's Lease while any member runs. No unsharded replica's identity has a slash.
pub(super) const ALL_MEMBERS: &str = "reconcilia.dev/shards";

pub(super) struct Barrier<'a> {
    election: &'a Election,
    leases: &'a Leases,
    renewed: &'a Signal<Option<Renewal>>,
    /// Our own renewals that no renewal of the election's Lease is yet known to have followed, oldest first.
    unfollowed: VecDeque<Renewal>,
    /// The election's Lease has been renewed at this time or later.
    proof: Instant,
}

impl<'a> Barrier<'a> {
    /// Waits out an unsharded leader, and then lets `permit` allow writes.
    ///
    /// A member writes the election's Lease after its own, so one that leaves cannot overlook it and release that.
    pub async fn raise(
        election: &'a Election,
        leases: &'a Leases,
        renewed: &'a Signal<Option<Renewal>>,
        permit: &Permit,
    ) -> Self {
        renewed.until(|renewal| renewal.is_some()).await;
        let mut barrier =
            Self { election, leases, renewed, unfollowed: VecDeque::new(), proof: election.acquire().await };
        barrier.extend(None, permit);
        barrier
    }

    /// Ends with the reason if the election's Lease is no longer the members'.
    pub async fn keep(&mut self, permit: &Permit) -> &'static str {
        let (period, mut renewals) = (self.leases.times.retry_period(), self.renewed.changes());
        // The others step in one by one if the member that renews it falls silent.
        let patience = period * 5 / 2 + self.leases.jitter(period / 2);
        loop {
            let Some(lease) = self.election.ours() else { return "the election's lease was deleted or taken" };
            self.extend(Some(&lease), permit);
            let is_renewer = self.election.has_written(&lease);
            self.election.report_leading(is_renewer);
            let due = self.proof + if is_renewer { period } else { patience };
            tokio::select! {
                biased;
                () = sleep_until(due) => self.renew(lease).await,
                () = renewals.next() => {}
                () = self.election.changed() => {}
            }
        }
    }

    /// When a watch shows a renewal says nothing about when it was made. But a higher version was written later.
    fn extend(&mut self, lease: Option<&Object>, permit: &Permit) {
        let Some(own) = self.renewed.get() else { return };
        if self.unfollowed.back().is_none_or(|last| last.version != own.version) {
            self.unfollowed.push_back(own);
        }
        let is_followed =
            |renewal: &mut Renewal| lease.is_some_and(|lease| (1..lease.version).contains(&renewal.version));
        while let Some(renewal) = self.unfollowed.pop_front_if(is_followed) {
            self.proof = self.proof.max(renewal.sent);
        }
        self.unfollowed.retain(|renewal| renewal.sent > self.proof);
        permit.set_term(self.leases.times.term_from(self.proof.min(own.sent)));
    }

    async fn renew(&mut self, lease: Arc<Object>) {
        let period = self.leases.times.retry_period();
        let attempt = async {
            match self.election.claim(Some(lease)).await {
                Err(error) if error.is_outdated() => self.election.read().await.map(|_| None),
                claimed => claimed.map(Some),
            }
        };
        match timeout(period, attempt).await {
            Ok(Ok(Some(sent))) => return self.proof = sent,
            Ok(Ok(None)) => return sleep(period / 50).await,
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("renewing the election's lease got no answer"),
        }
        sleep(period / 4).await;
    }
}

/// Releases the election's Lease if no member is left, so that an unsharded replica need not wait for it to expire.
pub(super) async fn lower(election: &Election, leases: &Leases) -> Result<(), ApiError> {
    let Some(lease) = election.read_ours().await? else { return Ok(()) };
    let query = Query::new(&leases.api.cache.spec.kind, lease.key.namespace());
    let roster = Roster::of(&leases.names, leases.api.clusters.home().list(&query).await?);
    if roster.living().next().is_some() { Ok(()) } else { leases.api.vacate(&lease).await }
}

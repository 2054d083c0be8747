//! Claims the buckets that are this replica's due, releases the others, and revokes the members that have fallen silent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};

use super::{assignment::dues, holdings::Holdings, leases::Leases, roster::Roster};
use crate::{
    cluster::ApiError,
    object::{Bucket, Buckets, Object},
    operator::lease::{LeaseApi, next_transition},
    signal::Signal,
};

/// The client has room for more, so a renewal never waits for these.
const MOST_AT_ONCE: usize = 8;

/// One request about one Lease. Each write depends on the state that it was decided from.
enum Move {
    Claim(Bucket, Option<Arc<Object>>),
    Release(Arc<Object>),
    Revoke(Arc<Object>),
    /// Deletes the Lease of a revoked member that no bucket names any more.
    Tidy(Arc<Object>),
    /// Asks for the Lease of a member that a bucket names, and that the cache lacks.
    LookFor,
}

/// What a move has found out.
enum Finding {
    Claimed(Bucket),
    Absent,
    /// It is to be tried again after so long.
    Failed(Duration),
    Nothing,
}

pub(super) struct Balancer<'a> {
    leases: &'a Leases,
    holdings: &'a Signal<Holdings>,
    roster: Roster,
    own_name: String,
    /// The members whose Leases somebody has deleted, and since when the server has said so. They may not know yet.
    absent: BTreeMap<String, Instant>,
    /// The Leases whose last move has failed, and until when they are left alone.
    paused: BTreeMap<String, Instant>,
}

impl<'a> Balancer<'a> {
    pub fn new(leases: &'a Leases, holdings: &'a Signal<Holdings>) -> Self {
        Self {
            leases,
            holdings,
            roster: Roster::default(),
            own_name: leases.own_name(),
            absent: BTreeMap::new(),
            paused: BTreeMap::new(),
        }
    }

    /// Ends with the reason if what it knows of the Leases can no longer be trusted.
    pub async fn run(mut self) -> &'static str {
        let Leases { api: LeaseApi { clusters, cache, .. }, changed, names, .. } = self.leases;
        clusters.until(|| cache.is_filled()).await;
        let (rewinds, mut lease_changes, mut holding_changes) =
            (cache.rewinds(), changed.changes(), self.holdings.changes());
        let (tracker, mut busy, mut moves) = (cache.track(), BTreeSet::new(), FuturesUnordered::new());
        loop {
            for change in cache.take_tracked(tracker) {
                change.states().take(1).for_each(|lease| self.roster.update(names, &lease.key, change.new.as_ref()));
            }
            if cache.rewinds() != rewinds {
                return "the cluster has gone back in time";
            }
            let (now, holdings) = (Instant::now(), self.revise_holdings());
            self.paused.retain(|_, until| *until > now);
            for (name, next) in self.member_moves(now).into_iter().chain(self.bucket_moves(holdings, now)) {
                if busy.len() < MOST_AT_ONCE && !self.paused.contains_key(&name) && busy.insert(name.clone()) {
                    moves.push(make(self.leases, name, next));
                }
            }
            let expiry = self.expiries().filter(|expiry| *expiry > now).min();
            tokio::select! {
                biased;
                Some((name, finding)) = moves.next() => {
                    busy.remove(&name);
                    self.take_in(name, finding);
                }
                () = lease_changes.next() => {}
                () = holding_changes.next() => {}
                () = clusters.until(|| cache.rewinds() != rewinds) => {}
                () = sleep_until(expiry.unwrap_or(now)), if expiry.is_some() => {}
            }
        }
    }

    fn take_in(&mut self, name: String, finding: Finding) {
        match finding {
            Finding::Claimed(bucket) => self.holdings.change(|it| it.claimed = it.claimed | bucket.into()),
            Finding::Absent => drop(self.absent.insert(name, Instant::now())),
            Finding::Failed(pause) => drop(self.paused.insert(name, Instant::now() + pause)),
            Finding::Nothing => {}
        }
    }

    /// Works out our due, and tells the steward to stop work on the rest.
    fn revise_holdings(&mut self) -> Holdings {
        let (roster, before, settings) = (&self.roster, self.holdings.get(), &self.leases.api.clusters.settings);
        self.absent.retain(|member, _| !roster.members.contains_key(member) && !roster.buckets_of(member).is_empty());
        let staying = roster.living().filter(|(_, member)| !member.is_leaving);
        let dues = dues(&staying.map(|(name, _)| (name, roster.buckets_of(name))).collect());
        let due = dues.get(&*self.own_name).copied().filter(|_| !before.is_leaving).unwrap_or_default();

        let ours = roster.buckets_of(&self.own_name);
        (before.in_use - ours).iter().for_each(|bucket| settings.share.tenure_of(bucket).fence());
        if !(before.claimed - ours).is_empty() {
            tracing::warn!("the leases of the buckets {} were deleted or taken", before.claimed - ours);
        }
        let labels = [("name", self.leases.names.installation.clone())];
        settings.metrics.unheld_buckets.get_or_create(&labels).set(roster.unheld().len() as i64);
        if before.due == Some(due) && (before.claimed - (due & ours)).is_empty() {
            return before;
        }
        self.holdings.change(|holdings| {
            holdings.due = Some(due);
            holdings.keep_only(due & ours);
            *holdings
        })
    }

    /// A Lease may name us for a bucket that is not `claimed`, by a write whose answer was lost. It is then written again,
    /// since a release of ours may be on its way.
    fn bucket_moves(&self, holdings: Holdings, now: Instant) -> Vec<(String, Move)> {
        let (ours, due) = (self.roster.buckets_of(&self.own_name), holdings.due.unwrap_or_default());
        // A bucket's Lease is never renewed, so its holder may not have noticed that somebody has changed or deleted it.
        let others = self.roster.living().filter(|(name, _)| *name != self.own_name);
        let listed_by_others = others.fold(Buckets::NONE, |listed, (_, member)| listed | member.buckets);
        let next = |bucket: Bucket| {
            let lease = self.roster.claims.get(&bucket).map(|claim| claim.lease.clone());
            let is_free =
                ours.contain(bucket) || self.roster.member_named_by(bucket).is_none_or(|it| self.has_ended(it, now));
            let next = if due.contain(bucket) {
                (is_free && !listed_by_others.contain(bucket)).then_some(Move::Claim(bucket, lease))
            } else {
                lease.map(Move::Release)
            };
            Some((self.leases.names.bucket(bucket), next?))
        };
        ((ours | due) - holdings.listed()).iter().filter_map(next).collect()
    }

    fn has_ended(&self, member: &str, now: Instant) -> bool {
        match self.roster.members.get(member) {
            Some(member) => member.identity.is_none(),
            None => self.absent.get(member).is_some_and(|since| *since + self.leases.times.0 <= now),
        }
    }

    fn member_moves(&self, now: Instant) -> Vec<(String, Move)> {
        let mut moves = Vec::new();
        for (name, member) in self.roster.members.iter().filter(|(name, _)| **name != self.own_name) {
            if member.identity.is_some() && member.expiry <= now {
                moves.push((name.clone(), Move::Revoke(member.lease.clone())));
            } else if member.identity.is_none() && !member.lease.deleting && self.roster.buckets_of(name).is_empty() {
                moves.push((name.clone(), Move::Tidy(member.lease.clone())));
            }
        }
        let named = self.roster.claims.values().filter_map(|claim| claim.member.as_ref());
        let unknown = named.filter(|name| !self.roster.members.contains_key(*name) && !self.absent.contains_key(*name));
        moves.extend(unknown.map(|name| (name.clone(), Move::LookFor)));
        moves
    }

    fn expiries(&self) -> impl Iterator<Item = Instant> {
        let silent = self.roster.living().map(|(_, member)| member.expiry);
        silent
            .chain(self.absent.values().map(|since| *since + self.leases.times.0))
            .chain(self.paused.values().copied())
    }
}

async fn make(leases: &Leases, name: String, next: Move) -> (String, Finding) {
    let period = leases.times.retry_period();
    let attempt = async {
        match send(leases, &name, next).await {
            Err(error) if error.is_outdated() => match leases.api.read(&name).await? {
                Some(lease) if !leases.names.has_label(&lease) => {
                    tracing::warn!("the lease {} lacks our label, so it is left alone; delete it", lease.key);
                    Ok(Finding::Failed(leases.times.0))
                }
                _ => Ok(Finding::Failed(period / 50)),
            },
            sent => sent,
        }
    };
    let finding = match timeout(period * 2, attempt).await {
        Ok(Ok(finding)) => finding,
        Ok(Err(error)) => {
            tracing::warn!("{error}");
            Finding::Failed(period / 2)
        }
        Err(_) => {
            tracing::warn!("a request for the lease {} got no answer", leases.api.key(&name));
            Finding::Failed(period / 50)
        }
    };
    (name, finding)
}

async fn send(leases: &Leases, name: &str, next: Move) -> Result<Finding, ApiError> {
    match next {
        Move::Claim(bucket, lease) => {
            // The count makes it a change, and so a new version, even where the Lease names us already.
            let transitions = next_transition(lease.as_deref());
            let spec = json!({"holderIdentity": leases.identity, "acquireTime": leases.api.now(), "leaseTransitions": transitions});
            leases.write(name, lease.as_deref(), json!({"spec": spec})).await?;
            return Ok(Finding::Claimed(bucket));
        }
        Move::Release(lease) => leases.api.vacate(&lease).await?,
        Move::Revoke(lease) => {
            leases.api.vacate(&lease).await?;
            tracing::info!("revoked the lease {} of a member that has fallen silent", lease.key);
        }
        Move::Tidy(lease) => leases.api.delete(&lease).await?,
        Move::LookFor => {
            if leases.api.read(name).await?.is_none_or(|lease| !leases.names.has_label(&lease)) {
                return Ok(Finding::Absent);
            }
        }
    }
    Ok(Finding::Nothing)
}

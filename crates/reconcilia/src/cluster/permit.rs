//! The right to work on a set of primaries. Every write needs one, the author's included.
//!
//! A permit has a deadline, after which another replica may hold the same right. It also knows when it was granted,
//! because a cache that was listed before then may lack what the previous holder made. The copy that one job
//! gets also rests on what that job has read.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    cache::{Cache, Reach},
    effort::measured,
    health::{Epoch, Sight},
    request_span,
    tenure::{Flight, Tenure},
    timeline::Rewinds,
};
use crate::{
    failure::{Failure, Retry},
    object::Key,
    signal::Signal,
};

/// How long any one request may take.
pub(super) const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) const NOT_LEADER: &str = "this replica is not the leader";

/// How long a permit allows writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Term {
    Unlimited,
    /// For as long as the Lease is surely ours.
    Until(Instant),
    /// It allows none for now, for this reason.
    Refused(&'static str),
    /// It will never allow one again, for this reason.
    Revoked(&'static str),
}

/// All copies of a permit share its term.
#[derive(Clone)]
pub(crate) struct Permit {
    term: Signal<Term>,
    granted_in: Epoch,
    caches_are_fresh: bool,
    /// It lapses with its job, since an author may keep the client that a handler got.
    premise: Weak<Premise>,
}

/// What a job takes for granted: that its primary is this replica's and as the cache showed it, and that it could read what it asked for.
pub(crate) struct Premise {
    primaries: Arc<Cache>,
    primary: Key,
    rewinds: Rewinds,
    pub tenure: Arc<Tenure>,
    /// The first of the author's reads that a cache could not answer. The author may have passed over that error.
    /// No other lock is taken under this one.
    failed_read: Mutex<Option<Failure>>,
}

impl Premise {
    pub fn new(primaries: &Arc<Cache>, primary: &Key) -> Arc<Self> {
        let listed_in = primaries.find(Reach::Namespace(primary.namespace()), |health, _| Some(health.rewinds));
        let rewinds = listed_in.unwrap_or_else(|| primaries.rewinds());
        Arc::new(Self {
            primaries: primaries.clone(),
            primary: primary.clone(),
            rewinds,
            tenure: primaries.portion.share.tenure(primary),
            failed_read: Mutex::default(),
        })
    }

    pub(super) fn home(&self) -> Option<&str> {
        self.primary.namespace()
    }

    /// Fails unless the author may read these watches of a cache.
    pub fn check_read(&self, cache: &Cache, reach: Reach) -> anyhow::Result<()> {
        self.note(cache.check_current(reach))
    }

    /// Takes note of a read if it has failed.
    pub fn note<T>(&self, read: anyhow::Result<T>) -> anyhow::Result<T> {
        read.inspect_err(|error| _ = self.failed_read.lock().get_or_insert(Failure::of(error)))
    }

    pub fn check_reads(&self) -> anyhow::Result<()> {
        self.failed_read.lock().clone().map_or(Ok(()), |failure| Err(failure.into_error()))
    }

    /// Takes out the read that has failed, if any, where nothing that follows rests on it.
    pub fn take_failed_read(&self) -> Option<Failure> {
        self.failed_read.lock().take()
    }

    /// Whether a write may be sent, or `None` while the primaries are being listed, which will tell.
    fn verdict(&self) -> Option<Result<(), &'static str>> {
        let verdict = |sight: Sight| match sight {
            Sight::Current => Some(Ok(())),
            Sight::Awaited | Sight::Overdue => None,
            Sight::Failing(_) => Some(Err("the primary cannot be watched, and may have changed")),
        };
        let verdict = self.primaries.find(Reach::Namespace(self.home()), |_, sight| Some(verdict(sight)));
        if self.primaries.rewinds() != self.rewinds {
            return Some(Err("the cluster has gone back in time"));
        }
        verdict.unwrap_or(Some(Ok(())))
    }

    async fn await_verdict(&self) -> Result<(), &'static str> {
        let mut changes = self.primaries.timeline.health_changed.changes();
        loop {
            match self.verdict() {
                Some(verdict) => return verdict,
                None => changes.next().await,
            }
        }
    }
}

impl Permit {
    pub fn new(term: Term) -> Self {
        Self { term: Signal::new(term), granted_in: Epoch::default(), caches_are_fresh: false, premise: Weak::new() }
    }

    /// A renewal may be heard of just after the permit has been revoked, or has lapsed, and then has no effect. Work that
    /// has stopped for that would not begin again.
    pub fn set_term(&self, term: Term) {
        self.term.change(|old| {
            *old = match *old {
                Term::Revoked(_) => *old,
                Term::Until(end) if end <= Instant::now() => Term::Revoked(NOT_LEADER),
                _ => term,
            }
        });
    }

    /// A copy that trusts only what has been listed since `epoch` began.
    pub fn granted_in(&self, epoch: Epoch) -> Self {
        Self { granted_in: epoch, ..self.clone() }
    }

    /// A copy that trusts only what has been listed since a bucket came here, too.
    pub fn within(&self, tenure: &Tenure) -> Self {
        self.granted_in(self.granted_in.max(tenure.began_in))
    }

    /// The copy for a job that is about to read `caches`. It must be taken before the job reads anything, since a
    /// list that ends later does not make fresh what was read earlier.
    pub fn for_job(&self, caches: &[Arc<Cache>]) -> Self {
        Self { caches_are_fresh: caches.iter().all(|cache| cache.is_listed_since(self.granted_in)), ..self.clone() }
    }

    pub fn resting_on(self, premise: &Arc<Premise>) -> Self {
        Self { premise: Arc::downgrade(premise), ..self }
    }

    pub fn has_fresh_caches(&self) -> bool {
        self.caches_are_fresh
    }

    /// Fails unless the job may delete, or release a finalizer, on what its caches say.
    pub fn check_fresh(&self) -> anyhow::Result<()> {
        self.premise.upgrade().map_or(Ok(()), |premise| premise.check_reads())?;
        if self.caches_are_fresh {
            Ok(())
        } else {
            Err(Retry::stale("the caches are older than the election or the handover"))
        }
    }

    /// Fails if a change must not be made now, in the cluster or outside it. It waits while that is in doubt.
    pub async fn clear(&self) -> Result<Flight, &'static str> {
        if let Some(premise) = self.premise.upgrade().filter(|premise| premise.verdict() != Some(Ok(()))) {
            Box::pin(self.within_term(premise.await_verdict())).await??;
        }
        self.refusal().map_or(Ok(()), Err)?;
        self.premise.upgrade().map_or(Ok(Flight::default()), |premise| premise.tenure.begin_write())
    }

    /// Whether its Lease may be another replica's by now. After a suspension, a timer can be the first to wake.
    pub fn has_lapsed(&self) -> bool {
        matches!(self.term.get(), Term::Until(end) if end <= Instant::now())
    }

    fn refusal(&self) -> Option<&'static str> {
        match self.term.get() {
            Term::Refused(reason) | Term::Revoked(reason) => Some(reason),
            Term::Until(end) if end <= Instant::now() => Some(NOT_LEADER),
            _ => None,
        }
    }

    /// Ends once writes are refused, with the reason.
    pub async fn ended(&self) -> &'static str {
        let mut changes = self.term.changes();
        loop {
            let term = self.term.get();
            if let Some(reason) = self.refusal() {
                return reason;
            }
            match term {
                Term::Until(end) => drop(tokio::time::timeout_at(end, changes.next()).await),
                _ => changes.next().await,
            }
        }
    }

    /// Runs a write, and abandons it when the permit ends.
    pub(super) async fn within_term<T>(&self, write: impl Future<Output = T>) -> Result<T, &'static str> {
        tokio::select! {
            biased;
            reason = self.ended() => Err(reason),
            answer = write => Ok(answer),
        }
    }

    /// A client for the author: its writes need this permit, and its calls have a deadline.
    pub(super) fn restrict(&self, inner: kube::Client) -> kube::Client {
        let (permit, namespace) = (self.clone(), inner.default_namespace().to_owned());
        let send = move |request: http::Request<Body>| {
            let (permit, inner) = (permit.clone(), inner.clone());
            async move {
                // An exec is a GET that asks for an upgrade.
                let is_read = request.method().is_safe() && !request.headers().contains_key(http::header::UPGRADE);
                let flight =
                    if is_read { Flight::default() } else { tokio::time::timeout(DEADLINE, permit.clear()).await?? };
                let send = tokio::time::timeout(DEADLINE, measured(request_span::send(&inner, request), || {}));
                let answer = if is_read { send.await? } else { permit.within_term(send).await?? };
                flight.end_with(&answer);
                Ok::<_, tower::BoxError>(answer?)
            }
        };
        kube::Client::new(tower::service_fn(send), namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_renewal_that_is_heard_of_after_a_suspension_does_not_revive_a_lapsed_permit() {
        let (second, term) = (Duration::from_secs(1), || Term::Until(Instant::now() + Duration::from_secs(10)));
        let permit = Permit::new(term());
        tokio::time::advance(9 * second).await;
        permit.set_term(term());
        tokio::time::advance(9 * second).await;
        assert_eq!(permit.refusal(), None);
        tokio::time::advance(second).await;
        permit.set_term(term());
        assert_eq!(permit.refusal(), Some(NOT_LEADER));
    }
}

//! The right to work on a set of primaries. Every write needs one, the author's included.
//!
//! A permit has a deadline, after which another replica may hold the same right. It also knows when it was granted,
//! because a cache that was listed before then may lack what the previous holder made.

use std::{sync::Arc, time::Duration};

use kube::client::Body;
use tokio::{sync::watch, time::Instant};

use super::cache::{Cache, Epoch};
use crate::failure::Retry;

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
    term: Arc<watch::Sender<Term>>,
    granted_in: Epoch,
    caches_are_fresh: bool,
}

impl Permit {
    pub fn new(term: Term) -> Self {
        Self { term: Arc::new(watch::Sender::new(term)), granted_in: Epoch::default(), caches_are_fresh: false }
    }

    /// A renewal may be answered on another thread just after the permit has been revoked, and then has no effect.
    pub fn set_term(&self, term: Term) {
        self.term.send_modify(|old| *old = if let Term::Revoked(_) = old { *old } else { term });
    }

    /// A copy that trusts only what has been listed since `epoch` began.
    pub fn granted_in(&self, epoch: Epoch) -> Self {
        Self { granted_in: epoch, ..self.clone() }
    }

    /// The copy for a job that is about to read `caches`. It must be taken before the job reads anything, since a
    /// list that ends later does not make fresh what was read earlier.
    pub fn for_job(&self, caches: &[Arc<Cache>]) -> Self {
        Self { caches_are_fresh: caches.iter().all(|cache| cache.is_listed_since(self.granted_in)), ..self.clone() }
    }

    pub fn has_fresh_caches(&self) -> bool {
        self.caches_are_fresh
    }

    /// Fails unless the job may delete, or release a finalizer, on what its caches say.
    pub fn check_fresh(&self) -> anyhow::Result<()> {
        if self.caches_are_fresh { Ok(()) } else { Err(Retry::stale("the caches are older than the election")) }
    }

    /// Why a write must not be sent now.
    pub fn refusal(&self) -> Option<&'static str> {
        match *self.term.borrow() {
            Term::Refused(reason) | Term::Revoked(reason) => Some(reason),
            Term::Until(end) if end <= Instant::now() => Some(NOT_LEADER),
            _ => None,
        }
    }

    /// Ends once writes are refused, with the reason.
    pub async fn ended(&self) -> &'static str {
        let mut changes = self.term.subscribe();
        loop {
            let term = *changes.borrow_and_update();
            if let Some(reason) = self.refusal() {
                return reason;
            }
            match term {
                Term::Until(end) => drop(tokio::time::timeout_at(end, changes.changed()).await),
                _ => drop(changes.changed().await),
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
                let is_read = request.method().is_safe();
                let send = tokio::time::timeout(DEADLINE, inner.send(request));
                let answer = if is_read { send.await } else { permit.within_term(send).await? };
                Ok::<_, tower::BoxError>(answer??)
            }
        };
        kube::Client::new(tower::service_fn(send), namespace)
    }
}

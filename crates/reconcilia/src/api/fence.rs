//! The gate that every write passes, the author's included.

use std::sync::Arc;

use kube::client::Body;
use tokio::{sync::watch, time::Instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Allowed,
    /// Allowed for as long as the lease is surely ours.
    Until(Instant),
    /// The runtime's writes are sent as dry runs, and the author's are refused.
    DryRun,
    /// Refused, for this reason.
    Refused(&'static str),
}

pub(crate) const NOT_LEADER: &str = "this replica is not the leader";

#[derive(Clone)]
pub(crate) struct Fence(Arc<watch::Sender<Writes>>);

impl Fence {
    pub fn new(writes: Writes) -> Self {
        Self(Arc::new(watch::Sender::new(writes)))
    }

    pub fn set(&self, writes: Writes) {
        self.0.send_replace(writes);
    }

    pub fn is_dry_run(&self) -> bool {
        *self.0.borrow() == Writes::DryRun
    }

    /// Why a write must not be sent now.
    pub fn refusal(&self) -> Option<&'static str> {
        match *self.0.borrow() {
            Writes::Refused(reason) => Some(reason),
            Writes::Until(end) if end <= Instant::now() => Some(NOT_LEADER),
            _ => None,
        }
    }

    /// Ends once writes are refused.
    pub async fn closed(&self) -> &'static str {
        let mut changes = self.0.subscribe();
        loop {
            let writes = *changes.borrow_and_update();
            if let Some(reason) = self.refusal() {
                return reason;
            }
            match writes {
                Writes::Until(end) => drop(tokio::time::timeout_at(end, changes.changed()).await),
                _ => drop(changes.changed().await),
            }
        }
    }

    /// Runs a write, and abandons it when the fence closes.
    pub async fn pass<T>(&self, write: impl Future<Output = T>) -> Result<T, &'static str> {
        tokio::select! {
            biased;
            reason = self.closed() => Err(reason),
            answer = write => Ok(answer),
        }
    }

    /// A client for the author: its writes pass the fence, and its calls have a deadline.
    pub(super) fn client(&self, inner: kube::Client) -> kube::Client {
        let (fence, namespace) = (self.clone(), inner.default_namespace().to_owned());
        let send = move |request: http::Request<Body>| {
            let (fence, inner) = (fence.clone(), inner.clone());
            async move {
                let reads = request.method().is_safe();
                let send = tokio::time::timeout(super::DEADLINE, inner.send(request));
                let answer = match reads {
                    true => send.await,
                    false if fence.is_dry_run() => return Err("a plan sends no write".into()),
                    false => fence.pass(send).await?,
                };
                Ok::<_, tower::BoxError>(answer??)
            }
        };
        kube::Client::new(tower::service_fn(send), namespace)
    }
}

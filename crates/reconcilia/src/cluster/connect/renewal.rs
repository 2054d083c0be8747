//! The thread that keeps the credentials up to date.
//!
//! It belongs to no tokio runtime. So a slow plugin holds up no task, and a handler that blocks its runtime cannot keep
//! new credentials from the Lease.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use anyhow::Context;
use kube::Config;
use tokio::sync::{oneshot, watch};

use super::sources::Sources;

/// The least time between two refreshes, so that a server that refuses everything does not keep the plugin running.
const PAUSE: Duration = Duration::from_secs(1);

/// The thread ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Renewal {
    current: watch::Receiver<Arc<Config>>,
    refusals: mpsc::Sender<Refusal>,
}

struct Refusal {
    refused: Arc<Config>,
    /// Dropping it tells the request that the sources have been asked again.
    _waiting: oneshot::Sender<()>,
}

impl Renewal {
    /// Fails if any source does, since there is no earlier value to keep.
    pub async fn start(mut sources: Sources) -> anyhow::Result<Self> {
        let ((publisher, current), (refusals, inbox)) = (watch::channel(sources.current()), mpsc::channel());
        let (started, start) = oneshot::channel();
        let run = move || {
            let failure = sources.refresh(false).into_iter().next();
            publisher.send_replace(sources.current());
            let _ = started.send(failure.map_or(Ok(()), Err));
            keep_fresh(sources, &publisher, &inbox);
        };
        std::thread::Builder::new().name("credentials".into()).spawn(run).context("cannot start a thread")?;
        start.await??;
        Ok(Self { current, refusals })
    }

    /// A configuration with its credentials inline. It is the same allocation for as long as they are the same.
    pub fn current(&self) -> Arc<Config> {
        self.current.borrow().clone()
    }

    /// Has the sources asked again, and says whether there are now other credentials than those that were refused.
    pub async fn replace(&self, refused: &Arc<Config>) -> bool {
        let is_replaced = || !Arc::ptr_eq(refused, &self.current());
        if !is_replaced() {
            let (waiting, refreshed) = oneshot::channel();
            let _ = self.refusals.send(Refusal { refused: refused.clone(), _waiting: waiting });
            let _ = refreshed.await;
        }
        is_replaced()
    }
}

fn keep_fresh(mut sources: Sources, publisher: &watch::Sender<Arc<Config>>, inbox: &mpsc::Receiver<Refusal>) {
    let mut logged = Vec::new();
    loop {
        std::thread::sleep(PAUSE);
        let first = match inbox.recv_timeout(sources.time_until_refresh()) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let (mut refusals, before) = (Vec::from_iter(first.into_iter().chain(inbox.try_iter())), sources.current());
        let is_refused = refusals.iter().any(|refusal| Arc::ptr_eq(&refusal.refused, &before));
        let failures = Vec::from_iter(sources.refresh(is_refused).iter().map(|error| format!("{error:#}")));
        for failure in failures.iter().filter(|failure| !logged.contains(*failure)) {
            tracing::warn!("{failure}; what it gave before stays in use");
        }
        logged = failures;
        if !Arc::ptr_eq(&before, &sources.current()) {
            publisher.send_replace(sources.current());
            tracing::info!("the credentials for the API server have changed");
            // The requests that were refused in the meantime need not wait out the pause.
            refusals.extend(inbox.try_iter());
        }
    }
}

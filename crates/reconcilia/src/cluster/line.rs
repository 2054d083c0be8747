//! The connection to a cluster that a Secret registers.
//!
//! Whoever uses it first has the server asked which cluster it is. New credentials for the same cluster keep its caches. If
//! the Secret or its address has come to lead elsewhere, the old cluster is closed, so that no cache ever shows another.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{clusters::Clusters, connect::LONGEST_PATH, effort::awaited};
use crate::{
    json::digest,
    object::{ClusterId, Key},
};

/// How long a cluster has to say which it is.
const PATIENCE: Duration = Duration::from_secs(10);
/// For so long, a cluster that has failed fails each job at once.
const MEMORY: Duration = Duration::from_secs(15);

/// A cluster that has just answered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Remote {
    pub cluster: ClusterId,
    pub id: String,
}

pub(crate) struct Line {
    secret: Key,
    /// This is held while the server is asked.
    asking: tokio::sync::Mutex<Option<Dialled>>,
    /// No other lock is taken under this one or the next.
    last: Mutex<Option<Answer>>,
    open: Mutex<Option<Open>>,
}

struct Dialled {
    kubeconfig: String,
    client: kube::Client,
}

struct Answer {
    /// The digest of the kubeconfig that it was asked through.
    kubeconfig: String,
    asked_at: Instant,
    remote: Result<Remote, String>,
}

#[derive(Clone)]
struct Open {
    remote: Remote,
    /// What the cluster's requests go through.
    client: Arc<Mutex<kube::Client>>,
}

impl Line {
    pub fn new(secret: &Key) -> Self {
        Self { secret: secret.clone(), asking: Default::default(), last: Mutex::default(), open: Mutex::default() }
    }

    /// The cluster that `kubeconfig` leads to now. Callers share one request, and a recent failure unless they `insist`.
    pub async fn reach(&self, clusters: &Clusters, kubeconfig: &[u8], insist: bool) -> Result<Remote, String> {
        let (came_at, fingerprint) = (Instant::now(), digest(kubeconfig));
        let will_do = |last: &&Answer| {
            let has_just_failed = last.remote.is_err() && last.asked_at.elapsed() < PATIENCE + MEMORY;
            last.kubeconfig == fingerprint && (last.asked_at > came_at || has_just_failed && !insist)
        };
        let known = || self.last.lock().as_ref().filter(will_do).map(|last| last.remote.clone());
        if let Some(remote) = known() {
            return remote;
        }
        let ask = async {
            let mut dialled = self.asking.lock().await;
            if let Some(remote) = known() {
                return remote;
            }
            let asked_at = Instant::now();
            let remote = self.ask(clusters, &mut dialled, kubeconfig).await.map_err(|error| format!("{error:#}"));
            *self.last.lock() = Some(Answer { kubeconfig: fingerprint.clone(), asked_at, remote: remote.clone() });
            remote
        };
        awaited(ask, || {}).await
    }

    async fn ask(
        &self,
        clusters: &Clusters,
        dialled: &mut Option<Dialled>,
        kubeconfig: &[u8],
    ) -> anyhow::Result<Remote> {
        let client = match dialled.take().filter(|dialled| dialled.kubeconfig == digest(kubeconfig)) {
            Some(dialled) => dialled.client,
            None => clusters.settings.dialer.dial(kubeconfig)?,
        };
        let unknown = clusters.cluster(ClusterId::UNKNOWN, client.clone());
        let id = timeout(PATIENCE, unknown.identify()).await.ok().context("it is unreachable: no answer")?;
        let id = id.context("it is unreachable")?;
        *dialled = Some(Dialled { kubeconfig: digest(kubeconfig), client: client.clone() });

        let same = self.open.lock().clone().filter(|open| open.remote.id == id);
        if let Some(open) = same {
            *open.client.lock() = client;
            return Ok(open.remote);
        }
        self.hang_up(clusters);
        let client = Arc::new(Mutex::new(client));
        let current = client.clone();
        let send = move |request: http::Request<kube::client::Body>| {
            let client = current.lock().clone();
            async move {
                // The server has chosen parts of it, such as a plural and a continue token.
                if request.uri().path_and_query().is_some_and(|path| path.as_str().len() > LONGEST_PATH) {
                    return Err(kube::Error::Service("the URL is too long".into()));
                }
                client.send(request).await
            }
        };
        let cluster =
            clusters.add_registered(kube::Client::new(tower::service_fn(send), ""), Some(self.secret.clone()));
        let remote = Remote { cluster: cluster.id, id };
        *self.open.lock() = Some(Open { remote: remote.clone(), client });
        Ok(remote)
    }

    /// The cluster that is open, whether or not it answers.
    pub fn remote(&self) -> Option<Remote> {
        Some(self.open.lock().as_ref()?.remote.clone())
    }

    pub fn has_failed(&self) -> bool {
        self.last.lock().as_ref().is_some_and(|last| last.remote.is_err())
    }

    /// Closes the cluster. Its watches end, and its requests fail.
    pub fn hang_up(&self, clusters: &Clusters) {
        let open = self.open.lock().take();
        open.iter().for_each(|open| clusters.remove(open.remote.cluster));
    }
}

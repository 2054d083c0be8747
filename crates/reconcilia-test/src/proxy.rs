//! A proxy between an operator and the API server, which records requests and injects faults.

mod forward;
mod request;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::broadcast};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::request::Request;
use crate::{
    cluster::client_from,
    control_plane::{kubeconfig, token},
    eventually,
    process::Scratch,
};

/// What the proxy does to a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Answers with this HTTP status, without asking the server. A 429 says to retry after a second.
    Refuse(u16),
    /// Lets the server do it, and then closes the connection in place of the answer.
    LoseAnswer,
    /// Holds it until the injection ends, and then sends it even if the client has gone. A watch's events are held.
    Hold,
    /// Lets the server do it, and holds the answer until the injection ends.
    HoldAnswer,
    /// Delays a request, or each event of a watch.
    Delay(Duration),
    /// Never sends or answers it. A watch stays open and delivers nothing more, even after the injection.
    Silence,
}

struct Rule {
    fault: Fault,
    applies: Box<dyn Fn(&Request) -> bool + Send + Sync>,
    left: AtomicUsize,
    hits: AtomicUsize,
    ended: CancellationToken,
}

/// A fault that is in force until this is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Injection(Arc<Rule>);

impl Injection {
    /// How many requests, or events of a watch, it has struck.
    pub fn hits(&self) -> usize {
        self.0.hits.load(SeqCst)
    }

    /// Waits until it has struck. With a fault that lets the server act, that has then happened.
    pub async fn hit(&self) -> anyhow::Result<()> {
        eventually(&format!("{:?} has struck", self.0.fault), async || Ok(self.hits() > 0)).await
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        self.0.ended.cancel();
    }
}

/// Sends a request to the real server once it is awaited, and gives the whole answer.
pub(crate) type Exchange<'a> = BoxFuture<'a, anyhow::Result<http::Response<Bytes>>>;

/// Is present when a request other than a watch goes to the real server, whatever then becomes of the answer.
pub(crate) trait Witness: Send + Sync {
    /// `connected` is when the client opened the connection, which tells one run of an operator from the next.
    fn attend<'a>(&'a self, request: &'a Request, connected: Instant, exchange: Exchange<'a>) -> Exchange<'a>;
}

struct State {
    upstream: kube::Client,
    witness: Option<Arc<dyn Witness>>,
    token: String,
    rules: Mutex<Vec<Arc<Rule>>>,
    log: Mutex<Vec<Request>>,
    writes: AtomicUsize,
    /// `true` ends the open watches as expired, and `false` cuts them.
    ends: broadcast::Sender<bool>,
    closed: CancellationToken,
}

impl State {
    /// The first rule that strikes. Faults on a watch's events and faults on a request are asked for separately.
    fn rule(&self, request: &Request, on_event: bool) -> Option<Arc<Rule>> {
        let mut rules = self.rules.lock();
        rules.retain(|rule| !rule.ended.is_cancelled());
        let strikes = |rule: &&Arc<Rule>| {
            let is_for_events =
                request.verb == "watch" && matches!(rule.fault, Fault::Hold | Fault::Delay(_) | Fault::Silence);
            is_for_events == on_event && rule.left.load(SeqCst) > 0 && (rule.applies)(request)
        };
        rules.iter().find(strikes).inspect(|rule| _ = rule.left.fetch_sub(1, SeqCst)).cloned()
    }
}

/// Plain HTTP on loopback, passed on with the rights of the client that it was given.
pub struct Proxy {
    state: Arc<State>,
    scratch: Scratch,
    _close: DropGuard,
}

impl Proxy {
    /// Starts a proxy on the current runtime.
    pub async fn start(upstream: kube::Client) -> anyhow::Result<Self> {
        Self::start_with(upstream, None).await
    }

    pub(crate) async fn start_with(upstream: kube::Client, witness: Option<Arc<dyn Witness>>) -> anyhow::Result<Self> {
        let (listener, closed) = (TcpListener::bind("127.0.0.1:0").await?, CancellationToken::new());
        let (rules, log, writes, ends) =
            (Mutex::default(), Mutex::default(), AtomicUsize::new(0), broadcast::Sender::new(16));
        let state =
            Arc::new(State { upstream, witness, token: token()?, rules, log, writes, ends, closed: closed.clone() });
        let proxy = Self { state: state.clone(), scratch: Scratch::new()?, _close: closed.drop_guard() };
        let server = serde_json::json!({"server": format!("http://{}", listener.local_addr()?)});
        std::fs::write(proxy.kubeconfig(), kubeconfig(server, &state.token))?;
        state.spawn(forward::serve(state.clone(), listener));
        Ok(proxy)
    }

    /// A kubeconfig that leads through the proxy.
    pub fn kubeconfig(&self) -> PathBuf {
        self.scratch.path().join("kubeconfig")
    }

    /// A client that goes through the proxy.
    pub async fn client(&self) -> anyhow::Result<kube::Client> {
        client_from(&self.kubeconfig()).await
    }

    /// All requests so far, in the order of their arrival.
    pub fn requests(&self) -> Vec<Request> {
        self.state.log.lock().clone()
    }

    /// Those of them that ask for a change.
    pub fn writes(&self) -> Vec<Request> {
        self.state.log.lock().iter().filter(|request| request.is_write()).cloned().collect()
    }

    /// Strikes every request for which `applies` says so. Watches that are open already are struck too.
    pub fn inject(&self, fault: Fault, applies: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Injection {
        self.inject_times(usize::MAX, fault, applies)
    }

    /// Strikes only the next so many.
    pub fn inject_times(
        &self,
        times: usize,
        fault: Fault,
        applies: impl Fn(&Request) -> bool + Send + Sync + 'static,
    ) -> Injection {
        let (hits, ended) = (AtomicUsize::new(0), CancellationToken::new());
        let rule = Arc::new(Rule { fault, applies: Box::new(applies), left: times.into(), hits, ended });
        self.state.rules.lock().push(rule.clone());
        Injection(rule)
    }

    /// Breaks the connection of every open watch, after which an operator lists again. Events that were held are lost.
    pub fn cut_watches(&self) {
        let _ = self.state.ends.send(false);
    }

    /// Ends every open watch with 410 Gone, so that its client has to list again. Events that were held are lost.
    pub fn expire_watches(&self) {
        let _ = self.state.ends.send(true);
    }
}

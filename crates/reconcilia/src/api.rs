//! The client: a deadline on every call, Retry-After, and the fence.
//!
//! Requests go through `kube::Client::send`, because kube's typed calls log a body that fails to decode.

mod collection;
mod connect;
mod denials;
mod discovery;
mod error;
mod fence;
mod key;
mod kind;
mod object;
mod page;
mod text;
mod turns;
mod write;

use std::{borrow::Cow, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use kube::client::Body;

pub(crate) use self::{
    collection::{Query, WatchEvent},
    connect::{Lines, connect, find_cluster},
    error::{ApiError, Cause},
    fence::{Fence, NOT_LEADER, Writes},
    key::check_dns_label,
    kind::group_of,
    object::{DecodeError, Meta, Object},
    text::Packer,
    write::{Answer, Write},
};
use self::{connect::Brief, turns::Turns};
pub use self::{
    key::Key,
    kind::{Kind, KubeObject},
};
use crate::metrics::Metrics;

const DEADLINE: Duration = Duration::from_secs(30);
const JSON: &str = "application/json";

#[derive(Clone)]
pub(crate) struct Api {
    client: kube::Client,
    fenced: kube::Client,
    turns: Arc<Turns>,
    pub fence: Fence,
    pub metrics: Arc<Metrics>,
    pub denials: Arc<denials::Denials>,
}

/// One request, and what it is about.
struct Call<'a> {
    method: Method,
    url: String,
    accept: &'static str,
    content: (&'static str, Bytes),
    kind: Option<&'a Kind>,
    name: Option<&'a str>,
    brief: bool,
}

impl<'a> Call<'a> {
    fn get(url: String, kind: Option<&'a Kind>, name: Option<&'a str>) -> Self {
        Self { method: Method::GET, url, accept: JSON, content: (JSON, Bytes::new()), kind, name, brief: true }
    }
}

impl Api {
    pub fn new(client: kube::Client, fence: Fence, metrics: Arc<Metrics>) -> Self {
        let (fenced, turns) = (fence.client(client.clone()), Arc::new(Turns::for_workers(1)));
        Self { client, fenced, turns, fence, metrics, denials: Arc::default() }
    }

    pub fn for_workers(self, workers: usize) -> Self {
        Self { turns: Arc::new(Turns::for_workers(workers)), ..self }
    }

    /// The client that authors get.
    pub fn fenced_client(&self) -> &kube::Client {
        &self.fenced
    }

    /// Reads an object. `None` means that the server said so of this very name.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        let get = async {
            key.check().map_err(Cause::NotSent)?;
            let call = Call::get(kind.path(key.namespace(), Some(key.name())), Some(kind), Some(key.name()));
            parse(&self.fetch(&call).await?)
        };
        let answer = get.await;
        self.denials.note("get", kind, key.namespace(), answer.as_ref().err());
        match answer {
            Ok(object) => Ok(Some(object)),
            Err(Cause::NotFound) => Ok(None),
            Err(cause) => Err(ApiError { action: format!("get {kind} {key}"), cause }),
        }
    }

    /// Sends a request and reads the whole answer.
    async fn fetch(&self, call: &Call<'_>) -> Result<Bytes, Cause> {
        let fetch = async || {
            let response = self.open(call).await?;
            self.turns.note(response.version());
            response.into_body().collect_bytes().await.map_err(Cause::unanswered)
        };
        self.turns.take(|| within(DEADLINE, fetch())).await
    }

    /// Sends a request and returns a successful answer with its body unread.
    async fn open(&self, call: &Call<'_>) -> Result<Response<Body>, Cause> {
        let mut repeats = 0;
        loop {
            let response = self.send(call).await?;
            let code = response.status().as_u16();
            if response.status().is_success() {
                return Ok(response);
            }
            let wait = response.headers().get(header::RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok());
            let body = response.into_body().collect_bytes().await.unwrap_or_default();
            // A 429 is sent before anything happens. After a 5xx a write may have, so it is not repeated.
            let repeatable = code == 429 || code >= 500 && call.method.is_safe();
            if let Some(seconds) = wait {
                tokio::time::sleep(Duration::from_secs(seconds).min(DEADLINE)).await;
            }
            if wait.is_none() || !repeatable || repeats == 3 {
                return Err(Cause::read(Some(code), &body, call.kind, call.name));
            }
            repeats += 1;
        }
    }

    async fn send(&self, call: &Call<'_>) -> Result<Response<Body>, Cause> {
        let mut request = Request::builder()
            .method(call.method.clone())
            .uri(&call.url)
            .header(header::ACCEPT, call.accept)
            .header(header::ACCEPT_ENCODING, "identity")
            .header(header::CONTENT_TYPE, call.content.0)
            .body(Body::from(call.content.1.clone()))
            .map_err(|error| Cause::NotSent(error.to_string()))?;
        if call.brief {
            request.extensions_mut().insert(Brief);
        }
        let response = if call.method.is_safe() {
            self.client.send(request).await
        } else if let Some(reason) = self.fence.refusal() {
            return Err(Cause::NotSent(reason.into()));
        } else {
            self.fence.pass(self.client.send(request)).await.map_err(|reason| Cause::Unanswered(reason.into()))?
        };
        let code = response.as_ref().map_or("<error>".into(), |response| response.status().as_str().to_owned());
        self.metrics.requests.get_or_create(&[("code", code), ("method", call.method.to_string())]).inc();
        response.map_err(Cause::unanswered)
    }
}

async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, Cause>>) -> Result<T, Cause> {
    let late = |_| Cause::Unanswered(format!("nothing within {}", humantime::format_duration(deadline)));
    tokio::time::timeout(deadline, call).await.map_err(late)?
}

fn parse(body: &[u8]) -> Result<Arc<Object>, Cause> {
    Object::parse(text(body).trim_end()).map(Arc::new).map_err(|error| Cause::garbled(&error))
}

/// The lossy conversion alone is several times slower on valid text.
fn text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

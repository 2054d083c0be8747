//! Sends requests to one API server, with a deadline on each and with regard for `Retry-After`.
//!
//! Requests go through `kube::Client::send`, because kube's typed calls log a body that fails to decode.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use kube::client::Body;

use super::{
    connect::SingleObject,
    denials::Denials,
    error::{ApiError, Cause},
    limiter::Limiter,
    permit::{DEADLINE, Permit},
    warnings::{self, Told},
};
use crate::{
    metrics::Metrics,
    object::{Key, Kind, Object},
};

pub(super) const JSON: &str = "application/json";

pub(super) struct Client {
    pub inner: kube::Client,
    pub denials: Denials,
    /// The server's warnings that have been logged.
    pub logged: Told,
    limiter: Limiter,
    metrics: Arc<Metrics>,
}

/// One request, and what it is about.
pub(super) struct Call<'a> {
    pub method: Method,
    pub url: String,
    pub accept: &'static str,
    pub content_type: &'static str,
    pub body: Bytes,
    pub kind: Option<&'a Kind>,
    pub name: Option<&'a str>,
    pub is_list_or_watch: bool,
    /// Only a read or a dry run may go without.
    pub permit: Option<&'a Permit>,
}

impl<'a> Call<'a> {
    pub fn get(url: String, kind: Option<&'a Kind>, name: Option<&'a str>) -> Self {
        Self {
            method: Method::GET,
            url,
            accept: JSON,
            content_type: JSON,
            body: Bytes::new(),
            kind,
            name,
            is_list_or_watch: false,
            permit: None,
        }
    }
}

impl Client {
    pub fn new(inner: kube::Client, workers: usize, metrics: Arc<Metrics>) -> Self {
        Self {
            inner,
            denials: Denials::default(),
            logged: Told::default(),
            limiter: Limiter::for_workers(workers),
            metrics,
        }
    }

    /// Reads an object. `None` means that the server said so of this very name.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        let get = async {
            key.check().map_err(Cause::NotSent)?;
            let call = Call::get(kind.path(key.namespace(), Some(key.name())), Some(kind), Some(key.name()));
            parse(self.fetch(&call).await?.body()).map(Arc::new)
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
    pub async fn fetch(&self, call: &Call<'_>) -> Result<Response<Bytes>, Cause> {
        let fetch = async || {
            let response = self.open(call).await?;
            self.limiter.note(response.version());
            let (head, body) = response.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await.map_err(Cause::unanswered)?))
        };
        self.limiter.run(|| within(DEADLINE, fetch())).await
    }

    /// Sends a request and returns a successful answer with its body unread.
    pub async fn open(&self, call: &Call<'_>) -> Result<Response<Body>, Cause> {
        let mut repeats = 0;
        loop {
            let response = self.send(call).await?;
            let code = response.status().as_u16();
            if response.status().is_success() {
                // A warning about a write may quote a Secret's value, so the job that sent it passes it on.
                if call.method.is_safe() {
                    warnings::read(response.headers()).iter().for_each(|warning| self.log_warning(warning));
                }
                return Ok(response);
            }
            let wait = response.headers().get(header::RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok());
            let body = response.into_body().collect_bytes().await.unwrap_or_default();
            // A 429 is sent before anything happens. After a 5xx a write may have happened, so it is not repeated.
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

    pub fn log_warning(&self, warning: &str) {
        if self.logged.is_new(warning) {
            tracing::warn!("the server warns: {warning}");
        }
    }

    async fn send(&self, call: &Call<'_>) -> Result<Response<Body>, Cause> {
        let mut request = Request::builder()
            .method(call.method.clone())
            .uri(&call.url)
            .header(header::ACCEPT, call.accept)
            .header(header::ACCEPT_ENCODING, "identity")
            .header(header::CONTENT_TYPE, call.content_type)
            .body(Body::from(call.body.clone()))
            .map_err(|error| Cause::NotSent(error.to_string()))?;
        if !call.is_list_or_watch {
            request.extensions_mut().insert(SingleObject);
        }
        if let Some(reason) = call.permit.and_then(Permit::refusal) {
            return Err(Cause::NotSent(reason.into()));
        }
        let send = self.inner.send(request);
        let response = match call.permit {
            Some(permit) => permit.within_term(send).await.map_err(|reason| Cause::Unanswered(reason.into()))?,
            None => send.await,
        };
        let code = response.as_ref().map_or("<error>".into(), |response| response.status().as_str().to_owned());
        self.metrics.requests.get_or_create(&[("code", code), ("method", call.method.to_string())]).inc();
        response.map_err(Cause::unanswered)
    }
}

pub(super) async fn within<T>(deadline: Duration, call: impl Future<Output = Result<T, Cause>>) -> Result<T, Cause> {
    let late = |_| Cause::Unanswered(format!("nothing within {}", humantime::format_duration(deadline)));
    tokio::time::timeout(deadline, call).await.map_err(late)?
}

pub(super) fn parse(body: &[u8]) -> Result<Object, Cause> {
    Object::parse(text(body)?.trim_end()).map_err(|error| Cause::garbled(&error))
}

/// Text is never mended, since what was mended could be written back.
pub(super) fn text(bytes: &[u8]) -> Result<&str, Cause> {
    str::from_utf8(bytes).map_err(|error| Cause::Unanswered(format!("the answer is not UTF-8: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_is_not_utf_8_is_an_error() {
        let error = parse(b"{\"metadata\":{\"name\":\"a\"},\"data\":{\"k\":\"caf\xe9\"}}").unwrap_err();
        assert!(error.to_string().contains("not UTF-8"), "{error}");
    }
}

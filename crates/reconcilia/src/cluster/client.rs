//! Sends requests to one API server, with a deadline on each and with regard for `Retry-After`.
//!
//! Requests go through `kube::Client::send`, because kube's typed calls log a body that fails to decode.

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{Method, Request, Response, header};
use k8s_openapi::api::core::v1::Namespace;
use kube::client::Body;
use tokio::time::Instant;

use super::{
    connect::SingleObject,
    denials::Denials,
    effort::measured,
    error::{ApiError, Cause},
    limiter::Limiter,
    permit::{DEADLINE, Permit},
    request_span,
    slow_places::{Place, SlowPlaces},
    tenure::Flight,
    warnings::{self, Told},
};
use crate::{
    metrics::Metrics,
    object::{Key, Kind, Object},
};

pub(super) const JSON: &str = "application/json";

const MOST_REPEATS: u32 = 3;
/// Priority and fairness asks for no more than this.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(32);

pub(super) struct Client {
    pub inner: kube::Client,
    pub denials: Denials,
    /// The server's warnings that have been logged.
    pub logged: Told,
    /// Whether a large page of a list has ever failed.
    pub needs_small_pages: AtomicBool,
    /// Whether its rights are those that `manifests` grants.
    is_home: bool,
    limiter: Limiter,
    slow_places: SlowPlaces,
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
    /// The object, unless it is about none or many.
    pub key: Option<&'a Key>,
    pub is_list_or_watch: bool,
    /// Only a read or a dry run may go without.
    pub permit: Option<&'a Permit>,
    /// The ServiceAccount that is impersonated, if any is.
    pub account: Option<&'a Key>,
}

impl<'a> Call<'a> {
    pub fn get(url: String, kind: Option<&'a Kind>, key: Option<&'a Key>) -> Self {
        Self {
            method: Method::GET,
            url,
            accept: JSON,
            content_type: JSON,
            body: Bytes::new(),
            kind,
            key,
            is_list_or_watch: false,
            permit: None,
            account: None,
        }
    }

    fn place(&self) -> Option<Place<'_>> {
        Some(Place { method: &self.method, kind: self.kind?, namespace: self.key?.namespace() })
    }
}

impl Client {
    pub fn new(inner: kube::Client, is_home: bool, workers: usize, metrics: Arc<Metrics>) -> Self {
        Self {
            inner,
            denials: Denials::default(),
            logged: Told::default(),
            needs_small_pages: AtomicBool::new(false),
            is_home,
            limiter: Limiter::for_workers(workers),
            slow_places: SlowPlaces::default(),
            metrics,
        }
    }

    /// Reads an object. `None` means that the server said so of this very name, or of its namespace.
    pub async fn get(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Object>>, ApiError> {
        let mut answer = self.try_get(kind, key).await;
        if let Err(cause) = &answer
            && Box::pin(self.is_for_lack_of(key.namespace(), cause)).await
        {
            answer = Err(Cause::NotFound);
        }
        self.denials.note("get", kind, key.namespace(), answer.as_ref().err());
        match answer {
            Ok(object) => Ok(Some(object)),
            Err(Cause::NotFound) => Ok(None),
            Err(cause) => Err(ApiError { action: format!("get {kind} {key}"), cause }),
        }
    }

    /// Fails unless a ServiceAccount may read an object, if that exists.
    pub async fn check_may_get(&self, account: &Key, kind: &Kind, key: &Key) -> Result<(), ApiError> {
        let call = Call::get(kind.path(key.namespace(), Some(key.name())), Some(kind), Some(key));
        match self.fetch(&Call { account: Some(account), ..call }).await {
            Ok(_) | Err(Cause::NotFound) => Ok(()),
            Err(cause) => Err(ApiError { action: format!("get {kind} {key}"), cause }),
        }
    }

    /// What tells one cluster from another: the uid of its namespace `kube-system`.
    pub async fn cluster_id(&self) -> Result<String, ApiError> {
        let found = self.try_get(&Kind::of::<Namespace>(), &Key::named("kube-system")).await;
        let is_uid = |uid: &str| (1..=64).contains(&uid.len()) && uid.bytes().all(|byte| byte.is_ascii_graphic());
        let uid = |found: Arc<Object>| Some(found.uid.to_string()).filter(|uid| is_uid(uid));
        let id = found.and_then(|found| uid(found).ok_or_else(|| Cause::Unanswered("it has no uid".into())));
        id.map_err(|cause| ApiError { action: "get Namespace kube-system, which identifies the cluster".into(), cause })
    }

    async fn try_get(&self, kind: &Kind, key: &Key) -> Result<Arc<Object>, Cause> {
        key.check().map_err(Cause::NotSent)?;
        let call = Call::get(kind.path(key.namespace(), Some(key.name())), Some(kind), Some(key));
        parse(self.fetch(&call).await?.body()).map(|object| Arc::new(object.packed_if_large()))
    }

    /// Whether a request was denied in a namespace that does not exist. Our rights there have gone with it.
    pub async fn is_for_lack_of(&self, namespace: Option<&str>, cause: &Cause) -> bool {
        let Some(namespace) = namespace.filter(|_| cause.is_denial()) else { return false };
        matches!(self.try_get(&Kind::of::<Namespace>(), &Key::named(namespace)).await, Err(Cause::NotFound))
    }

    /// Sends a request and reads the whole answer.
    pub async fn fetch(&self, call: &Call<'_>) -> Result<Response<Bytes>, Cause> {
        let fetch = async || {
            let (response, deadline) = self.open(call, DEADLINE).await?;
            self.limiter.note(response.version());
            let (head, body) = response.into_parts();
            let body = deadline.bound(async { body.collect_bytes().await.map_err(Cause::unanswered) }).await?;
            Ok(Response::from_parts(head, body))
        };
        let _turn = self.slow_places.turn(call.place()).await;
        self.limiter.run(fetch).await
    }

    /// Sends a request and returns a successful answer with its body unread, and the deadline for reading that.
    ///
    /// Each try has so much `time`. The waits that the server asks for between them do not count.
    pub async fn open(&self, call: &Call<'_>, time: Duration) -> Result<(Response<Body>, Deadline), Cause> {
        let mut repeats = 0;
        loop {
            let (deadline, may_repeat) = (Deadline::after(time), repeats < MOST_REPEATS);
            repeats += 1;
            let response = match deadline.bound(self.send(call)).await {
                Err(Cause::TurnedAway) if may_repeat => continue,
                response => response?,
            };
            let code = response.status().as_u16();
            if response.status().is_success() {
                // A warning about a write may quote a Secret's value, so the job that sent it passes it on.
                if call.method.is_safe() {
                    warnings::read(response.headers()).iter().for_each(|warning| self.log_warning(warning));
                }
                return Ok((response, deadline));
            }
            let wait = response.headers().get(header::RETRY_AFTER).and_then(|wait| wait.to_str().ok()?.parse().ok());
            let body =
                deadline.bound(async { Ok(response.into_body().collect_bytes().await.unwrap_or_default()) }).await?;
            // A 429 is sent before anything happens. After a 5xx a write may have happened, so it is not repeated.
            let repeatable = code == 429 || code >= 500 && call.method.is_safe();
            if let Some(seconds) = wait {
                tokio::time::sleep(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER)).await;
            }
            if wait.is_none() || !repeatable || !may_repeat {
                let cause = Cause::read(Some(code), &body, call.kind, call.key.map(Key::name));
                return Err(if self.is_home && call.account.is_none() { cause.with_cure() } else { cause });
            }
        }
    }

    pub fn log_warning(&self, warning: &str) {
        if self.logged.is_new(warning) {
            tracing::warn!("the server warns: {warning}");
        }
    }

    async fn send(&self, call: &Call<'_>) -> Result<Response<Body>, Cause> {
        let mut request = Request::builder();
        if let Some(account) = call.account {
            let (namespace, name) = (account.namespace().unwrap_or_default(), account.name());
            request = request.header("impersonate-user", format!("system:serviceaccount:{namespace}:{name}"));
        }
        let mut request = request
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
        let flight = match call.permit {
            Some(permit) => permit.clear().await.map_err(|reason| Cause::NotSent(reason.into()))?,
            None => Flight::default(),
        };
        let mut is_slow = false;
        let response = {
            // An async function holds a future that it is given twice, so each gets only a pointer.
            let send = pin!(request_span::send(&self.inner, request));
            let send = pin!(measured(send, || {
                is_slow = true;
                call.place().into_iter().for_each(|place| self.slow_places.note_slow(place));
            }));
            match call.permit {
                Some(permit) => permit.within_term(send).await.map_err(|reason| Cause::Unanswered(reason.into()))?,
                None => send.await,
            }
        };
        if response.as_ref().is_err_and(is_turned_away) {
            flight.answered();
        } else {
            flight.end_with(&response);
        }
        // A refusal may have come before whatever is slow.
        if !is_slow && response.as_ref().is_ok_and(|response| response.status().is_success()) {
            call.place().into_iter().for_each(|place| self.slow_places.note_quick(place));
        }
        let code = response.as_ref().map_or("<error>".into(), |response| response.status().as_str().to_owned());
        self.metrics.requests.get_or_create(&[("code", code), ("method", call.method.to_string())]).inc();
        response.map_err(|error| if is_turned_away(&error) { Cause::TurnedAway } else { Cause::unanswered(error) })
    }
}

/// Whether the server closed an HTTP/2 connection in good order before it took the request up, as it does to spread load.
fn is_turned_away(error: &kube::Error) -> bool {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.filter_map(|cause| cause.downcast_ref::<h2::Error>()).any(|error| {
        let is_orderly = error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR);
        error.is_remote() && (is_orderly || error.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    time: Duration,
    end: Instant,
}

impl Deadline {
    fn after(time: Duration) -> Self {
        Self { time, end: Instant::now() + time }
    }

    pub fn has_passed(self) -> bool {
        Instant::now() > self.end
    }

    pub fn bound<T>(self, work: impl Future<Output = Result<T, Cause>>) -> impl Future<Output = Result<T, Cause>> {
        let late = move |_| Cause::Unanswered(format!("nothing within {}", humantime::format_duration(self.time)));
        tokio::time::timeout_at(self.end, work).map(move |ended| ended.map_err(late)?)
    }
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
    use std::{convert::Infallible, sync::atomic::Ordering::SeqCst};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_retry_after_is_waited_out_although_it_is_longer_than_the_deadline() {
        for (asked, waited) in [(32, 32), (u64::MAX, 32), (2, 2)] {
            let is_busy = AtomicBool::new(true);
            let answer = move |_: Request<Body>| {
                let code = if is_busy.swap(false, SeqCst) { 429 } else { 200 };
                let response = Response::builder().status(code).header(header::RETRY_AFTER, asked).body(Body::empty());
                std::future::ready(Ok::<_, Infallible>(response.unwrap()))
            };
            let client =
                Client::new(kube::Client::new(tower::service_fn(answer), "a"), true, 1, Arc::new(Metrics::new()));
            let began = Instant::now();
            client.fetch(&Call::get("/api".into(), None, None)).await.unwrap();
            assert_eq!(began.elapsed().as_secs(), waited);
        }
    }

    #[test]
    fn an_answer_that_is_not_utf_8_is_an_error() {
        let error = parse(b"{\"metadata\":{\"name\":\"a\"},\"data\":{\"k\":\"caf\xe9\"}}").unwrap_err();
        assert!(error.to_string().contains("not UTF-8"), "{error}");
    }
}

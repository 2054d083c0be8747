//! Serves the webhooks over TLS, within limits on size and time.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::anyhow;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tokio_rustls::TlsAcceptor;

use super::{
    admission::Admission,
    hooks::Hook,
    named::CONVERSION_PATH,
    reviews::{Answer, Fallback, admit, convert},
    versions::Versions,
};
use crate::{
    failure::guarded_async,
    metrics::Metrics,
    operator::{
        extension::Serving,
        listener::{Busy, accept},
    },
    runtime::Isolation,
    signal::Signal,
};

const MOST_CONNECTIONS: usize = 512;
/// The time from connecting to the end of the first request's headers, and from any request's headers to its end.
const TIME_TO_SEND: Duration = Duration::from_secs(5);
/// The API server does not repeat a request that meets a closing connection, so it has to close first. It does after 90 s.
const IDLE_TIME: Duration = Duration::from_secs(120);
const TIME_TO_CONVERT: Duration = Duration::from_secs(10);
/// An AdmissionReview has two objects of up to 3 MiB, and a ConversionReview may have a list.
const LARGEST_ADMISSION: usize = 7 << 20;
const LARGEST_CONVERSION: usize = 64 << 20;
const MOST_BYTES_IN_FLIGHT: usize = 128 << 20;
/// For each webhook, so that one whose function blocks cannot take all the threads.
const MOST_CALLS: usize = 64;

pub(super) struct Server {
    routes: BTreeMap<String, Route>,
    versions: Vec<Arc<Versions>>,
    client: kube::Client,
    metrics: Arc<Metrics>,
    bytes: Arc<Semaphore>,
    pub state: Signal<Serving>,
    /// What new connections get. No other lock is taken under this one.
    pub tls: Mutex<Option<TlsAcceptor>>,
}

struct Route {
    /// Conversion has none.
    admission: Option<Admission>,
    calls: Arc<Semaphore>,
}

/// A request that is refused before it has been understood.
type Rejection = (StatusCode, String);

impl Server {
    pub fn new(hooks: &[Hook], versions: Vec<Arc<Versions>>, client: kube::Client, metrics: Arc<Metrics>) -> Self {
        let admissions = hooks.iter().map(|hook| (hook.path(), Some(hook.admission.clone())));
        let route = |(path, admission)| (path, Route { admission, calls: Arc::new(Semaphore::new(MOST_CALLS)) });
        Self {
            routes: admissions.chain([(CONVERSION_PATH.into(), None)]).map(route).collect(),
            versions,
            client,
            metrics,
            bytes: Arc::new(Semaphore::new(MOST_BYTES_IN_FLIGHT)),
            state: Signal::new(Serving::NotYet),
            tls: Mutex::default(),
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        accept(listener, MOST_CONNECTIONS, |stream, busy| self.serve_connection(stream, busy)).await
    }

    async fn serve_connection(self: &Arc<Self>, stream: TcpStream, busy: Arc<Busy>) -> Option<()> {
        let (tls, has_asked) = (self.tls.lock().clone()?, AtomicBool::new(false));
        let answer = |request| {
            has_asked.store(true, Relaxed);
            self.answer(request, &busy)
        };
        let serve = async {
            stream.set_nodelay(true).ok()?;
            let stream =
                TokioIo::new(tls.accept(stream).await.inspect_err(|error| tracing::debug!("TLS: {error}")).ok()?);
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME).max_buf_size(64 << 10);
            http.serve_connection(stream, service_fn(answer)).await.ok()
        };
        let mut serve = std::pin::pin!(serve);
        match timeout(TIME_TO_SEND, &mut serve).await {
            Err(_) if has_asked.load(Relaxed) => serve.await,
            ended => ended.ok()?,
        }
    }

    async fn answer(self: &Arc<Self>, request: Request<Incoming>, busy: &Busy) -> http::Result<Response<String>> {
        let result = match self.routes.get_key_value(request.uri().path()) {
            None => Err((StatusCode::NOT_FOUND, "this release has no such webhook".into())),
            Some((path, route)) => {
                let (began, labels) = (Instant::now(), [("webhook", path.clone())]);
                let _in_flight = InFlight::begin(&self.metrics.webhooks.in_flight.get_or_create(&labels));
                let result = self.review(path, route, request, busy).await;
                let code =
                    result.as_ref().map_or_else(|(code, _)| code.as_u16(), |answer| answer.refusal.unwrap_or(200));
                self.metrics.webhooks.requests.get_or_create(&[("code", code.to_string()), labels[0].clone()]).inc();
                self.metrics.webhooks.time.get_or_create(&labels).observe(began.elapsed().as_secs_f64());
                result
            }
        };
        // The API server would go on using its connections to a Pod that has left the Service.
        let closes = result.is_err() || matches!(self.state.get(), Serving::Draining(_));
        let response = Response::builder().header(header::CONNECTION, if closes { "close" } else { "keep-alive" });
        match result {
            Ok(answer) => response.header(header::CONTENT_TYPE, "application/json").body(answer.body),
            Err((code, why)) => response.status(code).header(header::CONTENT_TYPE, "text/plain").body(why + "\n"),
        }
    }

    async fn review(
        self: &Arc<Self>,
        path: &str,
        route: &Route,
        request: Request<Incoming>,
        busy: &Busy,
    ) -> Result<Answer, Rejection> {
        if request.method() != Method::POST {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "a review is sent by POST".into()));
        }
        let (largest, time) = route
            .admission
            .as_ref()
            .map_or((LARGEST_CONVERSION, TIME_TO_CONVERT), |it| (LARGEST_ADMISSION, it.timeout));
        let late = |_| (StatusCode::REQUEST_TIMEOUT, "the body did not arrive within 5 s".into());
        let (body, room) = timeout(TIME_TO_SEND, self.read(request.into_body(), largest)).await.map_err(late)??;
        // serde's own message may quote the body.
        let malformed = |error: serde_json::Error| {
            (StatusCode::BAD_REQUEST, format!("this is no review, at column {}", error.column()))
        };
        let (fallback, _busy) = (Fallback::new(&body, route.admission.as_ref()).map_err(malformed)?, busy.clone());

        let (server, admission, calls) = (self.clone(), route.admission.clone(), route.calls.clone());
        let call = async {
            let turn = calls.acquire_owned().await?;
            let work = guarded_async(async move {
                let _held = (turn, room);
                match &admission {
                    Some(admission) => admit(admission, &body, server.client.clone()).await,
                    None => convert(&server.versions, &body),
                }
            });
            Isolation::BlockingThreads.apply(Box::pin(work)).await
        };
        let too_slow = |_| Err(anyhow!("it did not answer within {}", humantime::format_duration(time)));
        Ok(timeout(time, call).await.unwrap_or_else(too_slow).unwrap_or_else(|error| {
            let (answer, words) = fallback.refuse(&error);
            tracing::warn!(webhook = path, "a request is refused: {words}");
            answer
        }))
    }

    /// Returns the body, and its share of the bytes that may be in flight.
    async fn read(&self, mut body: Incoming, largest: usize) -> Result<(Vec<u8>, OwnedSemaphorePermit), Rejection> {
        let full = |_| (StatusCode::SERVICE_UNAVAILABLE, "too many large reviews are in flight".into());
        let share = |size: usize| self.bytes.clone().try_acquire_many_owned(size as u32).map_err(full);
        let (mut bytes, mut room) = (Vec::new(), share(0)?);
        loop {
            if body.size_hint().lower().saturating_add(bytes.len() as u64) > largest as u64 {
                return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("a review may have {} MiB", largest >> 20)));
            }
            let Some(frame) = body.frame().await else { return Ok((bytes, room)) };
            let data =
                frame.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?.into_data().unwrap_or_default();
            room.merge(share(data.len())?);
            bytes.extend_from_slice(&data);
        }
    }
}

/// Counts a request until it ends, or its connection does.
struct InFlight(Gauge);

impl InFlight {
    fn begin(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

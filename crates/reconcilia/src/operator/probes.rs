//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{
    controllers::Controllers,
    extension::{SERVING_PATH, Serving},
    listener::accept,
};
use crate::{
    cluster::{Cache, Cluster},
    failure::CURE_FOR_DENIAL,
    runtime::{Controller, Shared, take_census},
    signal::Signal,
};

const MOST_CONNECTIONS: usize = 64;

pub(super) struct Probes {
    shared: Arc<Shared>,
    controllers: Vec<Arc<Controller>>,
    /// The clusters through which the Lease and the namespaces are watched.
    extra: Vec<Arc<Cluster>>,
    webhooks: Option<Signal<Serving>>,
}

impl Probes {
    pub fn new(controllers: &Controllers, extra: Vec<Arc<Cluster>>, webhooks: Option<Signal<Serving>>) -> Self {
        Self { shared: controllers.shared.clone(), controllers: controllers.all.clone(), extra, webhooks }
    }

    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let answer = |request: http::Request<_>| std::future::ready(self.answer(request.uri().path()));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new());
        accept(listener, MOST_CONNECTIONS, |stream, _| {
            server.serve_connection(TokioIo::new(stream), service_fn(answer))
        })
        .await
    }

    fn answer(&self, path: &str) -> http::Result<Response<String>> {
        const TEXT: &str = "text/plain; charset=utf-8";
        let (status, content_type, body) = match path {
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => match self.problems() {
                none if none.is_empty() => (StatusCode::OK, TEXT, "ok\n".into()),
                problems => (StatusCode::SERVICE_UNAVAILABLE, TEXT, problems.join("\n") + "\n"),
            },
            SERVING_PATH if let Some(webhooks) = &self.webhooks => match webhooks.get() {
                Serving::Yes => (StatusCode::OK, TEXT, "ok\n".into()),
                Serving::NotYet => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "no certificate is trusted yet\n".into()),
                Serving::Draining(_) => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n".into()),
            },
            "/metrics" => {
                (StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", self.metrics())
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz or /metrics\n".into()),
        };
        Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body)
    }

    /// The caches that the operator cannot do without.
    fn needed_caches(&self) -> Vec<Arc<Cache>> {
        let is_dispensable =
            |cache: &Cache| cache.is_unserved() && self.controllers.iter().all(|it| it.can_do_without(cache));
        let mut caches = self.shared.clusters.all_caches();
        caches.retain(|cache| !is_dispensable(cache));
        caches.extend(self.extra.iter().flat_map(|cluster| cluster.caches()));
        caches
    }

    fn denials(&self) -> Vec<String> {
        self.extra.iter().chain([&self.shared.clusters.home()]).flat_map(|cluster| cluster.denials()).collect()
    }

    fn problems(&self) -> Vec<String> {
        // A kind that some primary has asked for is that one's trouble.
        let needed = self.needed_caches().into_iter().filter(|cache| !cache.spec.is_on_demand);
        let mut problems: Vec<_> = needed.flat_map(|cache| cache.shortcomings()).collect();
        let denials = self.denials();
        let cure = (!denials.is_empty()).then(|| CURE_FOR_DENIAL.into());
        problems.extend(denials);
        problems.sort();
        problems.dedup();
        problems.extend(cure);
        problems
    }

    fn metrics(&self) -> String {
        let metrics = self.shared.metrics();
        let mut sizes = BTreeMap::<String, i64>::new();
        for cache in self.shared.clusters.all_caches() {
            *sizes.entry(cache.spec.kind.qualified()).or_default() += cache.len() as i64;
        }
        metrics.cached.clear();
        for (kind, size) in sizes {
            metrics.cached.get_or_create(&[("kind", kind)]).set(size);
        }
        metrics.failing_watches.clear();
        for cache in self.needed_caches() {
            let failing = metrics.failing_watches.get_or_create(&[("kind", cache.spec.kind.qualified())]);
            failing.inc_by(cache.problems().len() as i64);
        }
        metrics.denials.set(self.denials().len() as i64);
        self.controllers.iter().for_each(|controller| take_census(controller));
        metrics.encode()
    }
}

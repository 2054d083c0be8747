//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{controllers::Controllers, error::Error};
use crate::{
    cluster::{Cache, Cluster},
    runtime::{Controller, Shared},
};

pub(super) struct Probes {
    shared: Arc<Shared>,
    controllers: Vec<Arc<Controller>>,
    /// The clusters through which the Lease and the namespaces are watched.
    extra: Vec<Arc<Cluster>>,
}

/// The listener belongs to the tokio runtime that this is called in.
pub(super) fn bind(address: SocketAddr) -> Result<TcpListener, Error> {
    let bind = || {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        tracing::info!("listening on {}", listener.local_addr()?);
        TcpListener::from_std(listener)
    };
    bind().map_err(|error| Error::Listen(format!("cannot listen on {address}: {error}; choose another --listen")))
}

impl Probes {
    pub fn new(controllers: &Controllers, extra: Vec<Arc<Cluster>>) -> Self {
        Self { shared: controllers.shared.clone(), controllers: controllers.all.clone(), extra }
    }

    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let answer = |request: http::Request<_>| std::future::ready(self.answer(request.uri().path()));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new());
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => connections.push(server.serve_connection(TokioIo::new(stream), service_fn(answer))),
                    // The process is most likely out of file descriptors.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
            }
        }
    }

    fn answer(&self, path: &str) -> http::Result<Response<String>> {
        const TEXT: &str = "text/plain; charset=utf-8";
        let (status, content_type, body) = match path {
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => match self.problems() {
                none if none.is_empty() => (StatusCode::OK, TEXT, "ok\n".into()),
                problems => (StatusCode::SERVICE_UNAVAILABLE, TEXT, problems.join("\n") + "\n"),
            },
            "/metrics" => {
                (StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", self.metrics())
            }
            _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz or /metrics\n".into()),
        };
        Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body)
    }

    fn problems(&self) -> Vec<String> {
        let clusters = &self.shared.clusters;
        let is_dispensable =
            |cache: &Cache| cache.is_unserved() && self.controllers.iter().all(|it| it.can_do_without(cache));
        let mut caches = clusters.caches();
        caches.retain(|cache| !is_dispensable(cache));
        caches.extend(self.extra.iter().flat_map(|cluster| cluster.caches()));
        let mut problems = Vec::new();
        for cache in caches {
            let failing = cache.problems();
            if failing.is_empty() && !cache.is_filled() {
                problems.push(format!("still listing {}", cache.spec.kind.resource()));
            }
            problems.extend(failing);
        }
        problems.extend(self.extra.iter().chain([&clusters.home()]).flat_map(|cluster| cluster.denials()));
        problems.sort();
        problems.dedup();
        problems
    }

    fn metrics(&self) -> String {
        let metrics = self.shared.metrics();
        let mut sizes = BTreeMap::<String, i64>::new();
        for cache in self.shared.clusters.caches() {
            *sizes.entry(cache.spec.kind.qualified()).or_default() += cache.len() as i64;
        }
        for (kind, size) in sizes {
            metrics.cached.get_or_create(&[("kind", kind)]).set(size);
        }
        metrics.encode()
    }
}

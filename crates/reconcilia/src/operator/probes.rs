//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

use super::{Error, runtime::Runtime};
use crate::cluster::Cluster;

pub(super) struct Probes<'a> {
    listener: Option<TcpListener>,
    runtime: &'a Runtime,
    /// The caches of the Lease and of the namespaces.
    extra: Vec<Arc<Cluster>>,
}

impl<'a> Probes<'a> {
    pub async fn bind(
        address: Option<SocketAddr>,
        runtime: &'a Runtime,
        extra: Vec<Arc<Cluster>>,
    ) -> Result<Self, Error> {
        let mut listener = None;
        if let Some(address) = address {
            let cannot = |error| Error::Listen(format!("cannot listen on {address}: {error}; choose another --listen"));
            let bound = TcpListener::bind(address).await.map_err(cannot)?;
            tracing::info!("listening on {}", bound.local_addr().map_err(cannot)?);
            listener = Some(bound);
        }
        Ok(Self { listener, runtime, extra })
    }

    pub async fn serve(&self) -> Infallible {
        let Some(listener) = &self.listener else { return std::future::pending().await };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        let answer = |request: http::Request<_>| std::future::ready(self.answer(request.uri().path()));
                        let mut server = http1::Builder::new();
                        connections.push(server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service_fn(answer)));
                    }
                    // Out of file descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(_) = connections.next() => {}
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
        let caches = &self.runtime.shared.caches;
        let mut problems = self.runtime.problems();
        let extra: Vec<_> = self.extra.iter().flat_map(|cluster| cluster.caches()).collect();
        problems.extend(extra.iter().flat_map(|cache| cache.problems()));
        for cache in caches.caches().iter().chain(&extra) {
            if !cache.is_filled() && cache.problems().is_empty() {
                problems.push(format!("still listing {}", cache.spec.kind.resource()));
            }
        }
        problems.extend(self.extra.iter().chain([&caches.home()]).flat_map(|cluster| cluster.denials()));
        problems.sort();
        problems.dedup();
        problems
    }

    fn metrics(&self) -> String {
        let caches = &self.runtime.shared.caches;
        let mut sizes = BTreeMap::<String, i64>::new();
        for cache in caches.caches() {
            *sizes.entry(cache.spec.kind.qualified()).or_default() += cache.len() as i64;
        }
        for (kind, size) in sizes {
            caches.settings.metrics.cached.get_or_create(&[("kind", kind)]).set(size);
        }
        caches.settings.metrics.encode()
    }
}

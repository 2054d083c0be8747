//! The connections to an API server, for one set of credentials.

use std::time::Duration;

use http::{Request, Response};
use http_body_util::Either;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder, util::BoxCloneService};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A machine that has vanished closes no connection. Once it is back, it answers the next probe with a reset.
const KEEPALIVE: Duration = Duration::from_secs(5);

pub(super) type ResponseBody = Either<Incoming, Body>;
pub(super) type Transport = BoxCloneService<Request<Body>, Response<ResponseBody>, BoxError>;

/// Marks a request that is neither a list nor a watch, and so has a short answer and a deadline.
#[derive(Clone)]
pub(in crate::cluster) struct SingleObject;

/// How a client sends requests about single objects. Any other has an HTTP/1 connection to itself, since the server bounds the
/// streams of one connection, and open watches could take them all.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    /// Over one HTTP/2 connection, where the server offers that.
    Http2,
    /// Over HTTP/1, where giving up on a request also gives up its connection.
    Http1,
}

pub(super) fn transport(config: &Config, protocol: Protocol) -> anyhow::Result<Transport> {
    if config.proxy_url.is_some() { by_proxy(config) } else { direct(config, protocol) }
}

fn by_proxy(config: &Config) -> anyhow::Result<Transport> {
    let client = Client::try_from(config.clone())?;
    let send = move |request| {
        let client = client.clone();
        async move { Ok(client.send(request).await?.map(Either::Right)) }
    };
    Ok(Transport::new(tower::service_fn(send)))
}

/// kube's own stack has no HTTP/2, TCP_NODELAY or keepalive.
fn direct(config: &Config, protocol: Protocol) -> anyhow::Result<Transport> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(TIMEOUT));
    let tls = config.rustls_client_config()?;
    let https = || {
        let https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        anyhow::Ok(match config.tls_server_name.clone() {
            Some(name) => https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?)),
            None => https,
        })
    };
    let mut pools = legacy::Client::builder(TokioExecutor::new());
    pools.timer(TokioTimer::new()).pool_timer(TokioTimer::new());
    // Pings go out only while a request waits. Without them, every request would go down one dead connection.
    pools.http2_keep_alive_interval(TIMEOUT).http2_keep_alive_timeout(TIMEOUT);
    // After one list, a connection would keep a buffer of 400 KiB.
    pools.http1_max_buf_size(32 * 1024);
    let http1 = pools.build(https()?.enable_http1().wrap_connector(tcp.clone()));
    let http2 = pools.build(https()?.enable_all_versions().wrap_connector(tcp));
    let send = move |request: Request<Body>| {
        let is_multiplexed = protocol == Protocol::Http2 && request.extensions().get::<SingleObject>().is_some();
        if is_multiplexed { &http2 } else { &http1 }.request(request)
    };
    let service = ServiceBuilder::new()
        .map_response(|response: Response<Incoming>| response.map(Either::Left))
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service_fn(send);
    Ok(Transport::new(service))
}

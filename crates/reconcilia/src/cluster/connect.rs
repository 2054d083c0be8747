//! Finds the cluster and builds a client for it.

use std::time::Duration;

use anyhow::{Context, anyhow};
use http::Request;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::KubeconfigError,
};
use tower::{BoxError, ServiceBuilder};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The kubeconfig's cluster, or else the one that this Pod runs in.
pub(crate) async fn find_cluster(user_agent: &str) -> anyhow::Result<Config> {
    let mut config = match Config::from_kubeconfig(&Default::default()).await {
        Ok(config) => config,
        // A broken kubeconfig must not send the operator to some other cluster.
        Err(error) if std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty()) => {
            return Err(anyhow!("cannot use KUBECONFIG: {}", describe(&error)));
        }
        Err(error) => Config::incluster().map_err(|_| {
            anyhow!("no cluster found: this is not a Pod, and {}; set KUBECONFIG to a kubeconfig", describe(&error))
        })?,
    };
    config.apply_debug_overrides();
    // kube would repeat any request, a create too, for minutes.
    config.default_retry = false;
    config.headers.push((http::header::USER_AGENT, user_agent.parse()?));
    Ok(config)
}

fn describe(error: &KubeconfigError) -> String {
    match error {
        // The parser's message quotes the file, credentials included.
        KubeconfigError::Parse(error) => match error.location() {
            Some(place) => format!("the kubeconfig is not valid at line {}", place.line()),
            None => "the kubeconfig is not valid".into(),
        },
        other => other.to_string(),
    }
}

/// Marks a request that is neither a list nor a watch, and so has a short answer and a deadline.
#[derive(Clone)]
pub(super) struct SingleObject;

/// How a client sends requests about single objects. Any other has an HTTP/1 connection to itself, since the server bounds the
/// streams of one connection, and open watches could take them all.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    /// Over one HTTP/2 connection, where the server offers that.
    Http2,
    /// Over HTTP/1, where giving up on a request also gives up its connection.
    Http1,
}

/// A client with connections of its own.
pub(crate) fn connect(config: &Config, protocol: Protocol) -> anyhow::Result<Client> {
    let by_proxy = || Ok(Client::try_from(config.clone())?);
    let client = if config.proxy_url.is_some() { by_proxy() } else { direct(config, protocol) };
    client.with_context(|| format!("cannot set up a connection to {}", config.cluster_url))
}

/// kube's own stack has no HTTP/2, TCP_NODELAY or keepalive.
fn direct(config: &Config, protocol: Protocol) -> anyhow::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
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
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service_fn(send);
    Ok(Client::new(service, &config.default_namespace))
}

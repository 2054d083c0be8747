//! Finds the cluster and builds a client for it.

use std::time::Duration;

use anyhow::{Context, anyhow};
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

/// A client with a connection pool of its own.
pub(crate) fn connect(config: &Config) -> anyhow::Result<Client> {
    let client = if config.proxy_url.is_some() { Client::try_from(config.clone()) } else { direct(config) };
    client.with_context(|| format!("cannot set up a connection to {}", config.cluster_url))
}

/// kube's own stack sets neither TCP_NODELAY nor keepalive.
fn direct(config: &Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    tcp.set_connect_timeout(Some(Duration::from_secs(10)));
    let transport: legacy::Client<_, Body> = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        // After one list, a connection would keep a buffer of 400 KiB.
        .http1_max_buf_size(32 * 1024)
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(transport);
    Ok(Client::new(service, &config.default_namespace))
}

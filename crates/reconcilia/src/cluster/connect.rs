//! Finds the cluster and builds a client for it, which follows the credentials as they are rotated.
//!
//! The kubeconfig is read once, so the server and the context never change. Only the files and the exec plugin that it
//! names are consulted again.

mod credentials;
mod dialer;
mod exec_plugin;
mod renewal;
mod rotation;
mod sources;
mod transport;

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use kube::{
    Client, Config,
    config::{Kubeconfig, KubeconfigError},
};

pub(super) use self::transport::SingleObject;
pub(crate) use self::{
    dialer::{Dialer, LONGEST_PATH},
    transport::Protocol,
};
use self::{renewal::Renewal, rotation::RotatingTransport, sources::Sources};
use crate::environment::Environment;

/// An API server, and the credentials that all its clients share.
#[derive(Clone)]
pub(crate) struct Server {
    /// The configuration as it was found.
    pub config: Config,
    renewal: Renewal,
}

/// The kubeconfig's cluster, or else the one that this Pod runs in.
pub(crate) async fn find_cluster(user_agent: &str) -> anyhow::Result<Server> {
    let mut config = match from_kubeconfig() {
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
    let renewal = Renewal::start(Sources::new(config.clone(), Environment::system())).await;
    Ok(Server { renewal: renewal.with_context(|| cannot_connect(&config))?, config })
}

fn from_kubeconfig() -> Result<Config, KubeconfigError> {
    let kubeconfig = Kubeconfig::read()?;
    let authority_file = authority_file(&kubeconfig);
    let mut config = Config::try_from(kubeconfig)?;
    config.root_cert_file = authority_file;
    Ok(config)
}

/// The file that the current context's CA comes from. kube reads it, and forgets its name.
fn authority_file(kubeconfig: &Kubeconfig) -> Option<PathBuf> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|context| context.name == *current)?.context.as_ref()?;
    let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == context.cluster)?.cluster.as_ref()?;
    cluster.certificate_authority.as_ref().filter(|_| cluster.certificate_authority_data.is_none()).map(PathBuf::from)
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

/// A client with connections of its own.
pub(crate) fn connect(server: &Server, protocol: Protocol) -> anyhow::Result<Client> {
    let transport = RotatingTransport::new(server.renewal.clone(), protocol);
    let transport = transport.with_context(|| cannot_connect(&server.config))?;
    let service = tower::service_fn(move |request| transport.clone().send(request));
    Ok(Client::new(service, &server.config.default_namespace))
}

fn cannot_connect(config: &Config) -> String {
    format!("cannot set up a connection to {}", config.cluster_url)
}

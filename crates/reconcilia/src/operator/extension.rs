//! What webhooks and API versions add to an operator.
//!
//! It is a trait, so that an operator that declares neither links none of their code.

// Only the feature `webhooks` has an implementation, which reads these fields.
#![cfg_attr(not(feature = "webhooks"), allow(dead_code))]

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::Value;
use tokio::time::Instant;

use super::{error::Error, reserved_thread::ReservedThread, site::Site};
use crate::{
    cluster::{Cluster, ClusterSettings, Permit, Server},
    signal::Signal,
};

/// Where the probe port says whether the webhooks are served.
pub(super) const SERVING_PATH: &str = "/readyz/webhooks";

pub(super) trait Extension: Send + Sync {
    /// One CRD for each kind whose versions it looks after.
    fn crds(&self, site: &Site) -> Vec<CustomResourceDefinition>;

    /// Adds its objects to the `manifests`, and its port to their Deployment.
    fn install(&self, site: &Site, manifests: &mut Vec<Value>) -> anyhow::Result<()>;

    /// Brings a primary from a file to the version that is reconciled. Any other object stays as it is.
    fn convert_input(&self, object: &mut Value) -> anyhow::Result<()>;

    /// Starts to serve, if there is anything to serve and an address for it.
    fn serve(&self, site: Site, connection: Connection) -> BoxFuture<'_, Result<Option<WebhookServer>, Error>>;

    /// Keeps the stored objects at the stored version, for as long as `permit` lasts.
    fn migrate(&self, site: Site, connection: Connection, permit: Permit) -> BoxFuture<'static, Infallible>;

    /// Finds what `uninstall` has to remove.
    fn removal(&self, site: Site, cluster: Arc<Cluster>, permit: Permit) -> BoxFuture<'_, anyhow::Result<Removal>>;
}

#[derive(Clone)]
pub(super) struct Connection {
    pub client: kube::Client,
    /// With this, a thread can have a client of its own.
    pub server: Option<Server>,
    pub settings: ClusterSettings,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Serving {
    /// The API server does not trust its certificate yet.
    NotYet,
    Yes,
    /// It has been shutting down since then, and answers whatever still comes.
    Draining(Instant),
}

impl Serving {
    pub fn begin_drain(&mut self) {
        if !matches!(self, Self::Draining(_)) {
            *self = Self::Draining(Instant::now());
        }
    }
}

/// Dropping it closes the port.
pub(super) struct WebhookServer {
    pub state: Signal<Serving>,
    pub _thread: ReservedThread,
}

impl WebhookServer {
    /// A Pod gets requests until its removal from the Service has reached every API server.
    pub async fn drain(self, time: Duration) {
        self.state.change(Serving::begin_drain);
        if let Serving::Draining(since) = self.state.get() {
            tokio::time::sleep(time.saturating_sub(since.elapsed())).await;
        }
    }
}

/// What comes before the primaries are released, and what comes after.
#[derive(Default)]
pub(super) struct Removal {
    pub first: Vec<Chore>,
    pub last: Vec<Chore>,
}

pub(super) struct Chore {
    /// As in `remove ValidatingWebhookConfiguration valkey`.
    pub what: String,
    pub work: BoxFuture<'static, anyhow::Result<()>>,
}

//! What the controllers of one operator have in common.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::{isolation::Isolation, outbox::Outbox, retry_budget::RetryBudget};
use crate::{
    cluster::{Clusters, Share},
    environment::Environment,
    metrics::Metrics,
    object::{Namespaces, Selector},
    ownership::Identity,
};

pub(crate) struct Shared {
    pub clusters: Arc<Clusters>,
    pub identity: Identity,
    /// The operator's own, where its Leases and its record of kinds are.
    pub namespace: String,
    /// What other clusters know this one by, unless that is its own id.
    pub home_id: Option<String>,
    pub observer: bool,
    pub selector: Selector,
    /// Where dependents may be made, besides their primary's namespace. `None` stands for anywhere.
    pub targets: Option<BTreeSet<String>>,
    pub orphan_grace: Duration,
    /// The kinds whose CRDs are this operator's.
    pub own_kinds: Vec<String>,
    /// The conditions that reconcilers write in place of `Ready`.
    pub own_conditions: Vec<String>,
    pub isolation: Isolation,
    pub retry_budget: Arc<RetryBudget>,
    /// This is held from the sending of an Event until the next may be sent.
    pub publishing: tokio::sync::Mutex<()>,
    pub outbox: Outbox,
    /// Where primaries are reconciled. More may be watched, in order to release finalizers there. No other lock is
    /// taken under this one.
    pub active: RwLock<Namespaces>,
}

impl Shared {
    pub fn environment(&self) -> &Environment {
        &self.clusters.settings.environment
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.clusters.settings.share
    }

    pub fn metrics(&self) -> &Metrics {
        &self.clusters.settings.metrics
    }
}

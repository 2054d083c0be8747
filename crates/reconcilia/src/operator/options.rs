//! How an operator is run.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use crate::object::{Selector, check_dns_label};

/// The options of [`Operator::run`](crate::Operator::run). Each is a flag of `run` too; docs/deploying.md lists them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// Where to serve `/healthz`, `/readyz` and `/metrics`, if anywhere.
    pub listen: Option<SocketAddr>,
    /// Where primaries are watched. Empty means everywhere.
    pub watch_namespaces: Vec<String>,
    /// Watches the namespaces that match this label selector instead.
    pub namespace_selector: Option<String>,
    /// Where dependents may be made, besides their primary's namespace. Empty means anywhere.
    pub target_namespaces: Vec<String>,
    /// A label selector on primaries.
    pub selector: String,
    /// Tells apart installations of one operator that have disjoint selectors.
    pub instance: String,
    /// How long the sweep leaves an orphan whose owner's deletion it did not see.
    pub orphan_grace: Duration,
    /// Whether to work only while holding a Lease.
    pub leader_elect: bool,
    /// Where the Lease is. By default in the client's namespace, which in a Pod is the Pod's.
    pub lease_namespace: Option<String>,
    /// How long a standby waits for a silent leader.
    pub lease_duration: Duration,
    /// How long running handlers have to finish on shutdown.
    pub shutdown_deadline: Duration,
    /// How long one watch request lasts, and so how long a silent one can go unnoticed.
    pub watch_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            listen: None,
            watch_namespaces: Vec::new(),
            namespace_selector: None,
            target_namespaces: Vec::new(),
            selector: String::new(),
            instance: "default".into(),
            orphan_grace: Duration::from_secs(300),
            leader_elect: false,
            lease_namespace: None,
            lease_duration: Duration::from_secs(15),
            shutdown_deadline: Duration::from_secs(20),
            watch_timeout: Duration::from_secs(50),
        }
    }
}

impl Options {
    pub(super) fn check(&self) -> Result<(), String> {
        let mut namespaces = self.watch_namespaces.iter().chain(&self.target_namespaces).chain(&self.lease_namespace);
        namespaces.try_for_each(|namespace| check_dns_label("namespace", namespace))?;
        check_dns_label("instance name", &self.instance)?;
        for selector in self.namespace_selector.iter().chain([&self.selector]) {
            selector.parse::<Selector>()?;
        }
        if self.namespace_selector.is_some() && !self.watch_namespaces.is_empty() {
            return Err("give --watch-namespace or --namespace-selector, not both".into());
        }
        if !(Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(&self.lease_duration) {
            return Err("--lease-duration must lie between 100ms and 24h".into());
        }
        Ok(())
    }

    /// `None` stands for all.
    pub(super) fn watched(&self) -> Option<BTreeSet<String>> {
        (!self.watch_namespaces.is_empty()).then(|| self.watch_namespaces.iter().cloned().collect())
    }

    /// `None` stands for all.
    pub(super) fn targets(&self, local_dependents: bool) -> Option<BTreeSet<String>> {
        (local_dependents || !self.target_namespaces.is_empty())
            .then(|| self.target_namespaces.iter().cloned().collect())
    }

    /// What the Lease and the manifests are named.
    pub(super) fn installation(&self, operator: &str) -> String {
        if self.instance == "default" { operator.into() } else { format!("{operator}-{}", self.instance) }
    }
}

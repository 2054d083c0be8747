//! How an operator is run.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use crate::{
    failure::Backoff,
    object::{Selector, check_dns_label},
    runtime::Settings,
};

const DAY: Duration = Duration::from_secs(86_400);

/// The options of [`Operator::run`](crate::Operator::run). Each is a flag of `run` too; docs/commands.md lists them.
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
    /// What the clusters that Secrets register know this one by. By default, the uid of its namespace `kube-system`.
    pub home_id: Option<String>,
    /// How long the sweep leaves an orphan whose owner's deletion it did not see.
    pub orphan_grace: Duration,
    /// Whether to work only while holding a Lease.
    pub leader_elect: bool,
    /// In place of `leader_elect`: whether to share the primaries with the other replicas.
    pub shard: bool,
    /// Where the Lease is. By default in the client's namespace, which in a Pod is the Pod's.
    pub lease_namespace: Option<String>,
    /// How long a standby waits for a silent leader.
    pub lease_duration: Duration,
    /// How long running handlers have to finish on shutdown.
    pub shutdown_deadline: Duration,
    /// How long one watch request lasts, and so how long a silent one can go unnoticed.
    pub watch_timeout: Duration,
    /// In place of each reconciler's [`concurrency`](crate::Setup::concurrency).
    pub concurrency: Option<usize>,
    /// In place of the first wait of each reconciler's [`backoff`](crate::Setup::backoff).
    pub backoff_first: Option<Duration>,
    /// In place of its longest.
    pub backoff_max: Option<Duration>,
    /// In place of each reconciler's [`max_attempts`](crate::Setup::max_attempts).
    pub max_attempts: Option<u32>,
    /// Whether to fail at the start if a permission is missing that `manifests` would grant.
    pub check_permissions: bool,
    /// Where to serve webhooks, if anywhere.
    pub webhook_listen: Option<SocketAddr>,
    /// Points the installed webhooks at this URL, in place of the Service. Its port 0 stands for the one that is bound.
    pub webhook_url: Option<String>,
    /// A folder with `tls.crt`, `tls.key` and perhaps `ca.crt`, in place of the operator's own CA.
    pub webhook_certs: Option<PathBuf>,
    /// How long the operator's own CA lasts. It is replaced after two thirds of that.
    pub webhook_ca_lifetime: Duration,
    /// How long webhooks are still served once shutdown has begun.
    pub webhook_drain: Duration,
    /// Whether to serve webhooks and do nothing else.
    pub webhooks_only: bool,
    /// How many objects a second are rewritten when the stored version has changed.
    pub migration_rate: u32,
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
            home_id: None,
            orphan_grace: Duration::from_secs(300),
            leader_elect: false,
            shard: false,
            lease_namespace: None,
            lease_duration: Duration::from_secs(15),
            shutdown_deadline: Duration::from_secs(20),
            watch_timeout: Duration::from_secs(50),
            concurrency: None,
            backoff_first: None,
            backoff_max: None,
            max_attempts: None,
            check_permissions: false,
            webhook_listen: None,
            webhook_url: None,
            webhook_certs: None,
            webhook_ca_lifetime: 365 * DAY,
            webhook_drain: Duration::from_secs(5),
            webhooks_only: false,
            migration_rate: 50,
        }
    }
}

impl Options {
    pub(super) fn check(&self) -> Result<(), String> {
        let mut namespaces = self.watch_namespaces.iter().chain(&self.target_namespaces).chain(&self.lease_namespace);
        namespaces.try_for_each(|namespace| check_dns_label("namespace", namespace))?;
        check_dns_label("instance name", &self.instance)?;
        self.home_id.iter().try_for_each(|id| check_dns_label("id of a cluster", id))?;
        for selector in self.namespace_selector.iter().chain([&self.selector]) {
            selector.parse::<Selector>()?;
        }
        if self.namespace_selector.is_some() && !self.watch_namespaces.is_empty() {
            return Err("give --watch-namespace or --namespace-selector, not both".into());
        }
        if self.leader_elect && self.shard {
            return Err("give --leader-elect or --shard, not both".into());
        }
        if !(Duration::from_millis(100)..=DAY).contains(&self.lease_duration) {
            return Err("--lease-duration must lie between 100ms and 24h".into());
        }
        if self.concurrency == Some(0) || self.max_attempts == Some(0) {
            return Err("--concurrency and --max-attempts must be at least 1".into());
        }
        if !self.backoff_first.iter().chain(&self.backoff_max).all(|it| (Duration::from_millis(1)..=DAY).contains(it)) {
            return Err("--backoff-first and --backoff-max must lie between 1ms and 24h".into());
        }
        if self.backoff_first.zip(self.backoff_max).is_some_and(|(first, most)| first > most) {
            return Err("--backoff-first must not be longer than --backoff-max".into());
        }
        if !(Duration::from_secs(10)..=36_500 * DAY).contains(&self.webhook_ca_lifetime) {
            return Err("--webhook-ca-lifetime must lie between 10s and 100 years".into());
        }
        if !(1..=10_000).contains(&self.migration_rate) {
            return Err("--migration-rate must lie between 1 and 10000".into());
        }
        if self.webhook_listen.is_none() && (self.webhook_url.is_some() || self.webhooks_only) {
            return Err("the webhooks need an address; give --webhook-listen".into());
        }
        self.webhook_url.iter().try_for_each(|url| WebhookUrl::parse(url).map(drop))
    }

    /// Puts what is given here in the place of what the author has set.
    pub(super) fn lay_onto(&self, settings: &mut Settings) {
        settings.workers = self.concurrency.or(settings.workers);
        settings.max_attempts = self.max_attempts.or(settings.max_attempts);
        let Backoff { first, most } = settings.backoff;
        let most = self.backoff_max.unwrap_or(most.max(self.backoff_first.unwrap_or_default()));
        settings.backoff = Backoff { first: self.backoff_first.unwrap_or(first), most };
    }

    pub(super) fn has_lease(&self) -> bool {
        self.leader_elect || self.shard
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

/// Where the API server reaches an operator that runs outside the cluster.
pub(super) struct WebhookUrl {
    /// A name, or an address without brackets.
    pub host: String,
    url: http::Uri,
}

impl WebhookUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let is_bare =
            |url: &http::Uri| url.scheme_str() == Some("https") && url.path() == "/" && !text.contains(['@', '?', '#']);
        let url = text.parse().ok().filter(is_bare);
        let url = url.ok_or("--webhook-url must be https://HOST or https://HOST:PORT, and nothing more")?;
        Ok(Self { host: url.host().unwrap_or_default().trim_matches(['[', ']']).into(), url })
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }

    /// The URL without a slash at its end, for a server that has bound this port.
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub fn for_port(&self, bound: u16) -> String {
        let port = self.url.port_u16().map_or(443, |port| if port == 0 { bound } else { port });
        format!("https://{}:{port}", self.url.host().unwrap_or_default())
    }
}

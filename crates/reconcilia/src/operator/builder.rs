//! The builder with which an author puts an operator together, and the ways to run it.

use std::{collections::BTreeSet, process::ExitCode};

use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::{apps::v1::Deployment, rbac::v1::PolicyRule},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::CustomResourceExt;
use serde_json::Value;

#[cfg(feature = "webhooks")]
use super::webhooks::{self, Admission};
use super::{
    cli,
    definition::{Definition, NamespaceSets, Permission, Variable},
    error::Error,
    host::Host,
    manifests,
    options::Options,
    run::run,
    site::Site,
};
#[cfg(feature = "webhooks")]
use crate::conversion::Conversion;
use crate::{
    object::{Kind, KubeObject, Namespaces},
    reconciler::{Reconciler, blueprint},
};

/// One or more reconcilers, on shared watches, as one program.
///
/// [`main`](Self::main) gives it a command line. [`run`](Self::run) embeds it in another program:
///
/// ```no_run
/// # use reconcilia::prelude::*;
/// # async fn embed(reconciler: impl Reconciler) -> anyhow::Result<()> {
/// let mut config = kube::Config::infer().await?;
/// config.default_retry = false;
/// let mut options = reconcilia::Options::default();
/// options.selector = "team=a".into();
/// let shutdown = async { drop(tokio::signal::ctrl_c().await) };
/// Operator::new("greeter").reconcile(reconciler).run(config.try_into()?, options, shutdown).await?;
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Operator(Definition);

impl Operator {
    /// The name must be a DNS label. It is stored in finalizers and markers, so it must never change.
    pub fn new(name: &str) -> Self {
        Self(Definition { name: name.into(), ..Definition::default() })
    }

    /// Adds a reconciler. Several of one kind need a [name](crate::Setup::name) each.
    pub fn reconcile(mut self, reconciler: impl Reconciler) -> Self {
        self.0.blueprints.push(blueprint(reconciler));
        self
    }

    /// Declares a custom resource as this operator's own: `crds` prints it, and the runtime keeps its conditions.
    ///
    /// Several versions of one kind are printed as one CRD, which by default stores the version that is reconciled.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.0.crds.push(K::crd());
        self
    }

    /// Serves an admission webhook. The certificates, the Service and the configuration follow.
    #[cfg(feature = "webhooks")]
    pub fn admission(mut self, admission: Admission) -> Self {
        self.0.webhooks.admissions.push(admission);
        self.extended()
    }

    /// Declares two versions of a kind as the operator's own, and serves the conversion between them.
    #[cfg(feature = "webhooks")]
    pub fn conversion(mut self, conversion: Conversion) -> Self {
        self.0.crds.extend([conversion.old.clone(), conversion.new.clone()]);
        self.0.webhooks.conversions.push(conversion);
        self.extended()
    }

    /// Says which version of a kind is stored, in place of the one that is reconciled.
    ///
    /// With this or a conversion, the leader migrates the objects whenever the CRD stores another version or drops one.
    #[cfg(feature = "webhooks")]
    pub fn stored<K: KubeObject>(mut self) -> Self {
        self.0.webhooks.stored.push(Kind::of::<K>());
        self.extended()
    }

    #[cfg(feature = "webhooks")]
    fn extended(mut self) -> Self {
        self.0.extension = Some(webhooks::extension);
        self
    }

    /// Converts an object to an API version such as `example.com/v1`, as the webhook would.
    #[cfg(feature = "webhooks")]
    pub fn convert(&self, object: Value, api_version: &str) -> anyhow::Result<Value> {
        webhooks::convert(&self.0, object, api_version)
    }

    /// The test kit's way to have conversion outlast one test. It is no part of the public API, and may change at any time.
    #[cfg(feature = "webhooks")]
    #[doc(hidden)]
    pub fn __take_conversion(&mut self) -> Option<Self> {
        webhooks::take_conversion(&mut self.0).map(Self)
    }

    /// Declares that the operator sends no write at all: no finalizer, no status and no Event.
    pub fn observer(mut self) -> Self {
        self.0.observer = true;
        self
    }

    /// Declares that dependents stay in their primary's namespace, so that `--watch-namespace` needs only Roles.
    pub fn local_dependents(mut self) -> Self {
        self.0.local_dependents = true;
        self
    }

    /// Watches the namespaces that `sets` last yielded, in place of `--watch-namespace`. Work starts with the first set.
    ///
    /// `plan`, `tree`, `orphans` and `uninstall` act on the first set.
    pub fn follow_namespaces(mut self, sets: impl Stream<Item = BTreeSet<String>> + Send + 'static) -> Self {
        self.0.namespaces = Some(NamespaceSets { sets: sets.map(Namespaces::Only).boxed(), may_be_all: false });
        self
    }

    /// The same, where `None` stands for all namespaces. All are then watched throughout, whichever are reconciled.
    pub fn follow_namespaces_or_all(
        mut self,
        sets: impl Stream<Item = Option<BTreeSet<String>>> + Send + 'static,
    ) -> Self {
        let sets = sets.map(|set| set.map_or(Namespaces::All, Namespaces::Only)).boxed();
        self.0.namespaces = Some(NamespaceSets { sets, may_be_all: true });
        self
    }

    /// Adds verbs on `K` to the RBAC of `manifests`, wherever primaries are watched: for handlers' own requests.
    pub fn permit<K: KubeObject>(self, verbs: &[&str]) -> Self {
        self.permit_subresource::<K>("", verbs)
    }

    /// The same on a subresource, as in `permit_subresource::<Pod>("eviction", &["create"])`.
    pub fn permit_subresource<K: KubeObject>(mut self, subresource: &str, verbs: &[&str]) -> Self {
        let subresource = if subresource.is_empty() { String::new() } else { format!("/{subresource}") };
        let verbs = verbs.iter().map(|&verb| verb.into()).collect();
        self.0.permissions.push(Permission { kind: Kind::of::<K>(), subresource, verbs });
        self
    }

    /// Serves a metric of your own on `/metrics`. Keep a clone of it in the reconciler.
    ///
    /// ```
    /// # use reconcilia::{Operator, prometheus_client::metrics::counter::Counter};
    /// let failovers: Counter = Counter::default();
    /// let operator = Operator::new("valkey").metric("valkey_failovers", "Changes of leader", failovers.clone());
    /// ```
    pub fn metric(mut self, name: &str, help: &str, metric: impl prometheus_client::registry::Metric) -> Self {
        self.0.metrics.register(name, help, metric);
        self
    }

    /// Lets the operator make RoleBindings to these ClusterRoles, without holding their rights itself.
    pub fn permit_binding(self, cluster_roles: &[&str]) -> Self {
        // Without names, the rule would cover every role.
        cluster_roles.iter().fold(self, |operator, &role| {
            operator.cluster_rule(PolicyRule {
                api_groups: Some(vec!["rbac.authorization.k8s.io".into()]),
                resources: Some(vec!["clusterroles".into()]),
                resource_names: Some(vec![role.into()]),
                verbs: vec!["bind".into()],
                ..PolicyRule::default()
            })
        })
    }

    /// Adds a rule to the ClusterRole of `manifests`.
    pub fn cluster_rule(mut self, rule: PolicyRule) -> Self {
        self.0.rules.push(rule);
        self
    }

    /// Adds an argument to the container of `manifests`.
    pub fn arg(mut self, argument: &str) -> Self {
        self.0.args.push(argument.into());
        self
    }

    /// Adds an environment variable to the container of `manifests`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.0.env.push(Variable { name: name.into(), value: value.into() });
        self
    }

    /// Changes anything else about the Deployment of `manifests`, such as its volumes.
    pub fn deployment(mut self, adjust: impl Fn(&mut Deployment) + Send + Sync + 'static) -> Self {
        self.0.adjustments.push(Box::new(move |deployment| {
            let mut deployment = serde_json::from_value(deployment)?;
            adjust(&mut deployment);
            serde_json::to_value(deployment)
        }));
        self
    }

    /// Runs the command line, and prints any error. It handles SIGTERM and SIGINT, and logs to standard error unless
    /// a `tracing` subscriber is installed already.
    pub async fn main(self) -> ExitCode {
        self.main_with(|operator, cli::NoFlags {}| Ok(operator)).await
    }

    /// The same, with flags of the author's own. `finish` gets them, and adds the reconcilers that need them.
    ///
    /// `run` enforces required flags. The other commands do without, and then `finish` gets `A::default()`.
    pub async fn main_with<A: clap::Args + Default>(
        self,
        finish: impl FnOnce(Self, A) -> anyhow::Result<Self>,
    ) -> ExitCode {
        cli::main(&self.0.name.clone(), self.0.extension.is_some(), |flags| Ok(finish(self, flags)?.0)).await
    }

    /// Runs inside another program until `shutdown`: no command line, no global subscriber and no signal handler.
    ///
    /// Build `client` with `default_retry` off, since kube would otherwise repeat creates. With
    /// `leader_elect`, handlers run on tokio's blocking threads, so that they cannot delay the Lease's renewal.
    pub async fn run(
        self,
        client: kube::Client,
        options: Options,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        run(self.0, client, Host::Embedded, options, Box::pin(shutdown)).await
    }

    /// The simulator's way in. It is no part of the public API, and may change at any time.
    #[cfg(feature = "__simulator")]
    #[doc(hidden)]
    pub fn __simulate(
        self,
        (client, dial): (kube::Client, impl Fn(&http::Uri) -> kube::Client + Send + Sync + 'static),
        options: Options,
        (clock, seed, process): (impl Fn() -> jiff::Timestamp + Send + Sync + 'static, u64, &str),
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> futures::future::BoxFuture<'static, Result<(), Error>> {
        let dialer = crate::cluster::Dialer::new(move |config| Ok(dial(&config.cluster_url)));
        let host = Host::Simulator(crate::environment::Environment::new(clock, seed, process), dialer);
        run(self.0, client, host, options, Box::pin(shutdown))
    }

    /// One CRD for each call of [`crd`](Self::crd), with what the runtime adds to it. A kind with conversions comes as one,
    /// whose webhook is in the namespace `default`.
    ///
    /// The commands and [`manifests`](Self::manifests) also merge the versions of any other kind, and check the result.
    pub fn crds(&self) -> Vec<CustomResourceDefinition> {
        self.0.installed_crds(&self.0.default_site())
    }

    /// The objects that `manifests` prints, for an installation in `namespace`.
    ///
    /// It fails on a CRD that the server is known to refuse.
    pub fn manifests(&self, image: &str, namespace: &str, options: &Options) -> Result<Vec<Value>, Error> {
        self.0.check()?;
        let installation = manifests::Installation {
            operator: &self.0,
            site: Site::new(&self.0.name, namespace, options),
            image,
            flags: Vec::new(),
            fixed_user: true,
        };
        installation.objects().map_err(|error| Error::Setup(error.to_string()))
    }

    /// The kinds that it reconciles.
    pub fn primaries(&self) -> impl Iterator<Item = &Kind> {
        self.0.blueprints.iter().map(|blueprint| &blueprint.kind)
    }
}

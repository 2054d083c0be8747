//! The builder, the command line, probes, election and manifests.

mod cli;
mod commands;
mod crd;
mod election;
mod manifests;
mod namespaces;
mod options;
mod probes;
mod rbac;
mod runtime;

use std::{collections::BTreeSet, process::ExitCode};

use futures::{Stream, StreamExt, stream::BoxStream};
use k8s_openapi::{
    api::{apps::v1::Deployment, rbac::v1::PolicyRule},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::CustomResourceExt;
use serde_json::Value;

pub use self::options::Options;
use crate::{
    controller::{Blueprint, Reconciler},
    object::{Kind, KubeObject, check_dns_label},
};

/// Why an operator could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Its declaration or its options have a mistake.
    #[error("{0}")]
    Setup(String),
    /// The API server cannot be reached, or refuses the credentials.
    #[error("{0}")]
    Connect(String),
    /// The address for probes and metrics cannot be listened on.
    #[error("{0}")]
    Listen(String),
    /// It could not renew its lease. It has stopped all work, and the process should exit.
    #[error("lost the lease {0}")]
    LostLease(String),
}

impl Error {
    fn at(self, config: &kube::Config) -> Self {
        match self {
            Self::Connect(why) => Self::Connect(format!("{why} (the server is {})", config.cluster_url)),
            other => other,
        }
    }
}

/// Untyped, so that only an operator that has one carries the code to decode a Deployment.
type Adjustment = Box<dyn Fn(Value) -> serde_json::Result<Value> + Send + Sync>;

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
pub struct Operator {
    name: String,
    blueprints: Vec<Blueprint>,
    crds: Vec<CustomResourceDefinition>,
    observer: bool,
    local_dependents: bool,
    namespaces: Option<BoxStream<'static, BTreeSet<String>>>,
    permits: Vec<(Kind, Vec<String>)>,
    rules: Vec<PolicyRule>,
    args: Vec<String>,
    env: Vec<(String, String)>,
    adjustments: Vec<Adjustment>,
}

impl Operator {
    /// The name must be a DNS label. It is stored in finalizers and markers, so it must never change.
    pub fn new(name: &str) -> Self {
        let (blueprints, crds, observer, local_dependents, namespaces) = Default::default();
        let (name, (permits, rules, args, env, adjustments)) = (name.to_owned(), Default::default());
        Self { name, blueprints, crds, observer, local_dependents, namespaces, permits, rules, args, env, adjustments }
    }

    /// Adds a reconciler. There can be one per kind of primary.
    pub fn reconcile(mut self, reconciler: impl Reconciler) -> Self {
        self.blueprints.push(Blueprint::new(reconciler));
        self
    }

    /// Declares a custom resource as this operator's own: `crds` prints it, and the runtime keeps its conditions.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.crds.push(K::crd());
        self
    }

    /// Declares that the operator sends no write at all: no finalizer, no status and no Event.
    pub fn observer(mut self) -> Self {
        self.observer = true;
        self
    }

    /// Declares that dependents stay in their primary's namespace, so that `--watch-namespace` needs only Roles.
    pub fn local_dependents(mut self) -> Self {
        self.local_dependents = true;
        self
    }

    /// Watches the namespaces that `sets` last yielded, in place of `--watch-namespace`. Work starts with the first set.
    pub fn follow_namespaces(mut self, sets: impl Stream<Item = BTreeSet<String>> + Send + 'static) -> Self {
        self.namespaces = Some(sets.boxed());
        self
    }

    /// Adds verbs on `K` to the RBAC of `manifests`, wherever primaries are watched: for handlers' own requests.
    pub fn permit<K: KubeObject>(mut self, verbs: &[&str]) -> Self {
        self.permits.push((Kind::of::<K>(), verbs.iter().map(|&verb| verb.into()).collect()));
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
        self.rules.push(rule);
        self
    }

    /// Adds an argument to the container of `manifests`.
    pub fn arg(mut self, argument: &str) -> Self {
        self.args.push(argument.into());
        self
    }

    /// Adds an environment variable to the container of `manifests`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Changes anything else about the Deployment of `manifests`, such as its volumes.
    pub fn deployment(mut self, adjust: impl Fn(&mut Deployment) + Send + Sync + 'static) -> Self {
        self.adjustments.push(Box::new(move |deployment| {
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
        cli::main(self, finish).await
    }

    /// Runs inside another program until `shutdown`: no command line, no global subscriber and no signal handler.
    ///
    /// Build `client` with `default_retry` off, since kube would otherwise repeat creates.
    pub async fn run(
        self,
        client: kube::Client,
        options: Options,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), Error> {
        runtime::run(self, client.clone(), client, options, Box::pin(shutdown)).await
    }

    /// The CRDs, as `crds` prints them.
    pub fn crds(&self) -> Vec<CustomResourceDefinition> {
        let is_reconciled =
            |crd| !self.observer && self.blueprints.iter().any(|of| of.kind.qualified() == crd::qualified(crd));
        self.crds.iter().map(|crd| if is_reconciled(crd) { crd::with_conditions(crd) } else { crd.clone() }).collect()
    }

    /// The objects that `manifests` prints, for an installation in `namespace`.
    pub fn manifests(&self, image: &str, namespace: &str, options: &Options) -> Result<Vec<Value>, Error> {
        self.check()?;
        let installation = manifests::Installation { operator: self, options, image, namespace, flags: Vec::new() };
        installation.objects().map_err(|error| Error::Setup(error.to_string()))
    }

    /// The kinds that it reconciles.
    pub fn primaries(&self) -> impl Iterator<Item = &Kind> {
        self.blueprints.iter().map(|blueprint| &blueprint.kind)
    }

    fn check(&self) -> Result<(), Error> {
        let mut mistakes = Vec::from_iter(check_dns_label("operator name", &self.name).err());
        for (position, blueprint) in self.blueprints.iter().enumerate() {
            let kind = &blueprint.kind;
            mistakes.extend(blueprint.mistakes().cloned());
            if self.blueprints[..position].iter().any(|earlier| earlier.kind.qualified() == kind.qualified()) {
                mistakes.push(format!("{kind} has two reconcilers, which would share one finalizer; merge them"));
            }
            let made = || blueprint.declared.managed().map(|node| &node.kind).chain(&blueprint.declared.former);
            // Each version's watch would show the other's objects as undesired.
            if let Some(twice) = made().find(|a| made().any(|b| a.qualified() == b.qualified() && *a != b)) {
                mistakes.push(format!("the dependents of {kind} have {twice} at two API versions; use one"));
            }
            if self.observer && (blueprint.releases_finalizers() || blueprint.declared.managed().next().is_some()) {
                mistakes.push(format!("an observer cannot have dependents or a cleanup, as {kind} does; use `gone`"));
            }
        }
        if mistakes.is_empty() { Ok(()) } else { Err(Error::Setup(mistakes.join("\n"))) }
    }
}

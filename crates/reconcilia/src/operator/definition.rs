//! All that an author has declared about an operator. It needs no cluster.

use std::{collections::BTreeSet, sync::Arc};

use futures::stream::BoxStream;
use k8s_openapi::{
    api::rbac::v1::PolicyRule, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde_json::Value;

use super::{crd, error::Error, extension::Extension, options::Options, site::Site};
use crate::{
    metrics::AuthorsMetrics,
    object::{Kind, Namespaces, check_dns_label},
    ownership::Identity,
    runtime::Blueprint,
};

/// It is untyped, so that only an operator that has one carries the code to decode a Deployment.
type Adjustment = Box<dyn Fn(Value) -> serde_json::Result<Value> + Send + Sync>;

type MakeExtension = fn(&Definition) -> anyhow::Result<Arc<dyn Extension>>;

/// The namespaces in which to reconcile primaries, as they change.
pub(super) struct NamespaceSets {
    pub sets: BoxStream<'static, Namespaces>,
    /// If so, all are watched throughout, so that no primary seems to leave when the watches are exchanged.
    pub may_be_all: bool,
}

/// Verbs that handlers need on a kind, wherever primaries are watched.
pub(super) struct Permission {
    pub kind: Kind,
    /// Such as `/exec`, or empty.
    pub subresource: String,
    pub verbs: Vec<String>,
}

pub(super) struct Variable {
    pub name: String,
    pub value: String,
}

#[derive(Default)]
pub(super) struct Definition {
    pub name: String,
    pub blueprints: Vec<Blueprint>,
    pub crds: Vec<CustomResourceDefinition>,
    pub observer: bool,
    pub local_dependents: bool,
    pub namespaces: Option<NamespaceSets>,
    pub permissions: Vec<Permission>,
    pub rules: Vec<PolicyRule>,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub adjustments: Vec<Adjustment>,
    pub metrics: AuthorsMetrics,
    #[cfg(feature = "webhooks")]
    pub webhooks: super::webhooks::DeclaredWebhooks,
    /// It is set once a webhook or a version is declared.
    pub extension: Option<MakeExtension>,
}

impl Definition {
    pub fn extension(&self) -> Result<Option<Arc<dyn Extension>>, Error> {
        self.extension.map(|make| make(self)).transpose().map_err(|error| Error::Setup(format!("{error:#}")))
    }

    /// The CRDs as they are installed at `site`. A kind that has conversions comes as one.
    pub fn installed_crds(&self, site: &Site) -> Vec<CustomResourceDefinition> {
        let mut crds = self.crds_with_status();
        for merged in self.extension().iter().flatten().flat_map(|extension| extension.crds(site)) {
            crds.retain(|crd| crd::qualified(crd) != crd::qualified(&merged));
            crds.push(merged);
        }
        crds
    }

    /// Where the operator is taken to be when nobody has said.
    pub fn default_site(&self) -> Site {
        Site::new(&self.name, "default", &Options::default())
    }

    /// The CRDs, with what the runtime's status needs added to those that are reconciled.
    pub fn crds_with_status(&self) -> Vec<CustomResourceDefinition> {
        let is_reconciled =
            |crd| !self.observer && self.blueprints.iter().any(|of| of.kind.qualified() == crd::qualified(crd));
        self.crds.iter().map(|crd| if is_reconciled(crd) { crd::with_conditions(crd) } else { crd.clone() }).collect()
    }

    /// What `crds` and `manifests` print. Only they fail on a CRD's mistakes, since `run` may use one from elsewhere.
    pub fn printable_crds(&self, site: &Site) -> anyhow::Result<Vec<Value>> {
        crd::printable(
            self.installed_crds(site),
            &Vec::from_iter(self.blueprints.iter().map(|blueprint| &blueprint.kind)),
        )
    }

    /// The kinds of primary whose finalizers can hold up the deletion of a namespace.
    pub fn finalized_kinds(&self) -> Vec<Kind> {
        let finalizing = self.blueprints.iter().filter(|it| it.kind.is_namespaced() && it.releases_finalizers());
        finalizing.map(|blueprint| blueprint.kind.clone()).collect()
    }

    /// The namespaces in which primaries are watched, if they are fixed. Only then are Roles enough.
    pub fn watched(&self, options: &Options) -> Option<BTreeSet<String>> {
        options.watched().filter(|_| self.namespaces.is_none())
    }

    /// The namespaces in which teardown needs rights that would go with the namespace.
    pub fn finalizes_under_roles(&self, options: &Options) -> BTreeSet<String> {
        self.watched(options).filter(|_| !self.finalized_kinds().is_empty()).unwrap_or_default()
    }

    /// Why two reconcilers of one kind cannot be in one operator, if they cannot.
    fn clash(&self, one: &Blueprint, other: &Blueprint) -> Option<String> {
        let (kind, these, those) = (&one.kind, &one.settings, &other.settings);
        let finalizers = |it: &Blueprint| {
            let usual = it.identity(&Identity::new(&self.name, "")).finalizer();
            BTreeSet::from_iter(
                it.settings.former_finalizers.iter().chain(&it.settings.finalizer).cloned().chain([usual]),
            )
        };
        let keeps_status = !self.observer && self.crds.iter().any(|own| crd::qualified(own) == kind.qualified());
        let may_overlap = !these.selector.excludes(&those.selector);
        if these.name == those.name {
            Some(format!(
                "{kind} has two reconcilers, which would share one finalizer; give each its own `Setup::name`"
            ))
        } else if let Some(both) = finalizers(one).intersection(&finalizers(other)).next() {
            Some(format!("two reconcilers of {kind} would both release the finalizer {both}"))
        } else if keeps_status && may_overlap && these.condition == those.condition {
            let condition = these.condition.as_deref().unwrap_or("Ready");
            Some(format!(
                "two reconcilers of {kind} would both write {condition}; give them selectors that exclude each other, \
                 or give one its own `Setup::condition`"
            ))
        } else {
            None
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        let mut mistakes = Vec::from_iter(check_dns_label("operator name", &self.name).err());
        mistakes.extend(self.metrics.mistakes.iter().cloned());
        mistakes.extend(self.extension().err().map(|mistake| mistake.to_string()));
        for (position, blueprint) in self.blueprints.iter().enumerate() {
            let kind = &blueprint.kind;
            mistakes.extend(blueprint.mistakes().cloned());
            let earlier = self.blueprints[..position].iter().filter(|earlier| earlier.kind.is_same(kind));
            mistakes.extend(earlier.filter_map(|earlier| self.clash(earlier, blueprint)));
            let stored_name = blueprint.identity(&Identity::new(&self.name, "")).operator;
            if blueprint.settings.name.is_some() && stored_name.len() > 63 {
                mistakes.push(format!("{stored_name} is longer than 63 characters; shorten the reconciler's name"));
            }
            let made = || blueprint.declared.managed().map(|node| &node.kind).chain(&blueprint.declared.former);
            // Each version's watch would show the other's objects as undesired.
            if let Some(twice) = made().find(|a| made().any(|b| a.qualified() == b.qualified() && *a != b)) {
                mistakes.push(format!("the dependents of {kind} have {twice} at two API versions; use one"));
            }
            if self.observer && (blueprint.releases_finalizers() || blueprint.declared.managed().next().is_some()) {
                mistakes.push(format!("an observer cannot have dependents or a cleanup, as {kind} does; use `gone`"));
            }
            if self.observer && blueprint.settings.has_catch_up() {
                mistakes.push(format!("an observer cannot record the ticks of {kind}, which `catch_up` does"));
            }
        }
        if mistakes.is_empty() { Ok(()) } else { Err(Error::Setup(mistakes.join("\n"))) }
    }
}

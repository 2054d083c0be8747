//! A kind whose versions the operator looks after.

use std::sync::Arc;

use anyhow::{Context, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::Version;

use super::declared::DeclaredWebhooks;
use crate::{
    conversion::{Conversion, Converter},
    object::{Key, Kind},
    operator::crd,
};

pub(super) struct Versions {
    /// With all the versions, and without the way to the webhook.
    pub crd: CustomResourceDefinition,
    pub stored: Kind,
    pub reconciled: Option<Kind>,
    pub converter: Converter,
}

impl Versions {
    /// One for each kind that has a conversion, or whose stored version is named. `crds` are as they are installed.
    pub fn all(
        declared: &DeclaredWebhooks,
        crds: &[CustomResourceDefinition],
        primaries: &[&Kind],
    ) -> anyhow::Result<Vec<Arc<Self>>> {
        for Conversion { old, new, mistakes, .. } in &declared.conversions {
            ensure!(mistakes.is_empty(), "{}", mistakes.join("\n"));
            let (old, new) = (crd::qualified(old), crd::qualified(new));
            ensure!(old == new, "a conversion is between two versions of one kind, and not between {old} and {new}");
        }
        let converted = declared.conversions.iter().map(|conversion| crd::qualified(&conversion.old));
        let kinds = std::collections::BTreeSet::from_iter(converted.chain(declared.stored.iter().map(Kind::qualified)));
        kinds.iter().map(|kind| Self::new(kind, declared, crds, primaries).map(Arc::new)).collect()
    }

    fn new(
        name: &str,
        declared: &DeclaredWebhooks,
        crds: &[CustomResourceDefinition],
        primaries: &[&Kind],
    ) -> anyhow::Result<Self> {
        let crds = Vec::from_iter(crds.iter().filter(|crd| crd::qualified(crd) == name).cloned());
        let versions = Vec::from_iter(crds.iter().flat_map(kinds_in));
        let reconciled = primaries.iter().find(|kind| kind.qualified() == name).map(|&kind| kind.clone());
        let mut named = declared.stored.iter().filter(|kind| kind.qualified() == name);
        let newest = versions.iter().max_by_key(|kind| Version::parse(kind.version()).priority());
        let stored = named.next().or(reconciled.as_ref()).or(newest).with_context(|| format!("{name} has no CRD"))?;
        ensure!(named.all(|other| other == stored), "{name} can have only one stored version");
        for kind in reconciled.iter().chain([stored]) {
            ensure!(versions.contains(kind), "{name} has no version {}; declare it with `crd`", kind.version());
        }
        let crd = crd::merged(crds, &[stored])?.swap_remove(0);
        let conversions = declared.conversions.iter().filter(|conversion| crd::qualified(&conversion.old) == name);
        Ok(Self { converter: Converter::new(&crd, conversions)?, crd, stored: stored.clone(), reconciled })
    }

    pub fn key(&self) -> Key {
        Key::named(&self.stored.resource())
    }

    /// The same kind at another version.
    pub fn at(&self, version: &str) -> Kind {
        let stored = &self.stored;
        Kind::new(&format!("{}/{version}", stored.group()), stored.name(), stored.plural(), stored.is_namespaced())
    }
}

fn kinds_in(crd: &CustomResourceDefinition) -> impl Iterator<Item = Kind> {
    let (spec, names) = (&crd.spec, &crd.spec.names);
    let api_versions = spec.versions.iter().map(|version| format!("{}/{}", spec.group, version.name));
    api_versions.map(|api_version| Kind::new(&api_version, &names.kind, &names.plural, spec.scope == "Namespaced"))
}

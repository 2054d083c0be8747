//! Makes one CRD of the versions of a kind, which would otherwise overwrite each other.

use anyhow::{Context, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use crate::object::Kind;

pub(crate) fn merged(
    mut crds: Vec<CustomResourceDefinition>,
    primaries: &[&Kind],
) -> anyhow::Result<Vec<CustomResourceDefinition>> {
    let mut merged = Vec::new();
    while let Some(first) = crds.first().cloned() {
        let is_of_kind = |crd: &mut CustomResourceDefinition| {
            crd.metadata.name == first.metadata.name
                || (&crd.spec.group, &crd.spec.names.kind) == (&first.spec.group, &first.spec.names.kind)
        };
        let of_kind = Vec::from_iter(crds.extract_if(.., is_of_kind));
        merged.push(if of_kind.iter().all(|crd| *crd == first) { first } else { merge(&of_kind, &first, primaries)? });
    }
    Ok(merged)
}

fn merge(
    crds: &[CustomResourceDefinition],
    first: &CustomResourceDefinition,
    primaries: &[&Kind],
) -> anyhow::Result<CustomResourceDefinition> {
    let (group, kind) = (&first.spec.group, &first.spec.names.kind);
    let identity = |crd: &CustomResourceDefinition| {
        (crd.spec.names.kind.clone(), crd.spec.names.plural.clone(), crd.spec.scope.clone())
    };
    ensure!(
        crds.iter().all(|crd| identity(crd) == identity(first)),
        "the CRDs of {kind}.{group} differ in kind, plural or scope; all versions must agree on those"
    );
    let is_reconciled = |version: &str| {
        primaries.iter().any(|primary| primary.name() == kind && primary.api_version() == format!("{group}/{version}"))
    };
    let stored = crds.iter().find(|crd| crd.spec.versions.iter().any(|version| is_reconciled(&version.name)));
    let mut merged = stored.cloned().with_context(|| {
        format!("{kind}.{group} is declared more than once, and no version is reconciled and so stored; declare one")
    })?;
    merged.spec.versions.clear();
    for crd in crds {
        for mut version in crd.spec.versions.iter().cloned() {
            version.storage = is_reconciled(&version.name);
            match merged.spec.versions.iter().find(|known| known.name == version.name) {
                Some(known) => ensure!(
                    *known == version,
                    "{kind}.{group} has two different declarations of {}; keep one",
                    version.name
                ),
                None => merged.spec.versions.push(version),
            }
        }
        add_missing(&mut merged.spec.names.short_names, &crd.spec.names.short_names);
        add_missing(&mut merged.spec.names.categories, &crd.spec.names.categories);
    }
    Ok(merged)
}

fn add_missing(names: &mut Option<Vec<String>>, more: &Option<Vec<String>>) {
    for name in more.iter().flatten() {
        let names = names.get_or_insert_default();
        if !names.contains(name) {
            names.push(name.clone());
        }
    }
}

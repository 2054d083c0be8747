//! Turns the CRDs that an author has declared into those that are installed.
//!
//! `status` adds the runtime's fields, and `guards` keeps the author's constraints from refusing them. `versions`
//! makes one CRD of each kind. `names` and `schema` find what the server would refuse. `compatibility` compares a CRD with
//! an earlier one, and `reference` describes it.

mod cel;
mod compatibility;
mod guards;
mod names;
mod narrowing;
mod reference;
mod schema;
mod status;
mod versions;

use anyhow::ensure;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

#[cfg(feature = "webhooks")]
pub(super) use self::versions::merged;
pub(super) use self::{compatibility::breaking_changes, reference::reference, status::with_conditions};
use crate::{
    json::{drop_nulls, items},
    object::Kind,
};

pub(super) fn qualified(crd: &CustomResourceDefinition) -> String {
    format!("{}.{}", crd.spec.names.kind, crd.spec.group)
}

/// One CRD for each kind, as JSON. It fails with all that the server is known to refuse of them.
pub(super) fn printable(crds: Vec<CustomResourceDefinition>, primaries: &[&Kind]) -> anyhow::Result<Vec<Value>> {
    let mut crds = Vec::from_iter(versions::merged(crds, primaries)?.iter().map(|crd| json!(crd)));
    crds.iter_mut().for_each(drop_nulls);
    let mut refusals = Vec::new();
    for crd in &crds {
        let mut mistakes = names::mistakes(crd);
        mistakes.extend(items(&crd["spec"]["versions"]).iter().flat_map(schema::mistakes));
        let name = crd["metadata"]["name"].as_str().unwrap_or_default();
        refusals.extend(mistakes.iter().map(|mistake| format!("the server would refuse the CRD {name}: {mistake}")));
    }
    ensure!(refusals.is_empty(), "{}", refusals.join("\n"));
    Ok(crds)
}

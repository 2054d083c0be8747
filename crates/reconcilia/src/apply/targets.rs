//! Joins a desired object to the marker and the rights that it is to be made with.

use anyhow::Context;
use serde_json::json;

use super::{declaration::Managed, pass::Pass};
use crate::{
    failure::Retry,
    json::digest_of,
    object::{Address, ClusterId, Key},
    ownership::{Marker, ObjectId},
    plan::{Desired, ObjectRules, Target},
};

const NO_KEY: &str = "the signing key has not been read";

/// The marker that a node puts on what it makes.
pub(super) fn marker_of(pass: &Pass, node: usize, object: ObjectId, retain: bool) -> Marker {
    let spec = &pass.nodes()[node];
    let mut marker = Marker::new(&pass.owned().identity, pass.primary.owner(), &spec.name, retain, object);
    marker.retainable = pass.is_retainable(node);
    marker.unreferenced = spec.managed().is_some_and(|managed| managed.rules.unreferenced);
    marker
}

/// Fails if the object may not be where it is desired, or cannot be watched there.
pub(super) fn target_of<'a>(
    pass: &'a Pass,
    node: usize,
    managed: &'a Managed,
    desired: &'a Desired,
) -> anyhow::Result<Target<'a>> {
    target_at(pass, node, &managed.rules, Address::new(managed.cluster, &managed.kind, &desired.key), desired)
}

/// Its marker is the one for a new object.
pub(super) fn target_at<'a>(
    pass: &'a Pass,
    node: usize,
    rules: &'a ObjectRules,
    address: Address,
    desired: &'a Desired,
) -> anyhow::Result<Target<'a>> {
    check_address(pass, rules, &address)?;
    let (owned, spec, cluster) = (pass.owned(), &pass.nodes()[node], address.cluster);
    let mut marker = marker_of(pass, node, ObjectId::new(&address.kind, &address.key), pass.retains(node)?);
    // A namesake of the primary is to take it over again.
    if spec.retains_kind(&address.kind) {
        (marker.retain, marker.retainable) = (true, true);
    }
    if let Some(home) = owned.home_from(cluster) {
        marker = marker.away_from(home);
    }
    let needs_account = spec.account.is_some() && cluster == ClusterId::HOME;
    let mut target = Target {
        identity: &owned.identity,
        primary_kind: &owned.primary_kind,
        rules,
        marker,
        account: needs_account.then(|| pass.account(node).context("its ServiceAccount is not known")).transpose()?,
        is_recorded_run: address.kind.is_job() && pass.dependents().may_write_primaries,
        may_create: true,
        address,
        desired,
    };
    if rules.shares.includes(desired) {
        let desires = desires(pass, node, &target)?;
        target.marker = target.marker.shared_for(desires);
    }
    if owned.is_signed_in(cluster) {
        target.marker = owned.key().context(NO_KEY)?.sign_new(target.marker, target.account.as_ref().map(Key::name));
    }
    Ok(target)
}

/// What stands for the content that this primary desires of a shared object.
fn desires(pass: &Pass, node: usize, target: &Target) -> anyhow::Result<String> {
    if target.rules.create_only {
        return Ok(String::new());
    }
    let generators = pass.nodes()[node].managed().into_iter().flat_map(|managed| &managed.generators);
    let generated = Vec::from_iter(generators.flat_map(|generator| &generator.keys));
    let content = json!([target.address.kind.api_version(), target.hash(), generated]);
    if !target.address.kind.is_secret() {
        return Ok(digest_of(content));
    }
    Ok(pass.owned().key().context(NO_KEY)?.private_digest(json!([content, target.desired.body["data"]])))
}

pub(super) fn check_address(pass: &Pass, rules: &ObjectRules, address: &Address) -> anyhow::Result<()> {
    rules.check_address(address, &pass.inbox().key, pass.owned().targets.as_ref()).map_err(Retry::never)?;
    pass.owned().check_current(address)
}

//! Grows the claims of a StatefulSet to their template's size, and then the template.
//!
//! A template cannot change, so the set is deleted without its Pods, and made again. Each step follows from what is live,
//! but for the values of ignored fields, which are recorded on the primary.

use std::sync::Arc;

use anyhow::{Context, anyhow};

use super::{
    claims::{Claim, Claims},
    history::Predecessor,
    records::Recorded,
    refusal::Inquiry,
    removal::remove_object,
};
use crate::{
    cluster::Write,
    failure::Retry,
    object::Object,
    ownership::Owned,
    plan::{DeleteOptions, Desired, Operation, Progress, REQUEST, Set, Size, deletion_of_set, growth, ignored_values},
};

/// Returns whether the set is to be made again.
pub(super) async fn grow(claims: Claims<'_>, live: &Object, all: &[Claim]) -> anyhow::Result<bool> {
    let (Claims { pass, node, set }, live) = (claims, live.value());
    let (mut too_small, mut has_new_template, mut is_bound) = (Vec::new(), false, true);
    for (name, template) in Set(&set.desired.body).templates() {
        let old = Set(&live).template(name).and_then(|old| Size::at(old, REQUEST));
        let Some((new, old)) = Size::at(template, REQUEST).zip(old) else { continue };
        let of_template = Vec::from_iter(all.iter().filter(|claim| claim.template == name));
        let mut would_shrink = of_template.is_empty();
        for Claim { object, is_in_use, .. } in of_template {
            let (value, key) = (object.value(), &object.key);
            let Some(asked) = Size::at(&value, REQUEST) else { continue };
            let is_growing = Size::at(&value, "/status/capacity/storage").is_some_and(|has| has.bytes < asked.bytes);
            would_shrink |= asked.bytes > new.bytes;
            if asked.bytes < new.bytes && value["status"]["phase"] == "Bound" {
                too_small.push((object, new));
            } else if asked.bytes < new.bytes && *is_in_use {
                is_bound = false;
                pass.wait_aside(node, format!("PersistentVolumeClaim {key} can grow only once it is bound"));
            } else if is_growing && *is_in_use {
                pass.wait_aside(node, format!("PersistentVolumeClaim {key} is growing to {}", asked.text));
            }
        }
        if new.bytes < old.bytes && would_shrink {
            let (address, old, new) = (&set.address, old.text, new.text);
            return Err(Retry::never(anyhow!("{address}: the claims {name} cannot shrink from {old} to {new}")));
        }
        has_new_template |= new.bytes != old.bytes;
    }
    // No claim grows unless all can.
    for is_trial in [true, false] {
        for (claim, size) in &too_small {
            resize(claims, claim, *size, is_trial).await?;
        }
    }
    Ok(has_new_template && is_bound)
}

async fn resize(claims: Claims<'_>, claim: &Arc<Object>, size: Size<'_>, is_trial: bool) -> anyhow::Result<()> {
    let (pass, nothing) = (claims.pass, Desired::nothing(claim.key.clone()));
    let (target, patch) = (claims.target(&nothing)?, growth(size));
    let (address, manager) = (&target.address, target.identity.manager());
    let refusal = || format!("{address} cannot grow to {}", size.text);
    if is_trial {
        let cluster = pass.owned().clusters.get(address.cluster);
        cluster.dry_run(&address.kind, &address.key, &manager, Write::Merge(&patch)).await.with_context(refusal)?;
        return Ok(());
    }
    let action = target.action(Operation::Mark { live: claim.clone(), patch });
    if pass.applier.try_on(&target.as_owned(claim), &action).await.with_context(refusal)?.is_none() {
        return Err(Retry::stale(format!("{address} changed")));
    }
    pass.wait_aside(claims.node, format!("{address} is growing to {}", size.text));
    Ok(())
}

/// Deletes the set, and leaves its Pods and its claims for the next.
pub(super) async fn make_way(Claims { pass, set, .. }: Claims<'_>, live: &Arc<Object>) -> anyhow::Result<Progress> {
    let value = live.value();
    Inquiry { pass, target: set, live: &value }.check_creatable().await?;
    pass.primary.check_up_to_date().await?;
    let ignored = ignored_values(set.rules, &value);
    if !ignored.0.is_empty() {
        Recorded::read(pass, &set.address.key.to_string())?.begin(ignored).await?;
    }
    let options = DeleteOptions { propagation: deletion_of_set(&value), ..DeleteOptions::default() };
    tracing::info!(node = set.marker.node, "the claim templates of {} changed their size", set.address);
    let predecessor = Predecessor { object: live.clone(), failed_creates: 0 };
    pass.inbox().histories.edit(&set.address, |history| history.predecessor = Some(predecessor));
    // Retention is for what outlives the primary, and this set comes straight back.
    let Owned { address, object, mut marker } = set.as_owned(live);
    marker.retain = false;
    remove_object(pass, &Owned { address, object, marker }, options).await
}

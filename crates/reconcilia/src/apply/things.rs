//! Runs a node of external things, and removes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{
    dependents::CONCURRENCY,
    executor::Thing,
    external::{AnySpec, Claim, ExternalNode, Parent},
    hook::{Env, call},
    items::check_count,
    node_reads::known_output,
    output::Output,
    pass::{POLL, Pass},
    targets::marker_of,
};
use crate::{
    failure::{Failure, Retry},
    ownership::{Inventory, Marker, ObjectId, RecordedThing},
    plan::{Progress, Tally, ThingAction, thing_removal, thing_updates},
};

fn claim(pass: &Pass, node: usize, name: &str, id: Option<String>) -> Claim {
    // If the spec cannot say, nothing is deleted.
    let retain = pass.retains(node).unwrap_or(true);
    let marker = marker_of(pass, node, ObjectId { name: name.into(), ..ObjectId::default() }, retain);
    Claim { marker, id, client: pass.applier.executor.client().clone(), parents: Arc::default() }
}

fn parents_of(pass: &Pass, node: usize) -> Arc<[Parent]> {
    let read = |&parent: &usize| {
        let (spec, output) = (&pass.nodes()[parent], known_output(pass, parent).ok()?);
        output.note_secrets(&pass.secrets);
        Some(Parent { name: spec.name.clone(), live_type: spec.live_type, output })
    };
    pass.nodes()[node].parents.iter().filter_map(read).collect()
}

/// The things that a node may have, by name: those that a listing has shown, and those in the inventory.
fn known_things(pass: &Pass, node: usize) -> anyhow::Result<BTreeMap<String, Claim>> {
    let inventory = pass.inventory();
    let listed = pass.dependents().listed.of(&pass.inbox().key).into_iter().filter(|thing| thing.node == node);
    let recorded = inventory.things()?.iter().filter(|thing| thing.node == pass.nodes()[node].name);
    let listed = listed.map(|thing| claim(pass, node, &thing.tag.object.name, thing.id));
    let recorded = recorded.map(|thing| claim(pass, node, &thing.name, thing.id.clone()));
    Ok(listed.chain(recorded).map(|claim| (claim.name().to_owned(), claim)).collect())
}

/// Writes a thing into the inventory. This fails if the primary is being deleted, since teardown might then miss it.
async fn record(pass: &Pass, claim: &Claim) -> anyhow::Result<()> {
    let identity = &pass.owned().identity;
    let thing = RecordedThing { node: claim.marker.node.clone(), name: claim.name().into(), id: claim.id.clone() };
    match pass.primary.edit_inventory(identity, |inventory| inventory.record_thing(&thing)).await? {
        Some(primary) if !primary.deleting => Inventory::read(identity, &primary.meta()).things().map(drop),
        _ => Err(Retry::stale("the primary is being deleted")),
    }
}

/// Applies each thing of a node, and removes those that it no longer desires.
pub(super) async fn apply_things(
    pass: &Pass,
    node: usize,
    external: &ExternalNode,
    env: &Env,
) -> Result<Progress, Failure> {
    pass.retains(node)?;
    external.poll.into_iter().for_each(|period| pass.poll_within(period));
    let desired = call(&external.desired, env).await?;
    let names: BTreeSet<&str> = desired.iter().map(|(name, _)| &**name).collect();
    if names.len() < desired.len() {
        return Err(Retry::never(anyhow!("two things have the same name")).into());
    }
    check_count(pass, node, names.iter())?;
    let (mut known, parents) = (known_things(pass, node)?, parents_of(pass, node));
    let mut claim = |name: &String| Claim {
        parents: parents.clone(),
        ..known.remove(name).unwrap_or_else(|| claim(pass, node, name, None))
    };
    let apply = |position: usize| apply_thing(pass, external, claim(&desired[position].0), &desired[position].1);
    let (mut states, mut tally) = (Vec::new(), Tally::default());
    for ((name, _), state) in
        desired.iter().zip(stream::iter(0..desired.len()).map(apply).buffered(CONCURRENCY).collect::<Vec<_>>().await)
    {
        tally.add(state.with_context(|| name.clone()).and_then(|state| {
            let Some(state) = state else { return Ok(Progress::Done) };
            let progress = pass.nodes()[node].readiness(|| state.clone(), || Ok(Progress::Done))?;
            if !progress.is_done() && external.poll.is_none() {
                pass.poll_within(POLL);
            }
            states.push(state);
            Ok(progress.of(name))
        }));
    }
    pass.set_output(node, Output::States(states));
    match (tally.sum(), remove_things(pass, node, external, &names).await) {
        (Ok(applied), Ok(removed)) => Ok(applied.and(removed)),
        (applied, removed) => {
            Failure::join(applied.err().into_iter().chain(removed.err())).map_or(Ok(Progress::Done), Err)
        }
    }
}

/// Returns the thing's state, if the executor knows one.
async fn apply_thing(
    pass: &Pass,
    external: &ExternalNode,
    mut claim: Claim,
    spec: &AnySpec,
) -> anyhow::Result<Option<Value>> {
    let (system, executor) = (&*external.system, &pass.applier.executor);
    let Some(found) = system.find(&claim).await? else {
        // The intent comes first, without the id of any earlier thing, so that a crash leaves a way to find this one.
        claim.id = None;
        record(pass, &claim).await?;
        let thing = Thing { system, claim: &claim, spec: Some(spec), found: None };
        let made = executor.carry_out_external(ThingAction::Create, thing).await?;
        claim.id = made.as_ref().and_then(|made| made.id.clone());
        record(pass, &claim).await?;
        return Ok(made.map(|made| made.state));
    };
    let Some(tag) = claim.tag_of(&found) else {
        bail!("it exists and is not owned by this {}; remove it or choose another name", pass.primary.address.kind);
    };
    if tag.owner != claim.marker.owner {
        pass.check_bears_name(&tag.owner.uid).await?;
    }
    if tag.retain && !claim.marker.retain {
        pass.primary.check_up_to_date().await?;
    }
    claim.id = found.id.clone().or(claim.id);
    let actions = thing_updates(&claim.marker, &tag, system.is_outdated(spec, &found.state).await?);
    record(pass, &claim).await?;
    let mut found = Some(found);
    for action in actions {
        found = executor.carry_out_external(action, Thing { system, claim: &claim, spec: Some(spec), found }).await?;
    }
    Ok(found.map(|found| found.state))
}

/// Removes a node's things, but for those that are `kept`.
pub(super) async fn remove_things(
    pass: &Pass,
    node: usize,
    external: &ExternalNode,
    kept: &BTreeSet<&str>,
) -> Result<Progress, Failure> {
    let inbox = pass.inbox();
    let things = known_things(pass, node).or_else(|error| inbox.retains().then(BTreeMap::new).ok_or(error))?;
    let mut tally = Tally::default();
    for (name, claim) in things.into_iter().filter(|(name, _)| !kept.contains(&**name)) {
        let removed = remove_thing(pass, external, claim, thing_removal).await;
        let retain = pass.retains(node).unwrap_or(true);
        tally.add(match removed {
            Ok(Progress::Done) => forget(pass, node, &name).await.map(|()| Progress::Done),
            Ok(waiting) => {
                pass.poll_within(POLL);
                Ok(waiting)
            }
            // Where no sweep could delete the thing, retaining it takes no call that has to succeed.
            Err(error) if retain && external.lister.is_none() && inbox.is_ending() => {
                tracing::warn!("left {name} as it is: {}", pass.failure(&error).message);
                Ok(Progress::Done)
            }
            Err(error) if retain => Err(error.context(format!("cannot mark {name} as retained"))),
            Err(error) => {
                Err(error.context(format!("cannot delete {name} (set reconcilia.dev/on-delete: retain to leave it)")))
            }
        });
    }
    tally.sum()
}

async fn forget(pass: &Pass, node: usize, name: &str) -> anyhow::Result<()> {
    pass.dependents().listed.forget(&pass.inbox().key, node, name);
    if !pass.inbox().is_ending() {
        let forget = |inventory: &mut Inventory| inventory.forget_thing(&pass.nodes()[node].name, name);
        pass.primary.edit_inventory(&pass.owned().identity, forget).await?;
    }
    Ok(())
}

/// Carries out what `decide` makes of the thing's tag and its retention. A thing that is not ours counts as gone.
async fn remove_thing(
    pass: &Pass,
    external: &ExternalNode,
    mut claim: Claim,
    decide: fn(&Marker, bool) -> Option<ThingAction>,
) -> anyhow::Result<Progress> {
    pass.applier.permit.check_fresh()?;
    let system = &*external.system;
    let Some(found) = system.find(&claim).await? else { return Ok(Progress::Done) };
    let Some(mut tag) = claim.tag_of(&found) else { return Ok(Progress::Done) };
    if !claim.marker.retain && !pass.inbox().is_gone() {
        // No precondition guards this delete, and an edit or a restore may have taken back what called for it.
        pass.primary.check_up_to_date().await?;
        // The spec's latest choice counts, and not the one that the tag was written for.
        tag.retain &= !claim.marker.retainable || tag.owner != claim.marker.owner;
    }
    // Retention may have been asked for while earlier things were being removed.
    claim.marker.retain |= pass.inbox().retains();
    let Some(action) = decide(&tag, claim.marker.retain) else { return Ok(Progress::Done) };
    if tag.owner != claim.marker.owner && !pass.bears_name(&[&tag.owner.uid]).await? {
        return Ok(Progress::Done);
    }
    claim.id = found.id.clone().or(claim.id);
    let thing = Thing { system, claim: &claim, spec: None, found: Some(found) };
    Ok(match pass.applier.executor.carry_out_external(action, thing).await? {
        Some(_) if action == ThingAction::Delete => Progress::Waiting(format!("{} is being deleted", claim.name())),
        _ => Progress::Done,
    })
}

/// Writes retention into the tags of a node's things, which the sweep would otherwise delete.
pub(super) async fn retain_things(pass: &Pass, node: usize, external: &ExternalNode) -> anyhow::Result<()> {
    for claim in known_things(pass, node)?.into_values() {
        remove_thing(pass, external, claim, |tag, retain| (retain && !tag.retain).then_some(ThingAction::Retag))
            .await?;
    }
    Ok(())
}

/// Fails if the inventory has a thing that no node can remove.
pub(super) fn check_recorded_things(pass: &Pass) -> anyhow::Result<()> {
    if pass.inbox().retains() {
        return Ok(());
    }
    for RecordedThing { node, name, .. } in pass.inventory().things()? {
        if pass.dependents().declared.node(node).is_none_or(|spec| spec.external().is_none()) {
            bail!(
                "an earlier release made {name} with the external node {node}; declare that node with a false \
                 `when` to remove it, or set reconcilia.dev/on-delete: retain to leave it"
            );
        }
    }
    Ok(())
}

//! Removes what a primary owns and no longer desires: whole nodes, single objects, and kinds that no node has.

use std::collections::BTreeSet;

use anyhow::Context;

use super::{
    hook::{Env, call},
    pass::{POLL, Pass},
    recorded_clusters::check_all_are_seen,
    recorded_kinds::check_all_are_visible,
    removal::{check_nothing_hidden, is_collected, removable, remove_in_waves, remove_objects},
    report::{NodeState, Report},
    things::{check_recorded_things, remove_things},
};
use crate::{
    cluster::Reach,
    failure::Failure,
    object::ClusterId,
    ownership::{Inventory, Owned},
    plan::Progress,
};

/// Removes all of a node. `leaving` says, by node, which are being removed in this pass.
pub(super) async fn remove_node(
    pass: &Pass,
    node: usize,
    leaving: &[bool],
    env: Option<&Env>,
) -> Result<Progress, Failure> {
    let spec = &pass.nodes()[node];
    let cache = spec.managed().and_then(|_| pass.cache_of(node));
    let is_complete = cache.map_or(Ok(()), |cache| check_nothing_hidden(pass, &cache));
    // What cannot be seen may belong to a later wave.
    if spec.mixed().is_some() || spec.active_when.is_some() {
        check_all_are_visible(pass)?;
    }
    let is_its = |owned: &Owned| pass.dependents().declared.remover_of(owned) == Some(node);
    let owned = removable(pass, |owned| is_its(owned) && !is_collected(pass, owned)).await?;
    let undecided = |owned: &Owned| pass.plan().undecided(&owned.address.kind, leaving).map(str::to_owned);
    if let Some(other) = owned.iter().find_map(undecided) {
        return Ok(Progress::Waiting(format!("node {other} is held up, and may want the same objects")));
    }
    let mut progress = remove_of(pass, &spec.name, &owned).await?;
    is_complete?;
    spec.cluster().map_or(Ok(()), |_| check_all_are_seen(pass))?;
    if let Some(external) = spec.external() {
        progress = progress.and(remove_things(pass, node, external, &BTreeSet::new()).await?);
    }
    let hook = spec.deleted.as_ref().filter(|_| pass.applier.executor.takes_effect());
    if let (Progress::Done, Some(hook), Some(env)) = (&progress, hook, env) {
        pass.applier.permit.check_fresh()?;
        let deleted = call(hook, env).await?.progress("it is not deleted yet");
        if !deleted.is_done() && !pass.inbox().retains() {
            pass.poll_within(POLL);
            progress = deleted;
        }
    }
    // The hooks of teardown may still read what the node has observed.
    if !pass.inbox().is_ending() {
        pass.dependents().observers_of(node).iter().for_each(|observer| observer.set_interests(&pass.inbox().key, &[]));
    }
    Ok(progress)
}

/// Removes objects of the node of this name. One that is no longer declared may have been mixed.
async fn remove_of(pass: &Pass, node: &str, owned: &[Owned]) -> Result<Progress, Failure> {
    let dependents = pass.dependents();
    if dependents.declared.node(node).map_or(dependents.on_demand.is_some(), |spec| spec.mixed().is_some()) {
        check_all_are_visible(pass)?;
        Box::pin(remove_in_waves(pass, owned)).await
    } else {
        remove_objects(pass, owned).await
    }
}

/// Removes the cached objects that are `surplus`, and whatever is left of dropped kinds and dropped external nodes.
pub(super) async fn prune(pass: &Pass, surplus: impl Fn(&Owned) -> bool, report: &mut Report) {
    let mut note = |name: &str, result: Result<Progress, Failure>| match result {
        Ok(Progress::Done) => {}
        Ok(Progress::Waiting(why)) => report.set(name, NodeState::Removing(why)),
        Err(failure) => report.fail(name, pass.secrets.scrub_failure(failure)),
    };
    match removable(pass, surplus).await {
        Ok(mut owned) => {
            owned.sort_by(|a, b| a.marker.node.cmp(&b.marker.node));
            for of_node in owned.chunk_by(|a, b| a.marker.node == b.marker.node) {
                note(&of_node[0].marker.node, remove_of(pass, &of_node[0].marker.node, of_node).await);
            }
        }
        Err(error) => note("markers", Err(error.into())),
    }
    note("former kinds", remove_dropped_kinds(pass).await);
    note("former nodes", check_recorded_things(pass).map(|()| Progress::Done).map_err(Failure::from));
}

/// Empties the kinds that are in the inventory and that no node has any more, and then strikes them from it.
async fn remove_dropped_kinds(pass: &Pass) -> Result<Progress, Failure> {
    let mut dropped = pass.inventory().kinds;
    dropped.retain(|kind| !pass.dependents().declared.managed().any(|node| node.kind.qualified() == *kind));
    if pass.dependents().on_demand.is_some() {
        let plan = pass.plan();
        dropped = &dropped - &plan.claimed_kinds(ClusterId::HOME);
        dropped.retain(|kind| !plan.may_yet_want(kind));
    }
    if !dropped.is_empty() && !pass.applier.permit.has_fresh_caches() {
        pass.poll_within(POLL);
    }
    let (mut emptied, mut progress) = (BTreeSet::new(), Progress::Done);
    for kind in dropped {
        pass.check_is_found(&kind)?;
        let is_empty =
            if let Some(cache) = pass.owned().caches().iter().find(|cache| cache.spec.kind.qualified() == kind) {
                pass.applier.permit.has_fresh_caches()
                    && cache.is_current(Reach::PrimaryIn(pass.inbox().key.namespace()))
                    && !pass
                        .own()
                        .iter()
                        .any(|it| it.address.cluster == ClusterId::HOME && it.address.kind.qualified() == kind)
            } else {
                let removed = remove_unwatched_kind(pass, &kind).await?;
                let is_empty = removed.is_done();
                progress = progress.and(removed);
                is_empty
            };
        emptied.extend(is_empty.then_some(kind));
    }
    if !progress.is_done() {
        pass.poll_within(POLL);
    }
    if !emptied.is_empty() && !pass.inbox().is_ending() {
        let forget = |inventory: &mut Inventory| inventory.kinds.retain(|kind| !emptied.contains(kind));
        pass.primary.edit_inventory(&pass.owned().identity, forget).await?;
    }
    Ok(progress)
}

async fn remove_unwatched_kind(pass: &Pass, name: &str) -> Result<Progress, Failure> {
    let advice = || format!("an earlier release made dependents of kind {name}; declare it with `former_kind`");
    let (owned, inbox) = (pass.owned(), pass.inbox());
    let search = async {
        let Some(kind) = owned.clusters.home().discover(name).await? else { return Ok(Vec::new()) };
        owned.search(ClusterId::HOME, &kind, &inbox.key, &inbox.uid).await
    };
    let removed = remove_objects(pass, &search.await.with_context(advice)?).await;
    removed.map_err(|failure| Failure { message: format!("{}: {}", advice(), failure.message), ..failure })
}

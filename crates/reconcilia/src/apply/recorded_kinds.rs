//! The kinds that a primary has used on demand: recording one before its first create, and watching them all.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};
use futures::future::join_all;

use super::{
    on_demand::{self, await_watch},
    pass::Pass,
};
use crate::{
    cluster::Reach,
    failure::{Failure, Retry},
    object::ClusterId,
};

/// The installation's record comes first, since a primary can vanish with its own.
pub(super) async fn record(pass: &Pass, kinds: &BTreeSet<String>) -> anyhow::Result<()> {
    let Some(on_demand) = pass.dependents().on_demand.as_ref().filter(|_| !kinds.is_empty()) else { return Ok(()) };
    let (writer, is_new) = ((&*pass.applier.executor, &pass.inbox().key), !kinds.is_subset(&pass.inventory().kinds));
    on_demand.record(pass.owned(), writer, kinds, is_new).await?;
    let stored = pass.primary.edit_inventory(&pass.owned().identity, |it| it.kinds.extend(kinds.iter().cloned()));
    stored.await?.map(drop).ok_or_else(|| Retry::stale("the primary is gone"))
}

/// Those in the inventory that are watched on demand.
fn recorded(pass: &Pass) -> BTreeSet<String> {
    let Some(on_demand) = &pass.dependents().on_demand else { return BTreeSet::new() };
    let mut kinds = pass.inventory().kinds;
    kinds.retain(|kind| on_demand.allowance.allows_qualified(kind));
    kinds
}

/// Watches them until the job ends. One that cannot be found holds up only what depends on seeing it.
pub(super) async fn watch_all(pass: &Pass) -> anyhow::Result<()> {
    const MOST: usize = 2000;
    let kinds = recorded(pass);
    if kinds.len() > MOST {
        let annotation = pass.owned().identity.key("kinds");
        return Err(Retry::never(anyhow!("the annotation {annotation} names more than {MOST} kinds; mend it")));
    }
    Box::pin(join_all(kinds.iter().map(|kind| watch(pass, kind)))).await;
    let Some(on_demand) = pass.dependents().on_demand.as_ref().filter(|_| !pass.inbox().is_ending()) else {
        return Ok(());
    };
    // This cannot wait for the node, which may fail before it records anything.
    let (writer, lost) = ((&*pass.applier.executor, &pass.inbox().key), &on_demand.unrecorded(pass.owned()) & &kinds);
    if let Err(error) = Box::pin(on_demand.record(pass.owned(), writer, &lost, false)).await {
        pass.notify("KindsNotRecorded", &pass.failure(&error).message);
    }
    Ok(())
}

async fn watch(pass: &Pass, kind: &str) {
    let watch = async {
        let Some(hold) = on_demand::open(pass.owned(), ClusterId::HOME, kind).await? else { return Ok(()) };
        let cache = pass.hold(hold);
        await_watch(pass.owned(), &cache, Reach::PrimaryIn(pass.inbox().key.namespace())).await?;
        if cache.is_unserved() { Err(Retry::stale(format!("{kind} is not watched yet"))) } else { Ok(()) }
    };
    let result: anyhow::Result<()> = watch.await;
    pass.note_unfound_kind(kind, result.err().map(Failure::from));
}

/// Fails unless the caches show all that the primary has of these kinds. One whose CRD is gone has nothing to show.
///
/// A primary that is gone has no finalizer to keep and may have a namesake waiting, so there the sweep removes the rest.
pub(super) fn check_all_are_visible(pass: &Pass) -> anyhow::Result<()> {
    if pass.inbox().is_gone() {
        return Ok(());
    }
    let (caches, reach) = (pass.owned().caches(), Reach::PrimaryIn(pass.inbox().key.namespace()));
    recorded(pass).iter().try_for_each(|kind| {
        let mut its_caches = caches.iter().filter(|cache| cache.spec.kind.qualified() == *kind);
        let is_visible = pass.check_is_found(kind).and_then(|()| its_caches.try_for_each(|it| it.check_current(reach)));
        is_visible.with_context(|| format!("a dependent of kind {kind} cannot be ruled out"))
    })
}

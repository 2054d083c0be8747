//! What comes before a pass or a teardown: finding what the caches may lack, and writing retention down.

use anyhow::bail;
use serde_json::json;

use super::{
    applier::CONFLICT_TRIES,
    brake::{braked, count_repair},
    pass::Pass,
    removal::{delete_options, removable},
    things::retain_things,
};
use crate::{
    cluster::Answer,
    failure::Retry,
    object::Address,
    ownership::{ON_DELETE, Owned},
    plan::{Action, Undoing},
};

/// Brings all that is ours into the caches, with retention written down.
pub(crate) async fn prepare(pass: &Pass) -> anyhow::Result<()> {
    confirm_all(pass).await?;
    write_retention(pass).await
}

/// Settles each unconfirmed object, but for one that cannot be watched, or whose labels a rival keeps stripping while
/// the primary lives on.
pub(super) async fn confirm_all(pass: &Pass) -> anyhow::Result<()> {
    for ticket in pass.inbox().unconfirmed() {
        let may_wait = || !pass.inbox().is_ending() && !pass.inbox().retains();
        if pass.owned().check_current(&ticket.address).is_err()
            || may_wait() && braked(pass, &ticket.address, String::new).is_some()
        {
            continue;
        }
        confirm(pass, &ticket.address).await?;
        pass.inbox().confirm(ticket);
    }
    Ok(())
}

/// Reads an object, and gives it its labels back if its marker is ours.
async fn confirm(pass: &Pass, address: &Address) -> anyhow::Result<()> {
    let (objects, Address { cluster, kind, key }) = (pass.owned(), address);
    let may_exist = key.check().is_ok() && key.namespace().is_some() == kind.is_namespaced();
    let cache = objects.cache(*cluster, kind);
    if !may_exist || cache.is_none_or(|cache| cache.is_unserved() || !cache.covers(key.namespace())) {
        return Ok(());
    }
    for _ in 0..CONFLICT_TRIES {
        let found = objects.refresh(address).await?.and_then(|object| objects.owned(address.clone(), object));
        let Some(owned) = found.filter(|owned| owned.marker.owner == pass.primary.owner()) else { return Ok(()) };
        let Some(action) = Action::mark(&objects.identity, &owned, None) else { return Ok(()) };
        if pass.applier.try_on(&owned, &action).await?.is_some() {
            count_repair(pass, address, String::new(), Undoing::of_metadata(&objects.identity, address, &owned.object));
            return Ok(());
        }
    }
    bail!("cannot label {address}: it keeps changing")
}

/// Retention cannot wait for its node's turn, because the garbage collector and the sweep know only the object.
async fn write_retention(pass: &Pass) -> anyhow::Result<()> {
    let (declared, objects, retains_all) = (&pass.dependents().declared, pass.owned(), pass.inbox().retains());
    if !retains_all && !declared.nodes.iter().any(|node| node.retain) {
        return Ok(());
    }
    // The evidence of `--cascade=orphan` is about to go, and external things need it after a restart too.
    if retains_all && pass.inbox().latest().deleting && declared.externals().next().is_some() {
        let note = json!({"metadata": {"annotations": {ON_DELETE: "retain"}}});
        pass.primary.edit(|_, meta| (meta.annotation(ON_DELETE) != Some("retain")).then(|| note.clone())).await?;
    }
    let is_to_retain = |owned: &Owned| !owned.marker.retain && (retains_all || delete_options(pass, owned).retain);
    let mut unmarked = removable(pass, is_to_retain).await?;
    // A lost reference is the evidence of `--cascade=orphan`. It goes last, so that it outlasts a crash.
    unmarked.sort_by_cached_key(Owned::shows_orphaning);
    for owned in unmarked {
        let owned = Owned { marker: owned.marker.retaining(), ..owned };
        if let Some(action) = Action::mark(&objects.identity, &owned, Some(&objects.primary_kind))
            && pass.applier.try_on(&owned, &action).await?.and_then(Answer::stored).is_none()
        {
            pass.inbox().post_unconfirmed(&owned.address);
            return Err(Retry::stale(format!("{} changed", owned.address)));
        }
    }
    for (node, external) in declared.externals().filter(|(_, external)| retains_all && external.lister.is_some()) {
        retain_things(pass, node, external).await?;
    }
    Ok(())
}

/// Finds the dependents that another instance made, before this one takes their primary over.
pub(crate) async fn find_handed_over(pass: &Pass) -> anyhow::Result<()> {
    let inbox = pass.inbox();
    for cache in pass.owned().caches().into_iter().filter(|cache| !cache.is_unserved()) {
        for owned in pass.owned().search(cache.cluster, &cache.spec.kind, &inbox.key, &inbox.uid).await? {
            inbox.post_unconfirmed(&owned.address);
        }
    }
    Ok(())
}

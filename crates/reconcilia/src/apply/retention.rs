//! Writes retention into the markers.
//!
//! That cannot wait for a node's turn, because the garbage collector and the sweep know only the object.

use serde_json::json;

use super::{admission, pass::Pass, removal::removable, things::retain_things};
use crate::{
    cluster::Answer,
    failure::Retry,
    ownership::{Marker, ON_DELETE, Owned, asks_to_retain},
    plan::{Action, Ending},
};

pub(super) async fn write_retention(pass: &Pass) -> anyhow::Result<()> {
    let (declared, retains_all) = (&pass.dependents().declared, pass.inbox().retains());
    let has_retainable = declared.nodes.iter().any(|node| node.is_retainable());
    if !retains_all && !has_retainable && !declared.nodes.iter().any(|node| node.retain) {
        return Ok(());
    }
    // The evidence of `--cascade=orphan` is about to go, and where the marker does not decide, a restart needs it too.
    let needs_note = has_retainable || declared.externals().next().is_some() || declared.has_other_clusters();
    if retains_all && pass.inbox().latest().deleting && needs_note {
        let note = json!({"metadata": {"annotations": {ON_DELETE: "retain"}}});
        pass.primary.edit(|_, meta| (!asks_to_retain(meta)).then(|| note.clone())).await?;
    }
    let is_to_retain =
        |owned: &Owned| !owned.marker.retain && (retains_all || matches!(pass.retains_object(owned), Ok(true)));
    let mut unmarked = removable(pass, is_to_retain).await?;
    // A lost reference is the evidence of `--cascade=orphan`. It goes last, so that it outlasts a crash.
    unmarked.sort_by_cached_key(Owned::shows_orphaning);
    for owned in unmarked {
        mark(pass, owned, true).await?;
    }
    // The last state of a primary that is gone may not be its final one, so that never ends retention.
    if has_retainable && !pass.inbox().is_gone() && !may_be_orphaning(pass) {
        let mut ended = pass.own();
        let has_ended = |owned: &Owned| {
            declared.node(&owned.marker.node).is_some() && matches!(pass.retains_object(owned), Ok(false))
        };
        ended.retain(|owned| owned.marker.retain && owned.marker.retainable && has_ended(owned));
        if !ended.is_empty() {
            pass.primary.check_up_to_date().await?;
        }
        for owned in ended {
            mark(pass, owned, false).await?;
        }
    }
    for (node, external) in declared.externals().filter(|(_, external)| retains_all && external.lister.is_some()) {
        retain_things(pass, node, external).await?;
    }
    Ok(())
}

/// Whether teardown may yet find that the primary was deleted with `--cascade=orphan`.
fn may_be_orphaning(pass: &Pass) -> bool {
    let inbox = pass.inbox();
    inbox.is_ending()
        && !inbox.was_deleted_plainly()
        && (pass.check_evidence_is_visible().is_err() || pass.own().iter().any(Owned::shows_orphaning))
}

/// The same for the things that the spec retains, where their node has not had its turn.
pub(super) async fn retain_held_back_things(pass: &Pass) -> anyhow::Result<()> {
    for (node, external) in pass.dependents().declared.externals().filter(|(_, external)| external.lister.is_some()) {
        let is_held_back = pass.nodes()[node].is_retainable()
            && matches!(pass.plan().ending(node), Some(Ending::NotReady | Ending::Inactive));
        if is_held_back && matches!(pass.retains(node), Ok(true)) {
            retain_things(pass, node, external).await?;
        }
    }
    Ok(())
}

async fn mark(pass: &Pass, mut owned: Owned, retain: bool) -> anyhow::Result<()> {
    let objects = pass.owned();
    let is_retainable = pass.dependents().declared.nodes_of(&owned).any(|node| pass.is_retainable(node));
    let change = |marker: &mut Marker| (marker.retain, marker.retainable) = (retain, is_retainable);
    match objects.key().filter(|_| objects.is_signed_in(owned.address.cluster)) {
        Some(key) => key.amend(&mut owned.marker, &owned.object.uid, change),
        None => change(&mut owned.marker),
    }
    let Some(action) = Action::mark(&objects.identity, &owned, Some(&objects.primary_kind)) else { return Ok(()) };
    let answer = pass.applier.try_on(&owned, &action).await;
    let answer = answer.inspect_err(|error| admission::suspect_stripping(pass, &owned.marker, &action, error))?;
    let Some(stored) = answer.and_then(Answer::stored) else {
        pass.inbox().post_unconfirmed(&owned.address);
        return Err(Retry::stale(format!("{} changed", owned.address)));
    };
    // Whatever else admission takes off, the ownerReference has to go. The object's node reports the rest.
    if admission::check(pass, &owned.marker, &owned.address, &stored).is_err() {
        admission::keep_track(pass, &owned.marker, &owned.address, &stored);
        pass.note_stray(Owned { object: stored, ..owned });
    }
    Ok(())
}

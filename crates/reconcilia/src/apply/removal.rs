//! Which of a primary's objects may be removed and how, and their removal.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::{StreamExt, stream};

use super::{
    claim_removal::must_be_released,
    dependents::CONCURRENCY,
    marking::is_made_here,
    pass::{POLL, Pass},
    visits::heed_retention,
};
use crate::{
    cluster::{Cache, Reach},
    failure::Failure,
    ownership::Owned,
    plan::{DeleteOptions, Progress, Tally, wave_of},
};

/// The objects that are marked for this primary or an earlier namesake, are `wanted`, and that no node claims.
pub(super) async fn removable(pass: &Pass, wanted: impl Fn(&Owned) -> bool) -> anyhow::Result<Vec<Owned>> {
    let mut owned = pass.owned_except(|address| pass.is_claimed(address));
    owned.retain(wanted);
    let is_own = |owned: &Owned| owned.marker.owner.uid == *pass.inbox().uid;
    let others = Vec::from_iter(owned.iter().filter(|it| !is_own(it)).map(|it| &*it.marker.owner.uid));
    if !others.is_empty() && !pass.bears_name(&others).await? {
        owned.retain(is_own);
    }
    if let Some(registry) = pass.dependents().registry.as_ref().filter(|_| !owned.is_empty()) {
        let (visits, inventory) = (pass.visits().unwrap_or_default(), pass.inventory());
        let is_back = |uid: &str, id: &str| {
            *uid == *pass.inbox().uid && inventory.clusters().is_ok_and(|all| all.iter().any(|it| it.id == id))
        };
        Box::pin(heed_retention((registry, pass.owned()), (&visits, &mut owned), is_back)).await?;
    }
    Ok(owned)
}

/// Fails if a teardown cannot tell from `cache` whether a dependent is left. This must come before the cache is read.
///
/// A primary that is gone has no finalizer to keep, so there the sweep removes what turns up later.
pub(super) fn check_nothing_hidden(pass: &Pass, cache: &Cache) -> anyhow::Result<()> {
    let (inbox, kind) = (pass.inbox(), cache.spec.kind.qualified());
    let reach = Reach::PrimaryIn(inbox.key.namespace());
    if cache.is_current(reach) || !inbox.is_ending() || inbox.is_gone() {
        return Ok(());
    }
    // What the inventory lacks was never made, or is the garbage collector's unless it is to be retained.
    let recorded = pass.inventory().kinds;
    if !recorded.is_empty() && !recorded.contains(&kind) && !inbox.retains() {
        return Ok(());
    }
    cache.check_current(reach).with_context(|| format!("a dependent of kind {kind} cannot be ruled out"))
}

pub(super) fn delete_options(pass: &Pass, owned: &Owned) -> DeleteOptions {
    let (node, inbox) = (pass.dependents().declared.node(&owned.marker.node), pass.inbox());
    // The garbage collector takes our reference off an object that someone has given a second owner.
    let is_shared = || {
        inbox.is_ending()
            && owned.marker.owner == pass.primary.owner()
            && owned.lost_reference()
            && !(inbox.was_deleted_plainly() && owned.shows_orphaning())
    };
    DeleteOptions {
        // If the spec cannot say, nothing is deleted.
        retain: pass.retains_object(owned).unwrap_or(true) || inbox.retains() || is_shared(),
        propagation: node
            .and_then(|node| node.managed())
            .map(|managed| managed.rules.propagation())
            .unwrap_or_default(),
        is_made_here: is_made_here(pass, &owned.address, &owned.object.uid),
    }
}

/// Whether the garbage collector is about to delete an object, as its node wishes.
pub(super) fn is_collected(pass: &Pass, owned: &Owned) -> bool {
    let node = pass.dependents().declared.node(&owned.marker.node).and_then(|node| node.managed());
    node.is_some_and(|node| node.rules.collected)
        && pass.inbox().is_ending()
        && owned.marker.wants_reference()
        && !owned.lost_reference()
}

pub(super) async fn remove_object(pass: &Pass, owned: &Owned, options: DeleteOptions) -> anyhow::Result<Progress> {
    let ticket = pass.inbox().post_unconfirmed(&owned.address);
    let removed = pass.applier.remove(owned, options).await;
    removed.iter().for_each(|_| pass.note_removal(&owned.address));
    // An object whose labels are stripped meanwhile leaves the cache without being gone.
    let cache = pass.owned().cache(owned.address.cluster, &owned.address.kind);
    let is_watched = cache.is_none_or(|cache| cache.get(&owned.address.key).is_some())
        && pass.inbox().histories.find(&owned.address, |history| history.stray.as_ref().map(drop)).is_none();
    match removed {
        Ok(Progress::Done) => {
            pass.forget_stray(&owned.address);
            pass.inbox().confirm(ticket);
        }
        _ if is_watched => pass.inbox().confirm(ticket),
        _ => pass.poll_within(POLL),
    }
    removed
}

/// Removes objects side by side, each as its node declares.
pub(super) async fn remove_objects(pass: &Pass, owned: &[Owned]) -> Result<Progress, Failure> {
    let work = stream::iter(0..owned.len()).map(|position| remove_as_declared(pass, &owned[position]));
    work.buffered(CONCURRENCY).collect::<Tally>().await.sum()
}

/// Removes the objects of a mixed node in the reverse of their order. A wave begins once the one after it is gone, so that
/// a controller outlives the objects that it has to finalise.
pub(super) async fn remove_in_waves(pass: &Pass, owned: &[Owned]) -> Result<Progress, Failure> {
    let mut waves = BTreeMap::<_, Vec<Owned>>::new();
    owned.iter().for_each(|owned| waves.entry(wave_of(owned)).or_default().push(owned.clone()));
    while let Some((_, wave)) = waves.pop_last() {
        let progress = remove_objects(pass, &wave).await?;
        if !progress.is_done() {
            return Ok(progress);
        }
    }
    Ok(Progress::Done)
}

/// The options are worked out when the object's turn has come, so that retention which was asked for meanwhile counts.
async fn remove_as_declared(pass: &Pass, owned: &Owned) -> anyhow::Result<Progress> {
    tokio::task::coop::consume_budget().await;
    let mut options = delete_options(pass, owned);
    if owned.marker.retainable && !pass.inbox().retains() && !owned.object.deleting {
        // The spec may have chosen retention since the job began.
        if !options.retains(owned) && !pass.inbox().is_gone() {
            Box::pin(pass.primary.check_up_to_date()).await?;
        }
        options.retain |= Box::pin(must_be_released(&pass.applier, owned)).await?;
    }
    remove_object(pass, owned, options).await
}

/// Tells of what is marked for this primary by somebody who lacks the key.
pub(super) fn report_unproven(pass: &Pass) {
    for what in pass.owned().unproven(&pass.inbox().key, |address| pass.is_claimed(address)) {
        pass.notify("MarkerNotSigned", &format!("leaving {what}"));
    }
}

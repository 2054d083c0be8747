//! What comes before a pass or a teardown: finding what the caches may lack, and writing retention down.

use std::sync::Arc;

use anyhow::bail;
use futures::{FutureExt, StreamExt, stream};

use super::{
    admission,
    applier::CONFLICT_TRIES,
    brake::{braked, count_repair},
    dependents::CONCURRENCY,
    inbox::Ticket,
    pass::Pass,
    recorded_clusters, recorded_kinds,
    removal::is_collected,
    retention::write_retention,
};
use crate::{
    cluster::{ApiError, Cause},
    object::{Address, Object},
    ownership::Owned,
    plan::{Action, Undoing},
};

/// Brings all that is ours into the caches, with retention written down.
pub(crate) async fn prepare(pass: &Pass) -> anyhow::Result<()> {
    open_all(pass).await?;
    confirm_all(pass).await?;
    write_retention(pass).await
}

/// Gets what it takes to see all that a primary owns: the key, the watches on demand, and its other clusters.
pub(super) async fn open_all(pass: &Pass) -> anyhow::Result<()> {
    pass.applier.load_key(&pass.inbox().key).await?;
    recorded_kinds::watch_all(pass).await?;
    recorded_clusters::visit_all(pass).await
}

/// Settles each unconfirmed object, but for one that cannot be watched, or whose labels a rival keeps stripping while
/// the primary lives on.
pub(super) async fn confirm_all(pass: &Pass) -> anyhow::Result<()> {
    let settle = async |ticket: Ticket| {
        tokio::task::coop::consume_budget().await;
        let (address, inbox) = (&pass.owned().as_watched(&ticket.address), pass.inbox());
        let is_braked = || !inbox.is_ending() && !inbox.retains() && braked(pass, address, String::new).is_some();
        if pass.check_is_watched(address).is_err() || is_braked() {
            return Ok(());
        }
        match confirm(pass, address).await? {
            Some(stray) if !is_collected(pass, &stray) => pass.note_stray(stray),
            _ => {
                pass.forget_stray(address);
                inbox.confirm(ticket);
            }
        }
        anyhow::Ok(())
    };
    let tickets = pass.inbox().unconfirmed();
    if tickets.is_empty() {
        return Ok(());
    }
    // No write is dropped halfway because another has failed.
    let settled = stream::iter(tickets).map(settle).buffer_unordered(CONCURRENCY);
    settled.fold(Ok(()), |all, one| std::future::ready(all.and(one))).boxed().await
}

/// Reads an object, and gives it its labels back if it is ours. It is returned if admission does not allow that.
async fn confirm(pass: &Pass, address: &Address) -> anyhow::Result<Option<Owned>> {
    let (objects, Address { cluster, kind, key }) = (pass.owned(), address);
    let may_exist = key.check().is_ok() && key.namespace().is_some() == kind.is_namespaced();
    let cache = objects.cache(*cluster, kind);
    if !may_exist || cache.is_none_or(|cache| cache.is_unserved() || !cache.covers(key.namespace())) {
        return Ok(None);
    }
    let as_ours = |live: Arc<Object>| {
        let stray = pass.inbox().histories.find(address, |history| history.stray.as_ref()?.recognise(address, &live));
        stray.or_else(|| pass.as_owned(address, live)).filter(|owned| owned.marker.owner == pass.primary.owner())
    };
    for _ in 0..CONFLICT_TRIES {
        let Some(live) = objects.refresh(address).await? else { return Ok(None) };
        admission::examine_suspect(pass, address, &live).await?;
        let Some(owned) = as_ours(live) else { return Ok(None) };
        if owned.is_left_to_another_instance(&objects.identity) {
            return Ok(Some(owned));
        }
        let Some(action) = Action::mark(&objects.identity, &owned, None) else { return Ok(None) };
        match admission::carry_out(pass, &owned.marker, &action).await {
            Err(error) if error.is_outdated() => {}
            Err(ApiError { cause: Cause::Stripped(_), .. }) => {
                return Ok(objects.refresh(address).await?.and_then(as_ours));
            }
            Err(error) => return Err(error.into()),
            Ok(_) => {
                count_repair(
                    pass,
                    address,
                    String::new(),
                    Undoing::of_metadata(&objects.identity, address, &owned.object),
                );
                return Ok(None);
            }
        }
    }
    bail!("cannot label {address}: it keeps changing")
}

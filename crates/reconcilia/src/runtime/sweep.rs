//! The sweep: finds what is marked for a primary that we do not have, and asks the server about that primary.

use std::time::Duration;

use super::{
    context::JobContext,
    controller::Controller,
    lane::Lane,
    schedule::{Done, Next},
    teardown::{Blocked, logged},
};
use crate::{
    apply::{self, Lister, Orphans, OwnerState, find_owner, hand_over_all, list_things},
    failure::{Failure, When},
    object::Key,
};

/// Removes what is marked for `owner` if the server says that it is gone, or hands it to the instance that holds it.
pub(super) async fn sweep(job: &JobContext, owner: &Key) -> Done {
    let (controller, primaries) = (&job.controller, &job.controller.primaries);
    let sweep = async {
        job.applier.permit.check_fresh()?;
        let cached = primaries.cached(owner).map(|primary| OwnerState::of(&primary, &primaries.finalizer));
        if !primaries.cover(owner) || cached == Some(OwnerState::Present) {
            return Ok(());
        }
        job.applier.load_key(owner).await?;
        controller.owned().unproven(owner, |_| false).iter().for_each(|what| tracing::warn!("leaving {what}"));
        let is_visible = job.applier.check_evidence_is_visible(owner);
        let orphans = Orphans::find(&controller.dependents, owner).await?;
        if orphans.is_empty() {
            return Ok(());
        }
        match find_owner(&controller.dependents, &primaries.finalizer, owner).await? {
            OwnerState::Gone if cached.is_none() => {
                is_visible?;
                tokio::time::timeout(controller.settings.timeout, apply::sweep(&job.applier, orphans)).await?
            }
            OwnerState::HeldBy(holder) => hand_over_all(&job.applier, &orphans, &holder).await,
            OwnerState::Gone | OwnerState::Present => Ok(()),
        }
    };
    match sweep.await.map_err(Failure::from) {
        // An object that has changed hands is a newcomer, so the grace begins again.
        Err(Failure { when: When::Stale, .. }) => {
            Done::new(Next::After(controller.shared.orphan_grace.max(Duration::from_millis(100))))
        }
        result => logged(result.map_err(Blocked::Failed)),
    }
}

/// Schedules a sweep for every owner, now and then. It reads the caches, so it costs no request without orphans.
pub(super) async fn look_for_orphans(controller: &Controller) {
    loop {
        tokio::time::sleep(controller.shared.orphan_grace.max(Duration::from_secs(10))).await;
        controller.dependents.owners().for_each(|owner| controller.suspect(&owner, false));
    }
}

/// Lists the things of one external node, at the period that it has declared.
pub(super) async fn list_periodically(controller: &Controller, node: usize, lister: &Lister) {
    controller.shared.clusters.until(|| controller.primaries.selected.is_filled()).await;
    loop {
        let list =
            list_things(&controller.dependents, node, lister, |owner, uid| controller.primaries.lack(owner, uid));
        match tokio::time::timeout(controller.settings.timeout, list).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(owners) => owners.iter().for_each(|owner| {
                controller.suspect(owner, true);
                controller.queue.trigger(owner, false);
                controller.queue.update(owner, Lane::wake_out_of_scope);
            }),
            Err(error) => tracing::warn!("cannot list {}: {error:#}", controller.dependents.declared.nodes[node].name),
        }
        tokio::time::sleep(lister.period).await;
    }
}

//! Finds out whether a namespace that is being deleted still needs the operator, and sweeps what its primaries left.

use std::{sync::Arc, time::Duration};

use anyhow::Context;

use super::teardown_binding::TeardownBinding;
use crate::{
    apply::Orphans,
    cluster::{Cluster, Permit, Query, Reach},
    object::{Buckets, Key, Kind, Object},
    plan::Progress,
    runtime::{Controller, inspect},
};

/// How long one attempt at the sweep may take. The next one carries on from where it stopped.
const PATIENCE: Duration = Duration::from_secs(300);

/// It is done once `namespace` has no primary of this controller, and nothing anywhere is marked for one that it had.
///
/// The namespace must be terminating. No primary can then be made in it, so what is done stays done. Of the orphans, it
/// speaks only for those in the buckets that are still `held`, as they have been since before it was called.
pub(super) async fn finish(
    controller: &Controller,
    cluster: &Cluster,
    permit: &Permit,
    (namespace, held): (&str, &(dyn Fn() -> Buckets + Sync)),
) -> anyhow::Result<Progress> {
    let kind = controller.kind();
    let is_watched = controller.primaries.selected.covers(Some(namespace));
    // Where RoleBindings are the primaries, a teardown binding may have a lane, and would wait for itself.
    let reconciles_bindings = *kind == TeardownBinding::kind();
    if is_watched && !reconciles_bindings && controller.has_business_in(namespace) {
        return Ok(Progress::Waiting(format!("the teardown of its {}", kind.resource())));
    }
    // The caches lag, and lack the primaries that the selector leaves out.
    let mut left = primaries(cluster, kind, namespace).await?;
    left.retain(|primary| !(reconciles_bindings && TeardownBinding::is_one(primary)));
    if let Some(primary) = left.first() {
        return Ok(Progress::Waiting(format!("{kind} {}", primary.key)));
    }
    if is_watched { sweep(controller, permit, namespace, held).await } else { Ok(Progress::Done) }
}

async fn primaries(cluster: &Cluster, kind: &Kind, namespace: &str) -> anyhow::Result<Vec<Arc<Object>>> {
    match cluster.list(&Query { metadata_only: true, ..Query::new(kind, Some(namespace)) }).await {
        Err(error) if error.is_not_served() && cluster.discover(&kind.qualified()).await?.is_none() => Ok(Vec::new()),
        listed => Ok(listed?),
    }
}

/// The sweep needs our rights in the namespace, to ask about the owners. It waits for no grace here, because no restore
/// can bring an owner back into a namespace that is terminating.
async fn sweep(
    controller: &Controller,
    permit: &Permit,
    namespace: &str,
    held: &(dyn Fn() -> Buckets + Sync),
) -> anyhow::Result<Progress> {
    let is_ours = |owner: &Key| owner.namespace() == Some(namespace) && held().cover(owner);
    if !sees_all_dependents(controller, permit, namespace) {
        return Ok(Progress::Waiting(format!("a list of the dependents of its {}", controller.kind().resource())));
    }
    let swept = tokio::time::timeout(PATIENCE, async {
        if let Some(owner) = controller.dependents.owners().find(is_ours) {
            inspect::load_key(controller, permit, &owner).await?;
        }
        for orphans in inspect::survey(controller, &is_ours).await?.orphans {
            if is_ours(&orphans.owner) {
                inspect::sweep(controller, permit, orphans).await?;
            }
        }
        anyhow::Ok(())
    });
    swept.await.context("the sweep has not ended")??;
    let mut left =
        controller.dependents.owners().filter(is_ours).map(|owner| Orphans::at_home(&controller.dependents, &owner));
    // An object that is terminating goes without us.
    let left = left
        .find(|it| it.is_enlisted || !it.things.is_empty() || it.objects.iter().any(|orphan| !orphan.object.deleting));
    Ok(left
        .map_or(Progress::Done, |it| Progress::Waiting(format!("the orphans of {} {}", controller.kind(), it.owner))))
}

/// Whether the caches show every dependent that a primary in `namespace` can have had.
fn sees_all_dependents(controller: &Controller, permit: &Permit, namespace: &str) -> bool {
    let caches = controller.owned().caches();
    caches.iter().all(|cache| cache.is_current(Reach::PrimaryIn(Some(namespace))))
        && permit.for_job(&caches).has_fresh_caches()
}

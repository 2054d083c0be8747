//! Nodes with `active_when`. Such a node has its kind watched, and then recorded, before it makes anything.

use anyhow::anyhow;

use super::{
    declaration::{Managed, NodeSpec},
    on_demand::{UNSERVED_RETRY, await_watch},
    pass::Pass,
    recorded_kinds,
};
use crate::{
    cluster::Reach,
    failure::Retry,
    object::{ClusterId, Kind},
};

/// A kind that cannot be watched is never recorded, so it holds up no teardown.
pub(super) async fn activate(pass: &Pass, Managed { cluster, kind, .. }: &Managed) -> anyhow::Result<()> {
    if pass.dependents().declared.always_makes(kind) {
        return Ok(());
    }
    let (owned, reach) = (pass.owned(), Reach::PrimaryIn(pass.inbox().key.namespace()));
    if owned.served(*cluster, |served| served == kind).is_none()
        && !owned.clusters.get(*cluster).serves(kind, kind.api_version()).await?
    {
        return Err(Retry::after(UNSERVED_RETRY, anyhow!("{} is not served; install its CRD", kind.resource())));
    }
    let cache = pass.hold(owned.watch_on_demand(*cluster, kind));
    await_watch(owned, &cache, reach).await?;
    cache.check_current(reach)?;
    recorded_kinds::record(pass, &[kind.qualified()].into()).await
}

/// Records the kinds of the primary's objects again if the record has been lost, which no inactive node would.
pub(super) async fn restore_record(pass: &Pass) -> anyhow::Result<()> {
    let mut kinds = pass.owned().activated.clone();
    if !kinds.is_empty() {
        let (own, recorded) = (pass.own(), pass.inventory().kinds);
        let is_in_use =
            |kind: &Kind| own.iter().any(|it| it.address.cluster == ClusterId::HOME && it.address.kind.is_same(kind));
        kinds.retain(|kind| !recorded.contains(&kind.qualified()) && is_in_use(kind));
    }
    if kinds.is_empty() {
        Ok(())
    } else {
        Box::pin(recorded_kinds::record(pass, &kinds.iter().map(Kind::qualified).collect())).await
    }
}

/// By node, whether it is inactive and may still have objects.
pub(super) fn dormant_nodes(pass: &Pass) -> Vec<bool> {
    let inactive = Vec::from_iter((0..pass.nodes().len()).map(|node| pass.plan().is_inactive(node)));
    if !inactive.contains(&true) {
        return inactive;
    }
    let reach = Reach::PrimaryIn(pass.inbox().key.namespace());
    let is_all_seen =
        recorded_kinds::check_all_are_visible(pass).is_ok() && pass.caches().iter().all(|it| it.is_current(reach));
    let own = pass.own();
    let may_have_some = |node: &NodeSpec| !is_all_seen || own.iter().any(|owned| owned.marker.node == node.name);
    pass.nodes().iter().zip(inactive).map(|(node, is_inactive)| is_inactive && may_have_some(node)).collect()
}

//! What a node with `active_when` does before it makes anything: it has its kind watched, and then recorded.

use anyhow::anyhow;

use super::{
    declaration::Managed,
    on_demand::{UNSERVED_RETRY, await_watch},
    pass::Pass,
    recorded_kinds,
};
use crate::{cluster::Reach, failure::Retry};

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

//! Takes a primary's dependents over from another instance.
//!
//! No watch of ours shows them until they have our label. So the primary says that it is changing hands until all have,
//! and a process that starts meanwhile looks for them again.

use std::sync::Arc;

use super::{
    pass::Pass,
    prepare::{confirm_all, open_all},
    recorded_clusters, recorded_kinds,
};
use crate::object::{ClusterId, Object};

/// Finds the dependents that another instance made, before this one takes their primary over.
pub(crate) async fn find_handed_over(pass: &Pass) -> anyhow::Result<()> {
    let inbox = pass.inbox();
    open_all(pass).await?;
    recorded_kinds::check_all_are_visible(pass)?;
    recorded_clusters::check_all_are_seen(pass)?;
    let others = pass.seen_clusters().into_iter().filter(|cluster| *cluster != ClusterId::HOME);
    let elsewhere = others.flat_map(|cluster| pass.owned().caches_in(cluster));
    for cache in
        Vec::from_iter(pass.caches().into_iter().chain(elsewhere)).into_iter().filter(|cache| !cache.is_unserved())
    {
        for owned in pass.owned().search(cache.cluster, &cache.spec.kind, &inbox.key, &inbox.uid).await? {
            inbox.post_unconfirmed(&owned.address);
        }
    }
    Ok(())
}

/// Labels what has been found, once this instance holds the primary. It returns the primary, unless that is gone.
pub(crate) async fn finish_takeover(pass: &Pass) -> anyhow::Result<Option<Arc<Object>>> {
    confirm_all(pass).await?;
    let (finalizer, has_all) = (&pass.inbox().finalizer, pass.inbox().unconfirmed().is_empty());
    pass.primary.edit(|_, meta| finalizer.end_handover(meta).filter(|_| has_all)).await
}

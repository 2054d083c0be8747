//! Removes what is left of a primary whose deletion nobody saw.

use super::{Estate, Manner, Owned, Removed};
use crate::api::{ApiError, Key};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Whereabouts {
    /// The server said that there is no primary of this name.
    Gone,
    /// There is one, perhaps outside our selector. Whoever reconciles it decides what stays.
    Present,
}

impl Estate {
    /// Asks the server. A cache cannot tell: it lags, and it sees only what is selected.
    pub async fn whereabouts(&self, owner: &Key) -> Result<Whereabouts, ApiError> {
        Ok(self.caches.api.get(&self.kind, owner).await?.map_or(Whereabouts::Gone, |_| Whereabouts::Present))
    }

    /// Whether the sweep keeps `orphans`, which share a gone owner. One lost reference means `--cascade=orphan`.
    pub fn sweep_retains(orphans: &[Owned]) -> bool {
        orphans.iter().any(|orphan| orphan.marker.lost_reference(&orphan.object.meta()))
    }

    /// Removes `orphans`, which were read before their owner was found [`Gone`](Whereabouts::Gone).
    ///
    /// Each write depends on the resourceVersion that was read, so it cannot undo an adoption.
    pub async fn sweep(&self, mut orphans: Vec<Owned>) -> anyhow::Result<()> {
        let manner = Manner { retain: Self::sweep_retains(&orphans), foreground: false };
        // The evidence for retaining goes last, so that it outlasts a crash.
        orphans.sort_by_cached_key(|orphan| orphan.marker.lost_reference(&orphan.object.meta()));
        let mut result = Ok(());
        for orphan in &orphans {
            match self.remove(orphan, manner).await {
                Ok(Removed::Terminating(_)) if orphan.object.deleting => {}
                Ok(_) => drop(self.caches.api.metrics.swept.get_or_create(&[("kind", orphan.kind.qualified())]).inc()),
                Err(error) if manner.retain => return Err(error),
                Err(error) => result = Err(error),
            }
        }
        result
    }
}

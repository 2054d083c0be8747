//! Removes what is left of a primary whose deletion nobody saw.

use super::{Estate, Manner, Owned, Removed};
use crate::{cluster::ApiError, object::Key};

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
        Ok(self.caches.home().get(&self.kind, owner).await?.map_or(Whereabouts::Gone, |_| Whereabouts::Present))
    }

    /// Removes `orphans`, which were read before their owner was found [`Gone`](Whereabouts::Gone).
    ///
    /// Each write depends on the resourceVersion that was read, so it cannot undo an adoption.
    /// With `retain`, all of them are released.
    pub async fn sweep(&self, mut orphans: Vec<Owned>, retain: bool) -> anyhow::Result<()> {
        // The evidence for retaining goes last, so that it outlasts a crash.
        orphans.sort_by_cached_key(Owned::shows_orphaning);
        let mut result = Ok(());
        for orphan in &orphans {
            let manner = Manner { retain: retain || orphan.lost_reference(), foreground: false };
            match self.remove(orphan, manner).await {
                Ok(Removed::Terminating(_)) if orphan.object.deleting => {}
                Ok(_) => {
                    drop(self.caches.settings.metrics.swept.get_or_create(&[("kind", orphan.kind.qualified())]).inc())
                }
                Err(error) if retain => return Err(error),
                Err(error) => result = Err(error),
            }
        }
        result
    }
}

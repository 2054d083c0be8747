//! The objects and external things that are marked for a primary that we do not have.

use super::{Claim, Dependents};
use crate::{object::Key, ownership::Owned};

pub(crate) struct Orphans {
    pub owner: Key,
    pub objects: Vec<Owned>,
    pub things: Vec<(usize, Claim)>,
    /// Whether all are to be kept, as after `--cascade=orphan`.
    pub retain: bool,
}

impl Orphans {
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.things.is_empty()
    }
}

impl Dependents {
    /// These must be read before the server is asked about their owner.
    pub fn orphans_of(&self, owner: &Key) -> Orphans {
        let objects = self.estate.owned_by(owner);
        let retain = objects.iter().any(Owned::shows_orphaning);
        Orphans { owner: owner.clone(), objects, things: self.listed.of(owner), retain }
    }

    /// Removes the orphans of an owner that the server has said is gone.
    pub async fn sweep(&self, Orphans { objects, things, retain, .. }: Orphans) -> anyhow::Result<()> {
        // The objects hold the evidence for retaining, so they go last.
        let things = self.sweep_things(things, retain).await;
        if retain && things.is_err() {
            return things;
        }
        self.estate.sweep(objects, retain).await.and(things)
    }
}

//! Guarantee 1: no dependent is made until the server has acknowledged the finalizer on that very uid.

use anyhow::bail;

use super::{Acknowledged, Dependent, Record, Write};

/// The write that created or adopted a dependent.
pub(super) struct Creation {
    request: String,
    /// The primaries that it may be for, with the finalizers that they had had by then.
    candidates: Acknowledged,
}

impl Creation {
    /// There is no candidate if `owner` has been released, and so did have the finalizer, or if it came and went
    /// before the judge could read it.
    pub fn new(write: &Write, owner: Option<&str>) -> Self {
        let mut candidates = write.acknowledged.clone();
        candidates.retain(|uid, _| owner.is_none_or(|owner| owner == uid));
        Self { request: write.request.clone(), candidates }
    }
}

impl Record {
    /// Runs after every write, since it may take a later one to show that a dependent needed the finalizer.
    pub(super) fn check_creations(&self) -> anyhow::Result<()> {
        for dependent in self.dependents.values().filter(|dependent| self.is_dependent(&dependent.object)) {
            let Some(creation) = dependent.creation.as_ref().filter(|it| !it.candidates.is_empty()) else { continue };
            let was_covered = creation.candidates.values().flatten().any(|name| self.is_our_finalizer(name));
            if !was_covered && self.needs_finalizer(dependent, creation) {
                let primaries = Vec::from_iter(creation.candidates.keys().map(|uid| self.describe(uid))).join(" or ");
                bail!(
                    "guarantee 1 (finalizer first) is broken: `{}` made {} before the server had acknowledged the \
                     finalizer on {primaries}",
                    creation.request,
                    dependent.object.address
                );
            }
        }
        Ok(())
    }

    fn needs_finalizer(&self, dependent: &Dependent, creation: &Creation) -> bool {
        let object = &dependent.object;
        let came_later = creation.candidates.keys().any(|uid| self.primaries[uid].was_given_finalizer);
        match &object.marker {
            // An operator whose dependents are all retained or left to the garbage collector may add no finalizer.
            Some(marker) => came_later || !marker.retain && !object.is_collectable(),
            // A controller without markers may leave an object to the collector, and have a finalizer for other ends.
            None => came_later && (object.owners.is_empty() || dependent.is_torn_down),
        }
    }
}

//! What the side that writes the Leases and the side that does the work tell each other.

use crate::object::Buckets;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Holdings {
    /// The buckets that we mean to keep. Their Leases name us, by a write of ours that was answered.
    pub claimed: Buckets,
    /// Those of them that were claimed before the latest renewal of our own Lease began.
    renewing: Buckets,
    /// Those for which that renewal was answered. Work on them may begin, and work on any other must end.
    ///
    /// A restore that undoes such a claim thus undoes a renewal too, and the next renewal finds that out.
    pub granted: Buckets,
    /// The steward has begun on these and has not finished, so no other replica may have them.
    pub in_use: Buckets,
    /// What we are to have, once that is known.
    pub due: Option<Buckets>,
    pub is_leaving: bool,
}

impl Holdings {
    /// What our own Lease is to list.
    pub fn listed(self) -> Buckets {
        self.claimed | self.in_use
    }

    pub fn begin_renewal(&mut self) -> Self {
        self.renewing = self.claimed;
        *self
    }

    pub fn end_renewal(&mut self) {
        self.granted = self.granted | self.renewing;
    }

    pub fn keep_only(&mut self, buckets: Buckets) {
        for set in [&mut self.claimed, &mut self.renewing, &mut self.granted] {
            *set = *set & buckets;
        }
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
        self.keep_only(Buckets::NONE);
    }
}

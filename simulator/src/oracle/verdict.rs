//! What a check can find: a violation, or a case that a documented limit excuses.

use std::fmt;

use crate::server::Address;

/// What a run is held to. The README numbers the guarantees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// Guarantee 1.
    FinalizerFirst,
    /// Guarantee 2.
    FinalizerLast,
    /// Guarantee 3.
    NoOrphans,
    /// Guarantee 4.
    OnlyOurs,
    /// Guarantee 5, within one process.
    OneThingAtATime,
    /// Guarantee 5, between replicas: only the holder of the Lease sends a write.
    OneLeader,
    /// Guarantee 5, between shards: only the holder of a bucket works on it, and it lets go only when all has ended.
    OneHolder,
    /// Every bucket comes to be held, and the members hold equal numbers.
    BucketsHeld,
    /// Guarantee 6.
    QuietWhenConverged,
    /// Guarantee 7.
    ReadyIsTrue,
    /// What is still desired is not deleted.
    DesiredStays,
    /// What is retained is not deleted.
    RetainedStays,
    /// A generated value changes only on request.
    PasswordStays,
    /// What runs at most once does not start twice.
    RunsOnce,
    /// Every site comes to be ready.
    Converges,
    /// Every site that is deleted comes to be gone.
    NoStuckFinalizer,
    /// Nothing panics, and no process exits but for a lost Lease or a server that is away.
    NoCrash,
    /// The server in memory knows every request.
    Modelled,
}

/// A rule that is broken. The first ends the run.
#[derive(Debug, Clone)]
pub struct Violation {
    #[allow(missing_docs)]
    pub rule: Rule,
    pub(crate) site: Option<Address>,
    pub(crate) text: String,
}

impl Rule {
    pub(crate) fn broken<T>(self, site: Option<&Address>, text: String) -> Result<T, Violation> {
        Err(Violation { rule: self, site: site.cloned(), text })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.text)
    }
}

/// A limit that docs/ownership.md states. Nothing else excuses anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    LostLabels,
    LostMarker,
    LostHolder,
    LateCreate,
    RetentionUnseen,
    LooksOrphaned,
    ForgottenThing,
    LeaseRestored,
    RestoreUnseen,
    RecordRestored,
    Suspended,
}

impl Excuse {
    /// Words by which the limit is found in the docs.
    #[cfg(test)]
    const WORDS: [(Self, &str); 11] = [
        (Self::LostLabels, "An object that loses its labels"),
        (Self::LostMarker, "An object that loses its marker"),
        (Self::LostHolder, "A primary that loses its holder label"),
        (Self::LateCreate, "A create can land after"),
        (Self::RetentionUnseen, "Retention holds once"),
        (Self::LooksOrphaned, "looks like `--cascade=orphan`"),
        (Self::ForgottenThing, "An external thing that the primary's record lacks"),
        (Self::LeaseRestored, "A restore can take the Lease back"),
        (Self::RestoreUnseen, "A process that is suspended throughout a restore"),
        (Self::RecordRestored, "A restore takes a primary's records back"),
        (Self::Suspended, "A process that is suspended past its Lease"),
    ];
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_excuse_is_a_documented_limit() {
        let (_, limits) = include_str!("../../../docs/ownership.md").split_once("## Limits").unwrap();
        let (limits, _) = limits.split_once("\n## ").unwrap();
        for (position, (excuse, words)) in Excuse::WORDS.into_iter().enumerate() {
            assert!(limits.contains(words) && excuse as usize == position, "{excuse:?}");
        }
    }
}

//! What is ours: the marker on dependents, our hold on primaries, removal by marker, and the sweep.

mod estate;
mod hold;
mod identity;
mod marker;
mod primary;
mod removal;
mod sweep;

pub(crate) use self::{
    estate::{Estate, Owned, guard},
    hold::Hold,
    identity::{Identity, ON_DELETE, OWNER_UID},
    marker::{Marker, Owner, Place, Reading},
    primary::Primary,
    removal::{Manner, Removed},
    sweep::Whereabouts,
};

/// How often a write is tried on a fresh read before the conflict counts as a failure.
pub(crate) const CONFLICT_TRIES: usize = 6;

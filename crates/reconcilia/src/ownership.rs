//! What is ours, as a cluster stores it: the marker on dependents, and the finalizer and the inventory on primaries.
//!
//! Everything here reads metadata or computes a patch. Nothing here does I/O.

mod finalizer;
mod identity;
mod inventory;
mod marker;
mod owned;

pub(crate) use self::{
    finalizer::Finalizer,
    identity::{Identity, MANAGED_BY, MARKER, ON_DELETE, OWNER_UID, asks_to_retain},
    inventory::{Inventory, RecordedRun, RecordedThing},
    marker::{Marker, ObjectId, Owner, Reading},
    owned::Owned,
};

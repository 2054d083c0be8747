//! What is ours, as a cluster stores it: the marker on dependents, and the finalizer, the inventory and records on primaries.
//!
//! Everything here reads metadata or computes a patch. Nothing here does I/O.

mod finalizer;
mod identity;
mod inventory;
mod kinds_record;
mod marker;
mod owned;
mod record;

pub use self::record::{Operation, Run, RunState};
pub(crate) use self::{
    finalizer::Finalizer,
    identity::{CLAIM_TEMPLATE, FORMER_OWNER, Identity, MANAGED_BY, MARKER, ON_DELETE, OWNER_UID, asks_to_retain},
    inventory::{Inventory, RecordedRun, RecordedThing},
    kinds_record::KindsRecord,
    marker::{Marker, ObjectId, Owner, Reading},
    owned::Owned,
    record::{GeneratedKeys, HeldValue, IgnoredValues, Ledger, Record, Request, TickRecord},
};

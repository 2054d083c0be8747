//! What is ours, as a cluster stores it: the marker on dependents, and the finalizer, the inventory and records on primaries.
//!
//! Everything here reads metadata or computes a patch. Nothing here does I/O.

mod co_owners;
mod finalizer;
mod identity;
mod installation_record;
mod inventory;
mod marker;
mod owned;
mod owner;
mod record;
mod registration;
mod signing_key;

pub use self::record::{Operation, Run, RunState};
pub(crate) use self::{
    co_owners::MOST_OWNERS,
    finalizer::Finalizer,
    identity::{
        CLAIM_TEMPLATE, FORMER_OWNER, Identity, MANAGED_BY, MARKER, ON_DELETE, OWNER_UID, SHARED_UID, asks_to_retain,
    },
    installation_record::InstallationRecord,
    inventory::{Inventory, RecordedCluster, RecordedRun, RecordedThing},
    marker::{Marker, Reading},
    owned::Owned,
    owner::{ObjectId, Owner},
    record::{GeneratedKeys, HeldValue, IgnoredValues, Ledger, Record, Request, TickRecord},
    registration::{Registrar, Registration},
    signing_key::{Proof, SigningKey},
};

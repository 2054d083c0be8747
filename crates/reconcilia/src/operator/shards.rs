//! Replicas share the primaries through Leases. docs/sharding.md has the protocol.
//!
//! `member`, `barrier` and `balancer` write the Leases, where no handler can hold them up. `steward` starts and stops the
//! work on the controllers' own threads. The two sides meet in `holdings`.

mod assignment;
mod balancer;
mod barrier;
mod holdings;
mod leases;
mod member;
mod replica;
mod roster;
mod steward;
mod wakeups;

pub(super) use self::{
    replica::Replica,
    roster::{Names, Roster},
};

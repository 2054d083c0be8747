//! The checks. They go by who made and changed each object on the server, and believe no marker.

mod commons;
mod convergence;
mod handlers;
mod ledger;
mod safety;
mod shards;
mod state;
mod verdict;
mod wants;

pub use self::{
    commons::{Commons, commons_of, is_commons, released_from},
    convergence::{awaited_request, check_converged, obstacles},
    handlers::Handlers,
    ledger::{Actor, Ledger, LedgerBackup, Sender, made_for},
    safety::{check_commit, check_landing, check_sending},
    shards::{BUCKETS, Purpose, bucket_of},
    state::State,
    verdict::{Excuse, Rule, Violation},
    wants::is_backup,
};

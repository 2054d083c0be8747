//! Runs reconcilia's real runtime through seeded faults, against an API server in memory. docs/simulator.md has the
//! method. This crate is not published, and is no part of the public API.

// Top to bottom. Imports point down.
mod campaign;

mod shrink;

mod run;

mod tally;

mod world;

mod scenario;

mod controllers;

mod users;

mod cluster;

mod faults;

mod oracle;

mod process;

mod workload;

mod link;

mod trace;

pub mod server;

mod time;

pub use self::{
    campaign::Campaign,
    oracle::{Rule, Violation},
    run::Run,
    scenario::{Scenario, Variant},
    shrink::shrink,
    workload::crds,
};

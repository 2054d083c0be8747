//! Runs reconcilers: the queue and its lanes, each primary's state, triggers, passes, timers, daemons and status.
//!
//! Watches turn into work in `triggers`. A `lane` decides what comes next for one name, the `queue` gives it a worker,
//! and `run` hands the job to `pass`, `tick`, `teardown`, `out_of_scope` or `sweep`.

mod backend;
mod blueprint;
mod catch_up;
mod census;
mod conditions;
mod context;
mod controller;
mod daemon_group;
mod daemons;
mod effects;
mod events;
mod handler_writes;
pub(crate) mod inspect;
mod isolation;
mod lane;
mod other_clusters;
mod out_of_scope;
mod outbox;
mod pass;
mod period;
mod primaries;
mod queue;
mod relay;
mod render;
mod retry_budget;
mod run;
mod schedule;
mod settings;
mod shared;
mod state;
mod status;
mod status_edit;
mod sweep;
mod teardown;
mod tick;
mod triggers;
mod typed_status;
mod watches;

pub(crate) use self::{
    backend::Backend,
    blueprint::{Blueprint, Handlers, Written},
    census::take_census,
    conditions::LONGEST_MESSAGE,
    controller::Controller,
    daemon_group::{DaemonGroup, SectionGuard},
    effects::{Condition, Effects},
    events::Severity,
    isolation::Isolation,
    outbox::{Outbox, Wakeup},
    render::render,
    retry_budget::RetryBudget,
    run::run,
    schedule::{RateLimit, Timing},
    settings::{DaemonSpec, Mapper, MixedSource, Settings, Source, TimerSpec},
    shared::Shared,
    status_edit::{RUNTIME_CONDITIONS, StatusEdit, preview},
    typed_status::Readable,
};
pub use self::{
    effects::{Cleanup, Gone},
    period::Period,
    settings::Trigger,
};

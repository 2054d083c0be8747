//! The public, generic API: the `Reconciler` trait, what an author declares with, and what handlers get and return.
//!
//! This layer turns the author's functions into untyped hooks, so that the layers below are compiled only once.

mod builders;
mod context;
mod daemon;
mod declared;
mod erased;
mod fixtures;
mod handler;
mod keys;
mod mixed;
mod outcome;
mod reconciler;
mod setup;
mod sources;
mod stateful;
mod step;
mod timers;
mod workflow;

pub(crate) use self::erased::blueprint;
pub use self::{
    builders::{Setup, Workflow},
    context::Context,
    daemon::{Daemon, Section},
    declared::{Declared, sort},
    fixtures::{Fixtures, Rendered},
    handler::Handler,
    keys::Keys,
    outcome::Outcome,
    reconciler::Reconciler,
    step::Step,
    timers::Timer,
};

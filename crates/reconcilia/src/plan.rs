//! Decides what to do, and does none of it: desired objects, drift, readiness, what to prune, and what a refusal means.
//!
//! Each decision is a pure function from what is desired and what is live to an [`Action`] or a [`ThingAction`].

mod action;
mod desired;
mod fields;
#[cfg(test)]
mod fixtures;
mod plan;
mod progress;
mod readiness;
mod removal;
mod target;
mod thing;

pub use self::desired::{from_yaml, meta};
pub(crate) use self::{
    action::{Action, Operation},
    desired::Desired,
    fields::Fields,
    plan::{Plan, PlannedNode},
    progress::Progress,
    readiness::readiness,
    removal::{DeleteOptions, removal},
    target::{ObjectRules, OnImmutable, Ownership, Target},
    thing::{ThingAction, thing_removal, thing_updates},
};

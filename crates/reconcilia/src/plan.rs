//! Decides what to do, and does none of it: desired objects, drift, readiness, what to prune, and what a refusal means.
//!
//! Each decision is a pure function from what is desired and what is live to an [`Action`] or a [`ThingAction`].

mod action;
mod claim_template;
mod desired;
pub(crate) mod documents;
mod drift;
mod field_set;
mod fields;
mod fight;
#[cfg(test)]
mod fixtures;
mod generated;
pub(crate) mod keyed_run;
mod manifests;
mod nulls;
mod plan;
mod pod_template;
mod pointer;
mod progress;
mod quantity;
mod quirks;
mod readiness;
mod recreation;
mod removal;
mod repair;
mod run;
mod shares;
mod target;
mod thing;
mod update;
mod wave;

#[cfg(feature = "webhooks")]
pub(crate) use self::pointer::{set_at, steps};
pub(crate) use self::{
    action::{Action, Operation, Propagation},
    claim_template::{REQUEST, Set, Size, fit_templates, growth, ignored_values, restore_ignored},
    desired::{Desired, ROTATED},
    drift::{Drift, Undoing, drift},
    fields::Fields,
    fight::Fight,
    generated::Generation,
    manifests::{MOST_KINDS, Manifest, defined_by},
    nulls::{Schema, has_null_fields, to_json_without_nones},
    plan::{Ending, Plan, PlannedNode},
    pod_template::{Input, PODS_OF, PRIMARY, label_pods, named_primary, note_inputs, primary_reference, revision},
    progress::{Progress, Tally},
    readiness::{may_await_consumer, readiness, readiness_of_object},
    recreation::{REFUSED, Refused, deletion, deletion_of_set, put_back, renamed_trial, trial},
    removal::{DeleteOptions, removal},
    run::{has_finished, has_ttl, written_hash},
    target::{ObjectRules, Ownership, Recreate, Shares, Target},
    thing::{ThingAction, thing_removal, thing_updates},
    update::Update,
    wave::{is_container, wave_of},
};
pub use self::{
    desired::{from_yaml, meta},
    manifests::Manifests,
    quantity::quantity_in_bytes,
};

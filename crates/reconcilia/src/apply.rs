//! Carries out what `plan` decides, live or as a dry run: for Kubernetes objects, for external things, and in the sweep.
//!
//! This layer has no type parameters. The author's functions reach it as [`Hook`]s, which get their arguments from an
//! [`Env`] that only the `reconciler` layer can open.

mod activation;
mod admission;
mod applier;
mod brake;
mod claim_removal;
mod claims;
mod declaration;
mod dependents;
mod destination;
mod dry_run;
mod executor;
mod external;
mod finished_jobs;
mod fitting;
mod generated;
mod growth;
mod held;
mod history;
mod hook;
mod inbox;
mod inputs;
mod installation_record;
mod items;
mod keyring;
mod listed;
mod live;
mod managed;
mod marking;
mod mixed;
mod mixed_observer;
mod node_name;
mod node_reads;
mod object;
mod observed;
mod observer;
mod on_demand;
mod operation;
mod output;
mod owned_objects;
mod pass;
mod pods;
mod prepare;
mod primary;
mod prune;
mod recorded_clusters;
mod recorded_kinds;
mod records;
mod recreation;
mod refusal;
mod registry;
mod removal;
mod render;
mod report;
mod retention;
mod run;
mod secrets;
mod stripping;
mod sweep;
mod takeover;
mod targets;
mod teardown;
mod tenant_rights;
mod things;
mod trouble;
mod upkeep;
mod visits;
mod workflow;

pub(crate) use self::{
    applier::Applier,
    declaration::{
        Declaration, Desires, Gate, Generator, Held, Managed, Mixed, Names, NodeSpec, Observed, RunSpec, Sort,
        StepSpec, Steps,
    },
    dependents::Dependents,
    dry_run::{DryRun, Planned, Subject, Verb},
    external::{ExternalNode, Lister},
    hook::{Call, ChangeTest, Env, Hook, StepEnd, Test, call},
    inbox::{Inbox, Subscription},
    keyring::Keyring,
    live::Live,
    node_reads::{read_node, read_pods},
    observer::Observer,
    output::Output,
    owned_objects::OwnedObjects,
    pass::{Notice, Pass},
    prepare::prepare,
    primary::StatusChange,
    records::Recorded,
    registry::Registry,
    render::{Given, Renderer, Rendering},
    secrets::Secrets,
    sweep::{Orphans, OwnerState, find_owner, hand_over, hand_over_all, list_things, sweep},
    takeover::{find_handed_over, finish_takeover},
    teardown::{probe, tear_down},
    trouble::Trouble,
    upkeep::Upkeep,
    visits::Visits,
    workflow::run_workflow,
};
pub use self::{
    external::{Claim, External, Found, ListExternal},
    hook::Check,
    node_name::NodeName,
    report::{NodeState, Report},
};

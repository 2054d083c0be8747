//! An operator as a program: the builder, the command line, manifests, election, sharding, probes and webhooks.

mod binding_keeper;
mod builder;
mod candidate;
mod chart;
mod cli;
mod commands;
mod controllers;
mod crd;
mod definition;
mod election;
mod error;
mod extension;
mod host;
mod lease;
mod lease_runtime;
mod listener;
mod manifests;
mod namespace_teardown;
mod namespaces;
mod options;
mod permissions;
mod probes;
mod rbac;
mod reserved_thread;
mod run;
mod shards;
mod site;
mod teardown_binding;
#[cfg(feature = "webhooks")]
mod webhooks;
mod work;

#[cfg(feature = "webhooks")]
pub use self::webhooks::{Admission, Review, Verdict};
pub use self::{builder::Operator, error::Error, options::Options};

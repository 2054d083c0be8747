//! An operator as a program: the builder, the command line, manifests, election, probes and webhooks.

mod binding_keeper;
mod builder;
mod cli;
mod commands;
mod controllers;
mod crd;
mod definition;
mod election;
mod error;
mod extension;
mod host;
mod listener;
mod manifests;
mod namespace_teardown;
mod namespaces;
mod options;
mod probes;
mod rbac;
mod reserved_thread;
mod run;
mod site;
mod teardown_binding;
#[cfg(feature = "webhooks")]
mod webhooks;

#[cfg(feature = "webhooks")]
pub use self::webhooks::{Admission, Review, Verdict};
pub use self::{builder::Operator, error::Error, options::Options};

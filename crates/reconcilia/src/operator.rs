//! An operator as a program: the builder, the command line, manifests, election, and the server for probes.

mod binding_keeper;
mod builder;
mod cli;
mod commands;
mod controllers;
mod crd;
mod definition;
mod election;
mod error;
mod host;
mod manifests;
mod namespace_teardown;
mod namespaces;
mod options;
mod probes;
mod rbac;
mod reserved_thread;
mod run;
mod teardown_binding;

pub use self::{builder::Operator, error::Error, options::Options};

//! An operator as a program: the builder, the command line, manifests, election, and the server for probes.

mod builder;
mod cli;
mod commands;
mod controllers;
mod crd;
mod definition;
mod election;
mod error;
mod manifests;
mod namespaces;
mod options;
mod probes;
mod rbac;
mod reserved_thread;
mod run;

pub use self::{builder::Operator, error::Error, options::Options};

//! reconcilia's behaviour on a real API server. One binary, so that all tests share one control plane.

mod support;

mod bad_input;
mod blocking;
mod checker;
mod client;
mod commands;
mod daemons;
mod deletion;
mod drift;
mod election;
mod externals;
mod filters;
mod handover;
mod in_flight;
mod judged_writes;
mod kit;
mod manifests;
mod mirror;
mod orphans;
mod passes;
mod postgres_schema;
mod reaper;
mod retention;
mod scope;
mod sidecar;
mod sources;
mod strangers;
mod tenants;
mod timers;
mod webpage;
mod workflows;

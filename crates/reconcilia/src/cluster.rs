//! Talks to clusters: the client, discovery, watches that open on demand, and the caches that they fill.
//!
//! Reads and writes go through a [`Cluster`], so that its caches reflect them at once. Every write needs a [`Permit`].

mod cache;
mod cache_set;
mod change;
mod client;
mod cluster;
mod clusters;
mod collection;
mod connect;
mod denials;
mod discovery;
mod effort;
mod error;
mod health;
mod index;
mod index_entries;
mod limiter;
mod line;
mod page;
mod passed_over;
mod permit;
mod portion;
mod reader;
mod recheck;
mod reflector;
mod request_span;
mod schemas;
mod share;
mod slow_places;
mod store;
mod tenure;
mod timeline;
mod warnings;
mod watch;
mod write;

pub(crate) use self::{
    cache::{Cache, CacheSpec, Content, Reach, Scope},
    cache_set::{CacheSet, IndexSpec, Origin},
    change::{Change, Writer},
    cluster::{Cluster, ClusterSettings},
    clusters::Clusters,
    collection::Query,
    connect::{Dialer, Protocol, Server, connect, find_cluster},
    effort::{Effort, SlowJobs, awaited},
    error::{ApiError, Cause},
    health::Epoch,
    line::{Line, Remote},
    permit::{NOT_LEADER, Permit, Premise, Term},
    portion::Sharing,
    reader::Objects,
    share::Share,
    tenure::Stay,
    timeline::Rewinds,
    warnings::Told,
    write::{Answer, Sender, Write},
};
pub use self::{reader::Reader, watch::Watch};

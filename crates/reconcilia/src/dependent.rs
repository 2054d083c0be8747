//! Dependents: Kubernetes objects, observed objects and external things; drift; readiness.
//!
//! This layer has no type parameters. The author's functions reach it as [`Hook`]s, which get their arguments from
//! an [`Env`] that only the controller can open.

mod desired;
mod external;
mod fields;
mod item;
mod kubernetes;
mod memory;
mod node;
mod observed;
mod orphans;
mod pass;
mod prepare;
mod prune;
mod readiness;
mod report;
mod teardown;

use std::{collections::BTreeSet, sync::Arc};

use anyhow::anyhow;
use reconcilia_workflow::Graph;

pub use self::{
    desired::{from_yaml, meta},
    external::{Claim, External, Found, ListExternal},
    node::Check,
    report::{NodeState, Report},
};
pub(crate) use self::{
    external::{ExternalNode, Listed, Lister},
    memory::Memory,
    node::{Env, Gate, Hook, Managed, NodeSpec, Observed, Sort, Test, call},
    observed::Observer,
    orphans::Orphans,
    pass::{Output, Pass, Planned},
    readiness::readiness,
};
use crate::{object::Kind, ownership::Estate};

/// How many nodes of one primary, and how many items of one node, are at work at once.
const CONCURRENCY: usize = 8;

/// What an author declared for one kind of primary.
#[derive(Default)]
pub(crate) struct Declaration {
    /// Parents come before their children.
    pub nodes: Vec<NodeSpec>,
    /// Kinds that earlier releases made.
    pub former: Vec<Kind>,
    /// Mistakes in the declaration, each with its line.
    pub mistakes: Vec<String>,
}

impl Declaration {
    pub fn managed(&self) -> impl Iterator<Item = &Managed> {
        self.nodes.iter().filter_map(NodeSpec::managed)
    }

    /// Whether something must be removed before the primary may go.
    pub fn needs_finalizer(&self) -> bool {
        !self.kinds_to_record().is_empty() || self.nodes.iter().any(|node| matches!(node.sort, Sort::External(_)))
    }

    pub fn kinds_to_record(&self) -> BTreeSet<String> {
        self.managed().filter(|node| !node.collected).map(|node| node.kind.qualified()).collect()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }
}

/// A declaration, joined to the caches that it needs.
pub(crate) struct Dependents {
    pub declared: Declaration,
    pub estate: Arc<Estate>,
    /// By node.
    pub observers: Vec<Option<Arc<Observer>>>,
    pub listed: Listed,
    graph: Graph,
}

impl Dependents {
    pub fn new(declared: Declaration, mut estate: Estate) -> anyhow::Result<Self> {
        for kind in declared.managed().map(|node| &node.kind).chain(&declared.former) {
            estate.watch(kind);
        }
        let mut graph = Graph::default();
        let mut observers = Vec::new();
        for node in &declared.nodes {
            graph.add(&node.parents);
            observers.push(match &node.sort {
                Sort::Observed(Observed { kind, watch, .. }) => {
                    let cache = watch.open(kind, &estate.caches).map_err(|error| anyhow!("{}: {error}", node.line))?;
                    Some(Arc::new(Observer::new(cache)))
                }
                _ => None,
            });
        }
        Ok(Self { declared, estate: Arc::new(estate), observers, listed: Listed::default(), graph })
    }
}

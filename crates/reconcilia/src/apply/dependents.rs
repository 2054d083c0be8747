//! A declaration, joined to the caches that it needs.

use std::sync::Arc;

use anyhow::anyhow;
use reconcilia_workflow::Graph;

use super::{
    declaration::{Declaration, Observed, Sort},
    external::Lister,
    listed::Listed,
    observer::Observer,
    owned_objects::OwnedObjects,
    pods::Pods,
    stripping::Stripping,
};
use crate::{
    cluster::Cache,
    object::{ClusterId, Key},
    plan::PlannedNode,
};

/// How many nodes of one primary, and how many items of one node, are at work at once.
pub(super) const CONCURRENCY: usize = 8;

pub(crate) struct Dependents {
    pub declared: Declaration,
    pub owned: OwnedObjects,
    /// For each node, its observer if it is an observed one.
    pub observers: Vec<Option<Arc<Observer>>>,
    /// It is there if any node watches its Pods.
    pub pods: Option<Pods>,
    pub listed: Listed,
    pub(super) stripping: Stripping,
    /// Whether the operator's RBAC lets it patch its primaries.
    pub(super) may_write_primaries: bool,
    pub(super) graph: Graph,
    pub(super) planned_nodes: Arc<[PlannedNode]>,
}

impl Dependents {
    pub fn new(declared: Declaration, owned: OwnedObjects, may_write_primaries: bool) -> anyhow::Result<Self> {
        for managed in declared.managed() {
            owned.watch(managed.cluster, &managed.kind);
        }
        for kind in &declared.former {
            owned.watch(ClusterId::HOME, kind);
        }
        let (mut graph, mut observers) = (Graph::default(), Vec::new());
        for node in &declared.nodes {
            graph.add(&node.parents);
            observers.push(match &node.sort {
                Sort::Observed(Observed { kind, watch, .. }) => {
                    let cache = watch.open(kind, &owned.clusters).map_err(|error| anyhow!("{}: {error}", node.line))?;
                    Some(Arc::new(Observer::new(cache)))
                }
                _ => None,
            });
        }
        let planned_nodes = declared.planned();
        let pods = declared.managed().any(|node| node.watches_pods).then(|| Pods::watch(&owned));
        Ok(Self {
            pods,
            declared,
            owned,
            observers,
            listed: Listed::default(),
            stripping: Stripping::default(),
            may_write_primaries,
            graph,
            planned_nodes,
        })
    }

    /// Each node whose things can be listed, with its number.
    pub fn listers(&self) -> impl Iterator<Item = (usize, &Lister)> {
        self.declared.externals().filter_map(|(node, external)| Some((node, external.lister.as_ref()?)))
    }

    /// Whether the server says that it does not have a node's kind.
    pub(super) fn is_unserved(&self, node: usize) -> bool {
        self.cache_of(node).is_some_and(|cache| cache.is_unserved())
    }

    pub(super) fn cache_of(&self, node: usize) -> Option<Arc<Cache>> {
        match self.declared.nodes[node].managed() {
            Some(managed) => self.owned.cache(managed.cluster, &managed.kind),
            None => self.observers[node].as_ref().map(|observer| observer.cache.clone()),
        }
    }

    /// Ends a primary's interest in what it has observed.
    pub fn stop_observing(&self, primary: &Key) {
        self.observers.iter().flatten().for_each(|observer| observer.set_interests(primary, &[]));
    }
}

//! A declaration, joined to the caches that it needs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::anyhow;
use reconcilia_workflow::Graph;

use super::{
    declaration::{Declaration, Names, Observed, Sort},
    external::Lister,
    keyring::Keyring,
    listed::Listed,
    mixed_observer::MixedObserver,
    observer::Observer,
    on_demand::OnDemand,
    owned_objects::OwnedObjects,
    pods::Pods,
    registry::Registry,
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
    /// By the number of each observed node of one kind, and of each other.
    pub observers: BTreeMap<usize, Arc<Observer>>,
    pub mixed_observers: BTreeMap<usize, MixedObserver>,
    /// It is there if any node watches its Pods.
    pub pods: Option<Pods>,
    /// It is there if any node is mixed, or has a kind that is watched only once it is active.
    pub on_demand: Option<OnDemand>,
    /// It is there if any node may write to another cluster.
    pub registry: Option<Registry>,
    pub listed: Listed,
    pub(super) stripping: Stripping,
    /// Whether the operator's RBAC lets it patch its primaries.
    pub(super) may_write_primaries: bool,
    pub(super) graph: Graph,
    pub(super) planned_nodes: Arc<[PlannedNode]>,
}

impl Dependents {
    /// `namespace` is the operator's own.
    pub fn new(
        declared: Declaration,
        mut owned: OwnedObjects,
        may_write_primaries: bool,
        namespace: &str,
    ) -> anyhow::Result<Self> {
        (owned.has_tenants, owned.has_shared) = (declared.has_tenants(), declared.has_shared());
        owned.activated = declared.activated_kinds();
        owned.keyring = declared.needs_key().then(|| Keyring::new(&owned.identity, namespace));
        for managed in declared.managed().filter(|managed| declared.always_makes(&managed.kind)) {
            owned.watch(managed.cluster, &managed.kind);
        }
        for kind in &declared.former {
            owned.watch(ClusterId::HOME, kind);
        }
        let (mut graph, mut observers, mut mixed_observers) = (Graph::default(), BTreeMap::new(), BTreeMap::new());
        for (number, node) in declared.nodes.iter().enumerate() {
            graph.add(&node.parents);
            let Sort::Observed(Observed { names, watch, .. }) = &node.sort else { continue };
            let mistake = |error: String| anyhow!("{}: {error}", node.line);
            if let Names::OfKind { kind, .. } = names {
                observers.insert(number, Arc::new(Observer::new(watch.open(kind, &owned.clusters).map_err(mistake)?)));
            } else {
                watch.check().map_err(mistake)?;
                mixed_observers.insert(number, MixedObserver::new(watch, watch.connect(&owned.clusters)));
            }
        }
        let planned_nodes = declared.planned();
        let pods = declared.managed().any(|node| node.watches_pods).then(|| Pods::watch(&owned));
        Ok(Self {
            pods,
            on_demand: OnDemand::new(&declared, &owned, namespace),
            registry: declared.has_other_clusters().then(|| Registry::new(&owned, namespace)),
            declared,
            owned,
            observers,
            mixed_observers,
            listed: Listed::default(),
            stripping: Stripping::default(),
            may_write_primaries,
            graph,
            planned_nodes,
        })
    }

    /// Every primary that an object or a listed thing is marked for, or that a cluster's Secret lists.
    pub fn owners(&self) -> impl Iterator<Item = Key> + use<> {
        let registered = self.registry.as_ref().map(Registry::listed).into_iter().flatten();
        self.owned.owners().into_iter().chain(self.listed.owners()).chain(registered)
    }

    /// Whether an object in any cluster, or a cluster's Secret, still names a primary.
    pub fn has_traces_of(&self, primary: &Key) -> bool {
        !self.owned.caches_with(primary).is_empty() || self.is_enlisted(primary)
    }

    pub fn is_enlisted(&self, primary: &Key) -> bool {
        self.registry.as_ref().is_some_and(|registry| !registry.listing(primary).is_empty())
    }

    /// Closes the watches on demand that have not been needed for `rest`.
    pub fn close_idle_watches(&self, rest: Duration) {
        self.owned.close_idle(rest, |Cache { cluster, spec, .. }| match *cluster {
            ClusterId::HOME => self.on_demand.as_ref().is_some_and(|it| it.may_have_made(&spec.kind)),
            other => self.registry.as_ref().is_some_and(|it| it.may_have_made(other, &spec.kind)),
        });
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
            None => self.observers.get(&node).map(|observer| observer.cache.clone()),
        }
    }

    /// Those that a node has now. Only an observed one has any.
    pub(super) fn observers_of(&self, node: usize) -> Vec<Arc<Observer>> {
        let mixed = self.mixed_observers.get(&node).into_iter().flat_map(MixedObserver::all);
        mixed.chain(self.observers.get(&node).cloned()).collect()
    }

    /// Ends a primary's interest in what it has observed.
    pub fn stop_observing(&self, primary: &Key) {
        let all = (0..self.declared.nodes.len()).flat_map(|node| self.observers_of(node));
        all.for_each(|observer| observer.set_interests(primary, &[]));
    }
}

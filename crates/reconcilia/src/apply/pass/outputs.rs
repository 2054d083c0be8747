//! What handlers and later nodes read of a node.

use std::{any::TypeId, sync::Arc};

use serde::Serialize;
use serde_json::json;

use super::{Output, Pass};
use crate::{
    cluster::Reach,
    object::{Kind, Object},
    ownership::Owned,
};

impl Pass {
    pub(in crate::apply) fn set_output(&self, node: usize, output: Output) {
        self.results.lock().outputs.insert(node, output);
    }

    /// Takes note of the Secrets of every node, also of those that have not run yet.
    pub(in crate::apply) fn note_all_secrets(&self) {
        for node in (0..self.nodes().len()).filter(|&node| self.nodes()[node].kind().is_some_and(Kind::is_secret)) {
            if let Ok(Output::Objects(kind, secrets)) = self.known_output(node) {
                secrets.iter().for_each(|secret| self.secrets.note(&kind, || secret.value()));
            }
        }
    }

    pub(in crate::apply) fn set_states(&self, node: usize, state: &Option<impl Serialize>) {
        self.set_output(node, Output::States(state.iter().map(|state| json!(state)).collect()));
    }

    /// What a node holds: as this pass left it, or else as the caches show it.
    pub fn output(&self, name: &str, live_type: TypeId) -> anyhow::Result<Output> {
        self.known_output(self.dependents().declared.typed(name, live_type)?)
    }

    /// The Pods that a node's workloads control.
    pub fn pods(&self, name: &str, live_type: TypeId) -> anyhow::Result<Vec<Arc<Object>>> {
        let node = self.dependents().declared.watching_pods(name, live_type)?;
        let (Some(pods), Output::Objects(kind, workloads)) = (&self.dependents().pods, self.known_output(node)?) else {
            return Ok(Vec::new());
        };
        let mut found = Vec::new();
        for workload in workloads {
            self.applier.premise.check_read(&pods.cache, Reach::Namespace(workload.key.namespace()))?;
            found.extend(pods.of(&self.inbox().key, &kind, &workload));
        }
        Ok(found)
    }

    pub(in crate::apply) fn known_output(&self, node: usize) -> anyhow::Result<Output> {
        if let Some(output) = self.results.lock().outputs.get(&node) {
            return Ok(output.clone());
        }
        let name = &*self.nodes()[node].name;
        if let Some(ledger) = self.nodes()[node].ledger() {
            let mut records = ledger.entries(&self.owned().identity, &self.inbox().latest().meta())?;
            return Ok(Output::States(Vec::from_iter(records.remove(name))));
        }
        let (Some(cache), primary) = (self.dependents().cache_of(node), &self.inbox().key) else {
            return Ok(Output::States(Vec::new()));
        };
        let kind = &cache.spec.kind;
        let check = |reach: Reach| self.applier.premise.check_read(&cache, reach);
        if let Some(observer) = &self.dependents().observers[node] {
            observer.last_named(primary).iter().try_for_each(|key| check(Reach::Namespace(key.namespace())))?;
            return Ok(Output::Objects(kind.clone(), observer.last_read(primary)));
        }
        let is_its = |owned: &Owned| owned.marker.node == name && owned.address.kind == *kind;
        let objects: Vec<_> = self.own().into_iter().filter(is_its).map(|it| it.object).collect();
        // A pass has shown where its objects are. Only without one could they be in any namespace.
        if objects.is_empty() || self.inbox().is_ending() {
            check(Reach::PrimaryIn(primary.namespace()))?;
        }
        objects.iter().try_for_each(|object| check(Reach::Namespace(object.key.namespace())))?;
        Ok(Output::Objects(kind.clone(), objects))
    }
}

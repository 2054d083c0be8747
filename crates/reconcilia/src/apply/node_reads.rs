//! Reads what a node holds: as this pass has left it, or else from the caches and the primary's records.

use std::{any::TypeId, sync::Arc};

use super::{
    declaration::{NodeSpec, Sort},
    output::Output,
    pass::Pass,
    recorded_clusters,
};
use crate::{
    cluster::Reach,
    object::{Key, Kind, Object},
    ownership::Owned,
};

/// What a node holds: as this pass left it, or else as the caches show it.
pub(crate) fn read_node(pass: &Pass, name: &str, live_type: TypeId) -> anyhow::Result<Output> {
    known_output(pass, pass.dependents().declared.typed(name, live_type)?)
}

/// The Pods that a node's workloads control.
pub(crate) fn read_pods(pass: &Pass, name: &str, live_type: TypeId) -> anyhow::Result<Vec<Arc<Object>>> {
    let node = pass.dependents().declared.watching_pods(name, live_type)?;
    let (Some(pods), Output::Objects(kind, workloads)) = (&pass.dependents().pods, known_output(pass, node)?) else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    for workload in workloads {
        pass.applier.premise.check_read(&pods.cache, Reach::Namespace(workload.key.namespace()))?;
        found.extend(pods.of(&pass.inbox().key, &kind, &workload));
    }
    Ok(found)
}

pub(super) fn known_output(pass: &Pass, node: usize) -> anyhow::Result<Output> {
    if let Some(output) = pass.output_of_this_pass(node) {
        return output;
    }
    let name = &*pass.nodes()[node].name;
    if let Some(ledger) = pass.nodes()[node].ledger() {
        let mut records = ledger.entries(&pass.owned().identity, &pass.inbox().latest().meta())?;
        return Ok(Output::States(Vec::from_iter(records.remove(name))));
    }
    if pass.nodes()[node].mixed().is_some() {
        let reach = Reach::PrimaryIn(pass.inbox().key.namespace());
        pass.caches().iter().try_for_each(|cache| pass.applier.premise.check_read(cache, reach))?;
        let mut own = pass.own();
        if pass.nodes()[node].cluster().is_some() {
            let clusters = pass.applier.premise.note(recorded_clusters::readable(pass))?;
            own = pass.owned().owned_in(&clusters, &pass.inbox().key, |_| false);
        }
        let its_own = own.into_iter().filter(|it| it.marker.node == name && *it.marker.owner.uid == *pass.inbox().uid);
        return Ok(Output::Mixed(its_own.map(|owned| (owned.address.kind, owned.object)).collect()));
    }
    if let Some(observers) = pass.dependents().mixed_observers.get(&node) {
        let (primary, mut objects) = (&pass.inbox().key, Vec::new());
        for observer in observers.all() {
            let check = |key: &Key| pass.applier.premise.check_read(&observer.cache, Reach::Namespace(key.namespace()));
            observer.last_named(primary).iter().try_for_each(check)?;
            objects.extend(observer.last_read(primary).into_iter().map(|it| (observer.cache.spec.kind.clone(), it)));
        }
        return Ok(Output::Mixed(objects));
    }
    if let Some(managed) = pass.nodes()[node].managed().filter(|managed| pass.owned().activated.contains(&managed.kind))
    {
        pass.applier.premise.note(pass.check_is_found(&managed.kind.qualified()))?;
    }
    let (Some(cache), primary) = (pass.cache_of(node), &pass.inbox().key) else {
        return Ok(Output::States(Vec::new()));
    };
    let kind = &cache.spec.kind;
    let check = |reach: Reach| pass.applier.premise.check_read(&cache, reach);
    if let Some(observer) = pass.dependents().observers.get(&node) {
        observer.last_named(primary).iter().try_for_each(|key| check(Reach::Namespace(key.namespace())))?;
        return Ok(Output::Objects(kind.clone(), observer.last_read(primary)));
    }
    let is_its = |owned: &Owned| owned.marker.node == name && owned.address.kind.is_same(kind);
    // A mixed node may watch the kind at another version too.
    let at_its_version =
        |it: Owned| if it.address.kind == *kind { Some(it.object) } else { cache.get(&it.address.key) };
    let objects: Vec<_> = pass.own().into_iter().filter(is_its).filter_map(at_its_version).collect();
    // A pass has shown where its objects are. Only without one could they be in any namespace.
    if objects.is_empty() || pass.inbox().is_ending() {
        check(Reach::PrimaryIn(primary.namespace()))?;
    }
    objects.iter().try_for_each(|object| check(Reach::Namespace(object.key.namespace())))?;
    Ok(Output::Objects(kind.clone(), objects))
}

/// Takes note of the Secrets of every node, also of those that have not run yet.
pub(super) fn note_all_secrets(pass: &Pass) {
    let may_have_some =
        |spec: &NodeSpec| spec.kind().map_or(matches!(spec.sort, Sort::Mixed(_) | Sort::Observed(_)), Kind::is_secret);
    for node in (0..pass.nodes().len()).filter(|&node| may_have_some(&pass.nodes()[node])) {
        known_output(pass, node).iter().for_each(|output| output.note_secrets(&pass.secrets));
    }
}

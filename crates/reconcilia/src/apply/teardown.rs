//! Removes all of a primary's dependents, children first. It works from markers, so it needs no desired state.

use std::time::Duration;

use super::{
    declaration::Sort,
    dependents::CONCURRENCY,
    hook::Env,
    items::{Item, items},
    mixed::watched_addresses,
    observed::observe,
    pass::Pass,
    prepare::{confirm_all, open_all, prepare},
    prune::prune,
    recorded_clusters,
    removal::{check_nothing_hidden, is_collected, report_unproven},
    report::{NodeState, Report},
    workflow::{Nodes, Purpose, record},
};
use crate::{object::Address, ownership::Owned};

/// Goes as far as it can. The report is ready once nothing is left.
pub(crate) async fn tear_down(pass: &Pass, env: Option<&Env>) -> Report {
    let mut report = Report::default();
    if let Err(error) = begin(pass).await {
        report.fail("markers", pass.failure(&error));
        return report;
    }
    prune(pass, |owned| pass.dependents().declared.remover_of(owned).is_none(), &mut report).await;
    let states = pass.dependents().graph.remove(&Nodes { pass, env }, CONCURRENCY).await;
    record(pass, Purpose::Teardown, states, &mut report);
    if report.is_ready()
        && let Err(error) = check_all_is_visible(pass)
    {
        report.fail("markers", pass.failure(&error));
    }
    if report.is_ready() && is_anything_left(pass) {
        report.set("markers", NodeState::Removing("a dependent changed meanwhile".into()));
        pass.poll_within(Duration::from_millis(50));
    }
    if report.is_ready()
        && let Err(failure) = Box::pin(recorded_clusters::leave_unused(pass)).await
    {
        report.fail("clusters", pass.secrets.scrub_failure(failure));
    }
    report_unproven(pass);
    report.poll = pass.poll();
    report
}

async fn begin(pass: &Pass) -> anyhow::Result<()> {
    pass.applier.permit.check_fresh()?;
    prepare(pass).await?;
    let inbox = pass.inbox();
    if inbox.retains() || inbox.was_deleted_plainly() {
        return Ok(());
    }
    let (is_visible, own) = (pass.check_evidence_is_visible(), pass.own());
    if own.iter().any(Owned::shows_orphaning) {
        inbox.retain_all();
        return prepare(pass).await;
    }
    let has_externals = pass.dependents().declared.externals().next().is_some();
    if has_externals || own.iter().any(|owned| !is_collected(pass, owned)) { is_visible } else { Ok(()) }
}

/// The sweep cannot find a stray, so that is waited for even when the primary is gone.
fn check_all_is_visible(pass: &Pass) -> anyhow::Result<()> {
    let (inbox, owned) = (pass.inbox(), pass.owned());
    pass.caches().iter().try_for_each(|cache| check_nothing_hidden(pass, cache))?;
    let is_stray = |address: &Address| inbox.histories.find(address, |it| it.stray.as_ref().map(drop)).is_some();
    inbox.histories.addresses().into_iter().filter(is_stray).try_for_each(|address| owned.check_current(&address))
}

fn is_anything_left(pass: &Pass) -> bool {
    let is_cached = pass.own().iter().any(|owned| !is_collected(pass, owned));
    // An object leaves its cache a moment before the listener reports it as unconfirmed.
    let caches = pass.seen_clusters().into_iter().flat_map(|cluster| pass.owned().caches_in(cluster));
    caches.for_each(|cache| cache.wait_for_listeners());
    is_cached || pass.inbox().unconfirmed().iter().any(|ticket| pass.check_is_watched(&ticket.address).is_ok())
}

/// Reads the observed objects for the hooks of teardown. With `seek_unlabelled`, it also reports each desired object
/// that the caches lack as unconfirmed, since it may only have lost its labels.
///
/// As in a pass, no function of a node is called unless the conditions of the node and of its ancestors hold. The
/// desired state may well be past computing, so errors are passed over.
pub(crate) async fn probe(pass: &Pass, env: &Env, seek_unlabelled: bool) {
    let _ = open_all(pass).await;
    if !seek_unlabelled && !pass.nodes().iter().any(|node| matches!(node.sort, Sort::Observed(_))) {
        return;
    }
    let nodes = Nodes { pass, env: Some(env) };
    let mut is_wanted = Vec::new();
    for (node, spec) in pass.nodes().iter().enumerate() {
        is_wanted.push(
            spec.parents.iter().all(|&parent| is_wanted[parent])
                && matches!(spec.is_active(env), Ok(true))
                && matches!(nodes.early_exclusion(node), Ok(None))
                && matches!(spec.late_objection(Some(env)).await, Ok(None)),
        );
        match &spec.sort {
            _ if !is_wanted[node] => {}
            Sort::Observed(observed) => drop(observe(pass, node, observed, env).await),
            Sort::Managed(managed) if seek_unlabelled => {
                let items = items(pass, node, managed, env).await.unwrap_or_default();
                let address = |item: &Item| Address::new(managed.cluster, &managed.kind, item.as_ref());
                seek(pass, node, Vec::from_iter(items.iter().map(address))).await;
            }
            Sort::Mixed(mixed) if seek_unlabelled => {
                seek(pass, node, watched_addresses(pass, node, mixed, env).await).await
            }
            _ => {}
        }
    }
}

async fn seek(pass: &Pass, node: usize, desired: Vec<Address>) {
    for address in desired.iter().filter(|address| pass.owned().cached(address).is_none()) {
        pass.inbox().post_unconfirmed(address);
    }
    // A child's condition or desired function may read what is found.
    if pass.nodes().iter().any(|child| child.parents.contains(&node)) {
        let _ = confirm_all(pass).await;
    }
}

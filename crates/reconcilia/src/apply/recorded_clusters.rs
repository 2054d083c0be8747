//! The other clusters that a primary has used: recording one before its first create there, and striking it once it is empty.
//!
//! The Secret lists a primary before the primary records the cluster, and for longer, since a primary can vanish with its record.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, anyhow};

use super::{
    executor::Executor,
    pass::Pass,
    registry::Registry,
    visits::{Visit, Visits},
};
use crate::{
    cluster::{Reach, Remote},
    failure::{Failure, Retry, When},
    object::{Address, ClusterId, Key},
    ownership::{ON_DELETE, RecordedCluster},
    plan::{Progress, Tally},
};

fn writer(pass: &Pass) -> (&dyn Executor, &Key) {
    (&*pass.applier.executor, &pass.inbox().key)
}

fn reach(pass: &Pass) -> Reach<'_> {
    Reach::PrimaryIn(pass.inbox().key.namespace())
}

/// Nobody can mend the record of a primary that is gone, and there the Secrets tell the same.
fn recorded(pass: &Pass) -> anyhow::Result<Vec<RecordedCluster>> {
    let recorded = pass.inventory().clusters().map(<[_]>::to_vec);
    if pass.inbox().is_gone() { Ok(recorded.unwrap_or_default()) } else { recorded.map_err(Retry::never) }
}

/// Watches them until the job ends. One that does not answer holds up only what depends on seeing it.
pub(super) async fn visit_all(pass: &Pass) -> anyhow::Result<()> {
    let Some(registry) = pass.dependents().registry.as_ref().filter(|_| pass.visits().is_none()) else { return Ok(()) };
    let (key, recorded) = (&pass.inbox().key, recorded(pass)?);
    // A Secret that has been replaced has lost its list and its finalizer.
    for cluster in recorded.iter().filter(|it| registry.secrets.get(&registry.secret(key, &it.secret)).is_some()) {
        if !pass.inbox().is_gone()
            && let Err(error) = Box::pin(registry.enlist(pass.owned(), writer(pass), cluster)).await
        {
            pass.notify("SecretNotHeld", &pass.failure(&error).message);
        }
    }
    let visits = Box::pin(Visits::begin((registry, pass.owned()), key, &recorded)).await?;
    pass.edit_visits(|none| *none = visits);
    Ok(())
}

/// The cluster that a node is to write to.
pub(super) async fn enter(pass: &Pass, secret: &str) -> Result<Remote, Failure> {
    let visit = match pass.visits().unwrap_or_default().0.remove(secret) {
        Some(visit) => visit,
        None => {
            let registry = pass.dependents().registry.as_ref().context("no node declares a cluster")?;
            let key = registry.secret(&pass.inbox().key, secret);
            let in_use = Some(registry.registration(&key)).filter(|it| !it.primaries.is_empty()).map(|it| it.id);
            let visit =
                Visit::begin((registry, pass.owned()), &key, in_use.as_deref(), &BTreeSet::new(), reach(pass)).await;
            pass.edit_visits(|visits| visits.0.entry(secret.into()).or_insert(visit.map(Arc::new)).clone())
        }
    };
    visit.map(|visit| visit.remote.clone())
}

pub(super) async fn record(pass: &Pass, cluster: &RecordedCluster) -> anyhow::Result<()> {
    let Some(registry) = pass.dependents().registry.as_ref().filter(|_| !cluster.kinds.is_empty()) else {
        return Ok(());
    };
    registry.enlist(pass.owned(), writer(pass), cluster).await?;
    let stored = pass.primary.edit_inventory(&pass.owned().identity, |it| it.record_cluster(cluster));
    stored.await?.map(drop).ok_or_else(|| Retry::stale("the primary is gone"))
}

/// The connections that were last good for the primary's clusters, for a job that only reads.
pub(super) fn readable(pass: &Pass) -> anyhow::Result<Vec<ClusterId>> {
    let (Some(registry), mut clusters) = (&pass.dependents().registry, vec![ClusterId::HOME]) else {
        return Ok(vec![ClusterId::HOME]);
    };
    for RecordedCluster { secret, id, kinds } in recorded(pass)? {
        let line = registry.line(&registry.secret(&pass.inbox().key, &secret)).filter(|line| !line.has_failed());
        let remote = line.and_then(|line| line.remote()).filter(|remote| remote.id == id);
        let cluster = remote.with_context(|| format!("cluster {secret} is unreachable"))?.cluster;
        check_current(pass, cluster, &kinds)?;
        clusters.push(cluster);
    }
    Ok(clusters)
}

fn check_current(pass: &Pass, cluster: ClusterId, kinds: &BTreeSet<String>) -> anyhow::Result<()> {
    let caches = pass.owned().caches_in(cluster);
    caches
        .iter()
        .filter(|it| kinds.contains(&it.spec.kind.qualified()))
        .try_for_each(|it| it.check_current(reach(pass)))
}

/// Fails if a cluster may hide a dependent that has to go.
///
/// A primary that is gone has no finalizer to keep and may have a namesake waiting, so there the sweep removes the rest.
pub(super) fn check_all_are_seen(pass: &Pass) -> anyhow::Result<()> {
    if pass.inbox().is_gone() || pass.inbox().retains() {
        return Ok(());
    }
    pass.visits().unwrap_or_default().check_all_are_seen().map_err(|why| with_way_out(Failure::of(&why)))
}

fn with_way_out(Failure { message, when }: Failure) -> anyhow::Error {
    let message = format!("{message}; mend that, or give up what is there by the annotation {ON_DELETE}: retain");
    Failure { message, when }.into_error()
}

/// Strikes the clusters, and their kinds, of which nothing is claimed or left. Every node must have had its say.
pub(super) async fn leave_unused(pass: &Pass) -> Result<Progress, Failure> {
    let Some(registry) = &pass.dependents().registry else { return Ok(check_none_is_recorded(pass)?) };
    let mut on_record = recorded(pass)?;
    on_record.extend(registry.listing(&pass.inbox().key));
    let mut tally = Tally::default();
    for (secret, visit) in pass.visits().unwrap_or_default().0 {
        let Some(cluster) = on_record.iter().find(|cluster| cluster.secret == secret) else { continue };
        let is_claimed = visit.as_ref().is_ok_and(|it| !pass.plan().claimed_kinds(it.remote.cluster).is_empty());
        let left = match visit.and_then(|visit| visit.blind.clone().map_or(Ok(visit), Err)) {
            Ok(visit) => leave_if_empty(pass, registry, cluster, &visit.remote).await,
            Err(why) if is_claimed => Err(why.into_error()),
            Err(why) => abandon(pass, registry, cluster, why).await,
        };
        tally.add(left.map(|()| Progress::Done));
    }
    tally.sum()
}

fn check_none_is_recorded(pass: &Pass) -> anyhow::Result<Progress> {
    match recorded(pass)?.first().filter(|_| !pass.inbox().is_gone() && !pass.inbox().retains()) {
        Some(RecordedCluster { secret, .. }) => Err(Retry::never(anyhow!(
            "an earlier release made dependents in cluster {secret}; keep a node with `in_cluster`"
        ))),
        None => Ok(Progress::Done),
    }
}

async fn leave_if_empty(
    pass: &Pass,
    registry: &Registry,
    cluster: &RecordedCluster,
    remote: &Remote,
) -> anyhow::Result<()> {
    let mut in_use = pass.plan().claimed_kinds(remote.cluster);
    if !in_use.is_empty() && cluster.kinds.is_subset(&in_use) || !pass.applier.executor.takes_effect() {
        return Ok(());
    }
    pass.applier.permit.check_fresh()?;
    check_current(pass, remote.cluster, &cluster.kinds)?;
    let is_elsewhere = |address: &Address| address.cluster != remote.cluster;
    // A claim through another Secret counts once the record leads there. One at home counts once the marker says so.
    let aliases =
        Vec::from_iter(recorded(pass)?.into_iter().filter(|it| it.id == cluster.id && it.secret != cluster.secret));
    let has_moved = |address: &Address| {
        pass.is_claimed(address) && aliases.iter().any(|alias| alias.kinds.contains(&address.kind.qualified()))
    };
    let left = pass.owned_except(|address| is_elsewhere(address) || has_moved(address));
    // An object leaves its cache a moment before the listener reports it as unconfirmed.
    pass.owned().caches_in(remote.cluster).iter().for_each(|cache| cache.wait_for_listeners());
    let unconfirmed =
        pass.inbox().unconfirmed().into_iter().map(|ticket| ticket.address).filter(|it| !is_elsewhere(it));
    in_use.extend(left.into_iter().map(|owned| owned.address).chain(unconfirmed).map(|it| it.kind.qualified()));
    if cluster.kinds.is_subset(&in_use) && !in_use.is_empty() {
        return Ok(());
    }
    registry.check_still(pass.owned(), &registry.secret(&pass.inbox().key, &cluster.secret), remote).await?;
    narrow(pass, registry, cluster, &in_use).await
}

/// Gives up a cluster that cannot be seen, if the primary retains what is there.
async fn abandon(pass: &Pass, registry: &Registry, cluster: &RecordedCluster, why: Failure) -> anyhow::Result<()> {
    let inbox = pass.inbox();
    if !inbox.retains() || why.when == When::Stale {
        return if inbox.is_gone() && !inbox.retains() { Ok(()) } else { Err(with_way_out(why)) };
    }
    if !pass.applier.executor.takes_effect() {
        return Ok(());
    }
    registry.record_retention(pass.owned(), writer(pass), (&inbox.uid, &cluster.id)).await?;
    narrow(pass, registry, cluster, &BTreeSet::new()).await?;
    pass.notify("ClusterAbandoned", &format!("{}; what is there is retained", why.message));
    Ok(())
}

/// Keeps only `kinds` on record. With none, the Secret no longer lists the primary.
async fn narrow(
    pass: &Pass,
    registry: &Registry,
    cluster: &RecordedCluster,
    kinds: &BTreeSet<String>,
) -> anyhow::Result<()> {
    let stored =
        pass.primary.edit_inventory(&pass.owned().identity, |it| it.narrow_cluster(&cluster.secret, kinds)).await?;
    if kinds.is_empty() && (stored.is_some() || pass.inbox().is_gone()) {
        registry.strike(pass.owned(), writer(pass), &cluster.secret).await?;
    }
    Ok(())
}

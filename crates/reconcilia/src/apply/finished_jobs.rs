//! Records on the primary that a Job has finished, so that it runs once for each desired state.

use std::sync::Arc;

use super::{declaration::NodeSpec, pass::Pass};
use crate::{
    failure::shorten,
    object::{Address, ClusterId, Kind, Object},
    ownership::{Inventory, RecordedRun},
    plan::{Progress, Target, has_finished, has_ttl, written_hash},
};

/// The recorded run for the desired state.
pub(super) fn finished_run(pass: &Pass, target: &Target) -> anyhow::Result<Option<RecordedRun>> {
    let cluster = pass.id_of(target.address.cluster);
    let is_it = |run: &&RecordedRun| run.is_at(cluster.as_deref(), &target.address.key) && run.hash == target.hash();
    Ok(pass.inventory().runs()?.iter().find(is_it).cloned())
}

/// Records the result of a Job of ours if it has one, and returns whether the Job may go now.
///
/// A Job that had finished before this process saw it, and that no TTL removes, is recorded only when it `is_going`.
/// An upgrade therefore does not write to its primary.
pub(super) async fn record(
    pass: &Pass,
    node: &NodeSpec,
    target: &Target<'_>,
    job: &Arc<Object>,
    is_going: bool,
) -> anyhow::Result<bool> {
    let (address, value, histories) = (&target.address, job.value(), &pass.inbox().histories);
    let Some(hash) = written_hash(&value).filter(|_| has_finished(&address.kind, &value)) else {
        histories.edit(address, |history| history.was_running = true);
        return Ok(false);
    };
    let cluster = pass.id_of(address.cluster);
    let earlier = pass.inventory().runs()?.iter().find(|run| run.is_at(cluster.as_deref(), &address.key)).cloned();
    let is_needed = is_going
        || hash != target.hash()
        || has_ttl(&value)
        || has_ttl(&target.desired.body)
        || histories.find(address, |history| Some(history.was_running)) == Some(true)
        || earlier.is_some();
    if !is_needed {
        return Ok(false);
    }
    let failure = match node.readiness_of(&address.kind, job) {
        Ok(Progress::Done) => None,
        Ok(Progress::Waiting(why)) => Some(pass.secrets.scrub(why)),
        Err(error) => Some(pass.failure(&error).message),
    };
    let run = RecordedRun {
        namespace: address.key.namespace().unwrap_or_default().into(),
        name: address.key.name().into(),
        uid: job.uid.to_string(),
        // An update changes the hash of a Job that has finished, but does not run it.
        hash: earlier.filter(|run| *run.uid == *job.uid).map_or(hash.into(), |run| run.hash),
        failure: failure.map(|failure| shorten(&failure, 200)),
        cluster,
    };
    pass.primary.edit_inventory(target.identity, |inventory| inventory.record_run(&run)).await?;
    Ok(pass.inventory().runs()?.contains(&run))
}

/// Forgets the runs of Jobs that are no longer desired.
pub(super) async fn forget(pass: &Pass, is_dropped: impl Fn(&Address) -> bool) -> anyhow::Result<()> {
    let (jobs, is_run) = (Kind::jobs(), |node: &NodeSpec| node.managed().is_some_and(|managed| managed.is_run()));
    if !pass.nodes().iter().any(|node| !is_run(node) && node.makes().is_some_and(|makes| makes.allows_kind(&jobs))) {
        return Ok(());
    }
    let is_kept = |run: &RecordedRun| {
        let clusters = run.cluster.as_ref().map_or(vec![ClusterId::HOME], |id| pass.clusters_of(id));
        clusters.into_iter().chain([ClusterId::UNKNOWN]).any(|it| !is_dropped(&Address::new(it, &jobs, &run.key())))
    };
    pass.primary
        .edit_inventory(&pass.owned().identity, |inventory: &mut Inventory| inventory.retain_runs(is_kept))
        .await?;
    Ok(())
}

//! The watches of mixed nodes, and of nodes with `active_when`. One opens when its kind is first used, and closes once it shows nothing of ours.
//!
//! The sweep sees only what is watched. So a survey opens, for a moment, each kind that the installation may have made.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    declaration::Declaration,
    executor::Executor,
    installation_record,
    owned_objects::{Hold, OwnedObjects},
};
use crate::{
    cluster::{ApiError, Cache, Reach, Rewinds, awaited},
    failure::Retry,
    object::{Allowance, Buckets, ClusterId, Key, Kind, Namespaces},
    ownership::InstallationRecord,
};

/// How long a job waits for a list before it starts over.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// No watch tells when somebody else installs a CRD.
pub(super) const UNSERVED_RETRY: Duration = Duration::from_secs(10);

/// What a survey is good for.
#[derive(Clone, PartialEq)]
struct Coverage {
    buckets: Buckets,
    namespaces: Namespaces,
    rewinds: Rewinds,
}

impl Coverage {
    fn of(owned: &OwnedObjects) -> Self {
        let (buckets, home) = (owned.clusters.settings.share.served.get(), owned.clusters.home());
        Self { buckets, namespaces: home.watched(), rewinds: home.rewinds() }
    }
}

#[derive(Clone)]
struct Survey {
    coverage: Coverage,
    /// The kinds of which the server has not said whether it serves them.
    unfound: BTreeSet<String>,
}

pub(crate) struct OnDemand {
    /// What all these nodes together may make.
    pub allowance: Allowance,
    /// The kinds that the allowances of mixed nodes name. They need no record.
    presumed: BTreeSet<String>,
    record: Option<InstallationRecord>,
    /// What the record had when it was last read or written. No other lock is taken under this one.
    recorded: Mutex<BTreeSet<String>>,
    /// This is held while the record is read or written.
    recording: tokio::sync::Mutex<()>,
    /// No other lock is taken under this one.
    surveyed: Mutex<Option<Survey>>,
}

impl OnDemand {
    /// `namespace` is the operator's own.
    pub(super) fn new(declared: &Declaration, owned: &OwnedObjects, namespace: &str) -> Option<Self> {
        let (mixed, activated) = (declared.mixed_allowance(), declared.activated_kinds());
        let presumed = mixed.iter().flat_map(|it| it.kinds().unwrap_or_default()).map(Kind::qualified).collect();
        let activated = (!activated.is_empty()).then(|| Allowance::only(activated));
        let record = || InstallationRecord::of_kinds(&owned.identity, namespace, &owned.primary_kind);
        Some(Self {
            allowance: mixed.into_iter().chain(activated).reduce(|all, one| all.union(&one))?,
            presumed,
            record: declared.needs_record_of_kinds().then(record),
            recorded: Mutex::default(),
            recording: Default::default(),
            surveyed: Mutex::default(),
        })
    }

    /// Whether the installation may have objects of a kind. A kind that could never be watched is never recorded.
    pub(super) fn may_have_made(&self, kind: &Kind) -> bool {
        let kind = kind.qualified();
        self.record.is_none() || self.presumed.contains(&kind) || self.recorded.lock().contains(&kind)
    }

    /// Adds kinds to the installation's record. It trusts what it last saw of that, unless it is `in_doubt`.
    pub(super) async fn record(
        &self,
        owned: &OwnedObjects,
        writer: (&dyn Executor, &Key),
        kinds: &BTreeSet<String>,
        in_doubt: bool,
    ) -> anyhow::Result<()> {
        let is_needed = || writer.0.takes_effect() && (in_doubt || !kinds.is_subset(&self.recorded.lock()));
        let Some(record) = self.record.as_ref().filter(|_| is_needed()) else { return Ok(()) };
        let _alone = self.recording.lock().await;
        let stored = installation_record::add(owned, writer, record, kinds).await?;
        *self.recorded.lock() = stored;
        Ok(())
    }

    /// Whether the last survey has missed a kind, or a bucket or a namespace has come since, or a restore.
    pub fn needs_survey(&self, owned: &OwnedObjects) -> bool {
        let coverage = Coverage::of(owned);
        self.surveyed.lock().as_ref().is_none_or(|last| last.coverage != coverage || !last.unfound.is_empty())
    }

    /// Fails if something that is marked for `owner` may be of a kind that has not been looked at.
    pub(super) fn check_surveyed(&self, owned: &OwnedObjects, owner: &Key) -> anyhow::Result<()> {
        let rewinds = owned.clusters.home().rewinds();
        let covers = |it: &Coverage| {
            it.buckets.cover(owner) && it.namespaces.contain(owner.namespace()) && it.rewinds == rewinds
        };
        let is_covered =
            self.surveyed.lock().as_ref().is_some_and(|last| covers(&last.coverage) && last.unfound.is_empty());
        if is_covered { Ok(()) } else { Err(Retry::stale("not every kind has been looked at")) }
    }

    /// Watches each kind that the installation may have made. Unless it is to begin `afresh`, it only completes the last
    /// survey if that still holds.
    pub async fn survey(&self, owned: &OwnedObjects, afresh: bool) -> anyhow::Result<()> {
        self.surveyed.lock().take_if(|_| afresh);
        let (coverage, mut kinds) = (Coverage::of(owned), self.read_kinds(owned).await?);
        if let Some(last) = self.surveyed.lock().as_ref().filter(|last| last.coverage == coverage) {
            kinds = &kinds & &last.unfound;
        }
        let failures = open_each(owned, ClusterId::HOME, &kinds).await;
        *self.surveyed.lock() = Some(Survey { coverage, unfound: failures.keys().cloned().collect() });
        failures.into_values().next().map_or(Ok(()), |error| Err(error.into()))
    }

    async fn read_kinds(&self, owned: &OwnedObjects) -> anyhow::Result<BTreeSet<String>> {
        let Some(record) = &self.record else { return Ok(self.presumed.clone()) };
        let _alone = self.recording.lock().await;
        let kinds = installation_record::read(owned, record).await?;
        self.recorded.lock().clone_from(&kinds);
        Ok(&kinds | &self.presumed)
    }

    /// The kinds in use that the record lacks, as after its deletion or a takeover from another instance.
    pub fn unrecorded(&self, owned: &OwnedObjects) -> BTreeSet<String> {
        let in_use = self.record.as_ref().map(|_| owned.kinds_in_use()).unwrap_or_default();
        &in_use - &self.recorded.lock()
    }

    /// The same for a command, which does not know the operator's namespace. `more` are those that primaries record.
    pub async fn survey_from_afar(
        &self,
        owned: &OwnedObjects,
        namespace: Option<&str>,
        mut more: BTreeSet<String>,
    ) -> anyhow::Result<()> {
        self.survey(owned, true).await?;
        if let Some(record) = &self.record {
            more.extend(installation_record::read_from_afar(owned, record, namespace).await?);
        }
        self.recorded.lock().extend(more.iter().cloned());
        self.watch(owned, more).await
    }

    /// Watches those of these kinds that a mixed node may make.
    pub async fn watch(&self, owned: &OwnedObjects, mut kinds: BTreeSet<String>) -> anyhow::Result<()> {
        kinds.retain(|kind| self.allowance.allows_qualified(kind));
        open_each(owned, ClusterId::HOME, &kinds).await.into_values().next().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Follows a kind whose version is no longer served. The failing watch has said what is wrong.
    pub async fn reopen_stuck(&self, owned: &OwnedObjects) {
        open_each(owned, ClusterId::HOME, &stuck(owned, ClusterId::HOME, |kind| self.may_have_made(kind))).await;
    }
}

/// The kinds whose watches fail although they may hide something.
pub(super) fn stuck(owned: &OwnedObjects, cluster: ClusterId, may_hide: impl Fn(&Kind) -> bool) -> BTreeSet<String> {
    let is_stuck = |cache: &Arc<Cache>| {
        cache.spec.is_on_demand && !cache.problems().is_empty() && !cache.is_unserved() && may_hide(&cache.spec.kind)
    };
    owned.caches_in(cluster).into_iter().filter(is_stuck).map(|cache| cache.spec.kind.qualified()).collect()
}

/// Watches a kind such as `Deployment.apps` at any version. `None` means that the server said it serves none.
pub(super) async fn open(owned: &OwnedObjects, cluster: ClusterId, qualified: &str) -> Result<Option<Hold>, ApiError> {
    let kind = match owned.served(cluster, |kind| kind.qualified() == qualified) {
        None => owned.clusters.get(cluster).discover(qualified).await?,
        known => known,
    };
    let declared = owned.activated.iter().find(|it| cluster == ClusterId::HOME && it.qualified() == qualified);
    let hold = kind.map(|kind| owned.watch_on_demand(cluster, declared.unwrap_or(&kind)));
    hold.iter().filter(|hold| hold.cache.is_unserved()).for_each(|hold| hold.cache.retry_now());
    Ok(hold)
}

/// Returns why each has failed that has.
pub(super) async fn open_each(
    owned: &OwnedObjects,
    cluster: ClusterId,
    kinds: &BTreeSet<String>,
) -> BTreeMap<String, ApiError> {
    let opened = join_all(kinds.iter().map(|kind| open(owned, cluster, kind))).await;
    kinds.iter().zip(opened).filter_map(|(kind, opened)| Some((kind.clone(), opened.err()?))).collect()
}

/// Gives the watch of a kind that the server is known to serve a moment to work, or to fail.
pub(super) async fn await_watch(owned: &OwnedObjects, cache: &Cache, reach: Reach<'_>) -> anyhow::Result<()> {
    if cache.is_unserved() {
        cache.retry_now();
    }
    let answer = owned.clusters.until(|| !cache.is_unserved() && cache.is_proven(reach));
    let _ = awaited(timeout(PATIENCE, answer), || {}).await;
    if cache.is_proven(reach) {
        Ok(())
    } else {
        Err(Retry::stale(format!("{} is not watched yet", cache.spec.kind.resource())))
    }
}

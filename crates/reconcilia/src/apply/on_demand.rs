//! The watches of mixed nodes. One opens when its kind is first used, and closes once it shows nothing of ours.
//!
//! The sweep sees only what is watched. So a survey opens, for a moment, each kind that the installation may have made.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::bail;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    executor::Executor,
    owned_objects::{Hold, OwnedObjects},
};
use crate::{
    cluster::{ApiError, Cache, Query, Reach, Rewinds, Write},
    failure::Retry,
    object::{Address, Allowance, Buckets, ClusterId, Key, Kind},
    ownership::KindsRecord,
};

/// How long a job waits for a list before it starts over.
const PATIENCE: Duration = Duration::from_secs(5);

/// No watch tells when somebody else installs a CRD.
pub(super) const UNSERVED_RETRY: Duration = Duration::from_secs(10);

/// The primaries whose kinds a survey has covered, and how often the cluster had gone back in time by then.
type Coverage = (Buckets, Rewinds);

pub(crate) struct OnDemand {
    /// What all the mixed nodes together may make.
    pub allowance: Allowance,
    /// An allowance that names its kinds needs none.
    record: Option<KindsRecord>,
    /// What the record had when it was last read or written. No other lock is taken under this one.
    recorded: Mutex<BTreeSet<String>>,
    /// This is held while the record is read or written.
    recording: tokio::sync::Mutex<()>,
    /// No other lock is taken under this one.
    surveyed: Mutex<Option<Coverage>>,
}

impl OnDemand {
    /// `namespace` is the operator's own.
    pub(super) fn new(allowance: Allowance, owned: &OwnedObjects, namespace: &str) -> Self {
        let needs_record = allowance.kinds().is_none();
        Self {
            allowance,
            record: needs_record.then(|| KindsRecord::new(&owned.identity, namespace, &owned.primary_kind)),
            recorded: Mutex::default(),
            recording: Default::default(),
            surveyed: Mutex::default(),
        }
    }

    /// Whether the installation may have objects of a kind. A kind that could never be watched is never recorded.
    pub(super) fn may_have_made(&self, kind: &Kind) -> bool {
        self.record.is_none() || self.recorded.lock().contains(&kind.qualified())
    }

    /// Adds kinds to the installation's record. It trusts what it last saw of that, unless it is `in_doubt`.
    pub(super) async fn record(
        &self,
        owned: &OwnedObjects,
        (executor, lane): (&dyn Executor, &Key),
        kinds: &BTreeSet<String>,
        in_doubt: bool,
    ) -> anyhow::Result<()> {
        let is_needed = || executor.takes_effect() && (in_doubt || !kinds.is_subset(&self.recorded.lock()));
        let Some(record) = self.record.as_ref().filter(|_| is_needed()) else { return Ok(()) };
        let _alone = self.recording.lock().await;
        let address = Address::new(ClusterId::HOME, &Kind::config_maps(), &record.key);
        let manager = owned.identity.manager_for("kinds");
        // Each conflict means that another replica has had its turn.
        for _ in 0..32 {
            let live = owned.clusters.home().get(&address.kind, &address.key).await?;
            let mut stored = live.as_ref().map(|live| record.read(live)).transpose()?.unwrap_or_default();
            if !kinds.is_subset(&stored) {
                let mut body = record.body(&(&stored | kinds));
                live.iter().for_each(|live| live.guard(&mut body, &live.meta()));
                let write = if live.is_some() { Write::Merge(&body) } else { Write::Create(&body) };
                let written = match executor.write(lane, &address, &manager, write).await {
                    Err(error) if error.is_outdated() => continue,
                    answer => answer?.stored(),
                };
                stored = written.map(|written| record.read(&written)).transpose()?.unwrap_or_default();
            }
            if !kinds.is_subset(&stored) {
                bail!("the server did not keep our data in {address}; does a webhook or a policy undo that?");
            }
            *self.recorded.lock() = stored;
            return Ok(());
        }
        bail!("cannot write {address}: it keeps changing")
    }

    fn coverage(owned: &OwnedObjects) -> Coverage {
        (owned.clusters.settings.share.served.get(), owned.clusters.home().rewinds())
    }

    /// Whether a bucket has come, or the cluster has gone back in time, since the last survey that was whole.
    pub fn needs_survey(&self, owned: &OwnedObjects) -> bool {
        *self.surveyed.lock() != Some(Self::coverage(owned))
    }

    /// Fails if something that is marked for `owner` may be of a kind that has not been looked at.
    pub(super) fn check_surveyed(&self, owned: &OwnedObjects, owner: &Key) -> anyhow::Result<()> {
        let rewinds = owned.clusters.home().rewinds();
        let is_covered = self.surveyed.lock().is_some_and(|(buckets, then)| buckets.cover(owner) && then == rewinds);
        if is_covered { Ok(()) } else { Err(Retry::stale("not every kind has been looked at")) }
    }

    /// Watches each kind that the installation may have made.
    pub async fn survey(&self, owned: &OwnedObjects) -> anyhow::Result<()> {
        let coverage = Self::coverage(owned);
        let kinds = match &self.record {
            None => self.allowance.kinds().unwrap_or_default().iter().map(Kind::qualified).collect(),
            Some(record) => {
                let _alone = self.recording.lock().await;
                let live = owned.clusters.home().get(&Kind::config_maps(), &record.key).await?;
                let kinds = live.map(|live| record.read(&live)).transpose()?.unwrap_or_default();
                self.recorded.lock().clone_from(&kinds);
                kinds
            }
        };
        open_all(owned, &kinds).await?;
        *self.surveyed.lock() = Some(coverage);
        Ok(())
    }

    /// The same for a command, which does not know the operator's namespace. `more` are those that primaries record.
    pub async fn survey_from_afar(
        &self,
        owned: &OwnedObjects,
        namespace: Option<&str>,
        mut more: BTreeSet<String>,
    ) -> anyhow::Result<()> {
        self.survey(owned).await?;
        if let Some(record) = &self.record {
            let query = Query { labels: record.selector().to_string(), ..Query::new(&Kind::config_maps(), namespace) };
            let found = match owned.clusters.home().list(&query).await {
                // Then this is the operator's own account, whose namespace the survey has looked in.
                Err(error) if error.code() == Some(403) => Vec::new(),
                found => found?,
            };
            found.iter().try_for_each(|live| record.read(live).map(|kinds| more.extend(kinds)))?;
        }
        more.retain(|kind| self.allowance.allows_qualified(kind));
        open_all(owned, &more).await?;
        self.recorded.lock().extend(more);
        Ok(())
    }

    /// Closes the watches that have not been needed for `rest`, and follows a kind whose version is no longer served.
    pub async fn tidy(&self, owned: &OwnedObjects, rest: Duration) {
        let is_stuck = |cache: &Arc<Cache>| {
            cache.spec.is_on_demand
                && !cache.problems().is_empty()
                && !cache.is_unserved()
                && self.may_have_made(&cache.spec.kind)
        };
        let stuck = owned.caches().into_iter().filter(is_stuck).map(|cache| cache.spec.kind.qualified()).collect();
        // The failing watch has said what is wrong.
        let _ = open_all(owned, &stuck).await;
        let mut working = owned.caches();
        working.retain(|cache| cache.is_current(Reach::ALL) && !cache.is_unserved());
        owned.close_idle(rest, |cache, shows_any| match cache.is_current(Reach::ALL) {
            true => !shows_any,
            false if working.iter().any(|other| other.spec.kind.is_same(&cache.spec.kind)) => {
                !cache.problems().is_empty()
            }
            false => !shows_any && !self.may_have_made(&cache.spec.kind),
        });
    }
}

/// Watches a kind such as `Deployment.apps` at any version. `None` means that the server said it serves none.
pub(super) async fn open(owned: &OwnedObjects, qualified: &str) -> Result<Option<Hold>, ApiError> {
    let kind = match owned.served(ClusterId::HOME, |kind| kind.qualified() == qualified) {
        None => owned.clusters.home().discover(qualified).await?,
        known => known,
    };
    let hold = kind.map(|kind| owned.watch_on_demand(ClusterId::HOME, &kind));
    hold.iter().filter(|hold| hold.cache.is_unserved()).for_each(|hold| hold.cache.retry_now());
    Ok(hold)
}

/// One that fails does not keep the others closed.
async fn open_all(owned: &OwnedObjects, kinds: &BTreeSet<String>) -> Result<(), ApiError> {
    join_all(kinds.iter().map(|kind| open(owned, kind))).await.into_iter().try_for_each(|opened| opened.map(drop))
}

/// Gives the watch of a kind that the server is known to serve a moment to list, or to fail.
pub(super) async fn await_list(owned: &OwnedObjects, cache: &Cache, reach: Reach<'_>) {
    if cache.is_unserved() {
        cache.retry_now();
    }
    let has_answer = || !cache.is_unserved() && (cache.is_current(reach) || !cache.problems().is_empty());
    let _ = timeout(PATIENCE, owned.clusters.until(has_answer)).await;
}

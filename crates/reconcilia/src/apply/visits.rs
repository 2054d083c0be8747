//! The other clusters of one primary, as one job finds them. A job acts only on a cluster that has just said which it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use futures::future::join_all;
use tokio::time::timeout;

use super::{
    on_demand::{self, PATIENCE, await_watch},
    owned_objects::{Hold, OwnedObjects},
    registry::{MOST_RECORDED_KINDS, Registry},
};
use crate::{
    cluster::{Reach, Remote, awaited},
    failure::{Failure, Retry, When},
    object::{ClusterId, Key},
    ownership::{InstallationRecord, Owned, RecordedCluster, Registration},
};

/// How soon a job tries a cluster again, unless it is woken before.
const RETRY: Duration = Duration::from_secs(20);
const MOST_CLUSTERS: usize = 100;

pub(super) struct Visit {
    pub remote: Remote,
    /// Why the caches may not show all that the primary has there.
    pub blind: Option<Failure>,
    _holds: Vec<Hold>,
}

impl Visit {
    /// Watches `kinds` in the cluster that `secret` registers, which must be the one `expected`.
    pub async fn begin(
        (registry, owned): (&Registry, &OwnedObjects),
        secret: &Key,
        expected: Option<&str>,
        kinds: &BTreeSet<String>,
        reach: Reach<'_>,
    ) -> Result<Self, Failure> {
        let failure = |error: anyhow::Error| {
            let Failure { message, when } = Failure::of(&error.context(format!("cluster {}", secret.name())));
            Failure { message, when: if when == When::Stale { when } else { When::After(RETRY) } }
        };
        if kinds.len() > MOST_RECORDED_KINDS {
            return Err(failure(anyhow!("more than {MOST_RECORDED_KINDS} kinds are recorded; mend that")));
        }
        let remote = registry.reach(owned, secret, expected).await.map_err(failure)?;
        let (mut holds, mut blind) = (Vec::new(), None);
        for watched in join_all(kinds.iter().map(|kind| watch(owned, remote.cluster, kind, reach))).await {
            match watched {
                Ok(hold) => holds.extend(hold),
                Err(error) => blind = blind.or(Some(failure(error))),
            }
        }
        Ok(Self { remote, blind, _holds: holds })
    }
}

/// A kind whose CRD is gone has nothing to show.
async fn watch(owned: &OwnedObjects, cluster: ClusterId, kind: &str, reach: Reach<'_>) -> anyhow::Result<Option<Hold>> {
    let watch = async {
        let Some(hold) = on_demand::open(owned, cluster, kind).await? else { return Ok(None) };
        await_watch(owned, &hold.cache, reach).await?;
        // Neither an election nor a move of buckets waits for another cluster to be listed.
        let is_fresh = || owned.clusters.is_fresh(&hold.cache);
        let _ = awaited(timeout(PATIENCE, owned.clusters.until(is_fresh)), || {}).await;
        hold.cache.check_current(reach)?;
        if is_fresh() && !hold.cache.is_unserved() {
            Ok(Some(hold))
        } else {
            Err(Retry::stale("it is not watched yet"))
        }
    };
    watch.await.with_context(|| format!("a dependent of kind {kind} cannot be ruled out"))
}

/// By the name of each Secret.
#[derive(Clone, Default)]
pub(crate) struct Visits(pub(super) BTreeMap<String, Result<Arc<Visit>, Failure>>);

impl Visits {
    /// Visits each cluster that the primary has `recorded`, or whose Secret lists it, or where a cache shows something of it.
    pub async fn begin(
        (registry, owned): (&Registry, &OwnedObjects),
        primary: &Key,
        recorded: &[RecordedCluster],
    ) -> anyhow::Result<Self> {
        registry.secrets.check_current(Reach::Namespace(registry.secret(primary, "").namespace()))?;
        let mut all = recorded.to_vec();
        all.extend(
            registry.listing(primary).into_iter().filter(|it| recorded.iter().all(|own| own.secret != it.secret)),
        );
        if all.len() > MOST_CLUSTERS {
            return Err(Retry::never(anyhow!("it has more than {MOST_CLUSTERS} clusters on record; mend that")));
        }
        let on_record = all.len();
        add_unrecorded((registry, owned), primary, &mut all);
        let begin = async |cluster: &RecordedCluster| {
            let (secret, reach) = (registry.secret(primary, &cluster.secret), Reach::PrimaryIn(primary.namespace()));
            Visit::begin((registry, owned), &secret, Some(&cluster.id), &cluster.kinds, reach).await.map(Arc::new)
        };
        let mut visits = Self::default();
        for (position, visit) in join_all(all.iter().map(begin)).await.into_iter().enumerate() {
            if position < on_record || visit.as_ref().is_ok_and(|visit| visit.blind.is_none()) {
                visits.0.insert(all[position].secret.clone(), visit);
            }
        }
        Ok(visits)
    }

    /// Visits each cluster for all that has been made there. The names are those of the Secrets with their namespaces.
    pub async fn begin_all((registry, owned): (&Registry, &OwnedObjects)) -> Self {
        let begin = async |secret: Key| {
            let Registration { id, kinds, .. } =
                Some(registry.registration(&secret)).filter(|it| !it.kinds.is_empty())?;
            let visit = Visit::begin((registry, owned), &secret, Some(&id), &kinds, Reach::ALL).await;
            Some((secret.to_string(), visit.map(Arc::new)))
        };
        let secrets = registry.secrets.all().into_iter().map(|secret| secret.key.clone());
        Self(join_all(secrets.map(begin)).await.into_iter().flatten().collect())
    }

    pub(super) fn reached(&self) -> impl Iterator<Item = &Visit> {
        self.0.values().flatten().map(|visit| &**visit)
    }

    pub(super) fn id_of(&self, cluster: ClusterId) -> Option<&str> {
        Some(&self.reached().find(|visit| visit.remote.cluster == cluster)?.remote.id)
    }

    /// The clusters whose caches show all that the primary has there, its own included.
    pub fn seen(&self) -> Vec<ClusterId> {
        let others = self.reached().filter(|visit| visit.blind.is_none()).map(|visit| visit.remote.cluster);
        [ClusterId::HOME].into_iter().chain(others).collect()
    }

    /// Why each of the rest does not.
    pub fn unseen(&self) -> impl Iterator<Item = (&str, &Failure)> {
        self.0
            .iter()
            .filter_map(|(secret, visit)| Some((&**secret, visit.as_ref().map_or_else(Some, |it| it.blind.as_ref())?)))
    }

    pub fn check_all_are_seen(&self) -> anyhow::Result<()> {
        Failure::join(self.unseen().map(|(_, why)| why.clone())).map_or(Ok(()), |why| Err(why.into_error()))
    }
}

/// A create can land after its cluster has been struck from the records. Two Secrets may lead to one cluster.
fn add_unrecorded((registry, owned): (&Registry, &OwnedObjects), primary: &Key, all: &mut Vec<RecordedCluster>) {
    let caches = owned.caches_with(primary);
    for cache in caches.iter().filter(|cache| cache.cluster != ClusterId::HOME) {
        let secret = owned.clusters.find(cache.cluster).and_then(|cluster| cluster.secret.clone());
        let remote = secret.as_ref().and_then(|secret| registry.line(secret)?.remote());
        let Some((secret, Remote { id, .. })) = secret.zip(remote) else { continue };
        if all.iter().all(|known| known.id != id && known.secret != secret.name()) {
            let kinds = caches.iter().filter(|it| it.cluster == cache.cluster).map(|it| it.spec.kind.qualified());
            all.push(RecordedCluster { secret: secret.name().into(), id, kinds: kinds.collect() });
        }
    }
}

/// Marks those objects as retained whose primary has given up their cluster, since their markers could not be told so.
///
/// That no longer holds where it `is_back`, which takes the uid of a primary and the id of a cluster.
pub(super) async fn heed_retention(
    (registry, owned): (&Registry, &OwnedObjects),
    (visits, objects): (&Visits, &mut [Owned]),
    is_back: impl Fn(&str, &str) -> bool,
) -> anyhow::Result<()> {
    let line_of = |Owned { address, marker, .. }: &Owned| {
        let id = visits.id_of(address.cluster).filter(|id| !is_back(&marker.owner.uid, id))?;
        Some(InstallationRecord::retention(&marker.owner.uid, id))
    };
    if objects.iter().any(|object| line_of(object).is_some()) {
        let given_up = registry.retainers(owned).await?;
        for object in objects.iter_mut().filter(|it| line_of(it).is_some_and(|line| given_up.contains(&line))) {
            object.marker.retain = true;
        }
    }
    Ok(())
}

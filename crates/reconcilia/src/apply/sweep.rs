//! Removes what is left of a primary whose deletion nobody saw, and hands over what is left of one that has moved.

use super::{
    applier::Applier,
    claim_removal::must_be_released,
    dependents::Dependents,
    executor::Thing,
    external::{Claim, Lister},
    listed::ListedThing,
    visits::{Visits, heed_retention},
};
use crate::{
    cluster::ApiError,
    failure::Retry,
    object::{ClusterId, Key, Object, check_dns_label},
    ownership::{Finalizer, Identity, Marker, Owned},
    plan::{Action, DeleteOptions, Progress, ThingAction, thing_removal},
};

/// The objects and external things that are marked for a primary that we do not have.
pub(crate) struct Orphans {
    pub owner: Key,
    pub objects: Vec<Owned>,
    pub things: Vec<ListedThing>,
    /// Whether all are to be kept, as after `--cascade=orphan`.
    pub retain: bool,
    /// Whether the Secret of some cluster lists it.
    pub is_enlisted: bool,
    pub visits: Visits,
}

impl Orphans {
    /// Those in the primary's own cluster.
    pub fn at_home(dependents: &Dependents, owner: &Key) -> Self {
        Self::within(dependents, owner, Visits::default())
    }

    /// They must be read before the server is asked about their owner. Each write then depends on the state that was
    /// read, so it cannot undo an adoption by a namesake.
    pub async fn find(dependents: &Dependents, owner: &Key) -> anyhow::Result<Self> {
        let Some(registry) = &dependents.registry else { return Ok(Self::at_home(dependents, owner)) };
        let registered = (registry, &dependents.owned);
        let mut orphans = Self::within(dependents, owner, Box::pin(Visits::begin(registered, owner, &[])).await?);
        heed_retention(registered, (&orphans.visits, &mut orphans.objects), |_, _| false).await?;
        Ok(orphans)
    }

    fn within(dependents: &Dependents, owner: &Key, visits: Visits) -> Self {
        let objects = dependents.owned.owned_in(&visits.seen(), owner, |_| false);
        let (retain, is_enlisted) = (objects.iter().any(Owned::shows_orphaning), dependents.is_enlisted(owner));
        Self { owner: owner.clone(), objects, things: dependents.listed.of(owner), retain, is_enlisted, visits }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.things.is_empty() && !self.is_enlisted
    }
}

/// What has become of the owner of some dependents.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum OwnerState {
    /// The server said that there is no primary of this name.
    Gone,
    /// Another instance of this operator holds it.
    HeldBy(String),
    /// It exists, perhaps outside our selector. Whoever reconciles it decides what stays.
    Present,
}

impl OwnerState {
    pub fn of(primary: &Object, finalizer: &Finalizer) -> Self {
        let meta = primary.meta();
        let is_instance = |holder: &&str| finalizer.is_on(&meta) && check_dns_label("instance name", holder).is_ok();
        finalizer.other_holder(&meta).filter(is_instance).map_or(Self::Present, |holder| Self::HeldBy(holder.into()))
    }
}

/// Asks the server. A cache cannot tell, because it lags and sees only what is selected.
pub(crate) async fn find_owner(
    dependents: &Dependents,
    finalizer: &Finalizer,
    owner: &Key,
) -> Result<OwnerState, ApiError> {
    let found = dependents.owned.clusters.home().get(&dependents.owned.primary_kind, owner).await?;
    Ok(found.map_or(OwnerState::Gone, |primary| OwnerState::of(&primary, finalizer)))
}

/// Lists a node's things, keeps those whose owner is `missing`, and returns the owners that have gained one.
pub(crate) async fn list_things(
    dependents: &Dependents,
    node: usize,
    lister: &Lister,
    missing: impl Fn(&Key, &str) -> bool,
) -> anyhow::Result<Vec<Key>> {
    let things = (lister.list)().await?.into_iter().filter_map(|found| {
        let tag = dependents.owned.marker(ClusterId::HOME, Marker::parse(found.tag.as_deref()?))?;
        let is_candidate = tag.node == dependents.declared.nodes[node].name && !tag.retain;
        (is_candidate && missing(&tag.owner.id.key(), &tag.owner.uid)).then_some(ListedThing {
            node,
            tag,
            id: found.id,
        })
    });
    Ok(dependents.listed.replace(node, things.collect()))
}

/// Removes the orphans of an owner that the server has said is [`Gone`](OwnerState::Gone).
pub(crate) async fn sweep(applier: &Applier, orphans: Orphans) -> anyhow::Result<()> {
    let Orphans { owner, objects, things, retain, visits, .. } = orphans;
    // The objects hold the evidence for retaining, so they go last.
    let others = sweep_things(applier, things, retain).await.and(visits.check_all_are_seen());
    if retain && others.is_err() {
        return others;
    }
    sweep_objects(applier, objects, retain).await?;
    let_go_of_secrets(applier, &owner, &visits).await.and(others)
}

/// Strikes an owner from the Secret of each cluster in which this instance has nothing of it but what others share.
async fn let_go_of_secrets(applier: &Applier, owner: &Key, visits: &Visits) -> anyhow::Result<()> {
    let (Some(registry), owned) = (&applier.dependents.registry, applier.owned()) else { return Ok(()) };
    for cluster in registry.listing(owner) {
        let Some(Ok(visit)) = visits.0.get(&cluster.secret) else { continue };
        let left = owned.owned_in(&[visit.remote.cluster], owner, |_| false);
        if visit.blind.is_none() && left.iter().all(|it| it.marker.has_others()) {
            registry.check_still(owned, &registry.secret(owner, &cluster.secret), &visit.remote).await?;
            registry.strike(owned, (&*applier.executor, owner), &cluster.secret).await?;
        }
    }
    Ok(())
}

async fn sweep_objects(applier: &Applier, mut orphans: Vec<Owned>, retain: bool) -> anyhow::Result<()> {
    // The evidence for retaining goes last, so that it outlasts a crash.
    // Claims go after their set, and only once that has gone.
    orphans.sort_by_cached_key(|orphan| (orphan.shows_orphaning(), orphan.marker.stateful_set.is_some()));
    let mut result = Ok(());
    for orphan in &orphans {
        if result.is_err() && orphan.marker.stateful_set.is_some() {
            continue;
        }
        let remove = async {
            let retain = retain || must_be_released(applier, orphan).await?;
            applier.remove(orphan, DeleteOptions::for_orphan(orphan, retain)).await
        };
        match remove.await {
            Ok(Progress::Waiting(_)) if orphan.object.deleting => {}
            Ok(_) => count_swept(applier, orphan.address.kind.qualified()),
            Err(error) if retain => return Err(error),
            Err(error) => result = Err(error),
        }
    }
    result
}

/// Deletes or retains listed things, if their tags are still the same.
async fn sweep_things(applier: &Applier, things: Vec<ListedThing>, retain: bool) -> anyhow::Result<()> {
    for ListedThing { node, tag, id } in things {
        let spec = &applier.dependents.declared.nodes[node];
        let Some(external) = spec.external() else { continue };
        let (system, mut claim) = (
            &*external.system,
            Claim { marker: tag.clone(), id, client: applier.executor.client().clone(), parents: [].into() },
        );
        let found = system.find(&claim).await?.filter(|found| claim.tag_of(found).as_ref() == Some(&tag));
        if let Some(action) = thing_removal(&tag, retain || spec.retain).filter(|_| found.is_some()) {
            claim.marker.retain = action == ThingAction::Release;
            applier.executor.carry_out_external(action, Thing { system, claim: &claim, spec: None, found }).await?;
            if action == ThingAction::Delete {
                tracing::info!("deleted {} {}", spec.name, claim.name());
                count_swept(applier, spec.name.clone());
            }
        }
        applier.dependents.listed.forget(&claim.owner(), node, claim.name());
    }
    Ok(())
}

fn count_swept(applier: &Applier, kind: String) {
    applier.owned().clusters.settings.metrics.swept.get_or_create(&[("kind", kind)]).inc();
}

/// Labels objects for the instance that holds their owner. Only that one knows whether they are desired.
///
/// The holder looked for them when it took the primary over, so these are from writes of ours that landed later. One with
/// other owners stays where those can see it.
pub(crate) async fn hand_over(applier: &Applier, objects: &[Owned], holder: &str) -> anyhow::Result<()> {
    let holder = Identity { instance: holder.into(), ..applier.owned().identity.clone() };
    for owned in objects.iter().filter(|owned| !owned.marker.has_others()) {
        if applier.try_on(owned, &Action::hand_over(owned, &holder)).await?.is_none() {
            applier.owned().refresh(&owned.address).await?;
            return Err(Retry::stale(format!("{} changed", owned.address)));
        }
        tracing::info!("handed {} over to the instance {}", owned.address, holder.instance);
    }
    Ok(())
}

/// The same for all that the sweep has found.
pub(crate) async fn hand_over_all(applier: &Applier, found: &Orphans, holder: &str) -> anyhow::Result<()> {
    hand_over(applier, &found.objects, holder).await?;
    let_go_of_secrets(applier, &found.owner, &found.visits).await?;
    found.visits.check_all_are_seen()
}

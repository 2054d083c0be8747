//! Removes what is left of a primary whose deletion nobody saw, and hands over what is left of one that has moved.

use super::{
    applier::Applier,
    claim_removal::must_be_released,
    dependents::Dependents,
    executor::Thing,
    external::{Claim, Lister},
    listed::ListedThing,
};
use crate::{
    cluster::ApiError,
    failure::Retry,
    object::{Key, Object, check_dns_label},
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
}

impl Orphans {
    /// They must be read before the server is asked about their owner. Each write then depends on the state that was
    /// read, so it cannot undo an adoption by a namesake.
    pub fn of(dependents: &Dependents, owner: &Key) -> Self {
        let objects = dependents.owned.owned_by(owner);
        let retain = objects.iter().any(Owned::shows_orphaning);
        Self { owner: owner.clone(), objects, things: dependents.listed.of(owner), retain }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty() && self.things.is_empty()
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
        let tag = dependents.owned.marker(Marker::parse(found.tag.as_deref()?))?;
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
pub(crate) async fn sweep(applier: &Applier, Orphans { objects, things, retain, .. }: Orphans) -> anyhow::Result<()> {
    // The objects hold the evidence for retaining, so they go last.
    let things = sweep_things(applier, things, retain).await;
    if retain && things.is_err() {
        return things;
    }
    sweep_objects(applier, objects, retain).await.and(things)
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
        let (system, mut claim) =
            (&*external.system, Claim { marker: tag.clone(), id, client: applier.executor.client().clone() });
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
/// The holder looked for them when it took the primary over, so these are from writes of ours that landed later.
pub(crate) async fn hand_over(applier: &Applier, objects: &[Owned], holder: &str) -> anyhow::Result<()> {
    let holder = Identity { instance: holder.into(), ..applier.owned().identity.clone() };
    for owned in objects {
        if applier.try_on(owned, &Action::hand_over(owned, &holder)).await?.is_none() {
            applier.owned().refresh(&owned.address).await?;
            return Err(Retry::stale(format!("{} changed", owned.address)));
        }
        tracing::info!("handed {} over to the instance {}", owned.address, holder.instance);
    }
    Ok(())
}

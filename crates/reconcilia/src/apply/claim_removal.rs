//! What comes before a StatefulSet's claim is deleted or released, in a teardown and in the sweep.

use super::applier::Applier;
use crate::{
    failure::Retry,
    json::items,
    object::{Address, Key, Kind},
    ownership::Owned,
    plan::{Action, Operation, Propagation},
};

/// Returns whether a claim has to be released, whatever its node says. Any other object does not.
///
/// A set that lives on keeps its claims: one that has been released, and still marks new claims for its former owner, or
/// one whose node no longer declares them. If the set is gone, a Pod that it has left on our claim is deleted, since that would hold the claim for ever.
pub(super) async fn must_be_released(applier: &Applier, claim: &Owned) -> anyhow::Result<bool> {
    let Some(set) = &claim.marker.stateful_set else { return Ok(false) };
    let (objects, Address { cluster, key, .. }) = (applier.owned(), &claim.address);
    let beside = |kind: Kind, name: &str| Address::new(*cluster, &kind, &Key::at(key.namespace(), name));
    applier.permit.check_fresh()?;
    let address = beside(Kind::stateful_sets(), set);
    if let Some(live) = objects.refresh(&address).await? {
        return Ok(!live.deleting || objects.owned(&claim.marker.owner.id.key(), address, live).is_none());
    }
    let ordinal = key.name().rsplit_once('-').map_or("", |(_, ordinal)| ordinal);
    let address = beside(Kind::pods(), &format!("{set}-{ordinal}"));
    let pod = match objects.refresh(&address).await {
        // `former_kind` grants nothing on Pods.
        Err(error)
            if error.code() == Some(403) && !applier.dependents.declared.nodes.iter().any(|it| it.keeps_claims()) =>
        {
            None
        }
        pod => pod?,
    };
    let Some(pod) = pod.filter(|pod| !pod.deleting) else { return Ok(false) };
    let (meta, value) = (pod.meta(), pod.value());
    let is_left_by_the_set =
        meta.labels.get("statefulset.kubernetes.io/pod-name").is_some_and(|it| it == address.key.name())
            && meta.owner_references.iter().all(|owner| owner.kind == "StatefulSet" && owner.name == *set)
            && items(&value["spec"]["volumes"]).iter().any(|it| it["persistentVolumeClaim"]["claimName"] == key.name());
    if is_left_by_the_set {
        let operation = Operation::Delete { live: pod, propagation: Propagation::Background };
        let action = Action::new(&address, operation);
        if applier.try_on(claim, &action).await?.is_none() {
            return Err(Retry::stale(format!("{address} changed")));
        }
    }
    Ok(false)
}

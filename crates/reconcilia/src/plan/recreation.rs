//! Whether and how an object is deleted in order to be made again, and how it is put back if that fails.

use anyhow::bail;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    action::Propagation,
    quirks::{drop_generated_selector, drop_own_allocations},
    target::{Recreate, Target},
};
use crate::{
    json::{digest, items, map_at, remove_at},
    object::{Kind, Meta},
};

/// On an object that was put back, this says which desired state the server refused to create.
pub(crate) const REFUSED: &str = "reconcilia.dev/refused";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Refused {
    pub desired: String,
    pub cause: String,
}

impl Refused {
    pub fn read(meta: &Meta) -> Option<Self> {
        serde_json::from_str(meta.annotation(REFUSED)?).ok()
    }
}

/// Deleting an object of such a kind deletes data, or other objects.
fn holds_data(kind: &Kind) -> bool {
    ["PersistentVolumeClaim", "PersistentVolume", "Namespace"].iter().any(|name| kind.is("", name)) || kind.is_crd()
}

fn has_claims(set: &Value) -> bool {
    !items(&set["spec"]["volumeClaimTemplates"]).is_empty() && !set["status"]["observedGeneration"].is_null()
}

/// How to delete a StatefulSet and lose neither a Pod nor a claim. Orphaning would wait for a garbage collector, so it
/// is only for a set that may have either.
pub(crate) fn deletion_of_set(live: &Value) -> Propagation {
    let has_pods = live["status"]["replicas"].as_i64().unwrap_or(0) != 0;
    if has_claims(live) || has_pods { Propagation::Orphan } else { Propagation::Background }
}

/// How to delete an object whose immutable field differs. It is an error, with the way out, if it must stay.
pub(crate) fn deletion(target: &Target, live: &Value) -> anyhow::Result<Propagation> {
    let (kind, may_lose_data) = (&target.address.kind, target.rules.recreate == Recreate::EvenIfDataIsLost);
    if target.marker.has_others() {
        bail!("the field is immutable, and an object with several owners is made again only once you have deleted it");
    }
    if target.marker.is_retained() {
        bail!("the field is immutable, and a retained object is never made again");
    }
    if holds_data(kind) && !may_lose_data {
        bail!("the field is immutable, and only `recreate_even_if_data_is_lost` deletes a {kind} to make it again");
    }
    if target.rules.recreate == Recreate::Never {
        bail!("the field is immutable, and the node has no `recreate_if_immutable`");
    }
    let usual = target.rules.propagation();
    let (spec, status) = (&live["spec"], &live["status"]);
    let has_claims = has_claims(live);
    if !kind.is("apps", "StatefulSet") || deletion_of_set(live) != Propagation::Orphan {
        return Ok(usual);
    }
    let is_seen = status["observedGeneration"] == live["metadata"]["generation"];
    let has_no_pods = is_seen && spec["replicas"] == 0 && status["replicas"].as_i64().unwrap_or(0) == 0;
    if has_no_pods || spec["selector"] == target.desired.body["spec"]["selector"] {
        return Ok(Propagation::Orphan);
    }
    // The new set would not adopt the old Pods, and could not make its own while those bear their names.
    let may_own_claims = spec["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" || !is_seen;
    if has_claims && may_own_claims && !may_lose_data {
        bail!(
            "the selector is immutable, and making the set again would delete its claims; scale it to 0 with `whenScaled: Retain`"
        );
    }
    Ok(usual)
}

/// The body of a dry-run create that asks whether the desired object is valid. A valid one gets 409.
pub(crate) fn trial(target: &Target, live: &Value) -> anyhow::Result<Value> {
    let mut body = target.successor(live)?;
    drop_own_allocations(&target.address.kind, &mut body, live);
    Ok(body)
}

/// The same under a name that is free and as long, so that the answer shows what the server would make of it.
pub(crate) fn renamed_trial(target: &Target, live: &Value) -> anyhow::Result<Value> {
    let (mut body, name) = (trial(target, live)?, target.address.key.name());
    let kept = &name[..name.floor_char_boundary(name.len().saturating_sub(5).max(1))];
    let ending = digest(name.as_bytes());
    body["metadata"]["name"] =
        json!(format!("{kept}{}", ending.get(..(name.len() - kept.len()).max(1)).unwrap_or("0")));
    Ok(body)
}

/// The body that creates a deleted object again as it was, and notes why.
pub(crate) fn put_back(kind: &Kind, mut old: Value, refused: &Refused) -> Value {
    const KEPT: [&str; 6] = ["name", "namespace", "labels", "annotations", "finalizers", "ownerReferences"];
    remove_at(&mut old, "/status");
    drop_generated_selector(kind, &mut old);
    let metadata = map_at(&mut old, "metadata");
    if let Value::Object(fields) = metadata {
        fields.retain(|name, _| KEPT.contains(&&**name));
    }
    map_at(metadata, "annotations")[REFUSED] = json!(json!(refused).to_string());
    // The items of a list lack these two.
    old["apiVersion"] = json!(kind.api_version());
    old["kind"] = json!(kind.name());
    old
}

//! DELETE.

use serde_json::json;

use super::{
    address::Kind,
    reply::{Failure, Outcome, Reply, conflict},
    request::Request,
    store::Store,
    writes::timestamp,
};
use crate::time::Millis;

pub(super) const ORPHAN: &str = "orphan";
pub(super) const FOREGROUND: &str = "foregroundDeletion";

pub(super) fn delete(store: &mut Store, request: &Request, now: Millis) -> Outcome {
    let Request { address, body: options, is_dry_run, .. } = request;
    let live = store.find(address)?;
    for field in ["uid", "resourceVersion"] {
        let expected = &options["preconditions"][field];
        if !expected.is_null() && *expected != live.meta()[field] {
            return Err(conflict(address, &format!("the {field} in the precondition does not match")));
        }
    }
    let asked = match options["propagationPolicy"].as_str() {
        Some("Background") => None,
        Some("Orphan") => Some(ORPHAN),
        Some("Foreground") => Some(FOREGROUND),
        _ => return Err(Failure::Unmodelled(format!("a delete of {address} without a propagation policy"))),
    };
    let is_kept = |name: &&str| ![ORPHAN, FOREGROUND].contains(name) || Some(*name) == asked;
    let mut finalizers: Vec<_> = live.finalizers().filter(is_kept).collect();
    finalizers.extend(asked.filter(|name| !live.has_finalizer(name)));
    // The namespace controller removes a namespace, once it is empty.
    if finalizers.is_empty() && address.kind != Kind::Namespace {
        let is_plain = !is_dry_run && options["preconditions"]["resourceVersion"].is_null();
        if live.finalizers().next().is_some() && !is_plain {
            return Err(Failure::Unmodelled(format!("a guarded delete that takes the last finalizer off {address}")));
        }
        if !is_dry_run {
            store.remove(address);
        }
        let details = json!({"name": address.name, "kind": address.kind.plural(), "uid": live.uid()});
        let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Success", "details": details});
        return Ok(Reply::json(200, &status));
    }
    let mut new = live.value.clone();
    if !finalizers.is_empty() {
        new["metadata"]["finalizers"] = json!(finalizers);
    }
    if !live.is_terminating() {
        new["metadata"]["deletionTimestamp"] = json!(timestamp(now));
        new["metadata"]["deletionGracePeriodSeconds"] = json!(0);
        if let Some(generation) = live.meta()["generation"].as_i64() {
            new["metadata"]["generation"] = json!(generation + 1);
        }
    }
    if *is_dry_run || new == live.value {
        return Ok(Reply::json(200, &new));
    }
    Ok(Reply::object(200, &store.put(address, new)))
}

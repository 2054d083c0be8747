//! The Job or the Pod of a run: its name, what is held back from it, and what it leaves as its output.
//!
//! One that runs at most once is created behind a gate, which opens only after its uid has been recorded. So a crash at
//! any write leaves it either unstarted or on record.

use anyhow::anyhow;
use serde_json::{Value, json};

use super::{
    desired::{Desired, GATED},
    pointer::set_at,
    run::{TTL, has_ttl},
};
use crate::{
    failure::Retry,
    json::{digest_of, items, map_at, remove_at},
    object::{Key, Kind, Meta},
    ownership::Run,
};

/// A Job's name becomes a label's value, so it has 63 characters at most.
pub(crate) fn name(stem: &str, identity: Value) -> String {
    let stem = stem[..stem.floor_char_boundary(52)].trim_end_matches(['-', '.']);
    format!("{stem}-{}", &digest_of(identity)[..10])
}

pub(crate) fn ttl(desired: &Desired) -> Option<i64> {
    desired.body.pointer(TTL)?.as_i64()
}

/// The object as it is created.
pub(crate) fn shaped(
    kind: &Kind,
    Desired { mut body, .. }: Desired,
    key: Key,
    is_gated: bool,
) -> anyhow::Result<Desired> {
    remove_at(&mut body, TTL);
    if is_gated {
        map_at(map_at(&mut body, "metadata"), "annotations")[GATED] = json!("true");
        let spec = map_at(&mut body, "spec");
        if !kind.is_job() {
            let gates = items(&spec["schedulingGates"]).iter().cloned();
            spec["schedulingGates"] = gates.chain([json!({"name": GATED})]).collect();
        } else if spec["suspend"] == true {
            return Err(Retry::never(anyhow!("a Job that runs at most once cannot set `suspend`")));
        } else {
            spec["suspend"] = json!(true);
            // The default would start a failed Pod six more times.
            spec["backoffLimit"] = json!(spec["backoffLimit"].as_i64().unwrap_or(0));
        }
    }
    Ok(Desired { key, body })
}

pub(crate) fn is_gated(live: &Meta) -> bool {
    live.annotation(GATED).is_some()
}

/// The merge patch that lets it start, unless it may already.
pub(crate) fn open_gate(kind: &Kind, meta: &Meta, live: &Value) -> Option<Value> {
    let others = Vec::from_iter(items(&live["spec"]["schedulingGates"]).iter().filter(|gate| gate["name"] != GATED));
    let spec = if kind.is_job() { json!({"suspend": false}) } else { json!({"schedulingGates": others}) };
    is_gated(meta).then(|| json!({"metadata": {"annotations": {GATED: null}}, "spec": spec}))
}

/// The merge patch that gives a Job the TTL that was held back, unless it has one.
pub(crate) fn start_ttl(run: &Run, live: &Value) -> Option<Value> {
    let mut patch = Value::Null;
    set_at(&mut patch, TTL, json!(run.ttl?));
    (!has_ttl(live)).then_some(patch)
}

/// The termination message of the container that ended last with one, in the Pod that succeeded if there is such.
pub(crate) fn last_message(pods: &[Value]) -> String {
    let ends = pods.iter().flat_map(|pod| {
        let (status, has_succeeded) = (&pod["status"], pod["status"]["phase"] == "Succeeded");
        let containers = items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
        containers.map(|container| &container["state"]["terminated"]).filter_map(move |end| {
            Some((has_succeeded, end["finishedAt"].as_str().unwrap_or_default(), end["message"].as_str()?))
        })
    });
    ends.max_by_key(|(has_succeeded, at, _)| (*has_succeeded, *at))
        .map(|(.., message)| message.into())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::check_dns_label;

    #[test]
    fn a_name_is_a_label_however_long_its_stem_is() {
        for length in 1..120 {
            let name = name("ab-".repeat(40)[..length].trim_end_matches('-'), json!("key"));
            assert_eq!(check_dns_label("name", &name), Ok(()));
        }
        assert_ne!(name("a", json!("1")), name("a", json!("2")));
    }

    #[test]
    fn the_output_is_that_of_the_pod_that_succeeded() {
        let pod = |phase: &str, at: &str, message: &str| {
            let container = json!({"state": {"terminated": {"finishedAt": at, "message": message}}});
            json!({"status": {"phase": phase, "containerStatuses": [container, {"state": {}}]}})
        };
        assert_eq!(last_message(&[pod("Failed", "2", "b"), pod("Failed", "1", "a")]), "b");
        assert_eq!(last_message(&[pod("Failed", "2", "b"), pod("Succeeded", "1", "a")]), "a");
        assert_eq!(last_message(&[json!(7)]), "");
    }
}

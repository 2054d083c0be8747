//! The few fields of built-in kinds that the server or its controllers treat in a way that no answer reveals.

use serde_json::{Value, json};

use super::{
    field_set::{NOTHING, is_filled, is_leaf, members, named, nested, unite},
    fields::Fields,
    pointer::{is_within, set_at},
};
use crate::{
    json::{items, remove_at},
    object::Kind,
};

const POD_SPECS: [&str; 4] = ["/spec", "/template/spec", "/spec/template/spec", "/spec/jobTemplate/spec/template/spec"];
/// Two names for one field. The server fills in whichever is missing, so one cannot go without the other.
const ACCOUNT_FIELDS: [&str; 2] = ["serviceAccountName", "serviceAccount"];

fn is_set(value: &Value) -> bool {
    !value.is_null() && value != "" && *value != json!([])
}

/// A field that Kubernetes itself keeps, whatever the author has put there.
pub(super) fn controlled_field(kind: &Kind, desired: &Value) -> Option<&'static str> {
    (kind.is("rbac.authorization.k8s.io", "ClusterRole") && desired["aggregationRule"].is_object()).then_some("/rules")
}

/// Adds to `body` what keeps the server from putting a dropped field back, and returns the fields that must go too.
pub(super) fn prevent_survivors(kind: &Kind, body: &mut Value, ignored: &[&str], fields: &Fields) -> Value {
    let mut seized = json!({});
    for pointer in POD_SPECS.into_iter().filter(|_| kind.is_built_in()) {
        let Some(spec) = body.pointer_mut(pointer).filter(|spec| spec["containers"].is_array()) else { continue };
        let [name, alias] = ACCOUNT_FIELDS;
        if is_set(&spec[alias]) && !is_set(&spec[name]) {
            spec[name] = spec[alias].clone();
        }
        let is_held = ACCOUNT_FIELDS.iter().any(|field| fields.holds(&format!("{pointer}/{field}")));
        let name_pointer = format!("{pointer}/{name}");
        let is_theirs = ignored.iter().any(|outer| is_within(&name_pointer, outer))
            || fields.place(&name_pointer, NOTHING).is_some_and(|place| !place.is_ours && !place.theirs.is_null());
        if let Some(place) = fields.place(pointer, NOTHING).filter(|_| is_held && !is_theirs && !is_set(&spec[name])) {
            let both = ACCOUNT_FIELDS.map(|field| (format!("f:{field}"), json!({})));
            unite(&mut seized, &nested(&place.names, Value::from_iter(both)));
        }
    }
    // Without a policy an update keeps the old one, whereas a new Service with a selector has a single stack.
    let (policy, spec) = ("/spec/ipFamilyPolicy", &body["spec"]);
    let is_dropped = fields.holds(policy) && !is_set(&spec["ipFamilyPolicy"]) && !is_set(&spec["ipFamilies"]);
    let was_dual = fields.live.pointer(policy).is_some_and(|old| old != "SingleStack");
    if kind.is("", "Service") && is_dropped && was_dual && spec["selector"].is_object() && !is_external(spec) {
        set_at(body, policy, json!("SingleStack"));
    }
    seized
}

/// The part of `dropped` that a create recorded as an empty struct, and that somebody has filled since.
///
/// Only these two structs of built-in kinds are both recorded so and commonly filled. Neither is atomic.
pub(super) fn filled_structs(dropped: &Value, live: &Value) -> Value {
    let filled = members(dropped).filter_map(|(name, inner)| {
        let value = named(live, name);
        let is_struct = is_leaf(inner) && value.is_object() && matches!(&**name, "f:resources" | "f:securityContext");
        let part = if is_struct && is_filled(value) {
            inner.clone()
        } else {
            Some(filled_structs(inner, value)).filter(is_filled)?
        };
        Some((name.clone(), part))
    });
    Value::Object(filled.collect())
}

fn is_external(service_spec: &Value) -> bool {
    service_spec["type"] == "ExternalName"
}

/// A dropped field that the server keeps without refusing the update.
pub(super) fn unremovable_field(kind: &Kind, body: &Value, fields: &Fields) -> Option<&'static str> {
    let spec = &body["spec"];
    let was_headless = fields.live["spec"]["clusterIP"] == "None"
        && (fields.holds("/spec/clusterIP") || fields.holds("/spec/clusterIPs"));
    let is_dropped = !is_set(&spec["clusterIP"]) && !is_set(&spec["clusterIPs"]) && !is_external(spec);
    (kind.is("", "Service") && was_headless && is_dropped).then_some("spec.clusterIP")
}

/// Leaves the node ports that `live` has out of a dry-run create, which would find them taken.
pub(super) fn drop_own_allocations(kind: &Kind, body: &mut Value, live: &Value) {
    if !kind.is("", "Service") {
        return;
    }
    let node_ports = items(&live["spec"]["ports"]).iter().map(|port| &port["nodePort"]);
    let own: Vec<_> = node_ports.chain([&live["spec"]["healthCheckNodePort"]]).collect();
    let places = (0..items(&body["spec"]["ports"]).len()).map(|position| format!("/spec/ports/{position}/nodePort"));
    for pointer in places.chain(["/spec/healthCheckNodePort".into()]) {
        if body.pointer(&pointer).is_some_and(|port| own.contains(&port)) {
            remove_at(body, &pointer);
        }
    }
}

/// Removes what the server generated from a Job's uid, and would refuse in a new Job.
pub(super) fn drop_generated_selector(kind: &Kind, body: &mut Value) {
    if kind.is_job() && body["spec"]["manualSelector"] != true {
        remove_at(body, "/spec/selector");
        remove_at(body, "/spec/template/metadata/labels/controller-uid");
        remove_at(body, "/spec/template/metadata/labels/batch.kubernetes.io~1controller-uid");
    }
}

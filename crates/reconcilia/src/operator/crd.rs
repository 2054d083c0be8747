//! Adds to a CRD what the runtime's status needs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::json::{items, map_at, remove_at};

pub(super) fn qualified(crd: &CustomResourceDefinition) -> String {
    format!("{}.{}", crd.spec.names.kind, crd.spec.group)
}

pub(super) fn with_conditions(crd: &CustomResourceDefinition) -> CustomResourceDefinition {
    let mut value = json!(crd);
    value["spec"]["versions"].as_array_mut().into_iter().flatten().for_each(extend_version);
    serde_json::from_value(value).unwrap_or_else(|_| crd.clone())
}

fn extend_version(version: &mut Value) {
    map_at(map_at(version, "subresources"), "status");
    let status = ["schema", "openAPIV3Schema", "properties", "status"].into_iter().fold(&mut *version, map_at);
    // The runtime writes a status before the author has, so none of the author's fields can be required.
    remove_at(status, "/required");
    remove_at(status, "/nullable");
    status["type"] = json!("object");
    // Without this, a new object has no status at all, which kstatus reads as ready.
    status["default"] = json!({"observedGeneration": -1});
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer", "format": "int64"}));
    let properties = map_at(status, "properties");
    properties["observedGeneration"] = number.clone();
    let conditions = map_at(properties, "conditions");
    conditions["type"] = json!("array");
    map_at(conditions, "items")["type"] = json!("object");
    remove_at(conditions, "/items/required");
    let fields = map_at(&mut conditions["items"], "properties");
    for name in ["type", "status", "reason", "message"] {
        fields[name] = text.clone();
    }
    fields["observedGeneration"] = number;
    fields["lastTransitionTime"] = json!({"type": "string", "format": "date-time"});

    let mut columns = items(&version["additionalPrinterColumns"]).to_vec();
    for (name, kind, path) in [
        ("Ready", "string", r#".status.conditions[?(@.type=="Ready")].status"#),
        ("Reason", "string", r#".status.conditions[?(@.type=="Ready")].reason"#),
        ("Age", "date", ".metadata.creationTimestamp"),
    ] {
        if !columns.iter().any(|column| column["name"] == name) {
            columns.push(json!({"name": name, "type": kind, "jsonPath": path}));
        }
    }
    version["additionalPrinterColumns"] = columns.into();
}

//! Finds the changes of a CRD that would break stored objects or clients.

use serde_json::Value;

use super::{guards::abridged, narrowing::narrowings};
use crate::json::items;

/// One line for each such change. `old` has a status if it comes from a cluster.
pub(in crate::operator) fn breaking_changes(old: &Value, new: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (what, pointer) in [("scope", "/spec/scope"), ("kind", "/spec/names/kind"), ("plural", "/spec/names/plural")] {
        let [was, is] = [old, new].map(|crd| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default());
        found.extend((was != is).then(|| format!("the {what} changes from {was} to {is}")));
    }
    let short_names = dropped(&old["spec"]["names"]["shortNames"], &new["spec"]["names"]["shortNames"]);
    found.extend(short_names.map(|name| format!("the short name {name} is removed")));
    for version in versions(old) {
        found.extend(of_version(old, version, new).into_iter().map(|change| format!("{}: {change}", name(version))));
    }
    found
}

fn of_version(old: &Value, was: &Value, new: &Value) -> Vec<String> {
    let is_stored = was["storage"] == true || items(&old["status"]["storedVersions"]).contains(&was["name"]);
    let is_served = was["served"] == true;
    let Some(is) = versions(new).iter().find(|version| version["name"] == was["name"]) else {
        return match (is_stored, is_served) {
            (true, _) => vec!["the version is removed, and objects may be stored at it".into()],
            (false, true) => vec!["the version is removed, and clients may use it".into()],
            (false, false) => Vec::new(),
        };
    };
    if !is_stored && !is_served {
        return Vec::new();
    }
    let mut found = narrowings(&schema(was), &schema(is));
    found.extend((is_served && is["served"] != true).then(|| "the version is no longer served".into()));
    for subresource in ["status", "scale"] {
        let is_removed = was["subresources"][subresource].is_object() && is["subresources"][subresource].is_null();
        found.extend(is_removed.then(|| format!("the subresource {subresource} is removed")));
    }
    let selectable = dropped(&was["selectableFields"], &is["selectableFields"]);
    found.extend(selectable.map(|field| format!("{} can no longer be selected on", field["jsonPath"])));
    // Without a webhook the server only changes `apiVersion`, and then prunes by the schema that it stores.
    let stored = versions(new).iter().find(|version| version["storage"] == true && version["name"] != was["name"]);
    let converts = |crd: &Value| crd["spec"]["conversion"]["strategy"] == "Webhook";
    if let Some(stored) = stored.filter(|_| !converts(new) && (was["storage"] == true || converts(old))) {
        let lost = narrowings(&schema(was), &schema(stored)).into_iter();
        found.extend(lost.map(|change| format!("stored as {} with no conversion, {change}", name(stored))));
    }
    found
}

fn versions(crd: &Value) -> &[Value] {
    items(&crd["spec"]["versions"])
}

fn name(version: &Value) -> &str {
    version["name"].as_str().unwrap_or_default()
}

fn schema(version: &Value) -> Value {
    abridged(&version["schema"]["openAPIV3Schema"])
}

fn dropped<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a Value> {
    items(old).iter().filter(|item| !items(new).contains(item))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::operator::crd::status::with_conditions;

    fn version(name: &str, storage: bool, field: &str) -> Value {
        let schema = json!({"type": "object", "properties": {field: {"type": "string"}}});
        json!({"name": name, "served": true, "storage": storage, "schema": {"openAPIV3Schema": schema}})
    }

    fn crd(versions: &[Value]) -> Value {
        json!({"spec": {"scope": "Namespaced", "names": {"kind": "Cup", "plural": "cups"}, "versions": versions}})
    }

    #[test]
    fn a_version_may_go_only_if_it_is_neither_stored_nor_served() {
        let (mut old, new) =
            (crd(&[version("v1", false, "a"), version("v2", true, "a")]), crd(&[version("v2", true, "a")]));
        assert_eq!(breaking_changes(&old, &new), ["v1: the version is removed, and clients may use it"]);
        old["spec"]["versions"][0]["served"] = json!(false);
        assert_eq!(breaking_changes(&old, &new), [""; 0]);
        old["status"]["storedVersions"] = json!(["v1", "v2"]);
        assert_eq!(breaking_changes(&old, &new), ["v1: the version is removed, and objects may be stored at it"]);
    }

    #[test]
    fn another_stored_version_loses_fields_unless_a_webhook_converts() {
        let (old, mut new) =
            (crd(&[version("v1", true, "a")]), crd(&[version("v1", false, "a"), version("v2", true, "b")]));
        let lost = ["v1: stored as v2 with no conversion, a is removed"];
        assert_eq!(breaking_changes(&old, &new), lost);
        let unconverted = new.clone();
        new["spec"]["conversion"]["strategy"] = json!("Webhook");
        assert_eq!(breaking_changes(&old, &new), [""; 0]);
        assert_eq!(breaking_changes(&new, &unconverted), lost);
    }

    #[test]
    fn a_new_field_of_the_status_changes_the_guards_and_no_constraint() {
        let printed = |fields: Value, least: u8| {
            let rules = |path: &str| json!([{"rule": format!("self{path}.a >= {least}")}, {"rule": format!("self{path}.a >= oldSelf{path}.a")}]);
            let status = json!({"type": "object", "properties": fields, "oneOf": [{"required": ["a"]}], "x-kubernetes-validations": rules("")});
            let mut declared = crd(&[version("v1", true, "spec")]);
            let root = &mut declared["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
            (root["properties"]["status"], root["x-kubernetes-validations"]) = (status, rules(".status"));
            (declared["metadata"], declared["spec"]["group"]) = (json!({}), json!("a.io"));
            json!(with_conditions(&serde_json::from_value(declared).unwrap()))
        };
        let old = printed(json!({"a": {"type": "integer"}}), 1);
        let more = json!({"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"type": "string", "default": "x"}});
        assert_eq!(breaking_changes(&old, &printed(more.clone(), 1)), [""; 0]);
        let stricter = breaking_changes(&old, &printed(more, 2));
        assert!(!stricter.is_empty() && stricter.iter().all(|change| change.contains(".a >= 2")), "{stricter:?}");
    }

    #[test]
    fn what_clients_address_must_stay() {
        let (mut old, mut new) = (crd(&[version("v1", true, "a")]), crd(&[version("v1", true, "a")]));
        old["spec"]["names"]["shortNames"] = json!(["cp"]);
        old["spec"]["versions"][0]["subresources"] = json!({"status": {}});
        old["spec"]["versions"][0]["selectableFields"] = json!([{"jsonPath": ".a"}]);
        assert_eq!(breaking_changes(&new, &old), [""; 0]);
        (new["spec"]["scope"], new["spec"]["versions"][0]["served"]) = (json!("Cluster"), json!(false));
        let expected = [
            "the scope changes from Namespaced to Cluster",
            "the short name \"cp\" is removed",
            "v1: the version is no longer served",
            "v1: the subresource status is removed",
            "v1: \".a\" can no longer be selected on",
        ];
        assert_eq!(breaking_changes(&old, &new), expected);
    }
}

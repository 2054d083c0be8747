//! What the server would refuse of a CRD apart from its schemas: its names, versions and columns.

use serde_json::Value;

use crate::{json::items, object::check_dns_label};

const APPROVAL: &str = "api-approved.kubernetes.io";
const COLUMN_TYPES: [&str; 5] = ["integer", "number", "string", "boolean", "date"];
const COLUMN_FORMATS: [&str; 9] = ["", "int32", "int64", "float", "double", "byte", "date", "date-time", "password"];

pub(super) fn mistakes(crd: &Value) -> Vec<String> {
    let (names, versions) = (&crd["spec"]["names"], items(&crd["spec"]["versions"]));
    let mut mistakes = Vec::from_iter(group_mistake(crd));
    let kind = text(&names["kind"]).to_lowercase();
    let mut labels = vec![("kind", kind.as_str()), ("plural", text(&names["plural"]))];
    labels.extend(names["singular"].as_str().filter(|name| !name.is_empty()).map(|name| ("singular", name)));
    labels.extend(items(&names["shortNames"]).iter().map(|name| ("short name", text(name))));
    labels.extend(items(&names["categories"]).iter().map(|name| ("category", text(name))));
    labels.extend(versions.iter().map(|version| ("version", text(&version["name"]))));
    for (what, label) in labels {
        mistakes.extend(check_dns_label(what, label).err());
        if label.starts_with(|first: char| first.is_ascii_digit()) {
            mistakes.push(format!("the {what} {label:?} must begin with a letter"));
        }
    }
    if versions.iter().filter(|version| version["storage"] == true).count() != 1 {
        mistakes.push("exactly one version must be the stored one".into());
    }
    for version in versions {
        mistakes.extend(items(&version["additionalPrinterColumns"]).iter().filter_map(column_mistake));
        for (field, start) in [("specReplicasPath", ".spec."), ("statusReplicasPath", ".status.")] {
            if version["subresources"]["scale"][field].as_str().is_some_and(|path| !path.starts_with(start)) {
                mistakes.push(format!("the scale subresource's {field} must begin with {start}"));
            }
        }
    }
    mistakes
}

fn group_mistake(crd: &Value) -> Option<String> {
    let group = text(&crd["spec"]["group"]);
    let name = format!("{}.{group}", text(&crd["spec"]["names"]["plural"]));
    // A part of a group may be longer than a label.
    let is_part = |part: &str| {
        let is_allowed = part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        is_allowed && !part.is_empty() && part.trim_matches('-') == part
    };
    let is_protected = [".k8s.io", ".kubernetes.io"].iter().any(|domain| format!(".{group}").ends_with(domain));
    if !group.contains('.') || !group.split('.').all(is_part) {
        Some(format!("the group {group:?} must be a domain in lower case with a dot, such as example.com"))
    } else if is_protected && crd["metadata"]["annotations"][APPROVAL].is_null() {
        Some(format!("the group {group} belongs to Kubernetes; choose another, or add the annotation {APPROVAL}"))
    } else {
        (crd["metadata"]["name"] != name || name.len() > 253)
            .then(|| format!("its name must be {name}, and have at most 253 characters"))
    }
}

fn column_mistake(column: &Value) -> Option<String> {
    let is_valid = !text(&column["name"]).is_empty()
        && COLUMN_TYPES.contains(&text(&column["type"]))
        && COLUMN_FORMATS.contains(&text(&column["format"]))
        && text(&column["jsonPath"]).starts_with('.');
    (!is_valid).then(|| {
        let (name, types) = (&column["name"], COLUMN_TYPES.join(", "));
        format!("the column {name} needs a name, a path that begins with a dot, a known format and a type of {types}")
    })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

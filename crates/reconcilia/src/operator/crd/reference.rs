//! Describes CRDs in Markdown, for those who write the objects.

use std::cmp::Reverse;

use kube::core::Version;
use serde_json::Value;

use super::narrowing::{demanded, type_name};
use crate::json::items;

/// The keywords that a reader needs, each with the words that go before its value.
const DEMANDS: [(&str, &str); 11] = [
    ("default", "Default"),
    ("enum", "One of"),
    ("minimum", "Minimum"),
    ("maximum", "Maximum"),
    ("minLength", "Least length"),
    ("maxLength", "Greatest length"),
    ("minItems", "Fewest items"),
    ("maxItems", "Most items"),
    ("minProperties", "Fewest keys"),
    ("maxProperties", "Most keys"),
    ("pattern", "Pattern"),
];

pub(in crate::operator) fn reference(crds: &[Value]) -> String {
    let mut page = String::from("# API reference\n");
    for spec in crds.iter().map(|crd| &crd["spec"]) {
        let mut served = Vec::from_iter(items(&spec["versions"]).iter().filter(|version| version["served"] == true));
        served.sort_by_key(|version| Reverse(Version::parse(text(&version["name"])).priority()));
        for version in served {
            let [kind, group, name] = [&spec["names"]["kind"], &spec["group"], &version["name"]].map(text);
            let scope = if spec["scope"] == "Cluster" { "Cluster-scoped" } else { "Namespaced" };
            let deprecation = if version["deprecated"] == true { " This version is deprecated." } else { "" };
            page += &format!("\n## {kind} ({group}/{name})\n\n{scope}.{deprecation}\n\n");
            page += "| Field | Type | Required | Description |\n|---|---|---|---|\n";
            add_fields(&mut page, "", &version["schema"]["openAPIV3Schema"]);
        }
    }
    page
}

fn add_fields(page: &mut String, path: &str, schema: &Value) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        let required = if demanded(schema).any(|it| it == name) { "yes" } else { "" };
        let description = match &*path {
            // Its default is there for the runtime, and says nothing to a user.
            "status" => "What the operator reports.".into(),
            "status.observedGeneration" if field["description"].is_null() => {
                "The `metadata.generation` that the status is about.".into()
            }
            "status.conditions" if field["description"].is_null() => {
                "`Ready` says whether all is as the spec asks, and if not, why.".into()
            }
            _ => describe(field),
        };
        *page += &format!("| {} | {} | {required} | {description} |\n", code(&path), full_type(field));
        add_fields(page, &path, field);
    }
    for (inner, step) in [(&schema["items"], "[]"), (&schema["additionalProperties"], ".*")] {
        if inner.is_object() {
            add_fields(page, &format!("{path}{step}"), inner);
        }
    }
}

fn full_type(schema: &Value) -> String {
    match (&schema["items"], &schema["additionalProperties"]) {
        (item @ Value::Object(_), _) => format!("list of {}", full_type(item)),
        (_, value @ Value::Object(_)) => format!("map of {}", full_type(value)),
        _ => type_name(schema).into(),
    }
}

/// A description is a doc comment, and so is Markdown already. It must only keep to its cell.
fn describe(schema: &Value) -> String {
    let mut parts = vec![text(&schema["description"]).replace('|', "\\|")];
    parts.extend(demands(schema));
    let of_each = [&schema["items"], &schema["additionalProperties"]].into_iter().flat_map(demands);
    parts.extend(of_each.map(|demand| format!("For each: {demand}")));
    Vec::from_iter(parts.join(" ").split_whitespace()).join(" ")
}

fn demands(schema: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (keyword, words) in DEMANDS.into_iter().filter(|(keyword, _)| !schema[keyword].is_null()) {
        let is_excluded = matches!(keyword, "minimum" | "maximum") && schema[format!("exclusive{words}")] == true;
        let value = match &schema[keyword] {
            Value::Array(all) if keyword == "enum" => {
                Vec::from_iter(all.iter().filter(|it| !it.is_null()).map(shown)).join(", ")
            }
            one => shown(one),
        };
        found.push(format!("{words} {value}{}.", if is_excluded { ", exclusive" } else { "" }));
    }
    let rules = items(&schema["x-kubernetes-validations"]).iter();
    found.extend(rules.map(|rule| format!("Rule {}.", shown(&rule["rule"]))));
    found
}

fn shown(value: &Value) -> String {
    code(&match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        // A bound is a float in a CRD, also for an integer.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    })
}

fn code(text: &str) -> String {
    let longest_run = text.split(|it| it != '`').map(str::len).max().unwrap_or(0);
    let (fence, space) = ("`".repeat(longest_run + 1), if longest_run > 0 { " " } else { "" });
    format!("{fence}{space}{}{space}{fence}", text.replace('|', "\\|"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_field_has_one_row_whatever_its_texts_hold() {
        let port = json!({"type": "integer", "minimum": 0.0, "exclusiveMinimum": true, "description": "a | b\n\nc"});
        let schema = json!({"required": ["mode", "ports"], "properties": {
            "mode": {"type": "string", "default": "a", "enum": ["a", "`", null], "x-kubernetes-validations": [{"rule": "x\n|| y"}]},
            "names": {"type": "object", "additionalProperties": {"type": "string", "maxLength": 3}},
            "ports": {"type": "array", "items": {"type": "object", "properties": {"port": port}}},
        }});
        let versions = json!([{"name": "v0"}, {"name": "v1", "served": true, "schema": {"openAPIV3Schema": schema}}]);
        let page = reference(&[json!({"spec": {"group": "a.io", "names": {"kind": "Cup"}, "versions": versions}})]);
        let expected = [
            "# API reference\n\n## Cup (a.io/v1)\n\nNamespaced.\n",
            "| Field | Type | Required | Description |\n|---|---|---|---|",
            r"| `mode` | string |  | Default `a`. One of `a`, `` ` ``. Rule `x \|\| y`. |",
            "| `names` | map of string |  | For each: Greatest length `3`. |",
            "| `ports` | list of object | yes |  |",
            r"| `ports[].port` | integer |  | a \| b c Minimum `0`, exclusive. |",
        ];
        assert_eq!(page, expected.join("\n") + "\n");
    }
}

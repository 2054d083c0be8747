//! Random values that fit a CRD's schema, but for its CEL rules.

use anyhow::Context;
use fastrand::Rng;
use regex::Regex;
use serde_json::{Map, Value, json};

const STRINGS: [&str; 12] = ["", "a", "1", "8080", "true", "30s", "5m", "1Gi", "1.2.3", "example.com", "a b", "é\"/~"];
const NUMBERS: [i64; 9] = [0, 1, 2, 7, 60, 90, 1000, -1, 2_000_000_000];

/// `None` if it knows of no such value. That is an error for a field that is required.
pub(super) fn random(rng: &mut Rng, schema: &Value) -> anyhow::Result<Option<Value>> {
    let bound = |name: &str| schema[name].as_f64();
    let is_within = |number: f64, least: &str, most: &str| {
        bound(least).is_none_or(|least| number >= least) && bound(most).is_none_or(|most| number <= most)
    };
    let mut values = match schema["type"].as_str() {
        _ if let Some(allowed) = schema["enum"].as_array() => {
            allowed.iter().filter(|it| !it.is_null()).cloned().collect()
        }
        Some("object") => return random_object(rng, schema).map(Some),
        Some("array") => {
            let [least, most] =
                [bound("minItems").unwrap_or(0.), bound("maxItems").unwrap_or(f64::MAX)].map(|it| it as usize);
            let items = (0..rng.usize(least..least + 4).min(most)).map(|_| random(rng, &schema["items"]));
            return Ok(items.collect::<anyhow::Result<Option<Vec<_>>>>()?.map(Value::Array));
        }
        Some("boolean") => vec![json!(true), json!(false)],
        Some("integer" | "number") => {
            let edges = ["minimum", "maximum"].into_iter().filter_map(bound).map(|edge| edge as i64);
            NUMBERS
                .into_iter()
                .chain(edges)
                .filter(|it| is_within(*it as f64, "minimum", "maximum"))
                .map(Value::from)
                .collect()
        }
        Some("string") if schema["format"] == "date-time" => vec![json!("2030-01-02T03:04:05Z")],
        Some("string") if schema["format"] == "byte" => vec![json!("AAEC")],
        Some("string") => {
            let pattern = Regex::new(schema["pattern"].as_str().unwrap_or_default())?;
            let fits = |text: &&str| {
                pattern.is_match(text) && is_within(text.chars().count() as f64, "minLength", "maxLength")
            };
            STRINGS.into_iter().filter(fits).map(Value::from).collect()
        }
        _ if schema["x-kubernetes-int-or-string"] == true => vec![json!(1), json!("1"), json!("1Gi")],
        _ => vec![json!(1), json!("a"), json!({"a": [1, {"b": true}]})],
    };
    values.extend(["example", "default"].iter().map(|name| &schema[name]).filter(|it| !it.is_null()).cloned());
    Ok(rng.choice(values))
}

fn random_object(rng: &mut Rng, schema: &Value) -> anyhow::Result<Value> {
    let requires =
        |schema: &Value, name: &str| schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
    // An enum of Rust's is one of several sets of required fields.
    let variants = schema["oneOf"].as_array().map_or(&[][..], Vec::as_slice);
    let (variant, mut fields) = (rng.choice(variants).unwrap_or(&Value::Null), Map::new());
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        if requires(schema, name) || requires(variant, name) {
            let value =
                random(rng, field)?.with_context(|| format!("no known value fits {name}; give its schema an example"));
            fields.insert(name.clone(), value?);
        } else if !variants.iter().any(|other| requires(other, name))
            && (field.get("default").is_some() || rng.u8(..3) > 0)
        {
            fields.extend(random(rng, field)?.map(|value| (name.clone(), value)));
        }
    }
    if schema["additionalProperties"].is_object() || schema["x-kubernetes-preserve-unknown-fields"] == true {
        for name in &["one", "two"][..rng.usize(..=2)] {
            fields.extend(random(rng, &schema["additionalProperties"])?.map(|value| (name.to_string(), value)));
        }
    }
    Ok(fields.into())
}

/// The same with some fields taken out, as server-side apply asks about it.
pub(super) fn partial(rng: &mut Rng, value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = Vec::from_iter(fields.iter().filter(|_| rng.u8(..4) > 0));
            kept.into_iter().map(|(name, field)| (name.clone(), partial(rng, field))).collect()
        }
        Value::Array(items) => items.iter().map(|item| partial(rng, item)).collect(),
        other => other.clone(),
    }
}

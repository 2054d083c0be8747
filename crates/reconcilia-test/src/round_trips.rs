//! Checks an operator's conversions on random objects, with no cluster.

mod random;

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use kube::core::Version;
use reconcilia::Operator;
use serde_json::{Value, json};

use self::random::{partial, random};
use crate::crds::has_webhook;

const SEEDS: u64 = 100;

/// Takes random objects of each version, whole and partial, to each other version and back.
///
/// It fails if one does not come back the same, if a function panics, or if a result lacks a required field or has a value
/// outside an enum. From an older version to a newer, the two directions must also agree without the annotation's help, and
/// each field must arrive, but for those at or below the pointers in `dropped`. So a forgotten `rename` fails.
///
/// A string with a `pattern` is drawn from some usual ones, and from its schema's `example` and `default`.
pub fn check_round_trips(operator: &Operator, dropped: &[&str]) -> anyhow::Result<()> {
    let crds = Vec::from_iter(operator.crds().into_iter().filter(has_webhook));
    if crds.is_empty() {
        operator.manifests("none", "default", &Default::default())?;
        bail!("the operator has no conversion");
    }
    for spec in crds.iter().map(|crd| &crd.spec) {
        let sides = Vec::from_iter(spec.versions.iter().map(|version| Side {
            api_version: format!("{}/{}", spec.group, version.name),
            version: Version::parse(&version.name),
            schema: json!(version.schema)["openAPIV3Schema"].take(),
        }));
        for from in &sides {
            for to in sides.iter().filter(|to| to.version != from.version) {
                let trip = Trip { operator, kind: &spec.names.kind, from, to };
                trip.check(dropped)
                    .with_context(|| format!("{} from {} to {}", trip.kind, from.api_version, to.api_version))?;
            }
        }
    }
    Ok(())
}

struct Side {
    api_version: String,
    version: Version,
    schema: Value,
}

struct Trip<'a> {
    operator: &'a Operator,
    kind: &'a str,
    from: &'a Side,
    to: &'a Side,
}

impl Trip<'_> {
    fn check(&self, dropped: &[&str]) -> anyhow::Result<()> {
        let (mut sent, mut returned) = (BTreeSet::new(), BTreeSet::new());
        for seed in 0..SEEDS {
            let rng = &mut Rng::with_seed(seed);
            let whole = random(rng, &self.from.schema)?.context("no object fits the schema")?;
            let (part, whole) = (self.object(partial(rng, &whole)), self.object(whole));
            self.there_and_back(&part).with_context(|| format!("with the partial object {part}"))?;
            let mut check_whole = || {
                let there = self.there_and_back(&whole)?;
                check_fits(&self.to.schema, &there, "")?;
                if self.from.version.generation() < self.to.version.generation() {
                    let back = self.bare(&without_annotations(there.clone()), self.from)?;
                    let (again, there) = (self.bare(&back, self.to)?, without_annotations(there));
                    ensure!(
                        again == there,
                        "the two directions disagree: {there} goes back to {back}, and that gives {again}"
                    );
                    collect_fields(&whole, "", &mut sent);
                    collect_fields(&back, "", &mut returned);
                }
                Ok(())
            };
            check_whole().with_context(|| format!("with {whole}"))?;
        }
        let is_dropped = |field: &str| dropped.iter().any(|it| format!("{field}/").starts_with(&format!("{it}/")));
        let lost = Vec::from_iter(sent.difference(&returned).filter(|field| !is_dropped(field)).map(String::as_str));
        ensure!(lost.is_empty(), "{} never arrives; convert it, or name it as dropped", lost.join(", "));
        Ok(())
    }

    fn object(&self, mut content: Value) -> Value {
        content["apiVersion"] = json!(self.from.api_version);
        (content["kind"], content["metadata"]) = (json!(self.kind), json!({"name": "random"}));
        content
    }

    /// Returns it at the other version.
    fn there_and_back(&self, object: &Value) -> anyhow::Result<Value> {
        let there = self.operator.convert(object.clone(), &self.to.api_version)?;
        let back = self.bare(&there, self.from)?;
        ensure!(back == *object, "it comes back as {back}");
        Ok(there)
    }

    fn bare(&self, object: &Value, side: &Side) -> anyhow::Result<Value> {
        self.operator.convert(object.clone(), &side.api_version).map(without_annotations)
    }
}

fn without_annotations(mut object: Value) -> Value {
    object["metadata"] = json!({"name": object["metadata"]["name"]});
    object
}

/// The pointer of each value, with `*` for the items of a list.
fn collect_fields(value: &Value, pointer: &str, all: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| collect_fields(it, &format!("{pointer}/{name}"), all))
        }
        Value::Array(items) => items.iter().for_each(|item| collect_fields(item, &format!("{pointer}/*"), all)),
        _ => drop(all.insert(pointer.into())),
    }
}

/// Conversion itself sees to the names and the types.
fn check_fits(schema: &Value, value: &Value, pointer: &str) -> anyhow::Result<()> {
    let allowed = schema["enum"].as_array();
    ensure!(
        allowed.is_none_or(|all| all.contains(value)),
        "{pointer} becomes {value}, which is none of {}",
        schema["enum"]
    );
    for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        let is_there = value.get(name).or(schema["properties"][name].get("default")).is_some();
        ensure!(
            is_there || value.is_null(),
            "the result lacks {pointer}/{name}, which is required; convert it, or check the pointers of its conversion"
        );
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let declared = schema["properties"].get(name).unwrap_or(&schema["additionalProperties"]);
        check_fits(declared, field, &format!("{pointer}/{name}"))?;
    }
    value
        .as_array()
        .into_iter()
        .flatten()
        .try_for_each(|item| check_fits(&schema["items"], item, &format!("{pointer}/*")))
}

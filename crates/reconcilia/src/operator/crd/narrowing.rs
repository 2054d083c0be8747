//! Finds where a new schema refuses or drops what an old one has accepted.
//!
//! Patterns and CEL rules cannot be compared, so any new one counts.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::json::{items, same};

const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";

static ANYTHING: LazyLock<Value> = LazyLock::new(|| json!({KEEPS_UNKNOWN: true}));
static ANY_TEXT: LazyLock<Value> = LazyLock::new(|| json!({"type": "string"}));

/// One line for each place, as in `spec.ports[].name is removed`.
pub(super) fn narrowings(old: &Value, new: &Value) -> Vec<String> {
    let mut found = Vec::new();
    Place { path: String::new(), old, new }.compare(&mut found);
    found
}

struct Place<'a> {
    path: String,
    old: &'a Value,
    new: &'a Value,
}

impl Place<'_> {
    fn compare(&self, found: &mut Vec<String>) {
        let name = if self.path.is_empty() { "the object" } else { &self.path };
        if !types(self.old).iter().all(|it| types(self.new).contains(it)) {
            return found.push(format!(
                "{name} changes its type from {} to {}",
                type_name(self.old),
                type_name(self.new)
            ));
        }
        let changes = [self.values(), self.numbers(), self.sizes(), self.rules(), self.merging()];
        found.extend(changes.into_iter().flatten().map(|change| format!("{name} {change}")));
        if self.old["items"].is_object() && self.new["items"].is_object() {
            Place { path: format!("{}[]", self.path), old: &self.old["items"], new: &self.new["items"] }.compare(found);
        }
        if types(self.old).contains(&"object") {
            self.compare_fields(found);
        }
    }

    fn compare_fields(&self, found: &mut Vec<String>) {
        let path = |field: &str| if self.path.is_empty() { field.to_owned() } else { format!("{}.{field}", self.path) };
        let mut compare = |field: &str, old: Option<&Value>, new: Option<&Value>| match (old, new) {
            (Some(old), Some(new)) if !std::ptr::eq(new, &*ANYTHING) => {
                Place { path: path(field), old, new }.compare(found);
            }
            (Some(_), None) => found.push(format!("{} is removed", path(field))),
            _ => {}
        };
        let added = fields(self.new).filter(|field| self.old["properties"][field].is_null());
        for field in fields(self.old).chain(added).filter(|field| !self.is_the_servers(field)) {
            compare(field, schema_of(self.old, field), schema_of(self.new, field));
        }
        // Of the metadata, a schema may constrain only the names.
        for name in ["name", "generateName"].into_iter().filter(|_| self.is_the_servers("metadata")) {
            let [old, new] = [self.old, self.new].map(|it| it["properties"]["metadata"]["properties"].get(name));
            compare(&format!("metadata.{name}"), old.or(Some(&ANY_TEXT)), new.or(Some(&ANY_TEXT)));
        }
        compare("*", other_fields(self.old), other_fields(self.new));
        let was_demanded = Vec::from_iter(demanded(self.old));
        let newly = demanded(self.new).filter(|field| !was_demanded.contains(field) && !self.is_the_servers(field));
        found.extend(newly.map(|field| format!("{} is now required", path(field))));
    }

    /// The server keeps these whether or not a schema has them.
    fn is_the_servers(&self, field: &str) -> bool {
        let is_resource = self.path.is_empty() || self.new["x-kubernetes-embedded-resource"] == true;
        is_resource && matches!(field, "apiVersion" | "kind" | "metadata")
    }

    /// The new value of a keyword, unless it is absent or as it was.
    fn changed(&self, keyword: &str) -> Option<&Value> {
        self.new.get(keyword).filter(|new| !same(new, &self.old[keyword]))
    }

    fn values(&self) -> Vec<String> {
        let mut found = Vec::new();
        if self.old["nullable"] == true && self.new["nullable"] != true && self.new["default"].is_null() {
            found.push("can no longer be null".into());
        }
        // What a client leaves out would mean something else.
        if let Some(default) = self.old.get("default").filter(|old| !same(old, &self.new["default"])) {
            found.push(format!("no longer has the default {default}"));
        }
        match (self.old["enum"].as_array(), self.changed("enum")) {
            (None, Some(allowed)) => found.push(format!("is now limited to {allowed}")),
            (Some(old), Some(allowed)) => {
                let lost = old.iter().filter(|value| !value.is_null() && !has(allowed, value));
                found.extend(lost.map(|value| format!("no longer allows {value}")));
            }
            (_, None) => {}
        }
        found.extend(self.changed("pattern").map(|pattern| format!("must now match {pattern}")));
        // The format of an integer is one of its bounds.
        let format = self.changed("format").filter(|format| self.new["type"] != "integer" && **format != "double");
        found.extend(format.map(|format| format!("must now have the format {format}")));
        found
    }

    fn numbers(&self) -> Vec<String> {
        let mut found = Vec::new();
        let (old, new) = (Range::of(self.old), Range::of(self.new));
        if types(self.old).contains(&"integer") {
            let word = |is_open, open, closed| if is_open { open } else { closed };
            if (new.least, new.excludes_least) > (old.least, old.excludes_least) {
                found.push(format!("must now be {} {}", word(new.excludes_least, "above", "at least"), new.least));
            }
            if (new.most, !new.excludes_most) < (old.most, !old.excludes_most) {
                found.push(format!("must now be {} {}", word(new.excludes_most, "below", "at most"), new.most));
            }
        }
        let step = self.changed("multipleOf").and_then(Value::as_f64);
        let step = step.filter(|step| self.old["multipleOf"].as_f64().is_none_or(|old| old % step != 0.0));
        found.extend(step.map(|step| format!("must now be a multiple of {step}")));
        found
    }

    fn sizes(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (suffix, unit) in [("Length", "characters"), ("Items", "items"), ("Properties", "fields")] {
            let least = |schema: &Value| schema[format!("min{suffix}")].as_u64().unwrap_or(0);
            let most = |schema: &Value| schema[format!("max{suffix}")].as_u64().unwrap_or(u64::MAX);
            if least(self.new) > least(self.old) {
                found.push(format!("must now have at least {} {unit}", least(self.new)));
            }
            if most(self.new) < most(self.old) {
                found.push(format!("must now have at most {} {unit}", most(self.new)));
            }
        }
        found
    }

    fn rules(&self) -> Vec<String> {
        let rules = |schema: &Value| {
            Value::from_iter(items(&schema["x-kubernetes-validations"]).iter().map(|it| it["rule"].clone()))
        };
        let (old, new) = (rules(self.old), rules(self.new));
        let added = items(&new).iter().filter(|rule| !has(&old, rule));
        let mut found = Vec::from_iter(added.map(|rule| format!("must now pass the rule {rule}")));
        for keyword in ["anyOf", "oneOf", "allOf", "not"] {
            let (old, Some(new)) = (&self.old[keyword], self.changed(keyword)) else { continue };
            let is_wider = match keyword {
                "anyOf" if self.new[INT_OR_STRING] == true => true,
                "anyOf" | "oneOf" => old.is_array() && items(old).iter().all(|choice| has(new, choice)),
                "allOf" => items(new).iter().all(|demand| has(old, demand)),
                _ => false,
            };
            found.extend((!is_wider).then(|| format!("must now pass another `{keyword}`")));
        }
        found
    }

    /// These decide what counts as a duplicate, and what an apply replaces.
    fn merging(&self) -> Vec<String> {
        let keywords = [("list-type", "atomic"), ("list-map-keys", ""), ("map-type", "granular")];
        let differs = |(keyword, usual): &(&str, &str)| {
            let of = |schema: &Value| schema.get(format!("x-kubernetes-{keyword}")).cloned().unwrap_or(json!(usual));
            of(self.old) != of(self.new)
        };
        keywords.into_iter().filter(differs).map(|(keyword, _)| format!("has another x-kubernetes-{keyword}")).collect()
    }
}

struct Range {
    least: f64,
    excludes_least: bool,
    most: f64,
    excludes_most: bool,
}

impl Range {
    fn of(schema: &Value) -> Self {
        let (floor, ceiling) = match schema["format"].as_str() {
            _ if schema["type"] != "integer" => (f64::NEG_INFINITY, f64::INFINITY),
            Some("int8") => (i8::MIN.into(), i8::MAX.into()),
            Some("int16") => (i16::MIN.into(), i16::MAX.into()),
            Some("int32") => (i32::MIN.into(), i32::MAX.into()),
            Some("uint8") => (0.0, u8::MAX.into()),
            Some("uint16") => (0.0, u16::MAX.into()),
            Some("uint32") => (0.0, u32::MAX.into()),
            // The server's integers end where an i64 does.
            Some("uint" | "uint64") => (0.0, i64::MAX as f64),
            _ => (i64::MIN as f64, i64::MAX as f64),
        };
        Self {
            least: schema["minimum"].as_f64().map_or(floor, |least| least.max(floor)),
            excludes_least: schema["exclusiveMinimum"] == true,
            most: schema["maximum"].as_f64().map_or(ceiling, |most| most.min(ceiling)),
            excludes_most: schema["exclusiveMaximum"] == true,
        }
    }
}

fn has(list: &Value, wanted: &Value) -> bool {
    items(list).iter().any(|item| same(item, wanted))
}

fn types(schema: &Value) -> Vec<&str> {
    match schema["type"].as_str() {
        _ if schema[INT_OR_STRING] == true => vec!["integer", "string"],
        Some("number") => vec!["integer", "number"],
        Some(one) => vec![one],
        None => vec!["array", "boolean", "integer", "number", "object", "string"],
    }
}

pub(super) fn type_name(schema: &Value) -> &str {
    if schema[INT_OR_STRING] == true { "integer or string" } else { schema["type"].as_str().unwrap_or("any") }
}

fn fields(schema: &Value) -> impl Iterator<Item = &str> {
    schema["properties"].as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str))
}

/// The fields that a client must send. The server fills in one that has a default.
pub(super) fn demanded(schema: &Value) -> impl Iterator<Item = &str> {
    let required = items(&schema["required"]).iter().filter_map(Value::as_str);
    required.filter(|field| schema["properties"][field]["default"].is_null())
}

/// `None` means that the server prunes the field.
fn schema_of<'a>(schema: &'a Value, field: &str) -> Option<&'a Value> {
    schema["properties"].get(field).or_else(|| other_fields(schema))
}

fn other_fields(schema: &Value) -> Option<&Value> {
    let others = &schema["additionalProperties"];
    if others.is_object() {
        Some(others)
    } else {
        (*others == true || schema[KEEPS_UNKNOWN] == true).then(|| &*ANYTHING)
    }
}

#[cfg(test)]
mod tests;

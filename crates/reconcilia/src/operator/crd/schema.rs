//! What the server would refuse of a version's schema, as far as that shows without compiling CEL or a pattern.

use serde_json::Value;

use super::cel::{escape, mentions, tokens};
use crate::json::{items, same};

const TYPES: [&str; 6] = ["object", "array", "string", "integer", "number", "boolean"];
const UNSUPPORTED: [&str; 6] = ["$schema", "id", "definitions", "dependencies", "patternProperties", "additionalItems"];
const JUNCTORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "not"];
const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const MAP_TYPE: &str = "x-kubernetes-map-type";

pub(super) fn mistakes(version: &Value) -> Vec<String> {
    let (root, name) = (&version["schema"]["openAPIV3Schema"], version["name"].as_str().unwrap_or_default());
    let mut mistakes = Vec::new();
    let mut place = Place { path: name.into(), is_root: true, has_old_value: true, mistakes: &mut mistakes };
    place.refuse_if(root["type"] != "object" && root[KEEPS_UNKNOWN] != true, "must be an object");
    place.refuse_if(has(root, "additionalProperties"), "must not be a map");
    if has(&version["subresources"], "status") {
        for keyword in JUNCTORS.iter().chain(&["enum", "minProperties", "maxProperties", "default"]) {
            place.refuse_if(has(root, keyword), &format!("cannot have {keyword} beside a status subresource"));
        }
    }
    let status = &root["properties"]["status"];
    place.below(".status").refuse_if(
        status["type"] == "object" && items(&status["enum"]).iter().any(Value::is_string),
        "is an enum of strings, which has no room for conditions; make it a field of a struct",
    );
    place.check(root);
    mistakes
}

fn has(schema: &Value, keyword: &str) -> bool {
    !schema[keyword].is_null()
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// One schema in the tree, and where its mistakes go.
struct Place<'a> {
    path: String,
    is_root: bool,
    /// The server finds an old value only outside lists, and in those that are maps.
    has_old_value: bool,
    mistakes: &'a mut Vec<String>,
}

impl Place<'_> {
    fn refuse(&mut self, mistake: &str) {
        self.mistakes.push(format!("{} {mistake}", self.path));
    }

    fn refuse_if(&mut self, is_wrong: bool, mistake: &str) {
        if is_wrong {
            self.refuse(mistake);
        }
    }

    fn below(&mut self, step: &str) -> Place<'_> {
        let path = format!("{}{step}", self.path);
        Place { path, is_root: false, has_old_value: self.has_old_value, mistakes: self.mistakes }
    }

    fn check(&mut self, schema: &Value) {
        if has(schema, "$ref") {
            return self.refuse("is a $ref; a CRD cannot hold a type that contains itself");
        }
        self.check_keywords(schema);
        self.check_type(schema);
        self.check_list(schema);
        self.check_junctors(schema);
        items(&schema["x-kubernetes-validations"]).iter().for_each(|rule| self.check_rule(schema, rule));
        if let Some(misfit) = schema.get("default").and_then(|default| misfit(schema, default)) {
            self.refuse(&format!("has the default {}, which {misfit}", schema["default"]));
        }
        properties(schema).for_each(|(name, field)| self.below(&format!(".{name}")).check(field));
        if schema["additionalProperties"].is_object() {
            self.below(".*").check(&schema["additionalProperties"]);
        }
        if schema["items"].is_object() {
            let mut item = self.below("[]");
            item.has_old_value &= schema[LIST_TYPE] == "map";
            item.check(&schema["items"]);
        }
    }

    fn check_keywords(&mut self, schema: &Value) {
        for keyword in UNSUPPORTED {
            self.refuse_if(has(schema, keyword), &format!("has {keyword}, which a CRD does not support"));
        }
        self.refuse_if(schema["uniqueItems"] == true, &format!("has uniqueItems; use {LIST_TYPE}: set"));
        self.refuse_if(schema["items"].is_array(), "is a tuple; use a struct or a list of one type");
        self.refuse_if(schema[KEEPS_UNKNOWN] == false, &format!("must leave out {KEEPS_UNKNOWN} or set it to true"));
        let is_map = has(schema, "additionalProperties") && schema["additionalProperties"] != true;
        self.refuse_if(
            is_map && properties(schema).next().is_some(),
            "has properties beside additionalProperties; give the map a field of its own",
        );
    }

    fn check_type(&mut self, schema: &Value) {
        let is_open = schema[KEEPS_UNKNOWN] == true || schema[INT_OR_STRING] == true;
        match schema["type"].as_str() {
            None => self.refuse_if(!is_open, &format!("has no type; give it one, or set {KEEPS_UNKNOWN}")),
            Some("array") => self.refuse_if(!has(schema, "items"), "is a list without a schema for its items"),
            Some(other) => self.refuse_if(!TYPES.contains(&other), &format!("has the unsupported type {other}")),
        }
        for keyword in
            [EMBEDDED, MAP_TYPE].into_iter().filter(|keyword| has(schema, keyword) && schema[keyword] != false)
        {
            self.refuse_if(schema["type"] != "object", &format!("has {keyword} but is no object"));
        }
        self.refuse_if(
            schema[EMBEDDED] == true && !is_open && properties(schema).next().is_none(),
            &format!("is an embedded resource, so it needs properties or {KEEPS_UNKNOWN}"),
        );
    }

    fn check_list(&mut self, list: &Value) {
        let (item, keys) = (&list["items"], items(&list[LIST_KEYS]));
        self.refuse_if(
            keys.is_empty() == (list[LIST_TYPE] == "map"),
            &format!("needs both {LIST_TYPE}: map and {LIST_KEYS}"),
        );
        let Some(list_type) = list[LIST_TYPE].as_str() else { return };
        self.refuse_if(list["type"] != "array", &format!("has {LIST_TYPE} but is no list"));
        self.refuse_if(list_type != "atomic" && item["nullable"] == true, "is a set or a map, so no item can be null");
        let is_granular = item["type"] == "object" && item[MAP_TYPE] != "atomic"
            || has(item, LIST_TYPE) && item[LIST_TYPE] != "atomic";
        self.refuse_if(list_type == "set" && is_granular, "is a set, so its items must be scalar or atomic");
        self.refuse_if(!["atomic", "set", "map"].contains(&list_type), &format!("has an unknown {LIST_TYPE}"));
        for (position, key) in keys.iter().enumerate() {
            let field = &item["properties"][key.as_str().unwrap_or_default()];
            let is_scalar = field.is_object() && field["type"] != "object" && field["type"] != "array";
            let is_always_there =
                (items(&item["required"]).contains(key) || has(field, "default")) && field["nullable"] != true;
            self.refuse_if(
                !is_scalar || !is_always_there || keys[..position].contains(key),
                &format!(
                    "has the key {key}, which must be named once and be a scalar that is required or has a default"
                ),
            );
        }
    }

    /// The branches of `oneOf` and its like may only constrain values. Those of an int-or-string also name its types.
    fn check_junctors(&mut self, schema: &Value) {
        for junctor in JUNCTORS {
            let branches =
                schema.get(junctor).map(|all| all.as_array().map_or(std::slice::from_ref(all), Vec::as_slice));
            for branch in branches.into_iter().flatten() {
                self.below(&format!(" ({junctor})")).check_branch(branch, is_int_or_string(schema));
            }
        }
    }

    fn check_branch(&mut self, branch: &Value, may_name_types: bool) {
        self.check_keywords(branch);
        for (keyword, _) in branch.as_object().into_iter().flatten().filter(|(_, value)| **value != false) {
            let is_structure = keyword.starts_with("x-kubernetes-")
                || ["$ref", "title", "description", "default", "nullable", "additionalProperties"]
                    .contains(&&**keyword)
                || keyword == "type" && !may_name_types;
            self.refuse_if(
                is_structure,
                &format!("cannot have {keyword} in a branch; an enum's variants must share a type"),
            );
        }
        self.check_junctors(branch);
        properties(branch).for_each(|(name, field)| self.below(&format!(".{name}")).check_branch(field, false));
        if branch["items"].is_object() {
            self.below("[]").check_branch(&branch["items"], false);
        }
    }

    fn check_rule(&mut self, schema: &Value, rule: &Value) {
        let text = rule["rule"].as_str().unwrap_or_default();
        self.refuse_if(text.trim().is_empty(), "has an empty rule");
        let is_transition = mentions(text, &["oldSelf"]);
        self.refuse_if(is_transition && !self.has_old_value, "has a rule with oldSelf inside a list that is no map");
        self.refuse_if(
            !is_transition && rule["optionalOldSelf"] == true,
            "has optionalOldSelf on a rule without oldSelf",
        );
        let has_lines = rule["message"].as_str().is_some_and(|message| message.trim().contains('\n'));
        self.refuse_if(has_lines, "has a rule whose message has more than one line");
        if schema["type"] != "object" || has(schema, "additionalProperties") {
            return;
        }
        let is_resource = self.is_root || schema[EMBEDDED] == true;
        let is_field = |word: &str| {
            is_resource && ["apiVersion", "kind", "metadata"].contains(&word)
                || properties(schema).any(|(name, _)| name == word || escape(name).is_some_and(|name| name == word))
        };
        let unknown = |run: &[&str]| match *run {
            [before, "self", ".", word, after] if before != "." && after != "(" && word != "?" && !is_field(word) => {
                Some(format!("has a rule that reads self.{word}, which is not one of its fields"))
            }
            _ => None,
        };
        if let Some(mistake) = [&[""], &tokens(text)[..], &[""]].concat().windows(5).find_map(unknown) {
            self.refuse(&mistake);
        }
    }
}

fn is_int_or_string(schema: &Value) -> bool {
    matches!(items(&schema["anyOf"]), [first, second] if first["type"] == "integer" && second["type"] == "string")
}

/// Why a default does not fit its schema, in words that follow "which".
fn misfit(schema: &Value, value: &Value) -> Option<String> {
    let is_of_type = match schema["type"].as_str() {
        _ if value.is_null() || schema[INT_OR_STRING] == true => return None,
        Some("object") => value.is_object(),
        Some("array") => value.is_array(),
        Some("string") => value.is_string(),
        Some("boolean") => value.is_boolean(),
        Some("integer" | "number") => value.is_number(),
        _ => true,
    };
    if !is_of_type {
        return Some(format!("is not of the type {}", schema["type"]));
    }
    if has(schema, "enum") && !items(&schema["enum"]).iter().any(|allowed| same(allowed, value)) {
        return Some("is none of the enum's values".into());
    }
    let (size, least, most) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum"),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems"),
        Value::Object(fields) => (fields.len() as f64, "minProperties", "maxProperties"),
        Value::Bool(_) | Value::Null => return None,
    };
    if schema[least].as_f64().is_some_and(|least| size < least) || schema[most].as_f64().is_some_and(|most| size > most)
    {
        return Some(format!("is outside {least} and {most}"));
    }
    let is_missing =
        |name: &&str| value.is_object() && value.get(name).is_none() && !has(&schema["properties"][name], "default");
    if let Some(name) = items(&schema["required"]).iter().filter_map(Value::as_str).find(is_missing) {
        return Some(format!("lacks the required field {name}"));
    }
    let of_field = |(name, field): (&String, &Value)| misfit(field, value.get(name)?);
    properties(schema)
        .find_map(of_field)
        .or_else(|| items(value).iter().find_map(|item| misfit(&schema["items"], item)))
}

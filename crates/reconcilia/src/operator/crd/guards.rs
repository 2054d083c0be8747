//! Exempts a status from the author's constraints for as long as the author has not written it.
//!
//! A status is *unwritten* while it holds only the runtime's fields and the schema's defaults. The CRD's own default
//! is such a status, and so is what the runtime writes when the first pass fails.

use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{JSON, JSONSchemaProps, ValidationRule};
use serde::Deserialize;
use serde_json::Value;

use super::cel::{default_of, escape, has_value, mentions, unless, unset_fields};
use crate::runtime::RUNTIME_CONDITIONS;

const RUNTIME_FIELDS: [&str; 2] = ["observedGeneration", "conditions"];

/// Guards the constraints of a CRD's schema whose status has been given the runtime's fields.
pub(super) fn guard(root: &mut JSONSchemaProps) {
    let Some(status) = root.properties.as_mut().and_then(|fields| fields.get_mut("status")) else { return };
    let declared = status.clone();
    guard_shape(status);
    rewrite(&mut status.x_kubernetes_validations, |rule| guard_status_rule(rule, &declared));
    for (name, field) in status.properties.iter_mut().flatten() {
        if !RUNTIME_FIELDS.contains(&name.as_str()) {
            guard_first_transition(field, &Value::Null);
        }
    }
    rewrite(&mut root.x_kubernetes_validations, |rule| guard_root_rule(rule, &declared));
}

/// A guarded schema, with a word in place of what the guards say of each field of the status.
///
/// Two such schemas have the same constraints if the author's are the same, whatever fields have been added.
pub(super) fn abridged(root: &Value) -> Value {
    let mut root = root.clone();
    let Some(Ok(status)) = root.pointer("/properties/status").map(JSONSchemaProps::deserialize) else { return root };
    for (place, suffix) in [("", ".status"), ("/properties/status", "")] {
        let rules = root.pointer_mut(&format!("{place}/x-kubernetes-validations")).and_then(Value::as_array_mut);
        for rule in rules.into_iter().flatten().filter_map(|rule| rule.get_mut("rule")) {
            for path in ["self", "oldSelf", "oldSelf.value()"].map(|start| format!("{start}{suffix}")) {
                let tests = unset_fields(&path, authors_fields(&status), &Value::Null).join(" && ");
                if let Some(text) = rule.as_str().filter(|_| !tests.is_empty()) {
                    *rule = text.replace(&format!("({tests}"), &format!("(unwritten({path})")).into();
                }
            }
        }
    }
    // Of the two alternatives that `guard_shape` makes, the first counts the runtime's fields.
    let unwritten = root.pointer_mut("/properties/status/anyOf/0");
    if let Some(unwritten) = unwritten.filter(|it| it["anyOf"][1]["oneOf"][0]["required"][0] == RUNTIME_FIELDS[0]) {
        *unwritten = "unwritten".into();
    }
    root
}

pub(super) fn rewrite(rules: &mut Option<Vec<ValidationRule>>, each: impl Fn(&ValidationRule) -> Vec<ValidationRule>) {
    if let Some(rules) = rules {
        *rules = rules.iter().flat_map(each).collect();
    }
}

fn authors_fields(status: &JSONSchemaProps) -> impl Iterator<Item = (&String, &JSONSchemaProps)> {
    status.properties.iter().flatten().filter(|(name, _)| !RUNTIME_FIELDS.contains(&name.as_str()))
}

/// A test that the condition at `path` is one of the runtime's.
pub(super) fn is_runtime_condition(path: &str) -> String {
    RUNTIME_CONDITIONS.map(|name| format!("{path}.type == '{name}'")).join(" || ")
}

/// A test that the status at `path` is unwritten, as far as `rule` is concerned.
fn is_unwritten(path: &str, status: &JSONSchemaProps, rule: &ValidationRule) -> String {
    let mut tests = unset_fields(path, authors_fields(status), &Value::Null);
    // A condition can be set before any field is, so it counts only for a rule that reads no field.
    let reads = |name: &str| escape(name).is_some_and(|name| mentions(&rule.rule, &[".", &name]));
    if reads("conditions") && !authors_fields(status).any(|(name, _)| reads(name)) {
        let conditions = status.properties.as_ref().and_then(|fields| fields.get("conditions"));
        // The server refuses a rule that might have to go through a list without a bound.
        let has_none = match conditions.and_then(|conditions| conditions.max_items) {
            Some(_) => format!("{path}.conditions.all(c, {})", is_runtime_condition("c")),
            None => format!("size({path}.conditions) == 0"),
        };
        tests.push(format!("(!has({path}.conditions) || {has_none})"));
    } else if tests.is_empty() {
        tests.push(format!("(!has({path}.observedGeneration) || {path}.observedGeneration == -1)"));
    }
    format!("({})", tests.join(" && "))
}

/// Exempts a transition from an unwritten status. `is_unwritten` makes the test from the path of the old or new value.
fn guard_transition(rule: &ValidationRule, is_unwritten: impl Fn(&str) -> String) -> ValidationRule {
    if rule.optional_old_self != Some(true) {
        return unless(&is_unwritten("oldSelf"), rule);
    }
    unless(&format!("(oldSelf.hasValue() ? {} : {})", is_unwritten("oldSelf.value()"), is_unwritten("self")), rule)
}

/// Exempts an unwritten status. The second rule keeps a written one from escaping by going back to the defaults.
fn guard_state(rule: &ValidationRule, is_unwritten: impl Fn(&str) -> String) -> Vec<ValidationRule> {
    let (now, before) = (is_unwritten("self"), is_unwritten("oldSelf"));
    let mut rules = vec![unless(&now, rule)];
    rules.extend((rule.optional_old_self != Some(true)).then(|| unless(&format!("!{now} || {before}"), rule)));
    rules
}

fn guard_status_rule(rule: &ValidationRule, status: &JSONSchemaProps) -> Vec<ValidationRule> {
    let is_unwritten = |path: &str| is_unwritten(path, status, rule);
    if mentions(&rule.rule, &["oldSelf"]) {
        vec![guard_transition(rule, is_unwritten)]
    } else {
        guard_state(rule, is_unwritten)
    }
}

fn guard_root_rule(rule: &ValidationRule, status: &JSONSchemaProps) -> Vec<ValidationRule> {
    let says = |tokens: &[&str]| mentions(&rule.rule, tokens);
    // An object is created without a status. A rule that allows for that may have more to check at that moment.
    let allows_for_none = says(&["has", "(", "self", ".", "status", ")"]) || rule.rule.contains("self.?status");
    let is_unwritten = |root: &str| {
        let path = format!("{root}.status");
        let is_unwritten = is_unwritten(&path, status, rule);
        if allows_for_none && root == "self" {
            format!("(has({path}) && {is_unwritten})")
        } else {
            format!("(!has({path}) || {is_unwritten})")
        }
    };
    if says(&["oldSelf", ".", "status"]) || says(&["oldSelf", ".", "value", "(", ")", ".", "status"]) {
        vec![guard_transition(rule, is_unwritten)]
    } else if says(&["self", ".", "status"]) {
        guard_state(rule, is_unwritten)
    } else {
        vec![rule.clone()]
    }
}

/// The status's default brings in those of its fields, so their first value from the author is a transition.
fn guard_first_transition(field: &mut JSONSchemaProps, inherited: &Value) {
    let Some(default) = default_of(field, inherited) else { return };
    let declared = field.clone();
    rewrite(&mut field.x_kubernetes_validations, |rule| {
        if !mentions(&rule.rule, &["oldSelf"]) {
            return vec![rule.clone()];
        }
        vec![guard_transition(rule, |path| format!("({})", has_value(path, &declared, &default)))]
    });
    field.properties.iter_mut().flatten().for_each(|(name, inner)| guard_first_transition(inner, &default[name]));
}

/// Makes an unwritten status an alternative to `oneOf`, `minProperties` and their like.
fn guard_shape(status: &mut JSONSchemaProps) {
    let (least, most) = (status.min_properties.take(), status.max_properties.take());
    let mut written = JSONSchemaProps {
        all_of: status.all_of.take(),
        any_of: status.any_of.take(),
        one_of: status.one_of.take(),
        not: status.not.take(),
        ..Default::default()
    };
    if least.or(most).is_some() {
        written.all_of.get_or_insert_default().push(counting_authors_fields(least, most));
    }
    if written == JSONSchemaProps::default() {
        return;
    }
    let at_default = |(name, field): (&String, &JSONSchemaProps)| {
        // The server adds an object's own defaults to it, so only another value is known to stay as it is.
        let value = Some(default_of(field, &Value::Null)?).filter(|value| !value.is_object());
        Some((name.clone(), JSONSchemaProps { enum_: value.map(|value| vec![JSON(value)]), ..Default::default() }))
    };
    let defaults: BTreeMap<_, _> = authors_fields(status).filter_map(at_default).collect();
    let mut unwritten = counting_authors_fields(None, Some(defaults.len() as i64));
    unwritten.properties = Some(defaults).filter(|defaults| !defaults.is_empty());
    status.any_of = Some(vec![unwritten, written]);
}

/// Bounds the number of fields apart from the runtime's, of which there may be none, one or both.
fn counting_authors_fields(least: Option<i64>, most: Option<i64>) -> JSONSchemaProps {
    let requiring = |name: &str| JSONSchemaProps { required: Some(vec![name.into()]), ..Default::default() };
    let each = || Some(RUNTIME_FIELDS.map(requiring).to_vec());
    let cases = [
        JSONSchemaProps {
            not: Some(Box::new(JSONSchemaProps { any_of: each(), ..Default::default() })),
            ..Default::default()
        },
        JSONSchemaProps { one_of: each(), ..Default::default() },
        JSONSchemaProps { all_of: each(), ..Default::default() },
    ];
    let bounded = |(case, ours): (JSONSchemaProps, i64)| JSONSchemaProps {
        min_properties: least.map(|least| least.saturating_add(ours)),
        max_properties: most.map(|most| most.saturating_add(ours)),
        ..case
    };
    JSONSchemaProps { any_of: Some(cases.into_iter().zip(0..).map(bounded).collect()), ..Default::default() }
}

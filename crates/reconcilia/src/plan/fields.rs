//! Reads `managedFields`: which of the desired fields we still hold, and which we hold but no longer desire.
//!
//! Comparing values would loop, because the server rewrites them. A field that another writer changes or removes
//! drops out of our entry instead.

use serde_json::{Map, Value, json};

use crate::json::items;

const NOTHING: &Value = &Value::Null;

/// The field sets of a live object.
pub(crate) struct Fields<'a> {
    live: &'a Value,
    manager: &'a str,
    api_version: &'a str,
    /// Our entries together: one from a create or a patch, one from an apply.
    ours: Value,
}

impl<'a> Fields<'a> {
    pub fn of(live: &'a Value, manager: &'a str, api_version: &'a str) -> Self {
        let mut fields = Self { live, manager, api_version, ours: Value::Null };
        let mut ours = json!({});
        for entry in fields.entries().iter().filter(|entry| fields.is_ours(entry)) {
            unite(&mut ours, &entry["fieldsV1"]);
        }
        fields.ours = ours;
        fields
    }

    fn entries(&self) -> &'a [Value] {
        items(&self.live["metadata"]["managedFields"])
    }

    fn is_comparable(&self, entry: &Value) -> bool {
        entry["apiVersion"] == self.api_version && entry["subresource"].as_str().is_none_or(str::is_empty)
    }

    fn is_ours(&self, entry: &Value) -> bool {
        entry["manager"] == self.manager && self.is_comparable(entry)
    }

    /// JSON pointers to the desired fields that we do not hold.
    pub fn missing(&self, desired: &Value) -> Vec<String> {
        let others = self.entries().iter().filter(|entry| !self.is_ours(entry)).map(|entry| &entry["fieldsV1"]);
        let mut missing = Vec::new();
        let spot = Spot { ours: &self.ours, others: others.collect(), live: self.live };
        spot.check_fields(desired, &mut String::new(), &mut missing);
        missing
    }

    /// The `managedFields` with which applying `desired` removes all that we no longer desire, if that takes a change.
    ///
    /// An apply spares what an Update entry holds: ours from the create, or that of whoever made an adopted object.
    pub fn handover(&self, desired: &Value) -> Option<Vec<Value>> {
        let dropped = undesired(&self.ours, desired);
        let mut changed = false;
        let mut entries = Vec::new();
        for entry in self.entries() {
            let mut entry = entry.clone();
            if entry["operation"] == "Update" && self.is_comparable(&entry) {
                changed |= entry.get_mut("fieldsV1").is_some_and(|set| subtract(set, &dropped));
            }
            if !self.is_ours(&entry) {
                entries.push(entry);
            }
        }
        entries.push(json!({
            "manager": self.manager, "operation": "Apply", "apiVersion": self.api_version,
            "fieldsType": "FieldsV1", "fieldsV1": self.ours,
        }));
        changed.then_some(entries)
    }

    /// The live object without what we no longer desire.
    pub fn pruned(&self, desired: &Value) -> Value {
        let mut live = self.live.clone();
        cut(&mut live, &undesired(&self.ours, desired), desired);
        live
    }
}

/// One place in the object, in each of the trees.
struct Spot<'a> {
    ours: &'a Value,
    others: Vec<&'a Value>,
    live: &'a Value,
}

impl<'a> Spot<'a> {
    fn step(&self, name: &str, live: &'a Value) -> Self {
        Self { ours: &self.ours[name], others: self.others.iter().filter_map(|set| set.get(name)).collect(), live }
    }

    fn check(&self, desired: &Value, pointer: &mut String, missing: &mut Vec<String>) {
        let is_leaf = |set: &Value| members(set).next().is_none();
        let held = match desired {
            // A leaf is an atomic value, unless it is what remains of a map or list whose members were all taken.
            _ if !self.ours.is_null() && is_leaf(self.ours) => {
                !is_filled(desired) || is_filled(self.live) && self.others.iter().all(|set| is_leaf(set))
            }
            Value::Object(fields) if fields.is_empty() => !self.ours.is_null() || self.live.is_object(),
            // Nobody holds an empty list of keyed items.
            Value::Array(list) if list.is_empty() => {
                !is_filled(self.live) || !self.others.iter().any(|set| is_leaf(set))
            }
            Value::Object(_) => return self.check_fields(desired, pointer, missing),
            Value::Array(list) => return self.check_items(list, pointer, missing),
            _ => false,
        };
        if !held {
            missing.push(pointer.clone());
        }
    }

    fn check_fields(&self, desired: &Value, pointer: &mut String, missing: &mut Vec<String>) {
        let length = pointer.len();
        for (name, value) in desired.as_object().into_iter().flatten() {
            pointer.extend(["/", &name.replace('~', "~0").replace('/', "~1")]);
            if pointer != "/metadata" || is_filled(value) {
                self.step(&format!("f:{name}"), &self.live[name]).check(value, pointer, missing);
            }
            pointer.truncate(length);
        }
    }

    fn check_items(&self, desired: &[Value], pointer: &mut String, missing: &mut Vec<String>) {
        let length = pointer.len();
        for (position, name) in pair(self.ours, desired).into_iter().enumerate() {
            pointer.push_str(&format!("/{position}"));
            match name {
                Some(name) => {
                    let live = items(self.live).iter().find(|item| fit(name, item) == Some(0)).unwrap_or(NOTHING);
                    self.step(name, live).check(&desired[position], pointer, missing);
                }
                None => missing.push(pointer.clone()),
            }
            pointer.truncate(length);
        }
    }
}

fn is_filled(value: &Value) -> bool {
    value.as_object().is_some_and(|fields| !fields.is_empty()) || !items(value).is_empty()
}

fn members(set: &Value) -> impl Iterator<Item = (&String, &Value)> {
    set.as_object().into_iter().flatten().filter(|(name, _)| *name != ".")
}

/// If `name` can name `item`, how many of its key fields the item leaves to a default, such as a port's protocol.
fn fit(name: &str, item: &Value) -> Option<usize> {
    match name.split_at_checked(2)? {
        ("v:", value) => (serde_json::from_str::<Value>(value).ok()? == *item).then_some(0),
        ("k:", key) => {
            let key: Map<String, Value> = serde_json::from_str(key).ok()?;
            let agrees = key.iter().all(|(field, value)| item.get(field).is_none_or(|own| own == value));
            agrees.then(|| key.keys().filter(|field| item.get(field).is_none()).count())
        }
        _ => None,
    }
}

/// Finds each item's name in `set`. Items that spell out their keys choose first.
fn pair<'a>(set: &'a Value, list: &[Value]) -> Vec<Option<&'a str>> {
    let mut fits: Vec<(usize, usize, &str)> = Vec::new();
    for (name, _) in members(set) {
        fits.extend(list.iter().enumerate().filter_map(|(position, item)| Some((fit(name, item)?, position, &**name))));
    }
    fits.sort_unstable();
    let mut names = vec![None; list.len()];
    for (_, position, name) in fits {
        if names[position].is_none() && !names.contains(&Some(name)) {
            names[position] = Some(name);
        }
    }
    names
}

fn unite(set: &mut Value, more: &Value) {
    let Value::Object(set) = set else { return };
    for (name, inner) in more.as_object().into_iter().flatten() {
        unite(set.entry(name).or_insert_with(|| json!({})), inner);
    }
}

/// The part of `set` that `desired` does not have.
fn undesired(set: &Value, desired: &Value) -> Value {
    let names = pair(set, items(desired));
    let rest = members(set).filter_map(|(name, inner)| {
        let wanted = match name.strip_prefix("f:") {
            Some(field) => desired.get(field),
            None => names.iter().position(|paired| *paired == Some(name)).map(|position| &desired[position]),
        };
        let rest = match wanted {
            Some(wanted) => Some(undesired(inner, wanted)).filter(is_filled)?,
            None => inner.clone(),
        };
        Some((name.clone(), rest))
    });
    Value::Object(rest.collect())
}

/// Takes `dropped` out of `set`, and says whether any of it was there.
fn subtract(set: &mut Value, dropped: &Value) -> bool {
    let Value::Object(set) = set else { return false };
    let mut changed = false;
    for (name, dropped) in dropped.as_object().into_iter().flatten() {
        let Some(inner) = set.get_mut(name) else { continue };
        let hit = if is_filled(dropped) { subtract(inner, dropped) } else { !is_filled(inner) };
        if hit && !is_filled(inner) {
            set.remove(name);
        }
        changed |= hit;
    }
    changed
}

fn cut(live: &mut Value, dropped: &Value, desired: &Value) {
    for (name, inner) in members(dropped) {
        match (name.strip_prefix("f:"), &mut *live) {
            (Some(field), Value::Object(fields)) => {
                let Some(value) = fields.get_mut(field) else { continue };
                cut(value, inner, &desired[field]);
                if desired.get(field).is_none() && !(is_filled(inner) && is_filled(value)) {
                    fields.remove(field);
                }
            }
            (None, Value::Array(list)) => {
                let Some(position) = list.iter().position(|item| fit(name, item) == Some(0)) else { continue };
                match items(desired).iter().find(|item| fit(name, item).is_some()) {
                    Some(wanted) => cut(&mut list[position], inner, wanted),
                    None => drop(list.remove(position)),
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn live(mut content: Value, sets: &[(&str, &str, Value)]) -> Value {
        let entry = |(manager, operation, set): &(&str, &str, Value)| json!({"manager": manager, "operation": operation, "apiVersion": "v1", "fieldsV1": set});
        content["metadata"] = json!({"managedFields": sets.iter().map(entry).collect::<Vec<_>>()});
        content
    }

    fn missing(live: &Value, desired: Value) -> Vec<String> {
        Fields::of(live, "us", "v1").missing(&desired)
    }

    #[test]
    fn a_map_whose_only_key_was_taken_is_not_mistaken_for_an_atomic_one() {
        let (desired, ours) = (json!({"data": {"a": "1"}}), ("us", "Update", json!({"f:data": {}})));
        let taken =
            live(json!({"data": {"a": "2"}}), &[ours.clone(), ("them", "Update", json!({"f:data": {"f:a": {}}}))]);
        assert_eq!(missing(&taken, desired.clone()), ["/data"]);
        assert_eq!(missing(&live(json!({}), std::slice::from_ref(&ours)), desired.clone()), ["/data"]);
        assert!(missing(&live(desired.clone(), &[ours]), desired).is_empty());
    }

    #[test]
    fn items_are_found_by_their_keys_with_defaults_left_out() {
        let (tcp, udp) = (r#"k:{"port":53,"protocol":"TCP"}"#, r#"k:{"port":53,"protocol":"UDP"}"#);
        let held = json!({".": {}, "f:port": {}, "f:protocol": {}});
        let desired = json!({"ports": [{"port": 53}, {"port": 53, "protocol": "UDP"}]});
        let both = live(json!({}), &[("us", "Apply", json!({"f:ports": {tcp: held, udp: held}}))]);
        assert!(missing(&both, desired.clone()).is_empty());
        let one = live(json!({}), &[("us", "Apply", json!({"f:ports": {udp: held}}))]);
        assert_eq!(missing(&one, desired), ["/ports/0"]);
    }

    #[test]
    fn a_handover_frees_only_the_fields_that_we_drop() {
        let theirs = ("maker", "Update", json!({"f:data": {".": {}, "f:a": {}, "f:b": {}, "f:theirs": {}}}));
        let content = json!({"data": {"a": "1", "b": "2", "theirs": "3"}});
        let live = live(content, &[theirs, ("us", "Apply", json!({"f:data": {"f:a": {}, "f:b": {}}}))]);
        let fields = Fields::of(&live, "us", "v1");
        assert_eq!(fields.handover(&json!({"data": {"a": "1", "b": "9"}})), None);
        let entries = fields.handover(&json!({"data": {"a": "1"}})).unwrap();
        assert_eq!(entries[0]["fieldsV1"], json!({"f:data": {".": {}, "f:a": {}, "f:theirs": {}}}));
        assert_eq!(fields.pruned(&json!({"data": {"a": "1"}}))["data"], json!({"a": "1", "theirs": "3"}));
    }
}

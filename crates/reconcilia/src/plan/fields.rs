//! Reads `managedFields`: who holds which fields of a live object, and which of the desired ones we no longer hold.
//!
//! Comparing values would loop, because the server rewrites them. A field that another writer changes or removes
//! drops out of our entry instead.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    desired::HASH,
    field_set::{
        ListKey, NOTHING, cut, fit, is_filled, is_leaf, name_of, named, of_field, pair, subtract, undesired, unite,
    },
    pointer::{push_child, steps},
};
use crate::json::items;

/// The field sets of a live object.
pub(crate) struct Fields<'a> {
    pub(super) live: &'a Value,
    /// Our field manager, and then the former ones.
    managers: Vec<String>,
    api_version: &'a str,
    /// Our entries together: one from a create or a patch, one from an apply.
    ours: Cow<'a, Value>,
    /// Our entries at other API versions.
    pub(super) former: Cow<'a, Value>,
    theirs: Cow<'a, Value>,
}

/// What a JSON pointer into the desired object leads to in the live one.
pub(super) struct Place<'a> {
    /// The way there in a field set. It ends early at an atomic value.
    pub names: Vec<String>,
    pub live: &'a Value,
    pub is_ours: bool,
    /// What the other managers hold of it, which is null if they hold nothing.
    pub theirs: &'a Value,
    /// Whether it is only a part of a value that an apply sets as a whole.
    pub is_in_atomic: bool,
}

impl<'a> Fields<'a> {
    pub fn of(live: &'a Value, mut managers: Vec<String>, api_version: &'a str) -> Self {
        // A former manager's name may be a client's default. Once we have written the object, only an earlier self counts.
        let entries = items(&live["metadata"]["managedFields"]);
        let holds_hash = |entry: &Value| has_hash(&entry["fieldsV1"]);
        let is_write = |entry: &Value| holds_hash(entry) || entry["operation"] == "Apply";
        if managers.len() > 1 && entries.iter().any(|entry| entry["manager"] == managers[0] && is_write(entry)) {
            let own = managers[0].clone();
            managers.retain(|name| *name == own || entries.iter().any(|it| it["manager"] == *name && holds_hash(it)));
        }
        let none = || Cow::Owned(json!({}));
        let mut fields = Self { live, managers, api_version, ours: none(), former: none(), theirs: none() };
        for entry in fields.entries() {
            let set = match (fields.is_ours(entry), entry["apiVersion"] == api_version) {
                (true, true) => &mut fields.ours,
                (true, false) => &mut fields.former,
                (false, _) => &mut fields.theirs,
            };
            match &entry["fieldsV1"] {
                first @ Value::Object(_) if !is_filled(set) => *set = Cow::Borrowed(first),
                more => unite(set.to_mut(), more),
            }
        }
        fields
    }

    fn entries(&self) -> &'a [Value] {
        items(&self.live["metadata"]["managedFields"])
    }

    fn is_ours(&self, entry: &Value) -> bool {
        self.managers.iter().any(|manager| entry["manager"] == *manager) && is_on_object(entry)
    }

    /// Whether some of our fields still bear the name of a former manager.
    pub(super) fn has_former_manager(&self) -> bool {
        self.entries().iter().any(|entry| self.is_ours(entry) && entry["manager"] != self.managers[0])
    }

    /// All that we hold, at any API version.
    pub(super) fn held(&self) -> Value {
        let mut held = Value::clone(&self.ours);
        unite(&mut held, &self.former);
        held
    }

    /// All that anyone holds. It tells which lists have keys.
    pub(super) fn all(&self) -> Value {
        let mut all = self.held();
        unite(&mut all, &self.theirs);
        all
    }

    pub(super) fn theirs(&self) -> &Value {
        &self.theirs
    }

    /// The other API version that all our entries have, if they have one.
    pub fn former_version(&self) -> Option<&'a str> {
        let mut versions = self.entries().iter().filter(|it| self.is_ours(it)).map(|it| it["apiVersion"].as_str());
        let first = versions.next()??;
        (first != self.api_version && versions.all(|other| other == Some(first))).then_some(first)
    }

    /// What we hold by a create or a patch. A create's entry includes defaults, and empty structs that admission filled.
    pub(super) fn unapplied(&self) -> impl Iterator<Item = &'a Value> {
        self.entries().iter().filter(|it| self.is_ours(it) && it["operation"] == "Update").map(|it| &it["fieldsV1"])
    }

    /// `None` means that the live object has nothing there.
    pub(super) fn place(&self, pointer: &str, mut desired: &Value) -> Option<Place<'_>> {
        let (mut live, mut sets) = (self.live, [&*self.ours, &*self.former, &*self.theirs]);
        let (mut names, mut is_in_atomic) = (Vec::new(), false);
        for step in steps(pointer) {
            is_in_atomic |= !names.is_empty() && sets.iter().any(|set| is_leaf(set)) && !has_members(&sets);
            let name = if live.is_array() {
                let position: usize = step.parse().ok()?;
                desired = desired.get(position)?;
                live = match sets.iter().find_map(|set| ListKey::of(set)) {
                    Some(key) => key.find(live, desired)?,
                    None => live.get(position)?,
                };
                sets.iter().find_map(|set| name_of(set, live)).cloned().unwrap_or_default()
            } else {
                (desired, live) = (&desired[&step], live.get(&step)?);
                format!("f:{step}")
            };
            sets = sets.map(|set| &set[&name]);
            names.extend((!is_in_atomic).then_some(name));
        }
        let [ours, former, theirs] = sets;
        Some(Place { names, live, is_ours: !ours.is_null() || !former.is_null(), theirs, is_in_atomic })
    }

    pub(super) fn holds(&self, pointer: &str) -> bool {
        self.place(pointer, NOTHING).is_some_and(|place| place.is_ours)
    }

    /// Whether the object has a hash, and we hold that.
    pub(super) fn holds_hash(&self) -> bool {
        self.live["metadata"]["annotations"].get(HASH).is_some() && (has_hash(&self.ours) || has_hash(&self.former))
    }

    /// The other manager who holds a place, or else the one who wrote last, since a removal leaves no entry.
    pub(super) fn rival(&self, pointer: &str, desired: &Value) -> Option<&'a str> {
        let names = self.place(pointer, desired).map(|place| place.names);
        let holds = |entry: &Value| {
            names.as_ref().is_some_and(|names| !names.iter().fold(&entry["fieldsV1"], |set, name| &set[name]).is_null())
        };
        let others = self.entries().iter().filter(|entry| !self.is_ours(entry) && entry["subresource"] != "status");
        others.max_by_key(|entry| (holds(entry), entry["time"].as_str()))?["manager"].as_str()
    }

    /// JSON pointers to the desired fields that we do not hold, and to the lists whose items are out of order.
    pub fn missing(&self, desired: &Value) -> Vec<String> {
        let mut missing = Vec::new();
        let root = Spot { ours: &self.ours, theirs: &self.theirs, live: self.live };
        root.check_fields(desired, &mut String::new(), &mut missing);
        missing
    }

    /// The `managedFields` with which an apply removes what is `dropped` and `seized`, if that takes a change.
    ///
    /// An apply spares what an Update entry holds: ours from the create, or that of whoever made an adopted object.
    /// It does not know our entries at an API version that is no longer served.
    ///
    /// The apply may never come, and the result would look as desired. So we let go of a `hash` that is already there.
    pub(super) fn handover(&self, surplus: &Surplus, api_version: &str, hash: &str) -> Option<Vec<Value>> {
        let mut changed = is_filled(&self.former) || is_filled(&surplus.seized) || self.has_former_manager();
        let mut entries = Vec::new();
        for entry in self.entries() {
            let mut entry = entry.clone();
            let is_update = entry["operation"] == "Update" && is_on_object(&entry);
            if let Some(set) = entry.get_mut("fieldsV1") {
                changed |= is_update && subtract(set, &surplus.dropped);
                subtract(set, &surplus.seized);
            }
            if !self.is_ours(&entry) {
                entries.push(entry);
            }
        }
        let mut applied = self.held();
        unite(&mut applied, &surplus.seized);
        subtract(&mut applied, &surplus.admitted);
        if self.live["metadata"]["annotations"][HASH] == hash {
            subtract(&mut applied, &json!({"f:metadata": {"f:annotations": {format!("f:{HASH}"): {}}}}));
        }
        entries.push(json!({
            "manager": self.managers[0], "operation": "Apply", "apiVersion": api_version,
            "fieldsType": "FieldsV1", "fieldsV1": applied,
        }));
        changed.then_some(entries)
    }

    /// The live object without what we no longer desire.
    pub fn pruned(&self, desired: &Value) -> Value {
        let mut live = self.live.clone();
        cut(&mut live, &undesired(&self.held(), desired), desired);
        live
    }
}

/// What an update is to remove, as field sets.
pub(super) struct Surplus {
    /// What we hold and no longer desire.
    pub dropped: Value,
    /// What we take from others. Unless it is desired, it goes.
    pub seized: Value,
    /// What we hold and do not desire, but a new object would get too. It stays, and becomes nobody's.
    pub admitted: Value,
}

fn has_hash(set: &Value) -> bool {
    !of_field(&set["f:metadata"]["f:annotations"], HASH).is_null()
}

fn is_on_object(entry: &Value) -> bool {
    entry["subresource"].as_str().is_none_or(str::is_empty)
}

fn has_members(sets: &[&Value]) -> bool {
    sets.iter().any(|set| !set.is_null() && !is_leaf(set))
}

/// One place in the object, in each of the trees. A check extends `pointer` on its way down, and leaves it as it was.
struct Spot<'a> {
    ours: &'a Value,
    theirs: &'a Value,
    live: &'a Value,
}

impl Spot<'_> {
    fn check(&self, desired: &Value, pointer: &mut String, missing: &mut Vec<String>) {
        let held = match desired {
            // A leaf is an atomic value, unless it is what remains of a map or list whose members were all taken.
            _ if is_leaf(self.ours) => !is_filled(desired) || is_filled(self.live) && !has_members(&[self.theirs]),
            Value::Object(fields) if fields.is_empty() => !self.ours.is_null() || self.live.is_object(),
            // Nobody holds an empty list of keyed items.
            Value::Array(list) if list.is_empty() => !is_filled(self.live) || !is_leaf(self.theirs),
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
            push_child(pointer, name);
            if pointer != "/metadata" || is_filled(value) {
                let (ours, theirs) = (of_field(self.ours, name), of_field(self.theirs, name));
                Spot { ours, theirs, live: &self.live[name] }.check(value, pointer, missing);
            }
            pointer.truncate(length);
        }
    }

    fn check_items(&self, desired: &[Value], pointer: &mut String, missing: &mut Vec<String>) {
        let names = pair(self.ours, desired);
        let key = ListKey::of(self.ours).or_else(|| ListKey::of(self.theirs));
        let mut positions = Vec::new();
        for (position, (item, name)) in desired.iter().zip(names).enumerate() {
            let mut pointer = format!("{pointer}/{position}");
            match (key.as_ref().filter(|key| key.is_repeated(desired, item)), name) {
                (Some(key), _) if self.has_repeats(key, desired, item) => {}
                (None, Some(name)) => {
                    positions.extend(items(self.live).iter().position(|item| fit(name, item) == Some(0)));
                    let (ours, theirs) = (&self.ours[name], &self.theirs[name]);
                    Spot { ours, theirs, live: named(self.live, name) }.check(item, &mut pointer, missing);
                }
                _ => missing.push(pointer),
            }
        }
        // Nobody holds the order of a list, so a change to it shows only in the values.
        if !positions.is_sorted() && !pointer.starts_with("/metadata/") {
            missing.push(pointer.clone());
        }
    }

    /// Items that share a key are held together, as one leaf. An apply cannot take that from whoever wrote them.
    fn has_repeats(&self, key: &ListKey, desired: &[Value], item: &Value) -> bool {
        let twins = |list| Vec::from_iter(<[Value]>::iter(list).filter(|other| key.matches(item, other)));
        let (desired, live) = (twins(desired), twins(items(self.live)));
        let is_held = live.first().and_then(|first| name_of(self.ours, first)).is_some();
        desired.len() == live.len()
            && (is_held || desired.iter().zip(live).all(|(desired, live)| covers(live, desired)))
    }
}

/// Whether `live` has all that `desired` has, but for empty values, which the server may drop.
pub(super) fn covers(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, desired)| covers(&live[name], desired)),
        (_, Value::Array(list)) => {
            list.len() == items(live).len() && items(live).iter().zip(list).all(|(live, desired)| covers(live, desired))
        }
        (Value::Null, empty) => empty.is_null() || empty == "" || *empty == false || *empty == 0,
        _ => live == desired,
    }
}

#[cfg(test)]
mod tests;

//! The sets that `managedFields` holds, and what they tell of an object's lists.
//!
//! A set is a tree of maps. `f:NAME` stands for a field, `k:KEY` for the item of a list that has this key, `v:VALUE`
//! for the item of a set, and `.` for the parent itself. A member without members is a scalar or an atomic value.

use serde_json::{Map, Value, json};

use crate::json::items;

pub(super) const NOTHING: &Value = &Value::Null;

pub(super) fn is_filled(value: &Value) -> bool {
    value.as_object().is_some_and(|fields| !fields.is_empty()) || !items(value).is_empty()
}

pub(super) fn members(set: &Value) -> impl Iterator<Item = (&String, &Value)> {
    set.as_object().into_iter().flatten().filter(|(name, _)| *name != ".")
}

pub(super) fn is_leaf(set: &Value) -> bool {
    set.is_object() && members(set).next().is_none()
}

/// The part of `set` that is about a field.
pub(super) fn of_field<'a>(set: &'a Value, field: &str) -> &'a Value {
    if is_filled(set) { &set[["f:", field].concat()] } else { NOTHING }
}

/// The name that a live item has in `set`.
pub(super) fn name_of<'a>(set: &'a Value, item: &Value) -> Option<&'a String> {
    members(set).map(|(name, _)| name).find(|name| fit(name, item) == Some(0))
}

/// The part of `set` that is about a live item.
pub(super) fn of_item<'a>(set: &'a Value, item: &Value) -> &'a Value {
    name_of(set, item).map_or(NOTHING, |name| &set[name])
}

/// What the member `name` stands for in a live map or list.
pub(super) fn named<'a>(live: &'a Value, name: &str) -> &'a Value {
    match name.strip_prefix("f:") {
        Some(field) => &live[field],
        None => items(live).iter().find(|item| fit(name, item) == Some(0)).unwrap_or(NOTHING),
    }
}

/// If `name` can name `item`, how many of its key fields the item leaves to a default, such as a port's protocol.
pub(super) fn fit(name: &str, item: &Value) -> Option<usize> {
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
pub(super) fn pair<'a>(set: &'a Value, list: &[Value]) -> Vec<Option<&'a str>> {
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

/// The fields by which the items of one list are told apart. A list of scalars has none.
pub(super) struct ListKey(Vec<String>);

impl ListKey {
    /// `None` means that the list is atomic, or that nobody holds any of it.
    pub fn of(set: &Value) -> Option<Self> {
        members(set).find_map(|(name, _)| match name.split_at_checked(2)? {
            ("v:", _) => Some(Self(Vec::new())),
            ("k:", key) => Some(Self(serde_json::from_str::<Map<String, Value>>(key).ok()?.keys().cloned().collect())),
            _ => None,
        })
    }

    /// Whether two items have the same key. A field that one leaves to its default is taken to agree.
    pub fn matches(&self, a: &Value, b: &Value) -> bool {
        let agrees = |field: &String| match (a.get(field), b.get(field)) {
            (Some(a), Some(b)) => a == b,
            // Ports are often listed for both protocols, with TCP left out.
            (Some(one), None) | (None, Some(one)) => field != "protocol" || one == "TCP",
            (None, None) => true,
        };
        if self.0.is_empty() { a == b } else { self.0.iter().all(agrees) }
    }

    pub fn find<'a>(&self, list: &'a Value, item: &Value) -> Option<&'a Value> {
        items(list).iter().find(|other| self.matches(item, other))
    }

    /// Whether `list` has the key of `item` more than once. A create accepts that, and every apply refuses it.
    pub fn is_repeated(&self, list: &[Value], item: &Value) -> bool {
        list.iter().filter(|other| self.matches(item, other)).nth(1).is_some()
    }
}

pub(super) fn unite(set: &mut Value, more: &Value) {
    let Value::Object(set) = set else { return };
    for (name, inner) in more.as_object().into_iter().flatten() {
        unite(set.entry(name).or_insert_with(|| json!({})), inner);
    }
}

/// The set that has `inner` at the end of a path of names.
pub(super) fn nested(names: &[String], inner: Value) -> Value {
    names.iter().rev().fold(inner, |inner, name| json!({name: inner}))
}

/// The part of `set` that `desired` does not have.
pub(super) fn undesired(set: &Value, desired: &Value) -> Value {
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

/// The values and the items in `set` that `desired` has too. A map as such is left out, since it may have more in it.
pub(super) fn desired_values(set: &Value, desired: &Value) -> Value {
    let names = pair(set, items(desired));
    let part = members(set).filter_map(|(name, inner)| {
        let wanted = match name.strip_prefix("f:") {
            Some(field) => desired.get(field)?,
            None => &desired[names.iter().position(|paired| *paired == Some(name))?],
        };
        let mut part = desired_values(inner, wanted);
        if name.starts_with("k:") && inner.get(".").is_some() {
            part["."] = json!({});
        }
        (is_filled(&part) || !is_filled(inner) && !wanted.is_object()).then(|| (name.clone(), part))
    });
    Value::Object(part.collect())
}

/// The part of `set` whose values are the same in two objects.
pub(super) fn alike(set: &Value, a: &Value, b: &Value) -> Value {
    let rest = members(set).filter_map(|(name, inner)| {
        let (a, b) = (named(a, name), named(b, name));
        let rest = if !a.is_null() && a == b { inner.clone() } else { Some(alike(inner, a, b)).filter(is_filled)? };
        Some((name.clone(), rest))
    });
    Value::Object(rest.collect())
}

/// `dropped` without the maps in which others hold fields. An apply leaves those fields, and so their map.
pub(super) fn unshared(dropped: &Value, theirs: &Value) -> Value {
    let rest = members(dropped).filter_map(|(name, inner)| {
        let is_shared = members(&theirs[name]).next().is_some();
        let rest = match name.starts_with("f:") {
            _ if !is_shared => inner.clone(),
            // A list's item goes as a whole if its key is dropped.
            false if inner.get(".").is_some() || is_leaf(inner) => inner.clone(),
            _ => Some(unshared(inner, &theirs[name])).filter(is_filled)?,
        };
        Some((name.clone(), rest))
    });
    Value::Object(rest.collect())
}

/// Takes `dropped` out of `set`, and says whether any of it was there.
pub(super) fn subtract(set: &mut Value, dropped: &Value) -> bool {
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

/// Removes the members of `dropped` from a live value, as an apply of `desired` would.
pub(super) fn cut(live: &mut Value, dropped: &Value, desired: &Value) {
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
                let is_it = |item: &Value| fit(name, item) == Some(0);
                match items(desired).iter().find(|item| fit(name, item).is_some()) {
                    Some(wanted) => {
                        list.iter_mut().filter(|item| is_it(item)).for_each(|item| cut(item, inner, wanted))
                    }
                    None => list.retain(|item| !is_it(item)),
                }
            }
            _ => {}
        }
    }
}

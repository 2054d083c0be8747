//! An object as a set of fields, named as in `managedFields`.
//!
//! Maps are granular, and so are three lists: `finalizers`, `ownerReferences` and `containers`, with a custom
//! resource's `conditions`. Any other list is one value.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

pub(super) type Path = Vec<String>;
pub(super) type FieldSet = BTreeSet<Path>;

/// The metadata that can have a manager.
const MANAGED_METADATA: [&str; 4] = ["f:labels", "f:annotations", "f:finalizers", "f:ownerReferences"];

/// What an item of the list `list` is called, unless that list is one value.
fn item_name(list: &str, item: &Value) -> Option<String> {
    let by = |key: &str| Some(format!("k:{}", json!({key: item[key]})));
    match list {
        "f:finalizers" => Some(format!("v:{item}")),
        "f:ownerReferences" => by("uid"),
        "f:containers" => by("name"),
        "f:conditions" => by("type"),
        _ => None,
    }
}

/// The parts of the value at `path`, unless it is one value.
fn parts<'a>(path: &[String], value: &'a Value) -> Option<Vec<(String, &'a Value)>> {
    match (path, value) {
        ([.., list, _], _) if list == "f:ownerReferences" => None,
        (_, Value::Object(fields)) => Some(fields.iter().map(|(name, value)| (format!("f:{name}"), value)).collect()),
        ([.., list], Value::Array(items)) => items.iter().map(|item| Some((item_name(list, item)?, item))).collect(),
        _ => None,
    }
}

/// Every field that can have a manager, with its value unless it has parts.
pub(super) fn flatten(object: &Value) -> BTreeMap<Path, Option<&Value>> {
    fn visit<'a>(path: &mut Path, value: &'a Value, found: &mut BTreeMap<Path, Option<&'a Value>>) {
        let is_parent = match &path[..] {
            [] => true,
            [top] if top == "f:apiVersion" || top == "f:kind" => return,
            [top] => top == "f:metadata",
            [top, name] if top == "f:metadata" && !MANAGED_METADATA.contains(&&**name) => return,
            _ => false,
        };
        let parts = parts(path, value);
        if !is_parent {
            found.insert(path.clone(), parts.is_none().then_some(value));
        }
        for (name, part) in parts.into_iter().flatten() {
            path.push(name);
            visit(path, part, found);
            path.pop();
        }
    }
    let mut found = BTreeMap::new();
    visit(&mut Path::new(), object, &mut found);
    found
}

/// The fields that applying `body` claims: its values and its items.
pub(super) fn claimed_by(body: &Value) -> FieldSet {
    let fields = flatten(body);
    let mut rest = fields.keys().peekable();
    let mut claimed = FieldSet::new();
    while let Some(path) = rest.next() {
        let has_parts = rest.peek().is_some_and(|next| next.starts_with(path));
        if !has_parts || path.last().is_some_and(|name| name.starts_with("k:")) {
            claimed.insert(path.clone());
        }
    }
    claimed
}

/// Whether `body` has a map or a list with nothing in it, for which the real server has rules of its own.
pub(super) fn has_empty_part(body: &Value) -> bool {
    let fields = flatten(body);
    claimed_by(body).iter().any(|path| fields[path].is_none() && path.last().is_some_and(|name| name.starts_with("f:")))
}

/// Lays `body` over `live`, as an apply does.
pub(super) fn overlay(path: &mut Path, live: &mut Value, body: &Value) {
    let Some(parts) = parts(path, body).filter(|_| !live.is_null()) else { return live.clone_from(body) };
    for (name, part) in parts {
        let list = path.last().cloned().unwrap_or_default();
        let slot = match &mut *live {
            Value::Array(items) => {
                let found = items.iter().position(|item| item_name(&list, item).as_ref() == Some(&name));
                match found {
                    Some(position) => &mut items[position],
                    None => items.push_mut(Value::Null),
                }
            }
            map => &mut map[&name[2..]],
        };
        path.push(name);
        overlay(path, slot, part);
        path.pop();
    }
}

/// Takes the field at `path` out of `value`, which is called `parent`.
pub(super) fn remove(value: &mut Value, parent: &str, path: &[String]) {
    let [name, rest @ ..] = path else { return };
    let is_it = |item: &Value| item_name(parent, item).as_ref() == Some(name);
    match value {
        Value::Object(fields) if rest.is_empty() => drop(fields.remove(&name[2..])),
        Value::Object(fields) => fields.get_mut(&name[2..]).into_iter().for_each(|part| remove(part, name, rest)),
        Value::Array(items) if rest.is_empty() => items.retain(|item| !is_it(item)),
        Value::Array(items) => items.iter_mut().filter(|item| is_it(item)).for_each(|item| remove(item, name, rest)),
        _ => {}
    }
}

/// Reads `fieldsV1`.
pub(super) fn decode(tree: &Value) -> FieldSet {
    fn visit(path: &mut Path, tree: &Value, set: &mut FieldSet) {
        let Some(members) = tree.as_object() else { return };
        if !path.is_empty() && (members.is_empty() || members.contains_key(".")) {
            set.insert(path.clone());
        }
        for (name, inner) in members.iter().filter(|(name, _)| *name != ".") {
            path.push(name.clone());
            visit(path, inner, set);
            path.pop();
        }
    }
    let mut set = FieldSet::new();
    visit(&mut Path::new(), tree, &mut set);
    set
}

pub(super) fn encode(set: &FieldSet) -> Value {
    let mut tree = json!({});
    // Children come first, so that a parent can tell whether it needs a dot.
    for path in set.iter().rev() {
        let node = path.iter().fold(&mut tree, |node, name| &mut node[name]);
        if node.is_null() {
            *node = json!({});
        } else {
            node["."] = json!({});
        }
    }
    tree
}

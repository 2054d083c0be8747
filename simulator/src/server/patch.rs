//! Merge patches and JSON patches.

use serde_json::{Map, Value};

use super::{object::items, reply::Failure};

pub(super) fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return target.clone_from(patch) };
    let mut fields = if let Value::Object(fields) = target.take() { fields } else { Map::new() };
    for (name, change) in changes {
        if change.is_null() {
            fields.remove(name);
        } else {
            merge(fields.entry(name).or_insert(Value::Null), change);
        }
    }
    *target = Value::Object(fields);
}

/// Carries out operations on the fields of maps, and says whether all had something to act on.
pub(super) fn operate(target: &mut Value, patch: &Value) -> Result<bool, Failure> {
    for operation in items(patch) {
        let unmodelled = || Failure::Unmodelled(format!("the JSON patch {operation}"));
        let path = operation["path"].as_str().filter(|path| !path.contains('~')).ok_or_else(unmodelled)?;
        let (parent, name) = path.rsplit_once('/').ok_or_else(unmodelled)?;
        let Some(parent) = target.pointer_mut(parent) else { return Ok(false) };
        let fields = parent.as_object_mut().ok_or_else(unmodelled)?;
        match operation["op"].as_str() {
            // The server's library lets `replace` add a field, which the RFC does not.
            Some("add" | "replace") => drop(fields.insert(name.into(), operation["value"].clone())),
            Some("remove") if fields.remove(name).is_some() => {}
            Some("remove") => return Ok(false),
            _ => return Err(unmodelled()),
        }
    }
    Ok(true)
}

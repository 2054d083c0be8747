//! Moves an object's `managedFields` off the versions that are to go.
//!
//! The server converts an object to the version of each entry whenever it is applied, and fails once that version is gone.
//! Dropping the entry would mend that too, but its manager's next apply could then remove no field.

use serde_json::Value;

use super::converter::Converter;
use crate::json::join;

/// The entries with each that `is_outdated`, by its API version, rewritten for `api_version`. `None` if there is no such.
pub(crate) fn moved_entries(
    converter: &Converter,
    entries: &[Value],
    api_version: &str,
    is_outdated: impl Fn(&str) -> bool,
) -> Option<Vec<Value>> {
    let outdated = |entry: &Value| entry["apiVersion"].as_str().filter(|it| is_outdated(it)).map(str::to_owned);
    entries.iter().find_map(outdated)?;
    let mut moved = Vec::<Value>::new();
    for mut entry in entries.iter().filter(|entry| entry.is_object()).cloned() {
        if let Some(old) = outdated(&entry) {
            converter.convert_field_set(&mut entry["fieldsV1"], &old, api_version);
            entry["apiVersion"] = api_version.into();
        }
        // The server would keep only one of two such entries.
        let is_twin = |other: &&mut Value| {
            ["manager", "operation", "subresource", "apiVersion"].iter().all(|field| other[field] == entry[field])
        };
        match moved.iter_mut().find(is_twin) {
            Some(twin) => join(&mut twin["fieldsV1"], entry["fieldsV1"].take()),
            None => moved.push(entry),
        }
    }
    Some(moved)
}

//! The objects that an operator has made and that still exist, in a form that replays can be compared by.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde_json::Value;

use super::Stage;
use crate::Request;

/// Each object's fields by JSON pointer, without its metadata and status.
#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Snapshot(BTreeMap<String, BTreeMap<String, String>>);

pub(super) async fn read(stage: &Stage, path: &str) -> anyhow::Result<Option<Value>> {
    match stage.client.request::<Value>(http::Request::get(path).body(Vec::new())?).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        found => Ok(Some(found?)),
    }
}

impl Snapshot {
    /// What counts as made is read from the proxy's log, so it does not rest on how the operator marks things.
    pub async fn take(stage: &Stage, writes: &[Request]) -> anyhow::Result<Self> {
        let made = writes.iter().filter(|write| write.code == Some(201) && write.write_number.is_some());
        let mut objects = BTreeMap::new();
        for path in made.map(Request::object_path).collect::<BTreeSet<_>>() {
            if let Some(Value::Object(object)) = read(stage, &path).await? {
                let mut fields = BTreeMap::new();
                for (name, value) in object.iter().filter(|(name, _)| !matches!(name.as_str(), "metadata" | "status")) {
                    flatten(value, format!("/{name}"), &mut fields);
                }
                fields.values_mut().for_each(|text| *text = text.replace(&stage.prefix, "*"));
                objects.insert(path.replace(&stage.prefix, "*"), fields);
            }
        }
        Ok(Self(objects))
    }

    /// What two runs agree on. The rest, such as a generated password or an allocated address, is not compared.
    pub fn common(first: &Self, second: &Self) -> anyhow::Result<Self> {
        ensure!(
            first.0.keys().eq(second.0.keys()),
            "two runs without faults made different objects: {first:?} and {second:?}"
        );
        let mut common = first.clone();
        for (fields, other) in common.0.values_mut().zip(second.0.values()) {
            fields.retain(|pointer, value| other.get(pointer) == Some(value));
        }
        Ok(common)
    }

    pub fn difference(&self, expected: &Self) -> Option<String> {
        if let Some(path) = self.0.keys().find(|path| !expected.0.contains_key(*path)) {
            return Some(format!("an orphan is left: {path}"));
        }
        expected.0.iter().find_map(|(path, wanted)| match self.0.get(path) {
            None => Some(format!("{path} is missing")),
            Some(fields) => wanted
                .iter()
                .find(|(pointer, value)| fields.get(*pointer) != Some(value))
                .map(|(pointer, _)| format!("{path} differs at {pointer}")),
        })
    }
}

fn flatten(value: &Value, pointer: String, fields: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(map) => {
            fields.insert(format!("{pointer} (keys)"), Vec::from_iter(map.keys().cloned()).join(","));
            map.iter().for_each(|(name, inner)| flatten(inner, format!("{pointer}/{name}"), fields));
        }
        Value::Array(items) => {
            fields.insert(format!("{pointer} (length)"), items.len().to_string());
            items
                .iter()
                .enumerate()
                .for_each(|(position, inner)| flatten(inner, format!("{pointer}/{position}"), fields));
        }
        scalar => drop(fields.insert(pointer, scalar.to_string())),
    }
}

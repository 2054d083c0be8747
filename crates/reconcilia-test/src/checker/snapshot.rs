//! The objects that an operator has made and that still exist, in a form that replays can be compared by.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde_json::Value;

use super::{Stage, scenario::Thing};
use crate::Request;

/// Objects by their path, and external things by their name.
#[derive(Debug, Default, Clone, PartialEq)]
pub(super) struct Snapshot {
    entries: BTreeMap<String, Entry>,
    /// What the operator has made or adopted, whether or not it still exists.
    ever: BTreeSet<String>,
}

#[derive(Debug, Default, Clone, PartialEq)]
struct Entry {
    /// By JSON pointer, without the metadata and the status.
    fields: BTreeMap<String, String>,
    is_retained: bool,
    /// Whether somebody else has made it, as a StatefulSet makes its claims.
    is_adopted: bool,
}

const MARKER: &str = "/metadata/annotations/reconcilia.dev~1marker";

pub(super) async fn read(stage: &Stage, path: &str) -> anyhow::Result<Option<Value>> {
    match stage.client.request::<Value>(http::Request::get(path).body(Vec::new())?).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        found => Ok(Some(found?)),
    }
}

impl Snapshot {
    /// What counts as made is read from the proxy's log, so it does not rest on how the operator marks things.
    pub async fn take(stage: &Stage, writes: &[Request]) -> anyhow::Result<Self> {
        let paths = |is_it: fn(&Request) -> bool| {
            BTreeSet::from_iter(writes.iter().filter(|write| is_it(write)).map(Request::object_path))
        };
        let made = paths(|write| write.code == Some(201));
        let marked = paths(|write| write.verb == "patch" && write.json().pointer(MARKER).is_some_and(Value::is_string));
        let released = paths(|write| write.verb == "patch" && write.json().pointer(MARKER) == Some(&Value::Null));
        let mut snapshot = Self::default();
        for path in &(&(&made | &marked) | &released) {
            let mut name = without_run_suffix(path).replace(&stage.prefix, "*");
            snapshot.ever.insert(name.clone());
            let Some(object) = read(stage, path).await? else { continue };
            let mut fields = BTreeMap::new();
            let content = object.as_object().into_iter().flatten();
            for (name, value) in content.filter(|(name, _)| !matches!(name.as_str(), "metadata" | "status")) {
                flatten(value, format!("/{name}"), &mut fields);
            }
            fields.values_mut().for_each(|text| *text = text.replace(&stage.prefix, "*"));
            while snapshot.entries.contains_key(&name) {
                name += " (again)";
            }
            let is_retained = released.contains(path) && object.pointer(MARKER).is_none();
            snapshot.entries.insert(name, Entry { fields, is_retained, is_adopted: !made.contains(path) });
        }
        Ok(snapshot)
    }

    pub fn add_things(&mut self, stage: &Stage, things: Vec<Thing>) {
        for (name, tag) in things {
            let name = format!("the external thing {}", name.replace(&stage.prefix, "*"));
            let is_retained = serde_json::from_str::<Value>(&tag).is_ok_and(|tag| tag["retain"] == true);
            self.ever.insert(name.clone());
            self.entries.insert(name, Entry { is_retained, ..Entry::default() });
        }
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.ever.iter().cloned()
    }

    /// What two runs agree on. The rest, such as a generated password or an allocated address, is not compared.
    pub fn common(first: &Self, second: &Self) -> anyhow::Result<Self> {
        ensure!(
            first.entries.keys().eq(second.entries.keys()),
            "two runs without faults made different objects: {first:?} and {second:?}"
        );
        let mut common = first.clone();
        for (entry, other) in common.entries.values_mut().zip(second.entries.values()) {
            entry.fields.retain(|pointer, value| other.fields.get(pointer) == Some(value));
        }
        Ok(common)
    }

    /// What is retained or adopted may be from a step that a replay has passed over, and is missed only if it was `seen`.
    pub fn difference(&self, expected: &Self, seen: &BTreeSet<String>) -> Option<String> {
        if let Some(name) = self.entries.keys().find(|name| !expected.entries.contains_key(*name)) {
            return Some(format!("an orphan is left: {name}"));
        }
        expected.entries.iter().find_map(|(name, wanted)| match self.entries.get(name) {
            None if (wanted.is_retained || wanted.is_adopted) && !seen.contains(name) => None,
            None if wanted.is_retained => Some(format!("{name} was to be retained, and is gone")),
            None => Some(format!("{name} is missing")),
            // What is retained stays as it was, which depends on the steps that were seen.
            Some(_) if wanted.is_retained => None,
            Some(Entry { fields, .. }) => {
                let mut differing = wanted.fields.iter().filter(|(pointer, value)| fields.get(*pointer) != Some(value));
                differing.next().map(|(pointer, _)| format!("{name} differs at {pointer}"))
            }
        })
    }

    /// Something that may not outlast the primaries.
    pub fn leftover(&self) -> Option<String> {
        self.entries.iter().find(|(_, entry)| !entry.is_retained).map(|(name, _)| format!("an orphan is left: {name}"))
    }
}

/// The name of a run ends in a digest of its primary's uid, which differs between replays.
fn without_run_suffix(path: &str) -> &str {
    let is_digest = |suffix: &str| suffix.len() == 10 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_run =
        |(stem, suffix): &(&str, &str)| is_digest(suffix) && (stem.contains("/jobs/") || stem.contains("/pods/"));
    path.rsplit_once('-').filter(is_run).map_or(path, |(stem, _)| stem)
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

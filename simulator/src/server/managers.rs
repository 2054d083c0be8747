//! Who manages which fields, and how an update and an apply change that.

use serde_json::{Value, json};

use super::{
    fields::{FieldSet, Path, claimed_by, decode, encode, flatten, overlay, remove},
    object::items,
    request::Request,
};

/// An object's `managedFields`.
pub(super) struct Managers(Vec<Entry>);

struct Entry {
    /// All of the entry but its fields.
    head: Value,
    fields: FieldSet,
}

impl Managers {
    pub fn of(object: &Value) -> Self {
        let read = |entry: &Value| {
            let head = entry.as_object().into_iter().flatten().filter(|(name, _)| *name != "fieldsV1");
            Entry {
                head: head.map(|(name, value)| (name.clone(), value.clone())).collect(),
                fields: decode(&entry["fieldsV1"]),
            }
        };
        Self(items(&object["metadata"]["managedFields"]).iter().map(read).collect())
    }

    pub fn store_in(self, object: &mut Value) {
        let mut entries: Vec<_> = self.0.into_iter().filter(|entry| !entry.fields.is_empty()).collect();
        entries.sort_by_cached_key(|it| ["operation", "manager", "subresource"].map(|key| it.head[key].to_string()));
        let write = |Entry { mut head, fields }| {
            head["fieldsV1"] = encode(&fields);
            head
        };
        object["metadata"]["managedFields"] = entries.into_iter().map(write).collect();
    }

    /// Takes out the entry of whoever sent `request`, or makes an empty one.
    fn take(&mut self, request: &Request, operation: &str) -> Entry {
        let mut head = json!({
            "manager": request.manager, "operation": operation,
            "apiVersion": request.address.kind.api_version(), "fieldsType": "FieldsV1",
        });
        if request.is_status {
            head["subresource"] = json!("status");
        }
        let is_it = |it: &Entry| ["manager", "operation", "subresource"].iter().all(|key| it.head[key] == head[key]);
        self.0.iter().position(is_it).map_or(Entry { head, fields: FieldSet::new() }, |at| self.0.remove(at))
    }

    /// Takes from everybody the fields that differ between `old` and `new`. It returns those that `new` has, and the rest.
    fn forget_changes(&mut self, old: &Value, new: &Value) -> (FieldSet, FieldSet) {
        let (old, new) = (flatten(old), flatten(new));
        let changed = new.iter().filter(|(path, value)| old.get(*path) != Some(value));
        let changed: FieldSet = changed.map(|(path, _)| path.clone()).collect();
        let removed: FieldSet = old.into_keys().filter(|path| !new.contains_key(path)).collect();
        for entry in &mut self.0 {
            entry.fields.retain(|path| !changed.contains(path) && !removed.contains(path));
        }
        (changed, removed)
    }

    /// Gives whatever an update changes to its sender.
    pub fn update(&mut self, request: &Request, old: &Value, new: &Value, time: &str) {
        let mut own = self.take(request, "Update");
        let (changed, removed) = self.forget_changes(old, new);
        if !changed.is_empty() {
            own.head["time"] = json!(time);
        }
        own.fields.retain(|path| !removed.contains(path));
        own.fields.extend(changed);
        self.0.push(own);
    }

    /// Returns `live` after a forced apply. A field goes if the sender has dropped it and nobody else holds it.
    pub fn apply(&mut self, request: &Request, live: &Value, body: &Value, time: &str) -> Value {
        let (mut own, mut new) = (self.take(request, "Apply"), live.clone());
        let before = std::mem::replace(&mut own.fields, claimed_by(body));
        overlay(&mut Path::new(), &mut new, body);
        let is_held = |path: &[String]| {
            self.0.iter().chain([&own]).any(|entry| entry.fields.iter().any(|held| held.starts_with(path)))
        };
        // A map or a list goes whole, with whatever is in it that has no manager.
        let dropped = before.iter().flat_map(|path| (1..=path.len()).map(|length| &path[..length]));
        dropped.filter(|path| *path != ["f:metadata"] && !is_held(path)).for_each(|path| remove(&mut new, "", path));
        let (changed, removed) = self.forget_changes(live, &new);
        if !changed.is_empty() || !removed.is_empty() || before != own.fields {
            own.head["time"] = json!(time);
        }
        self.0.push(own);
        new
    }
}

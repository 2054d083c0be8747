//! What two servers must agree on: all but the spelling of uids, versions, times and messages, and the order of sets.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// Numbers each uid and each version of one server as it first comes up. Two are thus alike if they recur alike.
#[derive(Default)]
pub struct Likeness(BTreeMap<String, usize>);

impl Likeness {
    pub fn of_answer(&mut self, body: &Value) -> Value {
        if body["kind"] == "Status" {
            json!([body["status"], body["code"], body["reason"], self.alias(&body["details"]["uid"])])
        } else if let Some(items) = body["items"].as_array() {
            let has_more = body["metadata"]["continue"].as_str().is_some_and(|token| !token.is_empty());
            json!({"items": Vec::from_iter(items.iter().map(|item| self.of_object(item))), "hasMore": has_more})
        } else {
            self.of_object(body)
        }
    }

    fn of_object(&mut self, object: &Value) -> Value {
        let mut object = object.clone();
        let is_job = object["spec"]["template"].is_object() || object.to_string().contains("f:template");
        // The items of a built-in kind's list lack these.
        object.as_object_mut().unwrap().retain(|field, _| field != "apiVersion" && field != "kind");
        let metadata = object["metadata"].as_object_mut().unwrap();
        for (field, value) in metadata.iter_mut() {
            match &**field {
                "uid" | "resourceVersion" => *value = self.alias(value),
                "creationTimestamp" | "deletionTimestamp" => *value = json!(value.is_string()),
                "managedFields" => *value = without_times(value),
                "finalizers" | "ownerReferences" => {
                    value.as_array_mut().into_iter().for_each(|set| set.sort_by_key(Value::to_string))
                }
                _ => {}
            }
        }
        // The model does not fill in a Job's defaults.
        if is_job {
            metadata.remove("managedFields");
            return json!(metadata);
        }
        object
    }

    fn alias(&mut self, value: &Value) -> Value {
        let next = self.0.len();
        json!(value.as_str().map(|text| *self.0.entry(text.into()).or_insert(next)))
    }
}

/// The real server orders the entries by time.
fn without_times(entries: &Value) -> Value {
    let mut entries = entries.as_array().unwrap().clone();
    entries.iter_mut().for_each(|entry| drop(entry.as_object_mut().unwrap().remove("time")));
    entries.sort_by_key(|entry| ["manager", "operation", "subresource"].map(|field| entry[field].to_string()));
    json!(entries)
}

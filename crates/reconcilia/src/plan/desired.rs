//! A desired object, brought into the form that is sent and hashed.

use anyhow::{Context, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    failure::Retry,
    json::{digest_of, drop_nulls, map_at, remove_at},
    object::{Key, Kind},
};

pub(super) const HASH: &str = "reconcilia.dev/hash";

/// Metadata with this namespace and name. A cluster-scoped kind ignores the namespace.
pub fn meta(namespace: &str, name: &str) -> ObjectMeta {
    ObjectMeta { namespace: Some(namespace.into()), name: Some(name.into()), ..ObjectMeta::default() }
}

/// Reads an object from a YAML template, as the start of a desired state.
///
/// Set the fields that vary on the result. Nothing is substituted into the text, so a user's value cannot change
/// the object's structure.
///
/// ```
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// let mut settings: ConfigMap = reconcilia::from_yaml("data: {mode: fast}")?;
/// settings.metadata.name = Some("settings".into());
/// # anyhow::Ok(())
/// ```
pub fn from_yaml<K: DeserializeOwned>(template: &str) -> anyhow::Result<K> {
    let value: Value =
        serde_saphyr::from_str(template).map_err(|error| anyhow!("bad template: {}", error.without_snippet()))?;
    serde_path_to_error::deserialize(value).context("bad template")
}

#[derive(Clone, PartialEq)]
pub(crate) struct Desired {
    pub key: Key,
    pub body: Value,
}

impl Desired {
    /// The name and the namespace default to the primary's.
    pub fn new(kind: &Kind, primary: &Key, mut body: Value) -> anyhow::Result<Self> {
        drop_nulls(&mut body);
        let metadata = map_at(&mut body, "metadata");
        if metadata.get("name").is_none() && metadata.get("generateName").is_some() {
            return Err(Retry::never(anyhow!("a {kind} needs a name; with generateName it could not be found again")));
        }
        let namespace = metadata["namespace"].as_str().or(primary.namespace()).filter(|_| kind.is_namespaced());
        let key = Key::at(namespace, metadata["name"].as_str().unwrap_or(primary.name()));
        if let Value::Object(fields) = metadata {
            // The rest is the server's, and is there when an author starts from a live object.
            fields.retain(|name, _| matches!(&**name, "labels" | "annotations" | "finalizers" | "ownerReferences"));
            for bookkeeping in fields.values_mut().filter_map(Value::as_object_mut) {
                bookkeeping.retain(|name, _| !is_bookkeeping(name));
            }
        }
        for pointer in ["/status", "/apiVersion", "/kind"] {
            remove_at(&mut body, pointer);
        }
        if kind.is_secret()
            && let Some(Value::Object(texts)) = body.as_object_mut().and_then(|fields| fields.remove("stringData"))
        {
            for (name, text) in texts {
                let text =
                    text.as_str().with_context(|| format!("stringData.{name} of Secret {key} is not a string"))?;
                map_at(&mut body, "data")[name] = STANDARD.encode(text).into();
            }
        }
        Ok(Self { key, body })
    }

    /// A Secret's values stay out of the hash, which would let a reader of metadata test guesses at them.
    pub fn hash(&self, kind: &Kind, ignored: &[String]) -> String {
        let mut body = self.body.clone();
        ignored.iter().for_each(|pointer| remove_at(&mut body, pointer));
        if kind.is_secret()
            && let Some(Value::Object(data)) = body.get_mut("data")
        {
            data.values_mut().for_each(|value| *value = Value::Null);
        }
        digest_of(body)
    }

    /// The whole object, but for the marker.
    pub fn manifest(&self, kind: &Kind, hash: &str) -> Value {
        let mut body = self.body.clone();
        body["apiVersion"] = json!(kind.api_version());
        body["kind"] = json!(kind.name());
        let metadata = map_at(&mut body, "metadata");
        metadata["name"] = json!(self.key.name());
        if let Some(namespace) = self.key.namespace() {
            metadata["namespace"] = json!(namespace);
        }
        map_at(metadata, "annotations")[HASH] = json!(hash);
        body
    }
}

fn is_bookkeeping(name: &str) -> bool {
    let Some((prefix, name)) = name.split_once('/') else { return false };
    match prefix.strip_suffix("reconcilia.dev") {
        Some("") => matches!(name, "marker" | "hash" | "managed-by" | "owner-uid"),
        Some(purpose) => matches!(purpose, "holder." | "kinds." | "external." | "prepared."),
        None => false,
    }
}

/// Whether the server might drop part of `value` as empty.
pub(super) fn has_empties(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty() || fields.values().any(has_empties),
        Value::Array(items) => items.is_empty() || items.iter().any(has_empties),
        Value::String(text) => text.is_empty(),
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::Bool(set) => !set,
        Value::Null => true,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{ConfigMap, Secret};

    use super::*;

    fn desired<K: crate::object::KubeObject>(body: Value) -> Desired {
        Desired::new(&Kind::of::<K>(), &Key::new("home", "primary"), body).unwrap()
    }

    #[test]
    fn a_hash_says_nothing_of_a_secrets_values() {
        let hash = |body| desired::<Secret>(body).hash(&Kind::of::<Secret>(), &[]);
        assert_eq!(hash(json!({"stringData": {"a": "1"}})), hash(json!({"data": {"a": "Mg=="}})));
        assert_ne!(hash(json!({"stringData": {"a": "1"}})), hash(json!({"stringData": {"b": "1"}})));
    }

    #[test]
    fn a_copy_of_a_live_object_loses_what_was_not_the_authors() {
        let labels = json!({"app": "a", "holder.reconcilia.dev/op": "x", "reconcilia.dev/owner-uid": "u"});
        let copy = desired::<ConfigMap>(json!({"metadata": {"uid": "u", "labels": labels}, "status": {}}));
        assert_eq!(copy.body, json!({"metadata": {"labels": {"app": "a"}}}));
        assert_eq!(copy.key, Key::new("home", "primary"));
    }
}

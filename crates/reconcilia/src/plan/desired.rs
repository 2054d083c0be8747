//! A desired object, brought into the form that is sent and hashed.

use anyhow::{Context, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::nulls::Schema;
use crate::{
    failure::Retry,
    json::{digest_of, drop_nulls, map_at, remove_at},
    object::{Key, Kind, group_of},
    ownership::{Ledger, Owner},
};

pub(super) const HASH: &str = "reconcilia.dev/hash";
/// On a run that may not start yet, as an annotation and as a Pod's scheduling gate.
pub(super) const GATED: &str = "reconcilia.dev/gated";
/// On a Secret: the request for a rotation that its generated values are for.
pub(crate) const ROTATED: &str = "reconcilia.dev/rotated";
/// On a Secret that has been put back: the uid that it had.
pub(super) const FIRST_UID: &str = "reconcilia.dev/first-uid";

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
    let value: Value = serde_saphyr::from_str_with_options(template, yaml_options())
        .map_err(|error| anyhow!("bad template: {}", error.without_snippet()))?;
    serde_path_to_error::deserialize(value).context("bad template")
}

/// kubectl reads YAML 1.1, in which `0644` is octal.
pub(super) fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! { legacy_octal_numbers: true }
}

#[derive(Clone, PartialEq)]
pub(crate) struct Desired {
    pub key: Key,
    pub body: Value,
}

impl AsRef<Key> for Desired {
    fn as_ref(&self) -> &Key {
        &self.key
    }
}

impl Desired {
    /// For an object that is only to be kept as ours.
    pub fn nothing(key: Key) -> Self {
        Self { key, body: json!({"metadata": {}}) }
    }

    /// The name and the namespace default to the primary's. A `null` stays only where `schema` makes it a value.
    pub fn new(kind: &Kind, owner: &Owner, mut body: Value, schema: Option<&Schema>) -> anyhow::Result<Self> {
        schema.unwrap_or(&Schema::default()).drop_absent(&mut body);
        let (primary, types) = (owner.id.key(), TypeMeta::of(&body));
        let metadata = map_at(&mut body, "metadata");
        drop_nulls(metadata);
        if metadata.get("name").is_none() && metadata.get("generateName").is_some() {
            return Err(Retry::never(anyhow!("a {kind} needs a name; with generateName it could not be found again")));
        }
        let namespace = metadata["namespace"].as_str().or(primary.namespace()).filter(|_| kind.is_namespaced());
        let key = Key::at(namespace, metadata["name"].as_str().unwrap_or(primary.name()));
        if let Some(other) = types.other_than(kind) {
            let own = kind.qualified();
            return Err(Retry::never(anyhow!("{key} is of kind {other}, and this node makes only {own}")));
        }
        if ["uid", "resourceVersion"].iter().any(|name| metadata[name].as_str().is_some_and(|it| !it.is_empty())) {
            let is_beside_primary = primary.namespace().is_none() || primary.namespace() == key.namespace();
            drop_ties_of_source(metadata, is_beside_primary.then_some(&owner.uid));
        }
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

/// What a desired object says of its own kind. Either part may be left out.
struct TypeMeta {
    group: Option<String>,
    kind: Option<String>,
}

impl TypeMeta {
    fn of(body: &Value) -> Self {
        let text = |field: &str| body[field].as_str().filter(|text| !text.is_empty());
        Self { group: text("apiVersion").map(|it| group_of(it).to_owned()), kind: text("kind").map(str::to_owned) }
    }

    /// Its kind, as in `Deployment.apps`, unless that is `expected`.
    fn other_than(&self, expected: &Kind) -> Option<String> {
        let group = self.group.as_deref().unwrap_or(expected.group());
        let kind = self.kind.as_deref().unwrap_or(expected.name());
        (!expected.is(group, kind)).then(|| if group.is_empty() { kind.into() } else { format!("{kind}.{group}") })
    }
}

/// An object that was read has its source's finalizers, which nobody would take off the copy, and its source's owners,
/// with which the copy would be collected. A reference to the primary is one that the copy gets in any case.
fn drop_ties_of_source(metadata: &mut Value, primary_uid: Option<&String>) {
    remove_at(metadata, "/finalizers");
    if let Some(references) = metadata.get_mut("ownerReferences").and_then(Value::as_array_mut) {
        references.retain(|reference| primary_uid.is_some_and(|uid| reference["uid"] == *uid));
        if references.is_empty() {
            remove_at(metadata, "/ownerReferences");
        }
    }
}

pub(super) fn is_bookkeeping(name: &str) -> bool {
    let Some((prefix, name)) = name.split_once('/') else { return false };
    match prefix.strip_suffix("reconcilia.dev") {
        Some("") => matches!(
            name,
            "marker"
                | "hash"
                | "managed-by"
                | "owner-uid"
                | "refused"
                | "former-owner"
                | "claim-template"
                | "rotated"
                | "first-uid"
        ),
        Some(purpose) => purpose.strip_suffix('.').is_some_and(|purpose| {
            matches!(purpose, "holder" | "handover" | "kinds" | "external" | "prepared" | "runs" | "conversion")
                || purpose.rsplit('.').next() == Some("clusters")
                || Ledger::has_purpose(purpose)
        }),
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
    use crate::plan::fixtures::marker;

    fn desired<K: crate::object::KubeObject>(body: Value) -> Desired {
        Desired::new(&Kind::of::<K>(), &marker("a").owner, body, None).unwrap()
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
        assert_eq!(copy.key, Key::new("home", "site"));
    }

    #[test]
    fn only_an_object_that_was_read_loses_finalizers_and_owners() {
        let (ours, theirs) = (json!({"uid": "uid"}), json!({"uid": "other"}));
        let ties = json!({"finalizers": ["a.io/hold"], "ownerReferences": [theirs, ours]});
        let kept = |more: Value| {
            let metadata = ties.as_object().into_iter().chain(more.as_object()).flat_map(Clone::clone);
            desired::<ConfigMap>(json!({"metadata": Value::from_iter(metadata)})).body["metadata"].take()
        };
        assert_eq!(kept(json!({"uid": ""})), ties);
        assert_eq!(kept(json!({"uid": "u"})), json!({"ownerReferences": [ours]}));
        assert_eq!(kept(json!({"resourceVersion": "7", "namespace": "away"})), json!({}));
    }

    #[test]
    fn an_object_of_another_kind_or_group_is_refused_by_name() {
        let (kind, owner) = (Kind::namespaced("a.io/v2", "Cup", "cups"), marker("a").owner);
        let refusal = |body| Desired::new(&kind, &owner, body, None).err().map(|error| error.to_string());
        assert_eq!(refusal(json!({"apiVersion": "a.io/v1", "kind": "Cup"})), None);
        assert!(refusal(json!({"kind": "Mug"})).unwrap().contains("of kind Mug.a.io"));
        assert!(refusal(json!({"apiVersion": "b.io/v2", "kind": "Cup"})).unwrap().contains("of kind Cup.b.io"));
    }

    #[test]
    fn a_template_reads_numbers_as_kubectl_does() {
        let read: Value = from_yaml("{a: 0644, b: 0o644, c: 0x10, d: '0644', e: 0, f: 0.5, g: 644}").unwrap();
        assert_eq!(read, json!({"a": 420, "b": 420, "c": 16, "d": "0644", "e": 0, "f": 0.5, "g": 644}));
    }
}

//! An object as the judge sees it, and whose it says it is.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;
use serde_json::Value;

pub(super) const MARKER: &str = "reconcilia.dev/marker";

/// The objects of one resource in one namespace, at any API version.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Collection {
    pub group: String,
    pub resource: String,
    pub namespace: String,
}

/// One name, whichever object has it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub collection: Collection,
    pub name: String,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Collection { resource, namespace, .. } = &self.collection;
        write!(f, "{resource} {namespace}{}{}", if namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

/// The marker is read here as docs/ownership.md describes it, so that a mistake in the library's reader cannot hide.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Marker {
    pub operator: String,
    pub owner: Owner,
    pub node: String,
    pub retain: bool,
    object: Marked,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub(super) struct Owner {
    pub group: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Marked {
    kind: String,
    namespace: String,
    name: String,
}

impl Owner {
    fn of(reference: &OwnerReference) -> Self {
        let OwnerReference { api_version, kind, name, uid, .. } = reference.clone();
        Self { group: api_version.split_once('/').map_or("", |(group, _)| group).into(), kind, name, uid }
    }

    pub fn is_namesake_of(&self, other: &Self) -> bool {
        self.group == other.group && self.kind == other.kind && self.name == other.name
    }
}

#[derive(Debug, Clone)]
pub(super) struct Object {
    pub address: Address,
    pub uid: String,
    pub version: String,
    pub is_terminating: bool,
    pub finalizers: BTreeSet<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// All that its ownerReferences name.
    pub owners: Vec<Owner>,
    pub controller: Option<Owner>,
    /// A marker that describes another object is a copy, and counts as none.
    pub marker: Option<Marker>,
    /// All but its type, its metadata and its status.
    pub content: Value,
    pub whole: Value,
}

impl Object {
    /// `None` for what is not stored, such as a `Status` or a review.
    pub fn parse(collection: &Collection, value: &Value) -> Option<Self> {
        let meta = ObjectMeta::deserialize(&value["metadata"]).ok()?;
        let (name, annotations) = (meta.name?, meta.annotations.unwrap_or_default());
        let references = meta.owner_references.unwrap_or_default();
        let kind = value["kind"].as_str().filter(|kind| *kind != "PartialObjectMetadata");
        let marker = annotations.get(MARKER).and_then(|text| serde_json::from_str::<Marker>(text).ok());
        let marker = marker.filter(|Marker { object, .. }| {
            object.name == name
                && object.namespace == collection.namespace
                && kind.is_none_or(|kind| kind == object.kind)
        });
        let mut content = value.as_object()?.clone();
        content.retain(|field, _| !matches!(field.as_str(), "apiVersion" | "kind" | "metadata" | "status"));
        Some(Self {
            address: Address { collection: collection.clone(), name },
            uid: meta.uid?,
            version: meta.resource_version?,
            is_terminating: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.into_iter().flatten().collect(),
            labels: meta.labels.unwrap_or_default(),
            annotations,
            owners: references.iter().map(Owner::of).collect(),
            controller: references.iter().find(|reference| reference.controller == Some(true)).map(Owner::of),
            marker,
            content: content.into(),
            whole: value.clone(),
        })
    }

    /// The owner that its marker names, or else its controller.
    pub fn owner(&self) -> Option<&Owner> {
        self.marker.as_ref().map(|marker| &marker.owner).or(self.controller.as_ref())
    }

    /// Whether an ownerReference, a label or an annotation holds this uid.
    pub fn mentions(&self, uid: &str) -> bool {
        self.owners.iter().any(|owner| owner.uid == uid)
            || self.labels.values().chain(self.annotations.values()).any(|value| value == uid)
    }

    /// Whether the garbage collector deletes it once the primary in its marker is gone.
    pub fn is_collectable(&self) -> bool {
        self.marker.as_ref().is_some_and(|marker| self.owners.iter().any(|owner| owner.uid == marker.owner.uid))
    }

    /// Whether it has nothing but its name by which a controller could know it again.
    pub fn is_bare(&self) -> bool {
        self.owners.is_empty() && self.labels.is_empty() && self.annotations.is_empty()
    }

    /// Whether a controller that wrote `model` may take this for the same dependent, as it would after a restore.
    pub fn resembles(&self, model: &Self) -> bool {
        let shares = |ours: &BTreeMap<String, String>, theirs: &BTreeMap<String, String>| {
            theirs.keys().any(|key| ours.contains_key(key))
        };
        if model.marker.is_some() {
            self.marker.is_some()
        } else if model.is_bare() {
            self.content == model.content
        } else {
            self.owners.iter().any(|owner| model.owners.iter().any(|other| other.is_namesake_of(owner)))
                || shares(&self.labels, &model.labels)
                || shares(&self.annotations, &model.annotations)
        }
    }
}

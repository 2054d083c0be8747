//! An object as the server sent it: compact text, decoded on demand.
//!
//! Only the metadata has to decode, so one object that does not fit its Rust type cannot fail a whole list.

use std::{borrow::Cow, fmt, num::NonZeroU64, ops::Range, sync::Arc};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    key::Key,
    kind::Kind,
    layout::Layout,
    memo::Memo,
    meta::{Meta, MetaId},
    text::{Packer, Text},
};

const WHOLE: Range<u32> = 0..u32::MAX;

pub(crate) struct Object {
    pub key: Key,
    pub uid: Box<str>,
    /// The resourceVersion as a number. It is 0 on a server that uses none, where the watch then always wins.
    pub version: u64,
    pub generation: Option<i64>,
    pub deleting: bool,
    /// The marker that it has been found to bear, and the desired state that it has been found to meet. Both hold
    /// for one operator and one API version, as a cache of dependents is.
    pub bears: Memo,
    pub meets: Memo,
    hash_beside_status: Option<NonZeroU64>,
    json: Text,
    /// Where the metadata lies in the text, and where its `managedFields` do.
    metadata: Range<u32>,
    managed_fields: Range<u32>,
    meta_id: MetaId,
}

/// An object does not fit the author's type.
#[derive(Debug, thiserror::Error)]
#[error("{object} does not decode at {field}: {cause}")]
pub(crate) struct DecodeError {
    object: String,
    pub field: String,
    pub cause: String,
}

impl Object {
    pub fn parse(json: &str) -> Result<Self, serde_json::Error> {
        let layout = Layout::of(json)?;
        let (header, narrow) = (&layout.header, |range: Range<usize>| range.start as u32..range.end as u32);
        Ok(Self {
            key: Key::at(header.namespace.as_deref().filter(|namespace| !namespace.is_empty()), &header.name),
            version: layout.version().unwrap_or(0),
            generation: header.generation,
            deleting: header.deletion_timestamp.is_some(),
            bears: Memo::default(),
            meets: Memo::default(),
            hash_beside_status: layout.hash_beside_status(),
            json: Text::Plain(json.into()),
            metadata: narrow(layout.metadata.clone()),
            managed_fields: layout.managed_fields().map_or(0..0, narrow),
            meta_id: MetaId::new(),
            uid: layout.header.uid,
        })
    }

    pub fn has_status(&self) -> bool {
        self.hash_beside_status.is_some()
    }

    /// Takes over from an earlier state under the same key what is still true of this one.
    pub fn follow(&mut self, earlier: &Self) {
        // Indexes and lanes hold the earlier key, and so all share one text.
        self.key = earlier.key.clone();
        if self.is_same_beside_status(earlier) {
            (self.bears, self.meets) = (earlier.bears.clone(), earlier.meets.clone());
        }
    }

    /// Whether both have a status, and differ only in what a write to that changes.
    pub fn is_same_beside_status(&self, other: &Self) -> bool {
        self.has_status() && self.hash_beside_status == other.hash_beside_status
    }

    /// The text in `range`, with `null` for the value in `hole`.
    fn text_without(&self, range: Range<u32>, hole: &Range<u32>) -> Cow<'_, str> {
        let text = self.json.get(range.start as usize..range.end as usize);
        let at = |offset: u32| offset.saturating_sub(range.start) as usize;
        match text.get(..at(hole.start)).zip(text.get(at(hole.end)..)) {
            Some((before, after)) if !hole.is_empty() => [before, "null", after].concat().into(),
            _ => text,
        }
    }

    fn metadata(&self) -> Cow<'_, str> {
        self.text_without(self.metadata.clone(), &self.managed_fields)
    }

    pub fn meta(&self) -> Arc<Meta> {
        self.meta_id.recall_or(|| serde_json::from_str(&self.metadata()).unwrap_or_default())
    }

    pub fn value(&self) -> Value {
        serde_json::from_str(&self.json.whole()).unwrap_or_default()
    }

    /// The fields that `T` has, which costs less than the whole. The metadata is not among them.
    pub fn part<T: DeserializeOwned + Default>(&self) -> T {
        serde_json::from_str(&self.text_without(WHOLE, &self.metadata)).unwrap_or_default()
    }

    /// Whether the server removed this state rather than stored it, because nothing held it any more.
    pub fn is_final(&self) -> bool {
        self.deleting && {
            let meta = self.meta();
            meta.finalizers.is_empty() && meta.deletion_grace_period_seconds == Some(0)
        }
    }

    /// Whether both are one state of one object. After a restore of etcd, a version may stand for a second state.
    pub fn is_same_state(&self, other: &Self) -> bool {
        // The items of a list lack these two fields, which the events of a watch have.
        let content = |object: &Self| {
            let mut value = object.value();
            ["/apiVersion", "/kind"].iter().for_each(|pointer| crate::json::remove_at(&mut value, pointer));
            value
        };
        self.uid == other.uid
            && self.version == other.version
            && self.version != 0
            && (self.json.whole() == other.json.whole() || content(self) == content(other))
    }

    /// Makes the write of `body` depend on this very state, so that it fails on a later one and on a namesake.
    pub fn guard(&self, body: &mut Value, meta: &Meta) {
        let metadata = crate::json::map_at(body, "metadata");
        metadata["uid"] = (*self.uid).into();
        metadata["resourceVersion"] = meta.resource_version.as_str().into();
    }

    /// A copy without `managedFields`, or `None` if it has none.
    pub fn without_managed_fields(&self) -> Option<Self> {
        (!self.managed_fields.is_empty()).then(|| Self {
            key: self.key.clone(),
            uid: self.uid.clone(),
            json: Text::Plain(self.text_without(WHOLE, &self.managed_fields).into()),
            metadata: self.metadata.start..self.metadata.end + 4 - self.managed_fields.len() as u32,
            managed_fields: 0..0,
            bears: Memo::default(),
            meets: Memo::default(),
            ..*self
        })
    }

    /// The same object in less memory, and a little slower to read.
    pub fn packed(self, packer: &mut Packer) -> Self {
        Self { json: packer.pack(&self.json.whole()), ..self }
    }

    /// The same for an object that no watch keeps. A pass may hold a thousand such, whose long strings are alike.
    pub fn packed_if_large(self) -> Self {
        const LARGE: usize = 16 << 10;
        if self.json.whole().len() < LARGE { self } else { self.packed(&mut Packer::default()) }
    }

    pub fn metadata_only(&self) -> Option<Self> {
        Self::parse(&format!(r#"{{"metadata":{}}}"#, self.metadata())).ok()
    }

    /// Decodes the object. A status that does not fit is left out, since the runtime adds fields of its own there.
    pub fn decode<K: DeserializeOwned>(&self, kind: &Kind) -> Result<K, DecodeError> {
        if let Ok(decoded) = serde_json::from_str(&self.json.whole()) {
            return Ok(decoded);
        }
        let mut value = self.value();
        crate::json::remove_at(&mut value, "/status");
        self.decode_value(kind, value)
    }

    /// The same for a type that is told its kind by the JSON.
    pub fn decode_with_kind<K: DeserializeOwned>(&self, kind: &Kind) -> Result<K, DecodeError> {
        self.decode_value(kind, self.value_with_kind(kind))
    }

    /// The items of a list do not say their kind.
    pub fn value_with_kind(&self, kind: &Kind) -> Value {
        let mut value = self.value();
        if let Value::Object(fields) = &mut value {
            fields.extend([("apiVersion".into(), kind.api_version().into()), ("kind".into(), kind.name().into())]);
        }
        value
    }

    fn decode_value<K: DeserializeOwned>(&self, kind: &Kind, value: Value) -> Result<K, DecodeError> {
        serde_path_to_error::deserialize(value).map_err(|error| DecodeError {
            object: format!("{kind} {}", self.key),
            field: error.path().to_string(),
            cause: if kind.is_secret() { "unexpected value".into() } else { error.inner().to_string() },
        })
    }
}

/// Leaves out the content, which may be a Secret's.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} at {})", self.key, self.uid, self.version)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[test]
    fn dropping_managed_fields_keeps_the_rest() {
        let json = r#"{"metadata":{"name":"é","managedFields":[{"manager":"x"}],"labels":{"a":"b"}},"data":{"k":"v"}}"#;
        let slim = Object::parse(json).unwrap().without_managed_fields().unwrap();
        assert_eq!(slim.meta().labels["a"], "b");
        assert_eq!(slim.value()["data"]["k"], "v");
        assert!(slim.without_managed_fields().is_none());
    }

    #[test]
    fn a_decode_error_names_the_field_but_no_value_of_a_secret() {
        let object = Object::parse(r#"{"metadata":{"name":"s"},"immutable":"hunter2"}"#).unwrap();
        let error = object.decode::<Secret>(&Kind::of::<Secret>()).unwrap_err().to_string();
        assert_eq!(error, "Secret s does not decode at immutable: unexpected value");
    }
}

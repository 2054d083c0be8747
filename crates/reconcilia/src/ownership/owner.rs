//! How a marker names an owner, and the object that it is on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::object::{Key, Kind};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Owner {
    #[serde(flatten)]
    pub id: ObjectId,
    pub uid: String,
}

impl Owner {
    pub(super) fn is_sound(&self) -> bool {
        !self.uid.is_empty() && self.id.key().check().is_ok()
    }
}

/// An object's identity, without an API version.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ObjectId {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn new(kind: &Kind, key: &Key) -> Self {
        let namespace = key.namespace().unwrap_or_default().into();
        Self { group: kind.group().into(), kind: kind.name().into(), namespace, name: key.name().into() }
    }

    pub fn key(&self) -> Key {
        Key::at(Some(&*self.namespace).filter(|namespace| !namespace.is_empty()), &self.name)
    }

    pub fn has_key(&self, key: &Key) -> bool {
        self.name == key.name() && self.namespace == key.namespace().unwrap_or_default()
    }

    pub fn has_kind_of(&self, other: &Self) -> bool {
        self.group == other.group && self.kind == other.kind
    }

    pub fn is_a(&self, kind: &Kind) -> bool {
        self.group == kind.group() && self.kind == kind.name() && self.namespace.is_empty() != kind.is_namespaced()
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key())
    }
}

//! What a node holds, as handlers read it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::secrets::Secrets;
use crate::object::{Kind, Object};

/// A node's live objects, or an external node's states.
#[derive(Clone)]
pub(crate) enum Output {
    Objects(Kind, Vec<Arc<Object>>),
    Mixed(Vec<(Kind, Arc<Object>)>),
    States(Vec<Value>),
}

impl Output {
    pub fn decode<T: DeserializeOwned>(&self) -> anyhow::Result<Vec<T>> {
        match self {
            Self::Objects(kind, objects) => objects.iter().map(|object| Ok(object.decode(kind)?)).collect(),
            Self::Mixed(objects) => objects.iter().map(|(kind, object)| Ok(object.decode_with_kind(kind)?)).collect(),
            Self::States(states) => states.iter().map(|state| Ok(T::deserialize(state)?)).collect(),
        }
    }

    pub fn note_secrets(&self, secrets: &Secrets) {
        match self {
            Self::Objects(kind, objects) => objects.iter().for_each(|object| secrets.note(kind, || object.value())),
            Self::Mixed(objects) => objects.iter().for_each(|(kind, object)| secrets.note(kind, || object.value())),
            Self::States(_) => {}
        }
    }
}

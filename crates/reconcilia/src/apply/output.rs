//! What a node holds, as handlers read it.

use std::sync::Arc;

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
    pub fn note_secrets(&self, secrets: &Secrets) {
        match self {
            Self::Objects(kind, objects) => objects.iter().for_each(|object| secrets.note(kind, || object.value())),
            Self::Mixed(objects) => objects.iter().for_each(|(kind, object)| secrets.note(kind, || object.value())),
            Self::States(_) => {}
        }
    }
}

//! One write as the judge sees it: what was sent, how things stood, and what it did.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::object::{Address, Object};

/// The finalizers that the server has shown on each primary that the operator has not released, by uid.
pub(super) type Acknowledged = BTreeMap<String, BTreeSet<String>>;

/// What a write did to one object.
pub(super) enum Effect {
    Created(Object),
    Updated {
        before: Box<Object>,
        after: Box<Object>,
    },
    Deleted(Object),
    /// It was to be deleted, and the server no longer had it.
    AlreadyGone(Address),
}

/// A write, and how things stood when it went to the server.
#[derive(Default)]
pub(super) struct Write {
    /// The verb and the path, for messages.
    pub request: String,
    /// The path of its collection.
    pub collection_path: String,
    pub field_manager: String,
    pub body: String,
    /// Whether the process that sent it was killed before it landed, so that its successor may not know of it.
    pub is_late: bool,
    pub acknowledged: Acknowledged,
    /// The dependents that existed. They are read only for a write that may release a finalizer.
    pub dependents: Vec<Object>,
}

impl Write {
    /// Whether it says what the finalizers are to be. If not, a change in them is someone else's doing.
    pub fn sets_finalizers(&self) -> bool {
        // A whole object, as an update or an apply sends it, also removes the finalizers that it leaves out.
        self.body.contains("finalizers") || self.body.contains("apiVersion") && !self.is_from_handler()
    }

    /// The name of the reconcilia operator in its field manager.
    pub fn operator(&self) -> Option<&str> {
        self.field_manager.strip_prefix("reconcilia/")?.split('/').next()
    }

    /// Whether it comes from `Context::apply` or `Context::patch`.
    pub fn is_from_handler(&self) -> bool {
        self.operator().is_some() && self.field_manager.ends_with("/handler")
    }

    /// Whether its field manager is the runtime's, and so neither a handler's nor that of the author's own client.
    pub fn is_from_runtime(&self) -> bool {
        self.operator().is_some() && !self.is_from_handler()
    }

    /// Whether it is a delete that depends on a resourceVersion, as the runtime's do and `Context::delete` does not.
    pub fn has_version_precondition(&self) -> bool {
        serde_json::from_str::<Value>(&self.body).is_ok_and(|body| body["preconditions"]["resourceVersion"].is_string())
    }
}

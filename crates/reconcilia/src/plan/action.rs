//! One change to one Kubernetes object, as data. A pass sends it, and `plan` prints it.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    json::remove_at,
    object::{Address, Key, Kind, Object},
    ownership::{FORMER_OWNER, Identity, MANAGED_BY, Owned},
};

/// What becomes of the objects that a deleted one owns.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Propagation {
    #[default]
    Background,
    Foreground,
    Orphan,
}

pub(crate) struct Action {
    pub address: Address,
    pub operation: Operation,
    /// The ServiceAccount whose rights it is sent with, in place of the operator's.
    pub account: Option<Key>,
}

/// An operation on an existing object holds the `live` state that it was decided from. It is sent with that state's
/// uid and resourceVersion as preconditions, so it cannot touch what has changed hands since.
pub(crate) enum Operation {
    /// Creates the object, and fails if it exists.
    Create {
        body: Value,
        by_apply: bool,
    },
    /// Sets our labels, our marker, our ownerReference or a field that was held back, by a merge patch.
    Mark {
        live: Arc<Object>,
        patch: Value,
    },
    /// Applies `body`. A merge patch may come `first`, which hands over the fields that are to go, or clears the way.
    Update {
        live: Arc<Object>,
        first: Option<Value>,
        body: Value,
    },
    Delete {
        live: Arc<Object>,
        propagation: Propagation,
    },
    /// Takes our marker off by a merge patch, or one owner out of it, and leaves the object.
    Release {
        live: Arc<Object>,
        patch: Value,
    },
}

impl Action {
    /// An action with the operator's own rights.
    pub fn new(address: &Address, operation: Operation) -> Self {
        Self { address: address.clone(), operation, account: None }
    }

    /// Puts the marker of `owned` and our labels on its object, unless they are there.
    ///
    /// If the primary's kind is given, the ownerReference is also set or taken away, as the marker asks.
    pub fn mark(identity: &Identity, owned: &Owned, primary_kind: Option<&Kind>) -> Option<Self> {
        let Owned { address, object, marker } = owned;
        let meta = object.meta();
        let references = primary_kind.map(|kind| marker.references(kind, &meta.owner_references));
        let references = references.filter(|wanted| *wanted != meta.owner_references);
        if references.is_none() && marker.is_on(identity, &meta) {
            return None;
        }
        let mut patch = json!({"metadata": {}});
        if let Some(references) = references {
            patch["metadata"]["ownerReferences"] = json!(references);
        }
        marker.stamp(identity, &mut patch);
        if owned.is_left_to_another_instance(identity) {
            remove_at(&mut patch, "/metadata/labels");
        }
        if meta.annotation(FORMER_OWNER).is_some() {
            patch["metadata"]["annotations"][FORMER_OWNER] = Value::Null;
            patch["metadata"]["labels"][FORMER_OWNER] = Value::Null;
        }
        Some(Self::new(address, Operation::Mark { live: object.clone(), patch }))
    }

    /// Moves an object into the watch of another instance, which then keeps or removes it as its own.
    pub fn hand_over(owned: &Owned, to: &Identity) -> Self {
        let patch = json!({"metadata": {"labels": {MANAGED_BY: to.label_from(owned.marker.home.as_deref())}}});
        Self::new(&owned.address, Operation::Mark { live: owned.object.clone(), patch })
    }
}

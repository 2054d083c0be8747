//! An object whose marker names one of this operator's primaries.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{
    identity::{Identity, MARKER},
    marker::Marker,
};
use crate::object::{Address, Object};

#[derive(Debug, Clone)]
pub(crate) struct Owned {
    pub address: Address,
    pub object: Arc<Object>,
    pub marker: Marker,
}

impl Owned {
    /// Whether it is a claim that no process has marked yet, so that its marker may be as old as its StatefulSet.
    pub fn is_marked_by_template(&self) -> bool {
        self.marker.stateful_set.is_some() && self.object.meta().annotation(MARKER).is_none()
    }

    /// Whether another instance watches it for other owners, who would lose sight of it if it got our label.
    pub fn is_left_to_another_instance(&self, identity: &Identity) -> bool {
        self.marker.has_others() && self.marker.is_another_instances(identity, &self.object.meta())
    }

    /// Whether our ownerReference is missing. The garbage collector takes it away on `--cascade=orphan`, and from an
    /// object that has another owner.
    pub fn lost_reference(&self) -> bool {
        let is_ours = |reference: &OwnerReference| reference.uid == self.marker.owner.uid;
        self.marker.wants_reference()
            && !self.object.deleting
            && !self.object.meta().owner_references.iter().any(is_ours)
    }

    /// Whether it is evidence that its owner was deleted with `--cascade=orphan`.
    pub fn shows_orphaning(&self) -> bool {
        self.lost_reference() && self.object.meta().owner_references.is_empty()
    }
}

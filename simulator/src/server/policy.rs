//! An admission policy that takes something of the operator's off each object that is written.

use std::fmt;

use serde_json::Value;

use super::address::Kind;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Policy {
    pub kind: Kind,
    pub strips: Stripped,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Stripped {
    Label(&'static str),
    Annotation(&'static str),
    Finalizer(&'static str),
}

impl Policy {
    /// Says whether it took anything off.
    pub(super) fn admit(self, kind: Kind, object: &mut Value) -> bool {
        let field = match self.strips {
            Stripped::Label(_) => "labels",
            Stripped::Annotation(_) => "annotations",
            Stripped::Finalizer(_) => "finalizers",
        };
        let (Stripped::Label(key) | Stripped::Annotation(key) | Stripped::Finalizer(key)) = self.strips;
        match object["metadata"].get_mut(field).filter(|_| kind == self.kind) {
            Some(Value::Object(map)) => map.remove(key).is_some(),
            Some(Value::Array(list)) => list.extract_if(.., |item| item == key).count() > 0,
            _ => false,
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Stripped::Label(key) | Stripped::Annotation(key) | Stripped::Finalizer(key)) = self.strips;
        write!(f, "a policy strips {key} off {}", self.kind.plural())
    }
}

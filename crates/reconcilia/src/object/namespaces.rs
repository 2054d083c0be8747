//! A choice of namespaces.

use std::collections::BTreeSet;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Namespaces {
    All,
    Only(BTreeSet<String>),
}

impl Namespaces {
    pub const NONE: Self = Self::Only(BTreeSet::new());

    /// Whether an object in `namespace` lies within them. A cluster-scoped object always does.
    pub fn contain(&self, namespace: Option<&str>) -> bool {
        match (self, namespace) {
            (Self::Only(names), Some(namespace)) => names.contains(namespace),
            _ => true,
        }
    }

    pub fn union(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Only(ours), Self::Only(theirs)) => Self::Only(ours | theirs),
            _ => Self::All,
        }
    }

    /// The namespace of each request that it takes to cover them. A request across all namespaces has none.
    pub fn each(&self) -> Vec<Option<&str>> {
        match self {
            Self::All => vec![None],
            Self::Only(names) => names.iter().map(|name| Some(&**name)).collect(),
        }
    }
}

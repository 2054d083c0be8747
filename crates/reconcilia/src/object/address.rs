//! Where an object is: its cluster, its kind and its key.

use std::{cmp::Ordering, fmt};

use super::{key::Key, kind::Kind};

/// One of the clusters that this process is connected to. It means nothing to another process, so it is never stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClusterId(pub usize);

impl ClusterId {
    /// The cluster that holds the primaries.
    pub const HOME: Self = Self(0);
    /// It stands for any that this process is not connected to.
    pub const UNKNOWN: Self = Self(usize::MAX);
}

/// Two that differ only in the API version are equal, since they lead to one object.
#[derive(Debug, Clone)]
pub(crate) struct Address {
    pub cluster: ClusterId,
    pub kind: Kind,
    pub key: Key,
}

impl Address {
    pub fn new(cluster: ClusterId, kind: &Kind, key: &Key) -> Self {
        Self { cluster, kind: kind.clone(), key: key.clone() }
    }

    /// What stands for all objects of its kind in its namespace.
    pub fn collection(&self) -> Self {
        Self { key: Key::at(self.key.namespace(), ""), ..self.clone() }
    }
}

impl Ord for Address {
    fn cmp(&self, other: &Self) -> Ordering {
        self.cluster
            .cmp(&other.cluster)
            .then_with(|| self.kind.compare(&other.kind))
            .then_with(|| self.key.cmp(&other.key))
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Address {}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// It reads as `ConfigMap team-a/settings`.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.key)
    }
}

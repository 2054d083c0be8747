//! What a cache reports to its listeners.

use std::sync::Arc;

use crate::object::{Key, Object};

/// The lane that sent a write. Its echo still triggers every other lane that cares.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Writer {
    pub controller: usize,
    pub lane: Key,
}

/// One step in the life of one uid. A replaced object is a departure and then an arrival.
#[derive(Debug, Clone)]
pub(crate) struct Change {
    /// The state before; for a departure, the last known one.
    pub old: Option<Arc<Object>>,
    pub new: Option<Arc<Object>>,
    pub writer: Option<Writer>,
    /// Whether it comes from the first list.
    pub initial: bool,
    /// Whether its new state comes from any list, so that states before it may have been missed.
    pub listed: bool,
    /// Whether it is a departure only in that the watch has ended, which says nothing about the object.
    pub unwatched: bool,
    /// Whether it comes from the list after the cluster went back in time, so that its old state may never have been.
    /// That list reports every object, changed or not.
    pub rewound: bool,
}

impl Change {
    pub(super) fn new(old: Option<Arc<Object>>, new: Option<Arc<Object>>) -> Self {
        Self { old, new, writer: None, initial: false, listed: false, unwatched: false, rewound: false }
    }

    pub fn changes_nothing(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|(old, new)| Arc::ptr_eq(old, new))
    }

    pub fn states(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.new.iter().chain(&self.old)
    }
}

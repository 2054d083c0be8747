//! What handlers hand to the runtime, and what it tells them.

use std::time::Duration;

use super::status_edit::StatusEdit;

/// What a pass or a tick asks for.
#[derive(Debug, Clone, Default)]
pub(crate) struct Effects {
    pub again: Option<Duration>,
    /// The edits in the order in which they were made. An error is a status that did not serialise.
    pub status: Vec<Result<StatusEdit, String>>,
    pub conditions: Vec<Condition>,
    pub waiting: Option<String>,
    pub reconcile: bool,
    /// A hash of what a poll saw. A pass follows if that has changed.
    pub polled: Option<u64>,
}

impl Effects {
    /// Adds the changes to the status that `later` has.
    pub fn extend(&mut self, later: Self) {
        self.status.extend(later.status);
        self.conditions.extend(later.conditions);
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Condition {
    pub name: String,
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

/// Why a primary is no longer reconciled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gone {
    /// It no longer exists.
    Deleted,
    /// It left the selector, the filter or the watched namespaces.
    Left,
}

/// Whether a hook of teardown has finished.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Cleanup {
    pub(super) unfinished: Option<Unfinished>,
    pub(crate) effects: Effects,
}

#[derive(Debug, Clone)]
pub(super) struct Unfinished {
    pub delay: Duration,
    pub reason: String,
}

impl Cleanup {
    /// It has. Teardown goes on.
    pub fn done() -> Self {
        Self::default()
    }

    /// It has not, and is called again after `delay`. The reason shows in the status.
    pub fn again_after(delay: Duration, reason: impl Into<String>) -> Self {
        Self { unfinished: Some(Unfinished { delay, reason: reason.into() }), ..Self::default() }
    }
}

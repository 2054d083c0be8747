//! What an author's invariants are shown.

use serde_json::Value;

/// What has happened in one replay so far.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct History {
    /// The names of the scenario's steps that have begun.
    pub steps: Vec<String>,
    /// What the operator's writes have done, in order, whether or not it got their answers.
    pub changes: Vec<Change>,
}

/// What one write did to one object.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Change {
    /// The plural of its kind, such as `secrets`.
    pub resource: String,
    /// The object's name.
    pub name: String,
    /// The object before. It is null for a create.
    pub before: Value,
    /// The object after. It is null for a delete.
    pub after: Value,
}

impl History {
    /// The changes to objects of one kind, such as `secrets`.
    pub fn of<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a Change> {
        self.changes.iter().filter(move |change| change.resource == resource)
    }
}

type Test = dyn Fn(&History) -> anyhow::Result<()> + Send + Sync;

#[derive(Clone)]
pub(super) struct Invariant {
    pub name: String,
    pub test: std::sync::Arc<Test>,
}

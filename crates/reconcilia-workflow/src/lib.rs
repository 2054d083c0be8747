//! Runs a graph of steps in dependency order, and removes it in reverse.
//!
//! This is the executor behind reconcilia's workflows. It knows nothing of Kubernetes: a [`Graph`] holds the order,
//! and an implementation of [`Steps`] says what running and removing a node means.
//!
//! 1. A node runs at most once, when all its parents are ready. Independent nodes run concurrently, under a bound.
//! 2. A failed or waiting node holds back its descendants, which are neither run nor removed.
//! 3. An excluded node is removed with all its descendants, whatever their other parents did. Children go first.
//! 4. The result does not depend on the order in which concurrent nodes finish.

mod graph;
#[cfg(test)]
mod properties;
mod walk;

pub use graph::Graph;

/// What the nodes of a [`Graph`] do. A node is the number that [`Graph::add`] gave it.
pub trait Steps {
    /// Why a node failed.
    type Error;

    /// Says why the node is excluded, where that is known without its parents.
    ///
    /// It is asked before anything runs, so such a node is removed even while a parent is not ready.
    fn excluded(&self, node: usize) -> Result<Option<String>, Self::Error>;

    /// Runs a node whose parents are all ready.
    fn run(&self, node: usize) -> impl Future<Output = Result<Ran, Self::Error>> + Send;

    /// Removes a node whose children are all gone. `leaving` says, by node, which are being removed in this run.
    fn remove(&self, node: usize, leaving: &[bool]) -> impl Future<Output = Result<Removal, Self::Error>> + Send;
}

/// How a node's run ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ran {
    /// Its children may run.
    Ready,
    /// It is not ready, for this reason.
    Waiting(String),
    /// It must not exist, for this reason.
    Excluded(String),
}

/// How far a node's removal has come.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Removal {
    /// Its parents may be removed.
    Gone,
    /// It is still there, for this reason.
    Waiting(String),
}

/// Where a node stands after [`Graph::run`] or [`Graph::remove`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State<E> {
    /// It ran and is ready.
    Ready,
    /// It ran and is not ready, for this reason.
    Waiting(String),
    /// It did not run, because this parent is not ready.
    HeldByParent(usize),
    /// Its condition, its run or its removal failed.
    Failed(E),
    /// It is gone, and was excluded for this reason. After [`Graph::remove`] the reason is empty.
    Gone(String),
    /// Its removal has begun and waits, for this reason.
    Removing(String),
    /// Its removal has not begun, because this child is not gone.
    HeldByChild(usize),
}

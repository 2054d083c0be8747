//! The graph, and the rules for running and removing it.

use petgraph::{
    Direction::{self, Incoming, Outgoing},
    graph::{DiGraph, NodeIndex},
};

use crate::{Ran, Removal, State, Steps, walk::walk};

/// Nodes and their order. A node names its parents when it is added, so there can be no cycle.
#[derive(Debug, Clone, Default)]
pub struct Graph {
    edges: DiGraph<(), ()>,
}

impl Graph {
    /// Adds a node that comes after `parents`, and returns its number. Numbers count up from 0.
    ///
    /// # Panics
    /// If a parent has not been added yet.
    #[track_caller]
    pub fn add(&mut self, parents: &[usize]) -> usize {
        assert!(parents.iter().all(|&p| p < self.edges.node_count()), "a parent must be added before its child");
        let node = self.edges.add_node(());
        for &parent in parents {
            self.edges.update_edge(NodeIndex::new(parent), node, ());
        }
        node.index()
    }

    /// Runs every node that can run, then removes those that are excluded. Returns the states by node.
    pub async fn run<S: Steps + Sync>(&self, steps: &S, limit: usize) -> Vec<State<S::Error>> {
        let count = self.edges.node_count();
        let mut excluded: Vec<Option<String>> = vec![None; count];
        let mut states: Vec<Option<State<S::Error>>> = (0..count).map(|_| None).collect();
        for node in 0..count {
            match steps.excluded(node) {
                Ok(reason) => excluded[node] = reason,
                Err(error) => states[node] = Some(State::Failed(error)),
            }
        }

        let runnable: Vec<bool> = (0..count).map(|n| excluded[n].is_none() && states[n].is_none()).collect();
        let ran = walk(&self.edges, Outgoing, &runnable, limit, |n| steps.run(n), |r| matches!(r, Ok(Ran::Ready)));
        for (node, result) in ran.await.into_iter().enumerate() {
            match result {
                Some(Ok(Ran::Ready)) => states[node] = Some(State::Ready),
                Some(Ok(Ran::Waiting(reason))) => states[node] = Some(State::Waiting(reason)),
                Some(Ok(Ran::Excluded(reason))) => excluded[node] = Some(reason),
                Some(Err(error)) => states[node] = Some(State::Failed(error)),
                None => {}
            }
        }
        for node in 0..count {
            if excluded[node].is_none() {
                let parent = self.first(node, Incoming, |parent| excluded[parent].is_some());
                excluded[node] = parent.and_then(|parent| excluded[parent].clone());
            }
        }

        let ready: Vec<bool> = states.iter().map(|state| matches!(state, Some(State::Ready))).collect();
        let removed = self.remove_some(steps, limit, excluded).await;
        let held = |node| State::HeldByParent(self.first(node, Incoming, |parent| !ready[parent]).unwrap_or(node));
        let outcomes = removed.into_iter().zip(states).enumerate();
        outcomes.map(|(node, (removed, ran))| removed.or(ran).unwrap_or_else(|| held(node))).collect()
    }

    /// Removes every node, children first. Returns the states by node.
    pub async fn remove<S: Steps + Sync>(&self, steps: &S, limit: usize) -> Vec<State<S::Error>> {
        let all = vec![Some(String::new()); self.edges.node_count()];
        self.remove_some(steps, limit, all).await.into_iter().flatten().collect()
    }

    /// Removes the nodes that have a reason. The descendants of such a node have one too.
    async fn remove_some<S: Steps + Sync>(
        &self,
        steps: &S,
        limit: usize,
        reasons: Vec<Option<String>>,
    ) -> Vec<Option<State<S::Error>>> {
        let included: Vec<bool> = reasons.iter().map(Option::is_some).collect();
        let is_gone = |result: &Result<Removal, S::Error>| matches!(result, Ok(Removal::Gone));
        let results = walk(&self.edges, Incoming, &included, limit, |n| steps.remove(n, &included), is_gone).await;
        let gone: Vec<bool> = results.iter().map(|result| result.as_ref().is_some_and(is_gone)).collect();
        let state = |(node, (result, reason)): (usize, (_, Option<String>))| {
            reason.map(|reason| match result {
                Some(Ok(Removal::Gone)) => State::Gone(reason),
                Some(Ok(Removal::Waiting(reason))) => State::Removing(reason),
                Some(Err(error)) => State::Failed(error),
                None => State::HeldByChild(self.first(node, Outgoing, |child| !gone[child]).unwrap_or(node)),
            })
        };
        results.into_iter().zip(reasons).enumerate().map(state).collect()
    }

    fn first(&self, node: usize, direction: Direction, test: impl Fn(usize) -> bool) -> Option<usize> {
        self.edges.neighbors_directed(NodeIndex::new(node), direction).map(NodeIndex::index).filter(|&n| test(n)).min()
    }
}

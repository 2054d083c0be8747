//! Visits nodes concurrently, each once all that come before it have let it through.

use std::collections::BTreeSet;

use futures::{StreamExt, stream::FuturesUnordered};
use petgraph::{
    Direction,
    graph::{DiGraph, NodeIndex},
};

/// Visits the nodes that are `included`, following edges in `direction`, at most `limit` at a time.
///
/// Returns each visited node's result. A node is not visited if one before it was not, or did not `pass`.
pub(crate) async fn walk<T, F: Future<Output = T>>(
    edges: &DiGraph<(), ()>,
    direction: Direction,
    included: &[bool],
    limit: usize,
    visit: impl Fn(usize) -> F,
    pass: impl Fn(&T) -> bool,
) -> Vec<Option<T>> {
    let neighbours = |node, direction| edges.neighbors_directed(NodeIndex::new(node), direction);
    let mut blockers: Vec<usize> = (0..included.len()).map(|n| neighbours(n, direction.opposite()).count()).collect();
    let mut due: BTreeSet<usize> = (0..included.len()).filter(|&n| included[n] && blockers[n] == 0).collect();
    let mut results: Vec<Option<T>> = included.iter().map(|_| None).collect();
    let mut running = FuturesUnordered::new();
    loop {
        while running.len() < limit.max(1)
            && let Some(node) = due.pop_first()
        {
            let visit = visit(node);
            running.push(async move { (node, visit.await) });
        }
        let Some((node, result)) = running.next().await else { return results };
        if pass(&result) {
            for next in neighbours(node, direction).map(NodeIndex::index) {
                blockers[next] -= 1;
                if blockers[next] == 0 && included[next] {
                    due.insert(next);
                }
            }
        }
        results[node] = Some(result);
    }
}

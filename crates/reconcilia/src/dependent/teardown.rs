//! Removes all of a primary's dependents, children first. It works from markers, so it needs no desired state.

use std::sync::atomic::Ordering::SeqCst;

use super::{CONCURRENCY, Env, NodeState, Pass, Report, Sort, pass::Walk, prune::POLL};
use crate::ownership::Owned;

impl Pass {
    /// Goes as far as it can. The report is ready once nothing is left.
    pub async fn tear_down(&self, env: Option<&Env>) -> Report {
        let mut report = Report::default();
        if let Err(error) = self.begin_teardown(env).await {
            report.fail("markers", self.failure(&error));
            return report;
        }
        let is_undeclared = |owned: &Owned| self.dependents.declared.position(&owned.marker.node).is_none();
        self.remove_leftovers(is_undeclared, &mut report).await;
        let states = self.dependents.graph.remove(&Walk { pass: self, env }, CONCURRENCY).await;
        self.record(states, &mut report);

        let left = self.own().into_iter().find(|owned| !self.is_collected(owned));
        if report.is_ready() && (left.is_some() || !self.memory.doubts().is_empty()) {
            report.set("markers", NodeState::Removing("a dependent changed meanwhile".into()));
            self.poll_within(POLL / 40);
        }
        report.poll = self.progress.lock().poll;
        report
    }

    async fn begin_teardown(&self, env: Option<&Env>) -> anyhow::Result<()> {
        self.ensure_fresh()?;
        if let Some(env) = env {
            self.probe(env).await;
        }
        self.prepare().await?;
        if !self.primary.retains() && self.own().iter().any(Owned::shows_orphaning) {
            self.primary.retain_all();
            self.prepare().await?;
        }
        Ok(())
    }

    /// Reads the observed objects, and once looks for desired names that the caches lack: they may have lost their labels.
    ///
    /// The desired state may well be past computing, so errors are passed over.
    pub async fn probe(&self, env: &Env) {
        let first = !self.memory.probed.load(SeqCst);
        for (node, spec) in self.nodes().iter().enumerate() {
            match &spec.sort {
                Sort::Observed(observed) => drop(self.observe(node, observed, env).await),
                Sort::Managed(managed) if first && self.primary.was_held() => {
                    let cache = self.estate().cache(&managed.kind);
                    for desired in self.desired_objects(managed, env).await.unwrap_or_default() {
                        if cache.is_some_and(|cache| cache.get(&desired.key).is_none()) {
                            self.memory.doubt(&managed.kind, &desired.key);
                        }
                    }
                }
                _ => {}
            }
        }
        self.memory.probed.store(true, SeqCst);
    }
}

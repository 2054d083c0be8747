//! Which of a primary's dependents are to outlive it, as one job sees that.

use anyhow::Context;

use super::Pass;
use crate::{
    apply::{declaration::UNDECODABLE, hook::Env},
    failure::{Failure, guarded},
    ownership::Owned,
};

impl Pass {
    /// Asks the spec which nodes it retains. `env` must hold the state that the job began with.
    pub fn choose_retention(&self, env: &Env) {
        for (node, spec) in self.nodes().iter().enumerate() {
            if let Some(test) = &spec.retain_when {
                let choice = guarded(|| test(env)).context("retain_when").map_err(Failure::from);
                self.results.lock().retention.insert(node, choice);
            }
        }
    }

    /// Whether a node's objects are to outlive the primary. It fails if that is for a spec to say which has not.
    pub(in crate::apply) fn retains(&self, node: usize) -> anyhow::Result<bool> {
        if self.inbox().retains() { Ok(true) } else { self.is_chosen(node) }
    }

    /// The same for an object. If its node has been renamed, any node that may be the same counts.
    pub(in crate::apply) fn retains_object(&self, owned: &Owned) -> anyhow::Result<bool> {
        self.dependents().declared.nodes_of(owned).try_fold(false, |any, node| Ok(any | self.retains(node)?))
    }

    /// What is retained only because all of its primary's dependents are is handed to no namesake.
    pub(in crate::apply) fn is_retainable(&self, node: usize) -> bool {
        self.nodes()[node].is_retainable() && (!self.inbox().retains() || self.is_chosen(node).unwrap_or(false))
    }

    fn is_chosen(&self, node: usize) -> anyhow::Result<bool> {
        let spec = &self.nodes()[node];
        if spec.retain || spec.retain_when.is_none() {
            return Ok(spec.retain);
        }
        let choice = self.results.lock().retention.get(&node).cloned();
        choice.context(UNDECODABLE)?.map_err(Failure::into_error)
    }
}

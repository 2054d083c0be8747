//! Runs the graph of a primary's nodes, and then prunes.

use anyhow::{Context, anyhow};
use reconcilia_workflow::{Ran, Removal, State, Steps};

use super::{
    declaration::{Gate, Sort},
    dependents::CONCURRENCY,
    hook::{Env, call},
    managed::apply_objects,
    observed::observe,
    pass::Pass,
    prepare::prepare,
    prune::{prune, remove_node},
    report::{NodeState, Report},
    things::apply_things,
};
use crate::{
    failure::{Failure, guarded},
    plan::Progress,
};

const FALSE_CONDITION: &str = "its condition is false";

pub(crate) async fn run_workflow(pass: &Pass, env: &Env) -> Report {
    let mut report = Report::default();
    if let Err(error) = prepare(pass).await {
        report.fail("markers", pass.failure(&error));
        return report;
    }
    let states = pass.dependents().graph.run(&Nodes { pass, env: Some(env) }, CONCURRENCY).await;
    let is_excluded =
        |state: &State<Failure>| matches!(state, State::Gone(_) | State::Removing(_) | State::HeldByChild(_));
    let excluded: Vec<bool> = states.iter().map(is_excluded).collect();
    record(pass, states, &mut report);
    prune(pass, |owned| pass.plan().is_surplus(owned, &excluded), &mut report).await;
    report.poll = pass.poll();
    report
}

/// Puts the state of each node into the report.
pub(super) fn record(pass: &Pass, states: Vec<State<Failure>>, report: &mut Report) {
    let name = |node: usize| &pass.nodes()[node].name;
    for (node, state) in states.into_iter().enumerate() {
        let state = match state {
            State::Ready => NodeState::Ready,
            State::Waiting(why) => NodeState::Waiting(why),
            State::HeldByParent(parent) => NodeState::Waiting(format!("comes after {}", name(parent))),
            State::Gone(why) => NodeState::Skipped(why),
            State::Removing(why) => NodeState::Removing(why),
            State::HeldByChild(child) => NodeState::Removing(format!("goes after {}", name(child))),
            State::Failed(failure) => {
                report.fail(name(node), pass.secrets.scrub_failure(failure));
                continue;
            }
        };
        report.set(name(node), state);
    }
}

/// A pass's nodes as the graph sees them. Without an `env`, as for a primary that does not decode, it can only remove.
pub(super) struct Nodes<'a> {
    pub pass: &'a Pass,
    pub env: Option<&'a Env>,
}

impl Nodes<'_> {
    fn env(&self) -> anyhow::Result<&Env> {
        self.env.context("the primary does not decode")
    }

    /// Why a node is not wanted, as far as that is known without its parents.
    pub fn early_exclusion(&self, node: usize) -> anyhow::Result<Option<String>> {
        let spec = &self.pass.nodes()[node];
        if let Some(kind) = spec.kind().filter(|_| spec.optional_kind && self.pass.dependents().is_unserved(node)) {
            return Ok(Some(format!("{} is not served", kind.resource())));
        }
        for gate in &spec.gates {
            if let Gate::Early(test) = gate
                && let Some(why) = guarded(|| test(self.env()?))?.objection(FALSE_CONDITION)
            {
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    /// Why a node is not wanted, by the conditions that may read its parents.
    pub async fn late_exclusion(&self, node: usize) -> anyhow::Result<Option<String>> {
        for gate in &self.pass.nodes()[node].gates {
            if let Gate::Late(hook) = gate
                && let Some(why) = call(hook, self.env()?).await?.objection(FALSE_CONDITION)
            {
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    async fn apply(&self, node: usize) -> Result<Ran, Failure> {
        let (pass, env) = (self.pass, self.env()?);
        let spec = &pass.nodes()[node];
        if let Some(why) = self.late_exclusion(node).await? {
            return Ok(Ran::Excluded(why));
        }
        if let Some(kind) = spec.kind().filter(|_| pass.dependents().is_unserved(node)) {
            return Err(anyhow!("{} is not served; install its CRD", kind.resource()).into());
        }
        let progress = match &spec.sort {
            Sort::Managed(managed) => apply_objects(pass, node, managed, env).await?,
            Sort::Observed(observed) => observe(pass, node, observed, env).await?,
            Sort::External(external) => apply_things(pass, node, external, env).await?,
        };
        Ok(match progress {
            Progress::Done => Ran::Ready,
            Progress::Waiting(why) => Ran::Waiting(why),
        })
    }
}

impl Steps for Nodes<'_> {
    type Error = Failure;

    fn excluded(&self, node: usize) -> Result<Option<String>, Failure> {
        let exclusion = self.early_exclusion(node);
        if !matches!(exclusion, Ok(None)) {
            self.pass.update_plan(|plan| plan.hold_back(node));
        }
        Ok(exclusion?)
    }

    async fn run(&self, node: usize) -> Result<Ran, Failure> {
        let ran = self.apply(node).await;
        if ran != Ok(Ran::Ready) {
            self.pass.update_plan(|plan| plan.hold_back(node));
        }
        ran
    }

    async fn remove(&self, node: usize, leaving: &[bool]) -> Result<Removal, Failure> {
        Ok(match remove_node(self.pass, node, leaving, self.env).await? {
            Progress::Done => Removal::Gone,
            Progress::Waiting(why) => Removal::Waiting(why),
        })
    }
}

//! Runs the graph of a primary's nodes, and then prunes.

use anyhow::{Context, anyhow};
use reconcilia_workflow::{Ran, Removal, State, Steps};

use super::{
    claims::take_retained,
    declaration::{Desires, Sort, UNDECODABLE},
    dependents::CONCURRENCY,
    destination::Destination,
    finished_jobs, generated,
    held::hold,
    hook::Env,
    inputs,
    managed::apply_objects,
    mixed::apply_mixed,
    observed::observe,
    operation::operate,
    pass::{POLL, Pass},
    prepare::prepare,
    prune::{prune, remove_node},
    recorded_clusters,
    records::report_unknown_requests,
    removal::report_unproven,
    report::{NodeState, Report},
    retention::retain_held_back_things,
    run::apply_run,
    things::apply_things,
};
use crate::{
    failure::Failure,
    object::{Address, Key, Kind},
    ownership::Owned,
    plan::{Desired, Ending, Progress},
};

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
    await_own_crds(pass, &mut report);
    inputs::check_none_changed(pass);
    report_unknown_requests(pass);
    if let Err(error) = Box::pin(retain_held_back_things(pass)).await {
        report.fail("markers", pass.failure(&error));
    }
    for (node, why) in pass.take_waits_aside() {
        report.set(&pass.nodes()[node].name, NodeState::Waiting(why));
    }
    prune_unused(pass, &excluded, &mut report).await;
    forget_undesired(pass, &excluded, &mut report).await;
    leave_clusters(pass, &mut report).await;
    report_unproven(pass);
    report.poll = pass.poll();
    report
}

fn not_served(kind: &Kind) -> String {
    format!("{} is not served", kind.resource())
}

/// If the server lacks a node's kind although this workflow makes its CRD, this says what the node waits for.
fn awaited_crd(pass: &Pass, node: usize) -> Option<String> {
    let (cache, crds) = (pass.dependents().cache_of(node)?, Kind::crds());
    let kind = &cache.spec.kind;
    if !pass.plan().is_claimed(&Address::new(cache.cluster, &crds, &Key::named(&kind.resource()))) {
        return None;
    }
    cache.retry_now();
    pass.poll_within(POLL);
    Some(format!("{} yet", not_served(kind)))
}

/// An optional kind that the workflow itself brings is not missing, but on its way.
fn await_own_crds(pass: &Pass, report: &mut Report) {
    for (node, spec) in pass.nodes().iter().enumerate().filter(|(_, spec)| spec.optional_kind) {
        let skipped = spec.kind().map(|kind| NodeState::Skipped(not_served(kind)));
        if report.node(&spec.name) == skipped.as_ref()
            && let Some(why) = awaited_crd(pass, node)
        {
            report.set(&spec.name, NodeState::Waiting(why));
        }
    }
}

/// Prunes what is surplus, but for what the Pods of a node that is not ready may still use.
async fn prune_unused(pass: &Pass, excluded: &[bool], report: &mut Report) {
    let is_unsettled = |name: &str| !matches!(report.node(name), Some(NodeState::Ready | NodeState::Skipped(_)));
    let unsettled: Vec<bool> = pass.nodes().iter().map(|node| is_unsettled(&node.name)).collect();
    let is_surplus = |owned: &Owned| pass.plan().is_surplus(owned, excluded);
    let consumer = |owned: &Owned| pass.plan().consumer(owned, &unsettled).map(str::to_owned);
    if unsettled.contains(&true) {
        let unclaimed = pass.owned_except(|address| pass.is_claimed(address));
        for owned in unclaimed.iter().filter(|owned| is_surplus(owned)) {
            if let Some(consumer) = consumer(owned) {
                let why = format!("{} is kept until {consumer} is ready", owned.address);
                report.set(&owned.marker.node, NodeState::Removing(why));
            }
        }
    }
    prune(pass, |owned| is_surplus(owned) && consumer(owned).is_none(), report).await;
}

/// Drops what this process and the primary remember of objects that no node desires.
async fn forget_undesired(pass: &Pass, excluded: &[bool], report: &mut Report) {
    let is_dropped = |address: &Address| {
        let plan = pass.plan();
        !plan.is_claimed(address) && plan.undecided(&address.kind, excluded).is_none()
    };
    let histories = &pass.inbox().histories;
    histories.addresses().iter().filter(|address| is_dropped(address)).for_each(|address| histories.forget(address));
    let forget = async {
        finished_jobs::forget(pass, is_dropped).await?;
        generated::forget(pass, is_dropped).await
    };
    if pass.dependents().may_write_primaries
        && let Err(error) = Box::pin(forget).await
    {
        report.fail("markers", pass.failure(&error));
    }
}

/// A node that has failed for the same cluster has said what is wrong with it.
async fn leave_clusters(pass: &Pass, report: &mut Report) {
    let has_decided = |node: usize| pass.nodes()[node].cluster().is_none() || pass.plan().has_decided(node);
    if (0..pass.nodes().len()).all(has_decided)
        && let Err(failure) = Box::pin(recorded_clusters::leave_unused(pass)).await
        && !report.errors().any(|error| error.ends_with(&failure.message))
    {
        report.fail("clusters", pass.secrets.scrub_failure(failure));
    }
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
        self.env.context(UNDECODABLE)
    }

    /// Why a node is not wanted, as far as that is known without its parents.
    pub fn early_exclusion(&self, node: usize) -> anyhow::Result<Option<String>> {
        let spec = &self.pass.nodes()[node];
        if let Some(kind) = spec.kind().filter(|_| spec.optional_kind && self.pass.dependents().is_unserved(node)) {
            return Ok(Some(not_served(kind)));
        }
        spec.early_objection(self.env)
    }

    async fn apply(&self, node: usize) -> Result<Ran, Failure> {
        let (pass, env) = (self.pass, self.env()?);
        let spec = &pass.nodes()[node];
        if let Some(why) = spec.late_objection(self.env).await? {
            return Ok(Ran::Excluded(why));
        }
        if let Some(kind) = spec.kind().filter(|_| pass.dependents().is_unserved(node)) {
            let missing = || anyhow!("{}; install its CRD", not_served(kind)).into();
            return awaited_crd(pass, node).map(Ran::Waiting).ok_or_else(missing);
        }
        let destination = Destination::of(spec, env, &pass.inbox().key)?;
        if let Destination::Account(account) = &destination {
            pass.set_account(node, account.clone());
        }
        let progress = match &spec.sort {
            Sort::Managed(managed) => match &managed.desires {
                Desires::Run(run) => Box::pin(apply_run(pass, node, managed, run, env)).await?,
                // The node of their set does the rest.
                Desires::Claims => {
                    pass.update_plan(|plan| plan.claim::<Desired>(node, managed.cluster, &managed.kind, &[]));
                    Box::pin(take_retained(pass, node)).await?;
                    Progress::Done
                }
                Desires::Whole(_) | Desires::ByKey { .. } => apply_objects(pass, node, managed, env).await?,
            },
            Sort::Mixed(mixed) => Box::pin(apply_mixed(pass, node, mixed, env, &destination)).await?,
            Sort::Held(held) => Box::pin(hold(pass, node, held, env)).await?,
            Sort::Operation(steps) => Box::pin(operate(pass, node, steps, env)).await?,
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
        match &exclusion {
            Ok(None) => {}
            Ok(Some(_)) => self.pass.update_plan(|plan| plan.end(node, Ending::Excluded)),
            Err(_) => self.pass.update_plan(|plan| plan.end(node, Ending::NotReady)),
        }
        Ok(exclusion?)
    }

    async fn run(&self, node: usize) -> Result<Ran, Failure> {
        let ran = self.apply(node).await;
        let ending = match &ran {
            Ok(Ran::Ready) => Ending::Ready,
            Ok(Ran::Excluded(_)) => Ending::Excluded,
            _ => Ending::NotReady,
        };
        self.pass.update_plan(|plan| plan.end(node, ending));
        ran
    }

    async fn remove(&self, node: usize, leaving: &[bool]) -> Result<Removal, Failure> {
        Ok(match remove_node(self.pass, node, leaving, self.env).await? {
            Progress::Done => Removal::Gone,
            Progress::Waiting(why) => Removal::Waiting(why),
        })
    }
}

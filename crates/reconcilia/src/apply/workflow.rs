//! Runs the graph of a primary's nodes, and then prunes.

use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::FutureExt;
use reconcilia_workflow::{Ran, Removal, State, Steps};
use tracing::{Instrument, field::Empty};

use super::{
    activation::{self, activate},
    claims::take_retained,
    declaration::{Desires, INACTIVE, Sort, UNDECODABLE},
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
    failure::{Failure, When},
    object::{Address, Key, Kind},
    ownership::Owned,
    plan::{Desired, Ending, Progress},
};

/// The pass has succeeded, so there is no backoff to say when a node that `may_fail` is tried again.
const TOLERATED_RETRY: Duration = Duration::from_secs(10);

pub(crate) async fn run_workflow(pass: &Pass, env: &Env) -> Report {
    let mut report = Report::default();
    let prepare = async {
        prepare(pass).await?;
        activation::restore_record(pass).await
    };
    if let Err(error) = prepare.await {
        report.fail("markers", pass.failure(&error));
        return report;
    }
    let states = pass.dependents().graph.run(&Nodes { pass, env: Some(env) }, CONCURRENCY).await;
    let is_excluded =
        |state: &State<Failure>| matches!(state, State::Gone(_) | State::Removing(_) | State::HeldByChild(_));
    let excluded: Vec<bool> = states.iter().map(is_excluded).collect();
    record(pass, Purpose::Pass, states, &mut report);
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

/// Prunes what is surplus, but for what the Pods of a node that is not ready, or not active, may still use.
async fn prune_unused(pass: &Pass, excluded: &[bool], report: &mut Report) {
    let is_unsettled = |name: &str| !matches!(report.node(name), Some(NodeState::Ready | NodeState::Skipped(_)));
    let unsettled: Vec<bool> = pass.nodes().iter().map(|node| is_unsettled(&node.name)).collect();
    let dormant = activation::dormant_nodes(pass);
    let is_surplus = |owned: &Owned| {
        let plan = pass.plan();
        plan.is_surplus(owned, excluded) && plan.consumer(owned, &dormant).is_none()
    };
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
        let (is_removed, plan) = (pass.has_removed(address), pass.plan());
        !plan.is_claimed(address)
            && (is_removed || !plan.may_be_left_alone(&address.kind))
            && plan.undecided(&address.kind, excluded).is_none()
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

/// What the graph has run for. A teardown tolerates no failure, since the finalizer must stay.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Pass,
    Teardown,
}

/// Puts the state of each node into the report.
pub(super) fn record(pass: &Pass, purpose: Purpose, states: Vec<State<Failure>>, report: &mut Report) {
    let name = |node: usize| &pass.nodes()[node].name;
    for (node, state) in states.into_iter().enumerate() {
        let state = match state {
            State::Ready => NodeState::Ready,
            State::Waiting(_) | State::HeldByParent(_) if pass.plan().is_inactive(node) => {
                NodeState::Skipped(INACTIVE.into())
            }
            State::Waiting(why) => NodeState::Waiting(why),
            State::HeldByParent(parent) => NodeState::Waiting(format!("comes after {}", name(parent))),
            State::Gone(why) => NodeState::Skipped(why),
            State::Removing(why) => NodeState::Removing(why),
            State::HeldByChild(child) => NodeState::Removing(format!("goes after {}", name(child))),
            State::Failed(failure) => {
                let failure = pass.secrets.scrub_failure(failure);
                match purpose {
                    Purpose::Pass if pass.nodes()[node].may_fail => tolerate(pass, node, failure, report),
                    Purpose::Pass | Purpose::Teardown => report.fail(name(node), failure),
                }
                continue;
            }
        };
        report.set(name(node), state);
    }
}

fn tolerate(pass: &Pass, node: usize, failure: Failure, report: &mut Report) {
    let spec = &pass.nodes()[node];
    match failure.when {
        When::Stale => return report.fail(&spec.name, failure),
        When::Backoff => pass.poll_within(TOLERATED_RETRY),
        When::After(delay) => pass.poll_within(delay),
        When::Never => {}
    }
    pass.notify("NodeFailed", &format!("{}: {}", spec.name, failure.message));
    report.tolerate(&spec.name, &failure.message);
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

    /// The span says whether the node has failed, and not why, since an error may quote anything.
    fn traced<T>(
        &self,
        node: usize,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> impl Future<Output = Result<T, Failure>> {
        let span = tracing::trace_span!("node", node = self.pass.nodes()[node].name, otel.status_code = Empty);
        work.instrument(span.clone()).inspect(move |ended| {
            let has_failed = ended.as_ref().is_err_and(|failure| failure.when != When::Stale);
            span.record("otel.status_code", has_failed.then_some("error"));
        })
    }

    async fn apply(&self, node: usize) -> Result<Ran, Failure> {
        let (pass, env) = (self.pass, self.env()?);
        let spec = &pass.nodes()[node];
        if let Some(why) = spec.late_objection(self.env).await? {
            return Ok(Ran::Excluded(why));
        }
        if let Some(managed) = spec.managed().filter(|_| spec.active_when.is_some()) {
            Box::pin(activate(pass, managed)).await?;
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
        let exclusion = self.early_exclusion(node).and_then(|exclusion| {
            let is_asked = exclusion.is_none() && !self.pass.plan().is_inactive(node);
            if is_asked && !self.pass.nodes()[node].is_active(self.env()?)? {
                self.pass.update_plan(|plan| plan.deactivate(node));
            }
            Ok(exclusion)
        });
        match &exclusion {
            Ok(None) => {}
            Ok(Some(_)) => self.pass.update_plan(|plan| plan.end(node, Ending::Excluded)),
            Err(_) => self.pass.update_plan(|plan| plan.end(node, Ending::NotReady)),
        }
        Ok(exclusion?)
    }

    async fn run(&self, node: usize) -> Result<Ran, Failure> {
        // To the graph it is a node that waits, so its descendants are neither run nor removed.
        if self.pass.plan().is_inactive(node) {
            return Ok(Ran::Waiting(INACTIVE.into()));
        }
        let ran = self.traced(node, self.apply(node)).await;
        let ending = match &ran {
            Ok(Ran::Ready) => Ending::Ready,
            Ok(Ran::Excluded(_)) => Ending::Excluded,
            _ => Ending::NotReady,
        };
        self.pass.update_plan(|plan| plan.end(node, ending));
        ran
    }

    async fn remove(&self, node: usize, leaving: &[bool]) -> Result<Removal, Failure> {
        Ok(match self.traced(node, remove_node(self.pass, node, leaving, self.env)).await? {
            Progress::Done => Removal::Gone,
            Progress::Waiting(why) => Removal::Waiting(why),
        })
    }
}

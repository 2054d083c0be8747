//! One run of the workflow for one primary.

use std::{
    any::TypeId,
    borrow::Borrow,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use reconcilia_workflow::{Ran, Removal, State, Steps};
use serde_json::Value;

use super::{CONCURRENCY, Dependents, Env, Gate, Memory, NodeSpec, NodeState, Report, Sort, call};
use crate::{
    failure::{Failure, Retry, guarded},
    object::{Key, Kind, Object},
    ownership::{Estate, Primary},
};

/// A node's live objects, or an external node's states.
#[derive(Clone)]
pub(crate) enum Output {
    Objects(Kind, Vec<Arc<Object>>),
    States(Vec<Value>),
}

/// A write that a dry run would have made.
pub(crate) struct Planned {
    pub verb: &'static str,
    pub kind: Option<Kind>,
    pub name: String,
    pub before: Value,
    pub after: Value,
}

#[derive(Default)]
pub(super) struct Progress {
    pub outputs: HashMap<usize, Output>,
    /// The nodes whose desired set is known.
    pub computed: HashSet<usize>,
    /// Which node desires which object.
    pub claims: HashMap<(Kind, Key), usize>,
    pub poll: Option<Duration>,
    pub planned: Vec<Planned>,
    /// Values of Secrets that passed through, in base64. They are struck from every message.
    secrets: Vec<String>,
}

pub(crate) struct Pass {
    pub dependents: Arc<Dependents>,
    pub primary: Arc<Primary>,
    pub(super) memory: Arc<Memory>,
    /// Whether the caches were as fresh as our election when this began.
    pub(super) fresh: bool,
    pub(super) progress: Mutex<Progress>,
    holds_name: tokio::sync::OnceCell<bool>,
}

impl Pass {
    pub fn new(dependents: Arc<Dependents>, primary: Arc<Primary>, memory: Arc<Memory>, fresh: bool) -> Self {
        Self { dependents, primary, memory, fresh, progress: Mutex::default(), holds_name: Default::default() }
    }

    pub(super) fn estate(&self) -> &Estate {
        &self.dependents.estate
    }

    pub(super) fn nodes(&self) -> &[NodeSpec] {
        &self.dependents.declared.nodes
    }

    pub(super) fn is_dry(&self) -> bool {
        self.estate().dry_run
    }

    /// Applies the graph, and then removes what is no longer desired.
    pub async fn run(&self, env: &Env) -> Report {
        let mut report = Report::default();
        if let Err(error) = self.prepare().await {
            report.fail("markers", self.failure(&error));
            return report;
        }
        let states = self.dependents.graph.run(&Walk { pass: self, env: Some(env) }, CONCURRENCY).await;
        let excluded: Vec<bool> = states.iter().map(is_excluded).collect();
        self.record(states, &mut report);
        self.prune(&excluded, &mut report).await;
        report.poll = self.progress.lock().poll;
        report
    }

    pub(super) fn record(&self, states: Vec<State<Failure>>, report: &mut Report) {
        let name = |node: usize| &self.nodes()[node].name;
        for (node, state) in states.into_iter().enumerate() {
            let state = match state {
                State::Ready => NodeState::Ready,
                State::Waiting(why) => NodeState::Waiting(why),
                State::HeldByParent(parent) => NodeState::Waiting(format!("comes after {}", name(parent))),
                State::Gone(why) => NodeState::Skipped(why),
                State::Removing(why) => NodeState::Removing(why),
                State::HeldByChild(child) => NodeState::Removing(format!("goes after {}", name(child))),
                State::Failed(failure) => {
                    report.fail(name(node), Failure { message: self.scrub(failure.message), ..failure });
                    continue;
                }
            };
            report.set(name(node), state);
        }
    }

    /// What a node holds: as this pass left it, or else as the caches show it.
    pub fn output(&self, name: &str, live_type: TypeId) -> anyhow::Result<Output> {
        let node = self.dependents.declared.position(name).with_context(|| format!("no node is named {name:?}"))?;
        let spec = &self.nodes()[node];
        ensure!(spec.live_type == live_type, "node {name:?} is declared with another type, at {}", spec.line);
        if let Some(output) = self.progress.lock().outputs.get(&node) {
            return Ok(output.clone());
        }
        Ok(match &spec.sort {
            Sort::Managed(managed) => {
                let owned =
                    self.own().into_iter().filter(|owned| owned.marker.node == name && owned.kind == managed.kind);
                Output::Objects(managed.kind.clone(), owned.map(|owned| owned.object).collect())
            }
            Sort::Observed(observed) => Output::Objects(observed.kind.clone(), self.last_observed(node)),
            Sort::External(_) => Output::States(Vec::new()),
        })
    }

    pub fn take_planned(&self) -> Vec<Planned> {
        let mut planned = std::mem::take(&mut self.progress.lock().planned);
        for step in planned.iter_mut().filter(|step| !step.kind.as_ref().is_some_and(Kind::is_secret)) {
            self.scrub_value(&mut step.before);
            self.scrub_value(&mut step.after);
        }
        planned
    }

    fn scrub_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.scrub(std::mem::take(text)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub_value(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.scrub_value(field)),
            _ => {}
        }
    }

    pub(super) fn plan(&self, verb: &'static str, kind: Option<&Kind>, name: String, before: Value, after: Value) {
        self.progress.lock().planned.push(Planned { verb, kind: kind.cloned(), name, before, after });
    }

    pub(super) fn poll_within(&self, period: Duration) {
        let poll = &mut self.progress.lock().poll;
        *poll = Some(poll.map_or(period, |poll| poll.min(period)));
    }

    /// Whether the server confirms that this primary is the one that bears its name now.
    ///
    /// Only then may it take over, or remove, what is marked for another uid of that name.
    pub(super) async fn holds_name(&self) -> anyhow::Result<bool> {
        let ask = || async {
            anyhow::Ok(self.is_dry() || !self.primary.is_gone() && self.primary.refresh().await?.is_some())
        };
        self.holds_name.get_or_try_init(ask).await.copied()
    }

    pub(super) async fn inherit(&self) -> anyhow::Result<()> {
        if self.holds_name().await? { Ok(()) } else { Err(Retry::stale("the primary is gone")) }
    }

    pub fn note_secret(&self, kind: &Kind, object: impl FnOnce() -> Value) {
        if kind.is_secret() {
            let object = object();
            let values = object["data"].as_object().into_iter().flatten().filter_map(|(_, value)| value.as_str());
            self.progress.lock().secrets.extend(values.map(str::to_owned));
        }
    }

    /// An error as it may be shown. The server quotes what it refuses, which may have come from a Secret.
    pub fn failure(&self, error: &anyhow::Error) -> Failure {
        let failure = Failure::of(error);
        Failure { message: self.scrub(failure.message), ..failure }
    }

    fn scrub(&self, mut message: String) -> String {
        for encoded in &self.progress.lock().secrets {
            let plain =
                STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let quoted = plain.trim().escape_debug().to_string();
            // Striking a shorter value would garble the message, and so give the value away.
            for form in [encoded, plain.trim(), &quoted].into_iter().filter(|_| plain.trim().len() >= 4) {
                message = message.replace(form, "[secret]");
            }
        }
        message
    }

    fn is_unserved(&self, node: usize) -> bool {
        let cache = match &self.dependents.observers[node] {
            Some(observer) => Some(&observer.cache),
            None => self.nodes()[node].kind().and_then(|kind| self.estate().cache(kind)),
        };
        cache.is_some_and(|cache| cache.is_unserved())
    }

    /// What a live object or state waits for, by the author's test or else by `built_in`.
    pub(super) fn waits_for<V: Borrow<Value>>(
        &self,
        node: usize,
        live: impl FnOnce() -> V,
        built_in: impl FnOnce() -> anyhow::Result<Option<String>>,
    ) -> anyhow::Result<Option<String>> {
        match &self.nodes()[node].ready {
            // A plan shows the whole graph, as it would be applied in the end.
            _ if self.is_dry() => Ok(None),
            Some(test) => Ok(guarded(|| test(live().borrow()))?.objection("it is not ready")),
            None => built_in(),
        }
    }
}

fn is_excluded(state: &State<Failure>) -> bool {
    matches!(state, State::Gone(_) | State::Removing(_) | State::HeldByChild(_))
}

/// Sums up the items of a node: failed if any failed, else waiting if any waits.
pub(super) fn sum_up(items: Vec<anyhow::Result<Option<String>>>) -> Result<Option<String>, Failure> {
    const SHOWN: usize = 10;
    let (mut waits, mut failures) = (Vec::new(), Vec::new());
    for item in items {
        match item {
            Ok(why) => waits.extend(why),
            Err(error) => failures.push(Failure::of(&error)),
        }
    }
    if let Some(failure) = Failure::join(failures) {
        return Err(failure);
    }
    if waits.len() > SHOWN {
        let more = waits.split_off(SHOWN).len();
        waits.push(format!("and {more} more"));
    }
    Ok((!waits.is_empty()).then(|| waits.join("; ")))
}

/// The pass as the graph executor sees it. Without an `env`, as for an undecodable primary, it can only remove.
pub(super) struct Walk<'a> {
    pub pass: &'a Pass,
    pub env: Option<&'a Env>,
}

const FALSE_CONDITION: &str = "its condition is false";

impl Walk<'_> {
    fn env(&self) -> anyhow::Result<&Env> {
        self.env.context("the primary does not decode")
    }
}

impl Steps for Walk<'_> {
    type Error = Failure;

    fn excluded(&self, node: usize) -> Result<Option<String>, Failure> {
        let spec = &self.pass.nodes()[node];
        if let Some(kind) = spec.kind().filter(|_| spec.optional_kind && self.pass.is_unserved(node)) {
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

    async fn run(&self, node: usize) -> Result<Ran, Failure> {
        let (pass, env) = (self.pass, self.env()?);
        let spec = &pass.nodes()[node];
        for gate in &spec.gates {
            if let Gate::Late(hook) = gate
                && let Some(why) = call(hook, env).await?.objection(FALSE_CONDITION)
            {
                return Ok(Ran::Excluded(why));
            }
        }
        if let Some(kind) = spec.kind().filter(|_| pass.is_unserved(node)) {
            return Err(anyhow::anyhow!("{} is not served; install its CRD", kind.resource()).into());
        }
        let waits = match &spec.sort {
            Sort::Managed(managed) => pass.apply_objects(node, managed, env).await?,
            Sort::Observed(observed) => pass.observe(node, observed, env).await?,
            Sort::External(external) => pass.apply_externals(node, external, env).await?,
        };
        Ok(waits.map_or(Ran::Ready, Ran::Waiting))
    }

    async fn remove(&self, node: usize, leaving: &[bool]) -> Result<Removal, Failure> {
        Ok(self.pass.remove_node(node, leaving, self.env).await?.map_or(Removal::Gone, Removal::Waiting))
    }
}

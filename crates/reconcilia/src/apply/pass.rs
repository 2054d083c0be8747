//! What the nodes of one pass, or of one attempt at teardown, have in common.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Notify;

use super::{
    applier::{Applier, check_evidence_in},
    declaration::{NodeSpec, UNDECODABLE},
    dependents::Dependents,
    hook::Env,
    inbox::Inbox,
    output::Output,
    owned_objects::{Hold, OwnedObjects},
    primary::Primary,
    secrets::Secrets,
    trouble::{Trouble, Troubles},
    visits::Visits,
};
use crate::{
    cluster::Cache,
    failure::{Failure, Retry, guarded},
    object::{Address, ClusterId, Key, Object},
    ownership::{Inventory, Owned},
    plan::{Input, Plan},
};

/// How often something is looked at whose end no watch reports.
pub(super) const POLL: Duration = Duration::from_secs(2);

/// Something that is no failure, and that the log and an Event should tell once.
pub(crate) struct Notice {
    pub reason: &'static str,
    pub message: String,
}

/// The revision of a ConfigMap or a Secret that a node's workload has been given.
pub(super) struct NotedInput {
    pub node: usize,
    pub input: Input,
    pub key: Key,
    pub revision: Option<String>,
}

pub(crate) struct Pass {
    pub applier: Applier,
    pub primary: Primary,
    pub secrets: Secrets,
    /// Only this pass's nodes take this lock, and no other is taken under it.
    results: Mutex<Results>,
    plan_changed: Notify,
    /// The uids that had been seen before the server confirmed that this primary bears its name.
    outlived: tokio::sync::Mutex<BTreeSet<String>>,
}

struct Results {
    plan: Plan,
    /// By node, what it holds or why that is not known.
    outputs: BTreeMap<usize, Result<Output, Failure>>,
    /// How soon to look again at what no watch reports.
    poll: Option<Duration>,
    /// By node, what keeps the primary from being ready without holding back the node's descendants.
    waits_aside: BTreeMap<usize, String>,
    notices: Vec<Notice>,
    /// How many more there have been.
    notices_left_out: usize,
    troubles: Troubles,
    /// The objects that are ours although they do not show that, as they were just read.
    strays: BTreeMap<Address, Owned>,
    /// What this job has removed, or begun to, while some node is left alone.
    removed: BTreeSet<Address>,
    /// What the spec says of the retention of each node that asks it, or why that is not known.
    retention: BTreeMap<usize, Result<bool, Failure>>,
    inputs: Vec<NotedInput>,
    /// How soon the next pass has to come, even if this one fails and would back off.
    next_within: Option<Duration>,
    /// The watches that are not to close while this job runs.
    holds: Vec<Hold>,
    /// The kinds in the inventory of which the server has not said whether it serves them, and why.
    unfound_kinds: BTreeMap<String, Failure>,
    /// The primary's other clusters, once they have been asked.
    visits: Option<Visits>,
    /// By node, the ServiceAccount that it writes as.
    accounts: BTreeMap<usize, Key>,
    /// The first shared object that is as this primary desires, and not as another does.
    conflict: Option<String>,
}

impl Pass {
    pub fn new(applier: &Applier, inbox: &Arc<Inbox>) -> Self {
        let plan = Plan::new(applier.dependents.planned_nodes.clone());
        Self {
            applier: applier.clone(),
            primary: Primary::new(applier, inbox),
            secrets: Secrets::default(),
            results: Mutex::new(Results {
                plan,
                outputs: BTreeMap::new(),
                poll: None,
                waits_aside: BTreeMap::new(),
                notices: Vec::new(),
                notices_left_out: 0,
                troubles: Troubles::default(),
                strays: BTreeMap::new(),
                removed: BTreeSet::new(),
                retention: BTreeMap::new(),
                inputs: Vec::new(),
                next_within: None,
                holds: Vec::new(),
                unfound_kinds: BTreeMap::new(),
                visits: None,
                accounts: BTreeMap::new(),
                conflict: None,
            }),
            plan_changed: Notify::new(),
            outlived: Default::default(),
        }
    }

    pub fn inbox(&self) -> &Arc<Inbox> {
        &self.primary.inbox
    }

    pub(super) fn dependents(&self) -> &Dependents {
        &self.applier.dependents
    }

    pub(super) fn owned(&self) -> &OwnedObjects {
        self.applier.owned()
    }

    pub(super) fn nodes(&self) -> &[NodeSpec] {
        &self.dependents().declared.nodes
    }

    pub fn inventory(&self) -> Inventory {
        Inventory::read(&self.owned().identity, &self.inbox().latest().meta())
    }

    /// An error as it may be shown.
    pub fn failure(&self, error: &anyhow::Error) -> Failure {
        self.secrets.scrub_failure(Failure::of(error))
    }

    pub(super) fn plan(&self) -> MappedMutexGuard<'_, Plan> {
        MutexGuard::map(self.results.lock(), |results| &mut results.plan)
    }

    /// Changes the plan, and wakes the nodes that wait for that.
    pub(super) fn update_plan<T>(&self, update: impl FnOnce(&mut Plan) -> T) -> T {
        let result = update(&mut self.plan());
        self.plan_changed.notify_waiters();
        result
    }

    /// A node may wait only for earlier ones. The graph starts those first, so they cannot be starved.
    pub(super) async fn wait_for(&self, condition: impl Fn(&Plan) -> bool) {
        loop {
            let changed = pin!(self.plan_changed.notified());
            if condition(&self.plan()) {
                return;
            }
            changed.await;
        }
    }

    /// Fails unless a watch that is current would show the object at `address`.
    pub(super) fn check_is_watched(&self, address: &Address) -> anyhow::Result<()> {
        if address.cluster == ClusterId::HOME {
            self.check_is_found(&address.kind.qualified())?;
        } else if self.owned().cache(address.cluster, &address.kind).is_some() {
            ensure!(self.seen_clusters().contains(&address.cluster), "the cluster of {address} has not answered");
        }
        self.owned().check_current(&self.owned().as_watched(address))
    }

    pub(super) fn visits(&self) -> Option<Visits> {
        self.results.lock().visits.clone()
    }

    pub(super) fn edit_visits<T>(&self, edit: impl FnOnce(&mut Visits) -> T) -> T {
        edit(self.results.lock().visits.get_or_insert_default())
    }

    /// The clusters whose caches this job may act on.
    pub(super) fn seen_clusters(&self) -> Vec<ClusterId> {
        self.results.lock().visits.as_ref().map_or_else(|| vec![ClusterId::HOME], Visits::seen)
    }

    /// The id of a cluster that is not the primary's.
    pub(super) fn id_of(&self, cluster: ClusterId) -> Option<String> {
        self.results.lock().visits.as_ref()?.id_of(cluster).map(str::to_owned)
    }

    /// Each connection that leads to the cluster of this id. Two Secrets may, and one may lead to the primary's own.
    pub(super) fn clusters_of(&self, id: &str) -> Vec<ClusterId> {
        let (visits, is_home) =
            (self.visits().unwrap_or_default(), self.owned().home_id.get().is_some_and(|it| it == id));
        let others = visits.reached().filter(|visit| visit.remote.id == id).map(|visit| visit.remote.cluster);
        others.chain(is_home.then_some(ClusterId::HOME)).collect()
    }

    /// Whether a node claims an object, through whichever connection.
    pub(super) fn is_claimed(&self, address: &Address) -> bool {
        let is_claimed_in = |cluster| self.plan().is_claimed(&Address { cluster, ..address.clone() });
        let id = || self.id_of(address.cluster).or_else(|| self.owned().home_id.get().cloned());
        let is_claimed = self.plan().is_claimed(address);
        is_claimed
            || self.dependents().registry.is_some()
                && id().is_some_and(|id| self.clusters_of(&id).into_iter().any(is_claimed_in))
    }

    pub(super) fn set_account(&self, node: usize, account: Key) {
        self.results.lock().accounts.insert(node, account);
    }

    pub(super) fn account(&self, node: usize) -> Option<Key> {
        self.results.lock().accounts.get(&node).cloned()
    }

    /// Keeps a watch open until the job ends.
    pub(super) fn hold(&self, hold: Hold) -> Arc<Cache> {
        let cache = hold.cache.clone();
        self.results.lock().holds.push(hold);
        cache
    }

    pub(super) fn note_unfound_kind(&self, qualified: &str, why: Option<Failure>) {
        let unfound = &mut self.results.lock().unfound_kinds;
        unfound.remove(qualified);
        unfound.extend(why.map(|why| (qualified.to_owned(), why)));
    }

    /// Makes a handler's read of an observed node fail, since no watch would show that its objects are incomplete.
    pub(super) fn note_unreadable(&self, node: usize, why: &anyhow::Error) {
        self.results.lock().outputs.insert(node, Err(Failure::of(why)));
    }

    pub(super) fn check_is_found(&self, qualified: &str) -> anyhow::Result<()> {
        self.results.lock().unfound_kinds.get(qualified).cloned().map_or(Ok(()), |why| Err(why.into_error()))
    }

    /// The caches that may show a dependent of this primary. What other primaries have asked for is left out.
    pub(super) fn caches(&self) -> Vec<Arc<Cache>> {
        let mut caches = self.owned().caches();
        if self.dependents().on_demand.is_some() {
            let recorded = self.inventory().kinds;
            caches.retain(|cache| !cache.spec.is_on_demand || recorded.contains(&cache.spec.kind.qualified()));
        }
        caches
    }

    /// The same for the one that a node reads.
    pub(super) fn cache_of(&self, node: usize) -> Option<Arc<Cache>> {
        let is_recorded = |cache: &Cache| self.inventory().kinds.contains(&cache.spec.kind.qualified());
        self.dependents().cache_of(node).filter(|cache| !cache.spec.is_on_demand || is_recorded(cache))
    }

    /// Fails if a dependent that no cache shows could tell that the primary was deleted with `--cascade=orphan`.
    pub(super) fn check_evidence_is_visible(&self) -> anyhow::Result<()> {
        let unfound = self.results.lock().unfound_kinds.values().next().cloned();
        unfound.map_or_else(|| check_evidence_in(&self.caches(), &self.inbox().key), |why| Err(why.into_error()))
    }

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
    pub(super) fn retains(&self, node: usize) -> anyhow::Result<bool> {
        if self.inbox().retains() { Ok(true) } else { self.is_chosen(node) }
    }

    /// The same for an object. If its node has been renamed, any node that may be the same counts.
    pub(super) fn retains_object(&self, owned: &Owned) -> anyhow::Result<bool> {
        let retains =
            |node: usize| anyhow::Ok(self.nodes()[node].retains_kind(&owned.address.kind) || self.retains(node)?);
        self.dependents().declared.nodes_of(owned).try_fold(false, |any, node| Ok(any | retains(node)?))
    }

    /// What is retained only because all of its primary's dependents are is handed to no namesake.
    pub(super) fn is_retainable(&self, node: usize) -> bool {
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

    /// The objects of this primary and of its earlier namesakes, as the caches show them, and its strays.
    pub(super) fn owned_except(&self, is_left_out: impl Fn(&Address) -> bool) -> Vec<Owned> {
        let strays = self.results.lock().strays.clone();
        let key = &self.inbox().key;
        let mut owned =
            self.owned().owned_in(&self.seen_clusters(), key, |it| is_left_out(it) || strays.contains_key(it));
        owned.extend(strays.into_values().filter(|stray| !is_left_out(&stray.address)));
        owned
    }

    /// The object, if it is this primary's or an earlier namesake's.
    pub(super) fn as_owned(&self, address: &Address, object: Arc<Object>) -> Option<Owned> {
        self.owned().owned(&self.inbox().key, address.clone(), object)
    }

    pub(super) fn note_removal(&self, address: &Address) {
        let Results { removed, plan, .. } = &mut *self.results.lock();
        removed.extend(plan.may_be_left_alone(&address.kind).then(|| address.clone()));
    }

    pub(super) fn has_removed(&self, address: &Address) -> bool {
        self.results.lock().removed.contains(address)
    }

    pub(super) fn note_stray(&self, stray: Owned) {
        self.results.lock().strays.insert(stray.address.clone(), stray);
    }

    pub(super) fn forget_stray(&self, address: &Address) {
        self.results.lock().strays.remove(address);
        self.inbox().histories.edit_existing(address, |history| history.stray = None);
    }

    /// Those that are marked for this very primary.
    pub(super) fn own(&self) -> Vec<Owned> {
        let mut owned = self.owned_except(|_| false);
        owned.retain(|owned| owned.marker.owner.uid == *self.inbox().uid);
        owned
    }

    /// Whether the server confirms that this primary is the one that bears its name now.
    ///
    /// Only then may it take over, or remove, what is marked for another uid of that name. An answer holds only for the
    /// uids that had been `seen` before it, since any other may be a later namesake's.
    pub(super) async fn bears_name(&self, seen: &[&str]) -> anyhow::Result<bool> {
        let mut outlived = self.outlived.lock().await;
        if seen.iter().all(|uid| outlived.contains(*uid)) {
            return Ok(true);
        }
        let bears_name = !self.inbox().is_gone() && self.primary.refresh().await?.is_some();
        outlived.extend(seen.iter().filter(|_| bears_name).map(|uid| (*uid).to_owned()));
        Ok(bears_name)
    }

    pub(super) async fn check_bears_name(&self, seen: &str) -> anyhow::Result<()> {
        if self.bears_name(&[seen]).await? { Ok(()) } else { Err(Retry::stale("the primary is gone")) }
    }

    pub(super) fn set_output(&self, node: usize, output: Output) {
        self.results.lock().outputs.insert(node, Ok(output));
    }

    pub(super) fn output_of_this_pass(&self, node: usize) -> Option<anyhow::Result<Output>> {
        let output = self.results.lock().outputs.get(&node).cloned()?;
        Some(self.applier.premise.note(output.map_err(Failure::into_error)))
    }

    pub(super) fn set_states(&self, node: usize, state: &Option<impl Serialize>) {
        self.set_output(node, Output::States(state.iter().map(|state| json!(state)).collect()));
    }

    pub(super) fn wait_aside(&self, node: usize, why: String) {
        self.results.lock().waits_aside.entry(node).or_insert(why);
    }

    pub(super) fn take_waits_aside(&self) -> BTreeMap<usize, String> {
        std::mem::take(&mut self.results.lock().waits_aside)
    }

    pub(super) fn note_input(&self, input: NotedInput) {
        self.results.lock().inputs.push(input);
    }

    pub(super) fn take_inputs(&self) -> Vec<NotedInput> {
        std::mem::take(&mut self.results.lock().inputs)
    }

    /// For when something has changed that nodes which have run already would have read.
    pub(super) fn ask_for_another(&self) {
        self.ask_for_another_within(Duration::ZERO);
    }

    pub(super) fn ask_for_another_within(&self, delay: Duration) {
        let within = &mut self.results.lock().next_within;
        *within = Some(within.map_or(delay, |within| within.min(delay)));
    }

    pub fn next_within(&self) -> Option<Duration> {
        self.results.lock().next_within
    }

    pub fn notify(&self, reason: &'static str, message: &str) {
        const MOST: usize = 10;
        let results = &mut *self.results.lock();
        if results.notices.len() < MOST {
            results.notices.push(Notice { reason, message: message.into() });
        } else {
            results.notices_left_out += 1;
        }
    }

    pub(super) fn note_conflict(&self, why: String) {
        self.notify("SharedConflict", &why);
        self.results.lock().conflict.get_or_insert(why);
    }

    pub fn conflict(&self) -> Option<String> {
        self.results.lock().conflict.clone()
    }

    pub fn note_trouble(&self, trouble: Trouble) {
        self.results.lock().troubles.add(trouble);
    }

    /// Makes this pass's troubles the primary's.
    pub fn post_troubles(&self) {
        let troubles = self.results.lock().troubles;
        self.inbox().set_troubles(troubles);
    }

    pub fn take_notices(&self) -> Vec<Notice> {
        let Results { notices, notices_left_out, .. } = &mut *self.results.lock();
        if let Some(last) = notices.last_mut().filter(|_| *notices_left_out > 0) {
            last.message = format!("{}; and {notices_left_out} more", last.message);
        }
        std::mem::take(notices)
    }

    pub(super) fn poll_within(&self, period: Duration) {
        let poll = &mut self.results.lock().poll;
        *poll = Some(poll.map_or(period, |poll| poll.min(period)));
    }

    pub(super) fn poll(&self) -> Option<Duration> {
        self.results.lock().poll
    }
}

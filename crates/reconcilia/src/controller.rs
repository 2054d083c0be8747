//! The `Reconciler` and its `Context`, and what runs them: the queue and its lanes, passes, status, timers, daemons.

mod background;
mod context;
mod daemon;
mod ending;
mod events;
mod farewell;
mod handler;
mod inspect;
mod lane;
mod life;
mod outcome;
mod period;
mod queue;
mod reconciler;
mod setup;
mod status;
mod triggers;
mod visit;
mod workflow;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{
    context::Context,
    daemon::{Daemon, Section},
    handler::Handler,
    outcome::{Cleanup, Outcome},
    period::Period,
    reconciler::{Gone, Reconciler},
    setup::{Setup, Timer, Trigger},
    workflow::{Declared, Keys, NodeName, Workflow, sort},
};
use self::{
    farewell::Farewell,
    handler::{Handlers, Typed},
    lane::Rules,
    life::Life,
    queue::Queue,
    setup::Settings,
};
use crate::{
    cluster::Permit,
    cluster::{Cache, CacheSpec, Clusters, Reader, Scope, Watch},
    dependent::{Declaration, Dependents},
    environment::Environment,
    metrics::Metrics,
    object::Selector,
    object::{Key, Kind},
    ownership::{Estate, Hold, Identity},
};

/// All that an author has declared about one reconciler. It needs no cluster.
pub(crate) struct Blueprint {
    pub kind: Kind,
    pub declared: Declaration,
    settings: Settings,
    handlers: Box<dyn Handlers>,
}

impl Blueprint {
    pub fn new<R: Reconciler>(reconciler: R) -> Self {
        let reconciler = Arc::new(reconciler);
        let (declared, settings) = (Workflow::declared_by(&*reconciler), Setup::declared_by(&reconciler));
        Self { kind: Kind::of::<R::Primary>(), declared, settings, handlers: Box::new(Typed(reconciler)) }
    }

    pub fn mistakes(&self) -> impl Iterator<Item = &String> {
        self.declared.mistakes.iter().chain(&self.settings.mistakes)
    }

    pub fn workers(&self) -> usize {
        self.settings.workers
    }

    pub fn needs_hold(&self) -> bool {
        let written = self.handlers.written();
        self.declared.needs_finalizer() || written.cleanup || written.before_teardown
    }

    /// Whether it may have to remove a finalizer, if only an earlier release's.
    pub fn releases_finalizers(&self) -> bool {
        self.needs_hold() || !self.declared.former.is_empty() || !self.settings.former_finalizers.is_empty()
    }

    pub fn sources(&self) -> impl Iterator<Item = (&Kind, &Watch)> {
        self.settings.sources.iter().map(|source| (&source.kind, &source.watch))
    }
}

/// What an operator's controllers have in common.
pub(crate) struct Shared {
    pub caches: Arc<Clusters>,
    pub permit: RwLock<Permit>,
    pub dry_run: bool,
    pub identity: Identity,
    pub observer: bool,
    pub selector: Selector,
    pub targets: Option<BTreeSet<String>>,
    pub orphan_grace: Duration,
    /// The kinds whose CRDs are this operator's.
    pub own_kinds: Vec<String>,
    /// Where primaries are reconciled. `None` stands for everywhere. More may be watched, to release finalizers there.
    pub active: RwLock<Option<BTreeSet<String>>>,
}

impl Shared {
    fn is_active(&self, namespace: Option<&str>) -> bool {
        self.active.read().as_ref().zip(namespace).is_none_or(|(active, namespace)| active.contains(namespace))
    }
}

pub(crate) struct Controller {
    /// The kind in lower case, as in metrics.
    name: String,
    shared: Arc<Shared>,
    settings: Settings,
    handlers: Box<dyn Handlers>,
    pub dependents: Arc<Dependents>,
    needs_hold: bool,
    recorded_kinds: BTreeSet<String>,
    keeps_status: bool,
    told_of_pruning: AtomicBool,
    /// A standby keeps its caches warm, and its lanes empty.
    listening: AtomicBool,
    pub primaries: Arc<Cache>,
    /// With a selector: the primaries that we hold, so that we never lose sight of a finalizer of ours.
    held: Option<Arc<Cache>>,
    sources: Vec<Arc<Cache>>,
    reader: Reader,
    queue: Queue<Arc<Life>>,
    /// The primaries that we hold and no longer reconcile.
    adrift: Mutex<HashMap<Key, Arc<Life>>>,
    /// Those of them that have ended lately. A lagging watch may yet show one as selected.
    recently_adrift: Mutex<VecDeque<(Box<str>, Arc<Farewell>)>>,
    events: mpsc::Sender<(Key, Value)>,
    outbox: Mutex<Option<mpsc::Receiver<(Key, Value)>>>,
    first_list: TaskTracker,
    daemons: TaskTracker,
    stop: CancellationToken,
    abort: CancellationToken,
}

impl Controller {
    pub fn new(id: usize, blueprint: Blueprint, shared: &Arc<Shared>) -> anyhow::Result<Arc<Self>> {
        let (needs_hold, releases) = (blueprint.needs_hold(), blueprint.releases_finalizers());
        let Blueprint { kind, declared, settings, handlers } = blueprint;
        let Shared { caches, identity, .. } = &**shared;
        let watch = |labels| caches.home().cache(CacheSpec::new(&kind, labels, Scope::WATCHED));
        let primaries = watch(settings.selector.clone().and(&shared.selector));
        let held = (releases && !primaries.spec.labels.selects_all()).then(|| watch(identity.held_primaries()));

        let recorded_kinds = declared.kinds_to_record();
        let hold = Hold::new(identity, settings.former_finalizers.clone());
        let estate = Estate::new(
            caches.clone(),
            (shared.permit.read().clone(), shared.dry_run),
            identity.clone(),
            hold,
            (id, kind.clone()),
            shared.targets.clone(),
        );
        let dependents = Arc::new(Dependents::new(declared, estate)?);
        let sources = settings.sources.iter().map(|source| source.watch.open(&source.kind, caches));
        let sources: Vec<_> = sources.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?;

        let mut reader = Reader::default();
        let observed = dependents.observers.iter().flatten().map(|observer| &observer.cache);
        for cache in [&primaries].into_iter().chain(dependents.estate.holdings()).chain(observed).chain(&sources) {
            reader.add(cache);
        }
        for (kind, name, indexer) in &settings.indexes {
            reader.add_index(kind, name, indexer)?;
        }

        let name = kind.name().to_lowercase();
        let timers = settings.timers.iter().map(|timer| timer.timing).collect();
        let rules = Rules {
            backoff: settings.backoff,
            resync: settings.resync,
            rate: settings.rate,
            timers,
            environment: caches.settings.environment.clone(),
        };
        let (events, outbox) = mpsc::channel(256);
        Ok(Arc::new(Self {
            queue: Queue::new(rules, caches.settings.metrics.clone(), name.clone()),
            keeps_status: !shared.observer && shared.own_kinds.contains(&kind.qualified()),
            name,
            shared: shared.clone(),
            settings,
            handlers,
            dependents,
            needs_hold,
            recorded_kinds,
            told_of_pruning: AtomicBool::new(false),
            listening: AtomicBool::new(false),
            primaries,
            held,
            sources,
            reader,
            adrift: Mutex::default(),
            recently_adrift: Mutex::default(),
            events,
            outbox: Mutex::new(Some(outbox)),
            first_list: TaskTracker::new(),
            daemons: TaskTracker::new(),
            stop: CancellationToken::new(),
            abort: CancellationToken::new(),
        }))
    }

    pub fn estate(&self) -> &Arc<Estate> {
        &self.dependents.estate
    }

    pub fn kind(&self) -> &Kind {
        &self.estate().kind
    }

    fn caches(&self) -> &Clusters {
        &self.shared.caches
    }

    fn environment(&self) -> &Environment {
        &self.caches().settings.environment
    }

    fn metrics(&self) -> &Metrics {
        &self.caches().settings.metrics
    }

    fn caches_in_use(&self) -> impl Iterator<Item = &Arc<Cache>> {
        self.reader.caches().iter().chain(&self.held)
    }

    fn is_fresh(&self) -> bool {
        self.shared.permit.read().for_job(&Vec::from_iter(self.caches_in_use().cloned())).has_fresh_caches()
    }

    /// Whether a primary can have dependents of ours without our finalizer.
    fn may_own(&self) -> bool {
        self.estate().holdings().next().is_some()
    }

    /// Whether the operator can do its job while the server does not serve the kind of `cache`.
    pub fn can_do_without(&self, cache: &Arc<Cache>) -> bool {
        let kind = &cache.spec.kind;
        let mut nodes = self.dependents.declared.nodes.iter().filter(|node| node.kind() == Some(kind));
        kind != self.kind()
            && !self.sources.iter().any(|source| source.spec.kind == *kind)
            && nodes.all(|node| node.optional_kind)
    }
}

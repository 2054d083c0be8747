//! One reconciler, joined to its caches and its queue. The jobs that it runs are in the files beside this one.

use std::sync::{Arc, OnceLock, atomic::AtomicBool};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    blueprint::{Blueprint, Handlers},
    events::EventRecorder,
    primaries::Primaries,
    queue::Queue,
    relay::Relays,
    schedule::Rules,
    settings::Settings,
    shared::Shared,
};
use crate::{
    apply::{Applier, Dependents, Live, OwnedObjects},
    cluster::{Cache, CacheSet, Change, Permit, Premise, Reader, Writer},
    object::{Buckets, Key, Kind},
    ownership::Identity,
};

pub(super) type Listener = Arc<dyn Fn(&Change) + Send + Sync>;

pub(crate) struct Controller {
    /// Its position among the operator's controllers.
    pub(super) number: usize,
    /// The kind in lower case and any name of its own, as in metrics.
    pub(super) name: String,
    pub(super) shared: Arc<Shared>,
    pub(super) settings: Settings,
    pub(super) handlers: Box<dyn Handlers>,
    pub primaries: Primaries,
    pub dependents: Arc<Dependents>,
    /// The cache of each of the settings' sources.
    pub(super) sources: Vec<Arc<Cache>>,
    /// Every cache that the author can read.
    pub(super) readable: Arc<CacheSet>,
    pub(super) reader: Reader,
    pub(super) queue: Queue,
    pub(super) events: EventRecorder,
    pub(super) tasks: Tasks,
    /// Whether the log has said that the CRD prunes the status.
    pub(super) told_of_pruning: AtomicBool,
}

/// What runs beside the queue, and the signals that end it.
#[derive(Default)]
pub(super) struct Tasks {
    /// The listener to the primaries. A standby has none, so it keeps its caches warm and its lanes empty.
    pub on_primary: OnceLock<Listener>,
    pub on_held: OnceLock<Listener>,
    pub relays: Arc<Relays>,
    /// This counts the primaries of the first list that have not had their first job.
    pub first_list: TaskTracker,
    pub daemons: TaskTracker,
    pub stop: CancellationToken,
    pub abort: CancellationToken,
}

impl Controller {
    pub fn new(number: usize, mut blueprint: Blueprint, shared: &Arc<Shared>) -> anyhow::Result<Arc<Self>> {
        let identity = blueprint.identity(&shared.identity);
        let primaries = Primaries::new(&mut blueprint, &identity, shared);
        let Blueprint { kind, declared, mut settings, handlers } = blueprint;
        let indexed = settings.indexes.iter().map(|index| index.kind.clone()).collect();
        let owned = OwnedObjects::new(shared.clusters.clone(), identity, kind.clone(), shared.targets.clone(), indexed);
        shared.home_id.iter().for_each(|id| _ = owned.home_id.set(id.clone()));
        let dependents = Arc::new(Dependents::new(declared, owned, primaries.all_need_finalizer(), &shared.namespace)?);
        let sources = settings.sources.iter().map(|source| source.watch.open(&source.kind, &shared.clusters));
        let sources: Vec<_> = sources.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?;

        let readable = Arc::new(CacheSet::new(std::mem::take(&mut settings.indexes)));
        readable.add(&primaries.selected);
        // What is watched on demand is left out, since a read would work only at times.
        dependents.owned.caches().iter().for_each(|cache| readable.add(cache));
        let observed = dependents.observers.values().map(|observer| &observer.cache);
        let pods = dependents.pods.iter().map(|pods| &pods.cache);
        observed.chain(pods).chain(&sources).for_each(|cache| readable.add(cache));
        readable.check_indexes()?;

        let name = settings.name.iter().fold(kind.name().to_lowercase(), |kind, own| format!("{kind}.{own}"));
        let rules = Rules {
            backoff: settings.backoff,
            budget: shared.retry_budget.clone(),
            resync: settings.resync,
            rate: settings.rate,
            timers: settings.timers.iter().map(|timer| timer.timing).collect(),
            environment: shared.environment().clone(),
        };
        Ok(Arc::new(Self {
            number,
            queue: Queue::new(rules, shared.share().clone(), shared.clusters.settings.metrics.clone(), name.clone()),
            name,
            shared: shared.clone(),
            settings,
            handlers,
            primaries,
            dependents,
            sources,
            reader: Reader::new(readable.clone()).with_primaries(&kind),
            readable,
            events: EventRecorder::new(shared, &kind),
            tasks: Tasks::default(),
            told_of_pruning: AtomicBool::new(false),
        }))
    }

    pub fn owned(&self) -> &OwnedObjects {
        &self.dependents.owned
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.owned().identity
    }

    pub fn kind(&self) -> &Kind {
        &self.owned().primary_kind
    }

    /// A primary as a command names it, with the reconciler's name if that has one.
    pub fn title(&self, primary: &Key) -> String {
        self.settings.name.iter().fold(format!("{} {primary}", self.kind()), |title, own| format!("{title} ({own})"))
    }

    /// Whether the runtime writes conditions and `observedGeneration`, as it does for the operator's own kinds.
    pub(super) fn keeps_status(&self) -> bool {
        !self.shared.observer && self.shared.own_kinds.contains(&self.kind().qualified())
    }

    /// Those that are always open.
    pub(super) fn caches_in_use(&self) -> Vec<Arc<Cache>> {
        let mut caches = self.readable.caches();
        caches.extend(self.primaries.held.clone());
        caches.extend(self.dependents.registry.as_ref().map(|registry| registry.secrets.clone()));
        caches
    }

    /// What a job for `primary` that begins now acts through. This must come before the job reads anything.
    pub(super) fn applier(&self, permit: &Permit, primary: &Key) -> Applier {
        let premise = Premise::new(&self.primaries.selected, primary);
        let mut caches = self.caches_in_use();
        caches.extend(self.owned().caches().into_iter().filter(|cache| cache.spec.is_on_demand));
        let permit = permit.within(&premise.tenure).for_job(&caches).resting_on(&premise);
        let executor = Arc::new(Live::new(&self.shared.clusters, &permit, self.identity(), self.number));
        Applier { dependents: self.dependents.clone(), executor, permit, premise }
    }

    /// Reads a primary whose bucket has come here, and what the caches lack of it, so that its job need not wait for the lists.
    pub(super) async fn fill_in(&self, permit: &Permit, primary: &Key) -> anyhow::Result<()> {
        if permit.has_fresh_caches() || !self.shared.share().is_sharded() {
            return Ok(());
        }
        let (home, reader) = (self.shared.clusters.home(), Writer { controller: self.number, lane: primary.clone() });
        // The watch may not have shown yet what the previous holder has recorded on it.
        if !permit.for_job(std::slice::from_ref(&self.primaries.selected)).has_fresh_caches() {
            home.refresh(self.kind(), primary).await?;
        }
        for cache in self.owned().caches().iter().chain(self.dependents.pods.as_ref().map(|pods| &pods.cache)) {
            home.fill_in(cache, &reader).await?;
        }
        Ok(())
    }

    /// Whether the operator can do its job while the server does not serve the kind of `cache`.
    pub fn can_do_without(&self, cache: &Cache) -> bool {
        let kind = &cache.spec.kind;
        let mut nodes = self.dependents.declared.nodes.iter().filter(|node| node.kind() == Some(kind));
        kind != self.kind()
            && !self.sources.iter().any(|source| source.spec.kind == *kind)
            && nodes.all(|node| node.optional_kind)
    }

    /// Goes over the primaries again, after the active namespaces have changed.
    pub fn readmit(&self) {
        if let Some(on_primary) = self.tasks.on_primary.get() {
            self.primaries.selected.replay(&**on_primary);
        }
    }

    /// Gives the primaries of these buckets their lanes, as a start does, and looks for what their predecessors have left.
    pub fn take_up(&self, buckets: Buckets) {
        for (cache, listener) in self.primaries.caches().zip([&self.tasks.on_primary, &self.tasks.on_held]) {
            let Some(listener) = listener.get() else { continue };
            cache.replay(|change| {
                if change.states().any(|primary| buckets.cover(&primary.key)) {
                    listener(change);
                }
            });
        }
        self.dependents.owners().filter(|owner| buckets.cover(owner)).for_each(|owner| self.suspect(&owner, false));
    }

    /// Drops all that is known of the primaries of these buckets. No job or daemon of theirs may be running.
    pub fn forget(&self, buckets: Buckets) {
        self.queue.remove(buckets).iter().for_each(|primary| self.dependents.stop_observing(primary));
    }

    /// Schedules a sweep for `owner`, unless it is reconciled.
    pub(super) fn suspect(&self, owner: &Key, newcomer: bool) {
        if self.primaries.cover(owner) {
            self.queue.update(owner, |lane, now| lane.suspect(self.shared.orphan_grace, newcomer, now));
        }
    }

    /// Asks for a pass.
    pub fn trigger(&self, primary: &Key) {
        self.queue.trigger(primary, true);
    }

    pub fn trigger_all(&self) {
        self.queue.keys().iter().for_each(|key| self.queue.trigger(key, false));
    }

    /// Whether anything in `namespace` still needs us: a finalizer of ours, or a lane at work.
    pub fn has_business_in(&self, namespace: &str) -> bool {
        let primaries = &self.primaries;
        let holds_one = |cache: &Arc<Cache>| {
            cache
                .all()
                .iter()
                .any(|object| object.key.namespace() == Some(namespace) && primaries.is_held_by_us(object))
        };
        let mut lanes = self.queue.keys().into_iter().filter(|key| key.namespace() == Some(namespace));
        primaries.caches().any(|cache| !cache.is_filled_in(namespace) || holds_one(cache))
            || lanes.any(|key| self.queue.update(&key, |lane, _| lane.is_busy()))
    }

    /// Takes no more work, and tells the daemons to stop.
    pub fn stop(&self) {
        self.tasks.stop.cancel();
    }

    /// The same, and aborts the daemons without waiting for their deadline.
    pub fn abort(&self) {
        self.tasks.stop.cancel();
        self.tasks.abort.cancel();
    }

    pub async fn wait_for_daemons(&self) {
        self.tasks.daemons.close();
        self.tasks.daemons.wait().await;
    }
}

//! Runs a controller under a permit: its queue, and the tasks beside it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::join_all, stream::select_all};
use tracing::{Instrument, Span};

use super::{
    context::JobContext,
    controller::Controller,
    daemons::section,
    lane::{Job, JobKind, Lane},
    other_clusters::tend_clusters,
    out_of_scope::look_after,
    outbox::Wakeup,
    pass::pass,
    queue::{Concurrency, Work},
    schedule::{Done, Next},
    sweep::{list_periodically, look_for_orphans, sweep},
    teardown::end,
    tick::tick,
    triggers::listen,
    watches::{follow_mixed_source, tend_mixed_nodes, tend_mixed_observers},
};
use crate::{
    apply::Applier,
    cluster::{Effort, Permit, Reach},
    failure::When,
    object::Key,
};

const LONGEST_NAME: usize = 253;

/// Reconciles until the controller is told to stop, and then lets running handlers and daemons finish.
///
/// Dropping the future aborts the handlers.
pub(crate) async fn run(controller: Arc<Controller>, permit: Permit) {
    listen(&controller);
    let Controller { queue, settings, shared, tasks, .. } = &*controller;
    let beside = shared.isolation.apply(beside_the_queue(controller.clone(), permit.clone()).boxed());
    let worker = Arc::new(Worker { controller: controller.clone(), permit });
    let concurrency = Concurrency { workers: settings.workers(), slow: settings.slow_jobs() };
    let queue = queue.run(worker, concurrency, shared.clusters.health_changes(), &tasks.stop);
    tokio::join!(queue, tasks.stop.run_until_cancelled(beside));
    controller.wait_for_daemons().await;
}

/// Runs the jobs of the primaries that one permit covers.
struct Worker {
    controller: Arc<Controller>,
    permit: Permit,
}

impl Work for Worker {
    fn may_start(&self, key: &Key) -> bool {
        let controller = &self.controller;
        // A job that needs any other cache finds out for itself if that is failing.
        let reach = Reach::PrimaryIn(key.namespace());
        let can_see = || {
            controller.primaries.caches().all(|cache| cache.is_current(reach))
                && !controller.caches_in_use().iter().any(|cache| cache.is_awaited(reach))
        };
        (!controller.primaries.cover(key) || can_see())
            && controller.tasks.relays.have_caught_up()
            && !self.permit.has_lapsed()
    }

    fn run(
        self: Arc<Self>,
        key: Key,
        mut job: Job,
        effort: Arc<Effort>,
    ) -> impl Future<Output = (Job, Done)> + Send + 'static {
        let (isolation, span) = (self.controller.shared.isolation, span(&self.controller, &key, &job));
        let applier = self.controller.applier(&self.permit, &key);
        // An aborted job may go on for a moment on a blocking thread.
        let stay = applier.premise.tenure.stay();
        let traced = span.clone();
        let run = async move {
            let _stay = stay;
            let done = AssertUnwindSafe(self.dispatch(applier, &key, &mut job)).catch_unwind().await;
            let done = done.unwrap_or(Done::retry(When::Backoff));
            if matches!(done.next, Next::Retry(when) if when != When::Stale) {
                traced.record("otel.status_code", "error");
            }
            (job, done)
        };
        isolation.apply(effort.measure(run).instrument(span).boxed())
    }
}

impl Worker {
    async fn dispatch(&self, applier: Applier, key: &Key, Job { kind, attempt, beat, state }: &mut Job) -> Done {
        let job = JobContext { controller: self.controller.clone(), applier, attempt: *attempt };
        let Some(state) = state else { return sweep(&job, key).boxed().await };
        if *kind != JobKind::Section
            && let Err(error) = self.controller.fill_in(&job.applier.permit, key).boxed().await
        {
            tracing::debug!("{error:#}");
            return Done::retry(When::Stale);
        }
        let counted_until_the_end = state.first_list.take();
        let done = match *kind {
            JobKind::Pass => pass(&job, state).boxed().await,
            JobKind::Tick(timer) => tick(&job, state, timer, *beat).boxed().await,
            JobKind::Section => section(state).await,
            JobKind::End(departure) => end(&job, state, departure).boxed().await,
            JobKind::OutOfScope => look_after(&job, state).boxed().await,
            JobKind::Sweep | JobKind::Forget => Done::FINISHED,
        };
        state.first_list =
            counted_until_the_end.filter(|_| *kind == JobKind::Pass && done.next == Next::Retry(When::Stale));
        done
    }
}

fn span(controller: &Controller, key: &Key, job: &Job) -> Span {
    // In JSON logs, a field called `name` would collide with the span's own.
    macro_rules! span {
        ($name:literal) => {
            tracing::info_span!(
                $name,
                reconciler = controller.settings.name.as_deref(),
                object.kind = controller.kind().name(),
                object.namespace = key.namespace(),
                object.name = key.name(),
                object.uid = job.state.as_ref().map(|state| &*state.inbox.uid),
                otel.status_code = tracing::field::Empty,
            )
        };
    }
    match job.kind {
        JobKind::Pass => span!("pass"),
        JobKind::Tick(_) => span!("tick"),
        JobKind::End(_) => span!("end"),
        JobKind::OutOfScope => span!("out_of_scope"),
        JobKind::Sweep => span!("sweep"),
        JobKind::Section | JobKind::Forget => Span::none(),
    }
}

async fn beside_the_queue(controller: Arc<Controller>, permit: Permit) {
    let listers = controller.dependents.listers().map(|(node, lister)| list_periodically(&controller, node, lister));
    let listers: Vec<_> = listers.collect();
    let sources =
        Vec::from_iter(controller.settings.mixed_sources.iter().map(|it| follow_mixed_source(&controller, it)));
    tokio::join!(
        read_polls(&controller),
        read_streams(&controller),
        controller.events.publish(&permit),
        join_all(listers),
        announce_first_list(&controller, &permit),
        unpark_after_relays(&controller),
        unpark_when_overdue(&controller),
        retry_after_recoveries(&controller),
        follow_served_kinds(&controller),
        look_for_orphans(&controller),
        tend_mixed_nodes(&controller),
        tend_mixed_observers(&controller),
        tend_clusters(&controller),
        join_all(sources),
    );
}

/// Every replica polls for itself.
async fn read_polls(controller: &Controller) {
    let mut keys = select_all(std::mem::take(&mut *controller.settings.polls.lock()));
    while let Some(key) = keys.next().await {
        controller.trigger(&key);
    }
}

/// A stream may yield a key to only one replica, and not to the one that serves it.
async fn read_streams(controller: &Controller) {
    let mut keys = select_all(std::mem::take(&mut *controller.settings.streams.lock()));
    while let Some(key) = keys.next().await {
        if controller.shared.share().serves(&key) {
            controller.trigger(&key);
        } else if key.name().len() <= LONGEST_NAME && key.check().is_ok() {
            controller.shared.outbox.post(Wakeup { kind: controller.kind().qualified(), key }).await;
        }
    }
}

async fn unpark_after_relays(controller: &Controller) {
    loop {
        let caught_up = controller.tasks.relays.next_catch_up();
        controller.queue.unpark();
        caught_up.await;
    }
}

/// No signal tells when a list has become overdue.
async fn unpark_when_overdue(controller: &Controller) {
    let is_awaited = || controller.caches_in_use().iter().any(|cache| cache.is_awaited(Reach::ALL));
    loop {
        controller.shared.clusters.until(is_awaited).await;
        tokio::time::sleep(Duration::from_millis(500)).await;
        controller.queue.unpark();
    }
}

/// Cuts short the backoff of what has failed when a watch recovers, since that was likely the cause or shared it.
async fn retry_after_recoveries(controller: &Controller) {
    let latest = || controller.caches_in_use().iter().filter_map(|cache| cache.recovered_at()).max();
    let mut handled = latest();
    loop {
        controller.shared.clusters.until(|| latest() != handled).await;
        handled = latest();
        controller.queue.keys().iter().for_each(|key| controller.queue.update(key, Lane::hasten_retries));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Calls `synced` once every primary of the first list has had a job.
async fn announce_first_list(controller: &Controller, permit: &Permit) {
    let Controller { shared, tasks, .. } = controller;
    let is_listed = || {
        let caches = controller.caches_in_use();
        caches.iter().all(|cache| cache.is_filled())
            && permit.for_job(&caches).has_fresh_caches()
            && !controller.primaries.selected.is_unserved()
    };
    shared.share().has_settled.until(|has_settled| has_settled).await;
    shared.clusters.until(is_listed).await;
    let caught_up = tasks.relays.next_catch_up();
    if !tasks.relays.have_caught_up() {
        caught_up.await;
    }
    tasks.first_list.close();
    tasks.first_list.wait().await;
    for failures in 1.. {
        let Err(error) = controller.handlers.synced(&controller.reader).await else { return };
        tracing::warn!("synced: {error:#}");
        tokio::time::sleep(controller.settings.backoff.after(failures, shared.environment())).await;
    }
}

/// Runs a pass for every primary when the CRD of a dependent's kind appears or goes.
async fn follow_served_kinds(controller: &Controller) {
    let changes = || controller.readable.caches().iter().map(|cache| cache.served_changes()).sum::<u64>();
    loop {
        let before = changes();
        controller.shared.clusters.until(|| changes() != before).await;
        controller.trigger_all();
    }
}

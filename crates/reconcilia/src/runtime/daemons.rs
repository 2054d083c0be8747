//! Runs daemons: long tasks per primary, which are the one exception to the lane.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    context::JobContext,
    daemon_group::DaemonGroup,
    schedule::{Done, Next},
    state::PrimaryState,
};
use crate::{
    apply::{Inbox, Subscription},
    failure::{When, guarded_async},
    object::Object,
    signal::Signal,
};

/// Starts a primary's daemons, unless they are running.
pub(super) fn start_daemons(job: &JobContext, state: &mut PrimaryState) {
    let controller = &job.controller;
    if controller.settings.daemons.is_empty() || state.daemons.is_some() {
        return;
    }
    let subscription = Subscription { changed: Signal::default(), stop: controller.tasks.stop.child_token() };
    state.inbox.set_subscription(Some(subscription.clone()));
    // From here on the watch stops them. What it showed before, it could tell nobody.
    if !state.inbox.is_admitted() || state.inbox.is_ending() || job.applier.premise.tenure.is_ending() {
        return state.inbox.set_subscription(None);
    }
    let group = state.daemons.insert(Arc::new(DaemonGroup::new(subscription)));
    for (daemon, spec) in controller.settings.daemons.iter().enumerate() {
        let stay = job.applier.premise.tenure.stay();
        let task = supervise(job.clone(), daemon, state.inbox.clone(), state.previous.clone(), group.clone());
        let task = task.map(|()| drop(stay));
        // As a child of the pass, it would keep that span from ending.
        let task = task.instrument(tracing::info_span!(
            parent: None,
            "daemon",
            daemon = spec.name,
            reconciler = controller.settings.name.as_deref(),
            object.kind = controller.kind().name(),
            object.namespace = state.inbox.key.namespace(),
            object.name = state.inbox.key.name(),
            object.uid = &*state.inbox.uid,
        ));
        controller.tasks.daemons.spawn(group.tasks.track_future(controller.shared.isolation.apply(task.boxed())));
    }
    group.tasks.close();
}

/// Runs one daemon, restarts it when it fails, and aborts it if it does not stop in time.
async fn supervise(
    job: JobContext,
    daemon: usize,
    inbox: Arc<Inbox>,
    previous: Option<Arc<Object>>,
    group: Arc<DaemonGroup>,
) {
    let (controller, stop) = (&job.controller, &group.subscription.stop);
    let (spec, backoff) = (&controller.settings.daemons[daemon], controller.settings.backoff);
    let restarts = async {
        let mut failures = 0;
        while !stop.is_cancelled() {
            let cx = JobContext { attempt: failures + 1, ..job.clone() }.pass_context_of(&inbox, previous.clone());
            let began = Instant::now();
            let Err(error) = guarded_async(async { (spec.run)(&*cx.bind()?, group.clone()).await }).await else {
                return;
            };
            let failure = cx.pass.failure(&error.context(format!("daemon {}", spec.name)));
            cx.warn("DaemonFailed", &failure.message);
            failures = if began.elapsed() > backoff.most { 1 } else { failures.saturating_add(1) };
            let delay = match failure.when {
                When::Never => return,
                When::After(delay) => delay,
                When::Backoff | When::Stale => backoff.after(failures, controller.shared.environment()),
            };
            stop.run_until_cancelled(tokio::time::sleep(delay)).await;
        }
    };
    let deadline = async {
        stop.run_until_cancelled(job.applier.premise.tenure.ending()).await;
        stop.cancel();
        controller.tasks.abort.run_until_cancelled(tokio::time::sleep(controller.settings.daemon_deadline)).await;
    };
    tokio::select! {
        biased;
        () = restarts => {}
        () = deadline => tracing::warn!("the daemon did not stop in time, and was aborted"),
    }
}

/// Hands the lane to the daemon that has waited longest, until it leaves.
pub(super) async fn section(state: &PrimaryState) -> Done {
    let Some(group) = &state.daemons else { return Done::FINISHED };
    // The watch may not have told yet of a deletion that our own requests have shown.
    if state.inbox.is_ending() {
        group.subscription.stop.cancel();
        return Done::FINISHED;
    }
    group.let_one_in().await;
    Done::new(Next::within(group.is_waiting().then_some(Duration::ZERO)))
}

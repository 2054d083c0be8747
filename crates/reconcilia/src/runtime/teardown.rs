//! The end of a primary: teardown under the finalizer, teardown after a hard delete, and the gone handler.

use std::{sync::Arc, time::Duration};

use super::{
    conditions::Verdict,
    context::{JobContext, PassContext},
    controller::Controller,
    effects::{Cleanup, Effects, Gone},
    lane::Departure,
    schedule::{Done, Next, Timers},
    state::{Phase, PrimaryState, Step},
    status::{report_failure, write_status},
};
use crate::{
    apply::{Env, Report, find_handed_over, finish_takeover, probe, tear_down},
    failure::{Failure, When},
    plan::Progress,
};

/// How often a teardown is looked at that waits for a watch, in case that stays silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// Why a step has not finished.
#[derive(Debug)]
pub(super) enum Blocked {
    /// Without a `poll`, a watch will tell when to go on.
    Waiting {
        why: String,
        poll: Option<Duration>,
    },
    Failed(Failure),
}

impl<E: Into<anyhow::Error>> From<E> for Blocked {
    fn from(error: E) -> Self {
        Self::Failed(Failure::of(&error.into()))
    }
}

/// Succeeds if a teardown of dependents has left nothing.
pub(super) fn finished(report: &Report) -> Result<(), Blocked> {
    match (report.failure(), report.progress()) {
        (Some(failure), _) => Err(Blocked::Failed(failure)),
        (None, Progress::Waiting(why)) => Err(Blocked::Waiting { why, poll: report.poll }),
        (None, Progress::Done) => Ok(()),
    }
}

/// Logs how a job went that has no status to write to.
pub(super) fn logged(result: Result<(), Blocked>) -> Done {
    match result {
        Ok(()) => Done::FINISHED,
        Err(Blocked::Waiting { why, poll }) => {
            tracing::info!("the primary is gone, and its teardown waits: {why}");
            Done::new(Next::After(poll.unwrap_or(PATIENCE)))
        }
        Err(Blocked::Failed(Failure { message, when })) => {
            if when != When::Stale {
                tracing::warn!("{message}");
            }
            Done::retry(when)
        }
    }
}

/// Goes as far as it can. It may be called again, or dropped, at any point, and no hook succeeds twice.
async fn finalise(cx: &Arc<PassContext>, state: &mut PrimaryState) -> Result<(), Blocked> {
    let env = cx.bind_last();
    let env = env.as_deref().map_err(Failure::of);
    let is_exempt = cx.controller.primaries.is_exempt(cx.object());
    cx.in_time(async {
        for step in state.remaining_steps(state.is_ours_to_finalise() && !is_exempt) {
            take(cx, state, step, env.clone()).await?;
            state.complete(step);
        }
        Ok(())
    })
    .await
}

async fn take(
    cx: &PassContext,
    state: &mut PrimaryState,
    step: Step,
    env: Result<&Env, Failure>,
) -> Result<(), Blocked> {
    let (controller, pass) = (&cx.controller, &cx.pass);
    let (handlers, written) = (&controller.handlers, controller.handlers.written());
    match step {
        Step::StopDaemons => {
            state.stop_daemons().await;
            pass.applier.permit.check_fresh()?;
        }
        Step::BeforeTeardown if written.before_teardown && !pass.inventory().prepared => {
            let env = env.map_err(Blocked::Failed)?;
            probe_once(cx, state, env).await?;
            after_hook(cx, state, "before_teardown", handlers.before_teardown(env).await).await?;
            // If this write is lost, only a restart repeats the hook, whereas returning its error would do so at once.
            if let Err(error) = pass.primary.edit_inventory(controller.identity(), |it| it.prepared = true).await {
                tracing::warn!("{error}");
            }
        }
        Step::Dependents if cx.inbox().was_held() || !controller.owned().caches().is_empty() => {
            let env = env.ok();
            if let Some(env) = env {
                probe_once(cx, state, env).await?;
            }
            let report = tear_down(pass, env).await;
            if let Some(env) = env {
                show_failures_to_cleanup(cx, state, env, &report).await;
            }
            finished(&report)?;
        }
        Step::Cleanup if written.cleanup => {
            after_hook(cx, state, "cleanup", handlers.cleanup(env.map_err(Blocked::Failed)?).await).await?;
        }
        Step::Release => pass.primary.release().await?,
        _ => {}
    }
    Ok(())
}

/// Whatever the hook answers here, the finalizer stays, and the hook is called again.
async fn show_failures_to_cleanup(cx: &PassContext, state: &mut PrimaryState, env: &Env, report: &Report) {
    let (handlers, settings) = (&cx.controller.handlers, &cx.controller.settings);
    let is_due = state.is_ours_to_finalise() && state.step() <= Step::Cleanup;
    if settings.cleanup_sees_failures && is_due && !report.is_stale() && report.failure().is_some() {
        cx.set_report(report.clone());
        if let Err(Blocked::Failed(failure)) = after_hook(cx, state, "cleanup", handlers.cleanup(env).await).await {
            cx.warn("TeardownFailed", &failure.message);
        }
    }
}

async fn after_hook(
    cx: &PassContext,
    state: &mut PrimaryState,
    name: &str,
    result: anyhow::Result<Cleanup>,
) -> Result<(), Blocked> {
    let Cleanup { unfinished, effects } =
        result.map_err(|error| Blocked::Failed(cx.pass.failure(&error.context(name.to_owned()))))?;
    // Returning this error would call a hook again that has succeeded.
    if let Err(error) = Box::pin(write_status(cx, state, effects, None)).await {
        cx.warn("TeardownFailed", &cx.pass.failure(&error.context(format!("the status of {name}"))).message);
    }
    unfinished
        .map_or(Ok(()), |it| Err(Blocked::Waiting { why: format!("{name}: {}", it.reason), poll: Some(it.delay) }))
}

/// Reads the observed objects, and the first time also looks for dependents that have lost their labels.
///
/// A cache that the desired state needs is waited for while it lists, but one that is failing does not stop teardown.
pub(super) async fn probe_once(cx: &PassContext, state: &mut PrimaryState, env: &Env) -> Result<(), Blocked> {
    probe(&cx.pass, env, !state.probed && state.is_ours_to_finalise()).await;
    let failure = cx.pass.applier.premise.take_failed_read();
    let is_listing = |failure: &Failure| !state.probed && failure.when == When::Stale;
    let has_read_all = failure.is_none();
    let result = failure.filter(is_listing).map_or(Ok(()), |failure| Err(Blocked::Failed(failure)));
    state.probed |= has_read_all;
    result
}

/// Tears down a primary that is terminating, and says in its status what that waits for.
pub(super) async fn finalise_terminating(cx: &Arc<PassContext>, state: &mut PrimaryState) -> Done {
    state.set_terminating();
    if cx.controller.shared.observer {
        state.stop_daemons().await;
        return Done::HALTED;
    }
    let attempt = async {
        take_over(cx).await?;
        finalise(cx, state).await
    };
    let failure = match attempt.await {
        Ok(()) => return Done::HALTED,
        Err(Blocked::Failed(failure)) => failure,
        Err(Blocked::Waiting { why, poll }) => {
            match write_status(cx, state, Effects::default(), Some(Verdict::Terminating(&why))).await {
                Ok(()) => return Done { next: Next::After(poll.unwrap_or(PATIENCE)), ..Done::HALTED },
                Err(error) => cx.pass.failure(&error),
            }
        }
    };
    Done { timers: Timers::Halt, ..report_failure(cx, state, Effects::default(), &failure, "TeardownFailed").await }
}

/// Takes a terminating primary from the instance that held it, since that one no longer selects it.
async fn take_over(cx: &PassContext) -> anyhow::Result<()> {
    let finalizer = &cx.controller.primaries.finalizer;
    if finalizer.is_changing_hands(&cx.object().meta()) {
        find_handed_over(&cx.pass).await?;
        cx.pass.primary.edit(|_, meta| finalizer.take_over(meta)).await?;
        Box::pin(finish_takeover(&cx.pass)).await?;
    }
    Ok(())
}

/// Tears down what a primary that no longer exists has left, from its last state.
pub(super) async fn finalise_gone(cx: &Arc<PassContext>, state: &mut PrimaryState) -> Result<(), Blocked> {
    state.set_gone();
    if cx.controller.shared.observer {
        return Ok(());
    }
    match finalise(cx, state).await {
        // Nobody is left to change the spec, so waiting for a change would keep the dependents for ever.
        Err(Blocked::Failed(failure)) if failure.when == When::Never => {
            tracing::warn!("{}", failure.message);
            cx.in_time(async { finished(&tear_down(&cx.pass, None).await) }).await
        }
        result => result,
    }
}

async fn tell_gone(cx: &Arc<PassContext>, state: &mut PrimaryState, reason: Gone) -> Result<(), Blocked> {
    let handlers = &cx.controller.handlers;
    if handlers.written().gone && state.step() <= Step::TellGone {
        let tell = cx.in_time(async { handlers.gone(&*cx.bind_last()?, reason).await });
        tell.await.map_err(|error| Blocked::Failed(cx.pass.failure(&error.context("gone"))))?;
        if reason == Gone::Deleted {
            state.complete(Step::TellGone);
        }
    }
    Ok(())
}

/// Drops what was known of a primary before the cluster went back in time. Nothing is deleted on its word.
async fn end_rewound(cx: &Arc<PassContext>, state: &mut PrimaryState) -> Result<(), Blocked> {
    let (Controller { queue, primaries, .. }, inbox) = (&*cx.controller, cx.inbox());
    if queue.update(&inbox.key, |lane, _| lane.current().is_some_and(|current| current.inbox.uid == inbox.uid)) {
        return Ok(());
    }
    let found = cx.controller.owned().refresh(&cx.pass.primary.address).await?;
    if let Some(held) = found.as_ref().filter(|found| primaries.is_held_by_us(found) && !primaries.will_admit(found)) {
        let state = PrimaryState::new(primaries.inbox(held), Phase::OutOfScope);
        queue.update(&inbox.key, |lane, now| lane.hold_out_of_scope(state, now));
    }
    if found.is_some_and(|found| found.uid == inbox.uid) {
        return tell_gone(cx, state, Gone::Left).await;
    }
    tracing::warn!(
        "it is not in the restored cluster, so no hook of teardown runs; the sweep removes what it can find"
    );
    tell_gone(cx, state, Gone::Deleted).await
}

/// Deals with a primary that has left the cache, because it has been deleted or is no longer in scope.
pub(super) async fn end(job: &JobContext, state: &mut PrimaryState, departure: Departure) -> Done {
    state.stop_daemons().await;
    let (controller, cx) = (&job.controller, job.pass_context(state));
    let (key, uid) = (&cx.inbox().key, &cx.inbox().uid);
    let end = async {
        // A watch may have reported its departure before another found that the cluster has gone back in time.
        if controller.primaries.has_outlived(cx.inbox()) {
            cx.inbox().set_rewound();
        }
        if cx.inbox().is_rewound() {
            return end_rewound(&cx, state).await;
        }
        let is_deleted = match departure {
            Departure::Deleted => true,
            Departure::Left => false,
            Departure::Unclear if cx.inbox().is_gone() => true,
            // The answer is not posted, since the gone handler gets the last state that was in scope.
            Departure::Unclear => {
                controller.owned().refresh(&cx.pass.primary.address).await?.is_none_or(|now| now.uid != *uid)
            }
        };
        if is_deleted {
            finalise_gone(&cx, state).await?;
        } else {
            state.set_out_of_scope();
        }
        tell_gone(&cx, state, if is_deleted { Gone::Deleted } else { Gone::Left }).await
    };
    let done = logged(end.await);
    if done.next.is_final() {
        controller.dependents.stop_observing(key);
        if controller.dependents.has_traces_of(key) {
            controller.queue.update(key, |lane, now| lane.suspect(controller.shared.orphan_grace, true, now));
        }
    }
    done
}

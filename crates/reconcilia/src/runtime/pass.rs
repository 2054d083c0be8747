//! A pass: the finalizer first, then the workflow, the author's `reconcile`, and the status.

use std::sync::Arc;

use anyhow::{anyhow, bail};
use tokio::time::Instant;

use super::{
    backend::Backend,
    conditions::Verdict,
    context::{JobContext, PassContext},
    controller::Controller,
    daemons::start_daemons,
    effects::Effects,
    primaries::{Standing, is_paused},
    schedule::{Done, Next, Timers},
    state::{Phase, PrimaryState},
    status::{report_failure, write_status},
    status_edit::preview,
    teardown::finalise_terminating,
};
use crate::{
    apply::{Env, Inbox, Report, Trouble, find_handed_over, finish_takeover, prepare},
    failure::{Failure, Retry, When},
    object::Object,
    plan::Progress,
};

/// A pass, or an attempt at teardown if the primary is terminating.
pub(super) async fn pass(job: &JobContext, state: &mut PrimaryState) -> Done {
    let (began, primaries) = (Instant::now(), &job.controller.primaries);
    let standing = primaries.standing(&state.inbox);
    if standing == Standing::Departed {
        return Done::FINISHED;
    }
    let cx = job.pass_context(state);
    if cx.object().deleting {
        state.set_terminating();
    }
    // Our own finalizer is ours to release even where the primary is not ours to reconcile.
    let may_act = standing == Standing::Admitted || cx.object().deleting && primaries.is_held_by_us(cx.object());
    if !may_act {
        // The garbage collector knows only the ownerReferences, so retention cannot wait for the filter to answer.
        if state.inbox.retains()
            && primaries.is_held_by_us(cx.object())
            && let Err(error) = prepare(&cx.pass).await
        {
            return Done::retry(cx.pass.failure(&error).when);
        }
        return not_admitted(&state.inbox);
    }
    let done = match state.phase {
        Phase::Terminating(_) if cx.object().deleting => finalise_terminating(&cx, state).await,
        Phase::Active if state.inbox.is_ending() => Done::FINISHED,
        Phase::Active if is_paused(&cx.object().meta()) => pause(&cx, state).await,
        Phase::Active => add_finalizer_and_reconcile(job, cx, state).await,
        // A watch that lags has shown a primary again whose teardown has begun.
        Phase::Terminating(_) | Phase::Gone(_) | Phase::OutOfScope => Done::HALTED,
    };
    count(&job.controller, &done, began);
    done
}

/// What a job comes to whose primary is not admitted.
pub(super) fn not_admitted(inbox: &Inbox) -> Done {
    // If the watch has shown that, it triggers a pass when that changes. Otherwise it has yet to catch up.
    if inbox.is_admitted() { Done::retry(When::Stale) } else { Done::HALTED }
}

async fn pause(cx: &PassContext, state: &mut PrimaryState) -> Done {
    state.stop_daemons().await;
    let pause = async {
        if cx.inbox().retains() {
            prepare(&cx.pass).await?;
        }
        write_status(cx, state, Effects::default(), Some(Verdict::Paused)).await
    };
    let Err(error) = pause.await else { return Done::HALTED };
    let failure = cx.pass.failure(&error);
    tracing::warn!("{}", failure.message);
    Done { next: Next::Retry(failure.when), ..Done::HALTED }
}

async fn add_finalizer_and_reconcile(job: &JobContext, mut cx: Arc<PassContext>, state: &mut PrimaryState) -> Done {
    if state.daemons.as_ref().is_some_and(|daemons| daemons.subscription.stop.is_cancelled()) {
        state.stop_daemons().await;
    }
    let mut env = match cx.bind() {
        Ok(env) => env,
        Err(error) => {
            let retention = prepare(&cx.pass).await.err().map(Failure::from);
            let failure = retention.into_iter().fold(Failure::of(&error), Failure::and);
            return report_failure(&cx, state, Effects::default(), &failure, "Undecodable").await;
        }
    };
    if job.controller.primaries.needs_finalizer(cx.object()) {
        let held = async {
            let Some(held) = add_finalizer(&cx).await? else { return Ok(false) };
            // The pass goes on from the server's answer, which may show more than our write.
            if held.version != cx.object().version {
                cx = job.pass_context(state);
                // The watch has overtaken the answer, with a state that nothing has judged.
                if cx.object().version != held.version {
                    return Err(Retry::stale("the primary changed"));
                }
                env = cx.bind()?;
            }
            anyhow::Ok(true)
        };
        match held.await {
            Ok(true) => {}
            Ok(false) => return Done::FINISHED,
            Err(error) => {
                cx.pass.post_troubles();
                return report_failure(&cx, state, Effects::default(), &cx.pass.failure(&error), "ReconcileFailed")
                    .await;
            }
        }
    }
    let done = reconcile(job, &cx, &env, state).await;
    Done { at_latest: cx.pass.next_within(), ..done }
}

/// Returns the primary once the server has shown our finalizer on it, or `None` if it is gone. No dependent is made
/// before this has returned.
async fn add_finalizer(cx: &PassContext) -> anyhow::Result<Option<Arc<Object>>> {
    let primaries = &cx.controller.primaries;
    let is_changing_hands = primaries.finalizer.is_changing_hands(&cx.object().meta());
    if is_changing_hands {
        find_handed_over(&cx.pass).await?;
    }
    let may_hold = |object: &Object| !object.deleting && primaries.admit(object);
    let held = cx.pass.primary.edit(|object, meta| primaries.finalizer_patch(meta).filter(|_| may_hold(object)));
    let mut held = held.await?;
    if is_changing_hands && held.as_ref().is_some_and(|held| primaries.is_held_by_us(held)) {
        held = Box::pin(finish_takeover(&cx.pass)).await?;
    }
    let Some(held) = held else { return Ok(None) };
    let meta = held.meta();
    if is_paused(&meta) || !may_hold(&held) {
        return Err(Retry::stale("the primary changed"));
    }
    if primaries.finalizer_patch(&meta).is_some() {
        cx.pass.note_trouble(Trouble::Stripped);
        let lacking = primaries.lacking(&meta).join(" and our ");
        bail!("the server did not keep our {lacking}; does a webhook or a policy undo that?");
    }
    Ok(Some(held))
}

/// Runs the workflow and `reconcile`, and writes the status.
async fn reconcile(job: &JobContext, cx: &PassContext, env: &Arc<Env>, state: &mut PrimaryState) -> Done {
    let controller = &cx.controller;
    cx.allow_workflow(env);
    let handled = cx.in_time(async {
        if controller.settings.workflow_by_hand {
            prepare(&cx.pass).await?;
        } else {
            // The pass starts over, and `reconcile` would only see a part of it.
            if cx.run_workflow().await?.is_stale() {
                return Ok((Effects::default(), Vec::new()));
            }
        }
        let handled = (controller.handlers.reconcile(&**env).await?, cx.periods(&**env, true).await?);
        if cx.report().is_none_or(|report| report.errors().next().is_none()) {
            cx.pass.applier.premise.check_reads()?;
        }
        anyhow::Ok(handled)
    });
    let (handled, report) = (handled.await, cx.report());
    cx.pass.post_troubles();
    for (node, state) in report.iter().flat_map(|report| report.nodes()) {
        let labels = [("controller", controller.name.clone()), ("node", node.into()), ("state", state.label().into())];
        controller.shared.metrics().nodes.get_or_create(&labels).inc();
    }
    let (effects, periods) = match (handled, report.and_then(Report::failure)) {
        (Ok(handled), None) => handled,
        (Ok((effects, _)), Some(failure)) => {
            return fail(cx, &**env, state, effects, &anyhow!("{}", failure.message), &failure).await;
        }
        (Err(error), of_nodes) => {
            let own = cx.pass.failure(&error);
            let failure = of_nodes.map_or(own.clone(), |of_nodes| of_nodes.and(own));
            return fail(cx, &**env, state, Effects::default(), &error, &failure).await;
        }
    };

    let again = effects.again.into_iter().chain(report.and_then(|report| report.poll)).min();
    if let Err(error) = succeed(cx, state, effects).await {
        let failure = cx.pass.failure(&error);
        if failure.when != When::Stale {
            cx.warn("ReconcileFailed", &failure.message);
        }
        return Done::retry(failure.when.min(When::Backoff));
    }
    state.previous = Some(state.inbox.after_own_writes(cx.object()));
    start_daemons(job, state);
    Done { timers: Timers::Run(periods), ..Done::new(Next::within(again)) }
}

async fn succeed(cx: &PassContext, state: &mut PrimaryState, effects: Effects) -> anyhow::Result<()> {
    let mut waits = Vec::new();
    if let Some(Progress::Waiting(why)) = cx.report().map(Report::progress) {
        waits.push(why);
    }
    waits.extend(effects.waiting.clone());
    let is_ready = waits.concat().is_empty();
    waits.extend(cx.pass.conflict());
    let message = waits.join("; ");
    let verdict = match is_ready {
        true if message.is_empty() => Verdict::Ready,
        true => Verdict::Disputed(&message),
        false => Verdict::Waiting(&message),
    };
    write_status(cx, state, effects, Some(verdict)).await?;
    // An earlier release, or an earlier spec, may have left a finalizer that is not needed.
    let is_unneeded = |primary: &Object| !cx.controller.primaries.needs_finalizer(primary);
    if is_unneeded(cx.object()) && !cx.controller.shared.observer && cx.report().is_some_and(Report::is_ready) {
        if cx.controller.primaries.finalizer.is_on(&cx.object().meta()) {
            cx.pass.applier.permit.check_fresh()?;
        }
        cx.pass.primary.release_if(is_unneeded).await?;
    }
    Ok(())
}

/// Lets the author's `on_error` add to the status, and reports the failure.
async fn fail(
    cx: &PassContext,
    env: &Env,
    state: &mut PrimaryState,
    mut effects: Effects,
    error: &anyhow::Error,
    failure: &Failure,
) -> Done {
    if failure.when != When::Stale {
        let _ = cx.unwritten_status.set(preview(&cx.status(), &effects.status));
        match cx.controller.handlers.on_error(env, error) {
            Ok(more) => effects.extend(more),
            Err(panic) => tracing::warn!("on_error: {}", cx.pass.failure(&panic).message),
        }
    }
    let is_last_attempt = cx.controller.settings.max_attempts.is_some_and(|most| cx.attempt() >= most);
    let when = if is_last_attempt && failure.when != When::Stale { When::Never } else { failure.when };
    let mut done = report_failure(cx, state, effects, &Failure { when, ..failure.clone() }, "ReconcileFailed").await;
    // Backups must not end with a restart because some other node fails.
    if cx.controller.settings.has_catch_up()
        && let Ok(periods) = cx.periods(env, state.previous.is_some()).await
    {
        done.timers = Timers::Run(periods);
    }
    match (done.next, cx.report().and_then(|report| report.poll)) {
        // The other nodes go on being polled, although the failed one is not tried again.
        (Next::Retry(When::Never), Some(poll)) => Done { next: Next::Retry(When::After(poll)), ..done },
        _ => done,
    }
}

fn count(controller: &Controller, done: &Done, began: Instant) {
    let (metrics, label) = (controller.shared.metrics(), [("controller", controller.name.clone())]);
    let result = match done.next {
        Next::OnTrigger => "success",
        Next::After(_) => "requeue_after",
        Next::Retry(When::Stale) => "requeue",
        Next::Retry(_) => "error",
    };
    metrics.passes.get_or_create(&[label[0].clone(), ("result", result.into())]).inc();
    metrics.errors.get_or_create(&label).inc_by(u64::from(result == "error"));
    metrics.terminal_errors.get_or_create(&label).inc_by(u64::from(done.next == Next::Retry(When::Never)));
    metrics.pass_time.get_or_create(&label).observe(began.elapsed().as_secs_f64());
}

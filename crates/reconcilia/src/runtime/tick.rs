//! One tick of a timer, on the primary's freshest state.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    context::{JobContext, PassContext},
    effects::{Condition, Effects},
    pass::not_admitted,
    primaries::{Standing, is_paused},
    schedule::{Done, Next, Timers},
    settings::TimerSpec,
    state::PrimaryState,
    status::write_status,
};
use crate::{
    apply::{Recorded, call},
    failure::{When, guarded},
    ownership::TickRecord,
};

/// A tick that has not failed.
struct Ticked {
    /// Its label in the metric.
    result: &'static str,
    done: Done,
}

pub(super) async fn tick(job: &JobContext, state: &mut PrimaryState, timer: usize, beat: Option<Instant>) -> Done {
    let (controller, name) = (&job.controller, &job.controller.settings.timers[timer].name);
    match controller.primaries.standing(&state.inbox) {
        Standing::Departed => return Done::HALTED,
        Standing::NotAdmitted => return not_admitted(&state.inbox),
        Standing::Admitted if state.inbox.is_ending() || is_paused(&state.inbox.latest().meta()) => {
            return Done::HALTED;
        }
        Standing::Admitted => {}
    }
    let cx = job.pass_context(state);
    let Ticked { result, done } = match cx.in_time(run(&cx, state, timer, beat)).await {
        Ok(ticked) => ticked,
        Err(error) => Ticked { result: "error", done: fail(&cx, state, timer, error).await },
    };
    let labels = [("controller", controller.name.clone()), ("timer", name.clone()), ("result", result.into())];
    controller.shared.metrics().ticks.get_or_create(&labels).inc();
    done
}

async fn run(
    cx: &Arc<PassContext>,
    state: &mut PrimaryState,
    timer: usize,
    beat: Option<Instant>,
) -> anyhow::Result<Ticked> {
    let (spec, env) = (&cx.controller.settings.timers[timer], cx.bind()?);
    let (period, now) = (spec.period_for(&*env)?, cx.controller.shared.environment().now());
    let mut done = Done { timers: Timers::Run(cx.periods(&*env, state.previous.is_some()).await?), ..Done::FINISHED };
    let mut record = None;
    let due = match spec.deadline() {
        None => period.date_due(beat.map_or(Duration::ZERO, |beat| beat.elapsed()), now),
        Some(deadline) => {
            let record = record.insert(Recorded::<TickRecord>::read(&cx.pass, &spec.name)?);
            let Some(due) = record.value.and_then(|last| period.latest_date(last.through, now, deadline)) else {
                return Ok(Ticked { result: "skipped", done });
            };
            record.confirm().await?;
            due
        }
    };
    let is_allowed = spec.guard.as_ref().map_or(Ok(true), |guard| guarded(|| guard(&*env)))?;
    if is_allowed {
        let _ = cx.due.set(due);
        let mut effects = call(&spec.tick, &*env).await?;
        let has_new_answer = effects.polled.is_some_and(|answer| state.polled.insert(timer, answer) != Some(answer));
        (done.next, done.reconcile) = (Next::within(effects.again), effects.reconcile || has_new_answer);
        effects.conditions.extend(condition(spec, true, "Succeeded", ""));
        write_status(cx, state, effects, None).await?;
    } else {
        tracing::trace!(timer = spec.name, "the guard skips this tick");
    }
    // A tick may have deleted its primary.
    if let Some(mut record) = record.filter(|_| cx.inbox().takes_writes()) {
        let last_due = if is_allowed { Some(due) } else { record.value.and_then(|last| last.due) };
        record.write(TickRecord { through: due, due: last_due }).await?;
        // Nodes can read `last_due`.
        done = Done {
            timers: Timers::Run(cx.periods(&*env, state.previous.is_some()).await?),
            reconcile: is_allowed,
            ..Done::FINISHED
        };
    }
    Ok(Ticked { result: if is_allowed { "success" } else { "skipped" }, done })
}

async fn fail(cx: &PassContext, state: &mut PrimaryState, timer: usize, error: anyhow::Error) -> Done {
    let spec = &cx.controller.settings.timers[timer];
    let failure = cx.pass.failure(&error.context(format!("timer {}", spec.name)));
    if failure.when != When::Stale {
        cx.warn("TimerFailed", &failure.message);
        let conditions = Vec::from_iter(condition(spec, false, "Failed", &failure.message));
        if let Err(error) = write_status(cx, state, Effects { conditions, ..Effects::default() }, None).await {
            tracing::warn!("{}", cx.pass.failure(&error).message);
        }
    }
    Done::retry(failure.when)
}

fn condition(timer: &TimerSpec, holds: bool, reason: &str, message: &str) -> Option<Condition> {
    Some(Condition { name: timer.condition.clone()?, holds, reason: reason.into(), message: message.into() })
}

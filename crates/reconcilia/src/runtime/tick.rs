//! One tick of a timer, on the primary's freshest state.

use std::sync::Arc;

use super::{
    context::{JobContext, PassContext},
    pass::not_admitted,
    primaries::{Standing, is_paused},
    schedule::{Done, Next, Timers},
    state::PrimaryState,
    status::write_status,
};
use crate::{apply::call, failure::guarded};

/// A tick that has not failed.
struct Ticked {
    /// Its label in the metric.
    result: &'static str,
    done: Done,
}

pub(super) async fn tick(job: &JobContext, state: &mut PrimaryState, timer: usize) -> Done {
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
    let Ticked { result, done } = cx.in_time(run(&cx, state, timer)).await.unwrap_or_else(|error| {
        let failure = cx.pass.failure(&error.context(format!("timer {name}")));
        cx.warn("TimerFailed", &failure.message);
        Ticked { result: "error", done: Done::retry(failure.when) }
    });
    let labels = [("controller", controller.name.clone()), ("timer", name.clone()), ("result", result.into())];
    controller.shared.metrics().ticks.get_or_create(&labels).inc();
    done
}

async fn run(cx: &Arc<PassContext>, state: &mut PrimaryState, timer: usize) -> anyhow::Result<Ticked> {
    let (spec, env) = (&cx.controller.settings.timers[timer], cx.bind()?);
    let mut done = Done { timers: Timers::Run(cx.periods(&*env)?), ..Done::FINISHED };
    if !spec.guard.as_ref().map_or(Ok(true), |guard| guarded(|| guard(&*env)))? {
        tracing::trace!(timer = spec.name, "the guard skips this tick");
        return Ok(Ticked { result: "skipped", done });
    }
    let effects = call(&spec.tick, &*env).await?;
    let has_new_answer = effects.polled.is_some_and(|answer| state.polled.insert(timer, answer) != Some(answer));
    (done.next, done.reconcile) = (Next::within(effects.again), effects.reconcile || has_new_answer);
    write_status(cx, state, effects, None).await?;
    Ok(Ticked { result: "success", done })
}

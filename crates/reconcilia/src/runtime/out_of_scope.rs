//! Looks after a primary that we hold and do not reconcile. It is ours to finalise until another instance takes it.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    context::JobContext,
    schedule::{Done, Next, Timers},
    state::{PrimaryState, Step},
    teardown::{Blocked, finalise_gone, finalise_terminating, logged},
};
use crate::apply::{OwnerState, hand_over, prepare};

/// How long the new holder has to take the dependents over itself, before we hand over those that it has missed.
const HANDOVER_DELAY: Duration = Duration::from_secs(1);

const DISMISSED: Done = Done {
    next: Next::OnTrigger,
    at_latest: None,
    timers: Timers::Unchanged,
    reconcile: false,
    dismiss: true,
    requests: 0,
};

pub(super) async fn look_after(job: &JobContext, state: &mut PrimaryState) -> Done {
    let done = attempt(job, state).await;
    if done.dismiss {
        job.controller.dependents.stop_observing(&state.inbox.key);
    }
    done
}

async fn attempt(job: &JobContext, state: &mut PrimaryState) -> Done {
    let (primaries, inbox) = (&job.controller.primaries, state.inbox.clone());
    let cached = primaries.cached(&inbox.key).filter(|cached| cached.uid == inbox.uid);
    let is_cached_as_ours = cached.filter(|it| primaries.is_held_by_us(it)).inspect(|it| inbox.post(it)).is_some();
    if is_cached_as_ours && !inbox.is_ending() && primaries.is_held_by_us(&inbox.latest()) {
        return logged(prepare(&job.pass_context(state).pass).await.map_err(Blocked::from));
    }
    if !primaries.cover(&inbox.key) || state.step() > Step::Release {
        return DISMISSED;
    }
    // These are read before the server is asked about their owner, as in the sweep.
    let leftovers = job.controller.owned().owned_by(&inbox.key);
    match state.moved_at.map(|moved_at| HANDOVER_DELAY.saturating_sub(moved_at.elapsed())) {
        Some(_) if leftovers.is_empty() && !is_cached_as_ours => return DISMISSED,
        Some(rest) if !rest.is_zero() => return Done::new(Next::After(rest)),
        _ => {}
    }

    // Two watches have led here, and either may lag.
    let found = match job.pass_context(state).pass.primary.refresh().await {
        Ok(found) => found,
        Err(error) => return logged(Err(error.into())),
    };
    let cx = job.pass_context(state);
    let done = match found {
        None if primaries.has_outlived(&inbox) => Done::FINISHED,
        None => logged(finalise_gone(&cx, state).await),
        Some(object) if primaries.is_held_by_us(&object) => {
            state.moved_at = None;
            if !object.deleting {
                return Done::FINISHED;
            }
            finalise_terminating(&cx, state).await
        }
        Some(object) => match OwnerState::of(&object, &primaries.finalizer) {
            OwnerState::HeldBy(holder) if state.moved_at.is_some() => {
                logged(hand_over(&job.applier, &leftovers, &holder).await.map_err(Blocked::from))
            }
            OwnerState::HeldBy(_) => {
                state.moved_at = Some(Instant::now());
                Done::new(Next::within((!leftovers.is_empty()).then_some(HANDOVER_DELAY)))
            }
            OwnerState::Gone | OwnerState::Present => Done::FINISHED,
        },
    };
    Done { dismiss: done.next == Next::OnTrigger, ..done }
}

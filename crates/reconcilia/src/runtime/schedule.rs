//! When the jobs of a lane are due: after triggers, after failures, and by timers.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    period::{Period, later},
    retry_budget::RetryBudget,
};
use crate::{
    environment::Environment,
    failure::{Backoff, When},
};

#[derive(Clone)]
pub(super) struct Rules {
    pub backoff: Backoff,
    pub budget: Arc<RetryBudget>,
    pub resync: Option<Duration>,
    pub rate: Option<RateLimit>,
    pub timers: Vec<Timing>,
    pub environment: Environment,
}

/// At most so many passes begin in any such span of time.
#[derive(Clone, Copy)]
pub(crate) struct RateLimit {
    pub passes: usize,
    pub span: Duration,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub initial_delay: Duration,
    pub jitter: Duration,
    pub idle: Duration,
}

/// When a job wants to run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// It has succeeded, and has nothing to do until something changes.
    OnTrigger,
    /// It has succeeded or is waiting, and looks again after this long at the latest.
    After(Duration),
    /// It has failed.
    Retry(When),
}

impl Next {
    pub fn within(delay: Option<Duration>) -> Self {
        delay.map_or(Self::OnTrigger, Self::After)
    }

    /// Whether only a trigger can make it run again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::OnTrigger | Self::Retry(When::Never))
    }
}

/// How a job went.
#[derive(Debug)]
pub(super) struct Done {
    pub next: Next,
    /// How soon another pass comes at the latest, whatever `next` says.
    pub at_latest: Option<Duration>,
    pub timers: Timers,
    /// Whether a tick asks for a pass.
    pub reconcile: bool,
    /// Whether a primary that is out of scope needs nothing more from us.
    pub dismiss: bool,
    /// How many requests it has sent. The queue fills this in.
    pub requests: u32,
}

#[derive(Debug)]
pub(super) enum Timers {
    Unchanged,
    /// The primary is paused, terminating or not admitted.
    Halt,
    /// A pass or a tick has succeeded, and these are the periods now.
    Run(Vec<Period>),
}

impl Done {
    pub const FINISHED: Self = Self::new(Next::OnTrigger);
    pub const HALTED: Self = Self {
        next: Next::OnTrigger,
        at_latest: None,
        timers: Timers::Halt,
        reconcile: false,
        dismiss: false,
        requests: 0,
    };

    pub const fn new(next: Next) -> Self {
        Self { next, at_latest: None, timers: Timers::Unchanged, reconcile: false, dismiss: false, requests: 0 }
    }

    pub const fn retry(when: When) -> Self {
        Self::new(Next::Retry(when))
    }
}

/// When one sort of job is due in one lane, and how it has fared.
#[derive(Default)]
pub(super) struct Slot {
    pub due: Option<Instant>,
    pub urgent: bool,
    pub failures: u32,
    /// How often in a row it has had to start over.
    restarts: u32,
    /// This is set while it is due only because it has failed.
    retry: Option<DueRetry>,
    /// What its last retry was charged, until that is paid back.
    charged: u32,
}

#[derive(Clone, Copy)]
struct DueRetry {
    /// The requests of the attempt that failed.
    requests: u32,
    /// How often the budget has put it off.
    deferrals: u16,
    /// Whether its time is our choice, and not the author's.
    is_backoff: bool,
}

impl Slot {
    pub fn urgent(now: Instant) -> Self {
        Self { due: Some(now), urgent: true, ..Self::default() }
    }

    /// Something has happened that calls for the job.
    pub fn wake(&mut self, now: Instant, urgent: bool) {
        (self.due, self.retry) = (Some(self.due.map_or(now, |due| due.min(now))), None);
        self.urgent |= urgent;
    }

    /// Makes it due at `at`, unless it is due sooner.
    pub fn wake_by(&mut self, at: Instant) {
        if self.due.is_none_or(|due| at < due) {
            (self.due, self.retry) = (Some(at), None);
        }
    }

    /// Makes it due at `at`, unless it is due later.
    pub fn put_off(&mut self, at: Instant) {
        (self.due, self.retry) = (self.due.max(Some(at)), None);
    }

    pub fn hasten_retry(&mut self, now: Instant) {
        if self.retry.is_some_and(|retry| retry.is_backoff) {
            self.due = self.due.min(Some(now));
        }
    }

    /// Takes note that the job starts, and returns its attempt number. A retry that is over the budget is put off.
    pub fn start(&mut self, rules: &Rules, now: Instant) -> Option<u32> {
        const DEFERRAL: Backoff = Backoff { first: Duration::from_millis(50), most: Duration::from_secs(10) };
        const NEW_FOR_ROUNDS: u32 = 8;
        if let Some(retry) = &mut self.retry {
            let rounds = self.failures.saturating_add(retry.deferrals.into());
            if !rules.budget.spend(retry.requests, rounds <= NEW_FOR_ROUNDS, now) {
                retry.deferrals = retry.deferrals.saturating_add(1);
                self.due = Some(later(now, DEFERRAL.after(rounds, &rules.environment)));
                return None;
            }
        }
        self.charged = self.retry.take().map_or(self.charged, |retry| retry.requests);
        (self.due, self.urgent) = (None, false);
        Some(self.failures.saturating_add(1))
    }

    /// Counts a result, and returns when it wants the next run.
    fn count(&mut self, next: Next, rules: &Rules, now: Instant) -> Option<Instant> {
        const RESTART: Backoff = Backoff { first: Duration::from_millis(10), most: Duration::from_secs(2) };
        self.restarts = if next == Next::Retry(When::Stale) { self.restarts.saturating_add(1) } else { 0 };
        self.failures = match next {
            Next::OnTrigger | Next::After(_) => 0,
            Next::Retry(When::Stale) => self.failures,
            Next::Retry(_) => self.failures.saturating_add(1),
        };
        let delay = match next {
            Next::OnTrigger | Next::Retry(When::Never) => return None,
            Next::After(delay) | Next::Retry(When::After(delay)) => delay,
            Next::Retry(When::Stale) => RESTART.after(self.restarts, &rules.environment),
            Next::Retry(When::Backoff) => rules.backoff.after(self.failures, &rules.environment),
        };
        Some(later(now, delay))
    }

    /// Counts a result. A trigger that came during the run still stands.
    pub fn finish(&mut self, done: &Done, rules: &Rules, now: Instant) {
        if self.charged > 0 && !matches!(done.next, Next::Retry(_)) {
            rules.budget.refund(std::mem::take(&mut self.charged));
        }
        let Some(at) = self.count(done.next, rules, now).filter(|at| self.due.is_none_or(|due| *at < due)) else {
            return;
        };
        let retry = |is_backoff| Some(DueRetry { requests: done.requests, deferrals: 0, is_backoff });
        self.due = Some(at);
        self.retry = match done.next {
            Next::Retry(When::Backoff) => retry(true),
            Next::Retry(When::After(_)) => retry(false),
            _ => None,
        };
    }
}

/// One timer of one primary.
pub(super) struct Clock {
    pub slot: Slot,
    period: Period,
    /// When the next tick is due, before jitter.
    pub beat: Option<Instant>,
    /// When the last tick ended.
    last: Option<Instant>,
}

impl Clock {
    fn set(&mut self, beat: Option<Instant>, timing: &Timing, environment: &Environment) {
        self.beat = beat;
        self.slot.due = beat.map(|beat| later(beat, environment.jitter(timing.jitter)));
    }
}

/// Sets the clocks to `periods` after the timer that has `ticked`, or else after a pass.
pub(super) fn wind(clocks: &mut Vec<Clock>, ticked: Option<usize>, periods: Vec<Period>, rules: &Rules, now: Instant) {
    let date = rules.environment.now();
    for (timer, (period, timing)) in periods.into_iter().zip(&rules.timers).enumerate() {
        let first = |period: &Period| period.first(later(now, timing.initial_delay), now, date);
        let Some(clock) = clocks.get_mut(timer) else {
            let mut clock = Clock { period, slot: Slot::default(), beat: None, last: None };
            clock.set(first(&clock.period), timing, &rules.environment);
            clocks.push(clock);
            continue;
        };
        let is_new = std::mem::replace(&mut clock.period, period) != clock.period;
        if ticked == Some(timer) {
            let (asked, beat) = (clock.slot.due, clock.beat.map_or(now, |beat| beat.min(now)));
            clock.last = Some(now);
            clock.set(clock.period.next(beat, now, date), timing, &rules.environment);
            clock.slot.due = asked.into_iter().chain(clock.slot.due).min();
        } else if is_new || clock.slot.due.is_none() && ticked.is_none() {
            // A pass also revives a timer that a permanent error has stopped.
            let beat = clock.last.map_or_else(|| first(&clock.period), |last| clock.period.next_after(last, now, date));
            clock.set(beat, timing, &rules.environment);
        }
    }
}

//! What happens next for one name. This is a state machine without I/O.
//!
//! A lane runs one job at a time. Its state is kept per *life*: one uid's stay among the primaries that we
//! reconcile. The end of an old life comes before anything of its namesake.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::period::{Period, later};
use crate::{
    environment::Environment,
    failure::{Backoff, When},
};

#[derive(Clone)]
pub(super) struct Rules {
    pub backoff: Backoff,
    pub resync: Option<Duration>,
    /// At most so many passes in so long.
    pub rate: Option<(usize, Duration)>,
    pub timers: Vec<Timing>,
    pub environment: Environment,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Timing {
    pub initial_delay: Duration,
    pub jitter: Duration,
    pub idle: Duration,
}

/// What a watch's report of a departure means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    Deleted,
    Left,
    /// Either; only the server can tell.
    Unclear,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Job<L> {
    /// A pass, or a step of teardown if the primary is terminating.
    Visit(L),
    Tick(L, usize),
    /// A daemon's critical section.
    Section(L),
    End(L, Departure),
    /// Looks after a primary that we hold but no longer reconcile.
    Tend,
    Sweep,
}

/// How a job went.
#[derive(Debug)]
pub(super) struct Done {
    /// `Ok` holds the delay after which it wants to run again. For an `End`, `Ok(None)` closes the life.
    pub result: Result<Option<Duration>, When>,
    pub timers: Timers,
    /// A tick asks for a pass.
    pub reconcile: bool,
}

#[derive(Debug)]
pub(super) enum Timers {
    Unchanged,
    /// The primary is paused or terminating.
    Halt,
    /// A pass or a tick has succeeded, and these are the periods now.
    Run(Vec<Period>),
}

impl Done {
    pub const FINISHED: Self = Self::new(Ok(None));

    pub const fn new(result: Result<Option<Duration>, When>) -> Self {
        Self { result, timers: Timers::Unchanged, reconcile: false }
    }
}

#[derive(Default)]
struct Slot {
    due: Option<Instant>,
    urgent: bool,
    failures: u32,
    restarts: u32,
}

impl Slot {
    fn wake(&mut self, at: Instant, urgent: bool) {
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
        self.urgent |= urgent;
    }

    /// Counts a result, and returns when it wants the next run.
    fn count(&mut self, result: Result<Option<Duration>, When>, rules: &Rules, now: Instant) -> Option<Instant> {
        const RESTART: Backoff = Backoff { first: Duration::from_millis(10), most: Duration::from_secs(2) };
        self.restarts = if result == Err(When::Stale) { self.restarts.saturating_add(1) } else { 0 };
        match result {
            Ok(_) => self.failures = 0,
            Err(When::Stale) => {}
            Err(_) => self.failures = self.failures.saturating_add(1),
        }
        let delay = match result {
            Ok(again) => again,
            Err(When::Stale) => Some(RESTART.after(self.restarts, &rules.environment)),
            Err(When::Backoff) => Some(rules.backoff.after(self.failures, &rules.environment)),
            Err(When::After(delay)) => Some(delay),
            Err(When::Never) => None,
        };
        delay.map(|delay| later(now, delay))
    }

    /// Counts a result. A trigger that came during the run still stands.
    fn finish(&mut self, result: Result<Option<Duration>, When>, rules: &Rules, now: Instant) {
        if let Some(at) = self.count(result, rules, now) {
            self.wake(at, false);
        }
    }
}

struct Clock {
    period: Period,
    slot: Slot,
    /// When the next tick is due, and the last one was, before jitter.
    beat: Option<Instant>,
    last: Option<Instant>,
}

impl Clock {
    fn set(&mut self, beat: Option<Instant>, timing: &Timing, environment: &Environment) {
        self.beat = beat;
        self.slot.due = beat.map(|beat| later(beat, environment.jitter(timing.jitter)));
    }
}

struct Current<L> {
    life: L,
    visit: Slot,
    section: Slot,
    clocks: Vec<Clock>,
    terminating: bool,
    changed: Instant,
    /// When the last few passes began, if there is a rate limit.
    passes: VecDeque<Instant>,
}

pub(super) struct Lane<L> {
    ended: VecDeque<(L, Departure, Slot)>,
    current: Option<Current<L>>,
    tend: Slot,
    sweep: Slot,
    running: bool,
}

impl<L> Default for Lane<L> {
    fn default() -> Self {
        Self { ended: VecDeque::new(), current: None, tend: Slot::default(), sweep: Slot::default(), running: false }
    }
}

impl<L: Clone + PartialEq> Lane<L> {
    pub fn current(&self) -> Option<&L> {
        self.current.as_ref().map(|current| &current.life)
    }

    pub fn lives(&self) -> impl Iterator<Item = &L> {
        self.ended.iter().map(|(life, ..)| life).chain(self.current())
    }

    pub fn is_running(&self) -> bool {
        self.running
    }

    pub fn is_empty(&self) -> bool {
        !self.running && self.lives().next().is_none() && self.tend.due.is_none() && self.sweep.due.is_none()
    }

    /// A life begins. The one before it must have departed.
    pub fn arrive(&mut self, life: L, urgent: bool, now: Instant) {
        let (visit, section, clocks, passes) = Default::default();
        self.current = Some(Current { life, visit, section, clocks, terminating: false, changed: now, passes });
        (self.tend, self.sweep) = Default::default();
        self.trigger(urgent, now);
    }

    /// The primary itself has changed in a way that calls for a pass.
    pub fn changed(&mut self, terminating: bool, now: Instant) {
        if let Some(current) = &mut self.current {
            current.changed = now;
            current.visit.failures = 0;
            current.terminating |= terminating;
            current.visit.wake(now, true);
        }
    }

    /// Something that a pass or a teardown reads has changed.
    pub fn trigger(&mut self, urgent: bool, now: Instant) {
        let ended = self.ended.front_mut().map(|(.., slot)| slot);
        for slot in ended.into_iter().chain(self.current.as_mut().map(|current| &mut current.visit)) {
            slot.wake(now, urgent);
        }
    }

    pub fn depart(&mut self, departure: Departure, now: Instant) {
        if let Some(Current { life, .. }) = self.current.take() {
            self.end(life, departure, now);
        }
    }

    /// Puts a life's end ahead of all but earlier ends.
    pub fn end(&mut self, life: L, departure: Departure, now: Instant) {
        self.ended.push_back((life, departure, Slot { due: Some(now), urgent: true, ..Slot::default() }));
    }

    pub fn request_section(&mut self, life: &L, now: Instant) {
        if let Some(current) = self.current.as_mut().filter(|current| current.life == *life) {
            current.section.wake(now, true);
        }
    }

    pub fn tend(&mut self, now: Instant) {
        if self.current.is_none() {
            self.tend.wake(now, true);
        }
    }

    /// Something is marked for this name. Each newcomer gets the whole grace, so it puts off an earlier sweep.
    pub fn suspect(&mut self, grace: Duration, newcomer: bool, now: Instant) {
        if self.current.is_none() && (newcomer || self.sweep.due.is_none()) {
            self.sweep.due = Some(later(now, grace));
        }
    }

    /// The job that comes first, when it is due, and whether it is urgent.
    pub fn next(&self, rules: &Rules) -> Option<(Job<L>, Instant, bool)> {
        if self.running {
            return None;
        }
        let offer = |job, slot: &Slot, earliest: Option<Instant>| {
            slot.due.map(|due| (job, earliest.map_or(due, |earliest| due.max(earliest)), slot.urgent))
        };
        if let Some((life, departure, slot)) = self.ended.front() {
            return offer(Job::End(life.clone(), *departure), slot, None);
        }
        let Some(current) = &self.current else {
            let offers = [offer(Job::Tend, &self.tend, None), offer(Job::Sweep, &self.sweep, None)];
            return offers.into_iter().flatten().min_by_key(|(_, due, _)| *due);
        };
        let life = || current.life.clone();
        if current.terminating {
            return offer(Job::Visit(life()), &current.visit, None);
        }
        let limit = rules.rate.filter(|(most, _)| current.passes.len() >= *most);
        let allowed = limit.zip(current.passes.front()).map(|((_, span), oldest)| later(*oldest, span));
        let ticks = current.clocks.iter().zip(&rules.timers).enumerate().map(|(timer, (clock, timing))| {
            let idle = (!timing.idle.is_zero()).then(|| later(current.changed, timing.idle));
            offer(Job::Tick(life(), timer), &clock.slot, idle)
        });
        let others =
            [offer(Job::Visit(life()), &current.visit, allowed), offer(Job::Section(life()), &current.section, None)];
        let (job, due, urgent) = others.into_iter().chain(ticks).flatten().min_by_key(|(_, due, _)| *due)?;
        Some((job, due, urgent || current.visit.urgent))
    }

    fn slot(&mut self, job: &Job<L>) -> Option<&mut Slot> {
        let current = self.current.as_mut();
        match job {
            Job::Visit(life) => current.filter(|now| now.life == *life).map(|now| &mut now.visit),
            Job::Section(life) => current.filter(|now| now.life == *life).map(|now| &mut now.section),
            Job::Tick(life, timer) => Some(&mut current.filter(|now| now.life == *life)?.clocks.get_mut(*timer)?.slot),
            Job::End(..) => self.ended.front_mut().map(|(.., slot)| slot),
            Job::Tend => Some(&mut self.tend),
            Job::Sweep => Some(&mut self.sweep),
        }
    }

    /// Starts the job that is due, if one is, and returns it with its attempt number.
    pub fn start(&mut self, rules: &Rules, now: Instant) -> Option<(Job<L>, u32)> {
        let (job, ..) = self.next(rules).filter(|(_, due, _)| *due <= now)?;
        let slot = self.slot(&job)?;
        (slot.due, slot.urgent) = (None, false);
        let attempt = slot.failures.saturating_add(1);
        if let (Job::Visit(_), Some(current), Some((most, _))) = (&job, &mut self.current, rules.rate) {
            current.passes.push_back(now);
            current.passes.drain(..current.passes.len().saturating_sub(most));
        }
        self.running = true;
        Some((job, attempt))
    }

    pub fn finish(&mut self, job: &Job<L>, done: Done, rules: &Rules, now: Instant) {
        self.running = false;
        let Done { result, timers, reconcile } = done;
        let Some(slot) = self.slot(job) else { return };
        match job {
            Job::End(..) if matches!(result, Ok(None) | Err(When::Never)) => drop(self.ended.pop_front()),
            Job::Sweep => slot.due = slot.due.max(slot.count(result, rules, now)),
            _ => slot.finish(result, rules, now),
        }
        let (Job::Visit(_) | Job::Tick(..), Some(current)) = (job, &mut self.current) else { return };
        if let (Job::Visit(_), Some(resync)) = (job, rules.resync) {
            current.visit.wake(later(now, resync.saturating_add(rules.environment.jitter(resync / 10))), false);
        }
        if reconcile {
            current.visit.wake(now, false);
        }
        match timers {
            Timers::Unchanged => {}
            Timers::Halt => current.clocks.clear(),
            Timers::Run(periods) => current.wind(job, periods, rules, now),
        }
    }
}

impl<L> Current<L> {
    fn wind(&mut self, job: &Job<L>, periods: Vec<Period>, rules: &Rules, now: Instant) {
        let date = rules.environment.now();
        for (timer, (period, timing)) in periods.into_iter().zip(&rules.timers).enumerate() {
            let first = |period: &Period| period.first(later(now, timing.initial_delay), now, date);
            let Some(clock) = self.clocks.get_mut(timer) else {
                let mut clock = Clock { period, slot: Slot::default(), beat: None, last: None };
                clock.set(first(&clock.period), timing, &rules.environment);
                self.clocks.push(clock);
                continue;
            };
            let is_new = std::mem::replace(&mut clock.period, period) != clock.period;
            if matches!(job, Job::Tick(_, ticked) if *ticked == timer) {
                let (asked, beat) = (clock.slot.due, clock.beat.map_or(now, |beat| beat.min(now)));
                clock.last = Some(now);
                clock.set(clock.period.next(beat, now, date), timing, &rules.environment);
                clock.slot.due = asked.into_iter().chain(clock.slot.due).min();
            } else if is_new || clock.slot.due.is_none() && matches!(job, Job::Visit(_)) {
                // A pass also revives a timer that a permanent error has stopped.
                let beat =
                    clock.last.map_or_else(|| first(&clock.period), |last| clock.period.next_after(last, now, date));
                clock.set(beat, timing, &rules.environment);
            }
        }
    }
}

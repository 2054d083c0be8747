//! What happens next for one name. This is a state machine without I/O.
//!
//! A lane owns the state of each primary that has borne its name, and runs one job at a time. The end of an earlier
//! primary comes before anything of its namesake.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    period::later,
    schedule::{Clock, Done, Rules, Slot, Timers, wind},
    state::{PrimaryState, Resident},
};
use crate::apply::Inbox;

/// How long a primary that has been dismissed is remembered. A watch that lags may still show it, or a dependent that
/// we made for it.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

/// What a watch's report of a departure means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    Deleted,
    Left,
    /// It is one or the other, and only the server can tell.
    Unclear,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum JobKind {
    /// A pass, or an attempt at teardown if the primary is terminating.
    Pass,
    Tick(usize),
    /// A daemon's stay in the lane.
    Section,
    /// Deals with a primary that has departed.
    End(Departure),
    /// Looks after a primary that we hold but do not reconcile.
    OutOfScope,
    Sweep,
    /// Drops the primary that is remembered. The lane does this itself.
    Forget,
}

pub(super) struct Job {
    pub kind: JobKind,
    pub attempt: u32,
    /// When it was due, if it is a tick.
    pub beat: Option<Instant>,
    /// The state that is lent to it. A sweep has none.
    pub state: Option<Box<PrimaryState>>,
}

/// A job that is waiting for its time.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub kind: JobKind,
    pub due: Instant,
    pub urgent: bool,
}

impl Offer {
    fn of(kind: JobKind, slot: &Slot, earliest: Option<Instant>) -> Option<Self> {
        slot.due.map(|due| Self { kind, due: earliest.map_or(due, |earliest| due.max(earliest)), urgent: slot.urgent })
    }

    fn first(offers: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        offers.into_iter().flatten().min_by_key(|offer| offer.due)
    }
}

/// The primary that is being reconciled.
struct Current {
    resident: Resident,
    pass: Slot,
    section: Slot,
    clocks: Vec<Clock>,
    terminating: bool,
    changed: Instant,
    /// When the last few passes began, if there is a rate limit.
    passes: VecDeque<Instant>,
}

struct Departed {
    resident: Resident,
    departure: Departure,
    slot: Slot,
}

struct Remembered {
    resident: Resident,
    until: Instant,
}

/// What a name needs while it has no current primary. Few names do, so it is kept apart, and dropped when one arrives.
#[derive(Default)]
struct Vacancy {
    /// The primaries that we hold and do not reconcile, oldest first. There are none while there is a current one.
    out_of_scope: VecDeque<Resident>,
    out_of_scope_slot: Slot,
    remembered: Option<Remembered>,
    sweep: Slot,
}

#[derive(Default)]
pub(super) struct Lane {
    departed: VecDeque<Departed>,
    current: Option<Current>,
    vacancy: Option<Box<Vacancy>>,
    running: bool,
}

impl Lane {
    pub fn current(&mut self) -> Option<&mut Resident> {
        self.current.as_mut().map(|current| &mut current.resident)
    }

    fn vacancy(&mut self) -> &mut Vacancy {
        self.vacancy.get_or_insert_default()
    }

    pub fn out_of_scope(&mut self, uid: &str) -> Option<&mut Resident> {
        self.vacancy.as_mut()?.out_of_scope.iter_mut().find(|resident| *resident.inbox.uid == *uid)
    }

    fn first_out_of_scope(&self) -> Option<&Resident> {
        self.vacancy.as_ref()?.out_of_scope.front()
    }

    pub fn residents(&mut self) -> impl Iterator<Item = &mut Resident> {
        let departed = self.departed.iter_mut().map(|departed| &mut departed.resident);
        let out_of_scope = self.vacancy.iter_mut().flat_map(|vacancy| &mut vacancy.out_of_scope);
        departed.chain(self.current.as_mut().map(|current| &mut current.resident)).chain(out_of_scope)
    }

    /// Whether a job is running, or a primary may still need one.
    pub fn is_busy(&self) -> bool {
        self.running || self.current.is_some() || !self.departed.is_empty() || self.first_out_of_scope().is_some()
    }

    /// Whether its last pass, or its last attempt at a teardown or a sweep, has failed.
    pub fn is_failing(&self) -> bool {
        let (end, pass) = (self.departed.front().map(|it| &it.slot), self.current.as_ref().map(|it| &it.pass));
        let others = self.vacancy.iter().flat_map(|it| [&it.out_of_scope_slot, &it.sweep]);
        others.chain(end).chain(pass).any(|slot| slot.failures > 0)
    }

    /// Whether something has happened that calls for a pass which has not begun.
    pub fn has_pass_due(&self, now: Instant) -> bool {
        self.current.as_ref().and_then(|current| current.pass.due).is_some_and(|due| due <= now)
    }

    pub fn is_empty(&self) -> bool {
        !self.is_busy() && self.vacancy.as_ref().is_none_or(|it| it.remembered.is_none() && it.sweep.due.is_none())
    }

    /// A primary is to be reconciled from now on. Any other of its name must have been deleted or have left.
    pub fn arrive(&mut self, mut state: Box<PrimaryState>, urgent: bool, now: Instant) {
        let Vacancy { out_of_scope, remembered, .. } = self.vacancy.take().map(|it| *it).unwrap_or_default();
        let others = out_of_scope.iter().chain(remembered.as_ref().map(|remembered| &remembered.resident));
        for earlier in self.residents().map(|resident| &*resident).chain(others).filter_map(Resident::state) {
            state.inherit(earlier);
        }
        self.depart(Departure::Unclear, now);
        for resident in out_of_scope {
            if resident.inbox.uid != state.inbox.uid {
                self.departed.push_back(Departed { resident, departure: Departure::Unclear, slot: Slot::urgent(now) });
            }
        }
        self.current = Some(Current {
            resident: Resident::new(state),
            pass: Slot::default(),
            section: Slot::default(),
            clocks: Vec::new(),
            terminating: false,
            changed: now,
            passes: VecDeque::new(),
        });
        self.trigger(urgent, now);
    }

    /// The primary itself has changed in a way that calls for a pass.
    pub fn changed(&mut self, terminating: bool, now: Instant) {
        if let Some(current) = &mut self.current {
            current.changed = now;
            current.pass.failures = 0;
            current.terminating |= terminating;
            current.pass.wake(now, true);
        }
    }

    /// Something that a pass or a teardown reads has changed.
    pub fn trigger(&mut self, urgent: bool, now: Instant) {
        let end = self.departed.front_mut().map(|departed| &mut departed.slot);
        for slot in end.into_iter().chain(self.current.as_mut().map(|current| &mut current.pass)) {
            slot.wake(now, urgent);
        }
    }

    pub fn depart(&mut self, departure: Departure, now: Instant) {
        if let Some(Current { resident, .. }) = self.current.take() {
            self.departed.push_back(Departed { resident, departure, slot: Slot::urgent(now) });
        }
    }

    /// Disowns what was heard of `uid` before the cluster went back in time, but for a primary that is being reconciled.
    pub fn rewind(&mut self, uid: &str, now: Instant) {
        let is_it = |resident: &Resident| *resident.inbox.uid == *uid;
        if let Some(vacancy) = &mut self.vacancy {
            vacancy.remembered.take_if(|remembered| is_it(&remembered.resident));
            if vacancy.out_of_scope.iter().any(is_it) {
                vacancy.out_of_scope.retain(|resident| !is_it(resident));
                // The slot may have been waiting for this one.
                vacancy.out_of_scope_slot = Slot::default();
                self.wake_out_of_scope(now);
            }
        }
        for Departed { resident, slot, .. } in self.departed.iter_mut().filter(|departed| is_it(&departed.resident)) {
            resident.inbox.set_rewound();
            slot.wake(now, true);
        }
    }

    /// Whether the primary of this uid is known to have been deleted.
    pub fn has_lost(&mut self, uid: &str) -> bool {
        let is_lost = |resident: &Resident| *resident.inbox.uid == *uid && resident.inbox.is_gone();
        let awaits_its_end = |it: &Departed| *it.resident.inbox.uid == *uid && it.departure == Departure::Deleted;
        self.departed.iter().any(awaits_its_end)
            || self.vacancy.iter().flat_map(|vacancy| &vacancy.remembered).any(|it| is_lost(&it.resident))
            || self.residents().any(|resident| is_lost(resident))
    }

    /// Makes every job due that is waiting out its backoff.
    pub fn hasten_retries(&mut self, now: Instant) {
        let end = self.departed.front_mut().map(|departed| &mut departed.slot);
        let pass = self.current.as_mut().map(|current| &mut current.pass);
        let others = self.vacancy.iter_mut().flat_map(|it| [&mut it.out_of_scope_slot, &mut it.sweep]);
        for slot in others.chain(end).chain(pass) {
            slot.hasten_retry(now);
        }
    }

    pub fn request_section(&mut self, inbox: &Arc<Inbox>, now: Instant) {
        if let Some(current) = self.current.as_mut().filter(|current| Arc::ptr_eq(&current.resident.inbox, inbox)) {
            current.section.wake(now, true);
        }
    }

    /// Takes in a primary that we hold and do not reconcile, unless the lane has it or reconciles a namesake.
    pub fn hold_out_of_scope(&mut self, state: Box<PrimaryState>, now: Instant) {
        let uid = &state.inbox.uid;
        self.recall(|remembered| remembered.inbox.uid == *uid);
        let known = self.residents().map(|it| it.inbox.clone()).find(|inbox| inbox.uid == *uid && !inbox.is_rewound());
        match known {
            Some(inbox) => inbox.note_finalizers(&state.inbox.latest()),
            None if self.current.is_none() => self.vacancy().out_of_scope.push_back(Resident::new(state)),
            None => {}
        }
        self.wake_out_of_scope(now);
    }

    /// Takes the remembered primary back among those that are out of scope, if it `is_needed`.
    pub fn recall(&mut self, is_needed: impl FnOnce(&PrimaryState) -> bool) {
        if let Some(vacancy) = &mut self.vacancy
            && let Some(remembered) = vacancy.remembered.take_if(|it| it.resident.state().is_some_and(is_needed))
        {
            vacancy.out_of_scope.push_front(remembered.resident);
        }
    }

    pub fn wake_out_of_scope(&mut self, now: Instant) {
        if self.first_out_of_scope().is_some() {
            self.vacancy().out_of_scope_slot.wake(now, true);
        }
    }

    /// Something is marked for this name, which we do not reconcile. An object that is a `newcomer` puts off an earlier
    /// sweep, so that no object is swept before it has been there for the whole of `grace`.
    pub fn suspect(&mut self, grace: Duration, newcomer: bool, now: Instant) {
        if self.current.is_none() && (newcomer || self.vacancy().sweep.due.is_none()) {
            self.vacancy().sweep.put_off(later(now, grace));
        }
    }

    /// The job that comes first.
    pub fn next(&self, rules: &Rules) -> Option<Offer> {
        if self.running {
            return None;
        }
        if let Some(departed) = self.departed.front() {
            return Offer::of(JobKind::End(departed.departure), &departed.slot, None);
        }
        let Some(current) = &self.current else {
            let Vacancy { out_of_scope_slot, sweep, remembered, .. } = self.vacancy.as_deref()?;
            return Offer::first([
                Offer::of(JobKind::OutOfScope, out_of_scope_slot, None),
                Offer::of(JobKind::Sweep, sweep, None),
                remembered.as_ref().map(|it| Offer { kind: JobKind::Forget, due: it.until, urgent: false }),
            ]);
        };
        if current.terminating {
            return Offer::of(JobKind::Pass, &current.pass, None);
        }
        let limit = rules.rate.filter(|rate| current.passes.len() >= rate.passes);
        let allowed = limit.zip(current.passes.front()).map(|(rate, oldest)| later(*oldest, rate.span));
        let ticks = current.clocks.iter().zip(&rules.timers).enumerate().map(|(timer, (clock, timing))| {
            let idle = (!timing.idle.is_zero()).then(|| later(current.changed, timing.idle));
            Offer::of(JobKind::Tick(timer), &clock.slot, idle)
        });
        let others =
            [Offer::of(JobKind::Pass, &current.pass, allowed), Offer::of(JobKind::Section, &current.section, None)];
        let first = Offer::first(others.into_iter().chain(ticks))?;
        Some(Offer { urgent: first.urgent || current.pass.urgent, ..first })
    }

    /// Starts the job that is due, if one is, and lends it its primary's state.
    pub fn start(&mut self, rules: &Rules, now: Instant) -> Option<Job> {
        let kind = self.next(rules).filter(|offer| offer.due <= now)?.kind;
        let mut beat = None;
        let (slot, resident) = match kind {
            JobKind::Forget => {
                self.vacancy().remembered = None;
                return None;
            }
            JobKind::Sweep => (&mut self.vacancy().sweep, None),
            JobKind::OutOfScope => {
                self.vacancy.as_mut().map(|it| (&mut it.out_of_scope_slot, it.out_of_scope.front_mut()))?
            }
            JobKind::End(_) => self.departed.front_mut().map(|it| (&mut it.slot, Some(&mut it.resident)))?,
            JobKind::Section => self.current.as_mut().map(|it| (&mut it.section, Some(&mut it.resident)))?,
            JobKind::Tick(timer) => {
                let current = self.current.as_mut()?;
                let clock = current.clocks.get_mut(timer)?;
                beat = clock.beat;
                (&mut clock.slot, Some(&mut current.resident))
            }
            JobKind::Pass => self.current.as_mut().map(|it| (&mut it.pass, Some(&mut it.resident)))?,
        };
        let job = Job { kind, attempt: slot.start(rules, now)?, beat, state: resident.and_then(Resident::lend) };
        if let (JobKind::Pass, Some(rate), Some(current)) = (kind, rules.rate, &mut self.current) {
            current.passes.push_back(now);
            current.passes.drain(..current.passes.len().saturating_sub(rate.passes));
        }
        self.running = true;
        Some(job)
    }

    /// Takes the state back, and schedules what the job has asked for unless its primary has moved on meanwhile.
    pub fn finish(&mut self, job: Job, done: Done, rules: &Rules, now: Instant) {
        self.running = false;
        let Some(state) = job.state else {
            // A newcomer that came meanwhile keeps its whole grace.
            let sweep = &mut self.vacancy().sweep;
            let newcomer = sweep.due.take();
            sweep.finish(&done, rules, now);
            return newcomer.into_iter().for_each(|due| sweep.put_off(due));
        };
        let inbox = state.inbox.clone();
        let is_its = |resident: &Resident| Arc::ptr_eq(&resident.inbox, &inbox);
        self.residents().for_each(|resident| resident.inherit(&state));
        if let Some(resident) = self.residents().find(|resident| is_its(resident)) {
            resident.take_back(state);
        }
        match job.kind {
            JobKind::End(_) => self.finish_end(&done, rules, now),
            JobKind::OutOfScope if self.first_out_of_scope().is_some_and(is_its) => {
                self.finish_out_of_scope(&done, rules, now)
            }
            kind => {
                if let Some(current) = self.current.as_mut().filter(|current| is_its(&current.resident)) {
                    current.finish(kind, done, rules, now);
                }
            }
        }
    }

    fn finish_end(&mut self, done: &Done, rules: &Rules, now: Instant) {
        let Some(Departed { resident, .. }) = self.departed.pop_front_if(|_| done.next.is_final()) else {
            return self.departed.front_mut().into_iter().for_each(|it| it.slot.finish(done, rules, now));
        };
        let has_come_back = self.residents().any(|other| other.inbox.uid == resident.inbox.uid);
        let may_be_held = resident.inbox.was_held() && !resident.inbox.is_gone() && !resident.inbox.is_rewound();
        if may_be_held && self.current.is_none() && !has_come_back {
            self.vacancy().out_of_scope.push_back(resident);
            self.wake_out_of_scope(now);
        }
    }

    fn finish_out_of_scope(&mut self, done: &Done, rules: &Rules, now: Instant) {
        let Vacancy { out_of_scope, out_of_scope_slot, remembered, .. } = self.vacancy();
        out_of_scope_slot.finish(done, rules, now);
        // A trigger that came during the job may be news to it, so it is dismissed only once none has.
        if done.dismiss && out_of_scope_slot.due.is_none() {
            let until = later(now, REMEMBERED_FOR);
            *remembered = out_of_scope.pop_front().map(|resident| Remembered { resident, until });
            self.wake_out_of_scope(now);
        }
    }
}

impl Current {
    fn finish(&mut self, kind: JobKind, done: Done, rules: &Rules, now: Instant) {
        let mut ticked = None;
        match kind {
            JobKind::Tick(timer) => {
                ticked = Some(timer);
                self.clocks.get_mut(timer).into_iter().for_each(|clock| clock.slot.finish(&done, rules, now));
            }
            JobKind::Pass => {
                self.pass.finish(&done, rules, now);
                done.at_latest.into_iter().for_each(|delay| self.pass.wake_by(later(now, delay)));
                if let Some(resync) = rules.resync {
                    self.pass.wake_by(later(now, resync.saturating_add(rules.environment.jitter(resync / 10))));
                }
            }
            _ => self.section.finish(&done, rules, now),
        }
        if done.reconcile {
            self.pass.wake(now, false);
        }
        match done.timers {
            Timers::Unchanged => {}
            Timers::Halt => self.clocks.clear(),
            Timers::Run(periods) => wind(&mut self.clocks, ticked, periods, rules, now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{object::Key, runtime::state::Phase};

    /// Only so does a restore that brings it back keep that end from tearing it down.
    #[test]
    fn a_deleted_primary_is_known_to_be_lost_before_its_end_has_run() {
        for (departure, is_lost) in [(Departure::Deleted, true), (Departure::Left, false), (Departure::Unclear, false)]
        {
            let (mut lane, now) = (Lane::default(), Instant::now());
            lane.arrive(PrimaryState::new(Inbox::for_test(&Key::named("a"), "uid"), Phase::Active), true, now);
            lane.depart(departure, now);
            assert_eq!((lane.has_lost("uid"), lane.has_lost("other")), (is_lost, false));
        }
    }
}

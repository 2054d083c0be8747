//! Declaring timers, and polls per primary, which are timers that ask for a pass.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    marker::PhantomData,
    time::Duration,
};

use super::{
    builders::Setup,
    handler::{Handler, hook, test},
    outcome::Outcome,
    reconciler::Reconciler,
};
use crate::{
    apply::Hook,
    runtime::{Effects, Period, TimerSpec, Timing},
};

/// A timer that has just been declared. Its methods set its options.
pub struct Timer<'a, R>(&'a mut TimerSpec, PhantomData<fn(R)>);

impl<R: Reconciler> Setup<R> {
    /// Ticks for each primary, in its lane and on its freshest state.
    ///
    /// The first tick follows the first successful pass in this process. None comes while the primary is paused, or
    /// once its deletion has begun. A timer adds no finalizer.
    #[track_caller]
    pub fn timer(&mut self, name: &str, period: Period, tick: impl Handler<R, Outcome<R::Primary>>) -> Timer<'_, R> {
        self.add_timer(name, period, hook(tick, |outcome| Ok(outcome.0)))
    }

    /// Asks `poll` about each primary, and starts a pass on its first answer and whenever the answer changes.
    #[track_caller]
    pub fn poll_each<V: Hash + 'static>(
        &mut self,
        name: &str,
        period: Period,
        poll: impl Handler<R, V>,
    ) -> Timer<'_, R> {
        let tick = hook(poll, |value| Ok(Effects { polled: Some(hash_of(&value)), ..Effects::default() }));
        self.add_timer(name, period, tick)
    }

    #[track_caller]
    fn add_timer(&mut self, name: &str, period: Period, tick: Hook<Effects>) -> Timer<'_, R> {
        if self.settings.timers.iter().any(|timer| timer.name == name) {
            self.mistake(&format!("the timer {name:?} is already declared"));
        }
        let (name, timing) = (name.to_owned(), Timing::default());
        let timer =
            TimerSpec { name, timing, period, period_from: None, guard: None, tick, catch_up: None, condition: None };
        Timer(self.settings.timers.push_mut(timer), PhantomData)
    }
}

pub(super) fn hash_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<R: Reconciler> Timer<'_, R> {
    /// Waits this long before the first tick.
    pub fn initial_delay(self, delay: Duration) -> Self {
        self.0.timing.initial_delay = delay;
        self
    }

    /// Delays each tick by a random time of at most this.
    pub fn jitter(self, most: Duration) -> Self {
        self.0.timing.jitter = most;
        self
    }

    /// Ticks only when no change to the primary has triggered a pass for this long.
    pub fn idle(self, quiet: Duration) -> Self {
        self.0.timing.idle = quiet;
        self
    }

    /// Makes the schedule outlive the process. Of the ticks that fell due while none ran, or that have failed, the latest
    /// is made up for, unless it is more than `deadline` late.
    ///
    /// A tick is recorded on the primary once it has succeeded. After a crash before that it comes again, with the same
    /// [`Context::due`](crate::Context::due). An interval is a fixed rate whose first tick comes after one interval. Such
    /// a timer ticks while passes fail too, and ignores `Outcome::again_after`.
    pub fn catch_up(self, deadline: Duration) -> Self {
        self.0.catch_up = Some(deadline);
        self
    }

    /// Keeps a condition of this name in the status: true after a tick has succeeded, and false with the error after one
    /// has failed.
    pub fn condition(self, name: &str) -> Self {
        self.0.condition = Some(name.into());
        self
    }

    /// Asked before every tick. If it says no, that tick is skipped in silence, and the next is asked again.
    pub fn guard(self, allows: impl Fn(&R, &R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.0.guard = Some(test(move |reconciler, primary| Ok(allows(reconciler, primary))));
        self
    }

    /// Takes the period from the primary, after each pass and each tick. With `None` the declared one holds.
    pub fn period_from(
        self,
        period: impl Fn(&R, &R::Primary) -> anyhow::Result<Option<Period>> + Send + Sync + 'static,
    ) -> Self {
        self.0.period_from = Some(test(period));
        self
    }
}

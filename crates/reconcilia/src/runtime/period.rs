//! When a timer ticks.

mod cron;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use croner::Cron;
use jiff::{Timestamp, tz::TimeZone};
use tokio::time::Instant;

use self::cron::Schedule;

/// The rhythm of a timer.
#[derive(Debug, Clone, PartialEq)]
pub struct Period(Rhythm);

#[derive(Debug, Clone, PartialEq)]
enum Rhythm {
    FromEnd(Duration),
    FromStart(Duration),
    /// A fixed rate whose first tick comes after one interval, as `@every` has it.
    AfterEach(Duration),
    Cron(Arc<(Cron, TimeZone)>),
    Never,
}

const SHORTEST: Duration = Duration::from_millis(1);

impl Period {
    /// A pause of this length from the end of one tick to the start of the next.
    pub fn every(interval: Duration) -> Self {
        Self(Rhythm::FromEnd(interval.max(SHORTEST)))
    }

    /// Ticks that start this far apart. Those that are missed are skipped.
    pub fn fixed_rate(interval: Duration) -> Self {
        Self(Rhythm::FromStart(interval.max(SHORTEST)))
    }

    /// A schedule as a CronJob has it, in a time zone such as `Europe/Paris` or `UTC`, which a `TZ=` prefix overrides.
    ///
    /// It may also have six fields, with seconds first, and `L`, `W`, `#` and `7` for Sunday. One that matches no date
    /// never ticks.
    ///
    /// When the clocks change, a schedule with one time of day still ticks once on that day, where a CronJob would
    /// run twice or not at all. Any other schedule skips the missing times and repeats the repeated ones.
    pub fn cron(schedule: &str, time_zone: &str) -> anyhow::Result<Self> {
        let (own_zone, rest) = cron::split_zone(schedule);
        let parsed = cron::parse(rest).with_context(|| format!("{schedule:?} is not a cron schedule"))?;
        let zone = own_zone.unwrap_or(time_zone);
        let zone = TimeZone::get(zone).with_context(|| format!("{zone:?} is not a known time zone"))?;
        Ok(Self(match parsed {
            Schedule::Calendar(cron) => Rhythm::Cron(Arc::new((*cron, zone))),
            Schedule::Every(interval) => Rhythm::AfterEach(interval),
            Schedule::Never => Rhythm::Never,
        }))
    }

    /// The first tick at or after `start`. Here and below, `date` is what the calendar says at `now`.
    pub(super) fn first(&self, start: Instant, now: Instant, date: Timestamp) -> Option<Instant> {
        match &self.0 {
            Rhythm::Cron(cron) => Some(later(now, cron_wait(cron, date, start - now)?)),
            Rhythm::AfterEach(interval) => Some(later(now, *interval).max(start)),
            Rhythm::FromEnd(_) | Rhythm::FromStart(_) => Some(start),
            Rhythm::Never => None,
        }
    }

    /// The tick after one that ended at `last`, under a period that was not in force then.
    pub(super) fn next_after(&self, last: Instant, now: Instant, date: Timestamp) -> Option<Instant> {
        let from = if matches!(self.0, Rhythm::Cron(_)) { now } else { last };
        self.next(from, from, date).map(|next| next.max(now))
    }

    /// The tick after one that was `due` and has ended `now`.
    pub(super) fn next(&self, due: Instant, now: Instant, date: Timestamp) -> Option<Instant> {
        Some(match &self.0 {
            Rhythm::FromEnd(interval) => later(now, *interval),
            Rhythm::FromStart(interval) | Rhythm::AfterEach(interval) => {
                let into_slot = (now - due).as_nanos() % interval.as_nanos();
                later(now, interval.saturating_sub(Duration::from_nanos(into_slot as u64)))
            }
            // The two clocks drift. The margin keeps a tick that came a moment early from coming twice.
            Rhythm::Cron(cron) => later(now, cron_wait(cron, date, Duration::from_millis(250))?),
            Rhythm::Never => return None,
        })
    }
}

fn cron_wait((cron, zone): &(Cron, TimeZone), now: Timestamp, least: Duration) -> Option<Duration> {
    let from = now.checked_add(least).ok()?.to_zoned(zone.clone());
    let next = cron.find_next_occurrence(&from, false).ok()?;
    next.timestamp().duration_since(now).try_into().ok()
}

/// Adds a delay that may come from an object, and so may be absurd.
pub(super) fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 86_400))
}

#[cfg(test)]
mod tests;

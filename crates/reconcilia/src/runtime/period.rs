//! When a timer ticks.

mod cron;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use croner::Cron;
use jiff::{SignedDuration, Timestamp, Unit, tz::TimeZone};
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
    /// The one tick that a timer which outlives the process has coming.
    At(Timestamp),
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

    /// No tick at all, for a timer that takes its period from the primary.
    pub fn never() -> Self {
        Self(Rhythm::Never)
    }

    pub(super) fn at(date: Timestamp) -> Self {
        Self(Rhythm::At(date))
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
        // An operator's image may have no database of time zones.
        let found = if matches!(zone, "UTC" | "Etc/UTC") { Ok(TimeZone::UTC) } else { TimeZone::get(zone) };
        let zone = found.with_context(|| format!("{zone:?} is not a known time zone"))?;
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
            Rhythm::At(_) => self.next(now, now, date).max(Some(start)),
            Rhythm::Never => None,
        }
    }

    /// The tick after one that ended at `last`, under a period that was not in force then.
    pub(super) fn next_after(&self, last: Instant, now: Instant, date: Timestamp) -> Option<Instant> {
        let from = if matches!(self.0, Rhythm::Cron(_) | Rhythm::At(_)) { now } else { last };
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
            Rhythm::At(at) => later(now, at.duration_since(date).try_into().unwrap_or_default()),
            Rhythm::Never => return None,
        })
    }

    /// The date of a tick that was due `ago`.
    pub(super) fn date_due(&self, ago: Duration, date: Timestamp) -> Timestamp {
        let due = date.checked_sub(ago).unwrap_or(date);
        if matches!(self.0, Rhythm::Cron(_)) { due.round(Unit::Second).unwrap_or(due) } else { due }
    }

    /// The first date of a tick after `date`. Here and below, an interval counts from `origin`.
    pub(super) fn date_after(&self, origin: Timestamp, date: Timestamp) -> Option<Timestamp> {
        match &self.0 {
            Rhythm::FromEnd(interval) | Rhythm::FromStart(interval) | Rhythm::AfterEach(interval) => {
                let interval = i128::try_from(interval.as_nanos()).ok()?;
                let count = date.duration_since(origin).as_nanos().div_euclid(interval) + 1;
                let since = SignedDuration::try_from_nanos_i128(count.checked_mul(interval)?)?;
                origin.checked_add(since).ok()
            }
            Rhythm::Cron(cron) => {
                let second = Timestamp::from_second(date.as_second()).ok()?;
                second.checked_add(cron_wait(cron, second, Duration::ZERO)?).ok()
            }
            Rhythm::At(_) | Rhythm::Never => None,
        }
    }

    /// The latest tick after `origin` that is due by `now`, unless it is more than `deadline` late.
    pub(super) fn latest_date(&self, origin: Timestamp, now: Timestamp, deadline: Duration) -> Option<Timestamp> {
        let earliest = now.checked_sub(deadline).map_or(origin, |earliest| earliest.max(origin));
        let next = |date| self.date_after(origin, date).filter(|next| *next <= now && *next > date);
        // Looking back twice as far each time keeps a long gap from being walked tick by tick.
        let lookbacks = (0..64).map(|doublings| now.checked_sub(Duration::from_millis(1 << doublings)).ok());
        let starts = lookbacks.map_while(|start| start.filter(|start| *start > earliest)).chain([earliest]);
        std::iter::successors(starts.filter_map(next).next(), |&date| next(date)).last()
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

//! When a timer ticks.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use croner::Cron;
use jiff::{Timestamp, tz::TimeZone};
use tokio::time::Instant;

/// The rhythm of a timer.
#[derive(Debug, Clone, PartialEq)]
pub struct Period(Rhythm);

#[derive(Debug, Clone, PartialEq)]
enum Rhythm {
    FromEnd(Duration),
    FromStart(Duration),
    Cron(Arc<(Cron, TimeZone)>),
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

    /// A cron schedule, of five fields or of six with seconds first, in a time zone such as `Europe/Paris` or `UTC`.
    pub fn cron(schedule: &str, time_zone: &str) -> anyhow::Result<Self> {
        let cron = schedule.parse().with_context(|| format!("{schedule:?} is not a cron schedule"))?;
        let zone = TimeZone::get(time_zone).with_context(|| format!("{time_zone:?} is not a known time zone"))?;
        Ok(Self(Rhythm::Cron(Arc::new((cron, zone)))))
    }

    /// The first tick at or after `start`. Here and below, `date` is what the calendar says at `now`.
    pub(super) fn first(&self, start: Instant, now: Instant, date: Timestamp) -> Option<Instant> {
        match &self.0 {
            Rhythm::Cron(cron) => Some(later(now, cron_wait(cron, date, start - now)?)),
            _ => Some(start),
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
            Rhythm::FromStart(interval) => {
                let into_slot = (now - due).as_nanos() % interval.as_nanos();
                later(now, interval.saturating_sub(Duration::from_nanos(into_slot as u64)))
            }
            // The two clocks drift. The margin keeps a tick that came a moment early from coming twice.
            Rhythm::Cron(cron) => later(now, cron_wait(cron, date, Duration::from_millis(250))?),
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
mod tests {
    use super::*;

    const DATE: Timestamp = Timestamp::UNIX_EPOCH;
    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_fixed_rate_skips_missed_ticks_and_keeps_its_beat() {
        let due = Instant::now();
        assert_eq!(Period::fixed_rate(10 * SECOND).next(due, due + 3 * SECOND, DATE), Some(due + 10 * SECOND));
        assert_eq!(Period::fixed_rate(10 * SECOND).next(due, due + 34 * SECOND, DATE), Some(due + 40 * SECOND));
        assert_eq!(Period::every(10 * SECOND).next(due, due + 34 * SECOND, DATE), Some(due + 44 * SECOND));
        assert!(Period::every(Duration::MAX).next(due, due, DATE).is_some());
    }

    #[test]
    fn a_cron_schedule_follows_its_zone_across_a_change_of_clocks() {
        let Period(Rhythm::Cron(cron)) = Period::cron("0 9 * * *", "Europe/Paris").unwrap() else { panic!() };
        let saturday_at_nine: Timestamp = "2026-03-28T08:00:00.5Z".parse().unwrap();
        let wait = cron_wait(&cron, saturday_at_nine, Duration::ZERO).unwrap();
        assert_eq!(saturday_at_nine + wait, "2026-03-29T07:00:00Z".parse().unwrap());
    }

    #[test]
    fn a_bad_schedule_or_zone_is_named() {
        assert!(Period::cron("61 * * * *", "UTC").unwrap_err().to_string().contains("61 * * * *"));
        assert!(Period::cron("* * * * *", "Mars/Olympus").unwrap_err().to_string().contains("Mars/Olympus"));
    }
}

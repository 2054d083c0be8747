//! Simulated time.

use jiff::{SignedDuration, Timestamp};

/// Milliseconds, or the moment that many after the world began. tokio's timers have no finer grain.
pub type Millis = u64;

pub(crate) const SECOND: Millis = 1000;

/// What the clocks show at `now`.
pub(crate) fn date(now: Millis) -> Timestamp {
    Timestamp::constant(1_800_000_000, 0) + SignedDuration::from_millis(now.cast_signed())
}

pub(crate) fn seconds(span: Millis) -> String {
    format!("{}.{:03} s", span / SECOND, span % SECOND)
}

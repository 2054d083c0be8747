//! How one watch is doing, and so whether what it has shown may be relied on.

use std::time::Duration;

use tokio::time::Instant;

use super::timeline::{Past, Rewinds};

/// How long all jobs wait for a list that makes no progress. After that only those wait that need it.
const PATIENCE: Duration = Duration::from_secs(3);

/// Counts the times that all watches were made to list again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(super) u64);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Health {
    /// When a list was last read to its end, or the server last said that there can be nothing to list.
    pub listed_in: Option<Epoch>,
    /// The cluster's count at the start of that list.
    pub rewinds: Rewinds,
    pub absence: Option<Absence>,
    pub activity: Activity,
    /// Whether the server has ever accepted the watch. Some kinds can only be listed.
    pub was_accepted: bool,
}

/// Why there can be nothing to list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Absence {
    Kind,
    Namespace,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Activity {
    /// A list is due or under way, and has last made progress then.
    Listing(Instant),
    Watching,
    /// The try that began then has failed.
    Failing {
        problem: String,
        tried_at: Instant,
    },
}

/// What a job may make of a watch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sight<'a> {
    /// It shows the cluster as it is, but for the usual lag.
    Current,
    /// It is likely to be current in a moment.
    Awaited,
    /// It has not failed, but it takes too long to hold up a job that may not need it.
    Overdue,
    Failing(&'a str),
}

impl Health {
    pub fn new(past: Past) -> Self {
        Self {
            listed_in: None,
            rewinds: past.rewinds,
            absence: None,
            activity: Activity::Listing(Instant::now()),
            was_accepted: false,
        }
    }

    pub fn problem(&self) -> Option<&str> {
        if let Activity::Failing { problem, .. } = &self.activity { Some(problem) } else { None }
    }

    pub fn sight(&self, past: Past) -> Sight<'_> {
        let awaited = |since: Instant| if since.elapsed() < PATIENCE { Sight::Awaited } else { Sight::Overdue };
        match &self.activity {
            Activity::Listing(since) => awaited(*since),
            // After an outage the watches come back one by one. The failures of the others are then no longer news.
            Activity::Failing { problem, tried_at } if self.absence.is_none() => {
                match past.recovered_at.filter(|at| at > tried_at).map(awaited) {
                    Some(Sight::Awaited) => Sight::Awaited,
                    _ => Sight::Failing(problem),
                }
            }
            _ if self.rewinds != past.rewinds => Sight::Awaited,
            _ => Sight::Current,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_in_doubt_for_a_moment_after_another_watch_has_recovered() {
        let (mut past, activity) =
            (Past::default(), Activity::Failing { problem: "no".into(), tried_at: Instant::now() });
        let health = Health { activity, ..Health::new(past) };
        assert_eq!(health.sight(past), Sight::Failing("no"));
        tokio::time::advance(PATIENCE).await;
        past.recovered_at = Some(Instant::now());
        assert_eq!(health.sight(past), Sight::Awaited);
        tokio::time::advance(PATIENCE).await;
        assert_eq!(health.sight(past), Sight::Failing("no"));
    }
}

//! What the watches of one cluster tell each other: that it has gone back in time, and that it answers again.
//!
//! A restore of etcd is silent. It shows only in an answer that is older than something we already knew.

use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;

use crate::{object::Object, signal::Signal};

/// How often a cluster has gone back in time. What was learnt under another count says nothing about the present.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rewinds(u64);

#[derive(Clone, Copy, Default)]
pub(super) struct Past {
    pub rewinds: Rewinds,
    /// When a watch that had been failing last worked again.
    pub recovered_at: Option<Instant>,
}

pub(super) struct Timeline {
    past: Signal<Past>,
    pub health_changed: Signal,
    restores: Counter,
}

impl Timeline {
    pub fn new(health_changed: Signal, restores: Counter) -> Self {
        Self { past: Signal::default(), health_changed, restores }
    }

    pub fn past(&self) -> Past {
        self.past.get()
    }

    /// Makes every cache of the cluster suspect, unless that has happened since the count was `from`.
    pub fn rewind(&self, from: Rewinds, evidence: impl std::fmt::Display) {
        let is_news = self.past.change(|past| {
            let is_news = past.rewinds == from;
            past.rewinds.0 += u64::from(is_news);
            is_news
        });
        if is_news {
            tracing::warn!("the cluster has gone back in time, as after a restore of etcd: {evidence}; listing again");
            self.restores.inc();
            self.health_changed.raise();
        }
    }

    pub fn note_recovery(&self) {
        self.past.change(|past| past.recovered_at = Some(Instant::now()));
    }

    pub async fn until(&self, test: impl Fn(&Past) -> bool) {
        let mut changes = self.past.changes();
        while !test(&self.past()) {
            changes.next().await;
        }
    }
}

/// Whether `answer` cannot follow on `known`, which we had before we asked.
pub(super) fn goes_back(known: &Object, answer: &Object) -> bool {
    let has_lower_generation = answer.generation.zip(known.generation).is_some_and(|(answer, known)| answer < known);
    known.uid == answer.uid
        && answer.version != 0
        && (answer.version < known.version || has_lower_generation || known.deleting && !answer.deleting)
}

//! Events: rate-limited, and sent off the pass's path.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Event;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::Instant};

use super::{conditions::timestamp, shared::Shared};
use crate::{
    cluster::{Permit, Write},
    failure::shorten,
    json::digest,
    object::{Key, Kind, Object},
};

/// A primary gets this many Events at once, and one more each `REFILL`.
const BURST: u32 = 5;
const REFILL: Duration = Duration::from_secs(60);
/// The same message is not sent again for this long.
const REPEAT: Duration = Duration::from_secs(600);
/// The pause between any two Events of one operator.
const SPACING: Duration = Duration::from_millis(100);

/// The type of an Event.
#[derive(Clone, Copy, serde::Serialize)]
pub(crate) enum Severity {
    Normal,
    Warning,
}

/// Each has an allowance of its own, so that an author's Events cannot crowd out a failure.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Runtime,
    Author,
}

pub(super) struct EventRecorder {
    shared: Arc<Shared>,
    kind: Kind,
    /// The allowance of each primary that has lately had an Event, by uid. No other lock is taken under this one.
    allowances: Mutex<BTreeMap<(Box<str>, Source), Allowance>>,
    sender: mpsc::Sender<(Key, Value)>,
    /// This is held by the one task that publishes.
    outbox: tokio::sync::Mutex<mpsc::Receiver<(Key, Value)>>,
}

/// How many Events one primary may still get.
#[derive(Default)]
struct Allowance {
    /// The digest and the time of each that may not be repeated yet.
    recent: Vec<(String, Instant)>,
    /// When the allowance will be whole again.
    whole_at: Option<Instant>,
}

impl Allowance {
    fn spend(&mut self, message: &str, now: Instant) -> bool {
        self.recent.retain(|(_, at)| now < *at + REPEAT);
        let (digest, whole_at) = (digest(message.as_bytes()), self.whole_at.map_or(now, |whole_at| whole_at.max(now)));
        if self.recent.iter().any(|(other, _)| *other == digest) || whole_at > now + REFILL * (BURST - 1) {
            return false;
        }
        self.recent.push((digest, now));
        self.whole_at = Some(whole_at + REFILL);
        true
    }

    /// The allowance is whole again before the last Event may be repeated.
    fn holds_back(&self, now: Instant) -> bool {
        self.recent.last().is_some_and(|(_, at)| now < *at + REPEAT)
    }
}

impl EventRecorder {
    pub fn new(shared: &Arc<Shared>, kind: &Kind) -> Self {
        let (sender, outbox) = mpsc::channel(256);
        Self { shared: shared.clone(), kind: kind.clone(), allowances: Mutex::default(), sender, outbox: outbox.into() }
    }

    pub fn warn(&self, primary: &Object, reason: &str, message: &str) {
        self.queue(Source::Runtime, primary, Severity::Warning, reason, message);
    }

    pub fn publish_authors(&self, primary: &Object, severity: Severity, reason: &str, message: &str) {
        // Half of the queue is kept for failures.
        if self.sender.capacity() > self.sender.max_capacity() / 2 {
            self.queue(Source::Author, primary, severity, &shorten(reason, 125), message);
        }
    }

    /// Queues an Event about a primary, unless it has had too many or the queue is full.
    fn queue(&self, source: Source, primary: &Object, severity: Severity, reason: &str, message: &str) {
        let Some(room) = self.sender.try_reserve().ok().filter(|_| !self.shared.observer) else { return };
        let text = format!("{reason} {message}");
        if !self.allowances.lock().entry((primary.uid.clone(), source)).or_default().spend(&text, Instant::now()) {
            return;
        }
        let (kind, operator, environment) = (&self.kind, &self.shared.identity.operator, self.shared.environment());
        let (name, now) = (format!("{operator}.{}", environment.random_suffix()), timestamp(environment));
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": kind.api_version(), "kind": kind.name(),
                "namespace": primary.key.namespace(), "name": primary.key.name(), "uid": primary.uid,
            },
            "type": severity, "reason": reason, "message": shorten(message, 1000),
            "source": {"component": operator}, "reportingComponent": operator,
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        room.send((Key::new(primary.key.namespace().unwrap_or("default"), &name), event));
    }

    /// Sends the queued Events, for ever.
    pub async fn publish(&self, permit: &Permit) {
        let (kind, manager, cluster) =
            (Kind::of::<Event>(), self.shared.identity.manager(), self.shared.clusters.home());
        let mut outbox = self.outbox.lock().await;
        while let Some((key, event)) = outbox.recv().await {
            let _alone = self.shared.publishing.lock().await;
            if let Err(error) = cluster.write(permit, &kind, &key, &manager, None, Write::Create(&event)).await {
                tracing::info!("{error}");
            }
            tokio::time::sleep(SPACING).await;
            let now = Instant::now();
            self.allowances.lock().retain(|_, allowance| allowance.holds_back(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_held_back_and_a_flood_is_cut_to_one_a_minute() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        assert!(Allowance::spend(&mut allowance, "same", start));
        assert!(Allowance::spend(&mut allowance, "other", start));
        assert!(!Allowance::spend(&mut allowance, "same", start + REFILL));
        let flood = (0..600)
            .filter(|&second| Allowance::spend(&mut allowance, &second.to_string(), start + REFILL * second / 60));
        assert_eq!(flood.count(), 3 + 9);
    }
}

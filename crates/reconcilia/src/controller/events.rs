//! Warning Events: rate-limited, and sent off the pass's path.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::Instant};

use super::{Controller, life::Life, status::shorten};
use crate::{
    cluster::Write,
    json::digest,
    object::{Key, Kind},
};

const BURST: u32 = 5;
const REFILL: Duration = Duration::from_secs(60);
const REPEAT: Duration = Duration::from_secs(600);
/// The pause between any two Events of one controller.
const SPACING: Duration = Duration::from_millis(50);

/// How many Events one primary may still get.
pub(super) struct Allowance {
    last: (String, Instant),
    /// When the allowance will be whole again.
    whole_at: Instant,
}

impl Allowance {
    fn spend(allowance: &mut Option<Box<Self>>, message: &str, now: Instant) -> bool {
        let digest = digest(message.as_bytes());
        let whole_at = match allowance.as_deref() {
            Some(Self { last: (same, at), .. }) if *same == digest && now < *at + REPEAT => return false,
            Some(Self { whole_at, .. }) if *whole_at > now + REFILL * (BURST - 1) => return false,
            Some(Self { whole_at, .. }) => now.max(*whole_at),
            None => now,
        };
        *allowance = Some(Box::new(Self { last: (digest, now), whole_at: whole_at + REFILL }));
        true
    }
}

impl Controller {
    /// Logs a failure, and publishes it as an Event if it may.
    pub(super) fn warn(&self, life: &Life, reason: &str, message: &str) {
        tracing::warn!("{message}");
        let primary = &life.primary;
        if self.shared.observer || !primary.takes_writes() {
            return;
        }
        let Ok(room) = self.events.try_reserve() else { return };
        if !Allowance::spend(&mut life.notes.lock().events, message, Instant::now()) {
            return;
        }
        let (kind, operator, now) =
            (self.kind(), &self.shared.identity.operator, super::status::now(self.environment()));
        let key = Key::new(
            primary.key.namespace().unwrap_or("default"),
            &format!("{operator}.{}", self.environment().random_suffix()),
        );
        let event = json!({
            "metadata": {"name": key.name()},
            "involvedObject": {
                "apiVersion": kind.api_version(), "kind": kind.name(),
                "namespace": primary.key.namespace(), "name": primary.key.name(), "uid": primary.uid,
            },
            "type": "Warning", "reason": reason, "message": shorten(message, 1000),
            "source": {"component": operator}, "reportingComponent": operator,
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        room.send((key, event));
    }

    pub(super) async fn publish_events(&self, mut events: mpsc::Receiver<(Key, Value)>) {
        let (kind, manager) = (Kind::of::<Event>(), self.shared.identity.manager());
        while let Some((key, event)) = events.recv().await {
            if let Err(error) = self
                .caches()
                .home()
                .write(&self.estate().permit, &kind, &key, &manager, None, Write::Create(&event))
                .await
            {
                tracing::info!("{error}");
            }
            tokio::time::sleep(SPACING).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_held_back_and_a_flood_is_cut_to_one_a_minute() {
        let (mut allowance, start) = (None, Instant::now());
        assert!(Allowance::spend(&mut allowance, "same", start));
        assert!(!Allowance::spend(&mut allowance, "same", start + REFILL));
        let flood = (0..600)
            .filter(|&second| Allowance::spend(&mut allowance, &second.to_string(), start + REFILL * second / 60));
        assert_eq!(flood.count(), 4 + 9);
    }
}

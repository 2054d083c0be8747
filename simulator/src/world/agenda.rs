//! What is to happen, in the order of its time and then of its scheduling.

use std::collections::BTreeMap;

use crate::time::Millis;

pub struct Agenda<E> {
    events: BTreeMap<(Millis, u64), E>,
    scheduled: u64,
}

impl<E> Agenda<E> {
    pub fn new() -> Self {
        Self { events: BTreeMap::new(), scheduled: 0 }
    }

    pub fn add(&mut self, at: Millis, event: E) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    pub fn next_time(&self) -> Millis {
        self.events.first_key_value().map_or(Millis::MAX, |((at, _), _)| *at)
    }

    pub fn take_due(&mut self, now: Millis) -> Option<E> {
        self.events.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}

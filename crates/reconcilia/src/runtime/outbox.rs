//! The keys that an author's stream has yielded for primaries that another replica serves.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::{object::Key, signal::Signal};

/// While so many wait, no stream is read.
const CAPACITY: usize = 1000;

/// A primary that is to have a pass.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Wakeup {
    /// Such as `Deployment.apps`.
    pub kind: String,
    pub key: Key,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// No other lock is taken under this one.
    waiting: Mutex<BTreeSet<Wakeup>>,
    pub changed: Signal,
}

impl Outbox {
    pub(super) async fn post(&self, wakeup: Wakeup) {
        self.changed.until(|()| self.waiting.lock().len() < CAPACITY).await;
        self.put_back([wakeup]);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.lock().is_empty()
    }

    pub fn take(&self, most: usize) -> Vec<Wakeup> {
        let taken = Vec::from_iter(self.waiting.lock().extract_if(.., |_| true).take(most));
        self.changed.raise();
        taken
    }

    pub fn put_back(&self, wakeups: impl IntoIterator<Item = Wakeup>) {
        self.waiting.lock().extend(wakeups);
        self.changed.raise();
    }
}

//! The keys that an author's stream has yielded for primaries that another replica serves.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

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
    is_sending: AtomicBool,
    pub changed: Signal,
}

impl Outbox {
    pub(super) async fn post(&self, wakeup: Wakeup) {
        self.changed.until(|()| self.waiting.lock().len() < CAPACITY).await;
        self.waiting.lock().insert(wakeup);
        self.changed.raise();
    }

    /// Whether none waits, and none is on its way.
    pub fn is_empty(&self) -> bool {
        self.waiting.lock().is_empty() && !self.is_sending.load(SeqCst)
    }

    pub fn begin_sending(&self, most: usize) -> Vec<Wakeup> {
        let mut waiting = self.waiting.lock();
        self.is_sending.store(!waiting.is_empty(), SeqCst);
        waiting.extract_if(.., |_| true).take(most).collect()
    }

    pub fn end_sending(&self, unsent: impl IntoIterator<Item = Wakeup>) {
        self.waiting.lock().extend(unsent);
        self.is_sending.store(false, SeqCst);
        self.changed.raise();
    }
}

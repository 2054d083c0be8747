//! A value whose changes can be waited for.
//!
//! tokio's `watch` does the same, but it wakes those who wait in a random order, which no seed fixes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// All copies share one value.
#[derive(Clone, Default)]
pub(crate) struct Signal<T = ()>(Arc<Shared<T>>);

#[derive(Default)]
struct Shared<T> {
    /// The value, and how often it has been changed. No other lock is taken under this one.
    state: Mutex<(T, u64)>,
    changed: Notify,
}

/// Hears of the changes that come after it was made.
pub(crate) struct Changes<T = ()> {
    signal: Signal<T>,
    heard: Option<u64>,
}

impl<T: Copy> Signal<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Shared { state: Mutex::new((value, 0)), changed: Notify::new() }))
    }

    pub fn get(&self) -> T {
        self.0.state.lock().0
    }

    /// Changes the value, and wakes all who wait.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.0.state.lock();
        state.1 += 1;
        let result = change(&mut state.0);
        drop(state);
        self.0.changed.notify_waiters();
        result
    }

    /// Ends with the first value that passes `test`.
    pub async fn until(&self, test: impl Fn(T) -> bool) -> T {
        let mut changes = self.changes();
        loop {
            let value = self.get();
            if test(value) {
                return value;
            }
            changes.next().await;
        }
    }

    pub fn changes(&self) -> Changes<T> {
        Changes { signal: self.clone(), heard: Some(self.0.state.lock().1) }
    }
}

impl Signal {
    pub fn raise(&self) {
        self.change(|()| {});
    }
}

impl<T> Changes<T> {
    /// Ends once there is a change that it has not heard of. Dropping the future loses none.
    pub async fn next(&mut self) {
        let Shared { state, changed } = &*self.signal.0;
        loop {
            let (woken, count) = (changed.notified(), Some(state.lock().1));
            if std::mem::replace(&mut self.heard, count) != count {
                return;
            }
            woken.await;
        }
    }

    /// Makes the next wait end at once.
    pub fn mark_unheard(&mut self) {
        self.heard = None;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn changes_are_heard_once_whether_they_come_before_the_wait_or_during_it() {
        let signal = Signal::new(());
        signal.raise();
        let mut changes = signal.changes();
        assert!(changes.next().now_or_never().is_none());
        (0..2).for_each(|_| signal.raise());
        assert!(changes.next().now_or_never().is_some());
        let mut waiting = Box::pin(changes.next());
        assert!((&mut waiting).now_or_never().is_none());
        signal.raise();
        assert!(waiting.now_or_never().is_some());
    }
}

//! Takes a cache's changes out of its watch, to where the author's functions may take their time over them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::FutureExt;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::isolation::Isolation;
use crate::cluster::Change;

/// The relays of one controller.
#[derive(Default)]
pub(super) struct Relays {
    /// How many changes from a first list, or from the list after a restore, have yet to be handled.
    unhandled: AtomicUsize,
    caught_up: Notify,
}

fn is_awaited(change: &Change) -> bool {
    change.initial || change.rewound
}

impl Relays {
    /// Starts a task that hands each change to `handle`, in order, until `stop`. Returns the cache's listener.
    pub fn spawn(
        self: &Arc<Self>,
        isolation: Isolation,
        stop: &CancellationToken,
        handle: impl Fn(&Change) + Send + 'static,
    ) -> impl Fn(&Change) + Send + Sync + 'static {
        let (sender, mut changes) = mpsc::unbounded_channel::<Change>();
        let relays = self.clone();
        let task = async move {
            while let Some(change) = changes.recv().await {
                handle(&change);
                if is_awaited(&change) && relays.unhandled.fetch_sub(1, SeqCst) == 1 {
                    relays.caught_up.notify_waiters();
                }
            }
        };
        tokio::spawn(stop.clone().run_until_cancelled_owned(isolation.apply(task.boxed())));
        let relays = self.clone();
        move |change| {
            relays.unhandled.fetch_add(usize::from(is_awaited(change)), SeqCst);
            let _ = sender.send(change.clone());
        }
    }

    /// Whether all that the first lists have shown so far has reached the lanes. Until then a pass would be repeated.
    pub fn have_caught_up(&self) -> bool {
        self.unhandled.load(SeqCst) == 0
    }

    /// Ends the next time that they catch up after this call.
    pub fn next_catch_up(&self) -> impl Future<Output = ()> {
        self.caught_up.notified()
    }
}

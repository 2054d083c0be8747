//! The running daemons of one primary, and their turns in its lane.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use crate::apply::Subscription;

pub(crate) struct DaemonGroup {
    pub subscription: Subscription,
    pub(super) tasks: TaskTracker,
    /// The daemons that wait for the lane, longest first. No other lock is taken under this one.
    waiting: Mutex<VecDeque<oneshot::Sender<SectionGuard>>>,
}

/// The lane is held until this is dropped.
pub(crate) struct SectionGuard {
    _leave: oneshot::Sender<()>,
}

impl DaemonGroup {
    pub(super) fn new(subscription: Subscription) -> Self {
        Self { subscription, tasks: TaskTracker::new(), waiting: Mutex::default() }
    }

    /// Joins those who wait for the lane.
    pub fn wait_for_lane(&self) -> oneshot::Receiver<SectionGuard> {
        let (grant, granted) = oneshot::channel();
        self.waiting.lock().push_back(grant);
        granted
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.waiting.lock().is_empty()
    }

    /// Lets in the daemon that has waited longest, and ends when it leaves.
    pub(super) async fn let_one_in(&self) {
        let (leave, left) = oneshot::channel();
        let grant = self.waiting.lock().pop_front();
        if grant.is_some_and(|grant| grant.send(SectionGuard { _leave: leave }).is_ok()) {
            let _ = left.await;
        }
    }
}

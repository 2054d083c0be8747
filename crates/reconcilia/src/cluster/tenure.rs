//! The time for which this replica works on one bucket, and all that must have ended before another may.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::health::Epoch;
use crate::signal::Signal;

const HANDED_OVER: &str = "the primary has passed to another replica";

#[derive(Default)]
pub(crate) struct Tenure {
    /// A list from before this may lack what the previous holder made.
    pub(super) began_in: Epoch,
    stop: CancellationToken,
    /// The jobs and the daemons.
    work: TaskTracker,
    writes: Signal<Writes>,
}

#[derive(Clone, Copy, Default)]
struct Writes {
    is_fenced: bool,
    in_flight: usize,
    /// When the latest was given up whose answer never came, so that it may yet be carried out.
    unanswered: Option<Instant>,
}

/// The tenure does not end while this exists.
pub(crate) type Stay = TaskTrackerToken;

impl Tenure {
    pub(super) fn beginning_in(epoch: Epoch) -> Self {
        Self { began_in: epoch, ..Self::default() }
    }

    /// One that allows nothing.
    pub(super) fn over() -> Self {
        let tenure = Self::default();
        tenure.fence();
        tenure
    }

    /// Lets new work in, unless it is ending.
    pub fn enter(&self) -> Option<Stay> {
        Some(self.stay()).filter(|_| !self.is_ending())
    }

    /// For more work that one who has entered starts.
    pub fn stay(&self) -> Stay {
        self.work.token()
    }

    pub fn is_ending(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub async fn ending(&self) {
        self.stop.cancelled().await;
    }

    /// Refuses new work and new writes at once.
    pub fn fence(&self) {
        self.stop.cancel();
        self.writes.change(|writes| writes.is_fenced = true);
    }

    /// Lets the running work finish, and awaits the answer to every write. One that has none gets `patience` to land.
    pub async fn end(&self, patience: Duration) {
        self.stop.cancel();
        self.work.close();
        self.work.wait().await;
        self.fence();
        let writes = self.writes.until(|writes| writes.in_flight == 0).await;
        if let Some(given_up) = writes.unanswered {
            tokio::time::sleep_until(given_up + patience).await;
        }
    }

    pub(super) fn begin_write(self: &Arc<Self>) -> Result<Flight, &'static str> {
        let is_allowed = self.writes.change(|writes| {
            writes.in_flight += usize::from(!writes.is_fenced);
            !writes.is_fenced
        });
        is_allowed.then(|| Flight { tenure: Some(self.clone()), is_answered: false }).ok_or(HANDED_OVER)
    }
}

/// A write that is under way. If this is dropped without an answer, the write may yet be carried out.
#[derive(Default)]
pub(crate) struct Flight {
    tenure: Option<Arc<Tenure>>,
    is_answered: bool,
}

impl Flight {
    pub fn answered(mut self) {
        self.is_answered = true;
    }

    /// A gateway that gives up says nothing about what the server behind it goes on to do.
    pub(super) fn end_with<T, E>(self, response: &Result<http::Response<T>, E>) {
        if response.as_ref().is_ok_and(|response| !matches!(response.status().as_u16(), 502 | 504)) {
            self.answered();
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if let Some(tenure) = &self.tenure {
            tenure.writes.change(|writes| {
                writes.in_flight -= 1;
                writes.unanswered = writes.unanswered.max((!self.is_answered).then(Instant::now));
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::time::timeout;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(15);

    #[tokio::test(start_paused = true)]
    async fn it_ends_after_its_work_and_the_answers_to_its_writes() {
        let tenure = Arc::new(Tenure::default());
        let (stay, mut end) = (tenure.enter(), pin!(tenure.end(PATIENCE)));
        assert!(timeout(PATIENCE * 2, &mut end).await.is_err() && tenure.enter().is_none());
        let flight = tenure.begin_write().unwrap();
        drop(stay);
        assert!(timeout(PATIENCE * 2, &mut end).await.is_err() && tenure.begin_write().is_err());
        flight.answered();
        assert!(timeout(Duration::ZERO, end).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_without_an_answer_gets_time_to_land() {
        for (status, wait) in [(409, Duration::ZERO), (500, Duration::ZERO), (504, PATIENCE)] {
            let (tenure, began) = (Arc::new(Tenure::default()), Instant::now());
            tenure.begin_write().unwrap().end_with(&http::Response::builder().status(status).body(()));
            tenure.end(PATIENCE).await;
            assert_eq!(began.elapsed(), wait);
        }
    }
}

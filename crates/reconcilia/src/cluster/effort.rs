//! What a job asks of the server: how many requests, and whether it is waiting for a slow one.
//!
//! The measure goes with the job's task, so it takes in the requests of the author's client too.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::sync::Notify;

/// A request that has no answer after this long is slow.
const SLOW: Duration = Duration::from_secs(1);

tokio::task_local! {
    static EFFORT: Arc<Effort>;
}

/// Counts the jobs of one queue that are waiting for a slow request.
#[derive(Default)]
pub(crate) struct SlowJobs {
    count: AtomicUsize,
    pub changed: Notify,
}

impl SlowJobs {
    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }
}

pub(crate) struct Effort {
    requests: AtomicU32,
    slow_requests: AtomicUsize,
    slow_jobs: Arc<SlowJobs>,
}

impl Effort {
    pub fn new(slow_jobs: &Arc<SlowJobs>) -> Arc<Self> {
        Arc::new(Self { requests: 0.into(), slow_requests: 0.into(), slow_jobs: slow_jobs.clone() })
    }

    pub fn measure<F: Future>(self: Arc<Self>, job: F) -> impl Future<Output = F::Output> {
        EFFORT.scope(self, job)
    }

    pub fn requests(&self) -> u32 {
        self.requests.load(SeqCst)
    }
}

/// The job of this task, if it has one, counts as slow until this is dropped.
pub(super) struct SlowRequest(Option<Arc<Effort>>);

impl SlowRequest {
    pub fn begin() -> Self {
        let effort = EFFORT.try_with(Arc::clone).ok();
        if let Some(effort) = effort.as_ref().filter(|effort| effort.slow_requests.fetch_add(1, SeqCst) == 0) {
            effort.slow_jobs.count.fetch_add(1, SeqCst);
            effort.slow_jobs.changed.notify_one();
        }
        Self(effort)
    }
}

impl Drop for SlowRequest {
    fn drop(&mut self) {
        if let Some(effort) = self.0.as_ref().filter(|effort| effort.slow_requests.fetch_sub(1, SeqCst) == 1) {
            effort.slow_jobs.count.fetch_sub(1, SeqCst);
        }
    }
}

/// Counts a request, and calls `on_slow` if it turns out to be that.
pub(super) async fn measured<T>(request: impl Future<Output = T>, on_slow: impl FnOnce()) -> T {
    let _ = EFFORT.try_with(|effort| effort.requests.fetch_add(1, SeqCst));
    awaited(request, on_slow).await
}

/// The same for a wait on the server that is no one request. Once it is slow, its job makes room for others.
pub(crate) async fn awaited<T>(request: impl Future<Output = T>, on_slow: impl FnOnce()) -> T {
    let mut request = pin!(request);
    if let Ok(answer) = tokio::time::timeout(SLOW, &mut request).await {
        return answer;
    }
    let _slow = SlowRequest::begin();
    on_slow();
    request.await
}

//! Keeps the number of connections low. Over HTTP/1, each request in flight needs one, of about 45 KiB.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use http::Version;
use tokio::sync::Semaphore;

const LEAST: usize = 16;
/// A request that takes longer stops counting, so that one hung webhook cannot hold up all the others.
const SLOW: Duration = Duration::from_millis(500);

pub(super) struct Limiter {
    free: Semaphore,
    multiplexed: AtomicBool,
}

impl Limiter {
    /// As many requests at once as there are workers to send them.
    pub fn for_workers(workers: usize) -> Self {
        Self { free: Semaphore::new(workers.clamp(LEAST, Semaphore::MAX_PERMITS)), multiplexed: AtomicBool::new(false) }
    }

    /// Takes in how an answer came. Over HTTP/2, nothing has to wait.
    pub fn note(&self, version: Version) {
        self.multiplexed.store(version >= Version::HTTP_2, Relaxed);
    }

    /// Starts `request` once a slot is free. Boxed, so that the many futures that may wait for one stay small.
    pub async fn run<F: Future>(&self, request: impl FnOnce() -> F) -> F::Output {
        if self.multiplexed.load(Relaxed) {
            return Box::pin(request()).await;
        }
        let slot = self.free.acquire().await;
        let (mut request, slow) = (Box::pin(request()), pin!(tokio::time::sleep(SLOW)));
        tokio::select! {
            biased;
            answer = &mut request => return answer,
            () = slow => drop(slot),
        }
        request.await
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// When the last of `count` requests begins, if each takes `length`.
    async fn last_start(count: usize, length: Duration) -> Duration {
        let (limiter, began) = (Limiter::for_workers(1), Instant::now());
        let request = || async move { (began.elapsed(), sleep(length).await).0 };
        join_all((0..count).map(|_| limiter.run(request))).await[count - 1]
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_for_quick_ones_and_not_for_hung_ones() {
        assert_eq!(last_start(LEAST, SLOW / 10).await, Duration::ZERO);
        assert_eq!(last_start(2 * LEAST + 1, SLOW / 10).await, SLOW / 5);
        assert_eq!(last_start(LEAST + 1, SLOW * 60).await, SLOW);
    }
}

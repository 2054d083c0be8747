//! Keeps the author's code from holding up the threads that renew the Lease.

use std::{
    panic::resume_unwind,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use futures::future::BoxFuture;
use tokio::sync::Notify;
use tracing::instrument::WithSubscriber;

/// Where futures that call the author's functions are polled.
#[derive(Clone, Copy)]
pub(crate) enum Isolation {
    /// On tokio's workers, because there is no Lease or it has a thread and a client of its own.
    None,
    /// On tokio's blocking threads, because the Lease is renewed through a client that runs on the workers.
    BlockingThreads,
}

impl Isolation {
    pub fn apply<T: Send + 'static>(self, future: BoxFuture<'static, T>) -> BoxFuture<'static, T> {
        match self {
            Self::None => future,
            Self::BlockingThreads => Box::pin(poll_on_blocking_threads(Box::pin(future.with_current_subscriber()))),
        }
    }
}

/// A thread is taken for each poll and not for the whole future, so any number of futures can wait at once.
async fn poll_on_blocking_threads<T: Send + 'static>(mut future: BoxFuture<'static, T>) -> T {
    let woken = Arc::new(Woken(Notify::new()));
    loop {
        let waker = Waker::from(woken.clone());
        let poll = move || (future.as_mut().poll(&mut Context::from_waker(&waker)), future);
        future = match tokio::task::spawn_blocking(poll).await.map_err(|error| error.try_into_panic()) {
            Ok((Poll::Ready(output), _)) => return output,
            Ok((Poll::Pending, future)) => future,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this future too.
            Err(Err(_)) => return std::future::pending().await,
        };
        woken.0.notified().await;
    }
}

struct Woken(Notify);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

//! A thread for the Lease and the probes alone, or for the webhooks, so that no amount of work in a handler delays them.

use std::thread::JoinHandle;

use tokio::{
    runtime::{Handle, LocalOptions},
    sync::oneshot,
};

use super::error::Error;

/// Dropping it ends its tasks, and waits until their sockets are closed.
pub(super) struct ReservedThread {
    pub runtime: Handle,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl ReservedThread {
    pub async fn start(name: &str) -> Result<Self, Error> {
        let ((stop, stopped), (started, start)) = (oneshot::channel::<()>(), oneshot::channel());
        // The runtime is built and dropped on its own thread, because it must not be dropped within another.
        // A call of `build` would link the multi-threaded scheduler and libm into an operator whose own runtime is local.
        let run = move || match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build_local(LocalOptions::default())
        {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
                runtime.shutdown_background();
            }
            Err(error) => drop(started.send(Err(error))),
        };
        let start = async {
            let thread = std::thread::Builder::new().name(name.into()).spawn(run)?;
            anyhow::Ok(Self { runtime: start.await??, stop: Some(stop), thread: Some(thread) })
        };
        start.await.map_err(|error| Error::Setup(format!("cannot start the thread {name}: {error}")))
    }
}

impl Drop for ReservedThread {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

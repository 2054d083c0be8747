//! One process of the operator: the real runtime, on a tokio runtime of its own whose clock is paused.
//!
//! It runs only while the world drives it. So to freeze it is not to drive it, and to crash it is to drop it.

use std::time::Duration;

use tokio::{runtime::Runtime, sync::oneshot, time::Instant};

use crate::{
    link::{Link, Message},
    server::ToSecondCluster,
    time::{Millis, date},
    workload::{self, Installation},
};

pub struct Process {
    runtime: Runtime,
    link: Link,
    clock: Clock,
    /// The time on its clock.
    pub now: Millis,
    shutdown: Option<oneshot::Sender<()>>,
}

/// Ties tokio's instants to the world's time.
#[derive(Clone, Copy)]
struct Clock {
    began: Millis,
    origin: Instant,
}

impl Clock {
    fn read(self) -> Millis {
        self.began + self.origin.elapsed().as_millis() as Millis
    }

    fn instant(self, time: Millis) -> Instant {
        self.origin + Duration::from_millis(time - self.began)
    }
}

impl Process {
    pub fn start(name: &str, installation: Installation, seed: u64, now: Millis) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let runtime = runtime.expect("a runtime without I/O needs nothing of the system");
        let (link, (shutdown, stopped)) = (Link::default(), oneshot::channel());
        let entered = runtime.enter();
        let clock = Clock { began: now, origin: Instant::now() };
        let away = link.clone();
        let run = workload::operator(&link, installation.has_commons).__simulate(
            (link.client(workload::LEASE_NAMESPACE, None), move |_: &_| away.client("", Some(ToSecondCluster))),
            installation.options(),
            (move || date(clock.read()), seed, name),
            async { drop(stopped.await) },
        );
        let exit = link.clone();
        runtime.spawn(async move { exit.post(Message::Exit(run.await)) });
        drop(entered);
        Self { runtime, link, clock, now, shutdown: Some(shutdown) }
    }

    /// Runs until its clock shows `horizon`, or until it has something to say, which is then from [`now`](Self::now).
    pub fn run_until(&mut self, horizon: Millis) -> Vec<Message> {
        self.now = self.runtime.block_on(async {
            let _ = tokio::time::timeout_at(self.clock.instant(horizon), self.link.has_mail()).await;
            self.clock.read()
        });
        self.link.take()
    }

    /// Lets its clock leap to `now`, as after SIGCONT.
    pub fn thaw(&mut self, now: Millis) {
        let frozen = Duration::from_millis(now.saturating_sub(self.now));
        self.runtime.block_on(tokio::time::advance(frozen));
        self.now = self.now.max(now);
    }

    /// Does what SIGTERM does.
    pub fn terminate(&mut self) {
        self.shutdown.take();
    }
}

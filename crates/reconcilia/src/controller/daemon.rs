//! Long tasks per primary: the one exception to the lane.

use std::{collections::VecDeque, ops::Deref, sync::Arc};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use super::{Context, Controller, lane::Done, life::Life, visit::Visit};
use crate::{
    dependent::Env,
    failure::{When, guarded_async},
    object::{Kind, KubeObject},
};

type Run = Box<dyn for<'a> Fn(&'a Env, Arc<Crew>) -> BoxFuture<'a, anyhow::Result<()>> + Send + Sync>;

pub(super) struct DaemonSpec {
    pub name: String,
    pub run: Run,
}

/// The running daemons of one primary.
pub(super) struct Crew {
    pub stop: CancellationToken,
    pub changes: watch::Sender<()>,
    tasks: TaskTracker,
    /// Each gets a sender to drop when it leaves the lane.
    waiting: Mutex<VecDeque<oneshot::Sender<oneshot::Sender<()>>>>,
}

/// What a daemon can see and do.
///
/// A daemon is restarted with backoff if it fails, and not if it returns `Ok`. It is told to stop on deletion, on
/// leaving the selector or the filter, on pause, on lost leadership and on shutdown, and is aborted if it has not
/// stopped by `Setup::daemon_deadline`. It has ended before teardown begins.
///
/// ```
/// # use k8s_openapi::api::core::v1::Pod;
/// # use reconcilia::prelude::*;
/// # struct Followers;
/// # impl Followers {
/// async fn follow(&self, _: &Pod, daemon: &Daemon<Pod>) -> anyhow::Result<()> {
///     while let Some(pod) = daemon.changed().await {
///         let Some(section) = daemon.enter().await else { break };
///         section.set_annotation("example.com/seen", pod.spec.and_then(|spec| spec.node_name).as_deref()).await?;
///     }
///     Ok(())
/// }
/// # }
/// ```
pub struct Daemon<P> {
    cx: Context<P>,
    crew: Arc<Crew>,
    changes: tokio::sync::Mutex<watch::Receiver<()>>,
}

/// A daemon's stay in the lane, during which no handler runs for the primary. It derefs to a [`Context`].
pub struct Section<'a, P> {
    cx: &'a Context<P>,
    _leave: oneshot::Sender<()>,
}

impl<P> Deref for Section<'_, P> {
    type Target = Context<P>;

    fn deref(&self) -> &Context<P> {
        self.cx
    }
}

impl<P: KubeObject> Daemon<P> {
    pub(super) fn new(cx: &Context<P>, crew: Arc<Crew>) -> Self {
        let mut changes = crew.changes.subscribe();
        if cx.visit.life.primary.latest().version != cx.visit.version {
            changes.mark_changed();
        }
        Self { cx: Context::new(cx.visit.clone()), changes: changes.into(), crew }
    }

    /// The context, for use outside the lane.
    pub fn context(&self) -> &Context<P> {
        &self.cx
    }

    /// The primary as it is now.
    pub fn latest(&self) -> anyhow::Result<P> {
        Ok(self.cx.visit.life.primary.latest().decode(&Kind::of::<P>())?)
    }

    /// Waits for the primary to change, and returns its new state. `None` means that the daemon is to stop.
    pub async fn changed(&self) -> Option<P> {
        let next = async {
            let mut changes = self.changes.lock().await;
            loop {
                changes.changed().await.ok()?;
                if let Ok(primary) = self.latest() {
                    return Some(primary);
                }
            }
        };
        self.unless_stopped(next).await
    }

    /// Ends when the daemon is to stop.
    pub async fn stopped(&self) {
        self.crew.stop.cancelled().await;
    }

    /// Waits for the lane, and holds it until the section is dropped. `None` means that the daemon is to stop.
    pub async fn enter(&self) -> Option<Section<'_, P>> {
        let (grant, granted) = oneshot::channel();
        self.crew.waiting.lock().push_back(grant);
        let Visit { controller, life, .. } = &*self.cx.visit;
        controller.queue.update(&life.primary.key, |lane, now| lane.request_section(life, now));
        self.unless_stopped(async { Some(Section { cx: &self.cx, _leave: granted.await.ok()? }) }).await
    }

    /// Asks for a pass.
    pub fn reconcile(&self) {
        self.cx.visit.controller.trigger(&self.cx.visit.life.primary.key, true);
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Option<T>>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            result = work => result,
        }
    }
}

impl Controller {
    pub(super) fn start_daemons(self: &Arc<Self>, life: &Arc<Life>) {
        if self.settings.daemons.is_empty() || life.crew().is_some() {
            return;
        }
        let (changes, tasks, waiting) = Default::default();
        let crew = Arc::new(Crew { stop: self.stop.child_token(), changes, tasks, waiting });
        life.notes.lock().crew = Some(crew.clone());
        for (daemon, spec) in self.settings.daemons.iter().enumerate() {
            let task = self.clone().keep_daemon(daemon, life.clone(), crew.clone());
            let task = task.instrument(tracing::info_span!("daemon", daemon = spec.name));
            self.daemons.spawn(crew.tasks.track_future(task));
        }
        crew.tasks.close();
    }

    async fn keep_daemon(self: Arc<Self>, daemon: usize, life: Arc<Life>, crew: Arc<Crew>) {
        let spec = &self.settings.daemons[daemon];
        let restarts = async {
            let mut failures = 0;
            while !crew.stop.is_cancelled() {
                let (visit, began) = (self.visit(&life, failures + 1), Instant::now());
                let run = async { (spec.run)(&*visit.bind()?, crew.clone()).await };
                let Err(error) = guarded_async(run).await else { return };
                let failure = visit.pass.failure(&error.context(format!("daemon {}", spec.name)));
                self.warn(&life, "DaemonFailed", &failure.message);
                failures = if began.elapsed() > self.settings.backoff.most { 1 } else { failures.saturating_add(1) };
                let delay = match failure.when {
                    When::Never => return,
                    When::After(delay) => delay,
                    When::Backoff | When::Stale => self.settings.backoff.after(failures, self.environment()),
                };
                crew.stop.run_until_cancelled(tokio::time::sleep(delay)).await;
            }
        };
        let deadline = async {
            crew.stop.cancelled().await;
            self.abort.run_until_cancelled(tokio::time::sleep(self.settings.daemon_deadline)).await;
        };
        tokio::select! {
            biased;
            () = restarts => {}
            () = deadline => tracing::warn!("the daemon did not stop in time, and was aborted"),
        }
    }

    /// Hands the lane to the daemon that has waited longest, until it leaves.
    pub(super) async fn section(&self, life: &Life) -> Done {
        let Some(crew) = life.crew() else { return Done::FINISHED };
        let (grant, (leave, left)) = (crew.waiting.lock().pop_front(), oneshot::channel());
        // The watch may not have told yet of a deletion that our own requests have shown.
        if life.primary.is_ending() {
            crew.stop.cancel();
        } else if grant.is_some_and(|grant| grant.send(leave).is_ok()) {
            let _ = left.await;
        }
        Done::new(Ok((!crew.waiting.lock().is_empty()).then(Default::default)))
    }
}

impl Life {
    /// Tells the daemons to stop, and waits until they have ended or been aborted.
    pub(super) async fn stop_daemons(&self) {
        if let Some(crew) = self.crew() {
            crew.stop.cancel();
            crew.tasks.wait().await;
            self.notes.lock().crew = None;
        }
    }
}

//! Long tasks per primary: the one exception to the lane.

use std::{ops::Deref, sync::Arc};

use super::context::Context;
use crate::{
    object::{Kind, KubeObject},
    runtime::{DaemonGroup, SectionGuard},
    signal::Changes,
};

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
    group: Arc<DaemonGroup>,
    changes: tokio::sync::Mutex<Changes>,
}

/// A daemon's stay in the lane, during which no handler runs for the primary. It derefs to a [`Context`].
pub struct Section<'a, P> {
    cx: &'a Context<P>,
    _guard: SectionGuard,
}

impl<P> Deref for Section<'_, P> {
    type Target = Context<P>;

    fn deref(&self) -> &Context<P> {
        self.cx
    }
}

impl<P: KubeObject> Daemon<P> {
    pub(super) fn new(cx: &Context<P>, group: Arc<DaemonGroup>) -> Self {
        let mut changes = group.subscription.changed.changes();
        if cx.backend.has_changed() {
            changes.mark_unheard();
        }
        Self { cx: Context::new(cx.backend.clone()), changes: changes.into(), group }
    }

    /// The context, for use outside the lane.
    pub fn context(&self) -> &Context<P> {
        &self.cx
    }

    /// The primary as it is now.
    pub fn latest(&self) -> anyhow::Result<P> {
        Ok(self.cx.backend.latest().decode(&Kind::of::<P>())?)
    }

    /// Waits for the primary to change, and returns its new state. `None` means that the daemon is to stop.
    pub async fn changed(&self) -> Option<P> {
        let next = async {
            let mut changes = self.changes.lock().await;
            loop {
                changes.next().await;
                if let Ok(primary) = self.latest() {
                    return Some(primary);
                }
            }
        };
        self.unless_stopped(next).await
    }

    /// Ends when the daemon is to stop.
    pub async fn stopped(&self) {
        self.group.subscription.stop.cancelled().await;
    }

    /// Waits for the lane, and holds it until the section is dropped. `None` means that the daemon is to stop.
    pub async fn enter(&self) -> Option<Section<'_, P>> {
        let granted = self.group.wait_for_lane();
        self.cx.backend.request_section();
        self.unless_stopped(async { Some(Section { cx: &self.cx, _guard: granted.await.ok()? }) }).await
    }

    /// Asks for a pass.
    pub fn reconcile(&self) {
        self.cx.backend.request_pass();
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Option<T>>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            result = work => result,
        }
    }
}

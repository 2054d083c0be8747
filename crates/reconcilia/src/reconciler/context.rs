//! What a handler can see and do.

use std::{any::TypeId, marker::PhantomData, sync::Arc};

use anyhow::Context as _;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    apply::{NodeName, Report},
    cluster::Reader,
    json::remove_at,
    object::{Key, Kind, KubeObject, Meta, Object},
    runtime::{Backend, Severity},
};

/// A handler's view of one primary and of the cluster.
///
/// ```
/// # use k8s_openapi::api::core::v1::{Namespace, Secret};
/// # use reconcilia::prelude::*;
/// const TOKEN: NodeName<Secret> = NodeName::new("token");
///
/// async fn note_token(namespace: &Namespace, cx: &Context<Namespace>) -> anyhow::Result<()> {
///     let token = cx.live(TOKEN)?;
///     let neighbours = cx.cache().keys::<Namespace>()?.len() - 1;
///     println!("{} has {neighbours} neighbours", namespace.name_any());
///     cx.set_annotation("example.com/token", token.uid().as_deref()).await
/// }
/// ```
pub struct Context<P> {
    pub(super) backend: Arc<dyn Backend>,
    primary: PhantomData<fn() -> P>,
}

impl<P: KubeObject> Context<P> {
    pub(super) fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, primary: PhantomData }
    }

    /// 1, and one more for each failure in a row since the primary last changed.
    pub fn attempt(&self) -> u32 {
        self.backend.attempt()
    }

    /// Whether no pass has succeeded for this primary since this process started.
    pub fn is_first_sight(&self) -> bool {
        self.backend.previous().is_none()
    }

    /// The primary as the last successful pass in this process saw it. It may hold that pass's own writes too.
    pub fn previous(&self) -> Option<P> {
        self.backend.previous()?.decode(&Kind::of::<P>()).ok()
    }

    /// Whether a change has come that calls for another pass. That follows this job, so slow work may be left to it.
    pub fn is_pass_queued(&self) -> bool {
        self.backend.is_pass_queued()
    }

    /// What the workflow came to in this pass, once it has run. In `cleanup`, see `Setup::cleanup_sees_failures`.
    pub fn report(&self) -> Option<&Report> {
        self.backend.report()
    }

    /// Runs the workflow from inside `reconcile`; see `Setup::run_workflow_by_hand`. It runs once a pass at most.
    pub async fn run_workflow(&self) -> anyhow::Result<&Report> {
        self.backend.run_workflow().await
    }

    /// A node's live object. It is an error if the node has none.
    ///
    /// A node can rely on its parents' being current. Outside a pass, this is what the caches show.
    pub fn live<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<T> {
        self.live_all(node)?.into_iter().next().with_context(|| {
            format!("node {node:?} has no live object; a node can rely only on those that it comes `after`")
        })
    }

    /// All of a node's live objects. One that could not be updated is there as it is.
    pub fn live_all<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<Vec<T>> {
        self.backend.output(node.as_ref(), TypeId::of::<T>())?.decode()
    }

    /// The Pods that a node's workloads control, by name. The node must say `watch_pods`.
    pub fn pods<T: 'static>(&self, node: NodeName<T>) -> anyhow::Result<Vec<Pod>> {
        let mut pods = self.backend.pods(node.as_ref(), TypeId::of::<T>())?;
        pods.sort_by(|a, b| a.key.cmp(&b.key));
        pods.iter().map(|pod| Ok(pod.decode(&Kind::pods())?)).collect()
    }

    /// In a tick: when it was due, before jitter. A tick that is tried again has the same.
    pub fn due(&self) -> Option<Timestamp> {
        self.backend.due()
    }

    /// When the last tick that has succeeded was due, in any process. The timer must say `catch_up`.
    ///
    /// As the key of a [run](crate::Workflow::run), it gives one run for each tick.
    pub fn last_due(&self, timer: &str) -> anyhow::Result<Option<Timestamp>> {
        self.backend.last_due(timer)
    }

    /// Publishes a Normal Event about the primary, with a reason such as `FailedOver`.
    ///
    /// The same Event goes out once in 10 minutes. A primary gets five at once, and then one a minute. The rest are dropped.
    pub fn publish_event(&self, reason: &str, message: &str) {
        self.backend.publish(Severity::Normal, reason, message);
    }

    /// The same for a Warning.
    pub fn publish_warning(&self, reason: &str, message: &str) {
        self.backend.publish(Severity::Warning, reason, message);
    }

    /// The caches.
    pub fn cache(&self) -> &Reader {
        self.backend.reader()
    }

    /// A client for anything else. Its writes stop when leadership is lost, and reach the caches only by the watch.
    pub fn client(&self) -> &kube::Client {
        self.backend.client()
    }

    /// Sets a label on the primary, or with `None` removes it.
    pub async fn set_label(&self, name: &str, value: Option<&str>) -> anyhow::Result<()> {
        self.set_metadata("labels", name, value).await
    }

    /// Sets an annotation on the primary, or with `None` removes it.
    pub async fn set_annotation(&self, name: &str, value: Option<&str>) -> anyhow::Result<()> {
        self.set_metadata("annotations", name, value).await
    }

    async fn set_metadata(&self, map: &str, name: &str, value: Option<&str>) -> anyhow::Result<()> {
        let patch = |meta: &Meta| {
            let now = if map == "labels" { &meta.labels } else { &meta.annotations };
            (now.get(name).map(String::as_str) != value).then(|| json!({"metadata": {map: {name: value}}}))
        };
        self.backend.edit_primary(&patch).await?;
        Ok(())
    }

    /// Applies an object that is no dependent: it is not marked, watched or cleaned up. The caches show it at once.
    ///
    /// `None` means that it is the primary, and that a handler has deleted it.
    pub async fn apply<K: KubeObject>(&self, object: &K) -> anyhow::Result<Option<K>> {
        let mut body = serde_json::to_value(object)?;
        remove_at(&mut body, "/metadata/managedFields");
        decode(self.backend.apply(Kind::of::<K>(), Key::of(object), body).await?)
    }

    /// Sends a JSON merge patch to this very object, never to a namesake. `None` means that it is gone.
    ///
    /// A `status` in it goes to the status subresource, if the kind has one. That takes its own permission.
    pub async fn patch<K: KubeObject>(&self, object: &K, patch: Value) -> anyhow::Result<Option<K>> {
        decode(self.backend.patch(Kind::of::<K>(), Key::of(object), uid_of(object)?, patch).await?)
    }

    /// Deletes this very object, never a namesake. That it is gone already is no error.
    ///
    /// It may be the primary, to which nothing more is then written but the finalizer's removal.
    pub async fn delete<K: KubeObject>(&self, object: &K) -> anyhow::Result<()> {
        self.backend.delete(Kind::of::<K>(), Key::of(object), uid_of(object)?).await
    }
}

fn uid_of<K: KubeObject>(object: &K) -> anyhow::Result<&str> {
    let missing = || format!("{} {} has no uid; pass an object that was read", Kind::of::<K>(), Key::of(object));
    object.meta().uid.as_deref().with_context(missing)
}

fn decode<K: KubeObject>(object: Option<Arc<Object>>) -> anyhow::Result<Option<K>> {
    Ok(object.map(|object| object.decode(&Kind::of::<K>())).transpose()?)
}

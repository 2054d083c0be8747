//! What a handler can see and do.

use std::{any::TypeId, marker::PhantomData, sync::Arc};

use anyhow::Context as _;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{NodeName, visit::Visit};
use crate::{
    cluster::Reader,
    cluster::{Answer, ApiError, Write},
    dependent::{Output, Report},
    json::{map_at, remove_at},
    object::{Key, Kind, KubeObject, Object},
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
    pub(super) visit: Arc<Visit>,
    primary: PhantomData<fn() -> P>,
}

impl<P: KubeObject> Context<P> {
    pub(super) fn new(visit: Arc<Visit>) -> Self {
        Self { visit, primary: PhantomData }
    }

    /// 1, and one more for each failure in a row since the primary last changed.
    pub fn attempt(&self) -> u32 {
        self.visit.attempt
    }

    /// Whether no pass has succeeded for this primary since this process started.
    pub fn is_first_sight(&self) -> bool {
        self.visit.previous.is_none()
    }

    /// The primary as the last successful pass in this process saw it. It may hold that pass's own writes too.
    pub fn previous(&self) -> Option<P> {
        self.visit.previous.as_ref()?.decode(&Kind::of::<P>()).ok()
    }

    /// What the workflow came to in this pass, once it has run.
    pub fn report(&self) -> Option<&Report> {
        self.visit.report.get()
    }

    /// Runs the workflow from inside `reconcile`; see `Setup::run_workflow_by_hand`. It runs once a pass at most.
    pub async fn run_workflow(&self) -> anyhow::Result<&Report> {
        self.visit.run_workflow().await
    }

    /// A node's live object. It is an error if the node has none.
    ///
    /// A node can rely on its parents' being current. Outside a pass, this is what the caches show.
    pub fn live<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<T> {
        self.live_all(node)?.into_iter().next().with_context(|| format!("node {node:?} has no live object"))
    }

    /// All of a node's live objects. One that could not be updated is there as it is.
    pub fn live_all<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<Vec<T>> {
        match self.visit.pass.output(node.as_ref(), TypeId::of::<T>())? {
            Output::Objects(kind, objects) => {
                let decode = |object: &Arc<Object>| {
                    self.visit.pass.note_secret(&kind, || object.value());
                    Ok(object.decode(&kind)?)
                };
                objects.iter().map(decode).collect()
            }
            Output::States(states) => states.iter().map(|state| Ok(T::deserialize(state)?)).collect(),
        }
    }

    /// The caches.
    pub fn cache(&self) -> &Reader {
        &self.visit.controller.reader
    }

    /// A client for anything else. Its writes stop when leadership is lost, and reach the caches only by the watch.
    pub fn client(&self) -> &kube::Client {
        &self.visit.controller.estate().client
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
        let patch = |_: &Object, meta: &crate::object::Meta| {
            let now = if map == "labels" { &meta.labels } else { &meta.annotations };
            (now.get(name).map(String::as_str) != value).then(|| json!({"metadata": {map: {name: value}}}))
        };
        self.visit.life.primary.edit(patch).await?;
        Ok(())
    }

    /// Applies an object that is no dependent: it is not marked, watched or cleaned up. The caches show it at once.
    ///
    /// `None` means that it is the primary, and that a handler has deleted it.
    pub async fn apply<K: KubeObject>(&self, object: &K) -> anyhow::Result<Option<K>> {
        let mut body = serde_json::to_value(object)?;
        remove_at(&mut body, "/metadata/managedFields");
        let (kind, key, primary) = (Kind::of::<K>(), Key::of(object), &self.visit.life.primary);
        if kind == primary.estate.kind && key == primary.key {
            if !primary.takes_writes() {
                return Ok(None);
            }
            map_at(&mut body, "metadata")["uid"] = json!(primary.uid);
        }
        decode(self.write(&kind, &key, Write::Apply(&body)).await?)
    }

    /// Sends a JSON merge patch to this very object, never to a namesake. `None` means that it is gone.
    pub async fn patch<K: KubeObject>(&self, object: &K, mut patch: Value) -> anyhow::Result<Option<K>> {
        let (uid, primary) = (uid_of(object)?, &self.visit.life.primary);
        if *uid == *primary.uid {
            return decode(primary.edit(|_, _| Some(patch.clone())).await?);
        }
        map_at(&mut patch, "metadata")["uid"] = json!(uid);
        let (kind, key) = (Kind::of::<K>(), Key::of(object));
        match self.write(&kind, &key, Write::Merge(&patch)).await {
            Ok(answer) => decode(answer),
            Err(error) if error.is_outdated() || error.code() == Some(422) => {
                let now = self.visit.controller.caches().home().refresh(&kind, &key).await?;
                if now.is_some_and(|now| *now.uid == *uid) { Err(error.into()) } else { Ok(None) }
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Deletes this very object, never a namesake. That it is gone already is no error.
    ///
    /// It may be the primary, to which nothing more is then written but the finalizer's removal.
    pub async fn delete<K: KubeObject>(&self, object: &K) -> anyhow::Result<()> {
        let (uid, primary) = (uid_of(object)?, &self.visit.life.primary);
        let delete = Write::Delete { uid, version: None, foreground: false };
        match self.write(&Kind::of::<K>(), &Key::of(object), delete).await {
            Err(error) if !error.is_outdated() => return Err(error.into()),
            _ if *uid == *primary.uid => primary.set_deleted_by_handler(),
            _ => {}
        }
        Ok(())
    }

    async fn write(&self, kind: &Kind, key: &Key, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        let primary = &self.visit.life.primary;
        let manager = primary.estate.identity.manager_for("handler");
        Ok(match primary.estate.send(&primary.key, kind, key, &manager, write).await? {
            Answer::Stored(object) => Some(object),
            Answer::Removed(_) => None,
        })
    }
}

fn uid_of<K: KubeObject>(object: &K) -> anyhow::Result<&str> {
    let missing = || format!("{} {} has no uid; pass an object that was read", Kind::of::<K>(), Key::of(object));
    object.meta().uid.as_deref().with_context(missing)
}

fn decode<K: KubeObject>(object: Option<Arc<Object>>) -> anyhow::Result<Option<K>> {
    Ok(object.map(|object| object.decode(&Kind::of::<K>())).transpose()?)
}

//! Deleting, releasing and marking anew what a marker shows to be ours.

use std::sync::Arc;

use anyhow::bail;
use serde_json::json;

use super::{CONFLICT_TRIES, Estate, Marker, Owned, guard};
use crate::{
    cluster::{Answer, ApiError, Write},
    failure::Retry,
    object::{Kind, Object},
};

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Manner {
    /// Take the marker off and leave the object. The marker can ask for that too.
    pub retain: bool,
    pub foreground: bool,
}

pub(crate) enum Removed {
    /// It no longer exists, or is no longer ours.
    Gone,
    /// Says what it waits for.
    Terminating(String),
}

impl Estate {
    /// Deletes or releases an object, provided that it is still just as `owned` shows it.
    pub async fn remove(&self, owned: &Owned, manner: Manner) -> anyhow::Result<Removed> {
        let Owned { kind, marker, .. } = owned;
        let (key, owner) = (&owned.object.key, marker.owner.place.key());
        let mut object = owned.object.clone();
        for _ in 0..CONFLICT_TRIES {
            let meta = object.meta();
            let retain = manner.retain || marker.retain;
            let answer = if retain {
                let mut patch = marker.eraser(&meta);
                guard(&mut patch, &object, &meta);
                self.write(&owner, kind, key, Write::Merge(&patch)).await
            } else if object.deleting {
                return Ok(terminating(kind, &object));
            } else {
                let version = Some(&*meta.resource_version);
                let delete = Write::Delete { uid: &object.uid, version, foreground: manner.foreground };
                self.write(&owner, kind, key, delete).await
            };
            match answer {
                Ok(Answer::Stored(object)) if !retain => return Ok(terminating(kind, &object)),
                Ok(_) => {
                    tracing::info!("{} {kind} {key}", if retain { "released" } else { "deleted" });
                    return Ok(Removed::Gone);
                }
                Err(error) if error.is_outdated() => {}
                Err(error) => return Err(error.into()),
            }
            let now = self.caches.home().refresh(kind, key).await?.and_then(|now| self.owned(kind, now));
            let Some(now) = now.filter(|now| now.marker.owner.place == marker.owner.place) else {
                return Ok(Removed::Gone);
            };
            let references = now.object.meta().owner_references;
            if now.object.uid != object.uid || now.marker != *marker || references != meta.owner_references {
                return Err(Retry::stale(format!("{kind} {key} changed hands")));
            }
            object = now.object;
        }
        bail!("cannot remove {kind} {key}: it keeps changing")
    }

    /// Puts `marker` on an object as it stands. With `references`, the ownerReference is set or taken away to suit.
    ///
    /// Returns the state after, or `None` if the object was not as read. The caches then show how it is.
    pub async fn mark(
        &self,
        kind: &Kind,
        object: &Arc<Object>,
        marker: &Marker,
        references: bool,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let meta = object.meta();
        let wanted = references.then(|| marker.references(&self.kind, &meta.owner_references));
        let wanted = wanted.filter(|wanted| *wanted != meta.owner_references);
        if wanted.is_none() && marker.is_on(&self.identity, &meta) {
            return Ok(Some(object.clone()));
        }
        let mut patch = json!({"metadata": {}});
        if let Some(wanted) = wanted {
            patch["metadata"]["ownerReferences"] = json!(wanted);
        }
        marker.stamp(&self.identity, &mut patch);
        guard(&mut patch, object, &meta);
        match self.write(&marker.owner.place.key(), kind, &object.key, Write::Merge(&patch)).await {
            Ok(Answer::Stored(object)) => Ok(Some(object)),
            Ok(Answer::Removed(_)) => Ok(None),
            Err(error) if error.is_outdated() => self.caches.home().refresh(kind, &object.key).await.map(|_| None),
            Err(error) => Err(error),
        }
    }
}

fn terminating(kind: &Kind, object: &Object) -> Removed {
    let finalizers = object.meta().finalizers.join(", ");
    let cause = if finalizers.is_empty() { String::new() } else { format!(", held by {finalizers}") };
    Removed::Terminating(format!("{kind} {} is terminating{cause}", object.key))
}

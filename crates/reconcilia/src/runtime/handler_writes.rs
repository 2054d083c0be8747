//! The writes that a handler makes through its `Context`, to objects that are no dependents.

use std::sync::Arc;

use serde_json::{Value, json};

use super::controller::Controller;
use crate::{
    apply::{Pass, StatusChange},
    cluster::{ApiError, Cause, Write},
    json::{map_at, merge_patch},
    object::{Address, Object},
};

pub(super) struct HandlerWrites<'a> {
    pub controller: &'a Controller,
    pub pass: &'a Pass,
}

impl HandlerWrites<'_> {
    /// Sends a merge patch to the object of this uid. `None` means that it is gone.
    pub async fn patch(&self, address: &Address, uid: &str, patch: &Value) -> anyhow::Result<Option<Arc<Object>>> {
        match (self.merge(address, uid, patch).await?, patch.get("status")) {
            // Where a kind has a status subresource, the server passes over the status of any other write.
            (Some(live), Some(status)) if !is_merged(&live.value()["status"], status) => {
                self.merge_status(address, live, status).await
            }
            (live, _) => Ok(live),
        }
    }

    pub async fn write(&self, address: &Address, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        let manager = self.controller.identity().manager_for("handler");
        Ok(self.pass.applier.executor.write(&self.pass.inbox().key, address, (&manager).into(), write).await?.stored())
    }

    /// Sends a handler's apply or patch so that its echo starts no pass.
    ///
    /// An answer is known to be our own doing only if the write was based on a version. So the cached one is tried
    /// first. If that is out of date, somebody else has written, and a pass is due in any case.
    pub async fn write_quietly(
        &self,
        address: &Address,
        write: for<'a> fn(&'a Value) -> Write<'a>,
        body: &Value,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let cached = self.controller.shared.clusters.get(address.cluster).cached(&address.kind, &address.key);
        if let Some(cached) = cached.filter(|cached| cached.version != 0 && write(body).base().is_none()) {
            let mut based = body.clone();
            map_at(&mut based, "metadata")["resourceVersion"] = json!(cached.version.to_string());
            match self.write(address, write(&based)).await {
                Err(error) if error.code() == Some(409) => {}
                answer => return answer,
            }
        }
        self.write(address, write(body)).await
    }

    /// Sends a handler's merge patch to the object of this uid, without regard for a status subresource.
    async fn merge(&self, address: &Address, uid: &str, patch: &Value) -> anyhow::Result<Option<Arc<Object>>> {
        if *uid == *self.pass.inbox().uid {
            return self.pass.primary.edit(|_, _| Some(patch.clone())).await;
        }
        let mut patch = patch.clone();
        map_at(&mut patch, "metadata")["uid"] = json!(uid);
        match self.write_quietly(address, |patch| Write::Merge(patch), &patch).await {
            // A namesake's uid makes the patch invalid (422) before it can conflict.
            Err(error) if error.is_outdated() || error.code() == Some(422) => {
                let now = self.controller.owned().refresh(address).await?;
                if now.is_some_and(|now| *now.uid == *uid) { Err(error.into()) } else { Ok(None) }
            }
            answer => Ok(answer?),
        }
    }

    /// Sends a patch of the status to the subresource, if there is one. `live` is the answer to the same patch elsewhere.
    async fn merge_status(
        &self,
        address: &Address,
        live: Arc<Object>,
        status: &Value,
    ) -> anyhow::Result<Option<Arc<Object>>> {
        let written = if live.uid == self.pass.inbox().uid {
            self.pass.primary.edit_status(|_| Some(StatusChange::Patch(status.clone()))).await
        } else {
            let mut patch = json!({"status": status});
            live.guard(&mut patch, &live.meta());
            self.write(address, Write::MergeStatus(&patch)).await.map_err(anyhow::Error::from)
        };
        let has_no_subresource = |error: &ApiError| matches!(error.cause, Cause::NotServed | Cause::NotFound);
        match written {
            Err(error) if error.downcast_ref().is_some_and(has_no_subresource) => Ok(Some(live)),
            written => written,
        }
    }
}

/// Whether a merge patch would change nothing in `value`.
fn is_merged(value: &Value, patch: &Value) -> bool {
    match patch {
        Value::Object(fields) => fields.iter().all(|(name, patch)| is_merged(&value[name], patch)),
        _ => merge_patch(value, patch).is_none(),
    }
}

//! One job's reads of its primary, and its writes to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::bail;
use serde_json::{Value, json};

use super::{
    applier::{Applier, CONFLICT_TRIES},
    executor::Executor,
    inbox::Inbox,
};
use crate::{
    cluster::{Answer, ApiError, Write},
    failure::Retry,
    object::{Address, ClusterId, Meta, Object},
    ownership::{Identity, Inventory, ObjectId, Owner, asks_to_retain},
};

pub(crate) struct Primary {
    pub inbox: Arc<Inbox>,
    pub address: Address,
    /// Its state when the job began.
    pub at_start: Arc<Object>,
    executor: Arc<dyn Executor>,
}

pub(crate) enum StatusChange {
    Patch(Value),
    Whole(Value),
}

/// The body of a write, and how it is sent.
struct Change {
    body: Value,
    write: for<'a> fn(&'a Value) -> Write<'a>,
}

impl Change {
    fn merge(body: Value) -> Self {
        Self { body, write: |body| Write::Merge(body) }
    }

    fn of_status(change: StatusChange) -> Self {
        match change {
            StatusChange::Patch(patch) => {
                Self { body: json!({"status": patch}), write: |body| Write::MergeStatus(body) }
            }
            StatusChange::Whole(status) => {
                Self { body: json!({"status": status}), write: |body| Write::SetStatus(body) }
            }
        }
    }
}

/// Each method that edits sends the merge patch that its function computes from the latest state, if there is one.
/// It returns the state after, or `None` if the primary is gone or takes no more writes.
impl Primary {
    pub fn new(applier: &Applier, inbox: &Arc<Inbox>) -> Self {
        let address = Address::new(ClusterId::HOME, &applier.owned().primary_kind, &inbox.key);
        Self { inbox: inbox.clone(), address, at_start: inbox.latest(), executor: applier.executor.clone() }
    }

    pub fn owner(&self) -> Owner {
        Owner { id: ObjectId::new(&self.address.kind, &self.address.key), uid: self.inbox.uid.to_string() }
    }

    /// Reads it from the server. `None` means that this uid is gone.
    pub async fn refresh(&self) -> Result<Option<Arc<Object>>, ApiError> {
        let found = self.executor.read_primary(&self.address, &self.at_start).await?;
        let found = found.filter(|found| found.uid == self.inbox.uid);
        match &found {
            Some(object) => self.inbox.post(object),
            None => self.inbox.set_gone(),
        }
        Ok(found)
    }

    /// Fails unless the server shows the primary asking for what it did when the job began.
    ///
    /// A job that lags must not undo what another instance has retained or released. So it reads that dependent, then
    /// asks this, and then writes under the dependent's version.
    pub async fn check_up_to_date(&self) -> anyhow::Result<()> {
        let asks = |primary: &Object| (primary.generation, primary.deleting, asks_to_retain(&primary.meta()));
        match self.refresh().await? {
            Some(now) if asks(&now) == asks(&self.at_start) => self.check_holder(&now.meta()),
            _ => Err(Retry::stale("the primary changed")),
        }
    }

    pub async fn edit(&self, patch: impl Fn(&Object, &Meta) -> Option<Value>) -> anyhow::Result<Option<Arc<Object>>> {
        if self.inbox.takes_writes() {
            self.write(|object, meta| patch(object, meta).map(Change::merge)).await
        } else {
            Ok(None)
        }
    }

    pub async fn edit_status(
        &self,
        change: impl Fn(&Object) -> Option<StatusChange>,
    ) -> anyhow::Result<Option<Arc<Object>>> {
        if self.inbox.takes_writes() {
            self.write(|object, _| change(object).map(Change::of_status)).await
        } else {
            Ok(None)
        }
    }

    pub async fn edit_inventory(
        &self,
        identity: &Identity,
        change: impl Fn(&mut Inventory),
    ) -> anyhow::Result<Option<Arc<Object>>> {
        let is_written = AtomicBool::new(false);
        let patch = |_: &Object, meta: &Meta| {
            let annotations = Inventory::patch(identity, meta, &change);
            is_written.store(!annotations.is_empty(), SeqCst);
            (!annotations.is_empty()).then(|| json!({"metadata": {"annotations": annotations}}))
        };
        let stored = self.edit(patch).await?;
        if let Some(stored) = stored.as_ref().filter(|_| is_written.into_inner() && self.executor.takes_effect())
            && let Some(name) = Inventory::patch(identity, &stored.meta(), &change).keys().next()
        {
            bail!(
                "the server did not keep our annotation {name} on {}; does a webhook or a policy undo that?",
                self.address
            );
        }
        Ok(stored)
    }

    /// Removes our finalizer.
    pub async fn release(&self) -> anyhow::Result<()> {
        self.release_if(|_| true).await
    }

    /// The same, if the state that the write is based on allows it.
    pub async fn release_if(&self, may_go: impl Fn(&Object) -> bool) -> anyhow::Result<()> {
        let release = |object: &Object, meta: &Meta| self.inbox.finalizer.release(meta).filter(|_| may_go(object));
        self.write(|object, meta| release(object, meta).map(Change::merge)).await.map(drop)
    }

    /// Fails if another instance has taken the primary over since the job began.
    fn check_holder(&self, meta: &Meta) -> anyhow::Result<()> {
        let finalizer = &self.inbox.finalizer;
        match finalizer.other_holder(meta) {
            Some(holder) if finalizer.other_holder(&self.at_start.meta()) != Some(holder) => {
                Err(Retry::stale(format!("the instance {holder} has taken {} over", self.address)))
            }
            _ => Ok(()),
        }
    }

    /// The resourceVersion guards every write. A uid alone would not do, because the status subresource ignores it.
    async fn write(&self, change: impl Fn(&Object, &Meta) -> Option<Change>) -> anyhow::Result<Option<Arc<Object>>> {
        let _alone = self.inbox.writing.lock().await;
        let mut tries = 0;
        while !self.inbox.is_gone() {
            let object = self.inbox.latest();
            let meta = object.meta();
            let Some(Change { mut body, write }) = change(&object, &meta) else { return Ok(Some(object)) };
            self.check_holder(&meta)?;
            object.guard(&mut body, &meta);
            tries += 1;
            match self.executor.write_primary(&self.address, &object, write(&body)).await {
                Ok(Answer::Stored(stored)) => {
                    let stored = stored.without_managed_fields().map_or(stored, Arc::new);
                    self.inbox.post_written(object.version, &stored);
                    return Ok(Some(stored));
                }
                Ok(Answer::Removed(_)) => self.inbox.set_gone(),
                // A namesake's uid makes the patch invalid (422) before it can conflict.
                Err(error) if error.is_outdated() || error.code() == Some(422) => {
                    let is_futile = |now: Arc<Object>| now.version == object.version || tries == CONFLICT_TRIES;
                    if self.refresh().await?.is_some_and(is_futile) {
                        return Err(error.into());
                    }
                }
                Err(error) => {
                    if error.may_have_happened() {
                        self.inbox.post_unanswered(object.version);
                    }
                    return Err(error.into());
                }
            }
        }
        Ok(None)
    }
}

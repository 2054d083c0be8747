//! One primary, by uid: its latest known state, and the writes to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use serde_json::Value;

use super::{CONFLICT_TRIES, Estate, ON_DELETE, Owner, Place, guard};
use crate::{
    cluster::{Answer, ApiError, Write},
    object::{Key, Meta, Object},
};

pub(crate) struct Primary {
    pub estate: Arc<Estate>,
    pub key: Key,
    pub uid: Box<str>,
    latest: Mutex<Arc<Object>>,
    /// The first and the last version of our latest run of writes that nobody else came between.
    own_run: Mutex<(u64, u64)>,
    /// Concurrent nodes would only conflict with each other.
    writing: tokio::sync::Mutex<()>,
    was_held: AtomicBool,
    orphaning: AtomicBool,
    deleted_by_handler: AtomicBool,
    gone: AtomicBool,
}

impl Primary {
    pub fn new(estate: Arc<Estate>, object: &Arc<Object>) -> Self {
        let (own_run, writing, was_held, orphaning, deleted_by_handler, gone) = Default::default();
        let (key, uid, latest) = (object.key.clone(), object.uid.clone(), Mutex::new(object.clone()));
        let primary =
            Self { estate, key, uid, latest, own_run, writing, was_held, orphaning, deleted_by_handler, gone };
        primary.see(object);
        primary
    }

    /// Remembers what the finalizers of any one state of this uid show.
    pub fn note_finalizers(&self, object: &Object) {
        if object.deleting || !self.was_held() {
            let meta = object.meta();
            self.was_held.fetch_or(self.estate.hold.is_on(&meta), SeqCst);
            self.orphaning.fetch_or(object.deleting && meta.finalizers.iter().any(|name| name == "orphan"), SeqCst);
        }
    }

    /// Takes in a state of this uid, in whatever order states come.
    pub fn see(&self, object: &Arc<Object>) {
        self.note_finalizers(object);
        let mut latest = self.latest.lock();
        if object.version >= latest.version {
            *latest = object.clone();
        }
    }

    pub fn latest(&self) -> Arc<Object> {
        self.latest.lock().clone()
    }

    /// The latest state if only our own writes lie between `seen` and it, and otherwise `seen`.
    pub fn after_own_writes(&self, seen: &Arc<Object>) -> Arc<Object> {
        let (latest, (first, last)) = (self.latest(), *self.own_run.lock());
        let is_ours = last != 0 && (first..=last).contains(&seen.version) && latest.version == last;
        if is_ours { latest } else { seen.clone() }
    }

    pub fn owner(&self) -> Owner {
        Owner { place: Place::new(&self.estate.kind, &self.key), uid: self.uid.to_string() }
    }

    /// Whether this process has seen our finalizer on it.
    pub fn was_held(&self) -> bool {
        self.was_held.load(SeqCst)
    }

    /// Whether its dependents are to outlive it.
    pub fn retains(&self) -> bool {
        self.orphaning.load(SeqCst) || self.latest().meta().annotation(ON_DELETE) == Some("retain")
    }

    pub fn retain_all(&self) {
        self.orphaning.store(true, SeqCst);
    }

    pub fn is_gone(&self) -> bool {
        self.gone.load(SeqCst)
    }

    pub fn set_gone(&self) {
        self.gone.store(true, SeqCst);
    }

    /// After this, nothing is written to it but the finalizer's removal.
    pub fn set_deleted_by_handler(&self) {
        self.deleted_by_handler.store(true, SeqCst);
    }

    pub fn takes_writes(&self) -> bool {
        !self.is_gone() && !self.deleted_by_handler.load(SeqCst)
    }

    /// Whether it is gone or on its way.
    pub fn is_ending(&self) -> bool {
        !self.takes_writes() || self.latest().deleting
    }

    /// Reads it from the server. `None` means that this uid is gone.
    pub async fn refresh(&self) -> Result<Option<Arc<Object>>, ApiError> {
        let found = self
            .estate
            .caches
            .home()
            .refresh(&self.estate.kind, &self.key)
            .await?
            .filter(|found| found.uid == self.uid);
        match &found {
            Some(object) => self.see(object),
            None => self.set_gone(),
        }
        Ok(found)
    }

    /// Sends the merge patch that `patch` computes from the latest state, if any, and returns the state after.
    ///
    /// `None` means that the primary is gone or takes no more writes.
    pub async fn edit(&self, patch: impl Fn(&Object, &Meta) -> Option<Value>) -> Result<Option<Arc<Object>>, ApiError> {
        if self.takes_writes() { self.write(false, patch).await } else { Ok(None) }
    }

    pub async fn edit_status(
        &self,
        patch: impl Fn(&Object, &Meta) -> Option<Value>,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        if self.takes_writes() { self.write(true, patch).await } else { Ok(None) }
    }

    /// Removes our finalizer.
    pub async fn release(&self) -> Result<(), ApiError> {
        self.write(false, |_, meta| self.estate.hold.release(meta)).await.map(drop)
    }

    /// The resourceVersion guards every write. A uid alone would not do: the status subresource ignores it.
    async fn write(
        &self,
        status: bool,
        patch: impl Fn(&Object, &Meta) -> Option<Value>,
    ) -> Result<Option<Arc<Object>>, ApiError> {
        let _alone = self.writing.lock().await;
        let Estate { identity, kind, .. } = &*self.estate;
        let mut tries = 0;
        while !self.is_gone() {
            let object = self.latest();
            let meta = object.meta();
            let Some(mut body) = patch(&object, &meta) else { return Ok(Some(object)) };
            guard(&mut body, &object, &meta);
            let write = if status { Write::MergeStatus(&body) } else { Write::Merge(&body) };
            tries += 1;
            let manager = identity.manager_for("primary");
            match self.estate.send(&self.key, kind, &self.key, &manager, write).await {
                Ok(Answer::Stored(stored)) => {
                    let stored = stored.without_managed_fields().map_or(stored, Arc::new);
                    let run = &mut *self.own_run.lock();
                    *run = (if run.1 == object.version { run.0 } else { object.version }, stored.version);
                    self.see(&stored);
                    return Ok(Some(stored));
                }
                Ok(Answer::Removed(_)) => self.set_gone(),
                // A namesake's uid makes the patch invalid (422) before it can conflict.
                Err(error) if error.is_outdated() || error.code() == Some(422) => {
                    let unchanged = |now: Arc<Object>| now.version == object.version || tries == CONFLICT_TRIES;
                    if self.refresh().await?.is_some_and(unchanged) {
                        return Err(error);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}

//! All that is kept about one primary while we reconcile it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{daemon::Crew, events::Allowance, farewell::Farewell};
use crate::{cluster::Change, dependent::Memory, object::Object, ownership::Primary};

pub(super) struct Life {
    pub primary: Arc<Primary>,
    pub memory: Arc<Memory>,
    /// Shared with an earlier life of the same uid, which left the selector and came back.
    pub farewell: Arc<Farewell>,
    pub notes: Mutex<Notes>,
}

#[derive(Default)]
pub(super) struct Notes {
    /// The state that the last successful pass saw, with that pass's own writes.
    pub previous: Option<Arc<Object>>,
    pub crew: Option<Arc<Crew>>,
    pub events: Option<Box<Allowance>>,
    /// A digest of a status write that the server did not keep as sent, and of what it kept.
    pub futile_status: Option<String>,
    /// What each per-primary poll last saw.
    pub polled: Vec<(usize, u64)>,
    /// Held until the first visit, by a primary of the first list.
    pub first_list: Option<TaskTrackerToken>,
}

impl Life {
    pub fn new(primary: Primary, farewell: Option<Arc<Farewell>>) -> Arc<Self> {
        let (memory, notes) = Default::default();
        Arc::new(Self { primary: Arc::new(primary), memory, farewell: farewell.unwrap_or_default(), notes })
    }

    /// A departure pairs the content before it with the version after, so no write may be based on it.
    pub fn see(&self, change: &Change) {
        match &change.new {
            Some(object) => {
                self.primary.see(object);
                // The same state, so one copy can serve.
                if let Some(previous) = self
                    .notes
                    .lock()
                    .previous
                    .as_mut()
                    .filter(|previous| previous.version == object.version && object.version != 0)
                {
                    *previous = object.clone();
                }
            }
            None => change.old.iter().for_each(|last| self.primary.note_finalizers(last)),
        }
    }

    pub fn crew(&self) -> Option<Arc<Crew>> {
        self.notes.lock().crew.clone()
    }
}

impl PartialEq for Life {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

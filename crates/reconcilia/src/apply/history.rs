//! What this process remembers of a primary's dependents beyond their live state. A calm object has no history.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    object::{Address, Object},
    ownership::{MARKER, Marker, Owned},
    plan::{Drift, Fight, Target, Undoing},
};

#[derive(Default)]
pub(crate) struct History {
    /// Its last state with our marker, if somebody else has since deleted it or taken the marker off.
    pub departed: Option<Arc<Object>>,
    pub(super) predecessor: Option<Predecessor>,
    pub(super) stray: Option<Box<Stray>>,
    /// The stray that it may be, since an update has got no answer.
    pub(super) suspect: Option<Box<Stray>>,
    pub(super) fight: Option<Fight>,
    pub(super) futile: Option<Futile>,
    /// Whether it is a Job that was seen before it had finished.
    pub(super) was_running: bool,
    /// Its last state with all its generated values, from which they are put back.
    pub(super) generated: Option<Arc<Object>>,
    /// That we have created it and have yet to sign it, with its uid unless the answer was lost.
    pub(super) unsigned: Option<Option<Box<str>>>,
}

impl History {
    /// Takes note that the object is there and ours, so that what was noted of its absence no longer holds.
    pub(super) fn note_presence(&mut self, live: &Object) {
        (self.predecessor, self.suspect) = (None, None);
        self.departed.take_if(|last| last.version <= live.version);
    }

    fn is_calm(&self) -> bool {
        let Self { departed, predecessor, stray, suspect, fight, futile, was_running, generated, unsigned } = self;
        let has_no_states = departed.is_none() && predecessor.is_none() && stray.is_none() && generated.is_none();
        has_no_states && suspect.is_none() && fight.is_none() && futile.is_none() && !was_running && unsigned.is_none()
    }
}

/// A drift that an update has not changed, because admission, or the author's own test, will have it so.
#[derive(PartialEq)]
pub(super) struct Futile {
    uid: Box<str>,
    /// The generation, or the version where a change may leave that as it is.
    revision: u64,
    desire: String,
    drift: Drift,
}

impl Futile {
    pub fn new(target: &Target, live: &Object, drift: &Drift) -> Self {
        let is_in_spec = |field: &String| field.starts_with("/spec/");
        let generation = live.generation.filter(|_| match drift {
            Drift::Undone(Undoing::Changed { fields, .. }) => !fields.is_empty() && fields.iter().all(is_in_spec),
            _ => false,
        });
        let revision = generation.map_or(live.version, i64::unsigned_abs);
        Self { uid: live.uid.clone(), revision, desire: target.private_digest(), drift: drift.clone() }
    }
}

/// An object that came back from a write of ours without our labels or our marker.
#[derive(Clone)]
pub(super) struct Stray {
    uid: Box<str>,
    marker: Marker,
    /// What admission left of the marker.
    left: Option<String>,
}

impl Stray {
    pub fn new(marker: &Marker, answer: &Object) -> Self {
        Self { left: answer.meta().annotations.get(MARKER).cloned(), ..Self::unmarked(marker, answer) }
    }

    /// What `object` is if admission has left nothing of its marker.
    pub fn unmarked(marker: &Marker, object: &Object) -> Self {
        Self { uid: object.uid.clone(), marker: marker.clone(), left: None }
    }

    /// The object with the marker that it should have, if it is this one and nobody has claimed it since.
    pub fn recognise(&self, address: &Address, live: &Arc<Object>) -> Option<Owned> {
        let meta = live.meta();
        let has_other_owner =
            meta.owner_references.iter().any(|it| it.controller == Some(true) && !self.marker.is_owner(it));
        (live.uid == self.uid && meta.annotation(MARKER) == self.left.as_deref() && !has_other_owner).then(|| Owned {
            address: address.clone(),
            object: live.clone(),
            marker: self.marker.clone(),
        })
    }
}

/// An object that we have deleted in order to make it again.
#[derive(Clone)]
pub(super) struct Predecessor {
    pub object: Arc<Object>,
    pub failed_creates: u32,
}

/// No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Histories(Mutex<BTreeMap<Address, History>>);

impl Histories {
    /// Changes an object's history, which is begun if it has none.
    pub fn edit<T>(&self, address: &Address, edit: impl FnOnce(&mut History) -> T) -> T {
        edit(self.0.lock().entry(address.clone()).or_default())
    }

    pub(super) fn edit_existing(&self, address: &Address, edit: impl FnOnce(&mut History)) {
        if let Some(history) = self.0.lock().get_mut(address) {
            edit(history);
        }
    }

    pub(super) fn note_signature(&self, address: &Address) {
        let mut all = self.0.lock();
        if all.get_mut(address).is_some_and(|history| history.unsigned.take().is_some() && history.is_calm()) {
            all.remove(address);
        }
    }

    /// Looks for something in an object's history, if it has one.
    pub(super) fn find<T>(&self, address: &Address, find: impl FnOnce(&mut History) -> Option<T>) -> Option<T> {
        find(self.0.lock().get_mut(address)?)
    }

    pub(super) fn addresses(&self) -> Vec<Address> {
        self.0.lock().keys().cloned().collect()
    }

    /// A stray is not forgotten, since its history may be all that says whose it is.
    pub(super) fn forget(&self, address: &Address) {
        let mut all = self.0.lock();
        if all.get(address).is_some_and(|history| history.stray.is_none()) {
            all.remove(address);
        }
    }
}

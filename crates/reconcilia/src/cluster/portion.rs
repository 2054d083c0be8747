//! The part of one kind that a sharded replica keeps, and what it knows of the rest.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::{health::Epoch, share::Share};
use crate::{
    object::{Buckets, Key, Kind, Object},
    ownership::{Marker, Reading},
    plan::named_primary,
};

/// Which of the objects a sharded replica keeps. One that names no primary is kept by all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    Whole,
    /// Those whose marker names a primary in one of its buckets.
    ByMarker,
    /// Those whose Pod template has named such a primary.
    ByPodTemplate,
}

pub(super) struct Portion {
    pub share: Arc<Share>,
    sharing: Sharing,
    /// A hash of the key of each object that has been passed over. No other lock is taken under this one.
    passed_over: Mutex<BTreeSet<u64>>,
    /// Once an author has asked for the rest, all is kept. The lists of this epoch are the first to have it.
    whole_from: OnceLock<Epoch>,
}

fn hash(key: &Key) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(key)
}

impl Portion {
    pub fn new(share: Arc<Share>, sharing: Sharing) -> Self {
        Self { share, sharing, passed_over: Mutex::default(), whole_from: OnceLock::new() }
    }

    pub fn keeps_all(&self) -> bool {
        self.sharing == Sharing::Whole || self.whole_from.get().is_some()
    }

    /// Whether an object is to be stored. Of one that is not, it takes note.
    pub fn admits(&self, kind: &Kind, object: &Object) -> bool {
        if self.keeps_all() || self.share.cached() == Buckets::ALL {
            return true;
        }
        let meta = object.meta();
        let primaries = match self.sharing {
            Sharing::ByPodTemplate => Vec::from_iter(named_primary(&meta).map(|(_, key)| key)),
            _ => match Marker::read(kind, &object.key, &meta) {
                Reading::Marked(marker) => marker.owners().map(|owner| owner.id.key()).collect(),
                Reading::Unmarked | Reading::Unreadable(_) => Vec::new(),
            },
        };
        let is_admitted = primaries.is_empty() || primaries.iter().any(|primary| self.share.cached().cover(primary));
        self.passed_over.lock().extend((!is_admitted).then(|| hash(&object.key)));
        is_admitted
    }

    pub fn note_departure(&self, key: &Key) {
        self.passed_over.lock().remove(&hash(key));
    }

    pub fn may_have_passed_over(&self, key: &Key) -> bool {
        self.passed_over.lock().contains(&hash(key))
    }

    /// Keeps all from now on, and returns the epoch that the lists must be of for the cache to have it.
    pub fn make_whole(&self) -> Epoch {
        match self.sharing {
            Sharing::Whole => Epoch::default(),
            _ => *self.whole_from.get_or_init(|| self.share.ask_for_list()),
        }
    }
}

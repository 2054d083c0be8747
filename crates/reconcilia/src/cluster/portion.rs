//! The part of one kind that a sharded replica keeps.

use std::sync::{Arc, OnceLock};

use super::{health::Epoch, passed_over::Owners, share::Share};
use crate::{
    object::{Buckets, Kind, Object},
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
    /// Once an author has asked for the rest, all is kept. The lists of this epoch are the first to have it.
    whole_from: OnceLock<Epoch>,
}

impl Portion {
    pub fn new(share: Arc<Share>, sharing: Sharing) -> Self {
        Self { share, sharing, whole_from: OnceLock::new() }
    }

    pub fn keeps_all(&self) -> bool {
        self.sharing == Sharing::Whole || self.whole_from.get().is_some()
    }

    pub fn keeps_those_of(&self, owners: Owners) -> bool {
        self.keeps_all() || !(owners.buckets & self.share.cached()).is_empty()
    }

    /// The owners of an object that only other replicas keep.
    pub fn foreign_owners(&self, kind: &Kind, object: &Object) -> Option<Owners> {
        if self.keeps_all() || self.share.cached() == Buckets::ALL {
            return None;
        }
        let meta = object.meta();
        let primaries = match self.sharing {
            Sharing::ByPodTemplate => Vec::from_iter(named_primary(&meta).map(|(_, key)| key)),
            _ => match Marker::read(kind, &object.key, &meta) {
                Reading::Marked(marker) => marker.owners().map(|owner| owner.id.key()).collect(),
                Reading::Unmarked | Reading::Unreadable(_) => Vec::new(),
            },
        };
        Some(Owners::of(&primaries)).filter(|owners| !primaries.is_empty() && !self.keeps_those_of(*owners))
    }

    /// Keeps all from now on, and returns the epoch that the lists must be of for the cache to have it.
    pub fn make_whole(&self) -> Epoch {
        match self.sharing {
            Sharing::Whole => Epoch::default(),
            _ => *self.whole_from.get_or_init(|| self.share.ask_for_list()),
        }
    }
}

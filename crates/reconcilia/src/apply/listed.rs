//! External things that a listing showed to be tagged for a primary that we do not have.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{object::Key, ownership::Marker};

#[derive(Clone)]
pub(crate) struct ListedThing {
    pub node: usize,
    pub tag: Marker,
    pub id: Option<String>,
}

/// The things by owner. No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Listed(Mutex<BTreeMap<Key, Vec<ListedThing>>>);

impl Listed {
    pub fn of(&self, owner: &Key) -> Vec<ListedThing> {
        self.0.lock().get(owner).cloned().unwrap_or_default()
    }

    pub fn owners(&self) -> Vec<Key> {
        self.0.lock().keys().cloned().collect()
    }

    /// Replaces the things of one node, and returns the owners that have gained one.
    pub(super) fn replace(&self, node: usize, things: Vec<ListedThing>) -> Vec<Key> {
        let mut all = self.0.lock();
        let owner = |thing: &ListedThing| thing.tag.owner.id.key();
        let is_new = |new: &&ListedThing| all.get(&owner(new)).into_iter().flatten().all(|old| old.tag != new.tag);
        let gained = things.iter().filter(is_new).map(owner).collect();
        all.retain(|_, things| {
            things.retain(|thing| thing.node != node);
            !things.is_empty()
        });
        for thing in things {
            all.entry(owner(&thing)).or_default().push(thing);
        }
        gained
    }

    pub(super) fn forget(&self, owner: &Key, node: usize, name: &str) {
        let mut all = self.0.lock();
        let Some(things) = all.get_mut(owner) else { return };
        things.retain(|thing| thing.node != node || thing.tag.object.name != name);
        if things.is_empty() {
            all.remove(owner);
        }
    }
}

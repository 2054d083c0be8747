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

/// One owner's things, by node and name.
type Things = BTreeMap<(usize, String), Vec<ListedThing>>;

/// The things by owner. No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Listed(Mutex<BTreeMap<Key, Things>>);

impl Listed {
    pub fn of(&self, owner: &Key) -> Vec<ListedThing> {
        self.0.lock().get(owner).into_iter().flat_map(Things::values).flatten().cloned().collect()
    }

    pub fn owners(&self) -> Vec<Key> {
        self.0.lock().keys().cloned().collect()
    }

    /// Replaces the things of one node, and returns the owners that have gained one.
    pub(super) fn replace(&self, node: usize, things: Vec<ListedThing>) -> Vec<Key> {
        let mut all = self.0.lock();
        let owner = |thing: &ListedThing| thing.tag.owner.id.key();
        let name = |thing: &ListedThing| (node, thing.tag.object.name.clone());
        let is_new = |new: &&ListedThing| {
            let namesakes = all.get(&owner(new)).and_then(|things| things.get(&name(new)));
            namesakes.into_iter().flatten().all(|old| old.tag != new.tag)
        };
        let gained = things.iter().filter(is_new).map(owner).collect();
        all.retain(|_, things| {
            things.retain(|(of, _), _| *of != node);
            !things.is_empty()
        });
        for thing in things {
            all.entry(owner(&thing)).or_default().entry(name(&thing)).or_default().push(thing);
        }
        gained
    }

    pub(super) fn forget(&self, owner: &Key, node: usize, name: &str) {
        let mut all = self.0.lock();
        let Some(things) = all.get_mut(owner) else { return };
        things.remove(&(node, name.into()));
        if things.is_empty() {
            all.remove(owner);
        }
    }
}

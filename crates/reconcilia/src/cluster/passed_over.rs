//! What a sharded replica remembers of the objects that only the others keep.
//!
//! It is enough to tell which of them a primary has when its bucket comes here, and whether an answer shows the very
//! state that the watch has passed over. Such an answer can take that state's place.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use crate::object::{Bucket, Buckets, Key, Object};

/// The primaries that an object names, in 16 bytes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Owners {
    pub buckets: Buckets,
    /// That of the only one, or else [`SEVERAL`].
    hash: u64,
}

const SEVERAL: u64 = 0;

impl Owners {
    pub fn of(primaries: &[Key]) -> Self {
        let hash = if let [only] = primaries { hash(only) } else { SEVERAL };
        Self { buckets: primaries.iter().map(Bucket::of).collect(), hash }
    }
}

fn hash(primary: &Key) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(primary)
}

#[derive(Default)]
pub(super) struct PassedOver {
    /// The version and the owners of each.
    by_key: BTreeMap<Key, (u64, Owners)>,
    by_owner: BTreeSet<(u64, Key)>,
}

impl PassedOver {
    pub fn note(&mut self, object: &Object, owners: Owners) {
        self.forget(&object.key);
        self.by_key.insert(object.key.clone(), (object.version, owners));
        self.by_owner.insert((owners.hash, object.key.clone()));
    }

    pub fn forget(&mut self, key: &Key) {
        if let Some((key, (_, owners))) = self.by_key.remove_entry(key) {
            self.by_owner.remove(&(owners.hash, key));
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Key) -> bool) {
        self.by_key.retain(|key, _| is_kept(key));
        self.by_owner.retain(|(_, key)| is_kept(key));
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_key.keys()
    }

    pub fn version(&self, key: &Key) -> Option<u64> {
        self.by_key.get(key).map(|(version, _)| *version)
    }

    pub fn owners(&self, key: &Key) -> Option<Owners> {
        self.by_key.get(key).map(|(_, owners)| *owners)
    }

    /// The keys of all that a primary may have: its own, and what its bucket shares with others.
    pub fn of(&self, primary: &Key) -> Vec<Key> {
        let with = |hash: u64| self.by_owner.range((hash, Key::named(""))..).take_while(move |(it, _)| *it == hash);
        let (keys, bucket) = (with(hash(primary)).chain(with(SEVERAL)).map(|(_, key)| key), Bucket::of(primary));
        keys.filter(|key| self.owners(key).is_some_and(|owners| owners.buckets.contain(bucket))).cloned().collect()
    }
}

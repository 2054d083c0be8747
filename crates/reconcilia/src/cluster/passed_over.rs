//! What a sharded replica remembers of the objects that only the others keep.
//!
//! It is enough to tell which of them a primary has when its bucket comes here, and whether an answer shows the very
//! state that the watch has passed over. Such an answer can take that state's place.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use crate::object::{Bucket, Buckets, Key, Object};

/// The primaries that an object names, in 16 bytes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Owners {
    pub buckets: Buckets,
    /// The bits of all their hashes together.
    hashes: u64,
}

impl Owners {
    pub fn of(primaries: &[Key]) -> Self {
        let hash = |primary| BuildHasherDefault::<DefaultHasher>::default().hash_one(primary);
        let hashes = primaries.iter().fold(0, |all, primary| all | hash(primary));
        Self { buckets: primaries.iter().map(Bucket::of).collect(), hashes }
    }

    /// It errs only towards yes.
    fn may_include(self, other: Self) -> bool {
        (other.buckets - self.buckets).is_empty() && self.hashes & other.hashes == other.hashes
    }
}

/// The version and the owners of each.
#[derive(Default)]
pub(super) struct PassedOver(BTreeMap<Key, (u64, Owners)>);

impl PassedOver {
    pub fn note(&mut self, object: &Object, owners: Owners) {
        self.0.insert(object.key.clone(), (object.version, owners));
    }

    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Key) -> bool) {
        self.0.retain(|key, _| is_kept(key));
    }

    pub fn version(&self, key: &Key) -> Option<u64> {
        self.0.get(key).map(|(version, _)| *version)
    }

    pub fn owners(&self, key: &Key) -> Option<Owners> {
        self.0.get(key).map(|(_, owners)| *owners)
    }

    /// The keys of all that a primary may have.
    pub fn of(&self, primary: &Key) -> Vec<Key> {
        let primary = Owners::of(std::slice::from_ref(primary));
        self.0.iter().filter(|(_, (_, owners))| owners.may_include(primary)).map(|(key, _)| key.clone()).collect()
    }
}

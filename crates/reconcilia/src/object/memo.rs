//! What has been found true of a state, so that a later pass need not decode it again.

use std::{
    hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState},
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Its keys are this process's secret, so nobody can choose two texts that it takes for the same.
pub(super) fn hasher() -> DefaultHasher {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.build_hasher()
}

/// The hash of the last value that has passed one test, or else 0.
#[derive(Default)]
pub(crate) struct Memo(AtomicU64);

impl Memo {
    /// Whether `value` is known to pass.
    pub fn holds(&self, value: impl Hash) -> bool {
        let noted = self.0.load(Relaxed);
        noted != 0 && noted == hash_of(value)
    }

    pub fn note(&self, value: impl Hash) {
        self.0.store(hash_of(value), Relaxed);
    }
}

impl Clone for Memo {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = hasher();
    value.hash(&mut hasher);
    hasher.finish()
}

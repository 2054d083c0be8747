//! What is kept about one primary's dependents from pass to pass.

use std::{collections::HashMap, sync::atomic::AtomicBool};

use parking_lot::Mutex;

use super::observed::Interest;
use crate::object::{Key, Kind};

#[derive(Default)]
pub(crate) struct Memory {
    /// Objects that may be ours although no cache shows them, and how often each was doubted. One GET settles each.
    doubts: Mutex<HashMap<(Kind, Key), u64>>,
    /// What each observed node reads.
    pub(super) interests: Mutex<HashMap<usize, Vec<Interest>>>,
    /// Whether teardown has looked for the desired names.
    pub(super) probed: AtomicBool,
}

pub(super) struct Doubt {
    pub kind: Kind,
    pub key: Key,
    times: u64,
}

impl Memory {
    pub fn doubt(&self, kind: &Kind, key: &Key) {
        *self.doubts.lock().entry((kind.clone(), key.clone())).or_default() += 1;
    }

    pub(super) fn doubts(&self) -> Vec<Doubt> {
        let doubts = self.doubts.lock();
        doubts.iter().map(|((kind, key), &times)| Doubt { kind: kind.clone(), key: key.clone(), times }).collect()
    }

    pub(super) fn settled(&self, kind: &Kind, key: &Key) {
        self.settle_if((kind.clone(), key.clone()), |_| true);
    }

    /// A read does not settle a doubt that was raised while it was under way.
    pub(super) fn answered(&self, doubt: Doubt) {
        self.settle_if((doubt.kind, doubt.key), |times| times == doubt.times);
    }

    fn settle_if(&self, object: (Kind, Key), test: impl FnOnce(u64) -> bool) {
        let mut doubts = self.doubts.lock();
        if doubts.get(&object).copied().is_some_and(test) {
            doubts.remove(&object);
        }
        if doubts.is_empty() {
            doubts.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_that_is_raised_during_a_read_outlasts_it() {
        let (memory, kind, key) = (Memory::default(), Kind::cluster("v1", "Node", "nodes"), Key::named("a"));
        memory.doubt(&kind, &key);
        let asked = memory.doubts().remove(0);
        memory.doubt(&kind, &key);
        memory.answered(asked);
        memory.answered(memory.doubts().pop().expect("the second doubt is lost"));
        assert!(memory.doubts().is_empty());
    }
}

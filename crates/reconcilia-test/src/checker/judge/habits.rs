//! What an operator does when there is no fault, and so is meant to do.

use std::collections::BTreeSet;

use super::object::Address;

#[derive(Default, Clone)]
pub(in crate::checker) struct Habits {
    /// The names at which it writes to an object that it did not make.
    pub(super) foreign_names: BTreeSet<Address>,
    /// The nodes whose objects its teardown deletes, and which are therefore not left to the garbage collector.
    pub(super) torn_down_nodes: BTreeSet<String>,
}

impl Habits {
    pub fn union(&self, other: &Self) -> Self {
        Self {
            foreign_names: &self.foreign_names | &other.foreign_names,
            torn_down_nodes: &self.torn_down_nodes | &other.torn_down_nodes,
        }
    }

    /// Each replay has a prefix of its own in its names, so habits pass between replays with `*` in its place.
    pub(super) fn renamed(&self, from: &str, to: &str) -> Self {
        let rename = |mut address: Address| {
            address.name = address.name.replace(from, to);
            address.collection.namespace = address.collection.namespace.replace(from, to);
            address
        };
        Self { foreign_names: self.foreign_names.iter().cloned().map(rename).collect(), ..self.clone() }
    }
}

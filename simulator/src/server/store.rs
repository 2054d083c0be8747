//! etcd: the objects, and the log of commits that watches and paged lists read.

use std::{collections::BTreeMap, rc::Rc};

use serde_json::{Value, json};

use super::{
    address::{Address, Kind},
    object::Object,
    reply::{Failure, not_found},
};

/// One change of one object.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Commit {
    pub revision: u64,
    pub address: Address,
    pub before: Option<Rc<Object>>,
    pub after: Option<Rc<Object>>,
}

#[derive(Clone)]
pub(super) struct Store {
    name: &'static str,
    objects: BTreeMap<Address, Rc<Object>>,
    /// The revision before the first commit of the log.
    compacted: u64,
    log: Vec<Commit>,
    uids: u64,
}

impl Store {
    pub fn new(name: &'static str) -> Self {
        // No object ever has version 1, on which a create by apply relies.
        Self { name, objects: BTreeMap::new(), compacted: 10, log: Vec::new(), uids: 0 }
    }

    pub fn revision(&self) -> u64 {
        self.compacted + self.log.len() as u64
    }

    pub fn new_uid(&mut self) -> String {
        self.uids += 1;
        format!("{}-{}", self.name, self.uids)
    }

    pub fn get(&self, address: &Address) -> Option<&Rc<Object>> {
        self.objects.get(address)
    }

    pub fn find(&self, address: &Address) -> Result<Rc<Object>, Failure> {
        self.get(address).cloned().ok_or_else(|| not_found(address))
    }

    pub fn objects(&self) -> impl Iterator<Item = &Rc<Object>> {
        self.objects.values()
    }

    pub fn put(&mut self, address: &Address, mut value: Value) -> Rc<Object> {
        value["metadata"]["resourceVersion"] = json!((self.revision() + 1).to_string());
        let object = Rc::new(Object::new(address, value));
        let before = self.objects.insert(address.clone(), object.clone());
        self.commit(address, before, Some(object.clone()));
        object
    }

    pub fn remove(&mut self, address: &Address) {
        let before = self.objects.remove(address);
        self.commit(address, before, None);
    }

    fn commit(&mut self, address: &Address, before: Option<Rc<Object>>, after: Option<Rc<Object>>) {
        self.log.push(Commit { revision: self.revision() + 1, address: address.clone(), before, after });
    }

    /// A revision that is yet to come is accepted, as it is by the real server.
    pub fn since(&self, revision: u64) -> Option<&[Commit]> {
        Some(self.log.get(usize::try_from(revision.checked_sub(self.compacted)?).ok()?..).unwrap_or_default())
    }

    /// The objects of a kind as they were at `revision`.
    pub fn at(&self, revision: u64, kind: Kind) -> Option<Vec<Rc<Object>>> {
        let of_kind = self.objects.iter().filter(|(address, _)| address.kind == kind);
        let mut objects: BTreeMap<_, _> = of_kind.map(|(address, object)| (address, Some(object))).collect();
        for commit in self.since(revision)?.iter().rev().filter(|commit| commit.address.kind == kind) {
            objects.insert(&commit.address, commit.before.as_ref());
        }
        Some(objects.into_values().flatten().cloned().collect())
    }

    pub fn compact(&mut self) {
        self.compacted = self.revision();
        self.log.clear();
    }

    pub fn restore(&mut self, backup: &Self, bump: bool) {
        let (uids, leap) = (self.uids, self.revision() + 1_000_000);
        *self = Self { uids, ..backup.clone() };
        if bump {
            self.log.clear();
            self.compacted = leap;
        }
    }
}

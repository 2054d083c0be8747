//! An object's decoded metadata. It is too large to keep for every object, and asked for many times in a row.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;

/// The metadata that decisions rest on.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta {
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<OwnerReference>,
    pub deletion_timestamp: Option<String>,
    pub deletion_grace_period_seconds: Option<i64>,
}

impl Meta {
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations.get(name).map(String::as_str)
    }
}

/// Stands for the metadata of one text. A uid and a version would not do: a restore or a dry run can repeat them.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct MetaId(u64);

/// Enough for a primary and the dependents that its pass has in hand.
const REMEMBERED: usize = 16;

thread_local! {
    /// The latest comes first.
    static RECENT: RefCell<VecDeque<(MetaId, Arc<Meta>)>> = RefCell::default();
}

impl MetaId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    /// What this thread has lately decoded for it, or else what `decode` gives.
    pub fn recall_or(self, decode: impl Fn() -> Meta) -> Arc<Meta> {
        let recall = |recent: &mut VecDeque<(Self, Arc<Meta>)>| {
            if let Some((_, meta)) = recent.iter().find(|(id, _)| *id == self) {
                return meta.clone();
            }
            let meta = Arc::new(decode());
            recent.truncate(REMEMBERED - 1);
            recent.push_front((self, meta.clone()));
            meta
        };
        // A thread that is ending may have dropped it already.
        RECENT.try_with(|recent| recall(&mut recent.borrow_mut())).unwrap_or_else(|_| Arc::new(decode()))
    }
}

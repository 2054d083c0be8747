//! Makes a cache fresh without ending its watch.
//!
//! After an election or a move of buckets, a cache must have all that the previous holder did. A watch that has never
//! broken is likely to, and a list can prove it. Meanwhile changes keep coming, and each is reported once.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::sleep;

use super::{
    cache::Cache,
    client::Client,
    collection::{self, Query},
    store::Store,
};
use crate::object::{Key, Object};

/// The watch gets so many pauses to catch up with the list.
const PAUSES: u32 = 50;
const PAUSE: Duration = Duration::from_millis(20);

/// Lists, takes in what the cache lacks of the buckets that are new to it, and tells whether the watch has shown all the rest.
pub(super) async fn recheck(client: &Client, cache: &Cache, watch: &str, query: &Query) -> bool {
    let relist = cache.with_store(Store::begin_relist);
    let known = cache.store().highest_version(&relist, watch);
    let (mut listed, mut is_belied) = (BTreeMap::new(), false);
    let each = |object: Object| {
        let object = cache.trim(&object).unwrap_or(object);
        // After a restore, a version may stand for a second state.
        let seen = cache.store().seen(&object.key).cloned();
        is_belied |= seen.is_some_and(|seen| seen.version == object.version && !seen.is_same_state(&object));
        listed.insert(object.key.clone(), object.version);
        cache.take_in(object, None);
    };
    let version = collection::list(client, query, each).await.ok().and_then(|version| version.parse().ok());
    let Some(version) = version.filter(|version| *version >= known.max(1) && !is_belied) else { return false };
    let mut outstanding = Outstanding::new(&cache.store(), watch, listed, version);
    for _ in 0..PAUSES {
        if outstanding.is_met_by(&cache.store()) {
            return true;
        }
        sleep(PAUSE).await;
    }
    false
}

/// What a list has shown and the watch may not have.
pub(super) struct Outstanding {
    /// Each key with its version in the list, if that has it.
    keys: Vec<(Key, Option<u64>)>,
    list_version: u64,
}

impl Outstanding {
    pub fn new(store: &Store, watch: &str, listed: BTreeMap<Key, u64>, list_version: u64) -> Self {
        let unlisted = store.keys_of(watch).filter(|key| !listed.contains_key(key));
        let mut keys = Vec::from_iter(unlisted.map(|key| (key.clone(), None)));
        keys.extend(listed.into_iter().map(|(key, version)| (key, Some(version))));
        Self { keys, list_version }
    }

    /// Whether the watch has by now shown, for each key, what the list did or something later.
    pub fn is_met_by(&mut self, store: &Store) -> bool {
        let is_met = |key: &Key, listed: Option<u64>| match store
            .seen(key)
            .map(|seen| seen.version)
            .or_else(|| store.passed_over().version(key))
        {
            Some(shown) => Some(shown) == listed || shown > self.list_version,
            None => listed.is_none() || store.progress_at(key) > Some(self.list_version),
        };
        self.keys.retain(|(key, listed)| !is_met(key, *listed));
        self.keys.is_empty()
    }
}

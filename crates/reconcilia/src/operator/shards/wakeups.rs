//! Passes the keys from an author's stream on to the replica that serves them, in an annotation on the member's Lease.

use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::leases::Leases;
use crate::{
    cluster::Change,
    object::{Key, Object},
    runtime::{Controller, Wakeup},
};

pub(super) const WAKEUPS: &str = "reconcilia.dev/wakeups";

/// So many fit into the annotations, however long their names.
pub(super) const MOST_AT_ONCE: usize = 200;

#[derive(Default, Serialize, Deserialize)]
struct Batch {
    /// It counts up, so that a reader can tell that it has missed one.
    number: u64,
    /// The kind and the key of each.
    primaries: Vec<(String, String)>,
}

pub(super) fn encode(number: u64, wakeups: &[Wakeup]) -> String {
    let primaries = wakeups.iter().map(|it| (it.kind.clone(), it.key.to_string())).collect();
    serde_json::json!(Batch { number, primaries }).to_string()
}

fn read(lease: Option<&Arc<Object>>) -> Batch {
    lease.and_then(|lease| serde_json::from_str(lease.meta().annotation(WAKEUPS)?).ok()).unwrap_or_default()
}

/// Triggers the primaries that any member names from now on.
pub(super) fn listen(leases: &Leases, controllers: &[Arc<Controller>]) {
    let (names, controllers) = (leases.names.clone(), Vec::from_iter(controllers.iter().map(Arc::downgrade)));
    leases.api.cache.listen(move |change: &Change| {
        let batch = read(change.new.as_ref().filter(|lease| !change.initial && names.is_member(&lease.key)));
        if batch.primaries.is_empty() {
            return;
        }
        let news = batch.number.saturating_sub(read(change.old.as_ref()).number);
        for controller in controllers.iter().filter_map(Weak::upgrade).filter(|_| news > 0) {
            if change.listed && news > 1 {
                controller.trigger_all();
            }
            let own = batch.primaries.iter().filter(|(kind, _)| *kind == controller.kind().qualified());
            own.for_each(|(_, key)| controller.trigger(&Key::parse(key)));
        }
    });
}

//! The permissions that have lately been found missing, for the readiness probe.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::error::Cause;
use crate::object::Kind;

/// A denial is forgotten after this long, since the request may never be needed again.
const MEMORY: Duration = Duration::from_secs(60);

/// No more are kept, since a primary can name any number of namespaces.
const MOST: usize = 100;

/// When each was last denied. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Denials(Mutex<BTreeMap<String, Instant>>);

impl Denials {
    pub fn note(&self, verb: &str, kind: &Kind, namespace: Option<&str>, error: Option<&Cause>) {
        let denied = error.is_some_and(Cause::is_denial);
        let mut all = self.0.lock();
        if denied || !all.is_empty() {
            let place = namespace.map(|namespace| format!(" in {namespace}")).unwrap_or_default();
            let what = format!("not permitted to {verb} {}{place}", kind.resource());
            all.remove(&what);
            if denied && all.len() >= MOST {
                all.pop_last();
            }
            all.extend(denied.then(|| (what, Instant::now())));
        }
    }

    pub fn recent(&self) -> Vec<String> {
        let mut all = self.0.lock();
        all.retain(|_, at| at.elapsed() < MEMORY);
        all.keys().cloned().collect()
    }
}

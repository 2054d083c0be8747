//! The permissions that have lately been found missing, for the readiness probe.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::error::{Cause, is_denial};
use crate::object::Kind;

/// A denial is forgotten after this long, since the request may never be needed again.
const MEMORY: Duration = Duration::from_secs(60);

/// When each was last denied. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Denials(Mutex<BTreeMap<String, Instant>>);

impl Denials {
    pub fn note(&self, verb: &str, kind: &Kind, namespace: Option<&str>, error: Option<&Cause>) {
        let denied = matches!(error, Some(Cause::Refused(refusal)) if is_denial(refusal.code, &refusal.message));
        let mut all = self.0.lock();
        if denied || !all.is_empty() {
            let place = namespace.map(|namespace| format!(" in {namespace}")).unwrap_or_default();
            let what = format!("not permitted to {verb} {}{place}", kind.resource());
            all.retain(|known, at| *known != what && at.elapsed() < MEMORY);
            all.extend(denied.then(|| (what, Instant::now())));
        }
    }

    pub fn recent(&self) -> Vec<String> {
        self.0.lock().iter().filter(|(_, at)| at.elapsed() < MEMORY).map(|(what, _)| what.clone()).collect()
    }
}

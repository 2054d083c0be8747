//! What stands behind a handler's `Context`. In an operator that is the caches and the cluster.

use std::{any::TypeId, sync::Arc};

use jiff::Timestamp;
use serde_json::Value;

use super::events::Severity;
use crate::{
    apply::{Call, Output, Report},
    cluster::Reader,
    object::{Key, Kind, Meta, Object},
};

/// Computes a merge patch from the primary's latest metadata, or `None` if there is nothing to change.
pub(crate) type PrimaryPatch<'a> = &'a (dyn Fn(&Meta) -> Option<Value> + Sync);

/// Each write returns the object afterwards, or `None` if it is gone.
pub(crate) trait Backend: Send + Sync {
    fn attempt(&self) -> u32;
    /// The primary as the last successful pass saw it.
    fn previous(&self) -> Option<&Object>;
    /// The primary as it is now.
    fn latest(&self) -> Arc<Object>;
    /// The latest status, with what an earlier handler of this job has asked to change.
    fn status(&self) -> Value;
    /// Whether that is a later state than the handler was given.
    fn has_changed(&self) -> bool;
    fn is_pass_queued(&self) -> bool;
    /// When the tick was due, if this is one.
    fn due(&self) -> Option<Timestamp>;
    fn last_due(&self, timer: &str) -> anyhow::Result<Option<Timestamp>>;

    fn report(&self) -> Option<&Report>;
    fn run_workflow(&self) -> Call<'_, &Report>;
    fn output(&self, node: &str, live_type: TypeId) -> anyhow::Result<Output>;
    fn pods(&self, node: &str, live_type: TypeId) -> anyhow::Result<Vec<Arc<Object>>>;
    fn reader(&self) -> &Reader;
    fn client(&self) -> &kube::Client;

    fn publish(&self, severity: Severity, reason: &str, message: &str);
    fn edit_primary<'a>(&'a self, patch: PrimaryPatch<'a>) -> Call<'a, Option<Arc<Object>>>;
    fn apply(&self, kind: Kind, key: Key, body: Value) -> Call<'_, Option<Arc<Object>>>;
    fn patch<'a>(&'a self, kind: Kind, key: Key, uid: &'a str, patch: Value) -> Call<'a, Option<Arc<Object>>>;
    fn delete<'a>(&'a self, kind: Kind, key: Key, uid: &'a str) -> Call<'a, ()>;

    fn request_pass(&self);
    /// Asks the lane to let a waiting daemon in.
    fn request_section(&self);
}

//! Work that ends: when a Job has finished, and when the server may remove it.

use serde_json::Value;

use super::desired::HASH;
use crate::{json::items, object::Kind};

/// This is held back until the primary has recorded the result. Otherwise the Job could vanish unseen, and run again.
pub(super) const TTL: &str = "/spec/ttlSecondsAfterFinished";

/// Whether the object is work that has ended, and so must not be made again as it was.
pub(crate) fn has_finished(kind: &Kind, object: &Value) -> bool {
    let status = &object["status"];
    let is_final = |it: &Value| (it["type"] == "Complete" || it["type"] == "Failed") && it["status"] == "True";
    kind.is_job() && items(&status["conditions"]).iter().any(is_final)
        || kind.is("", "Pod") && (status["phase"] == "Succeeded" || status["phase"] == "Failed")
}

pub(crate) fn has_ttl(job: &Value) -> bool {
    job.pointer(TTL).is_some()
}

/// The hash of the desired state that an object was last written for.
pub(crate) fn written_hash(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][HASH].as_str()
}

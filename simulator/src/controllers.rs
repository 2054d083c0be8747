//! The cluster's own controllers: those that collect garbage and empty namespaces, run Jobs, and serve shards.

use serde_json::json;

use crate::{
    cluster::Cluster,
    oracle::{Actor, Violation, is_backup},
    server::{Chore, Kind, Object, Request, Verb},
    time::{Millis, SECOND, date},
};

/// How long after its creation a backup ends at the earliest. Users get the chance to delete one that is under way.
pub const BACKUP_TIME: Millis = 15 * SECOND;

/// Lets each controller take one step for each object. A step's commit calls for the next round.
pub fn run_once(cluster: &mut Cluster) -> Result<(), Violation> {
    for chore in Chore::due(&cluster.api) {
        match chore {
            Chore::ForOwners(request) => drop(cluster.serve(Actor::GarbageCollector, &request)?),
            Chore::ForNamespace(request) => drop(cluster.serve(Actor::Controller, &request)?),
            Chore::EndNamespace(namespace) => cluster.finish_delete(&namespace),
        }
    }
    let is_due = |object: &&Object| !object.is_terminating() && !is_backup_under_way(object, cluster.now);
    let steps: Vec<_> = cluster.objects().filter(is_due).filter_map(next_step).collect();
    steps.iter().try_for_each(|step| cluster.serve(Actor::Controller, step).map(drop))
}

fn is_backup_under_way(object: &Object, now: Millis) -> bool {
    let created = || object.meta()["creationTimestamp"].as_str()?.parse().ok();
    is_backup(&object.address) && created() > now.checked_sub(BACKUP_TIME).map(date)
}

fn next_step(object: &Object) -> Option<Request> {
    let (address, spec) = (&object.address, &object.value["spec"]);
    match address.kind {
        Kind::Shard if object.value["status"]["serving"] != spec["revision"] => {
            Some(Request::status("shards", address, &json!({"serving": spec["revision"]})))
        }
        Kind::Job if spec["suspend"] == true => None,
        Kind::Job if !object.holds("Complete") => {
            let status = json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]});
            Some(Request::status("jobs", address, &status))
        }
        Kind::Job if !spec["ttlSecondsAfterFinished"].is_null() => {
            Some(Request::new("jobs", Verb::Delete, address, json!({"propagationPolicy": "Foreground"})))
        }
        _ => None,
    }
}

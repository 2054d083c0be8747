//! The cluster's own controllers: those that collect garbage and empty namespaces, run Jobs, and serve shards.

use serde_json::json;

use crate::{
    cluster::Cluster,
    oracle::{Actor, Violation},
    server::{Chore, Kind, Object, Request, Verb},
};

/// Lets each controller take one step for each object. A step's commit calls for the next round.
pub fn run_once(cluster: &mut Cluster) -> Result<(), Violation> {
    for chore in Chore::due(&cluster.api) {
        match chore {
            Chore::ForOwners(request) => drop(cluster.serve(Actor::GarbageCollector, &request)?),
            Chore::ForNamespace(request) => drop(cluster.serve(Actor::Controller, &request)?),
            Chore::EndNamespace(namespace) => cluster.finish_delete(&namespace),
        }
    }
    let steps: Vec<_> = cluster.objects().filter(|object| !object.is_terminating()).filter_map(next_step).collect();
    steps.iter().try_for_each(|step| cluster.serve(Actor::Controller, step).map(drop))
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

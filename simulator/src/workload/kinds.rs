//! The workload's custom kinds.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use reconcilia::prelude::*;

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "simulator.reconcilia.dev", version = "v1", kind = "Site", namespaced, status = "SiteStatus")]
pub struct SiteSpec {
    /// Every dependent but the Jobs holds this.
    pub revision: u32,
    /// The number of the Job to run, which is the key of the backup too, or 0 for none.
    pub migration: u32,
    /// Whether the password is retained.
    pub keep: bool,
    pub cache: bool,
    /// ConfigMaps, as `namespace/name`.
    pub copies: Vec<String>,
    pub queues: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct SiteStatus {
    pub ticked: Option<u32>,
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "simulator.reconcilia.dev", version = "v1", kind = "Shard", namespaced, status = "ShardStatus")]
pub struct ShardSpec {
    pub revision: u32,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ShardStatus {
    /// The revision that it has come to serve.
    pub serving: u32,
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "broker.reconcilia.dev", version = "v1", kind = "Queue")]
pub struct QueueSpec {
    pub revision: u32,
}

/// What a real server needs in order to serve the kinds that the one in memory does.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![Site::crd(), Shard::crd()]
}

//! Keeps a copy of a Mirror's data, as a ConfigMap, in each of its target namespaces.

use std::{collections::BTreeMap, process::ExitCode};

use k8s_openapi::api::core::v1::ConfigMap;
use reconcilia::prelude::*;

/// Data to copy into other namespaces.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Mirror", namespaced)]
#[serde(rename_all = "camelCase")]
struct MirrorSpec {
    /// The namespaces that get a copy.
    targets: Vec<String>,
    /// The name of the copies. By default, the Mirror's.
    config_map_name: Option<String>,
    /// What the copies hold.
    data: Option<BTreeMap<String, String>>,
}

struct Mirrors;

impl Reconciler for Mirrors {
    type Primary = Mirror;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.each("copies", places, copy);
    }
}

fn places(mirror: &Mirror) -> Vec<Key> {
    let name = mirror.spec.config_map_name.clone().unwrap_or_else(|| mirror.name_any());
    mirror.spec.targets.iter().map(|target| Key::new(target, &name)).collect()
}

fn copy(mirror: &Mirror, _: &Key) -> ConfigMap {
    ConfigMap { data: mirror.spec.data.clone(), ..ConfigMap::default() }
}

#[tokio::main(flavor = "local")]
async fn main() -> ExitCode {
    Operator::new("mirror").crd::<Mirror>().reconcile(Mirrors).main().await
}

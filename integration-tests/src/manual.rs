//! What the manual's short examples take for granted: their imports, and the kind that they are about.

#![allow(missing_docs)]

pub use std::time::Duration;

pub use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{ConfigMap, Namespace, Node, Pod, Secret, Service},
    networking::v1::Ingress,
};
pub use reconcilia::prelude::*;

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Site", namespaced, status = "SiteStatus")]
pub struct SiteSpec {
    pub html: String,
    pub image: String,
    pub exposed: bool,
    pub retain: bool,
    pub namespaces: Vec<String>,
    pub schedule: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct SiteStatus {
    pub address: Option<String>,
}

pub fn page(site: &Site) -> ConfigMap {
    ConfigMap { data: Some([("index.html".into(), site.spec.html.clone())].into()), ..ConfigMap::default() }
}

/// It stands for a desired function whose content does not matter to an example.
pub fn object<K: Default>(_: &Site) -> K {
    K::default()
}

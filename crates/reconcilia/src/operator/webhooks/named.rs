//! The objects that webhooks are installed as, and how one is watched under RBAC by name.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    cluster::{Cache, CacheSpec, Cluster, Content, Scope},
    object::{Key, Kind, Namespaces, Object, Selector},
    operator::site::Site,
    ownership::Identity,
};

pub(super) const CONVERSION_PATH: &str = "/convert";

/// On a CRD and a webhook configuration: the name of the Service that it was installed for. A URL does not say whose it is.
pub(super) const SERVICE: &str = "reconcilia.dev/webhook-service";

pub(super) fn crd_kind() -> Kind {
    Kind::cluster("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
}

pub(super) fn configuration_kind(mutates: bool) -> Kind {
    let name = if mutates { "MutatingWebhookConfiguration" } else { "ValidatingWebhookConfiguration" };
    Kind::cluster("admissionregistration.k8s.io/v1", name, &(name.to_lowercase() + "s"))
}

/// The Service and the Secret.
pub(super) fn service_name(site: &Site) -> String {
    format!("{}-webhooks", site.name())
}

pub(super) fn manager(site: &Site, purpose: &str) -> String {
    Identity::new(&site.operator, &site.options.instance).manager_for(purpose)
}

/// Whether an object has the label that `manifests` gives it.
pub(super) fn is_installed_by(site: &Site, object: &Object) -> bool {
    Selector::equal("app.kubernetes.io/name", &site.operator).matches(object)
}

/// Whether `client`, a `clientConfig` in `object`, names this installation's Service or has a URL in its place.
pub(super) fn is_meant_for(site: &Site, object: &Object, client: &Value) -> bool {
    let name = service_name(site);
    client["service"]["name"] == *name || client["url"].is_string() && object.meta().annotation(SERVICE) == Some(&name)
}

/// One object, whether or not it exists.
pub(super) struct Watched {
    pub key: Key,
    pub cache: Arc<Cache>,
}

impl Watched {
    pub fn new(cluster: &Cluster, kind: &Kind, key: Key) -> Self {
        let scope = Scope::Fixed(Namespaces::Only(key.namespace().into_iter().map(Into::into).collect()));
        let (fields, content) = (format!("metadata.name={}", key.name()), Content::ObjectAndManagedFields);
        Self {
            cache: cluster.cache(CacheSpec { fields, content, ..CacheSpec::new(kind, Selector::default(), scope) }),
            key,
        }
    }

    pub fn kind(&self) -> &Kind {
        &self.cache.spec.kind
    }

    pub fn get(&self) -> Option<Arc<Object>> {
        self.cache.get(&self.key)
    }
}

impl std::fmt::Display for Watched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind(), self.key)
    }
}

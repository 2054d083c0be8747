//! Kinds of object, and their URLs.

use std::{any::TypeId, cmp::Ordering, fmt, sync::Arc};

use k8s_openapi::ClusterResourceScope;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use super::key::Key;

/// A Rust type for a Kubernetes object: one of k8s-openapi's, or one derived with `kube::CustomResource`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes object",
    note = "use a type from k8s-openapi, or the root type that `#[derive(CustomResource)]` makes (not its spec)",
    note = "a function that returns a `Vec` goes to `many`; in place of an `Option`, add `.when(..)` to the node",
    note = "a function that is async or returns a `Result` goes to `one_with` or `many_with`"
)]
pub trait KubeObject:
    kube::Resource<DynamicType = (), Scope: 'static> + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

#[diagnostic::do_not_recommend]
impl<K> KubeObject for K where
    K: kube::Resource<DynamicType = (), Scope: 'static> + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

/// A kind of object at one API version, for where there is no Rust type.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kind(Arc<Names>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Names {
    api_version: String,
    kind: String,
    plural: String,
    namespaced: bool,
}

impl Kind {
    /// The kind of `K`.
    pub fn of<K: KubeObject>() -> Self {
        let namespaced = TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>();
        Self::new(&K::api_version(&()), &K::kind(&()), &K::plural(&()), namespaced)
    }

    /// A namespaced kind, as in `Kind::namespaced("cert-manager.io/v1", "Certificate", "certificates")`.
    pub fn namespaced(api_version: &str, kind: &str, plural: &str) -> Self {
        Self::new(api_version, kind, plural, true)
    }

    /// A cluster-scoped kind.
    pub fn cluster(api_version: &str, kind: &str, plural: &str) -> Self {
        Self::new(api_version, kind, plural, false)
    }

    pub(crate) fn pods() -> Self {
        Self::namespaced("v1", "Pod", "pods")
    }

    pub(crate) fn claims() -> Self {
        Self::namespaced("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
    }

    pub(crate) fn secrets() -> Self {
        Self::namespaced("v1", "Secret", "secrets")
    }

    pub(crate) fn config_maps() -> Self {
        Self::namespaced("v1", "ConfigMap", "configmaps")
    }

    pub(crate) fn jobs() -> Self {
        Self::namespaced("batch/v1", "Job", "jobs")
    }

    pub(crate) fn crds() -> Self {
        Self::cluster("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
    }

    pub(crate) fn stateful_sets() -> Self {
        Self::namespaced("apps/v1", "StatefulSet", "statefulsets")
    }

    pub(crate) fn new(api_version: &str, kind: &str, plural: &str, namespaced: bool) -> Self {
        Self(Arc::new(Names { api_version: api_version.into(), kind: kind.into(), plural: plural.into(), namespaced }))
    }

    /// Whether it is the kind of `DynamicPrimary`, which stands for a reconciler's own.
    pub(crate) fn is_dynamic_primary(&self) -> bool {
        self.api_version().is_empty()
    }

    pub(crate) fn or_of_primaries<'a>(&'a self, primaries: &'a Self) -> &'a Self {
        if self.is_dynamic_primary() { primaries } else { self }
    }

    /// Orders kinds so that the versions of one are equal.
    pub(crate) fn compare(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ordering::Equal;
        }
        self.name().cmp(other.name()).then_with(|| self.group().cmp(other.group()))
    }

    /// Whether both are versions of one kind.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.compare(other).is_eq()
    }

    pub(crate) fn api_version(&self) -> &str {
        &self.0.api_version
    }

    pub(crate) fn group(&self) -> &str {
        group_of(&self.0.api_version)
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn version(&self) -> &str {
        self.api_version().rsplit('/').next().unwrap_or_default()
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.kind
    }

    pub(crate) fn plural(&self) -> &str {
        &self.0.plural
    }

    /// Whether its objects lie in namespaces.
    pub fn is_namespaced(&self) -> bool {
        self.0.namespaced
    }

    pub(crate) fn is(&self, group: &str, name: &str) -> bool {
        self.group() == group && self.name() == name
    }

    /// Where the object lies that a primary in `home` names by `key`.
    pub(crate) fn place(&self, key: &Key, home: Option<&str>) -> Key {
        Key::at(key.namespace().or(home).filter(|_| self.is_namespaced()), key.name())
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.is("", "Secret")
    }

    pub(crate) fn is_job(&self) -> bool {
        self.is("batch", "Job")
    }

    pub(crate) fn is_crd(&self) -> bool {
        self.is("apiextensions.k8s.io", "CustomResourceDefinition")
    }

    /// Whether its group is one of Kubernetes' own. A few CRDs have such a group too, such as the Gateway API's.
    pub(crate) fn is_built_in(&self) -> bool {
        !self.group().contains('.') || self.group().ends_with(".k8s.io")
    }

    /// `Deployment.apps` or `ConfigMap`: the same at every API version.
    pub(crate) fn qualified(&self) -> String {
        self.with_group(self.name())
    }

    /// `deployments.apps` or `configmaps`, as RBAC and CRDs are named.
    pub(crate) fn resource(&self) -> String {
        self.with_group(self.plural())
    }

    fn with_group(&self, name: &str) -> String {
        if self.group().is_empty() { name.into() } else { format!("{name}.{}", self.group()) }
    }

    pub(crate) fn path(&self, namespace: Option<&str>, name: Option<&str>) -> String {
        let mut path = version_path(self.api_version());
        if let Some(namespace) = namespace {
            path.extend(["/namespaces/", &escape(namespace)]);
        }
        for segment in [Some(self.plural()), name].into_iter().flatten() {
            path.extend(["/", &escape(segment)]);
        }
        path
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The core group is empty.
pub(crate) fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

pub(crate) fn version_path(api_version: &str) -> String {
    match api_version.split_once('/') {
        Some((group, version)) => format!("/apis/{}/{}", escape(group), escape(version)),
        None => format!("/api/{}", escape(api_version)),
    }
}

/// Keeps text as text in a path segment or a query value.
pub(crate) fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(text, RESERVED).to_string()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1::Deployment, core::v1::Namespace};

    use super::*;

    #[test]
    fn a_name_stays_one_path_segment() {
        let path = Kind::of::<Deployment>().path(Some("a"), Some("b?c#d e"));
        assert_eq!(path, "/apis/apps/v1/namespaces/a/deployments/b%3Fc%23d%20e");
    }

    #[test]
    fn scope_follows_the_type() {
        assert!(Kind::of::<Deployment>().is_namespaced());
        assert!(!Kind::of::<Namespace>().is_namespaced());
    }
}

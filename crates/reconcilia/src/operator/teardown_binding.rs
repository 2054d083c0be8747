//! The RoleBinding that keeps an operator's rights in a watched namespace while that is being deleted.
//!
//! A namespace's content is deleted in no order, so the operator's Role may go before the primaries that need it. This
//! binding grants the same rights from a ClusterRole, and a finalizer makes it last.

use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, rbac::v1::RoleBinding};
use serde_json::{Value, json};

use super::options::Options;
use crate::{
    cluster::{ApiError, Cluster, Permit, Query, Write},
    object::{Buckets, Key, Kind, Object},
    ownership::Identity,
};

/// No operator or instance has a colon in its name, so no other binding of theirs ends like this.
const SUFFIX: &str = ":teardown";
const FINISHED: &str = "reconcilia.dev/finished-buckets";

/// What the bindings of one installation have in common.
pub(super) struct TeardownBinding {
    pub name: String,
    pub finalizer: String,
    manager: String,
}

impl TeardownBinding {
    pub fn new(operator: &str, options: &Options) -> Self {
        let identity = Identity::new(operator, &options.instance);
        Self {
            name: options.installation(operator) + SUFFIX,
            finalizer: identity.key("teardown"),
            manager: identity.manager_for("teardown"),
        }
    }

    pub fn kind() -> Kind {
        Kind::of::<RoleBinding>()
    }

    /// Whether a RoleBinding is the teardown binding of any operator.
    pub fn is_one(binding: &Object) -> bool {
        binding.key.name().ends_with(SUFFIX)
    }

    /// RBAC allows a list or a watch by name only with this field selector.
    pub fn query(&self, namespace: Option<&str>) -> Query {
        Query::new(&Self::kind(), namespace).named(&self.name)
    }

    /// Asks the server whether we may do `verb` to it. Manifests that lack the binding grant nothing of the sort.
    pub async fn may(&self, cluster: &Cluster, verb: &str, namespace: Option<&str>) -> Result<bool, ApiError> {
        let (binding, kind) = (Self::kind(), Kind::of::<SelfSubjectAccessReview>());
        let attributes = json!({
            "verb": verb, "group": binding.group(), "resource": binding.plural(), "namespace": namespace, "name": self.name,
        });
        let review =
            json!({"apiVersion": kind.api_version(), "kind": kind.name(), "spec": {"resourceAttributes": attributes}});
        // A review is never stored, so a dry run gets the same answer.
        let answer = cluster.dry_run(&kind, &Key::named(&self.name), &self.manager, Write::Create(&review)).await?;
        Ok(answer.stored().is_some_and(|review| review.value()["status"]["allowed"] == true))
    }

    pub fn is_held(&self, binding: &Object) -> bool {
        binding.meta().finalizers.contains(&self.finalizer)
    }

    /// Adds the finalizer to this very state of the binding.
    pub async fn hold(&self, cluster: &Cluster, permit: &Permit, binding: &Object) -> Result<(), ApiError> {
        self.edit_finalizers(cluster, permit, binding, |all| all.push(self.finalizer.clone())).await
    }

    /// Removes the finalizer from this very state of the binding.
    pub async fn release(&self, cluster: &Cluster, permit: &Permit, binding: &Object) -> Result<(), ApiError> {
        self.edit_finalizers(cluster, permit, binding, |all| all.retain(|name| *name != self.finalizer)).await
    }

    /// The buckets whose holders have found that its namespace no longer needs them.
    pub fn finished(binding: &Object) -> Buckets {
        Buckets::parse(binding.meta().annotation(FINISHED).unwrap_or_default())
    }

    /// Writes those onto this very state of the binding.
    pub async fn record_finished(
        &self,
        cluster: &Cluster,
        permit: &Permit,
        binding: &Object,
        buckets: Buckets,
    ) -> Result<(), ApiError> {
        self.patch(cluster, permit, binding, json!({"metadata": {"annotations": {FINISHED: buckets.to_string()}}}))
            .await
    }

    async fn edit_finalizers(
        &self,
        cluster: &Cluster,
        permit: &Permit,
        binding: &Object,
        edit: impl FnOnce(&mut Vec<String>),
    ) -> Result<(), ApiError> {
        let mut finalizers = binding.meta().finalizers.clone();
        edit(&mut finalizers);
        self.patch(cluster, permit, binding, json!({"metadata": {"finalizers": finalizers}})).await
    }

    async fn patch(
        &self,
        cluster: &Cluster,
        permit: &Permit,
        binding: &Object,
        mut patch: Value,
    ) -> Result<(), ApiError> {
        binding.guard(&mut patch, &binding.meta());
        cluster.write(permit, &Self::kind(), &binding.key, &self.manager, None, Write::Merge(&patch)).await.map(drop)
    }
}

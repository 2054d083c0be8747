//! The order in which the objects of a mixed node are applied. They are removed in the reverse.

use crate::{object::Kind, ownership::Owned};

pub(super) const WAVE: &str = "reconcilia.dev/wave";

/// The lowest comes first.
pub(crate) type Wave = i32;

pub(super) fn wave_of_kind(group: &str, kind: &str) -> Wave {
    match (group, kind) {
        ("", "Namespace") | ("apiextensions.k8s.io", _) => 10,
        // A binding is checked against its role, and a token's Secret is deleted unless its account exists.
        ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding") | ("", "Secret") => 25,
        // An aggregated API has to outlast its objects.
        ("apps" | "batch" | "apiregistration.k8s.io", _) | ("", "Pod" | "ReplicationController") => 30,
        ("" | "rbac.authorization.k8s.io" | "storage.k8s.io" | "scheduling.k8s.io" | "node.k8s.io" | "policy", _)
        | ("networking.k8s.io", "NetworkPolicy" | "IngressClass") => 20,
        ("admissionregistration.k8s.io", _) => 50,
        _ => 40,
    }
}

/// Teardown has no desired state, so it goes by what the live object says.
pub(crate) fn wave_of(owned: &Owned) -> Wave {
    let (meta, kind) = (owned.object.meta(), &owned.address.kind);
    let chosen = meta.annotation(WAVE).and_then(|wave| wave.parse().ok());
    chosen.unwrap_or_else(|| wave_of_kind(kind.group(), kind.name()))
}

/// The kinds whose deletion takes along what others have in them.
pub(crate) fn is_container(kind: &Kind) -> bool {
    kind.is_crd() || kind.is("", "Namespace")
}

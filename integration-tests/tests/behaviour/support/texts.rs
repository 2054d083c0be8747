//! Widgets whose manifest is a text of objects, and the accounts that they are written as.

use super::*;

pub const BINDING: Type = ("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");
pub const ROLE: Type = ("rbac.authorization.k8s.io/v1", "Role", "roles");

pub fn document((api_version, kind, _): (&str, &str, &str), namespace: &str, name: &str, mut body: Value) -> Value {
    (body["apiVersion"], body["kind"]) = (json!(api_version), json!(kind));
    (body["metadata"]["namespace"], body["metadata"]["name"]) = (json!(namespace), json!(name));
    body
}

pub fn plain(kind: (&str, &str, &str), namespace: &str, name: &str) -> Value {
    document(kind, namespace, name, json!({}))
}

/// A spec whose manifest has each object on a line of its own, below a `---`.
pub fn spec(objects: &[Value]) -> Value {
    json!({"manifest": String::from_iter(objects.iter().map(|object| format!("---\n{object}\n")))})
}

/// Its sweep hardly waits, and its record of kinds and its key are in the test's namespace.
pub async fn start(t: &World<'_>, script: Script) -> Running {
    t.start(operator(script), |options| {
        (options.orphan_grace, options.lease_namespace) = (MS * 50, Some(t.home.clone()))
    })
    .await
}

pub fn map(namespace: &str, name: &str, value: &str) -> Value {
    document(CONFIG_MAP, namespace, name, json!({"data": {"k": value}}))
}

pub fn shared(mut object: Value) -> Value {
    object["metadata"]["annotations"]["reconcilia.dev/shared"] = json!("true");
    object
}

/// Gives the ServiceAccount `account` of the primaries' namespace these verbs there, and returns its binding.
pub async fn grant(t: &World<'_>, account: &str, resources: &[&str], verbs: &[&str]) -> Obj {
    let rules = json!([{"apiGroups": ["", "apps"], "resources": resources, "verbs": verbs}]);
    t.here(ROLE, account).create(json!({"rules": rules})).await;
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": account});
    let subjects = json!([{"kind": "ServiceAccount", "namespace": t.home, "name": account}]);
    t.here(BINDING, account).create(json!({"roleRef": role, "subjects": subjects})).await
}

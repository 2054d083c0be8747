//! Gives an operator under test the permissions and the webhooks of its manifests.

use anyhow::Context;
use k8s_openapi::api::{authorization::v1::SubjectAccessReview, core::v1::Namespace};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, TypeMeta},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{eventually, webhooks::is_configuration};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The API for an object's kind and namespace.
pub(crate) fn api_for(client: &Client, object: &Value) -> anyhow::Result<Api<DynamicObject>> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(TypeMeta::deserialize(object)?)?);
    Ok(match object["metadata"]["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind),
        None => Api::all_with(client.clone(), &kind),
    })
}

/// Applies the roles, the bindings and the webhook configurations among `manifests`. It returns the user that the roles are
/// for, once they are in force.
pub(crate) async fn install(client: &Client, namespace: &str, mut manifests: Vec<Value>) -> anyhow::Result<String> {
    let account = manifests.iter().find(|object| object["kind"] == "ServiceAccount");
    let name = account.and_then(|account| account["metadata"]["name"].as_str()).context("there is no account")?;
    let user = format!("system:serviceaccount:{namespace}:{name}");
    // On a cluster that outlives the test, they go with its namespace.
    let owner = Api::<Namespace>::all(client.clone()).get(namespace).await?.owner_ref(&());
    manifests.retain(|object| object["apiVersion"] == format!("{RBAC}/v1") || is_configuration(object));
    for object in &mut manifests {
        object["metadata"]["ownerReferences"] = json!([owner]);
        let name = object["metadata"]["name"].as_str().context("a manifest has no name")?;
        api_for(client, object)?
            .patch(name, &PatchParams::apply("reconcilia-test").force(), &Patch::Apply(&object))
            .await?;
    }
    for role in manifests.iter().filter(|object| object["rules"][0]["resources"].is_array()) {
        let rule = &role["rules"][0];
        let review: SubjectAccessReview =
            serde_json::from_value(json!({"spec": {"user": user, "resourceAttributes": {
                "namespace": role["metadata"]["namespace"], "name": rule["resourceNames"][0],
                "group": rule["apiGroups"][0], "resource": rule["resources"][0], "verb": rule["verbs"][0],
            }}}))?;
        let is_allowed = async || {
            let answer = Api::all(client.clone()).create(&Default::default(), &review).await?;
            Ok(answer.status.is_some_and(|status| status.allowed))
        };
        eventually("the operator's roles are in force", is_allowed).await?;
    }
    Ok(user)
}

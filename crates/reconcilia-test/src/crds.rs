//! Installs CRDs.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::eventually;

pub(crate) fn has_webhook(crd: &CustomResourceDefinition) -> bool {
    crd.spec.conversion.as_ref().is_some_and(|conversion| conversion.webhook.is_some())
}

pub(crate) fn url_of(crd: &CustomResourceDefinition) -> Option<String> {
    crd.spec.conversion.as_ref()?.webhook.as_ref()?.client_config.as_ref()?.url.clone()
}

/// Installs or updates a CRD, and waits until it is served.
pub(crate) async fn install(client: &Client, crd: &CustomResourceDefinition) -> anyhow::Result<()> {
    let (api, name, spec) = (Api::<CustomResourceDefinition>::all(client.clone()), crd.name_any(), &crd.spec);
    let mut body = json!(crd);
    // Other tests may be relying on the webhook that it has been pointed at.
    if has_webhook(crd)
        && let Some(url) = api.get_opt(&name).await?.as_ref().and_then(url_of)
    {
        body["spec"]["conversion"]["webhook"]["clientConfig"] = json!({"url": url});
    }
    let apply = async || api.patch(&name, &PatchParams::apply("reconcilia-test").force(), &Patch::Apply(&body)).await;
    // Of tests that create it at the same moment, all but one are refused.
    if apply().await.is_err() {
        apply().await?;
    }
    // Nobody serves conversion yet, so with a webhook the list is of one name that no object has.
    let scope = if has_webhook(crd) && spec.scope == "Namespaced" { "namespaces/kube-public/" } else { "" };
    let query = if has_webhook(crd) { "&fieldSelector=metadata.name%3Dreconcilia-test" } else { "" };
    for version in spec.versions.iter().filter(|version| version.served) {
        let path = format!("/apis/{}/{}/{scope}{}?limit=1{query}", spec.group, version.name, spec.names.plural);
        let is_served =
            async || Ok(client.request_text(http::Request::get(&path).body(Vec::new())?).await.map(|_| true)?);
        eventually(&format!("{name} is served"), is_served).await?;
    }
    Ok(())
}

/// The server follows all CRDs through one watch. So once it serves a new one, it has seen the earlier changes to the others.
pub(crate) async fn wait_until_changes_are_seen(client: &Client) -> anyhow::Result<()> {
    let group = format!("probe-{:08x}.test.reconcilia.dev", fastrand::u32(..));
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let probe: CustomResourceDefinition = serde_json::from_value(json!({
        "metadata": {"name": format!("probes.{group}")},
        "spec": {"group": group, "scope": "Cluster", "names": {"kind": "Probe", "plural": "probes"}, "versions": [version]},
    }))?;
    install(client, &probe).await?;
    Api::<CustomResourceDefinition>::all(client.clone()).delete(&probe.name_any(), &Default::default()).await?;
    Ok(())
}

//! Keeps the objects in an Addon's text: as a ServiceAccount of its namespace, or in another cluster.
//!
//! It never writes one with the operator's own rights, so whoever may make an Addon gains none through it.

use std::process::ExitCode;

use kube::core::DynamicObject;
use reconcilia::{Allowance, Manifests, prelude::*};

/// Objects of any kinds, which are installed, upgraded and removed together.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Addon", namespaced, status = "AddonStatus")]
#[kube(printcolumn = r#"{"name": "Objects", "type": "integer", "jsonPath": ".status.objects"}"#)]
#[serde(rename_all = "camelCase")]
struct AddonSpec {
    /// YAML documents, in any order. One that is annotated `reconcilia.dev/shared: "true"` may belong to several Addons.
    manifests: String,
    /// The ServiceAccount of this namespace that writes them.
    service_account_name: Option<String>,
    /// In place of that: a Secret of this namespace with the kubeconfig of the cluster that they are written to.
    cluster: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
struct AddonStatus {
    /// How many of the objects exist.
    #[serde(default)]
    objects: u32,
}

const OBJECTS: NodeName<DynamicObject> = NodeName::new("objects");

struct Addons;

impl Reconciler for Addons {
    type Primary = Addon;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.mixed(OBJECTS, Allowance::any(), Self::manifests)
            .as_account(|addon| given(&addon.spec.service_account_name))
            .in_cluster(|addon| given(&addon.spec.cluster))
            .shared_when_annotated()
            // A chart's Job gets a new image with each version.
            .recreate_if_immutable();
    }

    async fn reconcile(&self, _: &Addon, cx: &Context<Addon>) -> anyhow::Result<Outcome<Addon>> {
        // If they cannot be seen, the node has said why.
        let Ok(live) = cx.live_all(OBJECTS) else { return Ok(Outcome::done()) };
        let objects = live.len().try_into()?;
        Ok(Outcome::done().update_status(cx, |status| status.objects = objects))
    }
}

impl Addons {
    async fn manifests(&self, addon: &Addon, _: &Context<Addon>) -> anyhow::Result<Manifests> {
        Manifests::from_yaml(&addon.spec.manifests)
    }
}

/// A template that has no value leaves an empty text.
fn given(name: &Option<String>) -> Option<String> {
    name.clone().filter(|name| !name.is_empty())
}

#[tokio::main(flavor = "local")]
async fn main() -> ExitCode {
    Operator::new("addon").crd::<Addon>().reconcile(Addons).main().await
}

//! An operator on `Operator::main`, for the behaviour tests that need what no example does.
//!
//! It copies each Widget to its targets. If `FIXTURE_NAMESPACES` is set, it follows the sets of namespaces that
//! this gives as JSON, such as `[["a"], ["a", "b"]]`, and its stream ends after the last. If `FIXTURE_MIXED` is set, it
//! also keeps the objects of any kinds in each Widget's manifest.

use std::{collections::BTreeSet, path::Path, process::ExitCode, time::Duration};

use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::client::Body;
use reconcilia::{Allowance, Manifests, prelude::*};
use tokio::io::AsyncReadExt;

/// The fields of the tests' Widget that this operator reads.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Widget", namespaced)]
#[serde(default)]
struct WidgetSpec {
    targets: Vec<String>,
    manifest: String,
}

struct Widgets;

impl Reconciler for Widgets {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.many("copies", |widget| {
            let copy =
                |target: &String| ConfigMap { metadata: meta(target, &widget.name_any()), ..ConfigMap::default() };
            widget.spec.targets.iter().map(copy).collect()
        });
        if std::env::var_os("FIXTURE_MIXED").is_some() {
            let objects =
                async |_: &Self, widget: &Widget, _: &Context<Widget>| Manifests::from_yaml(&widget.spec.manifest);
            flow.mixed("objects", Allowance::any(), objects).recreate_if_immutable();
        }
    }

    /// Blocks its thread for as long as the file exists that the annotation `block-while` names, and runs a command in
    /// the Pod that `exec-in` names.
    async fn reconcile(&self, widget: &Widget, cx: &Context<Widget>) -> anyhow::Result<Outcome<Widget>> {
        if let Some(pod) = widget.annotations().get("exec-in") {
            let said = echo_in(cx.client(), &widget.namespace().unwrap_or_default(), pod).await?;
            return Ok(Outcome::done().condition("Executed", true, "Echo", &said));
        }
        if let Some(file) = widget.annotations().get("block-while") {
            tracing::info!("the handler blocks");
            while Path::new(file).exists() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(Outcome::done())
    }
}

/// Opens the WebSocket as kube's feature `ws` does, which would add to every build of the workspace.
async fn echo_in(client: &kube::Client, namespace: &str, pod: &str) -> anyhow::Result<String> {
    let query = "stdout=true&command=/bin/busybox&command=echo&command=hello";
    let request = http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{pod}/exec?{query}"))
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==")
        .header("sec-websocket-protocol", "v4.channel.k8s.io");
    let response = client.send(request.body(Body::empty())?).await?;
    anyhow::ensure!(response.status() == 101, "the server answered {}", response.status());
    let (mut socket, mut frames) = (TokioIo::new(hyper::upgrade::on(response).await?), Vec::new());
    while !frames.escape_ascii().to_string().contains("status") && socket.read_buf(&mut frames).await? > 0 {}
    Ok(frames.escape_ascii().to_string())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let mut operator = Operator::new("fixture")
        .crd::<Widget>()
        .permit_subresource::<Pod>("exec", &["get", "create"])
        .reconcile(Widgets);
    if let Ok(sets) = std::env::var("FIXTURE_NAMESPACES") {
        let sets: Vec<BTreeSet<String>> = serde_json::from_str(&sets)?;
        operator = operator.follow_namespaces(futures::stream::iter(sets));
    }
    Ok(operator.main().await)
}

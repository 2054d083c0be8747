//! An operator on `Operator::main`, for the behaviour tests that need what no example does.
//!
//! It copies each Widget to its targets. If `FIXTURE_NAMESPACES` is set, it follows the sets of namespaces that
//! this gives as JSON, such as `[["a"], ["a", "b"]]`, and its stream ends after the last.

use std::{collections::BTreeSet, path::Path, process::ExitCode, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use reconcilia::prelude::*;

/// The fields of the tests' Widget that this operator reads.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Widget", namespaced)]
#[serde(default)]
struct WidgetSpec {
    targets: Vec<String>,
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
    }

    /// Blocks its thread for as long as the file exists that the annotation `block-while` names.
    async fn reconcile(&self, widget: &Widget, _: &Context<Widget>) -> anyhow::Result<Outcome<Widget>> {
        if let Some(file) = widget.annotations().get("block-while") {
            tracing::info!("the handler blocks");
            while Path::new(file).exists() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(Outcome::done())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let mut operator = Operator::new("fixture").crd::<Widget>().reconcile(Widgets);
    if let Ok(sets) = std::env::var("FIXTURE_NAMESPACES") {
        let sets: Vec<BTreeSet<String>> = serde_json::from_str(&sets)?;
        operator = operator.follow_namespaces(futures::stream::iter(sets));
    }
    Ok(operator.main().await)
}

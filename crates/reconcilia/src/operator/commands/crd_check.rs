//! `crds --check`: compares the operator's CRDs with those of the cluster, or of a file.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::documents::read_documents;
use crate::{
    cluster::{Protocol, connect, find_cluster},
    json::items,
    operator::crd::breaking_changes,
};

const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const DEADLINE: Duration = Duration::from_secs(30);

/// Returns a line for each CRD, and fails with every change that would break something.
pub(in crate::operator) async fn check_crds(
    operator: &str,
    crds: &[Value],
    file: Option<&Path>,
) -> anyhow::Result<String> {
    let earlier = match file {
        Some(file) => in_file(file, crds)?,
        None => in_cluster(operator, crds).await?,
    };
    let (mut report, mut breaks) = (String::new(), Vec::new());
    for crd in crds {
        let name = name(crd);
        match earlier.iter().find(|old| is_earlier_state(old, crd)) {
            Some(old) => {
                breaks.extend(breaking_changes(old, crd).iter().map(|change| format!("\n  {name}: {change}")));
                report += &format!("{name} is compatible\n");
            }
            None => report += &format!("{name} is new\n"),
        }
    }
    ensure!(breaks.is_empty(), "applying the CRDs would break stored objects or clients:{}", breaks.concat());
    Ok(report)
}

fn name(crd: &Value) -> &str {
    crd["metadata"]["name"].as_str().unwrap_or_default()
}

fn is_earlier_state(old: &Value, new: &Value) -> bool {
    let is_same = |pointer| old.pointer(pointer) == new.pointer(pointer);
    is_same("/metadata/name") || is_same("/spec/group") && is_same("/spec/names/kind")
}

/// A file that has none of them is taken for a mistake, since the check could not fail.
fn in_file(file: &Path, crds: &[Value]) -> anyhow::Result<Vec<Value>> {
    let mut found = Vec::new();
    for document in read_documents(file)?.into_iter().filter(|it| it.kind() == "CustomResourceDefinition") {
        let is_ours = crds.iter().any(|crd| is_earlier_state(&document.value, crd));
        let is_whole = document.value["spec"]["versions"][0]["schema"]["openAPIV3Schema"].is_object();
        ensure!(is_whole || !is_ours, "{}: this CRD has no version with a schema", document.place("spec.versions"));
        found.extend(is_ours.then_some(document.value));
    }
    ensure!(!found.is_empty() || crds.is_empty(), "{} has none of this operator's CRDs", file.display());
    Ok(found)
}

async fn in_cluster(operator: &str, crds: &[Value]) -> anyhow::Result<Vec<Value>> {
    let server = find_cluster(operator).await?;
    let client = connect(&server, Protocol::Http2)?;
    let list = async |query: String| {
        let read = async {
            let request = http::Request::get(format!("{CRDS}{query}")).body(Vec::new())?;
            match tokio::time::timeout(DEADLINE, client.request::<Value>(request)).await? {
                Err(kube::Error::Api(status)) => Err(anyhow::Error::msg(status.message)),
                answer => Ok(items(&answer?["items"]).to_vec()),
            }
        };
        read.await.with_context(|| format!("cannot read the CRDs of {}", server.config.cluster_url))
    };
    let mut found = Vec::new();
    for crd in crds {
        found.extend(list(format!("?fieldSelector=metadata.name%3D{}", name(crd))).await?);
    }
    // A kind whose plural has changed is there under another name.
    if found.len() < crds.len() { list(String::new()).await } else { Ok(found) }
}

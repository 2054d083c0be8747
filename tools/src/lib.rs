//! Builds and finds the example operators, for the demo, the tests and the benchmark.

pub mod probes;
pub mod programs;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use k8s_openapi::{ByteString, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition};
use reconcilia_test::Cluster;
use serde_json::{Value, json};

/// The root of the checkout.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Builds binaries of the workspace with the caller's own profile, and returns the folder that they are in.
pub fn build(names: &[&str]) -> anyhow::Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    // What cargo sets for a running program would make build scripts look changed.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    // With the whole workspace selected, dependencies get the features that they were built with already.
    cargo.current_dir(root()).args(["build", "--workspace"]).args(names.iter().flat_map(|name| ["--bin", name]));
    if !cfg!(debug_assertions) {
        // The tests turn on the feature `otlp`, whose code would count in the benchmark.
        cargo.args(["--release", "--exclude", "integration-tests"]);
    }
    let status = cargo.status()?;
    ensure!(status.success(), "cannot build {}", names.join(", "));
    let own = std::env::current_exe()?;
    Ok(own.ancestors().skip(1).find(|folder| !folder.ends_with("deps")).context("no folder holds this program")?.into())
}

/// The CRDs that an operator's binary prints.
pub fn crds(program: &Path) -> anyhow::Result<Vec<CustomResourceDefinition>> {
    let output = Command::new(program).arg("crds").output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_saphyr::from_slice_multiple(&output.stdout)?)
}

/// An administrator's kubeconfig that names no file, as a Secret needs it to register the cluster.
pub fn inline_kubeconfig(cluster: &Cluster) -> anyhow::Result<Value> {
    let mut config: Value = serde_json::from_slice(&std::fs::read(cluster.kubeconfig())?)?;
    let entry = &mut config["clusters"][0]["cluster"];
    let authority = std::fs::read(entry["certificate-authority"].as_str().context("the kubeconfig has no CA")?)?;
    *entry = json!({"server": entry["server"], "certificate-authority-data": ByteString(authority)});
    Ok(config)
}

/// Builds one of `tools/peers`, and returns the words of the command that starts it.
pub fn peer(name: &str) -> anyhow::Result<Vec<String>> {
    let output = Command::new(root().join("tools/peers").join(name).join("build")).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build the peer {name}");
    Ok(String::from_utf8(output.stdout)?.split_whitespace().map(str::to_owned).collect())
}

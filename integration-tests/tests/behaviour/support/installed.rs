//! An operator's binary with webhooks, installed from its manifests into a control plane of its own.

use std::{path::PathBuf, process::Command};

use reconcilia_test::Cluster;

use super::*;

pub const VALIDATING: Type =
    ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations");
pub const POOL: Type = ("releases.reconcilia.dev/v1", "Pool", "pools");
pub const OLD_POOL: Type = ("releases.reconcilia.dev/v1alpha1", "Pool", "pools");
pub const POOLS: &str = "pools.releases.reconcilia.dev";

/// The operator is in the namespace `away` of its world.
pub struct Installed<'a> {
    t: &'a World<'a>,
    program: PathBuf,
    release: String,
    kubeconfig: tempfile::NamedTempFile,
}

pub async fn bare_cluster() -> Cluster {
    Cluster::start(&[]).await.unwrap()
}

impl<'a> Installed<'a> {
    pub async fn pools(t: &'a World<'a>, release: u8, flags: &[&str]) -> Self {
        Self::new(t, env!("CARGO_BIN_EXE_releases").into(), "pools", release, flags).await
    }

    pub async fn valkey(t: &'a World<'a>) -> Self {
        Self::new(t, example("valkey"), "valkey", 0, &[]).await
    }

    async fn new(t: &'a World<'a>, program: PathBuf, name: &str, release: u8, flags: &[&str]) -> Self {
        let mut config: Value = serde_json::from_slice(&std::fs::read(t.cluster.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"]["as"] = json!(format!("system:serviceaccount:{}:{name}", t.away));
        config["contexts"][0]["context"]["namespace"] = json!(t.away);
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        let installed = Self { t, program, release: release.to_string(), kubeconfig };
        installed.apply(flags).await;
        installed
    }

    /// It has only the rights of its manifests.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).env("RELEASE", &self.release).env("KUBECONFIG", self.kubeconfig.path());
        command
    }

    pub async fn apply(&self, flags: &[&str]) {
        let mut command = self.command(&["manifests", "--image=none", "--namespace", &self.t.away]);
        let manifests = output(command.args(flags), "").await.success();
        self.t.kubectl(&["apply", "--server-side", "-f", "-"], &manifests).await.success();
        let is_established =
            async || self.t.kubectl(&["wait", "--for=condition=Established", "crd", "--all"], "").await.ok;
        until("the CRD is established", is_established).await;
    }

    /// Starts a replica on a port of its own. Later flags win.
    pub async fn start(&self, flags: &[&str]) -> Binary {
        let mut command = self.command(&["run", "--listen=127.0.0.1:0"]);
        if self.release != "1" {
            command.args(["--webhook-listen=127.0.0.1:0", "--webhook-url=https://127.0.0.1:0", "--webhook-drain=0s"]);
        }
        Binary::start(command.args(flags)).await
    }

    pub async fn serving(&self, flags: &[&str]) -> Binary {
        let replica = self.start(flags).await;
        replica.is_serving().await;
        replica
    }
}

impl Binary {
    pub async fn is_serving(&self) {
        until("the webhooks are served", async || self.fetch("/readyz/webhooks").await.contains("200 OK")).await;
    }

    pub fn webhook_address(&self) -> String {
        self.process.stderr().split_once("serving webhooks on ").unwrap().1.lines().next().unwrap().into()
    }
}

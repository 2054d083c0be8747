//! What a webhook adds to a request. Each is timed beside a twin that needs no webhook, on the same server.

use std::{path::Path, process::Command, time::Instant};

use anyhow::ensure;
use reconcilia_test::eventually;
use serde_json::{Value, json};

use crate::{
    arena::Arena,
    workloads::{Figures, millis, percentiles},
};

fn valkeys(version: &str, namespace: &str) -> String {
    format!("/apis/examples.reconcilia.dev/{version}/namespaces/{namespace}/valkeys")
}

impl Arena {
    /// Admission is for the namespace `home` alone, and `v1` is stored. The operator reconciles nothing meanwhile.
    pub async fn webhooks(&mut self, n: usize, valkey: &Path) -> Figures {
        self.serve(valkey).await?;
        let [checked, unchecked, converted] =
            [("v1", "home"), ("v1", "a"), ("v1alpha1", "a")].map(|(version, at)| valkeys(version, at) + "/v");
        let mut times = [(); 4].map(|()| Vec::new());
        for round in 0..n {
            let edit = json!({"spec": {"image": format!("image:{round}")}});
            let requests = [
                ("PATCH", &unchecked, edit.clone()),
                ("PATCH", &checked, edit),
                ("GET", &unchecked, Value::Null),
                ("GET", &converted, Value::Null),
            ];
            // In a new order each time, since a request pays for what the server still does about the one before.
            let mut requests = Vec::from_iter(requests.into_iter().zip(&mut times));
            fastrand::shuffle(&mut requests);
            for ((method, path, body), times) in requests {
                let began = Instant::now();
                self.call(method, path, body).await?;
                times.push(millis(began, Instant::now()));
            }
        }
        let [write, validated, read, converted] = times.map(percentiles);
        Ok(vec![
            ("write: ms, p50", write[0]),
            ("write: ms, p99", write[1]),
            ("validation adds: ms, p50", validated[0] - write[0]),
            ("validation adds: ms, p99", validated[1] - write[1]),
            ("read: ms, p50", read[0]),
            ("read: ms, p99", read[1]),
            ("conversion adds: ms, p50", converted[0] - read[0]),
            ("conversion adds: ms, p99", converted[1] - read[1]),
        ])
    }

    /// Leaves a Valkey `v` in `home` and in `a`, and both webhooks in force.
    async fn serve(&mut self, valkey: &Path) -> anyhow::Result<()> {
        let (manifests, scope) = (tempfile::NamedTempFile::new()?, "--watch-namespace=home");
        let mut print = Command::new(valkey);
        print.args(["manifests", "--image=none", "--namespace=default", scope]).stdout(manifests.reopen()?);
        ensure!(print.status()?.success(), "cannot print the manifests");
        let applied = self.cluster.kubectl()?.args(["apply", "--server-side", "-f"]).arg(manifests.path()).output()?;
        ensure!(applied.status.success(), "{}", String::from_utf8_lossy(&applied.stderr));
        let on_loopback = ["--listen=127.0.0.1:0", "--webhook-listen=127.0.0.1:0", "--webhook-url=https://127.0.0.1:0"];
        let program = valkey.display().to_string();
        self.command =
            [&program, "run", "--webhooks-only", scope].into_iter().chain(on_loopback).map(Into::into).collect();
        self.start()?;

        let object = json!({
            "apiVersion": "examples.reconcilia.dev/v1", "kind": "Valkey", "metadata": {"name": "v"},
            "spec": {"image": "image", "storage": "2Gi"},
        });
        for namespace in ["home", "a"] {
            let create = async || Ok(self.call("POST", &valkeys("v1", namespace), object.clone()).await.is_ok());
            eventually("a Valkey is admitted", create).await?;
        }
        let is_in_force = async || {
            let shrink = json!({"spec": {"storage": "1Gi"}});
            let shrunk = self.call("PATCH", &(valkeys("v1", "home") + "/v?dryRun=All"), shrink).await;
            let converted = self.call("GET", &(valkeys("v1alpha1", "a") + "/v"), Value::Null).await;
            Ok(converted.is_ok() && shrunk.is_err_and(|error| error.to_string().contains("cannot be smaller")))
        };
        eventually("the webhooks are in force", is_in_force).await
    }
}

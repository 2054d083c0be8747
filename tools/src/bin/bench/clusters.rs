//! What each registered cluster costs `addon`. The Secrets all lead to one second control plane.

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, ensure};
use futures::try_join;
use reconcilia_test::{Cluster, Process, is_ready};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    arena::{Arena, memory_of},
    workloads::Figures,
};

const ADDONS: &str = "/apis/examples.reconcilia.dev/v1/namespaces/home/addons";
const KINDS: [&str; 3] = ["ConfigMap", "Secret", "ServiceAccount"];

/// Connections that a request has opened and no watch uses are closed after 90 s.
const REST: Duration = Duration::from_secs(100);

impl Arena {
    pub async fn clusters(&mut self, n: usize, program: &Path) -> Figures {
        ensure!(n > 1, "the first cluster is left out of the figures, so it takes two");
        self.cluster.install(&tools::crds(program)?).await?;
        let target = Cluster::start(&[]).await?;
        let kubeconfig = tools::inline_kubeconfig(&target)?;
        let port = server_port(&kubeconfig).context("the server has no port")?;
        let operator = Process::start(
            Command::new(program).args(["run", "--listen=127.0.0.1:0"]).env("KUBECONFIG", self.cluster.kubeconfig()),
        )?;
        self.register(0..1, &kubeconfig).await?;
        let first = memory_of(&operator, "VmRSS")?;
        self.register(1..n, &kubeconfig).await?;
        let busy = connections(&operator, port)?;
        sleep(REST).await;
        let (all, count) = (memory_of(&operator, "VmRSS")?, n as f64);
        Ok(vec![
            ("MiB with one cluster", first),
            ("MiB with all", all),
            ("MiB for each further cluster", (all - first) / (count - 1.0)),
            ("connections for each, just after installing", busy / count),
            ("connections for each, at rest", connections(&operator, port)? / count),
        ])
    }

    /// Registers the clusters of these numbers, and installs an object of each kind in each.
    async fn register(&self, numbers: std::ops::Range<usize>, kubeconfig: &Value) -> anyhow::Result<()> {
        let all_ready = self.watch(ADDONS, numbers.len(), |_, addon| is_ready(addon)).await?;
        let register = async |offset: usize| {
            let name = format!("c{}", numbers.start + offset);
            let metadata = json!({"name": name, "labels": {"reconcilia.dev/cluster": "true"}});
            let secret = json!({"metadata": metadata, "stringData": {"kubeconfig": kubeconfig.to_string()}});
            self.call("POST", "/api/v1/namespaces/home/secrets", secret).await?;
            let object =
                |kind| json!({"apiVersion": "v1", "kind": kind, "metadata": {"namespace": "default", "name": name}});
            let spec = json!({"cluster": name, "manifests": KINDS.map(|kind| object(kind).to_string()).concat()});
            let addon = json!({"apiVersion": "examples.reconcilia.dev/v1", "kind": "Addon", "metadata": {"name": name}, "spec": spec});
            self.call("POST", ADDONS, addon).await
        };
        try_join!(self.each(numbers.len(), 4, register), all_ready).map(drop)
    }
}

fn server_port(kubeconfig: &Value) -> Option<u16> {
    kubeconfig["clusters"][0]["cluster"]["server"].as_str()?.rsplit(':').next()?.parse().ok()
}

/// How many TCP connections a process has to this port.
fn connections(process: &Process, port: u16) -> anyhow::Result<f64> {
    let files = fs::read_dir(format!("/proc/{}/fd", process.id()))?;
    let open = Vec::from_iter(files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()));
    let is_counted = |line: &&str| {
        let [_, _, far_end, _, _, _, _, _, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..] else {
            return false;
        };
        far_end.ends_with(&format!(":{port:04X}")) && open.contains(&format!("socket:[{inode}]").into())
    };
    Ok(fs::read_to_string(format!("/proc/{}/net/tcp", process.id()))?.lines().filter(is_counted).count() as f64)
}

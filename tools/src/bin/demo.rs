//! Shows `mirror` at work on a throwaway control plane.

use std::process::Command;

use anyhow::ensure;
use reconcilia_test::{Cluster, Process};

const MIRROR: &str = "\
apiVersion: examples.reconcilia.dev/v1
kind: Mirror
metadata: {name: settings}
spec:
  targets: [team-a, team-b]
  data: {colour: green}
";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mirror = tools::build(&["mirror"])?.join("mirror");
    println!("# Starting etcd and kube-apiserver on loopback");
    let cluster = Cluster::start(&[]).await?;
    cluster.install(&tools::crds(&mirror)?).await?;
    let show = |name: &str, mut command: Command, arguments: &str| {
        println!("\n$ {name} {arguments}");
        let status = command.args(arguments.split(' ')).env("KUBECONFIG", cluster.kubeconfig()).status()?;
        ensure!(status.success(), "{name} failed: {status}");
        Ok(())
    };
    let kubectl = |arguments: &str| show("kubectl", cluster.kubectl()?, arguments);

    println!("\n$ mirror run &");
    let _operator = Process::start(Command::new(&mirror).arg("run").env("KUBECONFIG", cluster.kubeconfig()))?;
    kubectl("create namespace team-a")?;
    kubectl("create namespace team-b")?;

    let folder = cluster.kubeconfig().with_file_name("");
    std::fs::write(folder.join("mirror.yaml"), MIRROR)?;
    std::env::set_current_dir(folder)?;
    show("cat", Command::new("cat"), "mirror.yaml")?;
    kubectl("apply -f mirror.yaml")?;
    kubectl("wait --for=condition=Ready mirror/settings")?;
    let copies = "get configmaps --all-namespaces --field-selector metadata.name=settings";
    kubectl(copies)?;
    show("mirror", Command::new(&mirror), "tree settings")?;
    kubectl("delete mirror settings --timeout=30s")?;
    kubectl(copies)
}

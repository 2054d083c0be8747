//! Runs an operator on a throwaway control plane, for its author to try by hand.

use std::{collections::BTreeSet, io::IsTerminal};

use reconcilia::{Operator, Options};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::{Cluster, Kubelet, programs::find};

/// Runs `operator` on a control plane of its own until Ctrl-C, and prints how to reach that with kubectl.
///
/// Its CRDs are installed, its webhooks are in force, and it has only the rights of its manifests. No Pod runs, but
/// those in the namespace `default` get a [stand-in](Kubelet). Nothing is left afterwards.
pub async fn run_locally(operator: Operator) -> anyhow::Result<()> {
    // kube logs the whole of a body that does not decode, a Secret's too.
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt().with_env_filter(filter.add_directive("kube_client=off".parse()?));
    let _ = logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).with_target(false).try_init();

    let (cluster, kubectl) = (Cluster::start(&[]).await?, find("kubectl")?);
    let kinds = BTreeSet::from_iter(operator.primaries().map(|kind| kind.to_string().to_lowercase()));
    // It is the default instance, in the kubeconfig's namespace, so that commands such as `tree` need no flag.
    let manifests = operator.manifests("none", "default", &Options::default())?;
    cluster.install(&operator.crds()).await?;
    let running = cluster.run_under(manifests, operator, "default", Options::default()).await?;
    cluster.start_controllers()?;
    let _kubelet = Kubelet::new().start(cluster.client().await?, "default");

    let quoted = |path: &std::path::Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
    println!("The operator runs on a throwaway control plane until you press Ctrl-C. In another terminal:\n");
    println!(
        "  export KUBECONFIG={} PATH={}:\"$PATH\"",
        quoted(cluster.kubeconfig()),
        quoted(&kubectl.with_file_name(""))
    );
    println!("  kubectl get {} --all-namespaces\n", Vec::from_iter(kinds).join(","));
    tokio::select! {
        ended = running.ended() => ended,
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}

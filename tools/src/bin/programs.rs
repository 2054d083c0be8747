//! Prints the folder of the pinned Kubernetes programs, the kubelet among them, and installs them if need be.

fn main() -> anyhow::Result<()> {
    println!("{}", reconcilia_test::install_kubernetes()?.display());
    Ok(())
}

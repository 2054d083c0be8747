//! Prints the folder of the pinned Kubernetes programs, the kubelet among them, and installs them if need be.
//! With the argument `valkey`, it does the same for the Valkey programs.

use anyhow::Context;

fn main() -> anyhow::Result<()> {
    let mut folder = reconcilia_test::install_kubernetes()?;
    if std::env::args().any(|argument| argument == "valkey") {
        let cache = std::env::home_dir().context("there is no home folder")?.join(".cache/reconcilia/valkey-9.1.0");
        folder = reconcilia_test::install(&cache, &["valkey-server=9.1.0"])?;
    }
    println!("{}", folder.display());
    Ok(())
}

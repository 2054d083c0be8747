//! Prints the folder of some programs, and installs them if need be: by default Kubernetes', the kubelet among them,
//! and otherwise `helm`, `postgresql`, or a package such as `valkey-server=9.1.0`.

fn main() -> anyhow::Result<()> {
    let folder = match std::env::args().nth(1).as_deref() {
        None => reconcilia_test::install_kubernetes(),
        Some("helm") => tools::programs::helm(),
        Some("postgresql") => tools::programs::postgresql(),
        Some(spec) => tools::programs::package(spec),
    };
    println!("{}", folder?.display());
    Ok(())
}

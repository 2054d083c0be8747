//! Who is measured, and how each is started.

use std::{fs, path::Path, process::Command};

use anyhow::{bail, ensure};
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Contender {
    Reconcilia,
    Tuned,
    ControllerRuntime,
    Josdk,
    Kopf,
    Floor,
}

fn words(program: &Path, arguments: &[&str]) -> Vec<String> {
    [program.display().to_string()].into_iter().chain(arguments.iter().map(ToString::to_string)).collect()
}

impl Contender {
    /// The command of its Mirror operator.
    pub fn mirrors(self, built: &Path) -> anyhow::Result<Vec<String>> {
        match self {
            Self::Reconcilia => Ok(words(&built.join("mirror"), &["run", "--listen=127.0.0.1:0"])),
            Self::Tuned => Ok(words(&built.join("peer"), &["tuned"])),
            Self::Floor => Ok(words(&built.join("peer"), &["floor"])),
            Self::ControllerRuntime => tools::peer("controller-runtime"),
            Self::Josdk => tools::peer("josdk"),
            Self::Kopf => kopf(&built.join("kopf")),
        }
    }

    pub fn has_web_pages(self) -> bool {
        matches!(self, Self::Reconcilia | Self::ControllerRuntime | Self::Josdk)
    }

    pub fn web_pages(self, built: &Path) -> anyhow::Result<Vec<String>> {
        match self {
            Self::Reconcilia => Ok(words(&built.join("webpage"), &["run", "--listen=127.0.0.1:0"])),
            _ if self.has_web_pages() => Ok([self.mirrors(built)?, vec!["webpage".into()]].concat()),
            _ => bail!("{self:?} has no operator of WebPages"),
        }
    }

    /// The MiB of its Mirror operator, without the JVM or Python that may run it.
    pub fn size(self, built: &Path) -> anyhow::Result<f64> {
        let peers = tools::root().join("tools/peers");
        let parts = match self {
            Self::Reconcilia => vec![built.join("mirror")],
            Self::Tuned | Self::Floor => vec![built.join("peer")],
            Self::ControllerRuntime => vec![peers.join("controller-runtime/target/peer")],
            Self::Josdk => vec![peers.join("josdk/target/peer.jar"), peers.join("josdk/target/lib")],
            Self::Kopf => vec![built.join("kopf/lib")],
        };
        Ok(parts.iter().map(|part| bytes_in(part)).sum::<anyhow::Result<u64>>()? as f64 / f64::from(1 << 20))
    }
}

fn bytes_in(path: &Path) -> anyhow::Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| bytes_in(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}

fn kopf(environment: &Path) -> anyhow::Result<Vec<String>> {
    let (program, source) = (environment.join("bin/kopf"), tools::root().join("tools/kopf"));
    if !program.exists() {
        ensure!(
            Command::new("python3").args(["-m", "venv"]).arg(environment).status()?.success(),
            "cannot make a venv"
        );
        let mut pip = Command::new(environment.join("bin/pip"));
        ensure!(
            pip.args(["install", "-qr"]).arg(source.join("requirements.txt")).status()?.success(),
            "cannot install kopf"
        );
    }
    let script = source.join("mirror.py").display().to_string();
    Ok(words(&program, &["run", "--standalone", "--all-namespaces", "--quiet", &script]))
}

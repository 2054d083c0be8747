//! Finds the control plane's programs, or installs them from conda-forge.

use std::{
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};

use crate::fetch::{fetch, pinned};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const VERSION_VARIABLE: &str = "RECONCILIA_TEST_KUBERNETES";

/// Finds `etcd`, `kube-apiserver`, `kube-controller-manager` or `kubectl`.
pub(crate) fn find(program: &str) -> anyhow::Result<PathBuf> {
    if chosen_version().is_none() {
        let asset = env::var_os("KUBEBUILDER_ASSETS").map(|folder| Path::new(&folder).join(program));
        if let Some(found) = asset.filter(|path| path.is_file()).or_else(|| which::which(program).ok()) {
            return Ok(found);
        }
    }
    let absent = || format!("{program} is neither in KUBEBUILDER_ASSETS nor on PATH");
    Ok(install_kubernetes().with_context(absent)?.join(program))
}

fn chosen_version() -> Option<String> {
    env::var(VERSION_VARIABLE).ok().filter(|version| !version.is_empty())
}

/// Installs etcd and the Kubernetes programs into the user's cache, unless that is done, and returns their folder.
pub fn install_kubernetes() -> anyhow::Result<PathBuf> {
    let version = chosen_version().unwrap_or_else(|| KUBERNETES.into());
    let is_plain = version.split('.').all(|number| number.parse::<u32>().is_ok());
    ensure!(is_plain, "{VERSION_VARIABLE} is {version:?}, not a version such as {KUBERNETES}");
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder =
        cache.context("there is no home folder; set XDG_CACHE_HOME")?.join(format!("reconcilia/kubernetes-{version}"));
    let packages =
        [format!("kubernetes-server={version}"), format!("kubernetes-client={version}"), format!("etcd={ETCD}")];
    install(&folder, &packages.each_ref().map(String::as_str))
}

/// Installs packages such as `postgresql=17` from conda-forge, unless that is done, and returns their `bin` folder.
///
/// It uses micromamba, mamba, conda or pixi if one is on `PATH`. Without them it can fetch the control plane and
/// `postgresql=17`, on Linux for x86-64. `folder` must be for these packages alone.
pub fn install(folder: &Path, packages: &[&str]) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    // Test processes may start side by side.
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    let (prefix, done) = (folder.join("env"), folder.join("installed"));
    if let Some(programs) = fs::read_to_string(&done).ok().map(PathBuf::from).filter(|programs| programs.is_dir()) {
        return Ok(programs);
    }
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    let tool = ["micromamba", "mamba", "conda", "pixi"].into_iter().find(|tool| which::which(tool).is_ok());
    // The test harness captures `eprintln!`, and this can take minutes.
    let with = tool.map(|tool| format!(" with {tool}")).unwrap_or_default();
    writeln!(std::io::stderr(), "installing {} into {}{with}", packages.join(" "), folder.display())?;
    let programs = match tool {
        Some(tool) => install_with(tool, &prefix, packages)?,
        None => {
            let archives = pinned(packages).with_context(|| {
                format!(
                    "{} is not pinned for this machine, so installing it needs micromamba, mamba, conda or pixi on PATH",
                    packages.join(" ")
                )
            })?;
            fetch(&archives, &prefix)?;
            prefix.join("bin")
        }
    };
    fs::write(done, programs.as_os_str().as_encoded_bytes())?;
    Ok(programs)
}

fn install_with(tool: &str, prefix: &Path, packages: &[&str]) -> anyhow::Result<PathBuf> {
    let run = |command: &mut Command| {
        let status = command.stdout(std::io::stderr()).status()?;
        ensure!(status.success(), "{tool} failed to install {}: {status}", packages.join(" "));
        Ok(())
    };
    if tool == "pixi" {
        run(Command::new(tool).args(["init", "--channel", "conda-forge"]).arg(prefix))?;
        run(Command::new(tool).args(["add", "--manifest-path"]).arg(prefix.join("pixi.toml")).args(packages))?;
        Ok(prefix.join(".pixi/envs/default/bin"))
    } else {
        run(Command::new(tool)
            .args(["create", "--yes", "--override-channels", "-c", "conda-forge", "-p"])
            .arg(prefix)
            .args(packages))?;
        Ok(prefix.join("bin"))
    }
}

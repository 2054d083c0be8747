//! The programs from conda-forge that the project's own checks need. Each function returns their folder.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::Context;

/// Installs a package such as `valkey-server=9.1.0` into the user's cache, unless that is done.
pub fn package(spec: &str) -> anyhow::Result<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    install(cache.context("there is no home folder")?, spec)
}

/// Helm.
pub fn helm() -> anyhow::Result<PathBuf> {
    package("kubernetes-helm=4.2.0")
}

/// PostgreSQL. It refuses to run as root, and nobody else can read root's home.
pub fn postgresql() -> anyhow::Result<PathBuf> {
    const SPEC: &str = "postgresql=17";
    let is_root = tempfile::tempfile()?.metadata()?.uid() == 0;
    if is_root { install("/var/cache".into(), SPEC) } else { package(SPEC) }
}

fn install(cache: PathBuf, spec: &str) -> anyhow::Result<PathBuf> {
    reconcilia_test::install(&cache.join("reconcilia").join(spec.replace('=', "-")), &[spec])
}

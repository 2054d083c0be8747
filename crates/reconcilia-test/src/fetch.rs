//! Fetches pinned packages from conda-forge, on a machine that has no installer.

use std::{
    env,
    io::{Cursor, Read},
    path::Path,
};

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig};
use rattler_package_streaming::{read::stream_tar_bz2, seek::stream_conda_content};
use reqwest::blocking::Client;

/// scripts/pin-packages writes it: a line of package specs, and below it an indented line for each archive.
const PINS: &str = include_str!("pins.txt");

pub(crate) struct Archive {
    /// Its place in the channel.
    path: &'static str,
    sha256: &'static str,
}

/// All that `packages` need, if they are pinned for this machine.
pub(crate) fn pinned(packages: &[&str]) -> Option<Vec<Archive>> {
    let wanted = packages.join(" ");
    let lines = PINS.lines().skip_while(|line| *line != wanted).skip(1);
    let archives = lines.map_while(|line| line.strip_prefix("  ")?.split_once(' '));
    let archives = Vec::from_iter(archives.map(|(sha256, path)| Archive { path, sha256 }));
    (cfg!(all(target_os = "linux", target_arch = "x86_64")) && !archives.is_empty()).then_some(archives)
}

/// Unpacks them into `prefix`, each only once its checksum is right.
pub(crate) fn fetch(archives: &[Archive], prefix: &Path) -> anyhow::Result<()> {
    let fetch_all = || {
        let mut config = ChannelConfig::default_with_root_dir(prefix.into());
        if let Some(mirror) = env::var("CONDA_CHANNEL_ALIAS").ok().filter(|mirror| !mirror.is_empty()) {
            let folder = format!("{}/", mirror.trim_end_matches('/'));
            config.channel_alias = folder.parse().context("CONDA_CHANNEL_ALIAS is not a URL")?;
        }
        let channel = Channel::from_str("conda-forge", &config)?.base_url;
        // The client needs one for the process. If a test has chosen another, that stays.
        #[allow(deprecated, reason = "ring is the provider that kube builds already")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().user_agent("reconcilia-test").build()?;
        archives.iter().try_for_each(|archive| {
            let fetched = archive.download(&client, channel.as_str()).and_then(|bytes| archive.unpack(&bytes, prefix));
            fetched.with_context(|| format!("cannot fetch {} from conda-forge", archive.path))
        })
    };
    // The caller may be inside a tokio runtime, where a blocking client must not run.
    std::thread::scope(|scope| scope.spawn(fetch_all).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Archive {
    fn download(&self, client: &Client, channel: &str) -> anyhow::Result<Vec<u8>> {
        // A mirror's URL may hold a token.
        let answer = client.get(format!("{channel}{}", self.path)).send().and_then(|it| it.error_for_status());
        let answer = answer.map_err(reqwest::Error::without_url)?;
        let style = ProgressStyle::with_template("{bar:30} {bytes:>10} of {total_bytes:10} {msg}")?;
        let bar = ProgressBar::new(answer.content_length().unwrap_or(0)).with_style(style).with_message(self.path);
        let mut bytes = Vec::new();
        bar.wrap_read(answer).read_to_end(&mut bytes)?;
        bar.finish();
        let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
        let found = String::from_iter(digest.as_ref().iter().map(|byte| format!("{byte:02x}")));
        ensure!(found == self.sha256, "its SHA-256 is {found}, and not the pinned {}", self.sha256);
        Ok(bytes)
    }

    fn unpack(&self, bytes: &[u8], prefix: &Path) -> anyhow::Result<()> {
        if self.path.ends_with(".conda") {
            Ok(stream_conda_content(Cursor::new(bytes))?.unpack(prefix)?)
        } else {
            Ok(stream_tar_bz2(bytes).unpack(prefix)?)
        }
    }
}

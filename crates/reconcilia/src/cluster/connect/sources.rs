//! Reads the files and runs the plugin that a configuration names, and keeps the last good answer of each.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use kube::{Config, config::ExecConfig};

use super::{credentials::Credentials, exec_plugin};
use crate::environment::Environment;

/// How often the files are read, and a plugin that has failed is tried.
const PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Sources {
    base: Config,
    environment: Environment,
    credentials: Credentials,
    /// `base` with `credentials`. It is replaced only when they change.
    current: Arc<Config>,
    /// `None` if there is no plugin, or what it gave does not expire.
    plugin_due: Option<Timestamp>,
    /// The plugin's certificate takes precedence over the files'.
    has_issued_certificate: bool,
}

impl Sources {
    /// Nothing is read until the first [`refresh`](Self::refresh).
    pub fn new(mut base: Config, environment: Environment) -> Self {
        // Whatever kube would pass over in favour of something else is not to be read.
        base.root_cert_file.take_if(|_| base.accept_invalid_certs);
        let user = &mut base.auth_info;
        let has_password = user.username.is_some() && user.password.is_some();
        let has_other_means = user.auth_provider.is_some() || has_password || user.token.is_some();
        user.exec.take_if(|_| has_other_means || user.token_file.is_some());
        user.token_file.take_if(|_| has_other_means);
        user.client_certificate.take_if(|_| user.client_certificate_data.is_some());
        user.client_key.take_if(|_| user.client_key_data.is_some());

        Self {
            plugin_due: user.exec.as_ref().map(|_| Timestamp::MIN),
            current: Arc::new(base.clone()),
            credentials: Credentials::default(),
            has_issued_certificate: false,
            base,
            environment,
        }
    }

    pub fn current(&self) -> Arc<Config> {
        self.current.clone()
    }

    pub fn time_until_refresh(&self) -> Duration {
        self.plugin_due.map_or(PERIOD, |due| self.time_until(due).min(PERIOD))
    }

    /// Reads the files, and runs the plugin if it is due or the server has refused what it gave.
    ///
    /// It returns the failures. A source that fails keeps its last good value, and does not hold up the others.
    pub fn refresh(&mut self, is_refused: bool) -> Vec<anyhow::Error> {
        let mut results = vec![self.read_identity(), self.read_authorities(), self.read_token()];
        let is_due = self.plugin_due.is_some_and(|due| self.time_until(due).is_zero());
        if let Some(plugin) = self.base.auth_info.exec.clone().filter(|_| is_due || is_refused) {
            results.push(self.run_plugin(&plugin));
        }
        results.into_iter().filter_map(Result::err).collect()
    }

    fn read_identity(&mut self) -> anyhow::Result<()> {
        if self.has_issued_certificate {
            return Ok(());
        }
        let files = [&self.base.auth_info.client_certificate, &self.base.auth_info.client_key].map(Option::clone);
        let [certificate, key] = files.each_ref().map(|file| file.as_ref().map(read).transpose());
        self.adopt(Credentials { certificate: certificate?, key: key?, ..self.credentials.clone() })
            .with_context(|| format!("cannot use {}", Vec::from_iter(files.into_iter().flatten()).join(" with ")))
    }

    fn read_authorities(&mut self) -> anyhow::Result<()> {
        let Some(file) = self.base.root_cert_file.clone() else { return Ok(()) };
        self.adopt(Credentials { authorities: Some(read(&file)?), ..self.credentials.clone() })
            .with_context(|| format!("cannot use {}", file.display()))
    }

    fn read_token(&mut self) -> anyhow::Result<()> {
        let Some(file) = self.base.auth_info.token_file.clone() else { return Ok(()) };
        let token = std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
        self.adopt(Credentials { token: Some(token.trim().into()), ..self.credentials.clone() })
            .with_context(|| format!("cannot use {file}"))
    }

    fn run_plugin(&mut self, plugin: &ExecConfig) -> anyhow::Result<()> {
        let adopted = exec_plugin::run(plugin, self.credentials.authorities.as_deref()).and_then(|issued| {
            let mut next = Credentials { token: issued.token, ..self.credentials.clone() };
            let has_certificate = issued.client_certificate_data.is_some();
            if has_certificate || self.has_issued_certificate {
                next.certificate = issued.client_certificate_data.map(String::into_bytes);
                next.key = issued.client_key_data.map(String::into_bytes);
            }
            self.adopt(next)?;
            self.has_issued_certificate = has_certificate;
            Ok(issued.expiration_timestamp)
        });
        let wait = match &adopted {
            Ok(expiry) => expiry.map(|expiry| match self.time_until(expiry) {
                Duration::ZERO => PERIOD,
                // A fifth of the time is left, so that no request has to wait for the plugin.
                left => left / 5 * 4,
            }),
            Err(_) => Some(PERIOD),
        };
        self.plugin_due = wait.and_then(|wait| self.environment.now().checked_add(wait).ok());
        // Its arguments may be secret.
        let name = plugin.command.as_deref().unwrap_or_default();
        adopted.map(drop).with_context(|| format!("cannot get credentials from the exec plugin {name}"))
    }

    fn adopt(&mut self, next: Credentials) -> anyhow::Result<()> {
        if next != self.credentials {
            self.current = Arc::new(next.inline(&self.base)?);
            self.credentials = next;
        }
        Ok(())
    }

    fn time_until(&self, time: Timestamp) -> Duration {
        time.duration_since(self.environment.now()).try_into().unwrap_or_default()
    }
}

fn read(file: impl AsRef<Path>) -> anyhow::Result<Vec<u8>> {
    std::fs::read(&file).with_context(|| format!("cannot read {}", file.as_ref().display()))
}

#[cfg(test)]
mod tests;

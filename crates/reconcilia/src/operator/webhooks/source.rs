//! Where a replica's certificate comes from: the CA in the Secret, or a folder.

use std::{io::ErrorKind, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::json;

use super::{
    authority::{Authority, Certificate},
    named::{Watched, is_installed_by, manager},
};
use crate::{
    cluster::{Cluster, Permit, Write},
    json::digest_of,
    object::Object,
    operator::site::Site,
};

pub(super) struct Source {
    origin: Origin,
    /// The last certificate that was sound, and a digest of what it was made from.
    latest: Option<(Arc<Certificate>, String)>,
}

pub(super) enum Origin {
    Secret { secret: Watched, host: String },
    Folder(PathBuf),
}

impl Source {
    pub fn new(origin: Origin) -> Self {
        Self { origin, latest: None }
    }

    pub fn latest(&self) -> Option<Arc<Certificate>> {
        self.latest.as_ref().map(|(certificate, _)| certificate.clone())
    }

    /// After an error, the latest certificate stays.
    pub async fn refresh(
        &mut self,
        site: &Site,
        (cluster, permit): (&Cluster, &Permit),
        now: Timestamp,
    ) -> anyhow::Result<()> {
        let is_new = |digest: &String| self.latest.as_ref().is_none_or(|(_, known)| known != digest);
        match &self.origin {
            Origin::Folder(folder) => {
                let read = |name: &str| match std::fs::read(folder.join(name)) {
                    // The certificate may be from a CA that the API server trusts anyway, or that somebody else publishes.
                    Err(error) if error.kind() == ErrorKind::NotFound && name == "ca.crt" => Ok(Vec::new()),
                    bytes => bytes.with_context(|| format!("cannot read {}", folder.join(name).display())),
                };
                let [chain, key, authorities] = [read("tls.crt")?, read("tls.key")?, read("ca.crt")?];
                let digest = crate::json::digest(&[&*chain, &*key, &*authorities].concat());
                if is_new(&digest) {
                    let certificate = Certificate::new(&chain, &key, &authorities);
                    let certificate = certificate
                        .with_context(|| format!("cannot use tls.crt and tls.key in {}", folder.display()))?;
                    self.latest = Some((Arc::new(certificate), digest));
                }
                Ok(())
            }
            Origin::Secret { secret, .. } if !secret.cache.is_filled() => Ok(()),
            Origin::Secret { secret, host } => {
                let live = secret.get();
                let data = live.as_ref().map(|live| live.value()["data"].take()).unwrap_or_default();
                let is_ours = live.as_ref().is_none_or(|live| is_installed_by(site, live));
                ensure!(
                    is_ours,
                    "{secret} is not this operator's, so no CA is kept in it; delete it or choose another --instance"
                );
                ensure!(
                    data["tls.crt"].is_null(),
                    "{secret} holds somebody else's certificate; use it with --webhook-certs, or delete it"
                );
                let digest = digest_of(data.clone());
                if is_new(&digest)
                    && let Some(leaf) = Authority::read(&data).and_then(|authority| authority.sign(host, now).ok())
                {
                    self.latest = Some((Arc::new(leaf), digest.clone()));
                }
                let lifetime = site.options.webhook_ca_lifetime;
                let expires =
                    self.latest.as_ref().filter(|(_, known)| *known == digest).and_then(|(leaf, _)| leaf.expires);
                if expires.is_some_and(|expires| {
                    Duration::try_from(expires.duration_since(now)).is_ok_and(|left| left > lifetime / 3)
                }) {
                    return Ok(());
                }
                store(site, (cluster, permit), secret, live.as_deref(), &Authority::generate(now, lifetime)?).await
            }
        }
    }
}

/// Of replicas that do this at once, one succeeds, and the watch brings its CA to all.
async fn store(
    site: &Site,
    (cluster, permit): (&Cluster, &Permit),
    secret: &Watched,
    live: Option<&Object>,
    authority: &Authority,
) -> anyhow::Result<()> {
    let mut body = site.object("v1", "Secret", secret.key.namespace(), json!({"data": authority.data()}));
    body["metadata"]["name"] = json!(secret.key.name());
    let write = match live {
        Some(live) => {
            live.guard(&mut body, &live.meta());
            Write::Merge(&body)
        }
        None => {
            // With this version, an apply only creates.
            body["metadata"]["resourceVersion"] = json!("1");
            Write::Apply(&body)
        }
    };
    match cluster.write(permit, secret.kind(), &secret.key, &manager(site, "webhooks"), None, write).await {
        Ok(_) => tracing::info!("{secret} has a new CA"),
        Err(error) if error.is_outdated() => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

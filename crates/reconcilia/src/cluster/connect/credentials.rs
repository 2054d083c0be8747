//! The parts of a configuration that can be rotated.

use anyhow::{Context, anyhow, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use http::HeaderValue;
use kube::{Config, client::ConfigExt};
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// What files and an exec plugin have given. Where a part is `None`, the configuration's own applies.
///
/// The certificates and the key are PEM. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Credentials {
    pub authorities: Option<Vec<u8>>,
    pub certificate: Option<Vec<u8>>,
    pub key: Option<Vec<u8>>,
    pub token: Option<String>,
}

impl Credentials {
    /// `base` with these credentials inline, so that kube reads no file and runs no plugin for it.
    ///
    /// It fails unless a client can be built from the result. The parsers' own messages may quote a key, so none is passed on.
    pub fn inline(&self, base: &Config) -> anyhow::Result<Config> {
        let mut config = base.clone();
        (config.root_cert_file, config.auth_info.exec) = (None, None);
        if let Some(pem) = &self.authorities {
            let certificates = CertificateDer::pem_slice_iter(pem).map(|certificate| Some(certificate.ok()?.to_vec()));
            let certificates = certificates.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
            config.root_cert = Some(certificates.context("it is not a whole bundle of PEM certificates")?);
        }
        let user = &mut config.auth_info;
        if let Some(certificate) = &self.certificate {
            user.client_certificate_data = Some(STANDARD.encode(certificate));
        }
        if let Some(key) = &self.key {
            user.client_key_data = Some(STANDARD.encode(key).into());
        }
        if let Some(token) = &self.token {
            ensure!(!token.is_empty() && HeaderValue::from_str(token).is_ok(), "the token is empty or not one line");
            user.token = Some(token.clone().into());
        }
        config.rustls_client_config().map_err(|error| match error {
            kube::Error::RustlsTls(kube::client::RustlsTlsError::InvalidIdentityPem(_)) => {
                anyhow!("the client certificate or its key is not whole PEM")
            }
            other => anyhow!("{other}"),
        })?;
        Ok(config)
    }
}

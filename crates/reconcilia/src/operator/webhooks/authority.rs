//! The CA that the replicas share, the leaf that each signs for itself, and bundles of CAs.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::json::digest;

/// The clock of an API server may be behind ours by so much.
const SKEW: Duration = Duration::from_secs(3600);

/// What a replica can present, and whom the API server has to trust for that.
pub(super) struct Certificate {
    pub tls: TlsAcceptor,
    pub authorities: Bundle,
    /// It is known for a leaf of our own.
    pub expires: Option<Timestamp>,
}

impl Certificate {
    /// All three are PEM. It fails if the key is not that of the first certificate in the chain.
    pub fn new(chain: &[u8], key: &[u8], authorities: &[u8]) -> anyhow::Result<Self> {
        let chain = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<Vec<_>, _>>()
            .context("the certificate is no PEM")?;
        // The parser's message may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key is no PEM")?;
        #[allow(deprecated, reason = "ring is the provider that kube builds already")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.with_no_client_auth().with_single_cert(chain, key)?;
        Ok(Self { tls: Arc::new(config).into(), authorities: Bundle::parse(authorities), expires: None })
    }
}

/// The certificates of some CAs.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Bundle(Vec<CertificateDer<'static>>);

impl Bundle {
    fn parse(pem: &[u8]) -> Self {
        Self(CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect())
    }

    pub fn read(ca_bundle: &Value) -> Self {
        Self::parse(&bytes_of(ca_bundle).unwrap_or_default())
    }

    /// The value of a `caBundle`.
    pub fn encoded(&self) -> Value {
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        let block = |der: &CertificateDer| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), unix);
        json!(STANDARD.encode(String::from_iter(self.0.iter().map(block))))
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().all(|authority| self.0.contains(authority))
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.iter().chain(other.0.iter().filter(|authority| !self.0.contains(authority))).cloned().collect())
    }
}

fn bytes_of(base64: &Value) -> Option<Vec<u8>> {
    STANDARD.decode(base64.as_str()?).ok()
}

/// A CA, as the `data` of its Secret holds it: `ca.crt` and `ca.key` in PEM, and `expires` in RFC 3339.
pub(super) struct Authority {
    certificate: Vec<u8>,
    key: KeyPair,
    expires: Timestamp,
}

impl Authority {
    pub fn generate(now: Timestamp, lifetime: Duration) -> anyhow::Result<Self> {
        let (key, expires) = (KeyPair::generate()?, now.checked_add(lifetime)?);
        let certificate = valid(description(&key), now, expires)?.self_signed(&key)?.pem().into_bytes();
        Ok(Self { certificate, key, expires })
    }

    pub fn read(data: &Value) -> Option<Self> {
        let text = |name: &str| String::from_utf8(bytes_of(&data[name])?).ok();
        let (certificate, key) = (bytes_of(&data["ca.crt"])?, KeyPair::from_pem(&text("ca.key")?).ok()?);
        let has_key = |der: &CertificateDer| memchr::memmem::find(der, key.public_key_raw()).is_some();
        let is_whole = Bundle::parse(&certificate).0.first().is_some_and(has_key);
        is_whole.then_some(Self { certificate, key, expires: text("expires")?.parse().ok()? })
    }

    pub fn data(&self) -> Value {
        json!({
            "ca.crt": STANDARD.encode(&self.certificate),
            "ca.key": STANDARD.encode(self.key.serialize_pem()),
            "expires": STANDARD.encode(self.expires.to_string()),
        })
    }

    /// A leaf that lasts as long as this does. Its key never leaves the process.
    pub fn sign(&self, host: &str, now: Timestamp) -> anyhow::Result<Certificate> {
        let (key, mut leaf) = (KeyPair::generate()?, CertificateParams::new([host.to_owned()])?);
        leaf.distinguished_name.push(DnType::CommonName, "webhooks");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let leaf = valid(leaf, now, self.expires)?.signed_by(&key, &Issuer::new(description(&self.key), &self.key))?;
        let certificate = Certificate::new(leaf.pem().as_bytes(), key.serialize_pem().as_bytes(), &self.certificate)?;
        Ok(Certificate { expires: Some(self.expires), ..certificate })
    }
}

/// It follows from the key alone, so that a later release can sign for a CA without parsing its certificate.
fn description(key: &KeyPair) -> CertificateParams {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, format!("reconcilia {}", digest(key.public_key_raw())));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority
}

fn valid(mut certificate: CertificateParams, now: Timestamp, until: Timestamp) -> anyhow::Result<CertificateParams> {
    ensure!(now < until, "the CA has expired");
    let date = |time: Timestamp| {
        anyhow::Ok(rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(time.as_second().try_into()?))
    };
    (certificate.not_before, certificate.not_after) = (date(now.checked_sub(SKEW)?)?, date(until)?);
    Ok(certificate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ca_is_read_back_unless_a_part_is_missing_or_is_anothers() {
        let now = Timestamp::constant(1_800_000_000, 0);
        let [one, other] = [(); 2].map(|()| Authority::generate(now, SKEW).unwrap().data());
        assert_eq!(Authority::read(&one).unwrap().data(), one);
        for name in ["ca.crt", "ca.key", "expires"] {
            for damaged in [Value::Null, json!("AAAA"), other["ca.key"].clone()] {
                let mut data = one.clone();
                data[name] = damaged;
                assert!(Authority::read(&data).is_none(), "{name}");
            }
        }
        let (one, other) = (Bundle::read(&one["ca.crt"]), Bundle::read(&other["ca.crt"]));
        let both = Bundle::read(&one.and(&other).and(&one).encoded());
        assert!(both.0.len() == 2 && both.includes(&other) && !one.includes(&both));
    }
}

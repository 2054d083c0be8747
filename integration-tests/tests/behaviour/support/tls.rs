//! Talks to an operator's webhook port as the API server would, and stands in for its Service.

use base64::{Engine, engine::general_purpose::STANDARD};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// The CAs that a webhook configuration trusts.
pub fn authorities(configuration: &Value) -> Vec<CertificateDer<'static>> {
    let bundle = configuration["webhooks"][0]["clientConfig"]["caBundle"].as_str().unwrap_or_default();
    CertificateDer::pem_slice_iter(&STANDARD.decode(bundle).unwrap()).map(Result::unwrap).collect()
}

pub async fn connect(address: &str, authorities: Vec<CertificateDer<'static>>) -> anyhow::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    #[allow(deprecated, reason = "ring is the provider that kube builds already")]
    let config =
        ClientConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions()?;
    let connector = TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
    Ok(connector.connect("127.0.0.1".try_into()?, TcpStream::connect(address).await?).await?)
}

/// Hands each connection to one of its `endpoints`, at random.
pub struct Balancer {
    /// The flag that points an operator's webhooks here.
    pub flag: String,
    pub endpoints: Arc<parking_lot::Mutex<Vec<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl Balancer {
    pub async fn start() -> Self {
        let (listener, endpoints) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<parking_lot::Mutex<Vec<_>>>::default());
        let (flag, known) = (format!("--webhook-url=https://{}", listener.local_addr().unwrap()), endpoints.clone());
        let task = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let Some(endpoint) = fastrand::choice(known.lock().clone()) else { continue };
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(endpoint).await?).await
                });
            }
        });
        Self { flag, endpoints, _task: AbortOnDropHandle::new(task) }
    }
}

//! A real admission webhook on loopback, for the ConfigMaps or Widgets of one namespace.

use base64::{Engine, engine::general_purpose::STANDARD};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// Notes `admit` for each request, waits while the switch `admission` is on, and then allows it with `patch`.
pub struct Webhook {
    _server: AbortOnDropHandle<()>,
}

impl Webhook {
    /// With a patch it mutates, and otherwise it validates.
    pub async fn start(t: &World<'_>, operations: &[&str], resource: &str, patch: Option<Value>) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "ring is the provider that kube builds already")]
        let config = ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key);
        let (tls, listener) =
            (TlsAcceptor::from(Arc::new(config.unwrap())), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let hook = json!({
            "name": "test.reconcilia.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": "Ignore", "timeoutSeconds": 30,
            "clientConfig": {"url": format!("https://{}", listener.local_addr().unwrap()), "caBundle": STANDARD.encode(identity.cert.pem())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": t.home}},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": operations, "resources": [resource]}],
        });
        let kind = if patch.is_some() { "MutatingWebhookConfiguration" } else { "ValidatingWebhookConfiguration" };
        let journal = t.journal.clone();
        let service = service_fn(move |request| review(request, journal.clone(), patch.clone()));
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, service) = (tls.clone(), service.clone());
                tokio::spawn(async move {
                    anyhow::Ok(
                        http1::Builder::new()
                            .serve_connection(TokioIo::new(tls.accept(stream).await?), service)
                            .await?,
                    )
                });
            }
        });
        let registration = t.at(("admissionregistration.k8s.io/v1", kind, &(kind.to_lowercase() + "s")), "", &t.home);
        registration.create(json!({"webhooks": [hook]})).await;
        Self { _server: AbortOnDropHandle::new(server) }
    }
}

async fn review(
    request: http::Request<Incoming>,
    journal: Journal,
    patch: Option<Value>,
) -> anyhow::Result<http::Response<String>> {
    let mut review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    journal.note(format!("admit {}", review["request"]["name"].as_str().expect("the review names no object")));
    journal.pause_while("admission").await;
    let (kind, patch) = (patch.as_ref().map(|_| "JSONPatch"), patch.map(|patch| STANDARD.encode(patch.to_string())));
    review["response"] =
        json!({"uid": review["request"].take()["uid"], "allowed": true, "patchType": kind, "patch": patch});
    Ok(http::Response::builder().header("content-type", "application/json").body(review.to_string())?)
}

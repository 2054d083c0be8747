//! A real admission webhook on loopback, for one kind in the primaries' namespace.

use base64::{Engine, engine::general_purpose::STANDARD};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::api::PostParams;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};
use tokio_util::task::AbortOnDropHandle;

use super::*;

/// It is also asked about this kind, which no test uses, to show when it is in force.
const PROBE: Type = ("v1", "PodTemplate", "podtemplates");

/// Notes `admit` for each request, waits while the switch `admission` is on, and then allows it with `patch`, or
/// without while the switch `lenient` is on.
pub struct Webhook {
    _server: AbortOnDropHandle<()>,
}

impl Webhook {
    /// With a patch it mutates, and otherwise it validates. It is in force when this returns.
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
            "rules": [
                {"apiGroups": ["*"], "apiVersions": ["*"], "operations": operations, "resources": [resource]},
                {"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [PROBE.2]},
            ],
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
        let probe = with(object(PROBE, "probe", json!({"template": pod_template()})), "/apiVersion", json!(PROBE.0));
        let (probe, dry) = (serde_json::from_value(probe).unwrap(), PostParams { dry_run: true, field_manager: None });
        until("the webhook is in force", async || {
            t.here(PROBE, "probe")
                .api
                .create(&dry, &probe)
                .await
                .is_err_and(|error| error.to_string().contains("denied"))
        })
        .await;
        Self { _server: AbortOnDropHandle::new(server) }
    }
}

async fn review(
    request: http::Request<Incoming>,
    journal: Journal,
    patch: Option<Value>,
) -> anyhow::Result<http::Response<String>> {
    let mut review: Value = serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let request = review["request"].take();
    let is_probe = request["kind"]["kind"] == PROBE.1;
    if !is_probe {
        journal.note(format!("admit {}", request["name"].as_str().expect("the review names no object")));
        journal.pause_while("admission").await;
    }
    let patch = patch.filter(|_| !is_probe && !journal.is("lenient"));
    let (kind, patch) = (patch.as_ref().map(|_| "JSONPatch"), patch.map(|patch| STANDARD.encode(patch.to_string())));
    review["response"] = json!({"uid": request["uid"], "allowed": !is_probe, "patchType": kind, "patch": patch});
    Ok(http::Response::builder().header("content-type", "application/json").body(review.to_string())?)
}

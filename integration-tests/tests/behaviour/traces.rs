//! Traces, as a receiver of OTLP gets them.

use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value},
    trace::v1::{Span, status::StatusCode},
};
use parking_lot::Mutex;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{texts::document, *};

struct Receiver {
    url: String,
    exports: Arc<Mutex<Vec<(http::request::Parts, ExportTraceServiceRequest)>>>,
    _server: AbortOnDropHandle<()>,
}

impl Receiver {
    async fn start() -> Self {
        let (listener, exports) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (url, received) = (format!("http://{}", listener.local_addr().unwrap()), exports.clone());
        let receive = service_fn(move |request: http::Request<Incoming>| {
            let (received, (head, body)) = (received.clone(), request.into_parts());
            async move {
                let export = ExportTraceServiceRequest::decode(body.collect().await?.to_bytes())?;
                received.lock().push((head, export));
                anyhow::Ok(http::Response::new(String::new()))
            }
        });
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), receive.clone()));
            }
        });
        Self { url, exports, _server: AbortOnDropHandle::new(server) }
    }

    fn spans(&self) -> Vec<Span> {
        let exports = self.exports.lock();
        let scopes = exports.iter().flat_map(|(_, export)| &export.resource_spans).flat_map(|it| &it.scope_spans);
        scopes.flat_map(|scope| scope.spans.clone()).collect()
    }
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    match attributes.iter().find(|it| it.key == key).and_then(|it| it.value.clone()?.value) {
        Some(any_value::Value::StringValue(text)) => text,
        Some(any_value::Value::IntValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    }
}

fn has_failed(span: &Span) -> bool {
    span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error)
}

async fn start(t: &World<'_>, receiver: &Receiver, variables: &[(&str, &str)]) -> Binary {
    let mut command = t.fixture(&["run", "--watch-namespace", &t.home, "--lease-namespace", &t.home]);
    command.env("FIXTURE_MIXED", "").env("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.url).env("NO_PROXY", "127.0.0.1");
    Binary::ready(command.envs(variables.iter().copied())).await
}

async fn stop(operator: Binary) {
    operator.process.signal("TERM").unwrap();
    assert!(operator.process.exited().await.unwrap().success());
}

#[tokio::test]
async fn a_pass_has_a_span_for_each_node_and_request_and_none_has_a_secrets_value() {
    let (t, receiver) = (World::new().await, Receiver::start().await);
    // Nothing is sent before the shutdown.
    let variables = [("OTEL_EXPORTER_OTLP_HEADERS", "team=a"), ("OTEL_BSP_SCHEDULE_DELAY", "3600000")];
    let operator = start(&t, &receiver, &variables).await;
    let secret = document(SECRET, &t.home, "s", json!({"stringData": {"password": "hunter2"}}));
    let mut spec = texts::spec(&[secret]);
    spec["targets"] = json!([format!("{}-none", t.home)]);
    t.widget("w", spec).await.unready("not found").await;
    t.here(SECRET, "s").present().await;
    stop(operator).await;

    let spans = receiver.spans();
    let parent = |span: &Span| {
        spans.iter().find(|it| it.span_id == span.parent_span_id && it.trace_id == span.trace_id).unwrap()
    };
    let create =
        |end: &str| spans.iter().find(|it| it.name == "POST" && attribute(&it.attributes, "url.path").ends_with(end));
    for (resource, code, name) in [("/secrets", "201", "objects"), ("-none/configmaps", "404", "copies")] {
        let request = create(resource).unwrap_or_else(|| panic!("nothing creates {resource}: {spans:#?}"));
        assert_eq!(attribute(&request.attributes, "http.response.status_code"), code);
        let (node, pass) = (parent(request), parent(parent(request)));
        assert_eq!([&node.name, &attribute(&node.attributes, "node")], ["node", name]);
        assert_eq!([&pass.name, &attribute(&pass.attributes, "object.name")], ["pass", "w"]);
        assert_eq!([request, node, pass].map(has_failed), [code == "404", code == "404", true]);
    }
    assert!(spans.iter().all(|span| span.events.is_empty()));
    let all = format!("{spans:?}");
    assert!(!all.contains("hunter2") && !all.contains("aHVudGVyMg"));
    let (head, export) = receiver.exports.lock().remove(0);
    assert_eq!((head.uri.path(), head.headers["team"].to_str().unwrap()), ("/v1/traces", "a"));
    assert_eq!(attribute(&export.resource_spans[0].resource.as_ref().unwrap().attributes, "service.name"), "fixture");
}

#[tokio::test]
async fn traces_can_be_turned_off_and_a_bad_setting_stops_only_them() {
    let (t, receiver) = (World::new().await, Receiver::start().await);
    let settings = [
        ("OTEL_SDK_DISABLED", "true"),
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_TRACES_SAMPLER", "always_off"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
    ];
    for (position, setting) in settings.into_iter().enumerate() {
        let operator = start(&t, &receiver, &[setting]).await;
        t.widget(&format!("w{position}"), json!({})).await.ready().await;
        assert_eq!(operator.process.stderr().contains("use http/protobuf"), setting.1 == "grpc");
        stop(operator).await;
        assert!(receiver.spans().is_empty(), "with {setting:?}");
    }
}

//! The span of one request, under OpenTelemetry's names. It has no query, no header and no body.

use http::{Request, Response};
use kube::client::Body;
use tracing::field::Empty;

/// Sends a request. The span ends with the answer's head.
pub(super) async fn send(client: &kube::Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let span = tracing::trace_span!(
        "request",
        otel.name = request.method().as_str(),
        otel.kind = "client",
        otel.status_code = Empty,
        http.request.method = request.method().as_str(),
        http.response.status_code = Empty,
        url.path = request.uri().path(),
    );
    // It is not entered, or a connection that outlives the request could hold it open.
    let answer = client.send(request).await;
    let code = answer.as_ref().ok().map(|response| i64::from(response.status().as_u16()));
    span.record("http.response.status_code", code);
    span.record("otel.status_code", code.is_none_or(|code| code >= 400).then_some("error"));
    answer
}

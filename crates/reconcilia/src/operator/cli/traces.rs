//! Sends spans by OTLP, as the standard `OTEL_` variables say.

use anyhow::ensure;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::{Layer, filter::filter_fn, registry::LookupSpan};

pub(super) struct Traces(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A setting of the exporter, for traces or else for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl Traces {
    /// `None` means that nobody has asked for traces.
    pub fn from_environment(operator: &str) -> anyhow::Result<Option<Self>> {
        let is_wanted = match variable("OTEL_TRACES_EXPORTER") {
            Some(exporters) => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
            None => setting("ENDPOINT").is_some(),
        };
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        if let Some(protocol) = setting("PROTOCOL") {
            ensure!(protocol == "http/protobuf", "the OTLP protocol {protocol} is not supported; use http/protobuf");
        }
        // The exporter's client needs one for the process. If the author has chosen another, that stays.
        #[allow(deprecated, reason = "ring is the provider that kube builds already")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let exporter = opentelemetry_otlp::SpanExporter::builder().build()?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|all| all.contains("service.name="));
        let resource =
            if is_named { Resource::builder() } else { Resource::builder().with_service_name(operator.to_owned()) };
        Ok(Some(Self(
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build(),
        )))
    }

    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let spans = tracing_opentelemetry::layer().with_tracer(self.0.tracer("reconcilia"));
        spans.with_location(false).with_threads(false).with_filter(filter_fn(is_sent))
    }
}

/// The runtime's spans and the author's. No log line is among them, since one may quote anything.
fn is_sent(metadata: &Metadata) -> bool {
    let source = metadata.target().split("::").next();
    metadata.is_span()
        && (source == Some("reconcilia") || *metadata.level() <= Level::INFO && source != Some("kube_client"))
}

impl Drop for Traces {
    fn drop(&mut self) {
        if let Err(error) = self.0.shutdown() {
            tracing::warn!("the last traces were not sent: {error}");
        }
    }
}

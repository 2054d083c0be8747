//! The subscriber that `run` installs.

use std::io::IsTerminal;

use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, Layer, filter::LevelFilter, layer::SubscriberExt, util::SubscriberInitExt};

#[cfg(feature = "otlp")]
use super::traces::Traces;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// Dropping it sends the traces that are left.
pub(super) struct Logging {
    #[cfg(feature = "otlp")]
    _traces: Option<Traces>,
}

/// A subscriber that the author has installed stays, and then nothing of this takes effect.
#[cfg_attr(not(feature = "otlp"), expect(unused_variables))]
pub(super) fn install_logging(format: LogFormat, operator: &str) -> Logging {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // kube logs the whole of a body that does not decode, a Secret's too, when a handler makes typed calls.
    let filter = ["kube_client=off", "kube_client::client::auth=warn"]
        .iter()
        .flat_map(|text| text.parse())
        .fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let logs = match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let subscriber = tracing_subscriber::registry().with(logs.with_filter(filter));
    #[cfg(feature = "otlp")]
    let traces = Traces::from_environment(operator).transpose();
    #[cfg(feature = "otlp")]
    let subscriber = subscriber.with(traces.iter().flatten().next().map(Traces::layer));
    let _ = subscriber.try_init();
    Logging {
        // An operator's work matters more than its traces.
        #[cfg(feature = "otlp")]
        _traces: traces.and_then(|traces| traces.inspect_err(|why| tracing::warn!("no traces are sent: {why:#}")).ok()),
    }
}

//! The command line.

use std::{
    io::{IsTerminal, Write},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, ValueEnum, parser::ValueSource};
use futures::future::LocalBoxFuture;
use humantime::parse_duration;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::{
    Error, Operator, Options,
    commands::{self, Fate, Inspection},
    manifests::{Installation, yaml},
    runtime,
};
use crate::api::{Writes, check_dns_label, connect, find_cluster};

#[derive(Args, Default)]
pub(super) struct NoFlags {}

/// A Kubernetes operator. Every flag can also be set as RECONCILIA_<FLAG>.
#[derive(Parser)]
enum Command {
    /// Run the operator
    Run(Run),
    /// Print the CRDs
    Crds,
    /// Print the CRDs, ServiceAccount, RBAC and Deployment
    Manifests {
        /// The operator's image
        #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        image: String,
        /// The namespace to install into
        #[arg(long, short)]
        namespace: String,
        #[command(flatten)]
        scope: Scope,
    },
    /// Print the workflow as a diagram
    Graph {
        /// The diagram's language
        #[arg(long, value_enum, default_value = "mermaid")]
        format: commands::Format,
    },
    /// Show what the primaries in a file would create, change and delete. Changes nothing
    Plan {
        /// YAML or JSON, or - for standard input
        #[arg(long, short)]
        filename: PathBuf,
        /// The namespace of primaries that name none [default: the kubeconfig's]
        #[arg(long, short)]
        namespace: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Show a primary's dependents and their state
    Tree {
        /// The primary, as NAME or NAMESPACE/NAME
        name: String,
        /// The primary's namespace [default: the kubeconfig's]
        #[arg(long, short)]
        namespace: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// List what the sweep would delete, and why
    Orphans {
        /// Delete it now, without the grace
        #[arg(long)]
        delete: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Release this operator's finalizers, once it has been stopped for good
    Uninstall {
        /// What becomes of the dependents
        #[arg(long, value_enum)]
        dependents: Fate,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        /// Where the Lease is [default: look everywhere]
        #[arg(long, value_name = "NS")]
        lease_namespace: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(Args)]
struct Scope {
    /// Where primaries are watched; repeatable [default: everywhere]
    #[arg(long, value_name = "NS", value_delimiter = ',')]
    watch_namespace: Vec<String>,
    /// Watch the namespaces that match this label selector
    #[arg(long, value_name = "S")]
    namespace_selector: Option<String>,
    /// Where dependents may be made, besides their primary's namespace; repeatable [default: anywhere]
    #[arg(long, value_name = "NS", value_delimiter = ',')]
    target_namespace: Vec<String>,
    /// A label selector on primaries
    #[arg(long, value_name = "S")]
    selector: Option<String>,
    /// Tells apart installations that have disjoint selectors
    #[arg(long, value_name = "NAME", default_value_t = Options::default().instance)]
    instance: String,
}

fn shown(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

#[derive(Args)]
struct Run {
    #[command(flatten)]
    scope: Scope,
    /// Where to serve /healthz, /readyz and /metrics [default: 0.0.0.0:8080 in a cluster, else loopback]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// How long the sweep leaves an orphan whose owner's deletion it did not see
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = shown(Options::default().orphan_grace))]
    orphan_grace: Duration,
    /// Work only while holding a Lease
    #[arg(long)]
    leader_elect: bool,
    /// Where the Lease is [default: the Pod's own namespace]
    #[arg(long, value_name = "NS")]
    lease_namespace: Option<String>,
    /// How long a standby waits for a silent leader
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = shown(Options::default().lease_duration))]
    lease_duration: Duration,
    /// How long running handlers have to finish on shutdown
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = shown(Options::default().shutdown_deadline))]
    shutdown_deadline: Duration,
    /// How long one watch request lasts, and so how long a silent one can go unnoticed
    #[arg(long, value_name = "D", value_parser = parse_duration, default_value = shown(Options::default().watch_timeout))]
    watch_timeout: Duration,
    /// The form of log lines. RUST_LOG sets their level
    #[arg(long, value_enum, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Scope {
    fn options(self) -> Options {
        Options {
            watch_namespaces: self.watch_namespace,
            namespace_selector: self.namespace_selector,
            target_namespaces: self.target_namespace,
            selector: self.selector.unwrap_or_default(),
            instance: self.instance,
            ..Options::default()
        }
    }
}

pub(super) async fn main<A: Args + Default>(
    operator: Operator,
    finish: impl FnOnce(Operator, A) -> anyhow::Result<Operator>,
) -> ExitCode {
    let matches = grammar(&operator.name, A::augment_args).get_matches();
    let run = async {
        let (name, own) = matches.subcommand().context("no command is given")?;
        let flags = A::from_arg_matches(own).or_else(|error| (name != "run").then(A::default).ok_or(error))?;
        let passed_on = given(&A::augment_args(clap::Command::new("")), own);
        execute(finish(operator, flags)?, Command::from_arg_matches(&matches)?, passed_on).await
    };
    match run.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn grammar(name: &str, add_own: fn(clap::Command) -> clap::Command) -> clap::Command {
    Command::command().name(name.to_owned()).mut_subcommands(|command| {
        let (ours, about) = (command.get_arguments().count(), command.get_about().cloned());
        let mut command = add_own(command).about(about.unwrap_or_default()).long_about(None).args_override_self(true);
        if command.get_name() != "run" {
            let own: Vec<_> = command.get_arguments().skip(ours).map(|arg| arg.get_id().clone()).collect();
            command = command.mut_args(|arg| if own.contains(arg.get_id()) { arg.required(false) } else { arg });
        }
        command.mut_args(|arg| match arg.get_long().filter(|_| arg.get_env().is_none()) {
            Some(flag) => {
                let variable = format!("RECONCILIA_{}", flag.to_uppercase().replace('-', "_"));
                arg.env(variable).hide_env(true)
            }
            None => arg,
        })
    })
}

/// The flags of `own` that were on the command line. The environment is left out, since it may hold credentials.
fn given(own: &clap::Command, matches: &ArgMatches) -> Vec<String> {
    let mut flags = Vec::new();
    for arg in
        own.get_arguments().filter(|arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine))
    {
        let (Some(long), values) = (arg.get_long(), matches.get_raw(arg.get_id().as_str())) else { continue };
        match values.filter(|_| arg.get_action().takes_values()) {
            Some(values) => flags.extend(values.map(|value| format!("--{long}={}", value.display()))),
            None => flags.push(format!("--{long}")),
        }
    }
    flags
}

/// Boxed, so that it is compiled here once and not again in each operator's crate.
fn execute(operator: Operator, command: Command, flags: Vec<String>) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(dispatch(operator, command, flags))
}

async fn dispatch(operator: Operator, command: Command, flags: Vec<String>) -> anyhow::Result<()> {
    operator.check()?;
    let print = |text: String| Ok(std::io::stdout().write_all(text.as_bytes())?);
    match command {
        Command::Run(flags) => run(operator, flags).await,
        Command::Crds => print(yaml(operator.crds().iter().map(|crd| serde_json::json!(crd)))?),
        Command::Manifests { image, namespace, scope } => {
            let options = scope.options();
            options.check().and(check_dns_label("namespace", &namespace)).map_err(Error::Setup)?;
            print(yaml(
                Installation { operator: &operator, options: &options, image: &image, namespace: &namespace, flags }
                    .objects()?,
            )?)
        }
        Command::Graph { format } => print(commands::graph(&operator.blueprints, format)),
        Command::Plan { filename, namespace, scope } => {
            let documents = commands::read_documents(&filename)?;
            Inspection::open(operator, scope.options(), Writes::DryRun).await?.plan(documents, namespace).await
        }
        Command::Tree { name, namespace, scope } => {
            Inspection::open(operator, scope.options(), Writes::DryRun).await?.tree(&name, namespace)
        }
        Command::Orphans { delete, scope } => {
            Inspection::open(operator, scope.options(), Writes::Allowed).await?.orphans(delete).await
        }
        Command::Uninstall { dependents, yes, lease_namespace, scope } => {
            let options = Options { lease_namespace, ..scope.options() };
            Inspection::open(operator, options, Writes::Allowed).await?.uninstall(dependents, yes).await
        }
    }
}

async fn run(operator: Operator, flags: Run) -> anyhow::Result<()> {
    let Run {
        scope,
        listen,
        orphan_grace,
        leader_elect,
        lease_namespace,
        lease_duration,
        shutdown_deadline,
        watch_timeout,
        log_format,
    } = flags;
    let listen = Some(listen.unwrap_or_else(default_address));
    let options = Options {
        listen,
        orphan_grace,
        leader_elect,
        lease_namespace,
        lease_duration,
        shutdown_deadline,
        watch_timeout,
        ..scope.options()
    };
    options.check().map_err(Error::Setup)?;
    install_logging(log_format);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let config = find_cluster(&operator.name).await?;
    runtime::run(operator, connect(&config)?, connect(&config)?, options, Box::pin(shutdown))
        .await
        .map_err(|error| at(&config, error))
}

pub(super) fn at(config: &kube::Config, error: Error) -> anyhow::Error {
    match error {
        Error::Connect(why) => anyhow!("{why} (the server is {})", config.cluster_url),
        other => other.into(),
    }
}

/// Outside a cluster, several operators may run side by side, so a taken port is no error there.
fn default_address() -> SocketAddr {
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        return ([0, 0, 0, 0], 8080).into();
    }
    let usual = SocketAddr::from(([127, 0, 0, 1], 8080));
    if std::net::TcpListener::bind(usual).is_ok() { usual } else { ([127, 0, 0, 1], 0).into() }
}

fn install_logging(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // kube logs the whole of a body that does not decode, a Secret's too, when a handler makes typed calls.
    let filter = ["kube_client=off", "kube_client::client::auth=warn"]
        .iter()
        .flat_map(|text| text.parse())
        .fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    // This fails if the author has installed a subscriber, which then stays.
    let _ = match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).try_init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
}

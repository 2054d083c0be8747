//! The command line: reads it, and runs what it asks for.

mod added_flags;
mod grammar;
mod logging;
mod run_flags;
mod shipping_flags;
#[cfg(feature = "otlp")]
mod traces;
mod webhook_flags;

use std::{
    io::Write,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, ensure};
use clap::{ArgMatches, Args, FromArgMatches};
use futures::future::LocalBoxFuture;
use tokio::signal::unix::{SignalKind, signal};

pub(super) use self::grammar::NoFlags;
use self::{
    grammar::{Command, Run, given, grammar},
    logging::install_logging,
    shipping_flags::ShippingFlags,
    webhook_flags::WebhookFlags,
};
use super::{
    chart::{self, Chart},
    commands::{self, Document, Inspection},
    crd,
    definition::Definition,
    error::Error,
    host::Host,
    manifests::{Installation, yaml},
    options::{Options, WebhookUrl},
    run,
    site::Site,
};
use crate::cluster::{Protocol, connect, find_cluster};

/// The flags that give way to an author's own.
struct Added {
    webhooks: WebhookFlags,
    matches: ArgMatches,
}

impl Added {
    fn laid_onto(&self, options: Options) -> Options {
        let shard = added_flags::get(&self.matches, added_flags::SHARD).unwrap_or_default();
        run_flags::laid_onto(&self.matches, Options { shard, ..self.webhooks.laid_onto(self.locate(options)) })
    }

    fn locate(&self, options: Options) -> Options {
        let get = |long| added_flags::get(&self.matches, long);
        let lease_namespace = options.lease_namespace.or_else(|| get(added_flags::LEASE_NAMESPACE));
        Options { home_id: get(added_flags::HOME_ID), lease_namespace, ..options }
    }
}

pub(super) async fn main<A: Args + Default>(
    name: &str,
    has_webhooks: bool,
    finish: impl FnOnce(A) -> anyhow::Result<Definition>,
) -> ExitCode {
    let matches = grammar(name, has_webhooks, A::augment_args).get_matches();
    let run = async {
        let (name, own) = matches.subcommand().context("no command is given")?;
        let flags = A::from_arg_matches(own).or_else(|error| (name != "run").then(A::default).ok_or(error))?;
        let passed_on = given(&A::augment_args(clap::Command::new("")), own);
        let operator = finish(flags)?;
        let webhooks = WebhookFlags::read(own, operator.extension.is_some())?;
        let added = Added { webhooks, matches: own.clone() };
        execute(operator, Command::from_arg_matches(&matches)?, passed_on, added).await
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

/// It is boxed so that it is compiled here once and not again in each operator's crate.
fn execute(
    operator: Definition,
    command: Command,
    flags: Vec<String>,
    added: Added,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(dispatch(operator, command, flags, added))
}

async fn dispatch(mut operator: Definition, command: Command, flags: Vec<String>, added: Added) -> anyhow::Result<()> {
    operator.check()?;
    let print = |text: String| Ok(std::io::stdout().write_all(text.as_bytes())?);
    let shipping = ShippingFlags::read(&added.matches);
    match command {
        Command::Run(flags) => run(operator, flags, added).await,
        Command::Crds => {
            let namespace = added.webhooks.get("namespace").unwrap_or_else(|| operator.default_site().namespace);
            let site = Site::new(&operator.name, &namespace, &added.laid_onto(Options::default()));
            site.check()?;
            ensure!(!(shipping.check && shipping.reference), "give --check or --reference, not both");
            let crds = operator.printable_crds(&site)?;
            print(if shipping.check {
                commands::check_crds(&operator.name, &crds, shipping.against.as_deref()).await?
            } else if shipping.reference {
                crd::reference(&crds)
            } else {
                yaml(crds)?
            })
        }
        Command::Manifests { image, namespace, scope } => {
            let site = Site::new(&operator.name, &namespace, &added.laid_onto(scope.options()));
            print(yaml(
                Installation { operator: &operator, site, image: &image, flags, fixed_user: shipping.fixed_user }
                    .objects()?,
            )?)
        }
        Command::Chart { image, scope } => {
            let site = Site::new(&operator.name, chart::HOME, &added.laid_onto(scope.options()));
            let usual =
                Installation { operator: &operator, site, image: &image, flags, fixed_user: shipping.fixed_user };
            Chart(usual).write(&shipping.output)?;
            print(format!("wrote the chart {} to {}\n", operator.name, shipping.output.display()))
        }
        Command::Graph { format } => print(commands::graph(&operator.blueprints, format)),
        Command::Plan { filename, namespace, scope } => {
            let documents = read_input(&operator, &filename)?;
            operator.blueprints.iter_mut().for_each(|blueprint| blueprint.declared.never_wait());
            let inspection = Inspection::open(operator, added.locate(scope.options())).await?;
            commands::plan(&inspection, documents, namespace).await
        }
        Command::Render { filename, namespace } => {
            let documents = read_input(&operator, &filename)?;
            commands::render(operator, documents, &namespace).await
        }
        Command::Tree { name, namespace, scope } => {
            commands::tree(&Inspection::open(operator, added.locate(scope.options())).await?, &name, namespace).await
        }
        Command::Shards { name, namespace, lease_namespace, scope } => {
            // With no bucket of its own, it keeps no dependent in memory.
            let options = Options { lease_namespace, shard: true, ..scope.options() };
            commands::shards(&Inspection::open(operator, options).await?, name, namespace).await
        }
        Command::Orphans { delete, scope } => {
            commands::orphans(&Inspection::open(operator, added.locate(scope.options())).await?, delete).await
        }
        Command::Uninstall { dependents, yes, lease_namespace, scope } => {
            let options = added.locate(Options { lease_namespace, ..scope.options() });
            commands::uninstall(&Inspection::open(operator, options).await?, dependents, yes).await
        }
    }
}

/// The documents of a file, with each primary at the version that is reconciled.
fn read_input(operator: &Definition, path: &Path) -> anyhow::Result<Vec<Document>> {
    let mut documents = commands::read_documents(path)?;
    if let Some(extension) = operator.extension()? {
        for document in &mut documents {
            extension.convert_input(&mut document.value).with_context(|| document.place(""))?;
        }
    }
    Ok(documents)
}

async fn run(operator: Definition, flags: Run, added: Added) -> anyhow::Result<()> {
    let (log_format, mut options) = (flags.log_format, added.laid_onto(flags.options()));
    options.listen.get_or_insert_with(default_address);
    options.webhook_listen = options.webhook_listen.or_else(|| default_webhook_address(&options));
    options.check().map_err(Error::Setup)?;
    let _logging = install_logging(log_format, &operator.name);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async move {
        tokio::select! {
            biased;
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let server = find_cluster(&operator.name).await?;
    let (client, host) = (connect(&server, Protocol::Http2)?, Host::Program(Box::new(server.clone())));
    run::run(operator, client, host, options, Box::pin(shutdown)).await.map_err(|error| error.at(&server.config).into())
}

/// Outside a cluster, several operators may run side by side, so a taken port is no error there.
fn default_address() -> SocketAddr {
    if is_in_pod() {
        return on_all_addresses(8080);
    }
    let usual = SocketAddr::from(([127, 0, 0, 1], 8080));
    if std::net::TcpListener::bind(usual).is_ok() { usual } else { ([127, 0, 0, 1], 0).into() }
}

/// Without a URL, only the cluster that a Pod runs in has a way to its webhooks.
fn default_webhook_address(options: &Options) -> Option<SocketAddr> {
    const PORT: u16 = 9443;
    match options.webhook_url.as_deref().map(WebhookUrl::parse) {
        Some(Ok(url)) if url.is_loopback() => {
            Some((url.host.parse().unwrap_or(IpAddr::from([127, 0, 0, 1])), PORT).into())
        }
        None if !is_in_pod() || std::env::var_os("KUBECONFIG").is_some() => None,
        _ => Some(on_all_addresses(PORT)),
    }
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn on_all_addresses(port: u16) -> SocketAddr {
    let has_ipv6 = std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    if has_ipv6 { (Ipv6Addr::UNSPECIFIED, port).into() } else { ([0, 0, 0, 0], port).into() }
}

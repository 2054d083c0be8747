//! The command line: reads it, and runs what it asks for.

mod grammar;
mod logging;

use std::{
    io::Write,
    net::{Ipv6Addr, SocketAddr},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Args, FromArgMatches};
use futures::future::LocalBoxFuture;
use tokio::signal::unix::{SignalKind, signal};

pub(super) use self::grammar::NoFlags;
use self::{
    grammar::{Command, Run, given, grammar},
    logging::install_logging,
};
use super::{
    commands::{self, Inspection},
    definition::Definition,
    error::Error,
    host::Host,
    manifests::{Installation, yaml},
    options::Options,
    run,
};
use crate::cluster::{Protocol, connect, find_cluster};

pub(super) async fn main<A: Args + Default>(
    name: &str,
    finish: impl FnOnce(A) -> anyhow::Result<Definition>,
) -> ExitCode {
    let matches = grammar(name, A::augment_args).get_matches();
    let run = async {
        let (name, own) = matches.subcommand().context("no command is given")?;
        let flags = A::from_arg_matches(own).or_else(|error| (name != "run").then(A::default).ok_or(error))?;
        let passed_on = given(&A::augment_args(clap::Command::new("")), own);
        execute(finish(flags)?, Command::from_arg_matches(&matches)?, passed_on).await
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
fn execute(operator: Definition, command: Command, flags: Vec<String>) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(dispatch(operator, command, flags))
}

async fn dispatch(mut operator: Definition, command: Command, flags: Vec<String>) -> anyhow::Result<()> {
    operator.check()?;
    let print = |text: String| Ok(std::io::stdout().write_all(text.as_bytes())?);
    match command {
        Command::Run(flags) => run(operator, flags).await,
        Command::Crds => print(yaml(operator.printable_crds()?)?),
        Command::Manifests { image, namespace, scope } => {
            let options = scope.options();
            print(yaml(
                Installation { operator: &operator, options: &options, image: &image, namespace: &namespace, flags }
                    .objects()?,
            )?)
        }
        Command::Graph { format } => print(commands::graph(&operator.blueprints, format)),
        Command::Plan { filename, namespace, scope } => {
            let documents = commands::read_documents(&filename)?;
            operator.blueprints.iter_mut().for_each(|blueprint| blueprint.declared.never_wait());
            commands::plan(&Inspection::open(operator, scope.options()).await?, documents, namespace).await
        }
        Command::Render { filename, namespace } => {
            commands::render(operator, commands::read_documents(&filename)?, &namespace).await
        }
        Command::Tree { name, namespace, scope } => {
            commands::tree(&Inspection::open(operator, scope.options()).await?, &name, namespace)
        }
        Command::Orphans { delete, scope } => {
            commands::orphans(&Inspection::open(operator, scope.options()).await?, delete).await
        }
        Command::Uninstall { dependents, yes, lease_namespace, scope } => {
            let options = Options { lease_namespace, ..scope.options() };
            commands::uninstall(&Inspection::open(operator, options).await?, dependents, yes).await
        }
    }
}

async fn run(operator: Definition, flags: Run) -> anyhow::Result<()> {
    let (log_format, mut options) = (flags.log_format, flags.options());
    options.listen.get_or_insert_with(default_address);
    options.check().map_err(Error::Setup)?;
    install_logging(log_format);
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
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        let has_ipv6 = std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
        return if has_ipv6 { (Ipv6Addr::UNSPECIFIED, 8080).into() } else { ([0, 0, 0, 0], 8080).into() };
    }
    let usual = SocketAddr::from(([127, 0, 0, 1], 8080));
    if std::net::TcpListener::bind(usual).is_ok() { usual } else { ([127, 0, 0, 1], 0).into() }
}

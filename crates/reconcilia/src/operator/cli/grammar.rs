//! The commands and their flags.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{ArgMatches, Args, CommandFactory, Parser, parser::ValueSource};
use humantime::parse_duration;

use super::{added_flags, logging::LogFormat, run_flags, shipping_flags, webhook_flags};
use crate::operator::{
    Options,
    commands::{self, Fate},
};

#[derive(Args, Default)]
pub(in crate::operator) struct NoFlags {}

/// A Kubernetes operator. Every flag can also be set as RECONCILIA_<FLAG>.
#[derive(Parser)]
pub(super) enum Command {
    /// Run the operator
    Run(Run),
    /// Print the CRDs, describe them, or check a change of them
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
    /// Write a Helm chart with the same objects. Needs no cluster
    Chart {
        /// The operator's image
        #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        image: String,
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
    /// Print the desired objects of the primaries in a file. Needs no cluster
    Render {
        /// YAML or JSON, or - for standard input. Its other objects stand for what the cluster has
        #[arg(long, short)]
        filename: PathBuf,
        /// The namespace of primaries that name none
        #[arg(long, short, default_value = "default")]
        namespace: String,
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
    /// Show which replica has which primaries, under --shard
    Shards {
        /// Show only this primary, as NAME or NAMESPACE/NAME
        name: Option<String>,
        /// The primary's namespace [default: the kubeconfig's]
        #[arg(long, short)]
        namespace: Option<String>,
        /// Where the Leases are [default: look everywhere]
        #[arg(long, value_name = "NS")]
        lease_namespace: Option<String>,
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
pub(super) struct Scope {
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
pub(super) struct Run {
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
    pub log_format: LogFormat,
}

impl Scope {
    pub fn options(self) -> Options {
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

impl Run {
    pub fn options(self) -> Options {
        Options {
            listen: self.listen,
            orphan_grace: self.orphan_grace,
            leader_elect: self.leader_elect,
            lease_namespace: self.lease_namespace,
            lease_duration: self.lease_duration,
            shutdown_deadline: self.shutdown_deadline,
            watch_timeout: self.watch_timeout,
            ..self.scope.options()
        }
    }
}

pub(super) fn grammar(name: &str, has_webhooks: bool, add_own: fn(clap::Command) -> clap::Command) -> clap::Command {
    Command::command().name(name.to_owned()).mut_subcommands(|command| {
        let (ours, about) = (command.get_arguments().count(), command.get_about().cloned());
        let mut command = add_own(command).about(about.unwrap_or_default()).long_about(None).args_override_self(true);
        if command.get_name() != "run" {
            let own: Vec<_> = command.get_arguments().skip(ours).map(|arg| arg.get_id().clone()).collect();
            command = command.mut_args(|arg| if own.contains(arg.get_id()) { arg.required(false) } else { arg });
        }
        let command = run_flags::add(added_flags::add_whereabouts(added_flags::add_shard(command)));
        webhook_flags::add(shipping_flags::add(command), has_webhooks).mut_args(|arg| {
            match arg.get_long().filter(|_| arg.get_env().is_none()) {
                Some(flag) => {
                    let variable = format!("RECONCILIA_{}", flag.to_uppercase().replace('-', "_"));
                    arg.env(variable).hide_env(true)
                }
                None => arg,
            }
        })
    })
}

/// The flags of `own` that were on the command line. The environment is left out, since it may hold credentials.
pub(super) fn given(own: &clap::Command, matches: &ArgMatches) -> Vec<String> {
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

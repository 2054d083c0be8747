//! What `mirror` costs beside its peers, on a real control plane. docs/performance.md gives the method.

mod arena;
mod clusters;
mod contenders;
mod shards;
mod table;
mod web_pages;
mod webhooks;
mod workloads;

use std::path::PathBuf;

use anyhow::ensure;
use clap::{Parser, ValueEnum};

use self::{arena::Arena, contenders::Contender, table::Table};

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Create, restart, edit, idle and delete
    Phases,
    /// The first phase alone, for many short runs
    Create,
    /// That and the restart
    Restart,
    /// WebPages, whose Deployments keep changing their status
    WebPages,
    /// Mirrors that are deleted 0 to 6 ms after their creation
    Race,
    /// A fresh edit during a start-up backlog
    Backlog,
    /// Memory beside ConfigMaps that are none of the operator's
    Unrelated,
    /// Memory over create-and-delete cycles
    Churn,
    /// Idle timers, in `reaper`
    Timers,
    /// What admission and conversion add to a request, in `valkey`
    Webhooks,
    /// Four shards beside one process, where each pass waits
    ShardThroughput,
    /// The same for memory, with ten dependents for each primary
    ShardMemory,
    /// Memory and connections for each of N registered clusters, in `addon`
    Clusters,
}

#[derive(Parser)]
struct Flags {
    #[arg(value_enum, default_value = "phases")]
    workload: Workload,
    /// How many objects
    #[arg(short, default_value_t = 1000)]
    n: usize,
    /// How many times each contender runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "reconcilia,tuned,controller-runtime,josdk,kopf,floor"
    )]
    only: Vec<Contender>,
    /// Take the programs from this folder instead of building them; repeat it to compare builds
    #[arg(long, value_name = "DIR")]
    built: Vec<PathBuf>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Flags { workload, n, runs, only, built } = Flags::parse();
    ensure!(!cfg!(debug_assertions), "a debug build's figures mean nothing; add --release");
    let (programs, only): (&[&str], _) = match workload {
        Workload::Timers => (&["mirror", "reaper"], only),
        Workload::Webhooks => (&["mirror", "valkey"], vec![Contender::Reconcilia]),
        Workload::ShardThroughput | Workload::ShardMemory => (&["mirror", "parcels"], vec![Contender::Reconcilia]),
        Workload::Clusters => (&["mirror", "addon"], vec![Contender::Reconcilia]),
        Workload::WebPages => (&["mirror", "webpage"], only.into_iter().filter(|it| it.has_web_pages()).collect()),
        _ => (&["mirror", "peer"], only),
    };
    let builds = if built.is_empty() { vec![tools::build(programs)?] } else { built };
    let crds = tools::crds(&builds[0].join("mirror"))?;
    let columns: Vec<_> =
        builds.iter().flat_map(|built| only.iter().map(move |contender| (built, contender))).collect();
    let title = |(built, contender): &(&PathBuf, &Contender)| match builds.len() {
        1 => format!("{contender:?}"),
        _ => format!("{contender:?} of {}", built.display()),
    };
    let command = |(built, contender): &(&PathBuf, &Contender)| match workload {
        Workload::WebPages => contender.web_pages(built),
        _ => contender.mirrors(built),
    };
    let (commands, mut table) = (columns.iter().map(command).collect::<Result<Vec<_>, _>>()?, Table::default());
    // Interleaved, so that a slow spell of the machine falls on all alike.
    for run in 1..=runs {
        for (column, (built, contender)) in columns.iter().enumerate() {
            let mut arena = Arena::new(&crds, commands[column].clone()).await?;
            let measured = match workload {
                Workload::Phases => arena.phases(n).await,
                Workload::Create => arena.creation(n).await,
                Workload::Restart => arena.creation_and_restart(n).await,
                Workload::WebPages => arena.web_pages(n, &built.join("webpage")).await,
                Workload::Race => arena.race(n).await,
                Workload::Backlog => arena.backlog(n).await,
                Workload::Unrelated => arena.unrelated(n).await,
                Workload::Churn => arena.churn(n).await,
                Workload::Timers => arena.timers(n, &built.join("reaper")).await,
                Workload::Webhooks => arena.webhooks(n, &built.join("valkey")).await,
                Workload::ShardThroughput => arena.shard_throughput(n, &built.join("parcels")).await,
                Workload::ShardMemory => arena.shard_memory(n, &built.join("parcels")).await,
                Workload::Clusters => arena.clusters(n, &built.join("addon")).await,
            }?;
            eprintln!("run {run}, {}: {measured:.3?}", title(&columns[column]));
            measured.into_iter().for_each(|(row, value)| table.add(row, column, value));
            if matches!(workload, Workload::Phases) {
                table.add("program: MiB", column, contender.size(built)?);
            }
        }
    }
    table.print(&format!("median (range) of {runs}, N = {n}"), &Vec::from_iter(columns.iter().map(title)));
    Ok(())
}

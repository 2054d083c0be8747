//! What `mirror` costs beside its peers, on a real control plane. docs/performance.md gives the method.

mod arena;
mod clusters;
mod shards;
mod webhooks;
mod workloads;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};

use self::arena::Arena;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Contender {
    Reconcilia,
    Tuned,
    Kopf,
    Floor,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Create, restart, edit, idle and delete
    Phases,
    /// The first phase alone, for many short runs
    Create,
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
    #[arg(long, value_enum, value_delimiter = ',', default_value = "reconcilia,tuned,kopf,floor")]
    only: Vec<Contender>,
    /// Take the programs from this folder instead of building them; repeat it to compare builds
    #[arg(long, value_name = "DIR")]
    built: Vec<PathBuf>,
}

impl Contender {
    fn command(self, built: &Path) -> anyhow::Result<Vec<String>> {
        let words = |program: &Path, arguments: &[&str]| {
            [program.display().to_string()].into_iter().chain(arguments.iter().map(ToString::to_string)).collect()
        };
        let (environment, script) =
            (built.join("kopf"), tools::root().join("tools/kopf/mirror.py").display().to_string());
        if self == Self::Kopf && !environment.join("bin/kopf").exists() {
            ensure!(
                Command::new("python3").args(["-m", "venv"]).arg(&environment).status()?.success(),
                "cannot make a venv"
            );
            let requirements = tools::root().join("tools/kopf/requirements.txt");
            ensure!(
                Command::new(environment.join("bin/pip"))
                    .args(["install", "-qr"])
                    .arg(requirements)
                    .status()?
                    .success(),
                "cannot install kopf"
            );
        }
        Ok(match self {
            Self::Reconcilia => words(&built.join("mirror"), &["run", "--listen=127.0.0.1:0"]),
            Self::Tuned => words(&built.join("peer"), &["tuned"]),
            Self::Floor => words(&built.join("peer"), &["floor"]),
            Self::Kopf => {
                words(&environment.join("bin/kopf"), &["run", "--standalone", "--all-namespaces", "--quiet", &script])
            }
        })
    }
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
    let (mut names, mut figures) = (Vec::new(), BTreeMap::<_, Vec<f64>>::new());
    // Interleaved, so that a slow spell of the machine falls on all alike.
    for run in 1..=runs {
        for (column, (built, contender)) in columns.iter().enumerate() {
            let mut arena = Arena::new(&crds, contender.command(built)?).await?;
            let measured = match workload {
                Workload::Phases => arena.phases(n).await,
                Workload::Create => arena.creation(n).await,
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
            names = measured.iter().map(|(name, _)| *name).collect();
            measured.into_iter().for_each(|(name, value)| figures.entry((name, column)).or_default().push(value));
        }
    }
    println!("| median (range) of {runs}, N = {n} | {} |", Vec::from_iter(columns.iter().map(title)).join(" | "));
    println!("|{}", "---|".repeat(columns.len() + 1));
    for name in names {
        let cell = |column| figures.remove(&(name, column)).map(summary).with_context(|| format!("{name} is missing"));
        println!("| {name} | {} |", (0..columns.len()).map(cell).collect::<Result<Vec<_>, _>>()?.join(" | "));
    }
    Ok(())
}

fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let median = (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
    let digits = if median.abs() < 10.0 { 2 } else { usize::from(median < 100.0) };
    let [median, least, most] = [median, values[0], values[values.len() - 1]].map(|value| format!("{value:.digits$}"));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}

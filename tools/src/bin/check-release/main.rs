//! Runs one release's programs on a real API server. scripts/check-releases builds them, and calls this.
//!
//! A program is *released* if it was built with the release's library, and *rebuilt* if the same source was built with
//! today's. Whichever one runs, it has only the permissions that the released program prints.

mod installation;
mod object;
mod operator;
mod postgres;
mod scenarios;
mod takeover;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, ensure};
use clap::Parser;
use futures::future::join_all;
use reconcilia_test::Cluster;

use self::scenarios::{Mode, Scenario};

#[derive(Parser)]
struct Release {
    /// The folder of the programs that were built with the release's library
    #[arg(long)]
    released: PathBuf,
    /// The folder of the same programs, built with today's library
    #[arg(long)]
    rebuilt: PathBuf,
    /// Today's mirror example
    #[arg(long)]
    todays_mirror: PathBuf,
    /// The names of the release's programs
    #[arg(required = true)]
    programs: Vec<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let release = Release::parse();
    // An example gets its scenario when it is written, so that adding a release stays a matter of one line.
    for example in std::fs::read_dir(tools::root().join("examples"))? {
        Scenario::of(example?.file_name().to_str().context("an example's name is not UTF-8")?)?;
    }
    let scenarios = release.programs.iter().map(|name| Scenario::of(name)).collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(release.programs.iter().any(|name| name == "mirror"), "the release has no mirror to take over from");

    // No garbage collector runs, so whatever goes was deleted by an operator. The mirrors of the take-over watch every
    // namespace, so they need a cluster of their own.
    let (shared, own) = tokio::try_join!(Cluster::start(&[]), Cluster::start(&[]))?;
    let work = join_all(scenarios.iter().map(|scenario| check_program(&shared, &release, scenario)));
    let (worked, was_taken_over) = tokio::join!(work, check_takeover(&own, &release));
    Ok(if was_taken_over && !worked.contains(&false) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Stops at the first failure, since what that leaves in the cluster would disturb the next mode.
async fn check_program(cluster: &Cluster, release: &Release, scenario: &Scenario) -> bool {
    for mode in [Mode::ClusterWide, Mode::Namespaced, Mode::Upgraded, Mode::RolledBack] {
        if !report(&format!("{} {mode}", scenario.program), scenario.run(cluster, release, mode).await) {
            return false;
        }
    }
    true
}

async fn check_takeover(cluster: &Cluster, release: &Release) -> bool {
    let (released, rebuilt) = (release.released.join("mirror"), release.rebuilt.join("mirror"));
    for (name, successor) in [("today's", &release.todays_mirror), ("the rebuilt", &rebuilt)] {
        let result = takeover::run(cluster, &released, successor).await;
        if !report(&format!("{name} mirror takes over, hands back and cleans up"), result) {
            return false;
        }
    }
    let rollout = takeover::through_shards(cluster, &released, &release.todays_mirror).await;
    report("today's mirror takes over as shards, and hands back", rollout)
}

fn report(check: &str, result: anyhow::Result<()>) -> bool {
    match &result {
        Ok(()) => println!("ok      {check}"),
        Err(error) => println!("FAILED  {check}: {error:#}"),
    }
    result.is_ok()
}

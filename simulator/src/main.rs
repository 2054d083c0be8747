//! `cargo simulate`.

use std::process::ExitCode;

use clap::Parser;
use simulator::{Campaign, Run, Scenario, Variant, shrink};

/// With the system's allocator, a fifth of a run's time goes to allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the operator through the faults of each seed, and checks the guarantees.
#[derive(Parser)]
#[command(bin_name = "cargo simulate")]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    seeds: u64,
    #[command(flatten)]
    variant: Variant,
    /// Begin no further seed after a violation
    #[arg(long)]
    fail_fast: bool,
    /// Run only these steps of one seed, and do not shrink them
    #[arg(long, value_delimiter = ',', num_args = 0..=1, conflicts_with = "seeds")]
    steps: Option<Vec<usize>>,
    /// Print the whole trace of one seed
    #[arg(long, conflicts_with = "seeds")]
    trace: bool,
    /// Print the trace of one seed with the operator's log in between
    #[arg(long, conflicts_with_all = ["seeds", "trace"])]
    log: bool,
}

const MOST_LISTED: usize = 50;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let Some(end) = arguments.from.checked_add(arguments.seeds) else {
        eprintln!("error: --from and --seeds together go beyond the last seed, {}", u64::MAX - 1);
        return ExitCode::from(2);
    };
    let campaign = if arguments.steps.is_some() || arguments.trace || arguments.log {
        replay(&arguments)
    } else {
        search(&arguments, arguments.from..end)
    };
    println!("{campaign}");
    ExitCode::from(u8::from(campaign.count_violations() > 0))
}

fn search(arguments: &Arguments, seeds: std::ops::Range<u64>) -> Campaign {
    let campaign = Campaign::run(seeds, arguments.variant, arguments.fail_fast);
    for (seed, violation) in campaign.violations.iter().take(MOST_LISTED) {
        println!("seed {seed}: {violation}");
    }
    if let Some(more) = campaign.violations.len().checked_sub(MOST_LISTED).filter(|more| *more > 0) {
        println!("and {more} more seeds");
    }
    if let Some((seed, violation)) = campaign.violations.first_key_value() {
        let shrunk = shrink(&Scenario::new(*seed, arguments.variant), violation.rule);
        tell(arguments, *seed, &shrunk, &Run::of(&shrunk));
    }
    campaign
}

fn replay(arguments: &Arguments) -> Campaign {
    if arguments.log {
        let filter = "reconcilia=debug,simulator=info";
        tracing_subscriber::fmt().without_time().with_target(false).with_ansi(false).with_env_filter(filter).init();
    }
    let whole = Scenario::new(arguments.from, arguments.variant);
    let scenario = arguments.steps.as_ref().map_or(whole.clone(), |steps| whole.keeping(steps));
    let run = Run::of(&scenario);
    if arguments.trace {
        print!("{}", run.trace());
    }
    tell(arguments, arguments.from, &scenario, &run);
    Campaign::of(arguments.from, &run)
}

fn tell(arguments: &Arguments, seed: u64, scenario: &Scenario, run: &Run) {
    if let Some(violation) = &run.violation {
        let steps: Vec<_> = scenario.step_numbers().iter().map(usize::to_string).collect();
        println!("\nSeed {seed}, in {} steps:\n{}=> {violation}", steps.len(), run.story());
        let flags = [(" --shard", arguments.variant.shard), (" --clusters", arguments.variant.clusters)];
        let flags = String::from_iter(flags.into_iter().filter_map(|(flag, is_on)| is_on.then_some(flag)));
        println!("Replay it with: cargo simulate{flags} --from {seed} --steps {}\n", steps.join(","));
    }
}

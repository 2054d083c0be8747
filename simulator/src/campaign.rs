//! Many seeds, side by side. Each world keeps to one thread, so the result does not depend on how many there are.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use parking_lot::Mutex;
use ring::digest::{Context, SHA256};

use crate::{
    oracle::Violation,
    run::Run,
    scenario::{Scenario, Variant},
    tally::Tally,
};

/// In real time. A seed takes a few seconds at most.
const LONGEST_RUN: Duration = Duration::from_secs(120);

/// What has come of some runs. It prints as the counts by kind, and then one line that sums them up.
#[derive(Default)]
pub struct Campaign {
    /// By seed.
    pub violations: BTreeMap<u64, Violation>,
    digests: BTreeMap<u64, [u8; 32]>,
    tally: Tally,
}

impl Campaign {
    /// Runs `seeds` on every core. With `fail_fast`, none is begun after a violation.
    pub fn run(seeds: Range<u64>, variant: Variant, fail_fast: bool) -> Self {
        let (seeds, campaign, has_failed) = (Mutex::new(seeds), Mutex::new(Self::default()), AtomicBool::new(false));
        let next = || seeds.lock().next().filter(|_| !(fail_fast && has_failed.load(Relaxed)));
        let work = || {
            while let Some(seed) = next() {
                let run = run_or_exit(seed, variant);
                has_failed.fetch_or(run.violation.is_some(), Relaxed);
                let digest = run.trace.digest();
                campaign.lock().note(seed, &run, digest);
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        campaign.into_inner()
    }

    /// The campaign of a single run.
    pub fn of(seed: u64, run: &Run) -> Self {
        let mut campaign = Self::default();
        campaign.note(seed, run, run.trace.digest());
        campaign
    }

    fn note(&mut self, seed: u64, run: &Run, digest: [u8; 32]) {
        self.violations.extend(run.violation.clone().map(|violation| (seed, violation)));
        self.digests.insert(seed, digest);
        self.tally.add(&run.tally);
    }

    /// The runs that broke a rule, and the excuses that were used too much.
    pub fn count_violations(&self) -> usize {
        self.violations.len() + self.tally.overused_excuses().len()
    }
}

/// A loop that never yields stops the simulated clock, and its thread cannot be ended. So the whole process is.
fn run_or_exit(seed: u64, variant: Variant) -> Run {
    let (_running, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if ended.recv_timeout(LONGEST_RUN) == Err(RecvTimeoutError::Timeout) {
            println!("seed {seed}: it has not ended after {} s; --log shows how far it comes", LONGEST_RUN.as_secs());
            std::process::exit(1);
        }
    });
    Run::of(&Scenario::new(seed, variant))
}

impl fmt::Display for Campaign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut hash = Context::new(&SHA256);
        self.digests.values().for_each(|digest| hash.update(digest));
        let (seeds, faults, violations) = (self.digests.len(), self.tally.faults(), self.count_violations());
        write!(f, "{}{seeds} seeds, {faults} faults, {violations} violations, digest ", self.tally)?;
        hash.finish().as_ref()[..16].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

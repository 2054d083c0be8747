//! Replays a scenario under faults, and checks that the operator comes through each time.

mod history;
mod judge;
mod plan;
mod replay;
mod scenario;
mod snapshot;
mod subject;

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};

pub use self::{
    history::{Change, History},
    scenario::{Scenario, Stage},
    subject::Subject,
};
use self::{
    plan::Plan,
    replay::{Baseline, Replay},
};
use crate::{Cluster, Request};

const SEED: &str = "RECONCILIA_TEST_SEED";

/// Tries to make an operator leak, touch a stranger, keep a finalizer or go on writing.
///
/// It first runs the scenario twice without faults, to count the writes and to learn what each step leads to. Each
/// replay, in namespaces of its own, must then reach the same objects after each step, send no write after a restart,
/// leave the strangers as they were, and leave only what is retained once the primaries are deleted.
///
/// Each write is also judged as it goes to the server: no dependent may come before the finalizer, the finalizer may
/// not go before the last dependent, and nothing may be changed or deleted that is not the operator's.
///
/// A failure names the fault and a seed. With `RECONCILIA_TEST_SEED` set to that, only this replay runs.
pub struct Checker<'a> {
    cluster: &'a Cluster,
    subject: Subject,
    scenario: Scenario,
    patience: Duration,
    parallel: usize,
    is_expected: Box<dyn Fn(&Request) -> bool + Send + Sync>,
}

/// What a check went through.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Summary {
    /// The writes of a run without faults.
    pub writes: usize,
    /// The replays with faults.
    pub replays: usize,
    /// The times that the operator was killed at a write.
    pub crashes: usize,
}

impl<'a> Checker<'a> {
    /// The scenario's CRDs must be installed.
    pub fn new(cluster: &'a Cluster, subject: Subject, scenario: Scenario) -> Self {
        Self {
            cluster,
            subject,
            scenario,
            patience: crate::wait::PATIENCE,
            parallel: 4,
            is_expected: Box::new(|_| false),
        }
    }

    /// How long one step may take to converge. The default is a minute.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// How many replays run at once. The default is 4.
    #[must_use]
    pub fn parallel(self, replays: usize) -> Self {
        Self { parallel: replays.max(1), ..self }
    }

    /// Lets these writes go on after convergence, such as those of a timer that puts the time into the status.
    #[must_use]
    pub fn allow_writes(self, is_expected: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Self {
        Self { is_expected: Box::new(is_expected), ..self }
    }

    /// Replays with a crash before and after each write, with lagging caches, and with missed events.
    pub async fn every_write(&self) -> anyhow::Result<Summary> {
        self.check(Plan::systematic).await
    }

    /// Replays with random mixes of all faults, and starts no new replay after `duration`.
    pub async fn random(&self, duration: Duration) -> anyhow::Result<Summary> {
        self.check(|_| {
            let began = Instant::now();
            (0..).take_while(move |round| *round == 0 || began.elapsed() < duration).map(|_| Plan::random())
        })
        .await
    }

    async fn check<I: Iterator<Item = Plan>>(&self, plans: impl FnOnce(usize) -> I) -> anyhow::Result<Summary> {
        let calm = || async { Replay::run(self, None, None).await.context("without any fault") };
        let (first, second) = futures::try_join!(calm(), calm())?;
        let baseline = Baseline::of(&first, &second)?;
        let writes = first.writes.max(second.writes);
        ensure!(writes > 0, "the operator sent no write, so there is nothing to check");

        let only = std::env::var(SEED)
            .ok()
            .map(|seed| seed.parse().map(Plan).with_context(|| format!("{SEED} is not a number")));
        let only = only.transpose()?;
        let plans = only.into_iter().chain(plans(writes).take(if only.is_some() { 0 } else { usize::MAX }));
        let replay = async |plan: Plan| {
            let outcome = Replay::run(self, Some(plan), Some(&baseline)).await;
            outcome.with_context(|| format!("with {plan} (replay it with {SEED}={})", plan.0))
        };
        let outcomes: Vec<_> = stream::iter(plans).map(&replay).buffer_unordered(self.parallel).try_collect().await?;
        Ok(Summary { writes, replays: outcomes.len(), crashes: outcomes.iter().map(|outcome| outcome.crashes).sum() })
    }
}

//! One run of a scenario.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail, ensure};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;
use tokio::time::sleep;

use super::{
    Checker, Stage,
    judge::{Habits, Judge},
    plan::{Crash, Plan},
    snapshot::{Snapshot, read},
    subject::Instance,
};
use crate::{Fault, Injection, Proxy, Request, cluster::create_namespace, eventually};

/// An absence of writes can only be watched for. This is for how long.
const QUIET: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(super) struct Outcome {
    pub writes: usize,
    pub crashes: usize,
    /// After each step.
    states: Vec<Snapshot>,
    habits: Habits,
}

/// What the runs without faults have shown.
pub(super) struct Baseline {
    /// After each step.
    states: Vec<Snapshot>,
    habits: Habits,
}

impl Baseline {
    pub fn of(first: &Outcome, second: &Outcome) -> anyhow::Result<Self> {
        let states = first.states.iter().zip(&second.states).map(|(a, b)| Snapshot::common(a, b));
        Ok(Self { states: states.collect::<Result<_, _>>()?, habits: first.habits.union(&second.habits) })
    }
}

pub(super) struct Replay<'a> {
    checker: &'a Checker<'a>,
    plan: Option<Plan>,
    stage: Stage,
    proxy: Proxy,
    judge: Arc<Judge>,
    operator: Option<Instance>,
    /// The crash to come: the fault that marks its moment, and the one that keeps later writes from the server.
    crash: Option<(Crash, [Injection; 2])>,
    faults: Vec<Injection>,
    /// What has been in any snapshot.
    seen: BTreeSet<String>,
    log: String,
    outcome: Outcome,
}

impl<'a> Replay<'a> {
    pub async fn run(
        checker: &'a Checker<'a>,
        plan: Option<Plan>,
        baseline: Option<&Baseline>,
    ) -> anyhow::Result<Outcome> {
        let (client, (primaries, namespaced)) = (checker.cluster.client().await?, checker.scenario.primaries.clone());
        let stage = Stage {
            client: client.clone(),
            prefix: format!("replay-{:08x}", fastrand::u32(..)),
            primaries,
            namespaced,
        };
        let judge = Arc::new(Judge::new(
            stage.clone(),
            baseline.map(|baseline| &baseline.habits),
            &checker.scenario.invariants,
        ));
        let proxy = Proxy::start_with(client, Some(judge.clone())).await?;
        let crash = plan.and_then(Plan::crash).map(|crash| {
            let fault = if crash.after { Fault::HoldAnswer } else { Fault::Silence };
            let moment = proxy.inject(fault, move |request| request.write_number == Some(crash.write));
            (crash, [moment, proxy.inject(Fault::Silence, move |request| request.write_number > Some(crash.write))])
        });
        let mut replay = Self {
            checker,
            plan,
            stage,
            proxy,
            judge,
            operator: None,
            crash,
            faults: Vec::new(),
            seen: BTreeSet::new(),
            log: String::new(),
            outcome: Outcome::default(),
        };
        let result = replay.play(baseline.map(|baseline| &baseline.states[..])).await;
        replay.kill().await;
        let Err(error) = result else { return Ok(replay.outcome) };
        let writes: Vec<_> = replay.proxy.writes().iter().take(100).map(ToString::to_string).collect();
        Err(anyhow!("{error:#}\n\nthe operator's writes:\n{}\n\n{}", writes.join("\n"), replay.log))
    }

    async fn play(&mut self, expected: Option<&[Snapshot]>) -> anyhow::Result<()> {
        let scenario = &self.checker.scenario;
        for number in 0..scenario.namespaces {
            create_namespace(&self.stage.client, &self.stage.namespace(number)).await?;
        }
        let namespaces = (0..scenario.namespaces).map(|number| self.stage.namespace(number));
        let start = |namespace: String| Some(scenario.kubelet.clone()?.start(self.stage.client(), &namespace));
        let _kubelets = Vec::from_iter(namespaces.filter_map(start));
        let mut strangers = Vec::new();
        for plant in &scenario.strangers {
            let path = plant(self.stage.clone()).await?;
            let object = read(&self.stage, &path).await?.with_context(|| format!("the stranger {path} is gone"))?;
            self.judge.note_stranger(&object)?;
            strangers.push((object, path));
        }
        self.start().await?;
        self.inject_faults();

        let judge = self.judge.clone();
        let last = scenario.steps.len();
        for step in 0..=last {
            let name = scenario.steps.get(step).map_or("delete the primaries", |(name, _)| name);
            let expected = expected.map(|states| &states[step]);
            judge.note_step(name);
            let take = async {
                self.take(step).await?;
                if self.converge(expected, step < last).await? && step + 1 == last && self.crash.is_none() {
                    // A correct operator reports a refusal in the status, so this restart meets none.
                    self.faults.clear();
                    self.ensure_quiet_restart().await?;
                    self.inject_faults();
                }
                anyhow::Ok(())
            };
            judge.oversee(take).await.with_context(|| format!("after step {} ({name})", step + 1))?;
        }
        self.outcome.habits = judge.finish().await?;
        for (before, path) in strangers {
            ensure!(read(&self.stage, &path).await? == Some(before), "a stranger was touched: {path}");
        }
        let is_stray = |write: &Request| {
            let place = if write.namespace.is_empty() { &write.name } else { &write.namespace };
            !place.is_empty() && !place.contains(&self.stage.prefix)
        };
        if let Some(stray) = self.accepted_writes().into_iter().find(is_stray) {
            bail!("a stranger was touched: {stray}");
        }
        self.outcome.writes = self.proxy.writes().iter().filter(|write| write.write_number.is_some()).count();
        Ok(())
    }

    fn inject_faults(&mut self) {
        self.faults = self.plan.map(|plan| plan.inject(&self.proxy, &self.stage.primaries.plural)).unwrap_or_default();
    }

    async fn start(&mut self) -> anyhow::Result<()> {
        let known = self.proxy.requests().len();
        self.operator = Some(self.checker.subject.start(&self.proxy, &self.stage).await?);
        let watches = |request: &Request| request.is("watch", &self.stage.primaries.plural) && request.succeeded();
        eventually("the operator watches its primaries", async || {
            Ok(self.proxy.requests()[known..].iter().any(watches))
        })
        .await
    }

    async fn kill(&mut self) {
        if let Some(operator) = self.operator.take() {
            self.log += &operator.kill().await;
            self.judge.note_kill();
        }
    }

    async fn take(&mut self, step: usize) -> anyhow::Result<()> {
        let misses = self.plan.is_some_and(|plan| plan.misses(step));
        let withheld = misses.then(|| self.proxy.inject(Fault::Hold, |request| request.verb == "watch"));
        match self.checker.scenario.steps.get(step) {
            Some((_, action)) => action(self.stage.clone()).await?,
            None => {
                self.judge.note_last_step();
                for primary in self.stage.primaries().await? {
                    self.stage.primary_api().delete(&primary.name_any(), &DeleteParams::background()).await?;
                }
            }
        }
        self.judge.read_primaries().await?;
        if withheld.is_some() {
            self.proxy.expire_watches();
        } else if self.plan.is_some_and(|plan| plan.cuts(step)) {
            self.proxy.cut_watches();
        }
        Ok(())
    }

    fn accepted_writes(&self) -> Vec<Request> {
        self.proxy.writes().into_iter().filter(|write| write.succeeded() && write.write_number.is_some()).collect()
    }

    /// The writes that have to stop. A create is always among them.
    fn work(&self) -> Vec<Request> {
        let mut writes = self.accepted_writes();
        writes.retain(|write| write.code == Some(201) || !(self.checker.is_expected)(write));
        writes
    }

    /// Waits for the step's outcome. `false` means that a crash came first, and that the next step is to follow at once.
    async fn converge(&mut self, expected: Option<&Snapshot>, may_move_on: bool) -> anyhow::Result<bool> {
        let began = Instant::now();
        loop {
            if let Some((crash, _)) = self.crash.as_ref().filter(|(_, [moment, _])| moment.hits() > 0) {
                let moves_on = crash.moves_on && may_move_on;
                self.kill().await;
                self.crash = None;
                self.outcome.crashes += 1;
                if moves_on {
                    return Ok(false);
                }
            }
            if self.operator.is_none() {
                self.start().await?;
            }
            let writes = self.work();
            let mut problem = self.unsettled().await?;
            // Without a state to expect, only silence tells that the operator has finished.
            if problem.is_none() && (self.plan.is_none() || !may_move_on) {
                sleep(QUIET).await;
            }
            if problem.is_none() {
                let mut state = Snapshot::take(&self.stage, &writes).await?;
                for list in &self.checker.scenario.things {
                    state.add_things(&self.stage, list(self.stage.clone()).await?);
                }
                self.seen.extend(state.names());
                problem = expected.and_then(|expected| state.difference(expected, &self.seen));
                problem = problem.or_else(|| state.leftover().filter(|_| !may_move_on));
                self.judge.flush().await;
                let now = self.work();
                let is_cut_short = self.crash.as_ref().is_some_and(|(_, [moment, _])| moment.hits() > 0);
                match now.get(writes.len()..).and_then(<[_]>::last) {
                    Some(write) => problem = problem.or(Some(format!("the writes do not stop: {write}"))),
                    None if problem.is_none() && !is_cut_short => {
                        self.outcome.states.push(state);
                        return Ok(true);
                    }
                    None => {}
                }
            }
            if let Some(problem) = problem.filter(|_| began.elapsed() > self.checker.patience) {
                bail!(problem);
            }
            sleep(Duration::from_millis(30)).await;
        }
    }

    async fn unsettled(&self) -> anyhow::Result<Option<String>> {
        Ok(self.stage.primaries().await?.iter().find_map(|primary| match primary.name_any() {
            name if primary.metadata.deletion_timestamp.is_some() => {
                Some(format!("a finalizer is stuck on {name}: {:?}", primary.finalizers()))
            }
            name => (!(self.checker.scenario.settled)(&json!(primary)))
                .then(|| format!("{name} does not converge: {}", primary.data["status"])),
        }))
    }

    async fn ensure_quiet_restart(&mut self) -> anyhow::Result<()> {
        // A lagging operator may still owe a write that the expected state does not show.
        let mut before = usize::MAX;
        while std::mem::replace(&mut before, self.work().len()) != before {
            sleep(QUIET).await;
            self.judge.flush().await;
        }
        self.kill().await;
        self.start().await?;
        sleep(QUIET).await;
        self.judge.flush().await;
        self.work()
            .get(before)
            .map_or(Ok(()), |write| Err(anyhow!("a restart leads to a further write: {write}; see `allow_writes`")))
    }
}

//! Runs a Job or a Pod once for each key: records the intent, creates it, and records the result before it may go.

use std::sync::Arc;

use anyhow::anyhow;
use serde_json::{Value, json};

use super::{
    admission,
    declaration::{Managed, RunSpec},
    hook::{Env, call},
    items::prepared,
    node_reads::note_all_secrets,
    object::{Applied, apply_object},
    pass::Pass,
    records::{Demand, Recorded},
    targets::{check_address, target_of},
};
use crate::{
    cluster::Query,
    failure::{Retry, shorten},
    object::{Address, Kind, Object, Selector},
    ownership::{Request, Run, RunState},
    plan::{Action, Desired, Operation, Progress, Target, has_finished, keyed_run, readiness},
};

pub(super) async fn apply_run(
    pass: &Pass,
    node: usize,
    managed: &Managed,
    spec: &RunSpec,
    env: &Env,
) -> anyhow::Result<Progress> {
    let demand = Demand::new(pass, node, call(&spec.key, env).await?)?;
    let mut runner = Runner { pass, node, managed, spec, env, record: Recorded::read(pass, &pass.nodes()[node].name)? };
    let (run, progress) = runner.meet(&demand).await?;
    let kept = Vec::from_iter(run.iter().map(|run| Desired::nothing(run.object())));
    pass.update_plan(|plan| plan.claim(node, managed.cluster, &managed.kind, &kept));
    pass.set_states(node, &runner.record.value);
    match run {
        Some(run) => pass.nodes()[node].readiness(|| json!(run), || progress.map_or_else(|| runner.judge(&run), Ok)),
        None => Ok(Progress::Done),
    }
}

struct Runner<'a> {
    pass: &'a Pass,
    node: usize,
    managed: &'a Managed,
    spec: &'a RunSpec,
    env: &'a Env,
    record: Recorded<'a, Run>,
}

impl<'a> Runner<'a> {
    /// Returns the run whose object is to stay, and what it waits for if its state does not tell.
    async fn meet(&mut self, demand: &Demand) -> anyhow::Result<(Option<Run>, Option<Progress>)> {
        if let Some(run) = self.record.value.clone() {
            let is_wanted = demand.is_met_by(&run.key, &run.request);
            let live =
                if is_wanted { self.follow(run.clone(), true).await? } else { self.wind_up(run.clone()).await? };
            let is_at_work = live.is_some_and(|live| !keyed_run::is_gated(&live.meta()));
            if is_wanted {
                return Ok((self.record.value.clone(), None));
            }
            // `reconcile` gets to read each result before the next run takes its place.
            if self.record.value.as_ref().is_some_and(|now| now.state != run.state) {
                self.pass.ask_for_another();
                return Ok((Some(run), Some(Progress::Waiting("the run for an earlier key has ended".into()))));
            }
            if is_at_work && run.state == RunState::Running {
                let why = format!("{} is for an earlier key, and must end or be deleted first", self.address(&run));
                return Ok((Some(run), Some(Progress::Waiting(why))));
            }
        }
        let Some(key) = &demand.key else { return Ok((None, None)) };
        let request = demand.request(self.record.value.as_ref().and_then(|earlier| earlier.request.as_ref()));
        let desired = self.desired().await?;
        let identity = json!([self.pass.inbox().uid, self.pass.nodes()[self.node].name, key, request]);
        let run = Run {
            key: key.clone(),
            state: RunState::Running,
            output: String::new(),
            failure: String::new(),
            namespace: desired.key.namespace().unwrap_or_default().into(),
            name: keyed_run::name(desired.key.name(), identity),
            request,
            uid: None,
            ttl: keyed_run::ttl(&desired),
        };
        let desired = keyed_run::shaped(&self.managed.kind, desired, run.object(), self.spec.at_most_once)?;
        let target = self.target(&desired, true)?;
        self.record.begin(run.clone()).await?;
        if let Applied::Live(live) = apply_object(self.pass, self.node, &target).await? {
            self.settle(run, live, true).await?;
        }
        Ok((self.record.value.clone(), None))
    }

    /// Follows a run that is no longer wanted. One that is gone with no result, and that might have run again, is forgotten.
    async fn wind_up(&mut self, run: Run) -> anyhow::Result<Option<Arc<Object>>> {
        let (owned, address) = (self.pass.owned(), self.address(&run));
        if run.state != RunState::Running {
            return Ok(None);
        }
        check_address(self.pass, &self.managed.rules, &address)?;
        // The cache may not show yet that its gate has been opened, and does not show one that has been released.
        let is_released =
            owned.refresh(&address).await?.is_some_and(|live| self.pass.as_owned(&address, live).is_none());
        let live = if is_released { None } else { self.follow(run.clone(), false).await? };
        if live.is_none() && self.record.value.as_ref() == Some(&run) {
            match run.uid {
                Some(_) => self.record.write(Run { state: RunState::Unknown, ..run }).await?,
                None => self.record.remove().await?,
            }
        }
        Ok(live)
    }

    /// Brings the record up to the run's object, and returns that if it exists. It is made only if it `may_start`.
    async fn follow(&mut self, run: Run, may_start: bool) -> anyhow::Result<Option<Arc<Object>>> {
        let (pass, address) = (self.pass, self.address(&run));
        if run.state != RunState::Running && pass.owned().cached(&address).is_none() {
            return Ok(None);
        }
        let nothing = Desired::nothing(run.object());
        let last = match apply_object(pass, self.node, &self.target(&nothing, false)?).await? {
            Applied::Live(live) => return self.settle(run, live, may_start).await.map(Some),
            Applied::Absent(last) => last,
            Applied::Terminating(_) | Applied::Braked(_) | Applied::Finished(_) => {
                return Ok(pass.owned().cached(&address));
            }
        };
        // A Pod that is deleted ends too, which says nothing of its work.
        let has_result = |last: &Arc<Object>| {
            has_finished(&address.kind, &last.value()) && (address.kind.is_job() || !last.deleting)
        };
        match last.filter(has_result) {
            _ if run.state != RunState::Running => {}
            Some(last) => self.record.write(self.result(run, &last).await?).await?,
            None if run.uid.is_some() => self.record.write(Run { state: RunState::Unknown, ..run }).await?,
            None if may_start => {
                let desired = self.desired().await?;
                let desired = keyed_run::shaped(&address.kind, desired, run.object(), self.spec.at_most_once)?;
                self.record.confirm().await?;
                if let Applied::Live(live) = apply_object(pass, self.node, &self.target(&desired, true)?).await? {
                    return self.settle(run, live, true).await.map(Some);
                }
            }
            None => {}
        }
        Ok(None)
    }

    /// Records what a live object shows, and then lets it start, or lets its TTL begin.
    async fn settle(&mut self, run: Run, live: Arc<Object>, may_start: bool) -> anyhow::Result<Arc<Object>> {
        let (address, value) = (self.address(&run), live.value());
        let patch = if run.state != RunState::Running {
            keyed_run::start_ttl(&run, &value)
        } else if run.uid.as_ref().is_some_and(|uid| *uid != *live.uid) {
            // This one comes from a create that landed late, and stays gated.
            self.record.write(Run { state: RunState::Unknown, ..run }).await?;
            None
        } else if has_finished(&address.kind, &value) {
            self.record.write(self.result(run.clone(), &live).await?).await?;
            keyed_run::start_ttl(&run, &value)
        } else if may_start && (self.spec.at_most_once || keyed_run::is_gated(&live.meta())) {
            self.record.begin(Run { uid: self.spec.at_most_once.then(|| live.uid.to_string()), ..run }).await?;
            keyed_run::open_gate(&address.kind, &live.meta(), &value)
        } else {
            None
        };
        let Some(patch) = patch.filter(|_| self.pass.applier.executor.takes_effect()) else { return Ok(live) };
        let changed = || Retry::stale(format!("{address} changed"));
        let marker = self.pass.as_owned(&address, live.clone()).ok_or_else(changed)?.marker;
        let action = Action::new(&address, Operation::Mark { live: live.clone(), patch });
        match admission::carry_out(self.pass, &marker, &action).await {
            Err(error) if error.is_outdated() => Err(changed()),
            answer => Ok(answer?.unwrap_or(live)),
        }
    }

    async fn result(&self, run: Run, ended: &Object) -> anyhow::Result<Run> {
        let (address, value, secrets) = (self.address(&run), ended.value(), &self.pass.secrets);
        let pods = if address.kind.is_job() { self.pods_of(&address, ended).await? } else { vec![value.clone()] };
        note_all_secrets(self.pass);
        let output = shorten(&secrets.scrub(keyed_run::last_message(&pods)), 4096);
        Ok(match readiness(&address.kind, &value) {
            Err(error) => {
                let failure = shorten(&secrets.scrub(error.to_string()), 200);
                Run { state: RunState::Failed, output, failure, ..run }
            }
            Ok(_) => Run { state: RunState::Succeeded, output, ..run },
        })
    }

    async fn pods_of(&self, address: &Address, job: &Object) -> anyhow::Result<Vec<Value>> {
        let labels = Selector::equal("batch.kubernetes.io/controller-uid", &job.uid).to_string();
        let query = Query { labels, ..Query::new(&Kind::pods(), address.key.namespace()) };
        let pods = self.pass.owned().clusters.get(address.cluster).list(&query).await?;
        let is_its = |pod: &&Arc<Object>| pod.meta().owner_references.iter().any(|owner| owner.uid == *job.uid);
        Ok(pods.iter().filter(is_its).map(|pod| pod.value()).collect())
    }

    fn judge(&self, run: &Run) -> anyhow::Result<Progress> {
        let (address, request) = (self.address(run), Request::Rerun.annotation(&self.pass.nodes()[self.node].name));
        let cause = match run.state {
            RunState::Succeeded => return Ok(Progress::Done),
            RunState::Running => return Ok(Progress::Waiting(format!("{address} has not ended"))),
            RunState::Failed => &run.failure,
            RunState::Unknown => "it vanished, and its outcome is unknown",
        };
        // It may quote a Secret that we do not know of.
        let output = if run.output.is_empty() { "" } else { "; the command `tree` shows its output" };
        let way_out = format!("to run it again, give the annotation {request} a new value");
        Err(Retry::never(anyhow!("{address}: {cause}{output}; {way_out}")))
    }

    async fn desired(&self) -> anyhow::Result<Desired> {
        prepared(self.pass, self.managed.cluster, &self.managed.kind, call(&self.spec.object, self.env).await?).await
    }

    fn address(&self, run: &Run) -> Address {
        Address::new(self.managed.cluster, &self.managed.kind, &run.object())
    }

    fn target<'b>(&self, desired: &'b Desired, may_create: bool) -> anyhow::Result<Target<'b>>
    where
        'a: 'b,
    {
        Ok(Target { may_create, is_recorded_run: false, ..target_of(self.pass, self.node, self.managed, desired)? })
    }
}

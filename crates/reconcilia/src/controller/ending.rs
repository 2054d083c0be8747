//! The end of a primary: teardown under the finalizer, after a hard delete, and outside the selector; and the sweep.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use serde_json::json;

use super::{
    Cleanup, Controller, Gone,
    farewell::{Holdup, Step},
    lane::{Departure, Done, Timers},
    life::Life,
    outcome::Effects,
    status::Phase,
    visit::Visit,
};
use crate::{
    dependent::{Env, Report},
    failure::{Failure, Retry, When},
    object::{Key, Object},
    ownership::{Primary, Whereabouts},
};

/// How often a teardown is looked at that waits for a watch, in case that stays silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// How many primaries that were finalised outside the selector are remembered.
const REMEMBERED: usize = 1024;

pub(super) fn finished(report: &Report) -> Result<(), Holdup> {
    match (report.failure(), report.waiting()) {
        (Some(failure), _) => Err(Holdup::Failed(failure)),
        (None, Some(why)) => Err(Holdup::Waiting(why, report.poll)),
        (None, None) => Ok(()),
    }
}

impl Visit {
    async fn finalise(self: &Arc<Self>) -> Result<(), Holdup> {
        let (life, env) = (&self.life, self.bind_last());
        let env = env.as_deref().map_err(Failure::of);
        self.in_time(life.farewell.finalise(life.primary.was_held(), |step| self.take(step, env.clone()))).await
    }

    async fn take(&self, step: Step, env: Result<&Env, Failure>) -> Result<(), Holdup> {
        let (handlers, primary) = (&self.controller.handlers, &self.life.primary);
        let (written, annotation) = (handlers.written(), &primary.estate.hold.prepared_annotation);
        let hook = |name: &str, result: anyhow::Result<Cleanup>| match result {
            Ok(Cleanup(None)) => Ok(()),
            Ok(Cleanup(Some((delay, why)))) => Err(Holdup::Waiting(format!("{name}: {why}"), Some(delay))),
            Err(error) => Err(Holdup::Failed(self.pass.failure(&error.context(name.to_owned())))),
        };
        match step {
            Step::StopDaemons => {
                self.life.stop_daemons().await;
                self.pass.ensure_fresh()?;
            }
            Step::BeforeTeardown
                if written.before_teardown && primary.latest().meta().annotation(annotation).is_none() =>
            {
                let env = env.map_err(Holdup::Failed)?;
                self.pass.probe(env).await;
                hook("before_teardown", handlers.before_teardown(env).await)?;
                // If this is lost, only a restart would repeat the hook, whereas an error here would.
                let noted = primary.edit(|_, _| Some(json!({"metadata": {"annotations": {annotation: "true"}}})));
                noted.await.inspect_err(|error| tracing::warn!("{error}")).ok();
            }
            Step::Dependents if self.controller.may_own() || primary.was_held() => {
                finished(&self.pass.tear_down(env.ok()).await)?
            }
            Step::Cleanup if written.cleanup => hook("cleanup", handlers.cleanup(env.map_err(Holdup::Failed)?).await)?,
            Step::Release => primary.release().await?,
            _ => {}
        }
        Ok(())
    }

    /// Tears down a primary that is terminating, and says in its status what that waits for.
    pub(super) async fn finalise_live(self: &Arc<Self>) -> Done {
        let finalise = async {
            if self.controller.shared.observer {
                self.life.stop_daemons().await;
                return Ok(());
            }
            self.take_over().await?;
            self.finalise().await
        };
        let done = match finalise.await {
            Ok(()) => Done::FINISHED,
            Err(Holdup::Failed(failure)) => self.fail(Effects::default(), &failure, "TeardownFailed").await,
            Err(Holdup::Waiting(why, again)) => {
                match self.write_status(Effects::default(), Some(Phase::Terminating(&why))).await {
                    Ok(()) => Done::new(Ok(again.or(Some(PATIENCE)))),
                    Err(error) => self.fail(Effects::default(), &self.pass.failure(&error), "TeardownFailed").await,
                }
            }
        };
        Done { timers: Timers::Halt, ..done }
    }

    /// Takes a terminating primary from the instance that held it, since that one no longer selects it.
    async fn take_over(&self) -> anyhow::Result<()> {
        let primary = &self.life.primary;
        let hold = &primary.estate.hold;
        if hold.is_another_instances(&primary.latest().meta()) {
            self.pass.find_handed_over().await?;
            primary.edit(|_, meta| hold.take_over(meta)).await?;
        }
        Ok(())
    }

    /// Tears down what a primary that no longer exists has left, from its last state.
    async fn finalise_gone(self: &Arc<Self>) -> Result<(), Holdup> {
        self.life.primary.set_gone();
        if self.controller.shared.observer {
            return Ok(());
        }
        match self.finalise().await {
            // Nobody is left to change the spec, so waiting for a change would keep the dependents for ever.
            Err(Holdup::Failed(failure)) if failure.when == When::Never => {
                tracing::warn!("{}", failure.message);
                self.in_time(async { finished(&self.pass.tear_down(None).await) }).await
            }
            result => result,
        }
    }

    async fn tell_gone(self: &Arc<Self>, reason: Gone) -> Result<(), Holdup> {
        let (handlers, told) = (&self.controller.handlers, &self.life.farewell.told);
        if handlers.written().gone && !told.load(SeqCst) {
            let tell = self.in_time(async { handlers.gone(&*self.bind_last()?, reason).await });
            tell.await.map_err(|error| Holdup::Failed(self.pass.failure(&error.context("gone"))))?;
            told.store(reason == Gone::Deleted, SeqCst);
        }
        Ok(())
    }
}

fn verdict(result: Result<(), Holdup>) -> Done {
    Done::new(match result {
        Ok(()) => Ok(None),
        Err(Holdup::Waiting(why, again)) => {
            tracing::info!("the primary is gone, and its teardown waits: {why}");
            Ok(again.or(Some(PATIENCE)))
        }
        Err(Holdup::Failed(Failure { message, when })) => {
            if when != When::Stale {
                tracing::warn!("{message}");
            }
            Err(when)
        }
    })
}

impl Controller {
    /// Closes a life whose primary has been deleted, or has left.
    pub(super) async fn end(self: &Arc<Self>, life: &Arc<Life>, departure: Departure, attempt: u32) -> Done {
        let (primary, key) = (&life.primary, &life.primary.key);
        life.stop_daemons().await;
        let end = async {
            let is_deleted = match departure {
                Departure::Deleted => true,
                Departure::Left => false,
                Departure::Unclear => {
                    primary.is_gone()
                        || self
                            .caches()
                            .home()
                            .refresh(self.kind(), key)
                            .await?
                            .is_none_or(|now| now.uid != primary.uid)
                }
            };
            let visit = self.visit(life, attempt);
            if is_deleted {
                visit.finalise_gone().await?;
            }
            visit.tell_gone(if is_deleted { Gone::Deleted } else { Gone::Left }).await
        };
        let done = verdict(end.await);
        if matches!(done.result, Ok(None) | Err(When::Never)) {
            let leaves_some = !self.estate().owned_by(key).is_empty();
            self.queue.update(key, |lane, now| {
                if !primary.is_gone() && primary.was_held() && lane.current().is_none() {
                    self.adrift.lock().insert(key.clone(), life.clone());
                    lane.tend(now);
                }
                if leaves_some {
                    lane.suspect(self.shared.orphan_grace, true, now);
                }
            });
        }
        done
    }

    /// The primary of this name in any cache, whether or not we reconcile it.
    pub(super) fn cached(&self, key: &Key) -> Option<Arc<Object>> {
        self.primaries
            .get(key)
            .into_iter()
            .chain(self.held.as_ref().and_then(|held| held.get(key)))
            .max_by_key(|object| object.version)
    }

    pub(super) fn is_held_by_us(&self, object: &Object) -> bool {
        let (hold, meta) = (&self.estate().hold, object.meta());
        !self.shared.observer && hold.is_on(&meta) && !hold.is_another_instances(&meta)
    }

    /// Looks after a primary that we hold and no longer reconcile: it is still ours to finalise.
    pub(super) async fn tend(self: &Arc<Self>, key: &Key, attempt: u32) -> Done {
        let held = self.cached(key).filter(|object| self.is_held_by_us(object));
        let life = {
            let mut adrift = self.adrift.lock();
            match (adrift.get(key), &held) {
                (Some(life), _) => life.clone(),
                (None, Some(object)) => {
                    let life = Life::new(Primary::new(self.estate().clone(), object), None);
                    adrift.entry(key.clone()).or_insert(life).clone()
                }
                (None, None) => return Done::FINISHED,
            }
        };
        let primary = &life.primary;
        let held = held.filter(|object| object.uid == primary.uid).inspect(|object| primary.see(object));
        if held.is_some_and(|object| !object.deleting) {
            return verdict(self.visit(&life, attempt).pass.prepare().await.map_err(Holdup::from));
        }
        // Two watches feed this decision, and either may lag.
        let now = if self.primaries.covers(key.namespace()) { primary.refresh().await.map(Some) } else { Ok(None) };
        let done = match now {
            Err(error) => return verdict(Err(error.into())),
            Ok(Some(None)) => verdict(self.visit(&life, attempt).finalise_gone().await),
            Ok(Some(Some(object))) if self.is_held_by_us(&object) => {
                if !object.deleting {
                    return Done::FINISHED;
                }
                self.visit(&life, attempt).finalise_live().await
            }
            Ok(_) => Done::FINISHED,
        };
        if done.result == Ok(None) {
            self.adrift.lock().remove(key);
            {
                let mut recent = self.recently_adrift.lock();
                recent.truncate(REMEMBERED - 1);
                recent.push_front((primary.uid.clone(), life.farewell.clone()));
            }
            let has_successor = self.cached(key).is_some_and(|object| object.uid != primary.uid);
            self.queue.update(key, |lane, now| has_successor.then(|| lane.tend(now)));
        }
        done
    }

    /// Removes what is marked for a primary that we do not have, if the server confirms that it is gone.
    pub(super) async fn sweep(&self, key: &Key) -> Done {
        let sweep = async {
            if !self.is_fresh() {
                return Err(Retry::stale("the caches are older than the election"));
            }
            let orphans = self.dependents.orphans_of(key);
            let is_suspect =
                !orphans.is_empty() && self.primaries.covers(key.namespace()) && self.cached(key).is_none();
            if is_suspect && self.estate().whereabouts(key).await? == Whereabouts::Gone {
                tokio::time::timeout(self.settings.timeout, self.dependents.sweep(orphans)).await??;
            }
            Ok(())
        };
        match sweep.await.map_err(Failure::from) {
            // What changed hands has just arrived, and gets the whole grace.
            Err(Failure { when: When::Stale, .. }) => {
                Done::new(Ok(Some(self.shared.orphan_grace.max(Duration::from_millis(100)))))
            }
            result => verdict(result.map_err(Holdup::Failed)),
        }
    }
}

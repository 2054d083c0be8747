//! One turn of one primary in its lane: a pass or a tick.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use anyhow::{Context as _, anyhow};
use tokio::{sync::OnceCell, time::Instant};

use super::{
    Controller, Period,
    lane::{Done, Timers},
    life::Life,
    outcome::Effects,
    status::Phase,
    triggers::is_paused,
};
use crate::{
    dependent::{Env, Pass, Report, call},
    failure::{Failure, Retry, When, guarded},
    object::Object,
};

/// What a [`Context`](super::Context) points to.
pub(super) struct Visit {
    pub controller: Arc<Controller>,
    pub life: Arc<Life>,
    pub pass: Pass,
    pub attempt: u32,
    /// The state that handlers get, with its version and generation.
    object: Arc<Object>,
    pub version: u64,
    pub generation: Option<i64>,
    pub previous: Option<Arc<Object>>,
    pub report: OnceCell<Report>,
    /// Set for a pass, which alone may run the workflow.
    env: OnceLock<Weak<Env>>,
}

impl Visit {
    /// Decodes the primary for the author's functions.
    pub fn bind(self: &Arc<Self>) -> anyhow::Result<Arc<Env>> {
        let (handlers, kind) = (&self.controller.handlers, self.controller.kind());
        self.pass.note_secret(kind, || self.object.value());
        handlers.bind(self, &self.object, kind).map_err(Retry::never)
    }

    /// The same, falling back on the last state that did decode.
    pub fn bind_last(self: &Arc<Self>) -> anyhow::Result<Arc<Env>> {
        let earlier = || self.controller.handlers.bind(self, self.previous.as_ref()?, self.controller.kind()).ok();
        self.bind().or_else(|error| earlier().ok_or(error))
    }

    pub async fn run_workflow(&self) -> anyhow::Result<&Report> {
        let env = self.env.get().and_then(Weak::upgrade).context("only `reconcile` can run the workflow")?;
        Ok(self.report.get_or_init(|| self.pass.run(&*env)).await)
    }

    pub async fn in_time<T, E: From<anyhow::Error>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let timeout = self.controller.settings.timeout;
        let late = |_| anyhow!("timed out after {}", humantime::format_duration(timeout));
        tokio::time::timeout(timeout, work).await.map_err(late)?
    }

    fn periods(&self, env: &Env) -> anyhow::Result<Vec<Period>> {
        let period = |timer: &super::setup::TimerSpec| {
            let own = timer.period_from.as_ref().map(|period| guarded(|| period(env))).transpose();
            Ok(own.with_context(|| format!("timer {}", timer.name))?.flatten().unwrap_or_else(|| timer.period.clone()))
        };
        self.controller.settings.timers.iter().map(period).collect()
    }

    /// Reports a failure in the log, an Event and the status, unless it only means that the work must start over.
    pub async fn fail(&self, effects: Effects, failure: &Failure, reason: &str) -> Done {
        if failure.when == When::Stale {
            tracing::debug!("starting over: {}", failure.message);
            return Done::new(Err(When::Stale));
        }
        self.controller.warn(&self.life, reason, &failure.message);
        match self.write_status(effects, Some(Phase::Failed(failure))).await {
            Ok(()) => Done::new(Err(failure.when)),
            Err(error) => {
                tracing::warn!("{}", self.pass.failure(&error).message);
                Done::new(Err(failure.when.min(When::Backoff)))
            }
        }
    }

    /// Runs the workflow and `reconcile`, and writes the status.
    async fn reconcile(self: &Arc<Self>, env: &Arc<Env>) -> Done {
        let controller = &self.controller;
        let _ = self.env.set(Arc::downgrade(env));
        let handled = self.in_time(async {
            if controller.settings.workflow_by_hand {
                self.pass.prepare().await?;
            } else {
                self.run_workflow().await?;
            }
            let effects = controller.handlers.reconcile(&**env).await?;
            anyhow::Ok((effects, self.periods(&**env)?))
        });
        let (handled, report) = (handled.await, self.report.get());
        for (node, state) in report.iter().flat_map(|report| report.nodes()) {
            let labels =
                [("controller", controller.name.clone()), ("node", node.into()), ("state", state.label().into())];
            controller.metrics().nodes.get_or_create(&labels).inc();
        }
        let poll = report.and_then(|report| report.poll);
        let own_failure = handled.as_ref().err().map(|error| self.pass.failure(error));
        if let Some(failure) = Failure::join(report.and_then(Report::failure).into_iter().chain(own_failure)) {
            let (mut effects, error) = match handled {
                Ok((effects, _)) => (effects, anyhow!("{}", failure.message)),
                Err(error) => (Effects::default(), error),
            };
            if failure.when != When::Stale
                && let Ok(more) = controller.handlers.on_error(&**env, &error)
            {
                effects.status = more.status.or(effects.status);
                effects.conditions.extend(more.conditions);
            }
            let mut done = self.fail(effects, &failure, "ReconcileFailed").await;
            // Other nodes' polling goes on, however the failed one is retried.
            if let (Err(When::Never), Some(poll)) = (done.result, poll) {
                done.result = Err(When::After(poll));
            }
            return done;
        }
        let Ok((effects, periods)) = handled else { return Done::FINISHED };

        let waiting: Vec<_> = report.and_then(Report::waiting).into_iter().chain(effects.waiting.clone()).collect();
        let (waiting, again) = (waiting.join("; "), effects.again);
        let phase = if waiting.is_empty() { Phase::Ready } else { Phase::Waiting(&waiting) };
        let finish = async {
            self.write_status(effects, Some(phase)).await?;
            if !controller.needs_hold && !controller.shared.observer && report.is_some_and(Report::is_ready) {
                self.life.primary.release().await?;
            }
            anyhow::Ok(())
        };
        if let Err(error) = finish.await {
            controller.warn(&self.life, "ReconcileFailed", &self.pass.failure(&error).message);
            return Done::new(Err(When::Backoff));
        }
        let left = self.life.primary.after_own_writes(&self.object);
        let cached =
            controller.primaries.get(&left.key).filter(|cached| cached.version == left.version && left.version != 0);
        // The cache's copy serves in the place of the answer to our write.
        cached.iter().for_each(|cached| self.life.primary.see(cached));
        self.life.notes.lock().previous = Some(cached.unwrap_or(left));
        if !self.life.primary.is_ending() {
            controller.start_daemons(&self.life);
        }
        Done { timers: Timers::Run(periods), ..Done::new(Ok(again.into_iter().chain(poll).min())) }
    }
}

impl Controller {
    pub(super) fn visit(self: &Arc<Self>, life: &Arc<Life>, attempt: u32) -> Arc<Visit> {
        self.visit_at(life, attempt, self.is_fresh())
    }

    /// `fresh` must have been read before the primary's state was.
    pub(super) fn visit_at(self: &Arc<Self>, life: &Arc<Life>, attempt: u32, fresh: bool) -> Arc<Visit> {
        let object = life.primary.latest();
        Arc::new(Visit {
            controller: self.clone(),
            life: life.clone(),
            pass: Pass::new(self.dependents.clone(), life.primary.clone(), life.memory.clone(), fresh),
            attempt,
            version: object.version,
            generation: object.generation,
            object,
            previous: life.notes.lock().previous.clone(),
            report: OnceCell::new(),
            env: OnceLock::new(),
        })
    }

    /// The primary's freshest state, or `None` if it has departed and the lane is about to hear so.
    fn current(&self, life: &Life) -> Option<Arc<Object>> {
        let cached = self.primaries.get(&life.primary.key).filter(|cached| cached.uid == life.primary.uid)?;
        life.primary.see(&cached);
        Some(life.primary.latest()).filter(|_| !life.primary.is_gone())
    }

    /// A pass, or a step of teardown.
    pub(super) async fn pass(self: &Arc<Self>, life: &Arc<Life>, attempt: u32) -> Done {
        let (began, fresh) = (Instant::now(), self.is_fresh());
        let Some(object) = self.current(life) else { return Done::FINISHED };
        let visit = self.visit_at(life, attempt, fresh);
        let done = if object.deleting {
            visit.finalise_live().await
        } else if life.primary.is_ending() {
            Done::FINISHED
        } else if is_paused(&object.meta()) {
            self.pause(&visit).await
        } else {
            self.hold_and_reconcile(visit, fresh).await
        };
        self.count(&done, began.elapsed());
        done
    }

    async fn pause(&self, visit: &Visit) -> Done {
        visit.life.stop_daemons().await;
        let pause = async {
            if visit.life.primary.retains() {
                visit.pass.prepare().await?;
            }
            visit.write_status(Effects::default(), Some(Phase::Paused)).await
        };
        let result = pause.await.map_err(|error| visit.pass.failure(&error));
        let result = result.inspect_err(|failure| tracing::warn!("{}", failure.message));
        Done { timers: Timers::Halt, ..Done::new(result.map(|()| None).map_err(|failure| failure.when)) }
    }

    async fn hold_and_reconcile(self: &Arc<Self>, mut visit: Arc<Visit>, fresh: bool) -> Done {
        let life = visit.life.clone();
        if life.crew().is_some_and(|crew| crew.stop.is_cancelled()) {
            life.stop_daemons().await;
        }
        let mut env = match visit.bind() {
            Ok(env) => env,
            Err(error) => {
                let retention = visit.pass.prepare().await.err().map(Failure::from);
                let failure = Failure::join([Failure::of(&error)].into_iter().chain(retention));
                return visit.fail(Effects::default(), &failure.unwrap_or_else(|| error.into()), "Undecodable").await;
            }
        };
        if self.needs_hold {
            let hold = async {
                let Some(held) = self.take_hold(&visit).await? else { return Ok(None) };
                // The pass goes on from the server's answer, which may show more than our write, or less.
                let meta = held.meta();
                if held.deleting || is_paused(&meta) || !self.admits(&held) {
                    return Err(Retry::stale("the primary changed"));
                }
                let is_held = self.estate().hold.take(&meta, &self.recorded_kinds).is_none();
                anyhow::ensure!(is_held, "the server did not keep our finalizer as written; does a webhook remove it?");
                if held.version == visit.version {
                    return Ok(Some((visit.clone(), env)));
                }
                let visit = self.visit_at(&life, visit.attempt, fresh);
                Ok(Some((visit.clone(), visit.bind()?)))
            };
            (visit, env) = match hold.await {
                Ok(Some(held)) => held,
                Ok(None) => return Done::FINISHED,
                Err(error) => {
                    return visit.fail(Effects::default(), &visit.pass.failure(&error), "ReconcileFailed").await;
                }
            };
        }
        visit.reconcile(&env).await
    }

    async fn take_hold(&self, visit: &Visit) -> anyhow::Result<Option<Arc<Object>>> {
        let (hold, primary) = (&self.estate().hold, &visit.life.primary);
        if hold.is_another_instances(&visit.object.meta()) {
            visit.pass.find_handed_over().await?;
        }
        let may_take = |object: &Object| !object.deleting && self.admits(object);
        Ok(primary.edit(|object, meta| hold.take(meta, &self.recorded_kinds).filter(|_| may_take(object))).await?)
    }

    fn count(&self, done: &Done, took: Duration) {
        let (metrics, controller) = (self.metrics(), [("controller", self.name.clone())]);
        let result = match done.result {
            Ok(None) => "success",
            Ok(Some(_)) => "requeue_after",
            Err(When::Stale) => "requeue",
            Err(_) => "error",
        };
        metrics.passes.get_or_create(&[controller[0].clone(), ("result", result.into())]).inc();
        metrics.errors.get_or_create(&controller).inc_by(u64::from(result == "error"));
        metrics.terminal_errors.get_or_create(&controller).inc_by(u64::from(done.result == Err(When::Never)));
        metrics.pass_time.get_or_create(&controller).observe(took.as_secs_f64());
    }

    pub(super) async fn tick(self: &Arc<Self>, life: &Arc<Life>, timer: usize, attempt: u32) -> Done {
        let spec = &self.settings.timers[timer];
        if self.current(life).is_none_or(|object| life.primary.is_ending() || is_paused(&object.meta())) {
            return Done { timers: Timers::Halt, ..Done::FINISHED };
        }
        let visit = self.visit(life, attempt);
        let tick = visit.in_time(async {
            let env = visit.bind()?;
            let mut done = Done { timers: Timers::Run(visit.periods(&*env)?), ..Done::FINISHED };
            if !spec.guard.as_ref().map_or(Ok(true), |guard| guarded(|| guard(&*env)))? {
                tracing::trace!(timer = spec.name, "the guard skips this tick");
                return Ok(("skipped", done));
            }
            let effects = call(&spec.tick, &*env).await?;
            (done.result, done.reconcile) = (Ok(effects.again), effects.reconcile);
            visit.write_status(effects, None).await?;
            anyhow::Ok(("success", done))
        });
        let (result, done) = tick.await.unwrap_or_else(|error| {
            let failure = visit.pass.failure(&error.context(format!("timer {}", spec.name)));
            self.warn(life, "TimerFailed", &failure.message);
            ("error", Done::new(Err(failure.when)))
        });
        let labels = [("controller", self.name.clone()), ("timer", spec.name.clone()), ("result", result.into())];
        self.metrics().ticks.get_or_create(&labels).inc();
        done
    }
}

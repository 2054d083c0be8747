//! What one job, and one call of the author's handlers in it, has at hand.

use std::{
    any::TypeId,
    sync::{Arc, OnceLock, Weak},
};

use anyhow::{Context as _, anyhow};
use futures::FutureExt;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::{
    backend::{Backend, PrimaryPatch},
    catch_up::next_tick,
    conditions::{LONGEST_MESSAGE, status_of},
    controller::Controller,
    events::Severity,
    handler_writes::HandlerWrites,
    period::Period,
    state::PrimaryState,
};
use crate::{
    apply::{Applier, Call, Env, Inbox, Notice, Output, Pass, Recorded, Report, read_node, read_pods, run_workflow},
    cluster::{Reader, Write},
    failure::{Retry, abridge},
    json::map_at,
    object::{Address, ClusterId, Key, Kind, Object},
    ownership::TickRecord,
    plan::Propagation,
};

#[derive(Clone)]
pub(super) struct JobContext {
    pub controller: Arc<Controller>,
    pub applier: Applier,
    pub attempt: u32,
}

impl JobContext {
    /// A context on the primary's latest state.
    pub fn pass_context(&self, state: &PrimaryState) -> Arc<PassContext> {
        self.pass_context_of(&state.inbox, state.previous.clone())
    }

    pub fn pass_context_of(&self, inbox: &Arc<Inbox>, previous: Option<Arc<Object>>) -> Arc<PassContext> {
        Arc::new(PassContext {
            controller: self.controller.clone(),
            pass: Pass::new(&self.applier, inbox),
            attempt: self.attempt,
            previous,
            reader: OnceLock::new(),
            report: OnceCell::new(),
            workflow_env: OnceLock::new(),
            unwritten_status: OnceLock::new(),
            due: OnceLock::new(),
        })
    }
}

/// What stands behind the `Context` of a pass, a tick, a hook of teardown or a daemon.
pub(super) struct PassContext {
    pub controller: Arc<Controller>,
    pub pass: Pass,
    attempt: u32,
    previous: Option<Arc<Object>>,
    reader: OnceLock<Reader>,
    report: OnceCell<Report>,
    /// This is set only in a pass, since nothing else may run the workflow.
    workflow_env: OnceLock<Weak<Env>>,
    /// The status with the edits of `reconcile`, from which `on_error` goes on.
    pub unwritten_status: OnceLock<Value>,
    /// This is set only in a tick.
    pub due: OnceLock<Timestamp>,
}

impl PassContext {
    pub fn inbox(&self) -> &Arc<Inbox> {
        self.pass.inbox()
    }

    /// The state of the primary that the handlers get.
    pub fn object(&self) -> &Arc<Object> {
        &self.pass.primary.at_start
    }

    /// Decodes the primary for the author's functions.
    pub fn bind(self: &Arc<Self>) -> anyhow::Result<Arc<Env>> {
        self.pass.secrets.note(self.controller.kind(), || self.object().value());
        let env = self.controller.handlers.bind(self.clone(), self.object()).map_err(Retry::never)?;
        self.pass.choose_retention(&*env);
        Ok(env)
    }

    /// The same, falling back on the last state that did decode.
    pub fn bind_last(self: &Arc<Self>) -> anyhow::Result<Arc<Env>> {
        let earlier = || self.controller.handlers.bind(self.clone(), self.previous.as_ref()?).ok();
        self.bind().or_else(|error| earlier().ok_or(error))
    }

    pub fn set_report(&self, report: Report) {
        let _ = self.report.set(report);
    }

    pub fn allow_workflow(&self, env: &Arc<Env>) {
        let _ = self.workflow_env.set(Arc::downgrade(env));
    }

    /// Drops `work` and fails if it takes longer than the reconciler's timeout.
    pub fn in_time<T, E: From<anyhow::Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        let timeout = self.controller.settings.timeout;
        let late = move |_| anyhow!("timed out after {}", humantime::format_duration(timeout));
        tokio::time::timeout(timeout, work).map(move |ended| ended.map_err(late)?)
    }

    /// When each timer ticks for this primary. Until a pass `has_succeeded`, only those that catch up do.
    pub async fn periods(&self, env: &Env, has_succeeded: bool) -> anyhow::Result<Vec<Period>> {
        let mut periods = Vec::new();
        for timer in &self.controller.settings.timers {
            let (period, now) = (timer.period_for(env)?, self.controller.shared.environment().now());
            periods.push(match timer.deadline() {
                Some(deadline) => Box::pin(next_tick(&self.pass, timer, &period, deadline, now)).await?,
                None if has_succeeded => period,
                None => Period::never(),
            });
        }
        Ok(periods)
    }

    /// Logs a failure, and publishes it as an Event unless the primary is gone.
    pub fn warn(&self, reason: &str, message: &str) {
        tracing::warn!("{}", abridge(message, 2 * LONGEST_MESSAGE));
        if self.inbox().takes_writes() {
            self.controller.events.warn(self.object(), reason, message);
        }
    }

    fn address(&self, kind: &Kind, key: Key) -> Address {
        Address { cluster: ClusterId::HOME, kind: kind.or_of_primaries(self.controller.kind()).clone(), key }
    }

    fn writes(&self) -> HandlerWrites<'_> {
        HandlerWrites { controller: &self.controller, pass: &self.pass }
    }
}

/// Every kind of job ends here, so here it passes on what the server has warned of, and the notices of the workflow.
impl Drop for PassContext {
    fn drop(&mut self) {
        let (inbox, controller) = (self.inbox(), &self.controller);
        for warning in self.pass.applier.executor.take_warnings() {
            let warning = self.pass.secrets.scrub(warning);
            controller.shared.clusters.home().log_warning(&warning);
            if inbox.takes_writes() && inbox.told.is_new(&warning) {
                controller.events.warn(self.object(), "ServerWarning", &warning);
            }
        }
        for Notice { reason, message } in self.pass.take_notices() {
            if inbox.told.is_new(&message) {
                self.warn(reason, &message);
            }
        }
    }
}

impl Backend for PassContext {
    fn attempt(&self) -> u32 {
        self.attempt
    }

    fn previous(&self) -> Option<&Object> {
        self.previous.as_deref()
    }

    fn latest(&self) -> Arc<Object> {
        self.inbox().latest()
    }

    fn status(&self) -> Value {
        self.unwritten_status.get().cloned().unwrap_or_else(|| status_of(&self.latest()))
    }

    fn has_changed(&self) -> bool {
        self.latest().version != self.object().version
    }

    fn is_pass_queued(&self) -> bool {
        self.controller.queue.update(&self.inbox().key, |lane, now| lane.has_pass_due(now))
    }

    fn due(&self) -> Option<Timestamp> {
        self.due.get().copied()
    }

    fn last_due(&self, timer: &str) -> anyhow::Result<Option<Timestamp>> {
        self.controller.settings.check_catches_up(timer)?;
        Ok(Recorded::<TickRecord>::read(&self.pass, timer)?.value.and_then(|record| record.due))
    }

    fn report(&self) -> Option<&Report> {
        self.report.get()
    }

    fn run_workflow(&self) -> Call<'_, &Report> {
        Box::pin(async {
            let env =
                self.workflow_env.get().and_then(Weak::upgrade).context("only `reconcile` can run the workflow")?;
            Ok(self.report.get_or_init(|| run_workflow(&self.pass, &*env)).await)
        })
    }

    fn output(&self, node: &str, live_type: TypeId) -> anyhow::Result<Output> {
        let output = read_node(&self.pass, node, live_type)?;
        output.note_secrets(&self.pass.secrets);
        Ok(output)
    }

    fn pods(&self, node: &str, live_type: TypeId) -> anyhow::Result<Vec<Arc<Object>>> {
        read_pods(&self.pass, node, live_type)
    }

    fn publish(&self, severity: Severity, reason: &str, message: &str) {
        if self.inbox().takes_writes() {
            let [reason, message] = [reason, message].map(|text| self.pass.secrets.scrub(text.into()));
            self.controller.events.publish_authors(self.object(), severity, &reason, &message);
        }
    }

    fn reader(&self) -> &Reader {
        let reader = || Reader::for_job(&self.controller.readable, &self.pass.applier.premise);
        self.reader.get_or_init(|| reader().with_primaries(self.controller.kind()))
    }

    fn client(&self) -> &kube::Client {
        self.pass.applier.executor.client()
    }

    fn edit_primary<'a>(&'a self, patch: PrimaryPatch<'a>) -> Call<'a, Option<Arc<Object>>> {
        Box::pin(self.pass.primary.edit(|_, meta| patch(meta)))
    }

    fn apply(&self, kind: Kind, key: Key, mut body: Value) -> Call<'_, Option<Arc<Object>>> {
        Box::pin(async move {
            let address = self.address(&kind, key);
            if kind.is_dynamic_primary() {
                (body["apiVersion"], body["kind"]) = (json!(address.kind.api_version()), json!(address.kind.name()));
            }
            if address == self.pass.primary.address {
                if !self.inbox().takes_writes() {
                    return Ok(None);
                }
                map_at(&mut body, "metadata")["uid"] = json!(self.inbox().uid);
            }
            Ok(self.writes().write_quietly(&address, |body| Write::Apply(body), &body).await?)
        })
    }

    fn patch<'a>(&'a self, kind: Kind, key: Key, uid: &'a str, patch: Value) -> Call<'a, Option<Arc<Object>>> {
        Box::pin(async move {
            let address = self.address(&kind, key);
            self.writes().patch(&address, uid, &patch).await
        })
    }

    fn delete<'a>(&'a self, kind: Kind, key: Key, uid: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            let address = self.address(&kind, key);
            match self
                .writes()
                .write(&address, Write::Delete { uid, version: None, propagation: Propagation::Background })
                .await
            {
                Err(error) if !error.is_outdated() => return Err(error.into()),
                _ if *uid == *self.inbox().uid => self.inbox().set_deleted_by_handler(),
                _ => {}
            }
            Ok(())
        })
    }

    fn request_pass(&self) {
        self.controller.queue.trigger(&self.inbox().key, true);
    }

    fn request_section(&self) {
        self.controller.queue.update(&self.inbox().key, |lane, now| lane.request_section(self.inbox(), now));
    }
}

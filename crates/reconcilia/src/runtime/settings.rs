//! What an author has declared in `Reconciler::setup`, without its types.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures::stream::BoxStream;
use parking_lot::Mutex;

use super::{
    daemon_group::DaemonGroup,
    effects::Effects,
    period::Period,
    schedule::{RateLimit, Timing},
};
use crate::{
    apply::{Call, ChangeTest, Env, Hook, Test},
    cluster::{Change, IndexSpec, Reader, Watch},
    failure::{Backoff, guarded},
    object::{Allowance, Key, Kind, Object, Selector},
};

/// A kind of change to a primary that starts a pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// A new generation or, for a kind without one, any change.
    Generation,
    /// A change of finalizers.
    Finalizers,
    /// A change of labels.
    Labels,
    /// A change of annotations.
    Annotations,
    /// Any change, the status included.
    Any,
}

pub(crate) struct Settings {
    /// What tells it from the other reconcilers of its kind.
    pub name: Option<String>,
    /// The kind of a `DynamicPrimary`.
    pub kind: Option<Kind>,
    /// The one condition that it writes, in place of the runtime's.
    pub condition: Option<String>,
    pub workers: Option<usize>,
    pub slow_jobs: Option<usize>,
    pub resync: Option<Duration>,
    pub rate: Option<RateLimit>,
    pub timeout: Duration,
    pub backoff: Backoff,
    pub max_attempts: Option<u32>,
    pub triggers: Vec<Trigger>,
    pub trigger_tests: Vec<ChangeTest>,
    pub selector: Selector,
    pub field_selector: String,
    /// It returns an error for a primary that does not decode.
    pub filter: Option<Test<Object, bool>>,
    pub workflow_by_hand: bool,
    pub finalizer: Option<String>,
    pub former_finalizers: Vec<String>,
    pub finalize_when: Option<Test<Object, bool>>,
    pub cleanup_sees_failures: bool,
    pub field_manager: Option<String>,
    pub former_field_managers: Vec<String>,
    pub timers: Vec<TimerSpec>,
    pub daemons: Vec<DaemonSpec>,
    pub daemon_deadline: Duration,
    pub sources: Vec<Source>,
    pub mixed_sources: Vec<MixedSource>,
    /// Streams of primaries to reconcile. The lock is taken once, to take them out.
    pub streams: Mutex<Vec<BoxStream<'static, Key>>>,
    pub polls: Mutex<Vec<BoxStream<'static, Key>>>,
    pub indexes: Vec<IndexSpec>,
    pub mistakes: Vec<String>,
}

impl Settings {
    pub fn has_catch_up(&self) -> bool {
        self.timers.iter().any(|timer| timer.catch_up.is_some())
    }

    pub fn check_catches_up(&self, name: &str) -> anyhow::Result<()> {
        let is_it = |timer: &TimerSpec| timer.name == name && timer.catch_up.is_some();
        anyhow::ensure!(self.timers.iter().any(is_it), "no timer with `catch_up` is named {name:?}");
        Ok(())
    }

    pub fn workers(&self) -> usize {
        self.workers.unwrap_or(16)
    }

    /// An author who has set a bound may rely on it.
    pub fn slow_jobs(&self) -> usize {
        self.slow_jobs.unwrap_or(if self.workers.is_some() { 0 } else { 1024 })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            kind: None,
            condition: None,
            workers: None,
            slow_jobs: None,
            resync: Some(Duration::from_secs(10 * 3600)),
            rate: None,
            timeout: Duration::from_secs(300),
            backoff: Backoff { first: Duration::from_millis(50), most: Duration::from_secs(300) },
            max_attempts: None,
            triggers: vec![Trigger::Generation, Trigger::Finalizers],
            trigger_tests: Vec::new(),
            selector: Selector::default(),
            field_selector: String::new(),
            filter: None,
            workflow_by_hand: false,
            finalizer: None,
            former_finalizers: Vec::new(),
            finalize_when: None,
            cleanup_sees_failures: false,
            field_manager: None,
            former_field_managers: Vec::new(),
            timers: Vec::new(),
            daemons: Vec::new(),
            daemon_deadline: Duration::from_secs(3),
            sources: Vec::new(),
            mixed_sources: Vec::new(),
            streams: Mutex::default(),
            polls: Mutex::default(),
            indexes: Vec::new(),
            mistakes: Vec::new(),
        }
    }
}

pub(crate) struct TimerSpec {
    pub name: String,
    pub timing: Timing,
    pub period: Period,
    pub period_from: Option<Test<Env, Option<Period>>>,
    pub guard: Option<Test<Env, bool>>,
    pub tick: Hook<Effects>,
    /// How late a tick may come, if the schedule outlives the process.
    pub catch_up: Option<Duration>,
    /// The condition that shows how its last tick went.
    pub condition: Option<String>,
}

impl TimerSpec {
    /// Its period for one primary.
    pub fn period_for(&self, env: &Env) -> anyhow::Result<Period> {
        let Some(period_from) = &self.period_from else { return Ok(self.period.clone()) };
        let own = guarded(|| period_from(env)).with_context(|| format!("timer {}", self.name))?;
        Ok(own.unwrap_or_else(|| self.period.clone()))
    }

    /// The deadline, with room for the delays that are of our own making.
    pub fn deadline(&self) -> Option<Duration> {
        Some(self.catch_up?.max(Duration::from_secs(1)).saturating_add(self.timing.jitter))
    }
}

type DaemonTask = Box<dyn for<'a> Fn(&'a Env, Arc<DaemonGroup>) -> Call<'a, ()> + Send + Sync>;

pub(crate) struct DaemonSpec {
    pub name: String,
    pub run: DaemonTask,
}

pub(crate) type Mapper = Arc<dyn Fn(&Kind, &Change, &Reader) -> anyhow::Result<Vec<Key>> + Send + Sync>;

/// A watch on some kind, and which primaries each of its changes triggers.
pub(crate) struct Source {
    pub kind: Kind,
    pub watch: Watch,
    pub map: Mapper,
}

/// A source whose kinds change while the operator runs.
pub(crate) struct MixedSource {
    pub allowance: Allowance,
    /// The lock is taken once, to take the stream out.
    pub kinds: Mutex<Option<BoxStream<'static, Vec<Kind>>>>,
    pub watch: Watch,
    pub map: Mapper,
}

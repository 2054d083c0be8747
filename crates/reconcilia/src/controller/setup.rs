//! Where an author changes the defaults, and declares timers, daemons and event sources.

mod sources;
mod timers;

use std::{panic::Location, sync::Arc, time::Duration};

pub use self::timers::Timer;
pub(super) use self::{
    sources::{Feeder, Source},
    timers::TimerSpec,
};
use super::{
    Daemon, Handler, Reconciler,
    daemon::DaemonSpec,
    handler::{Arguments, sealed::Sends},
};
use crate::{
    cluster::Indexer,
    dependent::Test,
    failure::Backoff,
    object::Selector,
    object::{Kind, Object},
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

/// Gets the old state and the new.
type ChangeTest = Box<dyn Fn(&Object, &Object) -> anyhow::Result<bool> + Send + Sync>;

pub(super) struct Settings {
    pub workers: usize,
    pub resync: Option<Duration>,
    pub rate: Option<(usize, Duration)>,
    pub timeout: Duration,
    pub backoff: Backoff,
    pub triggers: Vec<Trigger>,
    pub trigger_tests: Vec<ChangeTest>,
    pub selector: Selector,
    pub filter: Option<Test<Object, bool>>,
    pub workflow_by_hand: bool,
    pub former_finalizers: Vec<String>,
    pub timers: Vec<TimerSpec>,
    pub daemons: Vec<DaemonSpec>,
    pub daemon_deadline: Duration,
    pub sources: Vec<Source>,
    pub feeders: parking_lot::Mutex<Vec<Feeder>>,
    pub indexes: Vec<(Kind, String, Indexer)>,
    pub mistakes: Vec<String>,
}

/// The settings of one reconciler.
///
/// ```
/// # use std::time::Duration;
/// # use k8s_openapi::api::core::v1::Pod;
/// # use reconcilia::prelude::*;
/// # struct Probes;
/// impl Reconciler for Probes {
///     type Primary = Pod;
///
///     fn setup(&self, setup: &mut Setup<Self>) {
///         setup.selector("probe=true").also_trigger_on(Trigger::Annotations);
///         setup.timer("probe", Period::every(Duration::from_secs(30)), Self::probe);
///     }
/// }
///
/// impl Probes {
///     async fn probe(&self, pod: &Pod, _: &Context<Pod>) -> anyhow::Result<Outcome<Pod>> {
///         println!("probing {}", Key::of(pod));
///         Ok(Outcome::done())
///     }
/// }
/// ```
pub struct Setup<R> {
    settings: Settings,
    reconciler: Arc<R>,
}

impl<R: Reconciler> Setup<R> {
    pub(super) fn declared_by(reconciler: &Arc<R>) -> Settings {
        let settings = Settings {
            workers: 16,
            resync: Some(Duration::from_secs(10 * 3600)),
            rate: None,
            timeout: Duration::from_secs(300),
            backoff: Backoff { first: Duration::from_millis(50), most: Duration::from_secs(300) },
            triggers: vec![Trigger::Generation, Trigger::Finalizers],
            trigger_tests: Vec::new(),
            selector: Selector::default(),
            filter: None,
            workflow_by_hand: false,
            former_finalizers: Vec::new(),
            timers: Vec::new(),
            daemons: Vec::new(),
            daemon_deadline: Duration::from_secs(3),
            sources: Vec::new(),
            feeders: Default::default(),
            indexes: Vec::new(),
            mistakes: Vec::new(),
        };
        let mut setup = Self { settings, reconciler: reconciler.clone() };
        reconciler.setup(&mut setup);
        setup.settings
    }

    fn set(&mut self, change: impl FnOnce(&mut Settings)) -> &mut Self {
        change(&mut self.settings);
        self
    }

    #[track_caller]
    fn mistake(&mut self, text: &str) -> &mut Self {
        let line = Location::caller();
        self.set(|settings| settings.mistakes.push(format!("{line}: {text}")))
    }

    /// How many primaries are handled at once. The default is 16.
    pub fn concurrency(&mut self, workers: usize) -> &mut Self {
        self.set(|settings| settings.workers = workers.max(1))
    }

    /// How long after a pass another runs although nothing changed, plus up to a tenth. The default is 10 hours.
    pub fn resync(&mut self, period: impl Into<Option<Duration>>) -> &mut Self {
        self.set(|settings| settings.resync = period.into())
    }

    /// At most so many passes per primary in `span`. Further changes are delayed, never dropped.
    pub fn rate_limit(&mut self, passes: usize, span: Duration) -> &mut Self {
        self.set(|settings| settings.rate = Some((passes.max(1), span)))
    }

    /// How long a pass, a tick or a step of teardown may take before it is dropped and fails. The default is 5 minutes.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.set(|settings| settings.timeout = timeout)
    }

    /// The wait after a failure, which doubles from `first` to `most`. The default is 50 ms to 5 minutes.
    pub fn backoff(&mut self, first: Duration, most: Duration) -> &mut Self {
        self.set(|settings| settings.backoff = Backoff { first, most })
    }

    /// Replaces the default of [`Trigger::Generation`] and [`Trigger::Finalizers`].
    ///
    /// Deletion, the loss of our finalizer, and the annotations `paused`, `reconcile-at` and `on-delete` always trigger.
    pub fn trigger_only_on(&mut self, triggers: impl IntoIterator<Item = Trigger>) -> &mut Self {
        self.set(|settings| settings.triggers = triggers.into_iter().collect())
    }

    /// Adds a kind of change that starts a pass.
    pub fn also_trigger_on(&mut self, trigger: Trigger) -> &mut Self {
        self.set(|settings| settings.triggers.push(trigger))
    }

    /// Also starts a pass when `changed` says so of the old state and the new. It must be quick.
    pub fn also_trigger_if(
        &mut self,
        changed: impl Fn(&R::Primary, &R::Primary) -> bool + Send + Sync + 'static,
    ) -> &mut Self {
        let kind = Kind::of::<R::Primary>();
        let test = move |old: &Object, new: &Object| Ok(changed(&old.decode(&kind)?, &new.decode(&kind)?));
        self.set(|settings| settings.trigger_tests.push(Box::new(test)))
    }

    /// Watches only the primaries that match this label selector, and `--selector` too.
    #[track_caller]
    pub fn selector(&mut self, selector: &str) -> &mut Self {
        match selector.parse() {
            Ok(selector) => self.set(|settings| settings.selector = selector),
            Err(error) => self.mistake(&error),
        }
    }

    /// Says whether a primary is ours at all. It is asked on each change, so it must be quick and must not read the clock.
    pub fn filter(&mut self, is_ours: impl Fn(&R, &R::Primary) -> bool + Send + Sync + 'static) -> &mut Self {
        let (kind, reconciler) = (Kind::of::<R::Primary>(), self.reconciler.clone());
        self.set(|settings| {
            settings.filter = Some(Box::new(move |object| Ok(is_ours(&reconciler, &object.decode(&kind)?))))
        })
    }

    /// Leaves it to `reconcile` to call `Context::run_workflow`. A pass that does not call it changes no dependent.
    pub fn run_workflow_by_hand(&mut self) -> &mut Self {
        self.set(|settings| settings.workflow_by_hand = true)
    }

    /// Honours a finalizer that an earlier release used, and replaces it with the current one.
    pub fn former_finalizer(&mut self, name: &str) -> &mut Self {
        self.set(|settings| settings.former_finalizers.push(name.into()))
    }

    /// Runs a long task per primary, from its first successful pass. See [`Daemon`].
    pub fn daemon(&mut self, name: &str, task: impl Handler<R, (), Daemon<R::Primary>>) -> &mut Self {
        let task = Arc::new(task);
        let spec = DaemonSpec {
            name: name.into(),
            run: Box::new(move |env, crew| {
                let task = task.clone();
                Box::pin(async move {
                    let Arguments { reconciler, primary, cx } = Arguments::<R>::of(env)?;
                    let daemon = Daemon::new(cx, crew);
                    Sends::start(&*task, &**reconciler, primary, &daemon).await
                })
            }),
        };
        self.set(|settings| settings.daemons.push(spec))
    }

    /// How long a daemon has between being told to stop and being aborted. The default is 3 seconds.
    pub fn daemon_deadline(&mut self, deadline: Duration) -> &mut Self {
        self.set(|settings| settings.daemon_deadline = deadline)
    }
}

//! Where an author changes the defaults, and declares daemons.

use std::{panic::Location, sync::Arc, time::Duration};

use super::{
    builders::Setup,
    daemon::Daemon,
    handler::{Arguments, Handler, sealed::Sends},
    reconciler::Reconciler,
};
use crate::{
    failure::Backoff,
    object::{DynamicPrimary, Kind, Object, check_dns_label, is_qualified_name},
    runtime::{DaemonSpec, RUNTIME_CONDITIONS, RateLimit, Settings, Trigger},
};

impl<R: Reconciler> Setup<R> {
    pub(super) fn declared_by(reconciler: &Arc<R>) -> Settings {
        let mut setup = Self { settings: Settings::default(), reconciler: reconciler.clone() };
        reconciler.setup(&mut setup);
        setup.settings
    }

    pub(super) fn set(&mut self, change: impl FnOnce(&mut Settings)) -> &mut Self {
        change(&mut self.settings);
        self
    }

    #[track_caller]
    pub(super) fn mistake(&mut self, text: &str) -> &mut Self {
        let line = Location::caller();
        self.set(|settings| settings.mistakes.push(format!("{line}: {text}")))
    }

    /// Lets this reconciler share its kind with others in one operator. It gets a finalizer and dependents of its own.
    ///
    /// The name is a DNS label. It is stored like the operator's, so it must never be added or changed later.
    #[track_caller]
    pub fn name(&mut self, name: &str) -> &mut Self {
        match check_dns_label("reconciler name", name) {
            Ok(()) => self.set(|settings| settings.name = Some(name.into())),
            Err(why) => self.mistake(&why),
        }
    }

    /// Reports in this one condition, and leaves `Ready` and `observedGeneration` to another reconciler of the same primaries.
    #[track_caller]
    pub fn condition(&mut self, name: &str) -> &mut Self {
        if name.is_empty() || RUNTIME_CONDITIONS.contains(&name) {
            return self
                .mistake(&format!("{name:?} cannot be a reconciler's own condition; choose one such as BackupReady"));
        }
        self.set(|settings| settings.condition = Some(name.into()))
    }

    /// How many primaries are handled at once. The default is 16. Daemons and their sections do not count.
    pub fn concurrency(&mut self, workers: usize) -> &mut Self {
        self.set(|settings| settings.workers = Some(workers.max(1)))
    }

    /// How many more primaries may be waiting for a request that takes over a second, as behind a slow webhook.
    ///
    /// The default is 1,024, or none if [`concurrency`](Self::concurrency) is set, which is then a strict bound.
    pub fn slow_concurrency(&mut self, primaries: usize) -> &mut Self {
        self.set(|settings| settings.slow_jobs = Some(primaries))
    }

    /// How long after a pass another runs although nothing changed, plus up to a tenth. The default is 10 hours.
    pub fn resync(&mut self, period: impl Into<Option<Duration>>) -> &mut Self {
        self.set(|settings| settings.resync = period.into())
    }

    /// At most so many passes per primary in `span`. Further changes are delayed, never dropped.
    pub fn rate_limit(&mut self, passes: usize, span: Duration) -> &mut Self {
        self.set(|settings| settings.rate = Some(RateLimit { passes: passes.max(1), span }))
    }

    /// How long a pass, a tick or a step of teardown may take before it is dropped and fails. The default is 5 minutes.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.set(|settings| settings.timeout = timeout)
    }

    /// The wait after a failure, which doubles from `first` to `most`. The default is 50 ms to 5 minutes.
    pub fn backoff(&mut self, first: Duration, most: Duration) -> &mut Self {
        self.set(|settings| settings.backoff = Backoff { first, most })
    }

    /// Treats the failure of this attempt at a pass as [`Retry::never`](crate::Retry::never). A teardown never gives up.
    pub fn max_attempts(&mut self, attempts: u32) -> &mut Self {
        self.set(|settings| settings.max_attempts = Some(attempts))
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

    /// Watches only the primaries that match this field selector, such as `type=kubernetes.io/tls`.
    ///
    /// The server evaluates it. If it does not know a field, the watch fails, and the log and `/readyz` say so.
    pub fn field_selector(&mut self, selector: &str) -> &mut Self {
        self.set(|settings| settings.field_selector = selector.into())
    }

    /// Says whether a primary is ours at all. It is asked on each change, so it must be quick and must not read the clock.
    ///
    /// If it panics, that is reported and the primary is left as it is, but for being finalised when it is deleted.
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

    /// Names the finalizer, as in `example.com/cleanup`. The usual one is replaced as a former one is.
    #[track_caller]
    pub fn finalizer(&mut self, name: &str) -> &mut Self {
        if !is_qualified_name(name) {
            return self.mistake(&format!("{name:?} is not a finalizer's name such as example.com/cleanup"));
        }
        self.set(|settings| settings.finalizer = Some(name.into()))
    }

    /// Gives the finalizer, and so `before_teardown` and `cleanup`, only to the primaries for which `condition` holds.
    ///
    /// It is asked on each change, so it must be quick. The workflow can then have no node that needs the finalizer.
    pub fn finalize_when(&mut self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> &mut Self {
        let kind = Kind::of::<R::Primary>();
        self.set(|settings| {
            settings.finalize_when = Some(Box::new(move |object| Ok(condition(&object.decode(&kind)?))))
        })
    }

    /// Also calls `cleanup` whenever a removal has failed, with the errors in [`Context::report`](crate::Context::report).
    ///
    /// The finalizer then stays whatever it returns. Once the dependents are gone it is called as usual, with no report.
    pub fn cleanup_sees_failures(&mut self) -> &mut Self {
        self.set(|settings| settings.cleanup_sees_failures = true)
    }

    /// Names the field manager that writes the dependents. The usual one is replaced as a former one is.
    #[track_caller]
    pub fn field_manager(&mut self, name: &str) -> &mut Self {
        if name.is_empty() || name.len() > 128 || name.contains(char::is_control) {
            return self.mistake(&format!("{name:?} is not a field manager's name; use 1 to 128 printable bytes"));
        }
        self.set(|settings| settings.field_manager = Some(name.into()))
    }

    /// Takes over all the fields that this manager holds in a dependent, so that those which are not desired go.
    ///
    /// That happens when the object is first written under the current name. What the manager sets later is its own.
    pub fn former_field_manager(&mut self, name: &str) -> &mut Self {
        self.set(|settings| settings.former_field_managers.push(name.into()))
    }

    /// Runs a long task per primary, from its first successful pass. See [`Daemon`].
    pub fn daemon(&mut self, name: &str, task: impl Handler<R, (), Daemon<R::Primary>>) -> &mut Self {
        let task = Arc::new(task);
        let spec = DaemonSpec {
            name: name.into(),
            run: Box::new(move |env, group| {
                let task = task.clone();
                Box::pin(async move {
                    let Arguments { reconciler, primary, cx } = Arguments::<R>::of(env)?;
                    let daemon = Daemon::new(cx, group);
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

impl<R: Reconciler<Primary = DynamicPrimary>> Setup<R> {
    /// Says which kind is reconciled.
    pub fn kind(&mut self, kind: Kind) -> &mut Self {
        self.set(|settings| settings.kind = Some(kind))
    }
}

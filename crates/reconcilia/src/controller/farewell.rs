//! The order of a primary's last steps, and which of them are done.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use crate::failure::Failure;

/// Why a step did not finish.
#[derive(Debug)]
pub(super) enum Holdup {
    /// Without a delay, a watch will tell when to go on.
    Waiting(String, Option<Duration>),
    Failed(Failure),
}

impl<E: Into<anyhow::Error>> From<E> for Holdup {
    fn from(error: E) -> Self {
        Self::Failed(Failure::of(&error.into()))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    StopDaemons,
    BeforeTeardown,
    Dependents,
    Cleanup,
    Release,
}

/// Kept per uid, for as long as anything can still come for it.
#[derive(Default)]
pub(super) struct Farewell {
    prepared: AtomicBool,
    cleaned: AtomicBool,
    released: AtomicBool,
    /// The gone handler has heard of the deletion.
    pub told: AtomicBool,
}

impl Farewell {
    /// Goes as far as it can. It may be called again, or dropped, at any point: no hook succeeds twice.
    ///
    /// The hooks belong to the finalizer, so they run only if we `held` the primary.
    pub async fn finalise<F>(&self, held: bool, take: impl Fn(Step) -> F) -> Result<(), Holdup>
    where
        F: Future<Output = Result<(), Holdup>>,
    {
        take(Step::StopDaemons).await?;
        if self.released.load(SeqCst) {
            return Ok(());
        }
        let steps =
            [(Step::BeforeTeardown, &self.prepared), (Step::Cleanup, &self.cleaned), (Step::Release, &self.released)];
        for (step, done) in steps {
            if step == Step::Cleanup {
                take(Step::Dependents).await?;
            }
            if held && !done.load(SeqCst) {
                take(step).await?;
                done.store(true, SeqCst);
            }
        }
        Ok(())
    }
}

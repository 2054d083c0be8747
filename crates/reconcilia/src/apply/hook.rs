//! The author's functions without their types, and what their conditions answer.

use std::{any::Any, time::Duration};

use futures::future::BoxFuture;
use serde_json::Value;

use crate::{failure::guarded_async, object::Object, plan::Progress};

/// The reconciler, the decoded primary and the context.
pub(crate) type Env = dyn Any + Send + Sync;
/// A call into the author's code.
pub(crate) type Call<'a, T> = BoxFuture<'a, anyhow::Result<T>>;
/// An async function of the author's.
pub(crate) type Hook<T> = Box<dyn for<'a> Fn(&'a Env) -> Call<'a, T> + Send + Sync>;
/// It gets the old state and the new.
pub(crate) type ChangeTest = Box<dyn Fn(&Object, &Object) -> anyhow::Result<bool> + Send + Sync>;

/// A plain function of the author's.
pub(crate) type Test<I, T> = Box<dyn Fn(&I) -> anyhow::Result<T> + Send + Sync>;

/// Calls a hook, and turns its panic into an error.
pub(crate) async fn call<T>(hook: &Hook<T>, env: &Env) -> anyhow::Result<T> {
    guarded_async(async { hook(env).await }).await
}

/// How one call of a step has ended.
#[derive(Debug, Clone)]
pub(crate) enum StepEnd {
    Done(Value),
    Again { delay: Duration, reason: String },
}

/// The answer of a condition: yes, or no and why. A `bool` converts into it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check(Option<String>);

impl Check {
    /// The condition holds.
    pub fn yes() -> Self {
        Self(None)
    }

    /// The condition does not hold. The reason shows in the report and in the status.
    pub fn no(reason: impl Into<String>) -> Self {
        Self(Some(reason.into()))
    }

    /// Why it does not hold, or `otherwise` if the author gave no reason.
    pub(crate) fn objection(self, otherwise: &str) -> Option<String> {
        self.0.map(|reason| if reason.is_empty() { otherwise.into() } else { reason })
    }

    /// The same, for a condition that something waits for.
    pub(crate) fn progress(self, otherwise: &str) -> Progress {
        self.objection(otherwise).map_or(Progress::Done, Progress::Waiting)
    }
}

impl From<bool> for Check {
    fn from(holds: bool) -> Self {
        if holds { Self::yes() } else { Self::no("") }
    }
}

//! What handlers return.

use std::{marker::PhantomData, time::Duration};

use kube::core::object::HasStatus;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// What a pass or a tick asks for.
///
/// ```
/// # use std::time::Duration;
/// # let _: reconcilia::Outcome<()> =
/// reconcilia::Outcome::done()
///     .condition("BackedUp", true, "Uploaded", "the last backup is in the bucket")
///     .again_after(Duration::from_secs(3600));
/// ```
#[must_use]
pub struct Outcome<P>(pub(super) Effects, PhantomData<fn(P)>);

#[derive(Default)]
pub(super) struct Effects {
    pub again: Option<Duration>,
    pub status: Option<AuthorStatus>,
    pub conditions: Vec<Condition>,
    pub waiting: Option<String>,
    pub reconcile: bool,
}

pub(super) struct AuthorStatus {
    pub fields: Result<Value, String>,
    /// The part of a stored status that the author's type knows. What it no longer sets of that is removed.
    pub known: fn(&Value) -> Value,
}

#[derive(Debug, Clone)]
pub(super) struct Condition {
    pub name: String,
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

impl<P> Outcome<P> {
    /// Nothing more to do until something changes.
    pub fn done() -> Self {
        Self(Effects::default(), PhantomData)
    }

    /// Runs this handler again after `delay`, if nothing makes it run sooner.
    pub fn again_after(mut self, delay: Duration) -> Self {
        self.0.again = Some(delay);
        self
    }

    /// Sets the status. It is merged with the runtime's conditions, and written only if that changes it.
    pub fn status(mut self, status: P::Status) -> Self
    where
        P: HasStatus<Status: Serialize + DeserializeOwned>,
    {
        let fields = serde_json::to_value(status).map_err(|error| error.to_string());
        self.0.status = Some(AuthorStatus { fields, known: known_part::<P::Status> });
        self
    }

    /// Sets these top-level fields of the status, where there is no type for it. `null` removes a field.
    pub fn status_fields(mut self, fields: Value) -> Self {
        self.0.status = Some(AuthorStatus { fields: Ok(fields), known: |_| Value::Null });
        self
    }

    /// Sets a condition of the author's own. Its transition time moves only when `holds` changes.
    pub fn condition(mut self, name: &str, holds: bool, reason: &str, message: &str) -> Self {
        self.0.conditions.push(Condition { name: name.into(), holds, reason: reason.into(), message: message.into() });
        self
    }

    /// From a pass: keeps the primary from being `Ready`, without that being a failure.
    pub fn waiting(mut self, reason: impl Into<String>) -> Self {
        self.0.waiting = Some(reason.into());
        self
    }

    /// From a tick: asks for a pass.
    pub fn reconcile(mut self) -> Self {
        self.0.reconcile = true;
        self
    }
}

fn known_part<S: Serialize + DeserializeOwned>(stored: &Value) -> Value {
    S::deserialize(stored).and_then(serde_json::to_value).unwrap_or_default()
}

/// Whether a hook of teardown has finished.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Cleanup(pub(super) Option<(Duration, String)>);

impl Cleanup {
    /// It has. Teardown goes on.
    pub fn done() -> Self {
        Self(None)
    }

    /// It has not, and is called again after `delay`. The reason shows in the status.
    pub fn again_after(delay: Duration, reason: impl Into<String>) -> Self {
        Self(Some((delay, reason.into())))
    }
}

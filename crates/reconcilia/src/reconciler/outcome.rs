//! What a pass or a tick returns.

use std::{marker::PhantomData, time::Duration};

use kube::core::object::HasStatus;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::context::Context;
use crate::runtime::{AuthorStatus, Condition, Effects, status_of};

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

    /// Changes fields of the status, and leaves the rest to whichever handler set them.
    ///
    /// `update` gets the latest status, or the default if there is none. The result goes into one write with the
    /// runtime's conditions, which is sent only on a change.
    ///
    /// ```
    /// # use reconcilia::prelude::*;
    /// # #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    /// # #[kube(group = "example.com", version = "v1", kind = "Backup", status = "BackupStatus")]
    /// # struct BackupSpec {}
    /// # #[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
    /// # struct BackupStatus { bytes: u64 }
    /// fn backed_up(bytes: u64, cx: &Context<Backup>) -> Outcome<Backup> {
    ///     Outcome::done().update_status(cx, |status| status.bytes = bytes)
    /// }
    /// ```
    pub fn update_status(self, cx: &Context<P>, update: impl FnOnce(&mut P::Status)) -> Self
    where
        P: HasStatus<Status: Default + Serialize + DeserializeOwned>,
    {
        let latest = match &self.0.status {
            Some(Ok(earlier)) if earlier.known.is_some() => earlier.fields.clone(),
            _ => status_of(&cx.backend.latest()),
        };
        let mut status = P::Status::deserialize(latest).unwrap_or_default();
        update(&mut status);
        self.replace_status(status)
    }

    /// Sets the whole status. A field that `status` leaves empty is removed, even if another handler set it.
    pub fn replace_status(mut self, status: P::Status) -> Self
    where
        P: HasStatus<Status: Serialize + DeserializeOwned>,
    {
        let whole = |fields| AuthorStatus { fields, known: Some(known_part::<P::Status>) };
        self.0.status = Some(serde_json::to_value(status).map(whole));
        self
    }

    /// Sets these top-level fields of the status, in place of a typed one. `null` removes a field.
    pub fn status_fields(mut self, fields: Value) -> Self {
        self.0.status = Some(Ok(AuthorStatus { fields, known: None }));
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

//! What a pass or a tick returns.

use std::{marker::PhantomData, time::Duration};

use kube::core::object::HasStatus;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::context::Context;
use crate::{
    plan::to_json_without_nones,
    runtime::{Cleanup, Condition, Effects, Readable, StatusEdit, preview},
};

/// What a pass or a tick asks for.
///
/// Changes to the status take effect in the order of the calls, and those of `on_error` after those of `reconcile`.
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
    /// `update` gets the latest status, with defaults for what that lacks. Only the fields and conditions that it
    /// changes are set, on whichever status is the newest at the time of the write. Any other list counts as one
    /// value. The result goes into one write with the runtime's conditions, which is sent only on a change.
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
    pub fn update_status(mut self, cx: &Context<P>, update: impl FnOnce(&mut P::Status)) -> Self
    where
        P: HasStatus<Status: Default + Serialize + DeserializeOwned>,
    {
        let stored = preview(&cx.backend.status(), &self.0.status);
        let defaults = to_json_without_nones(&P::Status::default()).unwrap_or_default();
        let shown = Readable::of(&stored, &defaults, round_trip::<P::Status>);
        let mut status = P::Status::deserialize(&shown.fields).unwrap_or_default();
        let before = to_json_without_nones(&status).unwrap_or_default();
        update(&mut status);
        self.0.status.push(serialised(&status).map(|after| StatusEdit::update(stored, &shown, before, after)));
        self
    }

    /// Sets the whole status. A field that `status` leaves empty is removed, even if another handler set it.
    ///
    /// If its type has `conditions`, those that it no longer has are removed, but never the runtime's. After this
    /// process's first such write to a primary, that spares any condition that no typed status has held.
    pub fn replace_status(mut self, status: P::Status) -> Self
    where
        P: HasStatus<Status: Serialize + DeserializeOwned>,
    {
        let whole = |fields| StatusEdit::Replace { fields, round_trip: round_trip::<P::Status> };
        self.0.status.push(serialised(&status).map(whole));
        self
    }

    /// Sets these top-level fields of the status, without a type. `null` removes a field.
    pub fn status_fields(mut self, fields: Value) -> Self {
        self.0.status.push(Ok(StatusEdit::Fields(fields)));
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

impl Cleanup {
    /// Also makes the changes to the status that `outcome` has, before teardown goes on. The rest of it is ignored.
    ///
    /// ```
    /// # use reconcilia::prelude::*;
    /// # let outcome: Outcome<()> =
    /// Outcome::done().condition("BackedUp", true, "Final", "the last backup is in the bucket");
    /// let cleanup = Cleanup::done().with_status(outcome);
    /// ```
    pub fn with_status<P>(mut self, outcome: Outcome<P>) -> Self {
        self.effects.extend(outcome.0);
        self
    }
}

fn serialised(status: &impl Serialize) -> Result<Value, String> {
    to_json_without_nones(status).map_err(|error| error.to_string())
}

fn round_trip<S: Serialize + DeserializeOwned>(status: &Value) -> Option<Value> {
    S::deserialize(status).and_then(serde_json::to_value).ok()
}

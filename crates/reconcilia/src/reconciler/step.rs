//! What a step of an operation returns.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::apply::StepEnd;

/// Whether a step of an [operation](crate::Workflow::operation) has finished.
#[derive(Debug, Clone)]
#[must_use]
pub struct Step(pub(super) StepEnd);

impl Step {
    /// It has. That is recorded before the next step begins.
    pub fn done() -> Self {
        Self(StepEnd::Done(Value::Null))
    }

    /// The same, with a result for [`Operation::result`](crate::Operation::result). Whoever can read the primary can read it.
    pub fn done_with(result: impl Serialize) -> anyhow::Result<Self> {
        Ok(Self(StepEnd::Done(serde_json::to_value(result)?)))
    }

    /// It has not, and is called again in the next pass, after `delay` at the latest. The reason shows in the status.
    pub fn again_after(delay: Duration, reason: impl Into<String>) -> Self {
        Self(StepEnd::Again { delay, reason: reason.into() })
    }
}

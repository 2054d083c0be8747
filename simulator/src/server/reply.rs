//! Answers.

use serde_json::{Value, json};

use super::{address::Address, object::Object};

/// An HTTP answer.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Reply {
    pub code: u16,
    pub body: String,
    /// Whether the admission policy took something off the object.
    pub(crate) was_stripped: bool,
}

/// A request that the model has no answer to. It fails the run.
#[derive(Debug)]
pub struct Unmodelled(pub String);

pub(super) enum Failure {
    Refused(Reply),
    Unmodelled(String),
}

pub(super) type Outcome = Result<Reply, Failure>;

impl Reply {
    pub(super) fn text(code: u16, body: String) -> Self {
        Self { code, body, was_stripped: false }
    }

    pub(super) fn json(code: u16, body: &Value) -> Self {
        Self::text(code, body.to_string())
    }

    pub(super) fn object(code: u16, object: &Object) -> Self {
        Self::text(code, object.text().into())
    }

    pub(crate) fn status(code: u16, reason: &str, message: &str, details: &Value) -> Self {
        let status = json!({
            "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
            "code": code, "reason": reason, "message": message, "details": details,
        });
        Self::json(code, &status)
    }

    pub(crate) fn expired() -> Self {
        Self::status(410, "Expired", "too old resource version", &json!({}))
    }

    /// The same as a line of a watch.
    pub fn as_event(&self) -> String {
        format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", self.body)
    }
}

impl Failure {
    pub fn into_reply(self) -> Result<Reply, Unmodelled> {
        match self {
            Self::Refused(reply) => Ok(reply),
            Self::Unmodelled(what) => Err(Unmodelled(what)),
        }
    }
}

pub(super) fn refusal(code: u16, reason: &str, address: &Address, why: &str) -> Failure {
    let details = json!({"name": address.name, "kind": address.kind.plural()});
    Failure::Refused(Reply::status(code, reason, &format!("{address}: {why}"), &details))
}

pub(super) fn not_found(address: &Address) -> Failure {
    refusal(404, "NotFound", address, "not found")
}

pub(super) fn conflict(address: &Address, why: &str) -> Failure {
    refusal(409, "Conflict", address, why)
}

pub(super) fn invalid(address: &Address, field: &str, why: &str) -> Failure {
    let details = json!({"name": address.name, "causes": [{"field": field}]});
    Failure::Refused(Reply::status(422, "Invalid", &format!("{address} is invalid: {field}: {why}"), &details))
}

pub(super) fn expired() -> Failure {
    Failure::Refused(Reply::expired())
}

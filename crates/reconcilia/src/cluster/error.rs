//! What can go wrong with a request.

use serde::Deserialize;

use crate::{
    failure::{CURE_FOR_DENIAL, is_denial},
    object::{Address, Kind},
};

/// A failed request. It reads as `cannot list configmaps in team-a: …`.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub(crate) struct ApiError {
    pub action: String,
    pub cause: Cause,
}

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum Cause {
    /// The server said that this very object does not exist.
    #[error("it does not exist")]
    NotFound,
    /// A 404 that names no object: the kind, its version or the subresource is not served.
    #[error("the server does not serve it; is its CRD installed?")]
    NotServed,
    #[error("{}", .0.message)]
    Refused(Box<Refusal>),
    /// A write that ends so may have happened.
    #[error("no answer: {0}")]
    Unanswered(String),
    #[error("the server closed its connection before it took the request up")]
    TurnedAway,
    #[error("{0}")]
    NotSent(String),
    /// The server has accepted the write, but not kept what it was for.
    #[error("{0}")]
    Stripped(String),
}

#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub code: u16,
    pub message: String,
    /// The fields that validation names, as in `spec.ports[1].name`.
    invalid_fields: Vec<String>,
    has_reason: bool,
    is_over_quota: bool,
}

impl ApiError {
    pub fn gone(address: &Address) -> Self {
        Self { action: format!("patch {address}"), cause: Cause::NotFound }
    }

    fn refusal(&self) -> Option<&Refusal> {
        if let Cause::Refused(refusal) = &self.cause { Some(refusal) } else { None }
    }

    pub fn code(&self) -> Option<u16> {
        self.refusal().map(|refusal| refusal.code)
    }

    /// Whether the object is not as the request assumed: changed, replaced, present or absent.
    pub fn is_outdated(&self) -> bool {
        matches!(self.cause, Cause::NotFound) || self.code() == Some(409)
    }

    pub fn is_not_served(&self) -> bool {
        matches!(self.cause, Cause::NotServed)
    }

    /// Whether the server has judged the write, so that it would answer the same again.
    pub fn is_final(&self) -> bool {
        matches!(self.code(), Some(400 | 403 | 413 | 422))
    }

    /// The fields for which validation has refused a write. A policy's refusal names none.
    pub fn invalid_fields(&self) -> &[String] {
        self.refusal().map_or(&[], |refusal| &refusal.invalid_fields)
    }

    /// Whether it is a 500 without a reason. An apply that cannot be merged, as with a repeated key, gets that.
    pub fn is_unexplained(&self) -> bool {
        self.refusal().is_some_and(|refusal| refusal.code == 500 && !refusal.has_reason)
    }

    pub fn is_over_quota(&self) -> bool {
        self.refusal().is_some_and(|refusal| refusal.is_over_quota)
    }

    /// Whether a write that failed so may have happened all the same.
    pub fn may_have_happened(&self) -> bool {
        matches!(self.cause, Cause::Unanswered(_)) || matches!(self.code(), Some(500..))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    message: String,
    reason: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    kind: String,
    causes: Vec<Field>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Field {
    field: String,
}

impl Cause {
    pub(super) fn is_denial(&self) -> bool {
        matches!(self, Self::Refused(refusal) if is_denial(refusal.code, &refusal.message))
    }

    /// For a request under the operator's own account.
    pub(super) fn with_cure(mut self) -> Self {
        if let Self::Refused(refusal) = &mut self
            && is_denial(refusal.code, &refusal.message)
        {
            refusal.message.extend([" ", CURE_FOR_DENIAL]);
        }
        self
    }

    /// Reads a refusal. `code` is the HTTP status, or `None` for an error inside a watch.
    pub(super) fn read(code: Option<u16>, body: &[u8], kind: Option<&Kind>, name: Option<&str>) -> Self {
        let status: Status = serde_json::from_slice(body).unwrap_or_default();
        let (code, details) = (code.unwrap_or(status.code), &status.details);
        if code == 404 && details.name.is_empty() {
            return Self::NotServed;
        }
        let missing_namespace = details.kind == "namespaces" && kind.is_some_and(Kind::is_namespaced);
        if code == 404 && Some(&*details.name) == name && !missing_namespace {
            return Self::NotFound;
        }
        let fields = details.causes.iter().map(|cause| cause.field.clone()).filter(|field| !field.is_empty());
        let fields: Vec<_> = fields.collect();
        // Only these words tell a quota's 403 from a policy's, and reading quotas would take a permission.
        let is_over_quota = code == 403 && status.message.contains("\" is forbidden: exceeded quota: ");
        // Validation and admission quote the values that they refuse.
        let quotes_nothing = matches!(code, 404 | 409 | 410) || is_over_quota || is_denial(code, &status.message);
        let message = if kind.is_some_and(Kind::is_secret) && !quotes_nothing {
            let place = if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
            format!("the server answered {code} {}{place}; its words are withheld for a Secret", status.reason)
        } else if status.message.is_empty() {
            format!("the server answered {code}")
        } else {
            status.message
        };
        let invalid_fields = if code == 422 { fields } else { Vec::new() };
        let has_reason = !status.reason.is_empty();
        Self::Refused(Box::new(Refusal { code, message, invalid_fields, has_reason, is_over_quota }))
    }

    pub(super) fn unanswered(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Unanswered(anyhow::Error::new(error).root_cause().to_string())
    }

    /// serde's own message may quote the body.
    pub(super) fn garbled(error: &serde_json::Error) -> Self {
        Self::Unanswered(format!("the answer is not the expected JSON at column {}", error.column()))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{ConfigMap, Secret};

    use super::*;

    fn read<K: crate::object::KubeObject>(code: u16, body: &str) -> Cause {
        Cause::read(Some(code), body.as_bytes(), Some(&Kind::of::<K>()), Some("a"))
    }

    #[test]
    fn only_a_404_that_names_the_object_means_that_it_is_gone() {
        assert!(matches!(read::<ConfigMap>(404, r#"{"details":{"name":"a","kind":"configmaps"}}"#), Cause::NotFound));
        assert!(matches!(read::<ConfigMap>(404, "404 page not found"), Cause::NotServed));
        assert!(matches!(read::<ConfigMap>(404, r#"{"details":{}}"#), Cause::NotServed));
        let namespace = read::<ConfigMap>(404, r#"{"details":{"name":"a","kind":"namespaces"}}"#);
        assert!(matches!(namespace, Cause::Refused(_)));
    }

    #[test]
    fn a_refused_secret_is_described_by_its_fields_alone() {
        let body = r#"{"reason":"Invalid","message":"bad hunter2","details":{"causes":[{"field":"data[k]"}]}}"#;
        let text = read::<Secret>(422, body).to_string();
        assert!(text.contains("data[k]") && !text.contains("hunter2"), "{text}");
    }

    #[test]
    fn a_policys_refusal_names_no_invalid_field() {
        let fields =
            |body| ApiError { action: String::new(), cause: read::<ConfigMap>(422, body) }.invalid_fields().len();
        assert_eq!(fields(r#"{"details":{"causes":[{"message":"field is immutable"}]}}"#), 0);
        assert_eq!(fields(r#"{"details":{"causes":[{"field":"data"}]}}"#), 1);
    }
}

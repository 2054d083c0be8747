//! What can go wrong with a request.

use serde::Deserialize;

use crate::object::Kind;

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
    #[error("{message}")]
    Refused { code: u16, message: String, immutable: bool },
    /// A write that ends so may have happened.
    #[error("no answer: {0}")]
    Unanswered(String),
    #[error("{0}")]
    NotSent(String),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self.cause {
            Cause::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether the object is not as the request assumed: changed, replaced, present or absent.
    pub fn is_outdated(&self) -> bool {
        matches!(self.cause, Cause::NotFound | Cause::Refused { code: 409, .. })
    }

    pub fn is_not_served(&self) -> bool {
        matches!(self.cause, Cause::NotServed)
    }

    /// Whether the only thing wrong with a write is that it changes an immutable field.
    pub fn is_immutable(&self) -> bool {
        matches!(self.cause, Cause::Refused { immutable: true, .. })
    }

    /// Whether a write that failed so may have happened all the same.
    pub fn may_have_happened(&self) -> bool {
        matches!(self.cause, Cause::Unanswered(_) | Cause::Refused { code: 500.., .. })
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
    message: String,
}

/// The server has no code for an immutable field, only these phrases.
const IMMUTABLE: [&str; 4] = ["immutable", "cannot change", "may not change", "updates to statefulset spec for fields"];

/// Whether a refusal is RBAC's. Quotas, admission and terminating namespaces answer 403 too.
pub(super) fn is_denial(code: u16, message: &str) -> bool {
    code == 403 && message.contains("is forbidden: User \"")
}

impl Cause {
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
        let is_immutable = |cause: &Field| IMMUTABLE.iter().any(|phrase| cause.message.contains(phrase));
        let immutable = code == 422 && !details.causes.is_empty() && details.causes.iter().all(is_immutable);
        // Validation and admission quote the values that they refuse.
        let quotes_nothing = matches!(code, 404 | 409 | 410) || is_denial(code, &status.message);
        let message = if kind.is_some_and(Kind::is_secret) && !quotes_nothing {
            let fields: Vec<_> = details.causes.iter().map(|cause| &*cause.field).filter(|f| !f.is_empty()).collect();
            let place = if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
            let note = if immutable { "the field is immutable" } else { "its words are withheld for a Secret" };
            format!("the server answered {code} {}{place}; {note}", status.reason)
        } else if status.message.is_empty() {
            format!("the server answered {code}")
        } else {
            status.message
        };
        Self::Refused { code, message, immutable }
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
        assert!(matches!(namespace, Cause::Refused { .. }));
    }

    #[test]
    fn a_refused_secret_is_described_by_its_fields_alone() {
        let body = r#"{"reason":"Invalid","message":"bad hunter2","details":{"causes":[{"field":"data[k]"}]}}"#;
        let text = read::<Secret>(422, body).to_string();
        assert!(text.contains("data[k]") && !text.contains("hunter2"), "{text}");
    }

    #[test]
    fn a_second_mistake_beside_an_immutable_field_is_not_immutability() {
        let body = r#"{"details":{"causes":[{"message":"field is immutable"},{"message":"Required value"}]}}"#;
        assert!(matches!(read::<ConfigMap>(422, body), Cause::Refused { immutable: false, .. }));
    }
}

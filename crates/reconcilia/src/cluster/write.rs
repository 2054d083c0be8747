//! Writes to one object.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    client::{Call, Client, JSON, parse},
    error::{ApiError, Cause},
    permit::Permit,
    warnings,
};
use crate::{
    object::{Key, Kind, Object, escape},
    plan::Propagation,
};

#[derive(Clone, Copy)]
pub(crate) enum Write<'a> {
    Create(&'a Value),
    /// Server-side apply, forced.
    Apply(&'a Value),
    Merge(&'a Value),
    MergeStatus(&'a Value),
    /// Sets the status to the body's, nulls included, under the body's resourceVersion.
    SetStatus(&'a Value),
    Delete {
        uid: &'a str,
        version: Option<&'a str>,
        propagation: Propagation,
    },
}

/// In whose name a write is sent.
#[derive(Clone, Copy)]
pub(crate) struct Sender<'a> {
    pub manager: &'a str,
    /// The ServiceAccount that is impersonated, if any is.
    pub account: Option<&'a Key>,
}

/// The operator itself, under this field manager.
impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Sender<'a> {
    fn from(manager: &'a T) -> Self {
        Self { manager: manager.as_ref(), account: None }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    Live(&'a Permit),
    DryRun,
}

pub(crate) enum Answer {
    Stored(Arc<Object>),
    /// The object with this uid no longer exists.
    Removed(Box<str>),
}

/// An answer, and what came with it.
pub(crate) struct Written {
    pub answer: Answer,
    pub is_created: bool,
    pub warnings: Vec<String>,
}

impl Answer {
    pub fn stored(self) -> Option<Arc<Object>> {
        match self {
            Self::Stored(object) => Some(object),
            Self::Removed(_) => None,
        }
    }
}

impl Write<'_> {
    /// The resourceVersion that the write depends on.
    pub fn base(&self) -> Option<&str> {
        match self {
            Self::Create(_) => None,
            Self::Apply(body) | Self::Merge(body) | Self::MergeStatus(body) | Self::SetStatus(body) => {
                body["metadata"]["resourceVersion"].as_str()
            }
            Self::Delete { version, .. } => *version,
        }
    }

    fn verb(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Apply(_) | Self::Merge(_) => "patch",
            Self::MergeStatus(_) | Self::SetStatus(_) => "patch the status of",
            Self::Delete { .. } => "delete",
        }
    }
}

/// Sends a write once. It is never repeated unless the server said that it did nothing.
pub(super) async fn send(
    client: &Client,
    mode: Mode<'_>,
    kind: &Kind,
    key: &Key,
    sender: Sender<'_>,
    write: Write<'_>,
) -> Result<Written, ApiError> {
    let action = || format!("{} {kind} {key}", write.verb());
    let answer = try_send(client, mode, kind, key, sender, write).await;
    // What a tenant may not do is no trouble of the operator's.
    if sender.account.is_none() {
        client.denials.note(write.verb(), kind, key.namespace(), answer.as_ref().err());
    }
    answer.map_err(|cause| ApiError { action: action(), cause })
}

async fn try_send(
    client: &Client,
    mode: Mode<'_>,
    kind: &Kind,
    key: &Key,
    Sender { manager, account }: Sender<'_>,
    write: Write<'_>,
) -> Result<Written, Cause> {
    const MERGE: &str = "application/merge-patch+json";
    key.check().map_err(Cause::NotSent)?;
    let permit = match mode {
        Mode::Live(permit) => Some(permit),
        Mode::DryRun => None,
    };
    let dry_run = permit.is_none();
    let query =
        format!("fieldManager={}{}", escape(manager), if dry_run { "&dryRun=All&fieldValidation=Strict" } else { "" });
    let path = kind.path(key.namespace(), (!matches!(write, Write::Create(_))).then(|| key.name()));
    let made_body;
    let (method, url, content_type, body) = match write {
        // An unknown field would be dropped, and then look like drift for ever.
        Write::Create(body) => (Method::POST, format!("{path}?{query}&fieldValidation=Strict"), JSON, body),
        Write::Apply(body) => {
            (Method::PATCH, format!("{path}?{query}&force=true"), "application/apply-patch+yaml", body)
        }
        Write::Merge(body) => (Method::PATCH, format!("{path}?{query}"), MERGE, body),
        Write::MergeStatus(body) => (Method::PATCH, format!("{path}/status?{query}"), MERGE, body),
        Write::SetStatus(body) => {
            made_body = json!([
                {"op": "replace", "path": "/metadata/resourceVersion", "value": write.base()},
                {"op": "add", "path": "/status", "value": body["status"]},
            ]);
            (Method::PATCH, format!("{path}/status?{query}"), "application/json-patch+json", &made_body)
        }
        Write::Delete { uid, version, propagation } => {
            made_body = json!({
                "preconditions": {"uid": uid, "resourceVersion": version},
                "propagationPolicy": propagation,
                "dryRun": dry_run.then_some(["All"]),
            });
            (Method::DELETE, path, JSON, &made_body)
        }
    };
    let body = serde_json::to_string(body).map_err(|error| Cause::NotSent(error.to_string()))?;
    let body = if matches!(write, Write::Apply(_)) { safe_for_yaml(body) } else { body };
    let call =
        Call { method, content_type, body: body.into(), permit, account, ..Call::get(url, Some(kind), Some(key)) };
    let reply = match (client.fetch(&call).await, write) {
        (Err(Cause::NotFound), Write::Delete { uid, .. }) => {
            return Ok(Written { answer: Answer::Removed(uid.into()), is_created: false, warnings: Vec::new() });
        }
        (reply, _) => reply?,
    };
    let mut warnings = warnings::read(reply.headers());
    if kind.is_secret() && !warnings.is_empty() {
        warnings = vec![format!("there is a warning about {kind} {key}; its words are withheld for a Secret")];
    }
    let answer = read_answer(reply.body(), write)?;
    Ok(Written { answer, is_created: reply.status() == StatusCode::CREATED, warnings })
}

fn read_answer(body: &[u8], write: Write) -> Result<Answer, Cause> {
    let Write::Delete { uid, .. } = write else {
        let object = Arc::new(parse(body)?.packed_if_large());
        return Ok(if object.is_final() { Answer::Removed(object.uid.clone()) } else { Answer::Stored(object) });
    };
    let object = if is_status(body) { None } else { Some(Arc::new(parse(body)?)) };
    let terminating = object.filter(|object| object.deleting && !object.is_final());
    Ok(terminating.map_or_else(|| Answer::Removed(uid.into()), Answer::Stored))
}

fn is_status(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Status {
        status: String,
    }
    serde_json::from_slice::<Status>(body).is_ok_and(|answer| answer.status == "Success")
}

/// The server reads an apply as YAML, which refuses or folds some characters that JSON leaves bare.
fn safe_for_yaml(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                safe.push_str(&format!("\\u{:04x}", u32::from(character)));
            }
            _ => safe.push(character),
        }
    }
    safe
}

//! Keeps the values of Secrets out of messages. The server quotes what it refuses, which may have come from one.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{failure::Failure, object::Kind};

/// The values that have passed through one job, in base64. No other lock is taken under this one.
#[derive(Default)]
pub(crate) struct Secrets(Mutex<BTreeSet<String>>);

impl Secrets {
    /// Takes note of an object's values, if it is a Secret.
    pub fn note(&self, kind: &Kind, object: impl FnOnce() -> Value) {
        if kind.is_secret() {
            let object = object();
            let values = object["data"].as_object().into_iter().flatten().filter_map(|(_, value)| value.as_str());
            self.0.lock().extend(values.map(str::to_owned));
        }
    }

    /// A failure as it may be shown.
    pub fn scrub_failure(&self, failure: Failure) -> Failure {
        Failure { message: self.scrub(failure.message), ..failure }
    }

    pub fn scrub_value(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.scrub(std::mem::take(text)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub_value(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.scrub_value(field)),
            _ => {}
        }
    }

    pub fn scrub(&self, mut message: String) -> String {
        for encoded in self.0.lock().iter() {
            let plain =
                STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let quoted = plain.trim().escape_debug().to_string();
            // Striking a shorter value would garble the message, and so give the value away.
            for form in [encoded, plain.trim(), &quoted].into_iter().filter(|_| plain.trim().len() >= 4) {
                message = message.replace(form, "[secret]");
            }
        }
        message
    }
}

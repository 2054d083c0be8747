//! What the tests share. Helpers panic, so that a test reads as a story.

pub mod abroad;
mod fixture;
mod installed;
mod journal;
mod kept;
mod objects;
mod policies;
mod queries;
pub mod texts;
pub mod tls;
mod webhook;
mod widgets;
mod world;

pub use std::{sync::Arc, time::Duration};

pub use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
pub use reconcilia::{Kind, Options, prelude::*};
pub use reconcilia_test::{Fault, Kubelet, PodFate, Process, Running};
pub use serde_json::{Value, json};

pub use self::{
    installed::*, journal::Journal, kept::*, objects::*, policies::*, queries::*, webhook::Webhook, widgets::*,
    world::*,
};

pub const MS: Duration = Duration::from_millis(1);

pub async fn until<F: Future<Output = bool>>(what: &str, condition: impl Fn() -> F) {
    reconcilia_test::eventually(what, async || Ok(condition().await)).await.unwrap();
}

/// Whether an operator asks about its own teardown bindings, which it does across namespaces.
pub fn is_about_access(request: &reconcilia_test::Request) -> bool {
    request.resource == "selfsubjectaccessreviews" || request.resource == "rolebindings" && !request.is_write()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

//! Answers an AdmissionReview or a ConversionReview.

use std::sync::Arc;

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{
    admission::{Admission, Request, Verdict},
    versions::Versions,
};
use crate::{
    failure::{Failure, shorten},
    object::DecodeError,
};

/// A review with its response.
pub(super) struct Answer {
    pub body: String,
    /// The code that the user gets, if it is not 200.
    pub refusal: Option<u16>,
}

#[derive(Deserialize)]
struct Review<T> {
    request: T,
}

#[derive(Deserialize)]
struct Id {
    uid: String,
}

/// What is to be answered if the work on a review does not end well.
#[derive(Clone)]
pub(super) struct Fallback {
    uid: String,
    admission: Option<Admission>,
}

impl Fallback {
    /// It fails if `body` is no review.
    pub fn new(body: &[u8], admission: Option<&Admission>) -> serde_json::Result<Self> {
        let review: Review<Id> = serde_json::from_slice(body)?;
        Ok(Self { uid: review.request.uid, admission: admission.cloned() })
    }

    /// The answer, and what the log may say of it.
    pub fn refuse(&self, error: &anyhow::Error) -> (Answer, String) {
        let message = shorten(&Failure::of(error).message, 1000);
        let Some(admission) = &self.admission else {
            let response = json!({"uid": self.uid, "result": {"status": "Failure", "message": message}});
            return (Answer { body: conversion_review(response), refusal: Some(500) }, message);
        };
        let response = json!({"uid": self.uid, "allowed": false, "status": {"code": 500, "message": message}});
        let logged = if admission.kind.is_secret() { "the words are withheld for a Secret".into() } else { message };
        (admission_review(response), logged)
    }
}

fn admission_review(response: Value) -> Answer {
    let refusal = response["status"]["code"].as_u64().and_then(|code| code.try_into().ok());
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    Answer { body: review.to_string(), refusal }
}

fn conversion_review(response: impl Serialize) -> String {
    let response = serde_json::to_string(&response).unwrap_or_default();
    format!(r#"{{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview","response":{response}}}"#)
}

pub(super) async fn admit(admission: &Admission, body: &[u8], client: kube::Client) -> anyhow::Result<Answer> {
    let Review::<Request> { request } = serde_json::from_slice(body).context("the review is malformed")?;
    let (uid, object) = (request.uid.clone(), request.object.clone());
    let Verdict { refusals, warnings, patched } = match (admission.judge)(request, client).await {
        Ok(verdict) => verdict,
        // That is the user's mistake, and not ours.
        Err(error) => error.downcast::<DecodeError>().map(|it| Verdict::allow().refuse(&it.field, it.cause))?,
    };
    let mut response = json!({"uid": uid, "allowed": refusals.is_empty(), "warnings": warnings});
    if !refusals.is_empty() {
        let message = Vec::from_iter(refusals.iter().map(|(field, why)| format!("{field}: {why}"))).join("; ");
        let cause = |(field, why)| json!({"reason": "FieldValueInvalid", "field": field, "message": why});
        let details = json!({
            "group": admission.kind.group(), "kind": admission.kind.name(), "name": object["metadata"]["name"],
            "causes": Vec::from_iter(refusals.into_iter().map(cause)),
        });
        response["status"] = json!({"code": 422, "reason": "Invalid", "message": message, "details": details});
    }
    if let Some(patch) = patched.map(|patched| json_patch::diff(&object, &patched)).filter(|patch| !patch.is_empty()) {
        (response["patchType"], response["patch"]) =
            (json!("JSONPatch"), json!(STANDARD.encode(json!(patch).to_string())));
    }
    Ok(admission_review(response))
}

/// The objects are parsed one at a time, since a parsed one can take many times the memory of its text.
pub(super) fn convert(kinds: &[Arc<Versions>], body: &[u8]) -> anyhow::Result<Answer> {
    #[derive(Deserialize)]
    struct Request<'a> {
        uid: &'a str,
        #[serde(rename = "desiredAPIVersion")]
        desired: &'a str,
        objects: Vec<&'a RawValue>,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Response<'a> {
        uid: &'a str,
        result: Value,
        converted_objects: Vec<Box<RawValue>>,
    }
    /// etcd takes half of this.
    const LARGEST_OBJECT: usize = 3 << 20;

    let Review::<Request> { request } = serde_json::from_slice(body).context("the review is malformed")?;
    let convert = |text: &&RawValue| {
        anyhow::ensure!(text.get().len() <= LARGEST_OBJECT, "an object has more than 3 MiB");
        Ok(to_raw_value(&convert_one(kinds, serde_json::from_str(text.get())?, request.desired)?)?)
    };
    let converted_objects = request.objects.iter().map(convert).collect::<anyhow::Result<_>>()?;
    let response = Response { uid: request.uid, result: json!({"status": "Success"}), converted_objects };
    Ok(Answer { body: conversion_review(response), refusal: None })
}

pub(super) fn convert_one(kinds: &[Arc<Versions>], object: Value, api_version: &str) -> anyhow::Result<Value> {
    let versions = kinds.iter().find(|versions| versions.converter.is_for(&object));
    let versions =
        versions.with_context(|| format!("no conversion is for {} of {}", object["kind"], object["apiVersion"]))?;
    versions.converter.convert(object, api_version)
}

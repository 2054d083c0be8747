//! What a list or a watch selects, and how it shows that.

use std::{collections::BTreeMap, rc::Rc};

use serde_json::{Value, json};

use super::{
    address::{Address, Kind},
    object::Object,
    reply::Reply,
    store::Commit,
};
use crate::time::{Millis, SECOND};

/// The parameters of a list or a watch.
#[derive(Debug, Clone)]
pub struct Query {
    pub(crate) kind: Kind,
    namespace: String,
    name: Option<String>,
    labels: Vec<Requirement>,
    is_metadata_only: bool,
    pub(super) limit: usize,
    /// For a later page, the revision of the first and the last address that was sent.
    pub(super) resume: Option<(u64, Option<Address>)>,
    /// The revision that a watch begins after.
    pub from: u64,
    pub(crate) timeout: Millis,
}

#[derive(Debug, Clone)]
struct Requirement {
    key: String,
    /// Without one, the label need only exist.
    value: Option<String>,
    is_negated: bool,
}

impl Requirement {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains(['(', ' ', '+', '<', '>']) || text.contains("==") {
            return Err(format!("the selector {text}"));
        }
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.into())));
        Ok(Self { key: key.trim_matches('!').into(), value, is_negated: key.contains('!') })
    }

    fn matches(&self, object: &Object) -> bool {
        let label = object.label(&self.key);
        label.is_some_and(|label| self.value.as_ref().is_none_or(|value| value == label)) != self.is_negated
    }
}

impl Query {
    /// Takes the parameters that it understands out of `parameters`.
    pub(super) fn parse(of: &Address, parameters: &mut BTreeMap<String, String>, accept: &str) -> Result<Self, String> {
        let mut number = |name: &str| {
            parameters.remove(name).map(|text| text.parse::<u64>().or(Err(format!("{name}={text}")))).transpose()
        };
        let (limit, from, timeout) = (number("limit")?, number("resourceVersion")?, number("timeoutSeconds")?);
        let (labels, fields) = (parameters.remove("labelSelector"), parameters.remove("fieldSelector"));
        let name = fields.map(|fields| fields.strip_prefix("metadata.name=").map(str::to_owned).ok_or(fields.clone()));
        let resume = parameters.remove("continue").map(|token| read_token(of.kind, &token).ok_or(token));
        parameters.remove("allowWatchBookmarks");
        Ok(Self {
            kind: of.kind,
            namespace: of.namespace.clone(),
            name: name.transpose()?,
            labels: labels.iter().flat_map(|it| it.split(',')).map(Requirement::parse).collect::<Result<_, _>>()?,
            is_metadata_only: accept.contains("as=PartialObjectMetadata"),
            limit: limit.map_or(usize::MAX, |limit| limit as usize),
            resume: resume.transpose()?,
            from: from.unwrap_or_default(),
            timeout: timeout.unwrap_or(1800) * SECOND,
        })
    }

    pub(super) fn matches(&self, object: &Object) -> bool {
        let Address { kind, namespace, name } = &object.address;
        *kind == self.kind
            && (self.namespace.is_empty() || *namespace == self.namespace)
            && self.name.as_ref().is_none_or(|wanted| wanted == name)
            && self.labels.iter().all(|requirement| requirement.matches(object))
    }

    fn show(&self, object: &Object) -> String {
        if self.is_metadata_only {
            json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object.meta()})
                .to_string()
        } else {
            object.text().into()
        }
    }

    pub(super) fn page(&self, revision: u64, objects: &[&Rc<Object>], has_more: bool) -> Reply {
        let mut metadata = json!({"resourceVersion": revision.to_string()});
        if let Some(last) = objects.last().filter(|_| has_more) {
            metadata["continue"] = json!(format!("{revision}_{}_{}", last.address.namespace, last.address.name));
        }
        let items: Vec<_> = objects.iter().map(|object| self.show(object)).collect();
        Reply::text(200, format!(r#"{{"metadata":{metadata},"items":[{}]}}"#, items.join(",")))
    }

    /// The line that a watch sends for a commit, if any. An object that leaves the selector is reported as deleted,
    /// with its state from before and the version from after.
    pub fn event(&self, commit: &Commit) -> Option<String> {
        let selected = |object: &Option<Rc<Object>>| object.clone().filter(|object| self.matches(object));
        let (name, object) = match (selected(&commit.before), selected(&commit.after)) {
            (None, None) => return None,
            (None, Some(after)) => ("ADDED", self.show(&after)),
            (Some(_), Some(after)) => ("MODIFIED", self.show(&after)),
            (Some(before), None) => {
                let mut last = before.value.clone();
                last["metadata"]["resourceVersion"] = json!(commit.revision.to_string());
                ("DELETED", self.show(&Object::new(&commit.address, last)))
            }
        };
        Some(format!("{{\"type\":\"{name}\",\"object\":{object}}}\n"))
    }

    pub(crate) fn selects_by(&self, label: &str) -> bool {
        self.labels.iter().any(|requirement| requirement.key == label)
    }

    /// The line that says that everything up to `revision` has been sent.
    pub fn bookmark(&self, revision: u64) -> String {
        let object: Value = json!({
            "apiVersion": self.kind.api_version(),
            "kind": format!("{:?}", self.kind),
            "metadata": {"resourceVersion": revision.to_string()},
        });
        format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n")
    }
}

fn read_token(kind: Kind, token: &str) -> Option<(u64, Option<Address>)> {
    let [revision, namespace, name] = token.split('_').collect::<Vec<_>>()[..] else { return None };
    Some((revision.parse().ok()?, Some(Address::new(kind, namespace, name))))
}

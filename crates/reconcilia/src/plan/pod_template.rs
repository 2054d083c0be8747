//! What is read from the Pod template of a workload, and what is added to it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::anyhow;
use serde_json::{Value, json};

use super::desired::FIRST_UID;
use crate::{
    failure::Retry,
    json::{digest_of, items, map_at},
    object::{Key, Kind, Meta},
};

/// On a Pod: the operator that watches it. The instance is left out, since a change of the template restarts the Pods.
pub(crate) const PODS_OF: &str = "reconcilia.dev/pods-of";
/// On a Pod: the primary that it triggers.
pub(crate) const PRIMARY: &str = "reconcilia.dev/primary";
/// On a Pod: the revision of each ConfigMap and Secret that it was made for.
const INPUTS: &str = "reconcilia.dev/inputs";

const TEMPLATES: [&str; 2] = ["/spec/template", "/spec/jobTemplate/spec/template"];

fn template_of(workload: &mut Value) -> anyhow::Result<&mut Value> {
    let pointer = TEMPLATES.into_iter().find(|pointer| workload.pointer(pointer).is_some_and(Value::is_object));
    pointer.and_then(|it| workload.pointer_mut(it)).ok_or_else(|| Retry::never(anyhow!("it has no Pod template")))
}

/// The kind and the key of the primary that a Pod names.
pub(crate) fn named_primary(pod: &Meta) -> Option<(&str, Key)> {
    pod.annotation(PRIMARY)?.split_once(' ').map(|(kind, key)| (kind, Key::parse(key)))
}

/// The value of [`PRIMARY`].
pub(crate) fn primary_reference(kind: &Kind, key: &Key) -> String {
    format!("{} {key}", kind.qualified())
}

pub(crate) fn label_pods(workload: &mut Value, operator: &str, primary: String) -> anyhow::Result<()> {
    let metadata = map_at(template_of(workload)?, "metadata");
    map_at(metadata, "labels")[PODS_OF] = json!(operator);
    map_at(metadata, "annotations")[PRIMARY] = json!(primary);
    Ok(())
}

/// A ConfigMap or a Secret that a Pod names.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Input {
    pub kind: &'static str,
    pub name: String,
}

fn inputs(pod: &Value) -> BTreeSet<Input> {
    let mut found = BTreeSet::new();
    let mut note = |kind, name: &Value| found.extend(name.as_str().map(|name| Input { kind, name: name.into() }));
    for volume in items(&pod["volumes"]) {
        note("Secret", &volume["secret"]["secretName"]);
        for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
            note("ConfigMap", &source["configMap"]["name"]);
            note("Secret", &source["secret"]["name"]);
        }
    }
    for container in items(&pod["initContainers"]).iter().chain(items(&pod["containers"])) {
        for variable in items(&container["env"]) {
            note("ConfigMap", &variable["valueFrom"]["configMapKeyRef"]["name"]);
            note("Secret", &variable["valueFrom"]["secretKeyRef"]["name"]);
        }
        for source in items(&container["envFrom"]) {
            note("ConfigMap", &source["configMapRef"]["name"]);
            note("Secret", &source["secretRef"]["name"]);
        }
    }
    found
}

/// A text that changes with the content of an input, and not with its metadata.
///
/// A Secret's is keyed with its uid, which takes the same right to read as its values. But our labels show the uid of
/// the primary, so if that is the Secret, its version has to do.
pub(crate) fn revision(input: &Input, object: &Value, primary_uid: &str) -> String {
    let metadata = &object["metadata"];
    let content = match input.kind {
        "ConfigMap" => json!([object["data"], object["binaryData"]]),
        _ if metadata["uid"] == primary_uid => metadata["resourceVersion"].clone(),
        _ => json!([metadata["annotations"].get(FIRST_UID).unwrap_or(&metadata["uid"]), object["data"]]),
    };
    digest_of(content)[..16].into()
}

/// Writes the revisions of the inputs into the template. One that is not known keeps the revision that `live` has.
pub(crate) fn note_inputs(
    workload: &mut Value,
    live: &Value,
    mut revision: impl FnMut(&Input) -> Option<String>,
) -> anyhow::Result<()> {
    let noted = TEMPLATES.iter().find_map(|pointer| live.pointer(pointer)?["metadata"]["annotations"][INPUTS].as_str());
    let noted: BTreeMap<_, _> =
        noted.unwrap_or_default().split(',').filter_map(|entry| entry.split_once('=')).collect();
    let template = template_of(workload)?;
    let entry = |input: Input| {
        let name = format!("{}/{}", input.kind, input.name);
        let revision = revision(&input).or_else(|| noted.get(&*name).map(|&revision| revision.into()))?;
        Some(format!("{name}={revision}"))
    };
    let entries = Vec::from_iter(inputs(&template["spec"]).into_iter().filter_map(entry));
    if !entries.is_empty() {
        map_at(map_at(template, "metadata"), "annotations")[INPUTS] = json!(entries.join(","));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_name_an_input_is_found() {
        let name = |name: &str| json!({"name": name});
        let pod = json!({
            "volumes": [
                {"configMap": name("c1")}, {"secret": {"secretName": "s1"}},
                {"projected": {"sources": [{"configMap": name("c2")}, {"secret": name("s2")}]}},
            ],
            "initContainers": [{"envFrom": [{"configMapRef": name("c3")}, {"secretRef": name("s3")}]}],
            "containers": [{"env": [{"valueFrom": {"configMapKeyRef": name("c4")}}, {"valueFrom": {"secretKeyRef": name("s4")}}]}],
            "imagePullSecrets": [name("unread")],
        });
        let found = Vec::from_iter(inputs(&pod).into_iter().map(|input| format!("{}{}", &input.kind[..1], input.name)));
        assert_eq!(found, ["Cc1", "Cc2", "Cc3", "Cc4", "Ss1", "Ss2", "Ss3", "Ss4"]);
    }

    #[test]
    fn a_secrets_revision_cannot_be_worked_out_from_its_values() {
        let input = Input { kind: "Secret", name: "s".into() };
        let of = |uid: &str, version: &str, value: &str| {
            revision(
                &input,
                &json!({"metadata": {"uid": uid, "resourceVersion": version}, "data": {"k": value}}),
                "primary",
            )
        };
        assert_eq!(of("u", "1", "a"), of("u", "2", "a"));
        assert_ne!(of("u", "1", "a"), of("u", "2", "b"));
        assert_ne!(of("u", "1", "a"), of("v", "1", "a"));
        assert_eq!(of("primary", "1", "a"), of("primary", "1", "b"));
    }
}

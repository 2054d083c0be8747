//! A chart's values: their defaults, which come from the Deployment of `manifests`, and their schema.

use anyhow::Context;
use serde_json::{Value, json};

use crate::{json::items, operator::options::Options};

pub(super) struct Setting {
    name: &'static str,
    help: &'static str,
    default: Value,
    schema: Value,
}

pub(super) struct Image<'a> {
    repository: &'a str,
    pub tag: &'a str,
    digest: &'a str,
}

impl<'a> Image<'a> {
    pub fn parse(image: &'a str) -> Self {
        let (name, digest) = image.split_once('@').unwrap_or((image, ""));
        // A colon before the last slash is that of a registry's port.
        let (repository, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, ""));
        Self { repository, tag, digest }
    }
}

pub(super) fn values(deployment: &Value, options: &Options, fixed_user: bool) -> anyhow::Result<Vec<Setting>> {
    let pod = &deployment["spec"]["template"]["spec"];
    let container = items(&pod["containers"]).iter().find(|container| container["name"] == "operator");
    let container = container.context("a chart needs the Deployment's container to keep the name `operator`")?;
    let Image { repository, tag, digest } = Image::parse(container["image"].as_str().unwrap_or_default());
    let pull_policy = container["imagePullPolicy"].as_str().unwrap_or_default();

    let [text, switch, map] = ["string", "boolean", "object"].map(|name| json!({"type": name}));
    let list = |item: &Value| json!({"type": "array", "items": item});
    let texts = json!({"type": "object", "additionalProperties": text});
    let namespaces = list(&json!({"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}));
    let setting = |name, help, default, schema: &Value| Setting { name, help, default, schema: schema.clone() };
    let of_pod = |name, empty: Value, schema: &Value| {
        setting(name, "As in a Pod.", pod.get(name).cloned().unwrap_or(empty), schema)
    };
    let mut image = closed(json!({
        "repository": {"type": "string", "minLength": 1}, "tag": text, "digest": text,
        "pullPolicy": {"enum": ["", "Always", "IfNotPresent", "Never"]},
    }));
    image["required"] = json!(["repository"]);
    let amounts = json!({"type": "object", "additionalProperties": {"type": ["string", "number"]}});
    Ok(vec![
        setting(
            "image",
            "The operator's image. A digest wins over the tag.",
            json!({"repository": repository, "tag": tag, "digest": digest, "pullPolicy": pull_policy}),
            &image,
        ),
        setting(
            "replicaCount",
            "Without sharding, one replica works and the others stand by.",
            json!(deployment["spec"]["replicas"].as_u64().unwrap_or(1)),
            &json!({"type": "integer", "minimum": 0}),
        ),
        setting("sharding", "Whether the replicas share the work.", json!(options.shard), &switch),
        setting(
            "watchNamespaces",
            "Where the operator's kinds are watched. Empty means everywhere.",
            json!(options.watch_namespaces),
            &namespaces,
        ),
        setting(
            "targetNamespaces",
            "Where else it may make objects. Empty means anywhere that its code allows.",
            json!(options.target_namespaces),
            &namespaces,
        ),
        setting(
            "crds",
            "Whether this release installs and upgrades the CRDs. They outlive it in any case.",
            json!({"install": true}),
            &closed(json!({"install": switch})),
        ),
        setting(
            "monitoring",
            "Objects for the Prometheus Operator, and the labels by which it selects them. The alerts need the PodMonitor.",
            json!({"podMonitor": false, "prometheusRule": false, "labels": {}}),
            &closed(json!({"podMonitor": switch, "prometheusRule": switch, "labels": texts})),
        ),
        setting(
            "resources",
            "As in a container.",
            container.get("resources").cloned().unwrap_or(json!({})),
            &closed(json!({"requests": amounts, "limits": amounts, "claims": list(&map)})),
        ),
        setting(
            "fixedUser",
            "False leaves the user and group ids to the cluster, as OpenShift demands.",
            json!(fixed_user),
            &switch,
        ),
        setting(
            "extraArgs",
            "Further flags of `run`. Namespaces and sharding need RBAC, so use their values.",
            json!([]),
            &list(&text),
        ),
        setting("extraEnv", "Further variables, as in a container.", json!([]), &list(&map)),
        setting("podAnnotations", "Further annotations of the Pods.", json!({}), &texts),
        setting("podLabels", "Further labels of the Pods.", json!({}), &texts),
        of_pod("imagePullSecrets", json!([]), &list(&closed(json!({"name": text})))),
        of_pod("nodeSelector", json!({}), &texts),
        of_pod("tolerations", json!([]), &list(&map)),
        of_pod("affinity", json!({}), &map),
        of_pod("topologySpreadConstraints", json!([]), &list(&map)),
        of_pod("priorityClassName", json!(""), &text),
    ])
}

/// A key that is misspelt is refused.
fn closed(properties: Value) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

pub(super) fn defaults(values: &[Setting]) -> anyhow::Result<String> {
    let mut text =
        String::from("# The operator's command `chart` writes this file. Keep your own values in another.\n");
    for Setting { name, help, default, .. } in values {
        text += &format!("\n# {help}\n{}", serde_saphyr::to_string(&json!({*name: default}))?);
    }
    Ok(text)
}

pub(super) fn schema(values: &[Setting]) -> Value {
    // Helm passes these two to a chart that is another's dependency.
    let mut schema = closed(json!({"global": {"type": "object"}, "enabled": {"type": "boolean"}}));
    for setting in values {
        schema["properties"][setting.name] = setting.schema.clone();
        schema["properties"][setting.name]["description"] = json!(setting.help);
    }
    // A null removes a default, and the templates cannot do without these.
    schema["required"] = json!(["image", "replicaCount", "sharding", "crds", "monitoring", "fixedUser"]);
    schema
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registrys_port_is_no_tag() {
        let parts = |image| {
            let Image { repository, tag, digest } = Image::parse(image);
            [repository, tag, digest]
        };
        assert_eq!(parts("localhost:5000/a"), ["localhost:5000/a", "", ""]);
        assert_eq!(parts("localhost:5000/a:1.10@sha256:ab"), ["localhost:5000/a", "1.10", "sha256:ab"]);
        assert_eq!(parts("a@sha256:ab"), ["a", "", "sha256:ab"]);
    }
}

//! What webhooks and migration add to an operator's manifests.

use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{
    hooks::{Hook, Purpose},
    named::{SERVICE, configuration_kind, crd_kind, service_name},
    triggers::triggers,
    versions::Versions,
};
use crate::{
    object::{Kind, check_dns_label},
    operator::{
        extension::SERVING_PATH,
        manifests::{literal, role_with_binding},
        rbac::{rule, rule_by_name},
        site::Site,
    },
};

const PORT: &str = "webhooks";

pub(super) fn client_config(site: &Site, path: &str) -> Value {
    json!({"service": {"name": service_name(site), "namespace": site.namespace, "path": path, "port": 443}})
}

/// The rights to migrate. They reach across the cluster, since `storedVersions` speaks of every object.
pub(super) fn install_migration(site: &Site, versions: &[Arc<Versions>], manifests: &mut Vec<Value>) {
    let mut rules = Vec::new();
    for versions in versions {
        let name = [versions.stored.resource()];
        let mut status = rule_by_name(&crd_kind(), &["patch"], &name);
        status["resources"] = json!(["customresourcedefinitions/status"]);
        let crd = rule_by_name(&crd_kind(), &["get", "list", "patch", "watch"], &name);
        rules.extend([crd, status, rule(&versions.stored, &["get", "list", "patch"])]);
    }
    grant(site, "versions", None, rules, manifests);
}

/// The Secret comes last. `kubectl delete` then takes the right to make it again away first.
pub(super) fn install_webhooks(site: &Site, hooks: &[Hook], manifests: &mut Vec<Value>) -> anyhow::Result<()> {
    let (name, home) = (service_name(site), Some(&*site.namespace));
    check_dns_label("name for the webhooks' Service", &name).map_err(anyhow::Error::msg)?;
    ensure!(name.starts_with(char::is_alphabetic), "the Service {name} must have a name that starts with a letter");
    let named = |mut object: Value| {
        object["metadata"]["name"] = json!(name);
        object
    };
    let deployment =
        manifests.iter_mut().find(|object| object["kind"] == "Deployment").context("there is no Deployment")?;
    open_port(site, &mut deployment["spec"]["template"]["spec"])?;
    let service =
        json!({"spec": {"selector": site.labels(), "ports": [{"name": PORT, "port": 443, "targetPort": PORT}]}});
    manifests.push(named(site.object("v1", "Service", home, service)));

    let mut rules = Vec::new();
    for mutates in [true, false] {
        let entries = hooks.iter().filter(|hook| hook.admission.mutates == mutates).map(|hook| entry(hook, site));
        let (entries, kind) = (entries.collect::<anyhow::Result<Vec<_>>>()?, configuration_kind(mutates));
        if !entries.is_empty() {
            rules.push(rule_by_name(&kind, &["get", "list", "patch", "watch"], [site.name()]));
            let mut configuration = site.object(kind.api_version(), kind.name(), None, json!({"webhooks": entries}));
            configuration["metadata"]["annotations"] = json!({SERVICE: name});
            manifests.push(configuration);
        }
    }
    let scaled = hooks.iter().filter(|hook| hook.purpose == Purpose::Scale);
    rules.extend(scaled.map(|hook| rule(&hook.admission.kind, &["get"])));
    grant(site, "admission", None, rules, manifests);
    if site.options.webhook_certs.is_none() {
        // An apply that creates is authorised by name, unlike a POST.
        let secret = rule_by_name(&Kind::secrets(), &["get", "create", "list", "patch", "watch"], [&name]);
        grant(site, "certificates", home, vec![secret], manifests);
        manifests.push(named(site.object("v1", "Secret", home, json!({}))));
    }
    Ok(())
}

fn grant(site: &Site, purpose: &str, namespace: Option<&str>, rules: Vec<Value>, manifests: &mut Vec<Value>) {
    if !rules.is_empty() {
        let name = site.role_name(purpose);
        let before = manifests.iter().position(|object| object["kind"] == "Deployment").unwrap_or(manifests.len());
        manifests.splice(before..before, role_with_binding(site, &name, namespace, rules));
    }
}

fn open_port(site: &Site, pod: &mut Value) -> anyhow::Result<()> {
    let push = |list: &mut Value, item: Value| *list = crate::json::items(list).iter().cloned().chain([item]).collect();
    if let Some(folder) = &site.options.webhook_certs {
        let folder =
            folder.to_str().filter(|it| it.starts_with('/')).context("--webhook-certs must be an absolute path")?;
        push(&mut pod["volumes"], json!({"name": PORT, "secret": {"secretName": service_name(site)}}));
        let container = &mut pod["containers"][0];
        push(&mut container["volumeMounts"], json!({"name": PORT, "mountPath": folder, "readOnly": true}));
        push(&mut container["args"], json!(literal(&format!("--webhook-certs={folder}"))));
    }
    let container = &mut pod["containers"][0];
    push(&mut container["ports"], json!({"name": PORT, "containerPort": 9443}));
    // The caches may need conversion, and the API server reaches only a Pod that is ready.
    container["readinessProbe"]["httpGet"]["path"] = json!(SERVING_PATH);
    container["readinessProbe"]["periodSeconds"] = json!(2);
    Ok(())
}

fn entry(hook: &Hook, site: &Site) -> anyhow::Result<Value> {
    let mut entry = json!({
        "name": hook.name(),
        "admissionReviewVersions": ["v1"],
        "clientConfig": client_config(site, &hook.path()),
        "failurePolicy": if hook.admission.fails_open { "Ignore" } else { "Fail" },
        "sideEffects": "NoneOnDryRun",
        // Our own timeout has to come first, since the server's would let the request pass under `Ignore`.
        "timeoutSeconds": hook.admission.timeout.as_secs() + 2,
    });
    json_patch::merge(&mut entry, &triggers(hook, site)?);
    Ok(entry)
}

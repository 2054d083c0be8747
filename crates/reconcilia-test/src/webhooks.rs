//! Serves the webhooks of an operator under test on loopback, and waits until the API server uses them.

use std::thread::JoinHandle;

use anyhow::Context;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{DynamicObject, PostParams},
};
use reconcilia::{Operator, Options};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{account::api_for, crds, eventually};

/// No operator serves this, and only an object with this label is sent there.
const PROBE: &str = "reconcilia-test-probe";

pub(crate) fn on_loopback(options: &mut Options) {
    options.webhook_listen = Some(([127, 0, 0, 1], 0).into());
    options.webhook_url = Some("https://127.0.0.1:0".into());
    options.webhook_drain = std::time::Duration::ZERO;
}

pub(crate) fn is_configuration(object: &Value) -> bool {
    object["webhooks"].is_array()
}

/// Keeps a configuration to the objects of one test.
pub(crate) fn confine(configuration: &mut Value, namespace: &str, options: &Options) {
    for webhook in configuration["webhooks"].as_array_mut().into_iter().flatten() {
        // Under `run_labelled` the operator's webhooks for other kinds would take in the whole cluster.
        if options.watch_namespaces.is_empty() && webhook["objectSelector"].is_null() {
            webhook["objectSelector"] = json!({"matchLabels": {"test": namespace}});
        }
        if !options.watch_namespaces.is_empty() && webhook["namespaceSelector"].is_null() {
            let names =
                json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": options.watch_namespaces});
            webhook["namespaceSelector"] = json!({"matchExpressions": [names]});
        }
    }
}

/// Adds a webhook that shows when the configuration is in force.
pub(crate) fn add_probe(configuration: &mut Value, namespace: &str) {
    let mut webhooks = configuration["webhooks"].as_array().cloned().unwrap_or_default();
    let mut service = webhooks[0]["clientConfig"]["service"].clone();
    service["path"] = json!(format!("/{PROBE}"));
    webhooks.insert(0, json!({
        "name": "probe.test.reconcilia.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"service": service},
        "objectSelector": {"matchLabels": {PROBE: probe_label(configuration, namespace)}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["limitranges"]}],
    }));
    configuration["webhooks"] = json!(webhooks);
}

fn probe_label(configuration: &Value, namespace: &str) -> String {
    format!("{namespace}.{}", configuration["kind"].as_str().unwrap_or_default())
}

/// The operator answers the probe with 404, which the server can have got only with the right URL and the right CA.
pub(crate) async fn wait_until_in_force(client: &Client, configuration: &Value, namespace: &str) -> anyhow::Result<()> {
    let metadata =
        json!({"namespace": namespace, "name": PROBE, "labels": {PROBE: probe_label(configuration, namespace)}});
    let probe = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata});
    let (api, probe): (_, DynamicObject) = (api_for(client, &probe)?, serde_json::from_value(probe)?);
    let is_answered = async || match api.create(&PostParams { dry_run: true, field_manager: None }, &probe).await {
        Err(error) if error.to_string().contains("could not find the requested resource") => Ok(true),
        other => Ok(other.map(|_| false)?),
    };
    eventually("the operator's webhooks are in force", is_answered).await
}

/// Converts for as long as the cluster lasts. A CRD has one webhook, which the tests share, and each has a runtime of its own.
pub(crate) struct Converter {
    pub crds: Vec<CustomResourceDefinition>,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Converter {
    /// `config` gives the namespace for its Secret. The CRDs must be installed.
    pub async fn start(operator: Operator, config: Config, client: &Client) -> anyhow::Result<Self> {
        let mut crds = operator.crds();
        crds.retain(crds::has_webhook);
        let api = Api::<CustomResourceDefinition>::all(client.clone());
        let urls = async || {
            let mut urls = Vec::new();
            for crd in &crds {
                urls.push(crds::url_of(&api.get(&crd.name_any()).await?));
            }
            anyhow::Ok(urls)
        };
        let (before, (stop, stopped)) = (urls().await?, oneshot::channel());
        let serve = async move {
            let mut options = Options::default();
            on_loopback(&mut options);
            options.webhooks_only = true;
            Ok(operator.run(config.try_into()?, options, async { drop(stopped.await) }).await?)
        };
        let thread =
            std::thread::spawn(|| tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve));
        let converter = Self { crds: crds.clone(), stop: Some(stop), thread: Some(thread) };
        let is_pointed_at =
            async || Ok(urls().await?.iter().zip(&before).all(|(now, before)| now.is_some() && now != before));
        eventually("the CRDs lead to the conversion webhook", is_pointed_at).await?;
        crds::wait_until_changes_are_seen(client).await.context("cannot tell whether conversion is in force")?;
        Ok(converter)
    }
}

impl Drop for Converter {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

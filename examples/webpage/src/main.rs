//! Serves a WebPage's HTML: a ConfigMap, then a Deployment and a Service, then an Ingress if it is exposed.

use std::process::ExitCode;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use reconcilia::prelude::*;
use ring::digest::{SHA256, digest};
use serde_json::{from_value, json};

/// One page of HTML, and how to serve it.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "WebPage", namespaced)]
struct WebPageSpec {
    /// The page.
    html: String,
    /// Whether it gets an Ingress.
    #[serde(default)]
    exposed: bool,
    /// How many Pods serve it.
    #[serde(default = "one")]
    replicas: i32,
    /// The CPU that each Pod requests, as a quantity.
    cpu: Option<Quantity>,
    /// A web server that serves /usr/share/nginx/html on port 8080.
    #[serde(default = "nginx")]
    image: String,
}

fn one() -> i32 {
    1
}

fn nginx() -> String {
    "nginxinc/nginx-unprivileged:stable-alpine".into()
}

struct WebPages;

impl Reconciler for WebPages {
    type Primary = WebPage;

    fn dependents(&self, flow: &Workflow<Self>) {
        let html = flow.one("html", html);
        let pods = flow.one_with("pods", Self::deployment).after(html);
        let service = flow.one_with("service", Self::service).after(html);
        flow.one_with("ingress", Self::ingress).after(pods).after(service).when(|page| page.spec.exposed);
    }
}

fn html(page: &WebPage) -> ConfigMap {
    ConfigMap { data: Some([("index.html".into(), page.spec.html.clone())].into()), ..ConfigMap::default() }
}

impl WebPages {
    async fn deployment(&self, page: &WebPage, _: &Context<WebPage>) -> anyhow::Result<Deployment> {
        let labels = json!({"examples.reconcilia.dev/webpage": page.name_any()});
        // A new page changes the template, which rolls the Pods.
        let annotations =
            json!({"examples.reconcilia.dev/html": format!("{:?}", digest(&SHA256, page.spec.html.as_bytes()))});
        let container = json!({
            "name": "server",
            "image": page.spec.image,
            "ports": [{"name": "http", "containerPort": 8080}],
            "resources": page.spec.cpu.as_ref().map(|cpu| json!({"requests": {"cpu": cpu}})),
            "volumeMounts": [{"name": "html", "mountPath": "/usr/share/nginx/html"}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        });
        let pod = json!({
            "containers": [container],
            "volumes": [{"name": "html", "configMap": {"name": page.name_any()}}],
            "securityContext": {"runAsNonRoot": true, "runAsUser": 101, "seccompProfile": {"type": "RuntimeDefault"}},
        });
        let template = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": pod});
        let spec = json!({"replicas": page.spec.replicas, "selector": {"matchLabels": labels}, "template": template});
        Ok(from_value(json!({"spec": spec}))?)
    }

    async fn service(&self, page: &WebPage, _: &Context<WebPage>) -> anyhow::Result<Service> {
        let selector = json!({"examples.reconcilia.dev/webpage": page.name_any()});
        Ok(from_value(json!({"spec": {"selector": selector, "ports": [{"port": 80, "targetPort": "http"}]}}))?)
    }

    async fn ingress(&self, page: &WebPage, _: &Context<WebPage>) -> anyhow::Result<Ingress> {
        let backend = json!({"service": {"name": page.name_any(), "port": {"number": 80}}});
        let path = json!({"path": "/", "pathType": "Prefix", "backend": backend});
        Ok(from_value(json!({"spec": {"rules": [{"host": page.name_any(), "http": {"paths": [path]}}]}}))?)
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("webpage").crd::<WebPage>().local_dependents().reconcile(WebPages).main().await
}

//! What a released program's `manifests` installs, and the means to run any program in its place.

use std::{path::Path, process::Command};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::{Api, Client, Config, config::Kubeconfig};
use reconcilia_test::{Cluster, Proxy, eventually};
use serde_json::{Value, json};

use crate::{object::Object, operator::Operator};

pub struct Installation {
    /// The operator's own namespace, which has its Lease.
    pub namespace: String,
    /// A client with the rights of the operator's ServiceAccount.
    account: Client,
    /// The arguments of the Deployment's container. An upgrade changes only its image.
    arguments: Vec<String>,
}

impl Installation {
    /// Applies the CRDs and the RBAC that `released` prints with `flags`, and waits until they are in force.
    pub async fn new(cluster: &Cluster, released: &Path, flags: &[String]) -> anyhow::Result<Self> {
        Self::at(cluster, cluster.namespace().await?, released, flags).await
    }

    /// The same in a namespace that may have an earlier installation.
    pub async fn at(cluster: &Cluster, namespace: String, released: &Path, flags: &[String]) -> anyhow::Result<Self> {
        let client = cluster.client().await?;
        let mut command = Command::new(released);
        let printed = command.args(["manifests", "--image=none", "--namespace", &namespace]).args(flags).output()?;
        ensure!(printed.status.success(), "`manifests` failed: {}", String::from_utf8_lossy(&printed.stderr));
        let manifests: Vec<Value> = serde_saphyr::from_slice_multiple(&printed.stdout)?;
        let deployment = manifests.iter().find(|object| object["kind"] == "Deployment");
        let pod = &deployment.context("`manifests` printed no Deployment")?["spec"]["template"]["spec"];
        let account = pod["serviceAccountName"].as_str().context("the Deployment names no ServiceAccount")?;
        let user = format!("system:serviceaccount:{namespace}:{account}");

        cluster.install(&tools::crds(released)?).await?;
        for object in manifests.iter().filter(|object| object["apiVersion"] == "rbac.authorization.k8s.io/v1") {
            Object::apply(&client, object).await?;
        }
        for binding in manifests.iter().filter(|object| object["roleRef"].is_object()) {
            for rule in bound_rules(binding, &manifests) {
                wait_until_allowed(&client, &user, &binding["metadata"]["namespace"], rule).await?;
            }
        }

        let kubeconfig = Kubeconfig::read_from(cluster.kubeconfig())?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        config.default_retry = false;
        config.auth_info.impersonate = Some(user);
        let arguments = serde_json::from_value(pod["containers"][0]["args"].clone())?;
        Ok(Self { namespace, account: config.try_into()?, arguments })
    }

    /// Starts `program` as the Deployment would, behind a proxy of its own that records its requests.
    pub async fn start(&self, program: &Path) -> anyhow::Result<Operator> {
        let proxy = Proxy::start(self.account.clone()).await?;
        let mut command = Command::new(program);
        command.args(&self.arguments).args(["--lease-namespace", &self.namespace]);
        command.args(["--listen=127.0.0.1:0", "--orphan-grace=100ms"]);
        // The log must say where the program listens, whatever level the caller has chosen.
        command.env("KUBECONFIG", proxy.kubeconfig()).env_remove("RUST_LOG");
        Operator::start(&mut command, proxy).await
    }
}

/// The rules that a binding grants. Those of a ClusterRole hold only where its binding is.
fn bound_rules<'a>(binding: &'a Value, manifests: &'a [Value]) -> impl Iterator<Item = &'a Value> {
    let is_bound = |role: &&Value| {
        role["kind"] == binding["roleRef"]["kind"]
            && role["metadata"]["name"] == binding["roleRef"]["name"]
            && (role["kind"] == "ClusterRole" || role["metadata"]["namespace"] == binding["metadata"]["namespace"])
    };
    manifests.iter().filter(is_bound).filter_map(|role| role["rules"].as_array()).flatten()
}

pub async fn wait_until_allowed(client: &Client, user: &str, namespace: &Value, rule: &Value) -> anyhow::Result<()> {
    let Some(resource) = rule["resources"][0].as_str() else { bail!("the rule {rule} names no resource") };
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let review: SubjectAccessReview = serde_json::from_value(json!({"spec": {"user": user, "resourceAttributes": {
        "namespace": namespace, "group": rule["apiGroups"][0], "resource": resource, "subresource": subresource,
        "name": rule["resourceNames"][0], "verb": rule["verbs"][0],
    }}}))?;
    let is_allowed = async || {
        let answer = Api::all(client.clone()).create(&Default::default(), &review).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    };
    eventually(&format!("the rule {rule} is in force"), is_allowed).await
}

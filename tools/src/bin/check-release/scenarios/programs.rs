//! The work of each example and of the template, from a primary's creation to its deletion.

use std::fs;

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Secret;
use reconcilia_test::{Cluster, eventually};
use serde_json::{Value, json};

use super::Stage;
use crate::{
    installation::wait_until_allowed,
    object::{CONFIG_MAP, Kind, MIRROR, Object},
    operator::Operator,
    postgres::Postgres,
};

const ADDON: Kind = Kind { api_version: "examples.reconcilia.dev/v1", name: "Addon" };
const DEPLOYMENT: Kind = Kind { api_version: "apps/v1", name: "Deployment" };
const EVENT: Kind = Kind { api_version: "v1", name: "Event" };
const GREETING: Kind = Kind { api_version: "example.com/v1", name: "Greeting" };
const INGRESS: Kind = Kind { api_version: "networking.k8s.io/v1", name: "Ingress" };
const NAMESPACE: Kind = Kind { api_version: "v1", name: "Namespace" };
const POD: Kind = Kind { api_version: "v1", name: "Pod" };
const ROLE: Kind = Kind { api_version: "rbac.authorization.k8s.io/v1", name: "Role" };
const ROLE_BINDING: Kind = Kind { api_version: "rbac.authorization.k8s.io/v1", name: "RoleBinding" };
const SCHEMA: Kind = Kind { api_version: "examples.reconcilia.dev/v1", name: "Schema" };
const SECRET: Kind = Kind { api_version: "v1", name: "Secret" };
const SERVICE: Kind = Kind { api_version: "v1", name: "Service" };
const SERVICE_ACCOUNT: Kind = Kind { api_version: "v1", name: "ServiceAccount" };
const STATEFUL_SET: Kind = Kind { api_version: "apps/v1", name: "StatefulSet" };
const VALKEY: Kind = Kind { api_version: "examples.reconcilia.dev/v1", name: "Valkey" };
const WEB_PAGE: Kind = Kind { api_version: "examples.reconcilia.dev/v1", name: "WebPage" };

/// Deletes a primary, whose dependents must be gone by the time that it is.
async fn delete(primary: &Object, dependents: &[&Object]) -> anyhow::Result<()> {
    primary.delete().await?;
    primary.gone().await?;
    for dependent in dependents {
        dependent.check_absent().await?;
    }
    Ok(())
}

/// Has a marker of each sort that version 2 adds: signed, shared, and in another cluster.
pub async fn addon(stage: &Stage<'_>) -> anyhow::Result<()> {
    let east = Cluster::start(&[]).await?;
    let remote = Object::new(&east.client().await?, CONFIG_MAP, &stage.away, "remote");
    Object::new(&east.client().await?, NAMESPACE, "", &stage.away).create(json!({})).await?;
    let (own, shared) = (stage.away(CONFIG_MAP, "own"), stage.away(CONFIG_MAP, "shared"));
    let document = |name: &str, text: &str| {
        let annotations = json!({"reconcilia.dev/shared": (name == "shared").to_string()});
        let metadata = json!({"namespace": stage.away, "name": name, "annotations": annotations});
        format!(
            "---\n{}\n",
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": text}})
        )
    };
    let install = async |name: &str, spec: Value| {
        let addon = stage.at_home(ADDON, name).create(json!({"spec": spec})).await?;
        addon.ready().await.map(|()| addon)
    };
    let set_up = async || {
        let_account_write_config_maps(stage, "tenant").await?;
        let (labels, kubeconfig) = (json!({"reconcilia.dev/cluster": "true"}), tools::inline_kubeconfig(&east)?);
        let secret = json!({"metadata": {"labels": labels}, "stringData": {"kubeconfig": kubeconfig.to_string()}});
        let secret = stage.at_home(SECRET, "east").create(secret).await?;
        let as_tenant = |manifests: String| json!({"serviceAccountName": "tenant", "manifests": manifests});
        let first = install("first", as_tenant(document("own", "1") + &document("shared", "1"))).await?;
        let second = install("second", as_tenant(document("shared", "1"))).await?;
        let far = install("far", json!({"cluster": "east", "manifests": document("remote", "1")})).await?;
        Ok([first, second, far, secret])
    };
    let carry_on = async |[first, second, far, secret]: [Object; 4], _: &Operator| {
        first.patch(json!({"spec": {"manifests": document("own", "2") + &document("shared", "1")}})).await?;
        own.has("/data/a", json!("2")).await?;
        let before = shared.get().await?["metadata"]["uid"].clone();
        delete(&first, &[&own]).await?;
        ensure!(shared.get().await?["metadata"]["uid"] == before, "{shared} went with its first owner");
        delete(&second, &[&shared]).await?;

        remote.patch(json!({"data": {"a": "drifted"}})).await?;
        remote.has("/data/a", json!("1")).await?;
        delete(&far, &[&remote]).await?;
        delete(&secret, &[]).await
    };
    stage.play(&[], 3, set_up, carry_on).await
}

/// Makes a ServiceAccount at home, with rights in the other namespace.
async fn let_account_write_config_maps(stage: &Stage<'_>, account: &str) -> anyhow::Result<()> {
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create", "patch", "get", "delete"]});
    let subject = json!({"kind": "ServiceAccount", "namespace": stage.home, "name": account});
    let binding = json!({"roleRef": {"kind": "Role", "name": account}, "subjects": [subject]});
    stage.at_home(SERVICE_ACCOUNT, account).create(json!({})).await?;
    stage.away(ROLE, account).create(json!({"rules": [rule]})).await?;
    stage.away(ROLE_BINDING, account).create(binding).await?;
    let user = format!("system:serviceaccount:{}:{account}", stage.home);
    wait_until_allowed(&stage.client, &user, &json!(stage.away), &rule).await
}

pub async fn greeter(stage: &Stage<'_>) -> anyhow::Result<()> {
    let text = stage.away(CONFIG_MAP, "g");
    let set_up = async || {
        let spec = json!({"text": "Hello", "namespace": stage.away});
        let greeting = stage.at_home(GREETING, "g").create(json!({"spec": spec})).await?;
        greeting.ready().await?;
        text.has("/data/text", json!("Hello")).await?;
        Ok(greeting)
    };
    let carry_on = async |greeting: Object, _: &Operator| {
        greeting.patch(json!({"spec": {"text": "Goodbye"}})).await?;
        text.has("/data/text", json!("Goodbye")).await?;
        delete(&greeting, &[&text]).await
    };
    stage.play(&[], 1, set_up, carry_on).await
}

pub async fn mirror(stage: &Stage<'_>) -> anyhow::Result<()> {
    let (near, far) = (stage.at_home(CONFIG_MAP, "m"), stage.away(CONFIG_MAP, "m"));
    let set_up = async || {
        let spec = json!({"targets": [stage.home, stage.away], "data": {"a": "1", "b": "2"}});
        let mirror = stage.at_home(MIRROR, "m").create(json!({"spec": spec})).await?;
        mirror.ready().await?;
        near.has("/data", spec["data"].clone()).await?;
        far.has("/data", spec["data"].clone()).await?;
        Ok(mirror)
    };
    let carry_on = async |mirror: Object, _: &Operator| {
        // The field goes only if the field manager that wrote it is still ours.
        mirror.patch(json!({"spec": {"data": {"b": null}}})).await?;
        far.has("/data", json!({"a": "1"})).await?;
        far.patch(json!({"data": {"a": "drifted"}})).await?;
        far.has("/data", json!({"a": "1"})).await?;
        far.delete().await?;
        far.has("/data", json!({"a": "1"})).await?;
        mirror.patch(json!({"spec": {"targets": [stage.away]}})).await?;
        near.gone().await?;

        // A name that is taken makes the operator read the stranger's object and publish an Event.
        let theirs = stage.away(CONFIG_MAP, "theirs").create(json!({"data": {"a": "theirs"}})).await?;
        let before = theirs.get().await?;
        let blocked = stage.at_home(MIRROR, "theirs").create(json!({"spec": {"targets": [stage.away]}})).await?;
        let is_reported = async || {
            let events = stage.at_home(EVENT, "").siblings().await?;
            Ok(events.iter().any(|event| event["type"] == "Warning" && event["involvedObject"]["name"] == "theirs"))
        };
        eventually("an Event says that the name is taken", is_reported).await?;
        delete(&blocked, &[]).await?;
        ensure!(theirs.get().await? == before, "{theirs} was changed");
        delete(&mirror, &[&far]).await
    };
    stage.play(&[], 1, set_up, carry_on).await
}

pub async fn postgres_schema(stage: &Stage<'_>) -> anyhow::Result<()> {
    let (postgres, secret) = (Postgres::start().await?, stage.at_home(SECRET, "s"));
    let password_works = async || {
        let data = serde_json::from_value::<Secret>(secret.get().await?)?.data.unwrap_or_default();
        let client = postgres.login("shop", &data.get("password").context("the Secret has no password")?.0).await?;
        client.batch_execute("CREATE TABLE IF NOT EXISTS shop.orders (id int)").await?;
        Ok(true)
    };
    let set_up = async || {
        let schema = stage.at_home(SCHEMA, "s").create(json!({"spec": {"name": "shop"}})).await?;
        schema.ready().await?;
        eventually("the password works", password_works).await?;
        Ok(schema)
    };
    let carry_on = async |schema: Object, _: &Operator| {
        secret.delete().await?;
        eventually("a new password works", password_works).await?;
        delete(&schema, &[&secret]).await?;
        let left = postgres.made().await?;
        ensure!(left.is_empty(), "the database still has {left:?}");
        Ok(())
    };
    stage.play(&[&format!("--database-url={}", postgres.url())], 1, set_up, carry_on).await
}

pub async fn reaper(stage: &Stage<'_>) -> anyhow::Result<()> {
    const TTL: &str = "examples.reconcilia.dev/ttl";
    let set_up = async || {
        let metadata = json!({"labels": {"examples.reconcilia.dev/reap": "true"}, "annotations": {TTL: "1h"}});
        let spec = json!({"containers": [{"name": "main", "image": "localhost/none"}]});
        let pod = stage.at_home(POD, "p").create(json!({"metadata": metadata, "spec": spec})).await?;
        pod.has("/metadata/finalizers", json!(["reconcilia.dev/reaper"])).await?;
        Ok(pod)
    };
    let carry_on = async |pod: Object, operator: &Operator| {
        let cleaned = format!("cleaned {}\n", pod.get().await?["metadata"]["uid"].as_str().context("no uid")?);
        pod.patch(json!({"metadata": {"annotations": {TTL: "0s"}}})).await?;
        pod.gone().await?;
        let printed = operator.process.stdout();
        ensure!(printed == cleaned, "it should have printed {cleaned:?}, but printed {printed:?}");
        Ok(())
    };
    stage.play(&["--every=50ms"], 1, set_up, carry_on).await
}

pub async fn sidecar(stage: &Stage<'_>) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let holds = async |file: &str, text: Option<&str>| {
        let path = folder.path().join(&stage.home).join(file);
        eventually(&format!("{file} holds {text:?}"), async || Ok(fs::read_to_string(&path).ok().as_deref() == text))
            .await
    };
    let set_up = async || {
        let metadata = json!({"labels": {"files": ""}});
        let map = stage.at_home(CONFIG_MAP, "m").create(json!({"metadata": metadata, "data": {"a": "1"}})).await?;
        let secret = stage.at_home(SECRET, "s").create(json!({"metadata": metadata, "stringData": {"b": "2"}})).await?;
        holds("configmap/m/a", Some("1")).await?;
        holds("secret/s/b", Some("2")).await?;
        Ok([map, secret])
    };
    let carry_on = async |[map, secret]: [Object; 2], operator: &Operator| {
        map.patch(json!({"data": {"a": "changed"}})).await?;
        holds("configmap/m/a", Some("changed")).await?;
        map.delete().await?;
        secret.delete().await?;
        holds("configmap/m/a", None).await?;
        holds("secret/s/b", None).await?;
        operator.check_no_writes()
    };
    stage.play(&["--selector=files", &format!("--folder={}", folder.path().display())], 2, set_up, carry_on).await
}

pub async fn valkey(stage: &Stage<'_>) -> anyhow::Result<()> {
    let [secret, service, members] = [SECRET, SERVICE, STATEFUL_SET].map(|kind| stage.at_home(kind, "v"));
    let admin = stage.at_home(SECRET, "v.admin");
    // No Pod runs here, so only a Valkey with no members comes to rest.
    let set_up = async || {
        let spec = json!({"image": "localhost/none", "replicas": 0, "storage": "1Gi"});
        let valkey = stage.at_home(VALKEY, "v").create(json!({"spec": spec})).await?;
        members.has("/spec/replicas", json!(0)).await?;
        // This stands in for the StatefulSet controller.
        members
            .set_status(json!({"observedGeneration": 1, "replicas": 0, "currentRevision": "r", "updateRevision": "r"}))
            .await?;
        valkey.ready().await?;
        let password = secret.get().await?["data"]["password"].clone();
        ensure!(password.is_string(), "{secret} has no password");
        Ok((valkey, password))
    };
    let carry_on = async |(valkey, password): (Object, Value), _: &Operator| {
        valkey.patch(json!({"spec": {"replicas": 2}})).await?;
        members.has("/spec/replicas", json!(2)).await?;
        ensure!(secret.get().await?["data"]["password"] == password, "the password has changed");
        delete(&valkey, &[&secret, &admin, &service, &members]).await
    };
    stage.play(&[], 1, set_up, carry_on).await
}

pub async fn webpage(stage: &Stage<'_>) -> anyhow::Result<()> {
    let [html, deployment, service, ingress] =
        [CONFIG_MAP, DEPLOYMENT, SERVICE, INGRESS].map(|kind| stage.at_home(kind, "p"));
    // This stands in for the Deployment controller.
    let roll_out = async |generation: u32| {
        deployment.has("/metadata/generation", json!(generation)).await?;
        let status = json!({
            "observedGeneration": generation,
            "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1,
        });
        deployment.set_status(status).await
    };
    let set_up = async || {
        let page = stage.at_home(WEB_PAGE, "p").create(json!({"spec": {"html": "one", "exposed": true}})).await?;
        service.has("/spec/ports/0/port", json!(80)).await?;
        ingress.check_absent().await?;
        roll_out(1).await?;
        page.ready().await?;
        ingress.has("/spec/rules/0/host", json!("p")).await?;
        Ok(page)
    };
    let carry_on = async |page: Object, _: &Operator| {
        page.patch(json!({"spec": {"html": "two", "exposed": false}})).await?;
        html.has("/data/index.html", json!("two")).await?;
        roll_out(2).await?;
        page.ready().await?;
        ingress.gone().await?;
        delete(&page, &[&html, &deployment, &service]).await
    };
    stage.play(&[], 1, set_up, carry_on).await
}

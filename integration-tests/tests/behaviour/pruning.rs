//! What waits for what: old configuration for the rollout, a claim for its consumer, an instance for its CRD.

use crate::support::*;

const BINDING: Type = ("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");

/// The Deployment counts as ready when someone has annotated it with its current generation's name.
fn configured(flow: &Workflow<Script>) {
    let (maps, bindings) = (keep(flow, CONFIG_MAP), keep(flow, BINDING));
    keep(flow, DEPLOYMENT).after(maps).after(bindings).ready_when(|live| {
        live.annotations().get("rolled").map(String::as_str)
            == live.data.pointer(&format!("{CONTAINER}/args/0")).and_then(Value::as_str)
    });
}

fn generation(name: &str) -> [Value; 3] {
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "none"});
    [
        object(CONFIG_MAP, name, json!({})),
        object(BINDING, name, json!({"roleRef": role})),
        pods(DEPLOYMENT, json!({"args": [name]})),
    ]
}

async fn roll_out(t: &World<'_>, name: &str) {
    let deployment = t.here(DEPLOYMENT, "it");
    deployment.has(&format!("{CONTAINER}/args/0"), json!(name)).await;
    deployment.annotate("rolled", name).await;
    t.here(WIDGET, "w").ready().await;
}

#[tokio::test]
async fn what_pods_consume_outlasts_the_rollout_and_a_binding_does_not() {
    let cluster = cluster_with_policies().await;
    let t = World::in_cluster(&cluster).await;
    let _operator = t.keeping(configured).await;
    t.want(&generation("old")).await;
    roll_out(&t, "old").await;
    let widget = t.want(&generation("new")).await;
    widget.unready(&format!("ConfigMap {}/old is kept until Deployment is ready", t.home)).await;
    assert!(t.here(CONFIG_MAP, "old").exists().await && !t.here(BINDING, "old").exists().await);

    // Nor does it go for a successor that is refused.
    t.deny("CREATE", "object.metadata.name != 'refused'").await;
    t.want(&generation("refused")).await.unready("immutable today").await;
    assert!(t.here(CONFIG_MAP, "old").exists().await);
    t.want(&generation("new")).await;
    roll_out(&t, "new").await;
    assert!(!t.here(CONFIG_MAP, "old").exists().await);
}

#[tokio::test]
async fn an_old_object_makes_room_when_it_fills_the_quota() {
    let t = World::new().await;
    let _operator = t.keeping(configured).await;
    t.want(&generation("old")).await;
    roll_out(&t, "old").await;
    t.here(CONFIG_MAP, "kube-root-ca.crt").present().await;
    let quota = t
        .here(("v1", "ResourceQuota", "resourcequotas"), "maps")
        .create(json!({"spec": {"hard": {"configmaps": "2"}}}))
        .await;
    quota.has("/status/used/configmaps", json!("2")).await;
    t.want(&generation("new")).await;
    roll_out(&t, "new").await;
    assert!(!t.here(CONFIG_MAP, "old").exists().await);
}

#[tokio::test]
async fn a_claim_that_waits_for_its_consumer_holds_back_only_readiness() {
    let t = World::new().await;
    let class = json!({"provisioner": "example.com/none", "volumeBindingMode": "WaitForFirstConsumer"});
    t.at(("storage.k8s.io/v1", "StorageClass", "storageclasses"), "", &t.home).create(class).await;
    let script = t.script().flow(|flow| {
        let claim = keep(flow, CLAIM);
        keep_ready(flow, DEPLOYMENT).after(claim);
    });
    let _operator = t.cluster.run(operator(script), &t.home).await.unwrap();
    let widget = t.want(&[claim(&t.home, "1Gi"), pods(DEPLOYMENT, json!({}))]).await;
    widget.unready("not Bound").await;
    assert!(t.here(DEPLOYMENT, "it").exists().await);
    let volume = json!({
        "storageClassName": t.home, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/none"}, "claimRef": {"namespace": t.home, "name": "it"},
    });
    t.at(("v1", "PersistentVolume", "persistentvolumes"), "", &t.home).create(json!({"spec": volume})).await;
    t.here(CLAIM, "it").annotate("example.com/nudge", "the binder").await;
    widget.ready().await;
}

#[tokio::test]
async fn an_optional_kind_whose_crd_the_workflow_makes_is_waited_for() {
    let t = World::new().await;
    let group = format!("{}.example.com", t.home);
    let version = format!("{group}/v1");
    let cup = t.here_at(&version, "Cup", "it");
    let flow = move |flow: &Workflow<Script>| {
        let crd = keep(flow, CRD);
        keep(flow, (&version, "Cup", "cups")).after(crd).optional_kind();
    };
    let _operator = t.keeping(flow).await;
    let widget = t.have(&[]).await;
    let lists = t.proxy.inject(Fault::Hold, |request| request.is("list", "cups"));
    t.want(&[
        object(CRD, &format!("cups.{group}"), loose_crd(&group, "Cup")),
        object(("", "Cup", ""), "it", json!({})),
    ])
    .await;
    t.at(CRD, "", &format!("cups.{group}"))
        .until("established", |crd| find_condition(crd, "Established").is_some_and(|it| it["status"] == "True"))
        .await;
    t.full_pass().await;
    widget.unready("is not served yet").await;
    drop(lists);
    widget.ready().await;
    assert!(cup.exists().await);
}

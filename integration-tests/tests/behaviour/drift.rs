//! No update loops, real drift repaired, and the options that change what counts as drift.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    core::v1::Service,
};
use reconcilia::KubeObject;

use crate::support::*;

fn keeping<K: KubeObject>(t: &World) -> Script {
    t.script().flow(|flow| _ = flow.one("it", manifest::<K>).ready_when(|_| true))
}

fn writes_to(t: &World, kind: Type) -> usize {
    t.proxy.writes().iter().filter(|write| write.resource == kind.2).count()
}

/// Checks for silence in another pass and after a restart, and that each of `drifts` is then repaired for good.
async fn check<K: KubeObject>(
    t: &World<'_>,
    kind: Type,
    desired: Value,
    drifts: &[(Value, &str)],
) -> (Running, Obj, Obj) {
    let operator = t.run(keeping::<K>(t)).await;
    let (widget, object) = (t.widget("w", json!({"manifest": desired.to_string()})).await, t.here(kind, "w"));
    widget.ready().await;
    operator.stop().await.unwrap();
    let operator = t.run(keeping::<K>(t)).await;
    let assert_quiet = async |writes: Option<usize>| {
        let mut before = writes;
        for _ in 0..2 {
            let passes = t.journal.count("pass w");
            widget.force_pass().await;
            t.journal.reaches("pass w", passes + 1).await;
            assert_eq!(*before.get_or_insert(writes_to(t, kind)), writes_to(t, kind));
        }
    };
    assert_quiet(Some(1)).await;
    let original = object.get().await;
    for (patch, pointer) in drifts {
        let wanted = original.pointer(pointer);
        assert_ne!(object.patch(patch.clone()).await.pointer(pointer), wanted);
        match wanted {
            Some(wanted) => object.has(pointer, wanted.clone()).await,
            None => object.lacks(pointer).await,
        };
        assert_quiet(None).await;
    }
    (operator, widget, object)
}

fn with_pod(pod: Value) -> Value {
    let mut body = workload(0);
    body["spec"]["template"]["spec"] = pod;
    body
}

#[tokio::test]
async fn rewritten_quantities_and_defaults_are_no_drift() {
    let container = |cpu: &str, path: &str| {
        let env = json!([{"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": path}}}]);
        let resources = json!({"requests": {"cpu": cpu, "memory": "1024Mi"}});
        json!({"containers": [{"name": "main", "image": "localhost/none", "env": env, "resources": resources, "ports": [{"containerPort": 80}]}]})
    };
    // Nothing in it is empty, so it is created by POST.
    let one = |mut body: Value| {
        body["spec"]["replicas"] = json!(1);
        body
    };
    let drifts = [
        (one(with_pod(container("2", "metadata.name"))), "/spec/template/spec/containers/0/resources"),
        (one(with_pod(container("1", "metadata.uid"))), "/spec/template/spec/containers/0/env"),
    ];
    let t = World::new().await;
    let (_operator, _, deployment) =
        check::<Deployment>(&t, DEPLOYMENT, one(with_pod(container("1000m", "metadata.name"))), &drifts).await;
    assert_eq!(
        deployment.get().await.pointer(&format!("{}/requests", drifts[0].1)),
        Some(&json!({"cpu": "1", "memory": "1Gi"}))
    );
    assert_eq!(t.count("create", "deployments"), 1);
}

#[tokio::test]
async fn empty_values_are_no_drift_and_are_still_kept() {
    let pod = |value: &str, volume: Value| {
        let container = json!({"name": "main", "image": "localhost/none", "env": [{"name": "A", "value": value}], "args": [], "ports": [], "resources": {}});
        json!({"containers": [container], "volumes": [volume], "nodeSelector": {}, "tolerations": [], "hostNetwork": false, "automountServiceAccountToken": false})
    };
    let scratch = json!({"name": "scratch", "emptyDir": {}});
    let spec = |pod: Value| json!({"spec": {"template": {"spec": pod}}});
    let drifts = [
        (with_pod(pod("set", scratch.clone())), "/spec/template/spec/containers/0/env"),
        (spec(json!({"volumes": null})), "/spec/template/spec/volumes"),
        (spec(json!({"automountServiceAccountToken": null})), "/spec/template/spec/automountServiceAccountToken"),
        (spec(json!({"tolerations": [{"operator": "Exists"}]})), "/spec/template/spec/tolerations"),
    ];
    let t = World::new().await;
    let (_operator, _, deployment) =
        check::<Deployment>(&t, DEPLOYMENT, with_pod(pod("", scratch.clone())), &drifts).await;
    assert_eq!(deployment.get().await["spec"]["template"]["spec"]["volumes"], json!([scratch]));
}

#[tokio::test]
async fn string_data_is_no_drift_and_a_dropped_key_goes() {
    let t = World::new().await;
    let drifts = [(json!({"data": {"a": "eA=="}}), "/data/a")];
    let (_operator, widget, secret) =
        check::<Secret>(&t, SECRET, json!({"stringData": {"a": "1", "b": "2"}}), &drifts).await;
    for (text, encoded) in [("1", "MQ=="), ("2", "Mg==")] {
        widget.set_spec(json!({"manifest": json!({"stringData": {"a": text}}).to_string()})).await;
        secret.has("/data", json!({"a": encoded})).await;
    }
}

#[tokio::test]
async fn volume_claim_templates_are_no_drift() {
    let mut desired = workload(1);
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1024Mi"}}});
    desired["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    let _ = check::<StatefulSet>(
        &World::new().await,
        STATEFUL_SET,
        desired,
        &[(json!({"spec": {"replicas": 0}}), "/spec/replicas")],
    )
    .await;
}

#[tokio::test]
async fn allocated_ports_and_addresses_are_no_drift_and_survive_a_repair() {
    let desired = json!({"spec": {"type": "NodePort", "selector": {"app": "a"}, "ports": [{"port": 80}]}});
    let _ = check::<Service>(
        &World::new().await,
        SERVICE,
        desired,
        &[(json!({"spec": {"selector": {"app": "b"}}}), "/spec")],
    )
    .await;
}

#[tokio::test]
async fn a_write_to_the_status_hides_no_drift_that_comes_with_it_or_after_it() {
    let t = World::new().await;
    let (_operator, _, deployment) = check::<Deployment>(&t, DEPLOYMENT, workload(1), &[]).await;
    let original = deployment.get().await;
    // A Deployment's status subresource takes annotations too.
    let without = |name: &str| json!({"metadata": {"annotations": {name: null}}, "status": {"replicas": 9}});
    let drifts = [
        ("status", without("reconcilia.dev/marker"), "/metadata/annotations/reconcilia.dev~1marker"),
        ("status", without("reconcilia.dev/hash"), "/metadata/annotations/reconcilia.dev~1hash"),
        ("scale", json!({"spec": {"replicas": 7}}), "/spec/replicas"),
    ];
    for (round, (subresource, patch, pointer)) in drifts.into_iter().enumerate() {
        let (passes, writes) = (t.journal.count("pass w"), writes_to(&t, DEPLOYMENT));
        deployment.set_status(json!({"collisionCount": round + 1})).await;
        t.journal.reaches("pass w", passes + 1).await;
        let patch = kube::api::Patch::Merge(patch);
        deployment.api.patch_subresource(subresource, "w", &Default::default(), &patch).await.unwrap();
        deployment.has(pointer, original.pointer(pointer).unwrap().clone()).await;
        assert!(writes_to(&t, DEPLOYMENT) > writes, "{patch:?} changed nothing");
    }
}

#[tokio::test]
async fn a_field_that_a_webhook_rewrites_is_no_drift() {
    let t = World::new().await;
    let rewrite = json!([{"op": "add", "path": "/data/image", "value": "rewritten"}]);
    let _webhook = Webhook::start(&t, &["CREATE", "UPDATE"], "configmaps", Some(rewrite)).await;
    let desired = json!({"data": {"image": "original", "k": "v"}});
    let (_operator, _, map) =
        check::<ConfigMap>(&t, CONFIG_MAP, desired, &[(json!({"data": {"k": "x"}}), "/data/k")]).await;
    assert_eq!(map.get().await["data"]["image"], "rewritten");
}

#[tokio::test]
async fn an_ignored_field_is_set_once_and_then_left_to_others() {
    let t = World::new().await;
    let _operator = t
        .run(
            t.script()
                .flow(|flow| _ = flow.one("it", manifest::<Deployment>).ignore("/spec/replicas").ready_when(|_| true)),
        )
        .await;
    let desired = |replicas: u8, seconds: u8| {
        let mut body = workload(replicas);
        body["spec"]["minReadySeconds"] = json!(seconds);
        json!({"manifest": body.to_string()})
    };
    let (widget, deployment) = (t.widget("w", desired(2, 1)).await, t.here(DEPLOYMENT, "w"));
    deployment.has("/spec/replicas", json!(2)).await;
    widget.set_spec(desired(5, 2)).await;
    assert_eq!(deployment.has("/spec/minReadySeconds", json!(2)).await["spec"]["replicas"], 2);
    deployment.set_spec(json!({"replicas": 3})).await;
    widget.set_spec(desired(5, 3)).await;
    assert_eq!(deployment.has("/spec/minReadySeconds", json!(3)).await["spec"]["replicas"], 3);
}

#[tokio::test]
async fn create_only_and_a_custom_drift_test_hold_back_updates() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let password = || Some([("password".into(), fastrand::u64(..).to_string())].into());
        flow.one("password", move |_| Secret { string_data: password(), ..Secret::default() }).create_only();
        let size = |map: &ConfigMap| map.data.iter().flatten().count();
        flow.many("copies", copies).drifted_when(move |desired, live| size(desired) != size(live));
    });
    let _operator = t.run(script).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let secret = t.here(SECRET, "w").get().await;
    widget.set_spec(json!({"data": {"k": "new"}})).await;
    widget.ready().await;
    assert_eq!(copy.get().await["data"]["k"], "v");
    widget.set_spec(json!({"data": {"more": "1"}})).await;
    copy.has("/data/k", json!("new")).await;
    assert_eq!(t.here(SECRET, "w").get().await, secret);
}

#[tokio::test]
async fn an_immutable_field_leads_to_recreation_only_if_asked_and_only_for_that_error() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.one("cautious", manifest::<Secret>);
        flow.one("willing", manifest::<ConfigMap>).recreate_if_immutable();
    });
    let _operator = t.run(script).await;
    let desired = |key: &str| json!({"manifest": json!({"immutable": true, "data": {key: "MQ=="}}).to_string()});
    let (widget, secret, map) = (t.widget("w", desired("a")).await, t.here(SECRET, "w"), t.here(CONFIG_MAP, "w"));
    widget.ready().await;
    let before = map.get().await;
    widget.set_spec(desired("not a key")).await;
    widget.unready("a valid config key").await;
    assert_eq!(uid(&map.get().await), uid(&before));
    widget.set_spec(desired("b")).await;
    assert_ne!(uid(&map.has("/data", json!({"b": "MQ=="})).await), uid(&before));
    widget.unready("the field is immutable").await;
    assert_eq!(secret.get().await["data"], json!({"a": "MQ=="}));
}

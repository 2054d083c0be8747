//! An object is deleted in order to be made again only where nothing else will do, and nothing is lost by it.

use crate::support::*;

fn recreating(kind: Type) -> impl Fn(&Workflow<Script>) {
    move |flow| _ = keep_ready(flow, kind).recreate_if_immutable()
}

fn frozen(value: &str) -> Value {
    object(CONFIG_MAP, "it", json!({"immutable": true, "data": {"k": value}}))
}

fn set_with_claims(size: &str) -> Value {
    let template = json!([{"metadata": {"name": "data"}, "spec": claim("none", size)["spec"]}]);
    let set = with(pods(STATEFUL_SET, json!({})), "/spec/volumeClaimTemplates", template);
    with(set, "/spec/persistentVolumeClaimRetentionPolicy", json!({"whenDeleted": "Delete"}))
}

#[tokio::test]
async fn immutability_is_found_whatever_the_servers_words() {
    const CLASS: Type = ("storage.k8s.io/v1", "StorageClass", "storageclasses");
    let t = World::new().await;
    let _operator = t.keeping(recreating(CLASS)).await;
    for speed in ["slow", "fast"] {
        t.have(&[object(CLASS, &t.home, json!({"provisioner": "example.com/none", "parameters": {"speed": speed}}))])
            .await;
        assert_eq!(t.at(CLASS, "", &t.home).get().await["parameters"]["speed"], speed);
    }
}

#[tokio::test]
async fn a_wrong_object_or_a_policy_deletes_nothing() {
    let cluster = cluster_with_policies().await;
    let t = World::in_cluster(&cluster).await;
    let _operator = t.keeping(recreating(CONFIG_MAP)).await;
    let widget = t.have(&[frozen("1")]).await;
    t.want(&[with(frozen("2"), "/metadata/labels", json!({"tier": "immutable db"}))]).await;
    widget.unready("metadata.labels").await;

    let binding = t.deny("CREATE", "false").await;
    t.want(&[frozen("2")]).await;
    widget.unready("immutable today").await;
    t.have(&[frozen("1")]).await;
    binding.delete().await;
    assert_eq!(t.count("delete", "configmaps"), 0);

    let t = World::in_cluster(&cluster).await;
    let _operator = t.keeping(recreating(CONFIG_MAP)).await;
    t.have(&[object(CONFIG_MAP, "it", json!({}))]).await;
    t.deny("UPDATE", "false").await;
    t.want(&[frozen("1")]).await.unready("immutable today").await;
    assert_eq!(t.count("delete", "configmaps"), 0);
}

#[tokio::test]
async fn a_pod_that_admission_has_changed_is_updated_in_place() {
    let t = World::new().await;
    let limits = json!({"spec": {"limits": [{"type": "Container", "default": {"cpu": "1"}}]}});
    t.here(("v1", "LimitRange", "limitranges"), "limits").create(limits).await;
    let rewrite = json!([
        {"op": "add", "path": "/spec/schedulerName", "value": "special"},
        {"op": "add", "path": "/spec/nodeSelector/pool", "value": "tenant"},
    ]);
    let webhook = Webhook::start(&t, &["CREATE"], "pods", Some(rewrite)).await;
    let pod = |version: &str| {
        let pod = with(object(POD, "it", pod_template()), "/metadata/labels/version", json!(version));
        with(pod, "/spec/nodeSelector", json!({"disk": "ssd"}))
    };
    let (live, dry) = (t.here(POD, "it"), kube::api::PostParams { dry_run: true, field_manager: None });
    let body: kube::api::DynamicObject = serde_json::from_value(with(pod("0"), "/apiVersion", json!("v1"))).unwrap();
    let renamed = serde_json::from_value(with(json!(body), "/metadata/name", json!("probe"))).unwrap();
    until("admission is in force", async || {
        let spec = &json!(live.api.create(&dry, &body).await.unwrap())["spec"];
        spec["schedulerName"] == "special" && spec["containers"][0]["resources"]["limits"].is_object()
    })
    .await;
    let _operator = t.keeping(recreating(POD)).await;
    for version in ["1", "2", "3"] {
        t.have(&[pod(version)]).await;
        assert_eq!(live.get().await["metadata"]["labels"]["version"], version);
    }
    // No dry run explains the Pod once admission has changed.
    drop(webhook);
    t.at(
        ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
        "",
        &t.home,
    )
    .delete()
    .await;
    until("admission has changed", async || {
        json!(live.api.create(&dry, &renamed).await.unwrap())["spec"]["schedulerName"] != "special"
    })
    .await;
    t.have(&[pod("4")]).await;
    assert_eq!((t.made(POD), &live.get().await["metadata"]["labels"]["version"]), (1, &json!("4")));
    t.assert_quiet(POD).await;
    t.have(&[with(pod("4"), "/spec/nodeSelector/disk", json!("hdd"))]).await;
    assert_eq!(t.made(POD), 2);
}

#[tokio::test]
async fn a_pod_whose_list_admission_has_reordered_is_left_alone() {
    let t = World::new().await;
    let swap = json!([{"op": "move", "from": "/spec/containers/0/env/1", "path": "/spec/containers/0/env/0"}]);
    let _webhook = Webhook::start(&t, &["CREATE"], "pods", Some(swap)).await;
    let env = json!([{"name": "B", "value": "1"}, {"name": "A", "value": "2"}]);
    let pod = with(with(object(POD, "it", pod_template()), "/spec/containers/0/env", env), "/apiVersion", json!("v1"));
    let live = t.here(POD, "it");
    let _operator = t.keeping(recreating(POD)).await;
    t.have(&[pod]).await;
    t.full_pass().await;
    t.assert_quiet(POD).await;
    assert_eq!((t.made(POD), &live.get().await["spec"]["containers"][0]["env"][0]["name"]), (1, &json!("A")));
}

#[tokio::test]
async fn an_object_whose_successor_fails_is_put_back_until_the_desire_changes() {
    let t = World::new().await;
    let operator = t.keeping(recreating(SERVICE)).await;
    let taken = t.here(SERVICE, "other").create(service(json!({}))).await.get().await["spec"]["clusterIP"].take();
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    let before = live.edit("someone", |live| live["metadata"]["labels"]["theirs"] = json!("1")).await;
    t.want(&[service(json!({"clusterIP": taken}))]).await;
    widget.unready("was put back").await;
    assert_eq!(live.get().await["spec"], before["spec"]);

    operator.stop().await.unwrap();
    let _operator = t.keeping(recreating(SERVICE)).await;
    t.assert_quiet(SERVICE).await;
    widget.unready("already allocated").await;
    t.have(&[service(json!({"ports": [{"name": "web", "port": 81}]}))]).await;
    let metadata = live.get().await["metadata"].take();
    assert!(metadata["labels"]["theirs"] == "1" && metadata["annotations"]["reconcilia.dev/refused"].is_null());
    assert_eq!(t.count("delete", "services"), 1);
}

#[tokio::test]
async fn a_service_that_stops_being_headless_is_made_again_or_reported() {
    let t = World::new().await;
    let operator = t.keeping(|flow| _ = keep(flow, SERVICE)).await;
    let widget = t.have(&[service(json!({"clusterIP": "None"}))]).await;
    t.want(&[service(json!({}))]).await.unready("recreate_if_immutable").await;
    operator.stop().await.unwrap();
    let _operator = t.keeping(recreating(SERVICE)).await;
    widget.ready().await;
    assert_ne!(t.here(SERVICE, "it").get().await["spec"]["clusterIP"], "None");
}

#[tokio::test]
async fn a_stateful_set_is_made_again_around_its_pods_and_claims() {
    let t = World::new().await;
    let _operator =
        t.keeping(|flow| _ = keep_ready(flow, STATEFUL_SET).recreate_if_immutable().ignore("/spec/replicas")).await;
    let (widget, set) = (t.have(&[set_with_claims("1Gi")]).await, t.here(STATEFUL_SET, "it"));
    set.edit("autoscaler", |live| live["spec"]["replicas"] = json!(2)).await;
    let (data, pod) = (t.here(CLAIM, "data-it-0"), t.here(POD, "it-0"));
    let before = data.has("/metadata/ownerReferences/0/name", json!("it")).await;
    let (old, pod_before) = (set.has("/status/replicas", json!(1)).await, pod.present().await);
    t.have(&[set_with_claims("2Gi")]).await;
    let new = set.get().await;
    assert!(uid(&new) != uid(&old) && new["spec"]["replicas"] == 2);
    let after = data.has("/metadata/ownerReferences/0/uid", json!(uid(&new))).await;
    assert!(uid(&after) == uid(&before) && after["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(uid(&pod.get().await), uid(&pod_before));

    set.has("/status/replicas", json!(1)).await;
    let relabelled = with(set_with_claims("2Gi"), "/spec/template/metadata/labels/app", json!("b"));
    t.want(&[with(relabelled, "/spec/selector/matchLabels/app", json!("b"))]).await;
    widget.unready("would delete its claims").await;
    assert_eq!(uid(&set.get().await), uid(&new));
    set.set_spec(json!({"replicas": 0})).await;
    widget.ready().await;
    assert_eq!(set.get().await["spec"]["selector"]["matchLabels"]["app"], "b");
    assert!(data.get().await["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn a_claim_is_made_again_only_by_the_further_choice() {
    let t = World::new().await;
    let operator = t.keeping(recreating(CLAIM)).await;
    t.have(&[claim("slow", "1Gi")]).await;
    let widget = t.want(&[claim("fast", "1Gi")]).await;
    widget.unready("recreate_even_if_data_is_lost").await;
    assert_eq!(t.count("delete", "persistentvolumeclaims"), 0);
    operator.stop().await.unwrap();
    let _operator = t.keeping(|flow| _ = keep_ready(flow, CLAIM).recreate_even_if_data_is_lost()).await;
    widget.ready().await;
    assert_eq!(t.here(CLAIM, "it").get().await["spec"]["storageClassName"], "fast");
}

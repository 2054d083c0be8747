//! The `mirror` example, as a binary.

use crate::support::*;

#[tokio::test]
async fn copies_follow_the_spec_from_creation_to_deletion() {
    let t = World::new().await;
    let (_operator, third) = (t.spawn("mirror", &[]).await, t.namespace().await);
    let spec = json!({"targets": [t.away, t.home, t.away], "data": {"a": "1", "b": "2"}});
    let mirror = t.here(MIRROR, "m").create(json!({"spec": spec})).await;
    mirror.ready().await;
    let (far, near) = (t.copy("m"), t.here(CONFIG_MAP, "m"));
    assert_eq!(far.get().await["data"], json!({"a": "1", "b": "2"}));
    assert_eq!(near.get().await["metadata"]["ownerReferences"][0]["uid"], uid(&mirror.get().await));
    assert_eq!(far.get().await["metadata"]["ownerReferences"], Value::Null);

    mirror.set_spec(json!({"data": {"a": "changed", "b": null}})).await;
    far.has("/data", json!({"a": "changed"})).await;

    far.patch(json!({"data": {"a": "drifted", "theirs": "kept"}})).await;
    far.has("/data", json!({"a": "changed", "theirs": "kept"})).await;
    far.patch(json!({"data": {"a": null}})).await;
    far.has("/data/a", json!("changed")).await;
    far.delete().await;
    far.has("/data", json!({"a": "changed"})).await;

    mirror.set_spec(json!({"targets": [third], "configMapName": "renamed"})).await;
    mirror.ready().await;
    let moved = t.at(CONFIG_MAP, &third, "renamed");
    assert_eq!((far.exists().await, near.exists().await, moved.exists().await), (false, false, true));

    mirror.delete().await;
    mirror.gone().await;
    assert!(!moved.exists().await);
    assert_eq!(t.count("create", "events"), 0);
}

#[tokio::test]
async fn no_copy_is_made_while_the_finalizer_is_refused() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &[]).await;
    let refusal =
        t.proxy.inject(Fault::Refuse(403), |request| request.is("patch", "mirrors") && request.subresource.is_empty());
    let mirror = t
        .here(MIRROR, "m")
        .create(json!({"metadata": {"finalizers": ["other.io/first"]}, "spec": {"targets": [t.away]}}))
        .await;
    mirror.unready("cannot patch Mirror").await;
    until("it has tried again", async || refusal.hits() >= 3).await;
    assert!(t.proxy.writes().iter().all(|write| write.resource != "configmaps"));

    drop(refusal);
    assert_eq!(mirror.ready().await["metadata"]["finalizers"], json!(["other.io/first", "reconcilia.dev/mirror"]));
    mirror.delete().await;
    mirror.has("/metadata/finalizers", json!(["other.io/first"])).await;
    assert!(!t.copy("m").exists().await);
}

#[tokio::test]
async fn finalizer_waits_for_a_terminating_copy() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &[]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    copy.set_finalizers(&["other.io/slow"]).await;
    mirror.delete().await;
    mirror.unready(&format!("ConfigMap {}/m is terminating, held by other.io/slow", t.away)).await;
    copy.set_finalizers(&[]).await;
    mirror.gone().await;
}

#[tokio::test]
async fn a_mirror_with_three_targets_costs_five_requests_none_on_a_restart_and_four_to_delete() {
    let t = World::new().await;
    let calls = || t.proxy.requests().iter().filter(|request| !request.name.is_empty()).count();
    let operator = t.spawn("mirror", &[]).await;
    let spec = json!({"targets": [t.away, t.namespace().await, t.namespace().await], "data": {"a": "1"}});
    let mirror = t.here(MIRROR, "m").create(json!({"spec": spec})).await;
    operator.passes(1).await;
    mirror.ready().await;
    assert_eq!(calls(), 5);

    drop(operator);
    let operator = t.spawn("mirror", &[]).await;
    operator.passes(1).await;
    assert_eq!(calls(), 5);

    let lists = t.count("list", "configmaps");
    mirror.delete().await;
    operator.metric_reaches("workqueue_work_duration_seconds_count", "", 3.0).await;
    assert_eq!((calls(), t.count("list", "configmaps"), mirror.exists().await), (9, lists, false));
}

#[tokio::test]
async fn a_bad_target_fails_alone_and_a_missing_one_recovers() {
    let t = World::new().await;
    let (_operator, late) = (t.spawn("mirror", &[]).await, format!("{}-late", t.home));
    let targets = json!([late, "../../x?y", "", t.away]);
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": targets}})).await;
    let failed = mirror.unready(&format!("namespaces \"{late}\" not found")).await;
    assert_has(
        condition(&failed, "Ready")["message"].as_str().unwrap(),
        &["\"../../x?y\" is not a valid namespace", "\"\" is not"],
    );
    assert!(t.copy("m").exists().await && find_condition(&failed, "Stalled").is_none());
    t.warned("m", &late).await;

    t.at(NAMESPACE, "", &late).create(json!({})).await;
    t.at(CONFIG_MAP, &late, "m").present().await;
    mirror.until("stalled", |mirror| find_condition(mirror, "Stalled").is_some_and(|it| it["status"] == "True")).await;
    mirror.set_spec(json!({"targets": [late]})).await;
    assert_eq!(mirror.ready().await["status"]["conditions"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn kubectl_wait_waits_for_the_current_generation() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &[]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    let wait =
        async |timeout| t.kubectl(&["wait", "--for=condition=Ready", "mirror/m", "-n", &t.home, timeout], "").await;
    let held = t.proxy.inject(Fault::Hold, |request| request.is("patch", "configmaps"));
    mirror.set_spec(json!({"data": {"k": "new"}})).await;
    held.hit().await.unwrap();
    assert_has(&wait("--timeout=1s").await.failure(), &["timed out"]);
    drop(held);
    wait("--timeout=60s").await.success();
    assert_eq!(copy.get().await["data"]["k"], "new");
    assert_has(
        &t.kubectl(&["get", "mirrors", "-n", &t.home], "").await.success(),
        &["READY", "REASON", "AGE", "True", "Reconciled"],
    );
}

#[tokio::test]
async fn any_name_and_any_text_are_kept_as_they_are() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &[]).await;
    let name = format!("{}.{}", "a".repeat(200), "b".repeat(52));
    let (mirror, copy) = t.copied(MIRROR, &name).await;
    let data =
        json!({"k": "yes", "odd": "\u{0}\u{7f}\u{85}\u{2028}\u{feff}\u{ffff}é😀\t\"\\/ #: {a: [}\r\n", "empty": ""});
    mirror.set_spec(json!({"data": data})).await;
    copy.has("/data", data).await;
    mirror.delete().await;
    mirror.gone().await;
    assert!(!copy.exists().await);
}

#[test]
fn the_examples_are_short_and_leave_the_mechanics_to_the_runtime() {
    for (name, most) in [("mirror", 70), ("webpage", 120)] {
        let source = std::fs::read_to_string(tools::root().join(format!("examples/{name}/src/main.rs"))).unwrap();
        let code = source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//"));
        assert!(code.count() <= most, "{name}");
        assert!(["finalizer", "owner", "watch"].iter().all(|word| !source.to_lowercase().contains(word)), "{name}");
    }
}

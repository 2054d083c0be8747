//! An API goes from one stored version to the next, and then drops the first.

use crate::support::*;

const STORED: &str = "/status/storedVersions";

fn progress(crd: &Value) -> Value {
    crd["metadata"]["annotations"]["reconcilia.dev/migration"]
        .as_str()
        .map_or(Value::Null, |it| serde_json::from_str(it).unwrap())
}

fn versions_of_managers(pool: &Value) -> Vec<&Value> {
    let mut versions =
        Vec::from_iter(pool["metadata"]["managedFields"].as_array().unwrap().iter().map(|it| &it["apiVersion"]));
    versions.dedup();
    versions
}

#[tokio::test]
async fn all_objects_are_migrated_across_a_crash_and_a_refusal_before_the_old_version_can_go() {
    let cluster = bare_cluster_with_policies().await;
    let t = World::in_cluster(&cluster).await;
    let (crd, elsewhere) = (t.at(CRD, "", POOLS), t.namespace().await);
    let scope = ["--watch-namespace", &t.home, "--selector=team=a"];
    let selected = |size: u8| json!({"metadata": {"labels": {"team": "a"}}, "spec": {"size": size}});
    Installed::pools(&t, 1, &scope).await;
    t.here(OLD_POOL, "selected").apply_once_accepted("gitops", selected(1)).await;
    let others = Vec::from_iter(
        (0..30).map(|number| (if number % 2 == 0 { &t.home } else { &elsewhere }, format!("p{number:02}"))),
    );
    for (namespace, name) in &others {
        t.at(OLD_POOL, namespace, name).create(json!({"spec": {"size": 7}})).await;
    }

    // Its caches cannot fill until it converts.
    let second = Installed::pools(&t, 2, &scope).await.start(&scope).await;
    let (pool, summary) = (t.here(POOL, "selected"), t.here(CONFIG_MAP, "selected"));
    summary.has("/data/summary", json!("1 none")).await;
    pool.apply_once_accepted("tiers", json!({"spec": {"tier": "gold"}})).await;
    summary.has("/data/summary", json!("1 gold")).await;
    drop(second);

    let third = Installed::pools(&t, 3, &scope).await;
    assert_has(
        &t.kubectl(&["get", "crd", POOLS, "-o=jsonpath={.status.storedVersions}"], "").await.success(),
        &["v1alpha1"],
    );
    let slow = third.start(&[&scope[..], &["--migration-rate=2"]].concat()).await;
    let halfway =
        crd.until("under way", |it| progress(it)["after"].as_str().is_some_and(|after| !after.is_empty())).await;
    assert!(slow.metric("reconcilia_unmigrated_objects", "Pool").await > 0.0);
    drop(slow);
    assert!((20..31).contains(&progress(&halfway)["remaining"].as_u64().unwrap()));

    let policy = refuse_updates_of(&t, "p29").await;
    let left = progress(&crd.get().await)["remaining"].take();
    let resumed = third.start(&scope).await;
    resumed.logs(&format!("migrating {left} {POOLS} to v1")).await;
    resumed.logs(&format!("1 of {left} objects are left")).await;
    assert_eq!(crd.get().await.pointer(STORED), Some(&json!(["v1alpha1", "v1"])));
    policy.delete().await;
    crd.has(STORED, json!(["v1"])).await;
    crd.until("without a record", |it| progress(it).is_null()).await;
    t.here(OLD_POOL, "late").apply_once_accepted("gitops", json!({"spec": {"size": 2}})).await;
    drop(resumed);

    // Nobody converts now, so this shows what is stored.
    for (namespace, name) in &others {
        let other = t.at(POOL, namespace, name).get().await;
        assert_eq!((&other["spec"], versions_of_managers(&other)), (&json!({"replicas": 7}), vec![&json!(POOL.0)]));
    }
    let _fourth = Installed::pools(&t, 4, &scope).await.serving(&scope).await;
    assert_eq!(crd.get().await["spec"]["conversion"], json!({"strategy": "None"}));
    let late = t.here(POOL, "late");
    late.until("without a manager of the old version", |it| versions_of_managers(it) == [POOL.0]).await;
    late.try_apply("gitops", json!({"spec": {"replicas": 3}})).await.unwrap();
    assert_has(&pool.try_apply("other", json!({"spec": {"replicas": 9}})).await.unwrap_err(), &["conflict", "gitops"]);
    pool.try_apply("gitops", with(selected(0), "/spec", json!({"replicas": 4}))).await.unwrap();
    summary.has("/data/summary", json!("4 gold")).await;
}

/// Returns the binding that puts the policy in force.
async fn refuse_updates_of(t: &World<'_>, name: &str) -> Obj {
    let rule = json!({"apiGroups": ["releases.reconcilia.dev"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["pools"]});
    let validations = json!([{"expression": format!("object.metadata.name != '{name}'")}]);
    t.policy(json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations})).await
}

#[tokio::test]
async fn uninstall_migrates_what_is_left_before_it_turns_conversion_off() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let (second, pool) = (Installed::pools(&t, 2, &[]).await, t.here(POOL, "p"));
    let operator = second.serving(&[]).await;
    pool.apply_once_accepted("a", json!({"spec": {"replicas": 2, "tier": "gold"}})).await;
    pool.ready().await;
    drop(operator);

    let third = Installed::pools(&t, 3, &[]).await;
    let mut uninstall = third.command(&["uninstall", "--dependents=delete", "--yes"]);
    uninstall.env("KUBECONFIG", cluster.kubeconfig());
    until("conversion is dead", async || pool.api.get("p").await.is_err()).await;
    let _converter = third.serving(&["--webhooks-only"]).await;
    until("it converts", async || pool.api.list(&Default::default()).await.is_ok()).await;
    output(&mut uninstall, "").await.success();
    assert_eq!(versions_of_managers(&pool.get().await), [POOL.0]);
    assert_eq!(t.at(CRD, "", POOLS).get().await.pointer(STORED), Some(&json!(["v1"])));
    assert_eq!(pool.get().await["spec"], json!({"replicas": 2, "tier": "gold"}));
    assert!(!t.here(CONFIG_MAP, "p").exists().await);
}

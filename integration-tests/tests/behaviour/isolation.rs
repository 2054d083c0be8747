//! One broken part does not stop the rest: a namespace, a kind, a slow webhook, or many failing primaries.

use futures::future::join_all;
use reconcilia_test::{Injection, Request};

use crate::support::*;

/// Refuses everything that is `forbidden`, as RBAC does once the watches have ended.
fn forbid(t: &World, forbidden: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Injection {
    let refusal = t.proxy.inject(Fault::Refuse(403), forbidden);
    t.proxy.cut_watches();
    refusal
}

#[tokio::test]
async fn a_namespace_that_cannot_be_listed_holds_up_only_those_who_need_it() {
    let t = World::new().await;
    let closed = t.namespace().await;
    let operator = t.spawn("mirror", &["--target-namespace", &t.away, "--target-namespace", &closed]).await;
    let needy = t.here(MIRROR, "needy").create(json!({"spec": {"targets": [closed, t.away]}})).await;
    needy.ready().await;
    let namespace = closed.clone();
    let refusal = forbid(&t, move |request| request.namespace == namespace && request.resource == "configmaps");
    let why = format!("cannot list configmaps in {closed}");
    operator.readiness(&why).await;
    assert_eq!(operator.metric("reconcilia_failing_watches", "ConfigMap").await, 1.0);
    assert!(operator.metric("reconcilia_missing_permissions", "").await >= 1.0);

    t.copied(MIRROR, "other").await;
    needy.set_spec(json!({"data": {"k": "new"}})).await;
    needy.unready(&why).await;
    t.copy("needy").has("/data/k", json!("new")).await;

    needy.delete().await;
    t.copy("needy").gone().await;
    assert_has(&needy.has("/status/observedGeneration", json!(3)).await["status"].to_string(), &[&why]);
    operator.metric_reaches("reconcilia_oldest_teardown_seconds", "", 1.0).await;
    drop(refusal);
    needy.gone().await;
    assert!(!t.at(CONFIG_MAP, &closed, "needy").exists().await);
    operator.readiness("200 OK").await;
    assert_eq!(operator.metric("reconcilia_failing_watches", "").await, 0.0);
}

#[tokio::test]
async fn a_forbidden_kind_holds_up_only_the_primaries_whose_node_is_active() {
    let t = World::new().await;
    let refusal = forbid(&t, |request| request.resource == "services");
    let _operator = t
        .keeping(|flow| {
            keep(flow, SERVICE).when(|widget| widget.spec.flag);
            flow.many("copies", copies);
        })
        .await;
    let spec = |flag| json!({"flag": flag, "targets": [t.away], "manifest": json!([service(json!({}))]).to_string()});
    let (active, inactive) = (t.widget("active", spec(true)).await, t.widget("inactive", spec(false)).await);
    inactive.ready().await;
    active.unready("cannot list services").await;
    assert!(t.copy("active").exists().await);

    // Its node may have been active earlier.
    inactive.delete().await;
    inactive.unready("cannot be ruled out").await;
    drop(refusal);
    inactive.gone().await;
    active.ready().await;
}

#[tokio::test]
async fn a_forbidden_kind_that_only_a_condition_reads_does_not_hold_up_teardown() {
    let t = World::new().await;
    let gate =
        async |_: &Script, _: &Widget, cx: &Cx| cx.cache().list::<k8s_openapi::api::core::v1::Secret>().map(|_| true);
    let _operator = t
        .keeping(move |flow| {
            flow.observe::<k8s_openapi::api::core::v1::Secret, _>("secrets", |_| None);
            flow.many("copies", copies).when_with(gate);
        })
        .await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let _refusal = forbid(&t, |request| request.resource == "secrets");
    widget.set_spec(json!({"data": {"k": "new"}})).await;
    widget.unready("cannot list secrets").await;
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn a_target_namespace_that_does_not_exist_hides_nothing() {
    let t = World::new().await;
    let refusal = forbid(&t, |request| request.namespace == "never-made");
    let _operator = t.spawn("mirror", &["--target-namespace", &t.away, "--target-namespace=never-made"]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    mirror.delete().await;
    mirror.gone().await;
    assert!(!copy.exists().await && refusal.hits() > 0);
}

#[tokio::test]
async fn requests_that_hang_in_one_namespace_leave_workers_for_the_others() {
    const MORE_THAN_WORKERS: u32 = 40;
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let slow = t.namespace().await;
    let namespace = slow.clone();
    let held = t.proxy.inject(Fault::Hold, move |request| request.namespace == namespace && request.is_write());
    let create = |number| t.here(MIRROR, &format!("slow-{number}")).create(json!({"spec": {"targets": [slow]}}));
    let waiting = join_all((0..MORE_THAN_WORKERS).map(create)).await;
    operator.metric_reaches("reconcilia_slow_jobs", "", MORE_THAN_WORKERS.into()).await;

    t.copied(MIRROR, "quick").await;
    drop(held);
    join_all(waiting.iter().map(Obj::ready)).await;
}

#[tokio::test]
async fn retries_share_a_budget_that_a_change_does_not_wait_for() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let nowhere = Vec::from_iter((0..20).map(|number| format!("nowhere-{number}")));
    let create = |number| t.here(MIRROR, &format!("failing-{number}")).create(json!({"spec": {"targets": nowhere}}));
    let failing = join_all((0..30).map(create)).await;
    operator.metric_reaches("reconcilia_deferred_retries_total", "", 30.0).await;
    operator.metric_reaches("reconcilia_troubled_primaries", "failing", 30.0).await;

    for mirror in &failing {
        mirror.set_spec(json!({"targets": [t.away]})).await;
    }
    join_all(failing.iter().map(Obj::ready)).await;
}

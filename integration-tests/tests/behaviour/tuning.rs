//! The most attempts, the flags that tune a reconciler, the check of permissions, and asking for the next pass.

use crate::support::*;

fn failing(t: &World) -> Script {
    t.script().pass(|journal, widget, cx| {
        journal.note(format!("attempt {} of {}", cx.attempt(), widget.spec.count));
        Box::pin(async { anyhow::bail!("no luck") })
    })
}

#[tokio::test]
async fn a_pass_gives_up_after_the_most_attempts_until_the_primary_changes() {
    let t = World::new().await;
    let script = failing(&t).with(|setup| _ = setup.max_attempts(100).backoff(MS * 3_600_000, MS * 3_600_000));
    let _running = t
        .start(operator(script), |it| {
            (it.max_attempts, it.backoff_first, it.backoff_max) = (Some(2), Some(MS), Some(MS))
        })
        .await;
    let widget = t.widget("w", json!({})).await;
    for count in [1, 2] {
        let is_stalled = |it: &Value| find_condition(it, "Stalled").is_some_and(|it| it["observedGeneration"] == count);
        widget.until("stalled", is_stalled).await;
        if count == 1 {
            widget.set_spec(json!({"count": 1})).await;
        }
    }
    assert_eq!(t.journal.lines("attempt"), ["attempt 1 of 0", "attempt 2 of 0", "attempt 1 of 1", "attempt 2 of 1"]);
}

#[tokio::test]
async fn a_teardown_never_gives_up() {
    let t = World::new().await;
    let _running = t.run(t.copier().with(|setup| _ = setup.max_attempts(1))).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    let refusals = t.proxy.inject_times(3, Fault::Refuse(403), |request| request.is("delete", "configmaps"));
    widget.delete().await;
    widget.gone().await;
    assert_eq!(refusals.hits(), 3);
}

#[tokio::test]
async fn a_flag_or_a_variable_tunes_a_binary() {
    let t = World::new().await;
    let mirror =
        Binary::ready(t.command("mirror", &["run", "--max-attempts=1"]).env("RECONCILIA_CONCURRENCY", "3")).await;
    let hopeless = t.here(MIRROR, "m").create(json!({"spec": {"targets": ["absent"]}})).await;
    hopeless.until("stalled", |it| find_condition(it, "Stalled").is_some()).await;
    assert_eq!(mirror.metric("controller_runtime_max_concurrent_reconciles", "").await, 3.0);
    for (flag, cause) in [("--concurrency=0", "at least 1"), ("--backoff-max=0s", "between 1ms and 24h")] {
        assert_has(&output(&mut t.command("mirror", &["run", flag]), "").await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn a_missing_permission_fails_the_start_on_request() {
    let t = World::new().await;
    let mut config: Value = serde_json::from_slice(&std::fs::read(t.cluster.kubeconfig()).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = json!(format!("system:serviceaccount:{}:webpage-{}", t.away, t.home));
    config["contexts"][0]["context"]["namespace"] = json!(t.away);
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let run = |flags: &[&str]| {
        let mut command = t.command("webpage", &["run", "--check-permissions"]);
        command.args(flags).env("KUBECONFIG", kubeconfig.path());
        command
    };
    let manifests =
        output(&mut t.command("webpage", &["manifests", "--image=none", "--namespace", &t.away]), "").await.success();
    let mut rbac: Vec<Value> = serde_saphyr::from_multiple(&manifests).unwrap();
    rbac.retain(|object| object["apiVersion"] == "rbac.authorization.k8s.io/v1");
    let apply_without = async |resource: &str| {
        let mut rbac = rbac.clone();
        for rules in rbac.iter_mut().filter_map(|role| role.get_mut("rules")?.as_array_mut()) {
            rules.retain(|rule| rule["resources"] != json!([resource]));
        }
        t.kubectl(&["apply", "-f", "-"], &json!({"apiVersion": "v1", "kind": "List", "items": rbac}).to_string())
            .await
            .success();
    };
    // The server takes a moment to act on a role.
    let lacks_only = async |flags: &[&str], missing: &str, granted: &str| {
        let is_named = async || {
            let refusal = output(&mut run(flags), "").await.failure();
            refusal.contains(missing) && !refusal.contains(granted)
        };
        until(&format!("only {missing} is missing"), is_named).await;
    };
    apply_without("deployments").await;
    lacks_only(&[], &format!("patch deployments.apps in {}", t.home), "services").await;
    apply_without("leases").await;
    lacks_only(&["--leader-elect"], &format!("create leases.coordination.k8s.io in {}", t.away), "deployments").await;
    Binary::ready(&mut run(&[])).await;
}

#[tokio::test]
async fn a_handler_can_ask_whether_another_pass_is_queued() {
    let t = World::new().await;
    let script = t.script().pass(|journal, widget, cx| {
        Box::pin(async move {
            journal.note(format!("queued {} at {}", cx.is_pass_queued(), widget.spec.count));
            until("a change has come", async || widget.spec.count > 0 || cx.is_pass_queued()).await;
            Ok(Outcome::done())
        })
    });
    let _running = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    t.journal.reaches("queued", 1).await;
    widget.set_spec(json!({"count": 1})).await;
    widget.ready().await;
    assert_eq!(t.journal.lines("queued"), ["queued false at 0", "queued false at 1"]);
}

//! Nodes with `active_when`.

use k8s_openapi::api::apps::v1::Deployment;

use crate::support::*;

fn script(t: &World) -> Script {
    let away = t.away.clone();
    t.script().flow(move |flow| {
        let away = away.clone();
        let secret = move |widget: &Widget| Secret { metadata: meta(&away, &widget.name_any()), ..Secret::default() };
        let secret = flow.one("secret", secret).active_when(|widget| widget.spec.flag);
        flow.one("child", |widget| map_in(&widget.namespace().unwrap(), &format!("child-{}", widget.spec.count)))
            .after(secret);
        flow.many("copies", copies);
    })
}

async fn run(t: &World<'_>) -> Running {
    t.start(operator(script(t)), |options| {
        (options.lease_namespace, options.orphan_grace) = (Some(t.home.clone()), MS * 50)
    })
    .await
}

#[tokio::test]
async fn a_node_that_was_never_active_needs_no_right_to_its_kind() {
    let t = World::new().await;
    let _forbidden = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "secrets");
    let _running = run(&t).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    t.swept(&copy.get().await).await;
    assert!(t.proxy.requests().iter().all(|request| request.resource != "secrets"));

    widget.set_spec(json!({"flag": true})).await;
    widget.unready("secret").await;
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn an_inactive_node_and_its_descendants_are_left_alone_until_the_primary_goes() {
    let t = World::new().await;
    let running = run(&t).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let (secret, child) = (t.at(SECRET, &t.away, "w"), t.here(CONFIG_MAP, "child-0"));
    widget.set_spec(json!({"flag": true})).await;
    widget.ready().await;
    let made = [secret.get().await, child.get().await];

    widget.set_spec(json!({"flag": false, "count": 1, "targets": []})).await;
    widget.ready().await;
    assert!(!copy.exists().await, "another node of the child's kind still prunes");
    running.stop().await.unwrap();
    let _running = run(&t).await;
    t.full_pass().await;
    assert_eq!([secret.get().await, child.get().await], made);
    assert!(!t.here(CONFIG_MAP, "child-1").exists().await);

    widget.delete().await;
    widget.gone().await;
    assert!(!secret.exists().await && !child.exists().await);
}

#[tokio::test]
async fn the_sweep_finds_what_only_a_vanished_primary_had_activated() {
    let t = World::new().await;
    let running = run(&t).await;
    let widget = t.widget("w", json!({"flag": true})).await;
    widget.ready().await;
    running.stop().await.unwrap();
    widget.wrench_out().await;
    let secret = t.at(SECRET, &t.away, "w");
    assert!(secret.exists().await);
    let _running = run(&t).await;
    secret.gone().await;
}

#[tokio::test]
async fn the_manifests_grant_what_an_activated_node_needs() {
    let t = World::new().await;
    let _running = t.run_as_installed(script(&t)).await;
    let widget = t.widget("w", json!({"flag": true})).await;
    widget.ready().await;
    widget.delete().await;
    widget.gone().await;
}

#[tokio::test]
async fn what_an_inactive_workload_uses_is_not_pruned() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let settings =
            flow.one("settings", |it| map_in(&it.namespace().unwrap(), &format!("settings-{}", it.spec.count)));
        let pods = flow.one("pods", |_| serde_json::from_value::<Deployment>(workload(0)).unwrap());
        pods.after(settings).active_when(|widget| widget.spec.flag);
    });
    let _running = t.start(operator(script), |options| options.lease_namespace = Some(t.home.clone())).await;
    let widget = t.widget("w", json!({})).await;
    let mut kept = Vec::new();
    for (count, flag) in [(0, false), (1, false), (1, true), (2, false), (2, true)] {
        widget.set_spec(json!({"count": count, "flag": flag})).await;
        widget.ready().await;
        kept.push(t.here(CONFIG_MAP, "").siblings("reconcilia.dev/managed-by").await.len());
    }
    assert_eq!(kept, [1, 1, 1, 2, 1]);
}

#[tokio::test]
async fn an_inactive_node_keeps_no_other_nodes_generated_value_alive() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.one("password", |_| Secret::default()).generate("password").when(|widget| widget.spec.flag);
        flow.one("never", |it| Secret { metadata: meta(&it.namespace().unwrap(), "never"), ..Secret::default() })
            .active_when(|_| false);
    });
    let _running = t.run(script).await;
    let (widget, mut values) = (t.widget("w", json!({})).await, Vec::new());
    for flag in [true, false, true] {
        widget.set_spec(json!({"flag": flag})).await;
        widget.ready().await;
        values.extend(t.here(SECRET, "w").find().await.map(|secret| secret["data"].clone()));
    }
    assert!(values.len() == 2 && values[0] != values[1]);
}

#[tokio::test]
async fn an_inactive_node_is_read_at_its_own_version_and_recorded_again() {
    const GIZMOS: NodeName<Gizmo> = NodeName::new("gizmo");
    let t = World::new().await;
    let script = || {
        let gizmo = |widget: &Widget| Gizmo::new(&widget.namespace().unwrap(), GizmoSpec { targets: Vec::new() });
        let script = t.script().flow(move |flow| {
            flow.one(GIZMOS, gizmo).ready_when(|_| true).active_when(|widget| widget.spec.flag);
        });
        script.pass(|journal, _, cx| {
            Box::pin(async move {
                journal.note(format!("reads {}", cx.live_all(GIZMOS)?.len()));
                Ok(Outcome::done())
            })
        })
    };
    let start = async || t.start(operator(script()), |options| options.lease_namespace = Some(t.home.clone())).await;
    let running = start().await;
    let widget = t.widget("w", json!({"flag": true})).await;
    widget.ready().await;
    running.stop().await.unwrap();
    widget.set_spec(json!({"flag": false})).await;
    let _running = start().await;
    widget.ready().await;
    widget.annotate("kinds.reconcilia.dev/widgets", ()).await;
    t.full_pass().await;
    assert_eq!(
        widget.get().await["metadata"]["annotations"]["kinds.reconcilia.dev/widgets"],
        "Gizmo.tests.reconcilia.dev"
    );
    assert_eq!(t.journal.count("reads 0"), 0);
    widget.delete().await;
    widget.gone().await;
}

#[tokio::test]
async fn one_primarys_failing_activation_holds_up_no_other() {
    let t = World::new().await;
    let _forbidden = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "secrets");
    let reading = script(&t).pass(|_, _, cx| {
        Box::pin(async move { cx.live_all(NodeName::<Secret>::new("secret")).map(|_| Outcome::done()) })
    });
    let _running = t.start(operator(reading), |options| options.lease_namespace = Some(t.home.clone())).await;
    t.widget("active", json!({"flag": true})).await.unready("secret").await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.delete().await;
    widget.gone().await;
}

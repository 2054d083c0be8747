//! Nodes with `active_when`.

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

//! Several reconcilers of one kind in one operator.

use crate::support::*;

fn named(t: &World, name: &'static str, setup: fn(&mut Setup<Script>)) -> Script {
    let away = t.away.clone();
    let flow = move |flow: &Workflow<Script>| {
        let away = away.clone();
        flow.one("map", move |widget: &Widget| map_in(&away, &format!("{}-{name}", widget.name_any())));
    };
    t.script().flow(flow).with(move |it| setup(it.name(name)))
}

#[tokio::test]
async fn two_reconcilers_of_one_primary_keep_their_own_finalizers_dependents_and_conditions() {
    let t = World::new().await;
    let both = || operator(t.copier()).reconcile(named(&t, "backup", |it| _ = it.condition("BackupReady")));
    let running = t.start(both(), |_| {}).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let is_backed_up = |it: &Value| find_condition(it, "BackupReady").is_some_and(|it| it["status"] == "True");
    let stored = widget.until("backed up", is_backed_up).await;
    let mut finalizers =
        Vec::from_iter(stored["metadata"]["finalizers"].as_array().unwrap().iter().flat_map(Value::as_str));
    finalizers.sort();
    assert_eq!(finalizers, [FINALIZER, "reconcilia.dev/widgets.backup"]);
    let backup = t.copy("w-backup");
    assert_eq!(marker(&backup.get().await)["operator"], "widgets.backup");

    running.stop().await.unwrap();
    let (writes, passes) = (t.accepted().len(), t.journal.count("pass w"));
    let _running = t.start(both(), |_| {}).await;
    t.journal.reaches("pass w", passes + 2).await;
    widget.force_pass().await;
    t.journal.reaches("pass w", passes + 4).await;
    assert_eq!(t.accepted().len(), writes, "neither prunes the other's, nor rewrites its status");

    backup.set_finalizers(&["example.com/hold"]).await;
    widget.delete().await;
    widget.has("/metadata/finalizers", json!(["reconcilia.dev/widgets.backup"])).await;
    assert!(!copy.exists().await);
    backup.set_finalizers(&[]).await;
    widget.gone().await;
}

#[tokio::test]
async fn reconcilers_whose_selectors_exclude_each_other_each_write_ready_and_sweep_their_own() {
    let t = World::new().await;
    let both = || {
        operator(named(&t, "a", |it| _ = it.selector("side=a")))
            .reconcile(named(&t, "b", |it| _ = it.selector("side=b")))
    };
    let running = t.start(both(), |_| {}).await;
    let make = async |name, side| {
        t.here(WIDGET, name).create(json!({"metadata": {"labels": {"side": side}}, "spec": {}})).await
    };
    let (left, right) = (make("left", "a").await, make("right", "b").await);
    assert_eq!(left.ready().await["metadata"]["finalizers"], json!(["reconcilia.dev/widgets.a"]));
    assert_eq!(right.ready().await["metadata"]["finalizers"], json!(["reconcilia.dev/widgets.b"]));
    running.stop().await.unwrap();
    right.wrench_out().await;
    let _running = t.start(both(), |options| options.orphan_grace = MS * 50).await;
    t.copy("right-b").gone().await;
    assert!(t.copy("left-a").exists().await && !t.copy("left-b").exists().await);
}

#[tokio::test]
async fn reconcilers_that_would_get_in_each_others_way_are_refused() {
    let t = World::new().await;
    let refusal = async |a, b| t.refusal(operator(a).reconcile(b)).await;
    assert_has(&refusal(named(&t, "a", |_| {}), named(&t, "a", |_| {})).await, &["share one finalizer"]);
    let overlapping = refusal(named(&t, "a", |it| _ = it.selector("x=1")), named(&t, "b", |it| _ = it.selector("y=1")));
    assert_has(&overlapping.await, &["both write Ready", "Setup::condition"]);
    let heir = named(&t, "b", |it| _ = it.former_finalizer(FINALIZER));
    assert_has(&refusal(t.script(), heir).await, &["both release the finalizer reconcilia.dev/widgets"]);
    assert_has(&t.refusal(operator(named(&t, "A.b", |_| {}))).await, &["reconciler name"]);
    let long = t.script().with(|it| _ = it.name(&"a".repeat(60)));
    assert_has(&t.refusal(operator(long)).await, &["longer than 63"]);
}

#[tokio::test]
async fn two_reconcilers_that_both_hold_a_deleted_primary_do_not_answer_each_others_status() {
    let t = World::new().await;
    let both = operator(named(&t, "a", |it| _ = it.selector("side=a")))
        .reconcile(named(&t, "b", |it| _ = it.selector("side=b")));
    let _running = t.start(both, |_| {}).await;
    let widget = t.widget("w", json!({})).await;
    for side in ["a", "b"] {
        widget.label("side", side).await;
        t.copy(&format!("w-{side}")).present().await;
        t.copy(&format!("w-{side}")).set_finalizers(&["example.com/hold"]).await;
    }
    widget.label("side", ()).await;
    widget.delete().await;
    let statuses = || t.accepted().iter().filter(|write| write.name == "w" && write.subresource == "status").count();
    for side in ["a", "b"] {
        t.copy(&format!("w-{side}")).terminating().await;
    }
    let before = statuses();
    for round in 0..10 {
        let body = json!({"metadata": {"labels": {"side": "a"}}, "spec": {}});
        t.here(WIDGET, &format!("other-{round}")).create(body).await.ready().await;
    }
    assert!(statuses() - before < 8, "{} more statuses", statuses() - before);
}

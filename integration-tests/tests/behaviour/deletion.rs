//! The hooks of a primary's end, and their order.

use reconcilia::Reader;

use crate::support::*;

#[tokio::test]
async fn teardown_runs_the_hook_the_graph_and_cleanup_in_order_and_says_what_it_waits_for() {
    let t = World::new().await;
    let operator = t.run(t.mourner(|_| {})).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    t.journal.set("busy", true);
    t.journal.set("broken", true);
    widget.delete().await;
    widget.unready("before_teardown: the backup runs").await;
    t.journal.reaches("before 1", 3).await;
    t.journal.set("busy", false);
    widget.unready("cleanup: it is broken").await;
    assert!(!copy.exists().await);

    operator.kill().await;
    t.journal.set("broken", false);
    let _operator = t.run(t.mourner(|_| {})).await;
    t.journal.reaches("gone 0 Deleted", 1).await;
    assert_eq!((t.journal.count("before 0"), t.journal.lines("cleanup")), (0, vec!["cleanup 0".into()]));
}

#[tokio::test]
async fn cleanup_runs_once_however_stale_the_cache_and_however_often_the_release_is_retried() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(|_| {})).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    let is_release = |request: &reconcilia_test::Request| {
        request.is("patch", "widgets") && request.json()["metadata"]["finalizers"] == json!([])
    };
    let (refusal, loss) = (
        t.proxy.inject_times(3, Fault::Refuse(500), is_release),
        t.proxy.inject_times(1, Fault::LoseAnswer, is_release),
    );
    widget.delete().await;
    refusal.hit().await.unwrap();
    let lag = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
    loss.hit().await.unwrap();
    drop(lag);
    t.journal.reaches("gone", 1).await;
    assert_eq!(t.journal.lines(""), ["pass 0", "before 1", "cleanup 0", "gone 0 Deleted"]);
}

#[tokio::test]
async fn a_hard_delete_in_a_relist_gets_cleanup_and_gone_before_the_namesakes_pass() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(|_| {})).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    t.journal.set("deaf", true);
    let gap = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
    widget.wrench_out().await;
    t.widget("w", json!({"count": 7})).await;
    t.proxy.expire_watches();
    t.journal.reaches("missed", 3).await;
    drop(gap);
    t.journal.set("deaf", false);
    widget.ready().await;
    let mut lines = t.journal.lines("");
    lines.dedup();
    assert_eq!(lines, ["pass 0", "before 1", "cleanup 0", "missed 0 Deleted", "gone 0 Deleted", "pass 7"]);
}

#[tokio::test]
async fn a_primary_that_leaves_keeps_its_dependents_and_is_still_finalised() {
    for by_filter in [false, true] {
        let t = World::new().await;
        let mourner = || t.mourner(|setup| _ = setup.selector("!ignored").filter(|_, widget| !widget.spec.flag));
        let mut operator = t.run(mourner()).await;
        let pairs = [t.copied(WIDGET, "a").await, t.copied(WIDGET, "b").await];
        for (widget, _) in &pairs {
            widget
                .patch(if by_filter {
                    json!({"spec": {"flag": true}})
                } else {
                    json!({"metadata": {"labels": {"ignored": ""}}})
                })
                .await;
        }
        t.journal.reaches("gone 0 Left", 2).await;
        for (widget, copy) in &pairs {
            assert!(copy.exists().await);
            widget.delete().await;
            widget.gone().await;
            assert!(!copy.exists().await);
            // The second is deleted under a process that has never reconciled it.
            operator.stop().await.unwrap();
            operator = t.run(mourner()).await;
        }
        assert_eq!(["pass", "cleanup", "gone"].map(|hook| t.journal.count(hook)), [2; 3]);
    }
}

pub struct Witness(pub Journal);

impl Reconciler for Witness {
    type Primary = Widget;

    fn setup(&self, setup: &mut Setup<Self>) {
        setup.selector("!ignored");
    }

    async fn reconcile(&self, widget: &Widget, _: &Cx) -> Passed {
        self.0.pause_while(&widget.name_any()).await;
        self.0.note(format!("pass {}", widget.name_any()));
        Ok(Outcome::done())
    }

    async fn gone(&self, last: &Widget, reason: Gone, _: &Cx) -> anyhow::Result<()> {
        self.0.note(format!("gone {} {} {reason:?}", last.name_any(), last.spec.count));
        Ok(())
    }

    async fn synced(&self, cache: &Reader) -> anyhow::Result<()> {
        self.0.note(format!("synced {}", cache.keys::<Widget>()?.len()));
        Ok(())
    }
}

/// kopf never calls a delete handler that has no finalizer.
#[tokio::test]
async fn a_gone_handler_needs_no_finalizer_and_no_write() {
    let t = World::new().await;
    let (quick, slow) = (t.widget("quick", json!({})).await, t.widget("slow", json!({})).await);
    t.journal.set("slow", true);
    let _operator = t.start(operator(Witness(t.journal.clone())).observer(), |_| {}).await;
    t.journal.reaches("pass quick", 1).await;
    t.journal.set("slow", false);
    t.journal.reaches("synced", 1).await;
    assert_eq!(t.journal.lines(""), ["pass quick", "pass slow", "synced 2"]);

    quick.set_spec(json!({"count": 5})).await;
    quick.delete().await;
    t.journal.reaches("gone", 1).await;
    slow.label("ignored", "").await;
    t.journal.reaches("gone", 2).await;
    assert_eq!(t.journal.lines("gone"), ["gone quick 5 Deleted", "gone slow 0 Left"]);
    assert!(t.proxy.writes().is_empty() && t.journal.count("synced") == 1);
}

#[tokio::test]
async fn after_a_handler_deletes_its_primary_only_the_finalizers_removal_is_written() {
    let t = World::new().await;
    let script = t.copier().pass(|_, widget, cx| {
        Box::pin(async move {
            cx.delete(widget).await?;
            cx.delete(widget).await?;
            cx.set_label("late", Some("yes")).await?;
            anyhow::bail!("and then it failed")
        })
    });
    let _operator = t.run(script).await;
    t.widget("w", json!({"targets": [t.away]})).await.gone().await;
    let writes: Vec<_> = t
        .proxy
        .writes()
        .iter()
        .map(|write| format!("{} {}{}", write.verb, write.resource, write.subresource))
        .collect();
    assert_eq!(
        writes,
        [
            "patch widgets",
            "create configmaps",
            "delete widgets",
            "delete widgets",
            "delete configmaps",
            "patch widgets"
        ]
    );
}

#[tokio::test]
async fn a_handler_that_is_overtaken_never_touches_the_namesake() {
    let t = World::new().await;
    let script = t.script().pass(|journal, widget, cx| {
        Box::pin(async move {
            if widget.spec.flag {
                journal.pause_while("slow").await;
                cx.set_label("from", Some("old")).await?;
                cx.delete(widget).await?;
            }
            Ok(Outcome::done().condition(if widget.spec.flag { "Old" } else { "New" }, true, "Seen", ""))
        })
    });
    let _operator = t.run(script).await;
    t.journal.set("slow", true);
    let widget = t.widget("w", json!({"flag": true})).await;
    t.journal.reaches("pass", 1).await;
    widget.delete().await;
    t.widget("w", json!({})).await;
    t.journal.set("slow", false);
    let namesake = widget.ready().await;
    assert_eq!((find_condition(&namesake, "Old"), &namesake["metadata"]["labels"]), (None, &Value::Null));
    assert!(t.events("w").await.is_empty());
}

#[tokio::test]
async fn a_namesake_waits_for_the_end_of_a_primary_that_had_left() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(|setup| _ = setup.selector("!ignored"))).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    widget.label("ignored", "").await;
    t.journal.reaches("gone 0 Left", 1).await;
    t.journal.set("broken", true);
    widget.delete().await;
    widget.unready("it is broken").await;
    widget.set_finalizers(&[]).await;
    t.widget("w", json!({"count": 7})).await;
    t.copied(WIDGET, "later").await;
    t.journal.set("broken", false);
    widget.ready().await;
    let lines = t.journal.lines("");
    let position = |line: &str| lines.iter().position(|other| other == line).unwrap();
    assert!(position("cleanup 0") < position("pass 7"), "{lines:?}");
}

#[tokio::test]
async fn a_change_that_takes_a_primary_out_of_the_selector_is_not_overwritten() {
    let t = World::new().await;
    let _operator = t.run(t.copier().with(|setup| _ = setup.selector("!ignored"))).await;
    let held = t.proxy.inject_times(1, Fault::Hold, |request| request.is("patch", "widgets"));
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    held.hit().await.unwrap();
    let left = widget.patch(json!({"metadata": {"labels": {"ignored": ""}, "finalizers": ["other.io/x"]}})).await;
    t.flush().await;
    drop(held);
    let reads =
        || t.proxy.requests().iter().filter(|request| request.is("get", "widgets") && request.name == "w").count();
    until("the conflict and the departure have each been read", async || reads() >= 2).await;
    assert_eq!(widget.get().await, left);
}

#[tokio::test]
async fn teardown_finds_an_unlabelled_child_whose_condition_reads_its_unlabelled_parent() {
    const PARENT: NodeName<Secret> = NodeName::new("parent");
    let t = World::new().await;
    let script = || {
        t.script().flow(|flow| {
            let parent = flow.one(PARENT, |_| Secret::default());
            flow.many("copies", copies)
                .after(parent)
                .when_with(async |_: &Script, _: &Widget, cx: &Cx| cx.live(PARENT).map(|_| true));
        })
    };
    let operator = t.run(script()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    operator.kill().await;
    for dependent in [&copy, &t.here(SECRET, "w")] {
        dependent.patch(json!({"metadata": {"labels": null}})).await;
    }
    widget.delete().await;
    let _operator = t.run(script()).await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

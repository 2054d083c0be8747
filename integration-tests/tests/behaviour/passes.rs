//! When a pass runs, and what comes of it.

use anyhow::{anyhow, ensure};
use k8s_openapi::api::core::v1::Namespace;

use crate::support::*;

#[tokio::test]
async fn our_own_writes_and_routine_metadata_trigger_nothing() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    widget.label("a", "b").await;
    widget.annotate("a", "b").await;
    widget.set_status(json!({"note": "theirs"})).await;
    t.flush().await;
    assert_eq!(t.journal.count("pass w"), 1);

    widget.force_pass().await;
    t.journal.reaches("pass w", 2).await;
    widget.set_finalizers(&[FINALIZER, "other.io/x"]).await;
    t.journal.reaches("pass w", 3).await;
}

#[tokio::test]
async fn triggers_can_be_widened_and_narrowed() {
    let t = World::new().await;
    let script = t.script().with(|setup| {
        setup.trigger_only_on([Trigger::Labels]).also_trigger_on(Trigger::Annotations);
        setup.also_trigger_if(|old, new| old.spec.count != new.spec.count);
    });
    let _operator = t.run(script).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    widget.set_spec(json!({"flag": true})).await;
    t.flush().await;
    assert_eq!(t.journal.count("pass w"), 1);
    widget.label("a", "b").await;
    t.journal.reaches("pass w", 2).await;
    widget.annotate("a", "b").await;
    t.journal.reaches("pass w", 3).await;
    widget.set_spec(json!({"count": 1})).await;
    t.journal.reaches("pass w", 4).await;
}

#[tokio::test]
async fn a_pass_reads_its_own_writes_and_waits_for_no_echo() {
    let t = World::new().await;
    let _operator = t.run(t.copier().pass(|_, _, _| Box::pin(async { Ok(Outcome::done().again_after(MS)) }))).await;
    let held = t.proxy.inject(Fault::Hold, |request| request.verb == "watch" && request.resource == "configmaps");
    let finalizer = t.proxy.inject_times(1, Fault::Hold, |request| request.is("patch", "widgets"));
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    finalizer.hit().await.unwrap();
    let also = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
    drop(finalizer);
    t.journal.reaches("pass w", 5).await;
    widget.ready().await;
    assert_eq!(t.proxy.writes().len(), 3, "the finalizer, the copy and the status");
    drop((held, also));
}

#[tokio::test]
async fn a_strangers_change_that_lands_during_our_write_triggers_a_pass() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let answer = t.proxy.inject_times(1, Fault::HoldAnswer, |request| request.is("create", "configmaps"));
    t.widget("w", json!({"targets": [t.away], "data": {"k": "v"}})).await;
    answer.hit().await.unwrap();
    t.copy("w").patch(json!({"data": {"k": "theirs"}})).await;
    t.flush().await;
    drop(answer);
    t.copy("w").has("/data/k", json!("v")).await;
}

#[tokio::test]
async fn changes_coalesce_and_concurrency_is_bounded() {
    let t = World::new().await;
    let script = t.script().pass(|journal, widget, _| {
        Box::pin(async move {
            journal.pause_while(&widget.name_any()).await;
            journal.note(format!("end {} {}", widget.name_any(), widget.spec.count));
            Ok(Outcome::done())
        })
    });
    let journal = t.journal.clone();
    let script = script.with(move |setup| {
        let journal = journal.clone();
        setup
            .concurrency(2)
            .on_event::<Widget>(Watch::new(), move |_, new| journal.note(format!("event {}", new.unwrap().name_any())));
    });
    let _operator = t.run(script).await;
    for name in ["a", "b"] {
        t.journal.set(name, true);
        t.widget(name, json!({})).await;
        t.journal.reaches(&format!("pass {name}"), 1).await;
    }
    for count in 1..=5 {
        t.here(WIDGET, "a").set_spec(json!({"count": count})).await;
    }
    t.widget("c", json!({})).await;
    t.journal.reaches("event c", 1).await;
    assert_eq!((t.journal.count("pass"), t.journal.count("event a")), (2, 6));
    t.journal.set("a", false);
    t.here(WIDGET, "a").ready().await;
    t.here(WIDGET, "c").ready().await;
    assert_eq!(t.journal.lines("end a"), ["end a 0", "end a 5"]);
}

#[tokio::test]
async fn no_handler_runs_before_the_primarys_cache_is_filled() {
    let t = World::new().await;
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    let refusal = t.proxy.inject(Fault::Refuse(403), |request| request.is("list", "widgets"));
    let _operator = t.run(t.copier()).await;
    until("the list has been tried again", async || refusal.hits() >= 3).await;
    assert_eq!((t.journal.count("pass"), t.proxy.writes().len()), (0, 0));
    drop(refusal);
    widget.ready().await;
}

#[tokio::test]
async fn errors_panics_and_timeouts_are_retried_with_the_attempt_visible() {
    let t = World::new().await;
    let script = t.script().with(|setup| _ = setup.timeout(MS * 300)).pass(|journal, _, cx| {
        Box::pin(async move {
            match cx.attempt() {
                1 => panic!("on purpose"),
                2 => std::future::pending().await,
                3 => Err(Retry::after(MS, anyhow!("soon"))),
                _ if !journal.is("mended") => Err(anyhow!("broken")),
                attempt => {
                    Ok(Outcome::done().replace_status(WidgetStatus { note: format!("after {}", attempt.min(6)) }))
                }
            }
        })
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    let failed = widget.unready("broken").await;
    assert_eq!(
        [&condition(&failed, "Heard")["message"], &condition(&failed, "Reconciling")["status"]],
        ["broken", "True"]
    );
    t.journal.reaches("pass", 6).await;
    t.journal.set("mended", true);
    assert_eq!(widget.ready().await["status"]["note"], "after 6");
    t.warned("w", "broken").await;
    let mut events = t.events("w").await;
    events.sort();
    assert_eq!(
        events,
        ["broken", "panicked: on purpose", "soon", "timed out after 300ms"].map(|text| format!("Warning {text}"))
    );
    assert_eq!(widget.get().await["metadata"]["finalizers"], Value::Null);
}

#[tokio::test]
async fn a_permanent_error_stalls_and_an_own_delay_replaces_the_backoff() {
    let t = World::new().await;
    let script = t.script().pass(|_, widget, _| {
        Box::pin(async move {
            ensure!(widget.spec.count != 1, Retry::never(anyhow!("for good")));
            ensure!(widget.spec.count != 2, Retry::after(Duration::MAX, anyhow!("much later")));
            ensure!(widget.spec.count != 3, "as usual");
            Ok(Outcome::done())
        })
    });
    let _operator = t.run(script).await;
    let (never, later) = (t.widget("never", json!({"count": 1})).await, t.widget("later", json!({"count": 2})).await);
    assert_eq!(condition(&never.unready("for good").await, "Stalled")["status"], "True");
    assert!(find_condition(&later.unready("much later").await, "Stalled").is_none());
    t.widget("usual", json!({"count": 3})).await;
    t.journal.reaches("pass usual", 4).await;
    assert_eq!((t.journal.count("pass never"), t.journal.count("pass later")), (1, 1));
    never.set_spec(json!({"count": 0})).await;
    assert!(find_condition(&never.ready().await, "Stalled").is_none());
}

#[tokio::test]
async fn a_paused_primary_is_left_alone_and_can_still_be_deleted() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let is_paused = |widget: &Value| find_condition(widget, "Paused").is_some_and(|it| it["status"] == "True");
    widget.annotate("reconcilia.dev/paused", "true").await;
    widget.until("paused", is_paused).await;
    widget.set_spec(json!({"data": {"k": "new"}})).await;
    t.flush().await;
    assert_eq!((t.journal.count("pass w"), &copy.get().await["data"]["k"]), (1, &json!("v")));

    widget.annotate("reconcilia.dev/paused", ()).await;
    assert!(!is_paused(&widget.ready().await));
    assert_eq!(copy.get().await["data"]["k"], "new");

    widget.annotate("reconcilia.dev/paused", "true").await;
    widget.until("paused", is_paused).await;
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn a_primary_that_vanishes_at_any_step_is_no_error() {
    for step in 0..3 {
        let t = World::new().await;
        let operator = t.spawn("mirror", &[]).await;
        let held = t.proxy.inject(Fault::Hold, move |request| request.write_number == Some(step));
        let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": [t.away]}})).await;
        held.hit().await.unwrap();
        mirror.wrench_out().await;
        drop(held);
        operator.metric_reaches("workqueue_work_duration_seconds_count", "", 2.0).await;
        t.copy("m").gone().await;
        assert!(!operator.process.stderr().contains("WARN"), "step {step}");
        assert_eq!(operator.metric("controller_runtime_reconcile_errors_total", "").await, 0.0);
    }
}

#[tokio::test]
async fn reconcilers_of_built_in_and_cluster_scoped_kinds_share_their_watches() {
    let t = World::new().await;
    let secrets = Script::<Secret>::new(&t.journal).flow(|flow| _ = flow.one("map", |_| ConfigMap::default()));
    let namespaces =
        Script::<Namespace>::new(&t.journal).flow(|flow| _ = flow.one("map", |of| map_in(&of.name_any(), "greeting")));
    let only_away = format!("kubernetes.io/metadata.name={}", t.away);
    let namespaces = namespaces.with(move |setup| _ = setup.selector(&only_away));
    let _operator = t.start(operator(t.copier()).reconcile(secrets).reconcile(namespaces), |_| {}).await;
    let secret = t.here(SECRET, "s").create(json!({})).await;
    t.here(CONFIG_MAP, "s").present().await;
    assert_eq!(t.copy("greeting").present().await["metadata"]["ownerReferences"][0]["kind"], "Namespace");
    t.copied(WIDGET, "w").await;
    assert_eq!((t.count("list", "configmaps"), t.count("watch", "configmaps")), (1, 1));

    // A Secret has no generation, so any change triggers. Our own finalizer did not.
    assert_eq!(t.journal.count("pass s"), 1);
    secret.label("a", "b").await;
    t.journal.reaches("pass s", 2).await;
    assert!(t.proxy.writes().iter().all(|write| write.subresource.is_empty() || write.resource == "widgets"));
}

#[tokio::test]
async fn an_observer_sends_no_write_even_when_it_fails_or_tries_to() {
    let t = World::new().await;
    let script = t.script().pass(|journal, _, cx| {
        Box::pin(async move {
            let maps = kube::Api::<ConfigMap>::namespaced(cx.client().clone(), "default");
            let refusal = maps.create(&Default::default(), &map_in("default", "never")).await.unwrap_err();
            journal.note(format!("refused {refusal}"));
            cx.set_label("a", Some("b")).await.map(|()| Outcome::done())
        })
    });
    let _operator = t.start(operator(script).observer(), |_| {}).await;
    t.widget("w", json!({})).await;
    t.journal.reaches("refused", 3).await;
    assert_has(&t.journal.lines("refused")[0], &["this operator is an observer"]);
    assert!(t.proxy.writes().is_empty());
}

#[tokio::test]
async fn a_pass_knows_its_first_sight_and_what_the_last_success_saw() {
    let t = World::new().await;
    let script = t.script().pass(|journal, widget, cx| {
        Box::pin(async move {
            journal.note(format!(
                "saw {} {:?} {}",
                cx.is_first_sight(),
                cx.previous().map(|old| old.spec.count),
                widget.spec.count
            ));
            ensure!(widget.spec.count != 2, Retry::never(anyhow!("not two")));
            Ok(if widget.spec.count == 3 { Outcome::done().waiting("for four") } else { Outcome::done() })
        })
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({"count": 1})).await;
    widget.ready().await;
    for (count, message) in [(2, "not two"), (3, "for four")] {
        widget.set_spec(json!({"count": count})).await;
        widget.unready(message).await;
    }
    assert_eq!(t.journal.lines("saw"), ["saw true None 1", "saw false Some(1) 2", "saw false Some(1) 3"]);
}

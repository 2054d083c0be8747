//! Nodes that may fail, that pass over edits, and that have no ownerReference.

use crate::support::*;

#[tokio::test]
async fn a_node_that_may_fail_keeps_the_primary_unready_and_lets_the_pass_succeed() {
    let t = World::new().await;
    let fickle = async |script: &Script, widget: &Widget, _: &Cx| {
        if script.journal.is("broken") {
            return Err(Retry::after(MS * 20, anyhow::anyhow!("no luck")));
        }
        Ok(map_named("fickle")(widget))
    };
    let script = t.script().flow(move |flow| {
        let fickle = flow.one_with("fickle", fickle).may_fail();
        flow.one("child", map_named("child")).after(fickle);
    });
    let script = script.pass(|journal, _, cx| {
        journal.note(format!("attempt {} {:?}", cx.attempt(), Vec::from_iter(cx.report().unwrap().errors())));
        Box::pin(async { Ok(Outcome::done()) })
    });
    t.journal.set("broken", true);
    let _running = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    t.journal.reaches(r#"attempt 1 ["fickle: no luck"]"#, 3).await;
    assert!(find_condition(&widget.unready("fickle: no luck").await, "Heard").is_none(), "on_error has been called");
    t.warned("w", "no luck").await;
    assert!(!t.here(CONFIG_MAP, "child").exists().await);
    t.journal.set("broken", false);
    widget.ready().await;

    let refusal =
        t.proxy.inject(Fault::Refuse(403), |request| request.is("delete", "configmaps") && request.name == "fickle");
    widget.delete().await;
    until("the delete is tried again", async || refusal.hits() > 1).await;
    assert!(widget.exists().await, "a teardown tolerates no failure");
    drop(refusal);
    widget.gone().await;
}

#[tokio::test]
async fn an_edit_starts_a_pass_only_if_the_node_says_so_and_a_deletion_always() {
    let t = World::new().await;
    let journal = t.journal.clone();
    let script = t.script().flow(move |flow| {
        let journal = journal.clone();
        flow.one("map", map_named("map")).when(|widget| widget.name_any() == "w").trigger_if(move |_, new| {
            let value = &new.data.as_ref().unwrap()["k"];
            journal.note(format!("asked {value}"));
            assert!(value != "panic");
            value == "loud"
        });
        flow.many("copies", copies);
    });
    let _running = t.run(script).await;
    t.widget("w", json!({})).await.ready().await;
    let (map, passes) = (t.here(CONFIG_MAP, "map"), t.journal.count("pass w"));
    map.patch(json!({"data": {"k": "quiet"}})).await;
    t.journal.reaches("asked quiet", 1).await;
    t.flush().await;
    assert_eq!((&map.get().await["data"]["k"], t.journal.count("pass w")), (&json!("quiet"), passes));
    for value in ["loud", "panic"] {
        map.patch(json!({"data": {"k": value}})).await;
        map.has("/data/k", json!("v")).await;
    }
    map.delete().await;
    map.present().await;
}

#[tokio::test]
async fn a_dependent_without_an_owner_reference_goes_with_a_primary_that_was_deleted_unseen() {
    let t = World::new().await;
    let script = || {
        t.script().flow(|flow| {
            _ = flow
                .one("map", |widget| map_in(&widget.namespace().unwrap(), &widget.name_any()))
                .without_owner_reference()
        })
    };
    let running = t.run(script()).await;
    let (held, wrenched) = (t.widget("held", json!({})).await, t.widget("wrenched", json!({})).await);
    for widget in [&held, &wrenched] {
        widget.ready().await;
        assert_eq!(t.here(CONFIG_MAP, &widget.name).get().await["metadata"]["ownerReferences"], Value::Null);
    }
    running.stop().await.unwrap();
    held.delete().await;
    wrenched.wrench_out().await;
    let _running = t.run_sweeping(script()).await;
    for widget in [&held, &wrenched] {
        t.here(CONFIG_MAP, &widget.name).gone().await;
    }
}

#[tokio::test]
async fn options_that_need_the_finalizer_are_refused_beside_the_garbage_collector() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.one("a", map_named("a")).garbage_collected().without_owner_reference();
        flow.one("b", map_named("b")).garbage_collected().active_when(|_| true);
    });
    assert_has(&t.refusal(operator(script)).await, &["knows only ownerReferences", "`active_when` records"]);
}

#[tokio::test]
async fn a_node_may_fail_for_a_watch_that_is_forbidden() {
    let t = World::new().await;
    let _forbidden = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "secrets");
    let reading =
        async |_: &Script, widget: &Widget, cx: &Cx| cx.cache().keys::<Secret>().map(|_| map_named("map")(widget));
    let script = t.script().flow(move |flow| _ = flow.one_with("reading", reading).may_fail());
    let _running = t.run(script.with(|setup| _ = setup.watch::<Secret>(Watch::new(), |_, _, _| Ok(Vec::new())))).await;
    let widget = t.widget("w", json!({})).await.unready("reading").await;
    assert_eq!(condition(&widget, "Ready")["reason"], "Waiting");
}

//! Operations of several steps.

use reconcilia::{Operation, Step};

use crate::support::*;

const MOVE: NodeName<Operation> = NodeName::new("move");

/// Notes `NAME KEY` once it is done. It waits while the switch of its name is on, and fails while `broken NAME` is.
fn take(script: &Script, cx: &Cx, name: &str) -> anyhow::Result<Step> {
    anyhow::ensure!(!script.journal.is(&format!("broken {name}")), "it is broken");
    if script.journal.is(name) {
        return Ok(Step::again_after(MS * 20, "not yet"));
    }
    let key = cx.live(MOVE)?.key;
    script.journal.note(format!("step {name} {key}"));
    Step::done_with(format!("{name} of {key}"))
}

/// An earlier node shows the result of the first step in the ConfigMap `w`.
fn mover(t: &World, restarts: bool) -> Script {
    t.script().flow(move |flow| {
        flow.one_with("shown", async |_: &Script, _: &Widget, cx: &Cx| {
            let result = cx.live_all(MOVE)?.pop().and_then(|it| it.result("drain").ok());
            Ok(ConfigMap { data: result.map(|result| [("drain".into(), result)].into()), ..ConfigMap::default() })
        });
        let operation = flow
            .operation(MOVE, async |_: &Script, widget: &Widget, _: &Cx| Ok(widget.spec.name.clone()))
            .step("drain", async |script: &Script, _: &Widget, cx: &Cx| take(script, cx, "drain"))
            .step("switch", async |script: &Script, _: &Widget, cx: &Cx| {
                let shown = cx.live(NodeName::<ConfigMap>::new("shown"))?.data.unwrap_or_default();
                assert_eq!(shown.get("drain"), Some(&cx.live(MOVE)?.result("drain")?));
                take(script, cx, "switch")
            });
        _ = restarts.then(|| operation.restart_on_change());
    })
}

#[tokio::test]
async fn an_operation_shows_its_step_and_resumes_there_after_a_crash() {
    let t = World::new().await;
    t.journal.set("switch", true);
    let operator = t.run_as_installed(mover(&t, false)).await;
    let widget = t.widget("w", json!({"name": "a"})).await;
    widget.unready("step 2 of 2, switch: not yet").await;
    t.here(CONFIG_MAP, "w").has("/data/drain", json!("drain of a")).await;
    operator.kill().await;

    t.journal.set("broken switch", true);
    let _operator = t.run(mover(&t, false)).await;
    widget.unready("step 2 of 2, switch: it is broken").await;
    t.journal.set("switch", false);
    t.journal.set("broken switch", false);
    widget.ready().await;
    t.full_pass().await;
    assert_eq!(t.journal.lines("step"), ["step drain a", "step switch a"]);
    assert!(!t.events("w").await.iter().any(|event| event.contains("panicked")));

    widget.annotate("rerun.reconcilia.dev/move", "1").await;
    t.journal.reaches("step switch a", 2).await;
}

#[tokio::test]
async fn a_change_midway_waits_for_the_end_or_starts_over_as_the_node_says() {
    for (restarts, expected) in
        [(false, &["drain a", "switch a", "drain c", "switch c"][..]), (true, &["drain a", "drain c", "switch c"])]
    {
        let t = World::new().await;
        t.journal.set("switch", true);
        let _operator = t.run(mover(&t, restarts)).await;
        let widget = t.widget("w", json!({"name": "a"})).await;
        widget.unready("switch: not yet").await;
        t.journal.set("drain", true);
        for name in ["b", "c"] {
            widget.set_spec(json!({"name": name})).await;
            widget.unready("not yet").await;
        }
        t.journal.set("drain", false);
        t.journal.set("switch", false);
        widget.ready().await;
        assert_eq!(t.journal.lines("step"), Vec::from_iter(expected.iter().map(|step| format!("step {step}"))));
    }
}

#[tokio::test]
async fn no_step_begins_until_the_one_before_it_is_on_record() {
    let t = World::new().await;
    let _operator = t.run(mover(&t, false)).await;
    let record = t.proxy.inject(Fault::Refuse(500), |request| request.json().to_string().contains("drain of a"));
    let widget = t.widget("w", json!({"name": "a"})).await;
    t.journal.reaches("step drain a", 3).await;
    assert_eq!(t.journal.count("step switch"), 0);
    drop(record);
    widget.ready().await;
}

#[tokio::test]
async fn a_step_is_polled_while_another_node_fails_and_backs_off() {
    let t = World::new().await;
    let script = t.script().with(|setup| _ = setup.backoff(MS * 3_600_000, MS * 3_600_000)).flow(|flow| {
        flow.one("map", |_| map_in("nowhere", "a"));
        flow.operation(MOVE, async |_: &Script, _: &Widget, _: &Cx| Ok(Some("a".into())))
            .step("drain", async |script: &Script, _: &Widget, cx: &Cx| take(script, cx, "drain"));
    });
    t.journal.set("drain", true);
    let _operator = t.run(script).await;
    t.widget("w", json!({})).await;
    t.journal.reaches("pass w", 5).await;
    t.journal.set("drain", false);
    t.journal.reaches("step drain", 1).await;
}

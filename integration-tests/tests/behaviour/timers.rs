//! Timers.

use anyhow::{anyhow, ensure};

use crate::support::*;

async fn tick(this: &Script, widget: &Widget, _: &Cx) -> Passed {
    this.journal.note(format!("tick {} {:?}", widget.name_any(), widget.labels().get("fresh")));
    Ok(Outcome::done())
}

/// In kopf, the delete handler overlaps the timer and then runs twice.
#[tokio::test]
async fn a_deletion_during_a_tick_waits_for_it_and_cleans_up_once() {
    let t = World::new().await;
    let mourner = t.mourner(|setup| {
        setup.timer("slow", Period::every(MS), async |this: &Mourner, _: &Widget, _: &Cx| {
            this.journal.note("tick begins");
            this.journal.pause_while("slow").await;
            this.journal.note("tick ends");
            Ok(Outcome::done())
        });
        setup.filter(|this, widget| {
            this.journal.set("deletion seen", widget.metadata.deletion_timestamp.is_some());
            true
        });
    });
    t.journal.set("slow", true);
    let _operator = t.run(mourner).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    t.journal.reaches("tick begins", 1).await;
    widget.delete().await;
    until("the operator has seen the deletion", async || t.journal.is("deletion seen")).await;
    t.journal.set("slow", false);
    t.journal.reaches("gone", 1).await;
    assert_eq!(t.journal.lines(""), ["pass 0", "tick begins", "tick ends", "before 1", "cleanup 0", "gone 0 Deleted"]);
}

/// In kopf, a condition is asked only on events, so one that depends on the clock stops the timer for good.
#[tokio::test]
async fn a_guard_is_asked_before_every_tick_and_a_skipped_tick_costs_nothing() {
    let t = World::new().await;
    let script = t.script().with(|setup| {
        setup.timer("guarded", Period::fixed_rate(MS * 5), tick).guard(|this, _| {
            this.journal.note("asked");
            this.journal.is("open")
        });
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    assert_eq!(widget.ready().await["metadata"]["finalizers"], Value::Null);
    let calls = || t.proxy.requests().iter().filter(|request| request.verb != "watch").count();
    let before = calls();
    t.journal.gains("asked", 10).await;
    assert_eq!((t.journal.count("tick"), calls()), (0, before));
    t.journal.set("open", true);
    t.journal.reaches("tick w None", 1).await;
    // A label triggers no pass, and the tick sees it all the same.
    widget.label("fresh", "yes").await;
    t.journal.reaches("tick w Some", 1).await;
    assert_eq!(t.journal.count("pass"), 1);
}

#[tokio::test]
async fn no_tick_comes_before_a_successful_pass_or_during_a_pause() {
    let t = World::new().await;
    let script = t.script().with(|setup| _ = setup.timer("t", Period::every(MS * 5), tick));
    let script = script.pass(|_, widget, _| {
        Box::pin(async { if widget.spec.flag { Err(anyhow!("not yet")) } else { Ok(Outcome::done()) } })
    });
    let _operator = t.run(script).await;
    let (widget, _) = (t.widget("w", json!({"flag": true})).await, t.widget("control", json!({})).await);
    t.journal.reaches("pass w", 3).await;
    assert_eq!(t.journal.count("tick w"), 0);
    widget.set_spec(json!({"flag": false})).await;
    t.journal.reaches("tick w", 1).await;
    widget.annotate("reconcilia.dev/paused", "true").await;
    widget.until("paused", |widget| find_condition(widget, "Paused").is_some()).await;
    let ticks = t.journal.count("tick w");
    t.journal.gains("tick control", 5).await;
    assert_eq!(t.journal.count("tick w"), ticks);
    widget.annotate("reconcilia.dev/paused", ()).await;
    t.journal.gains("tick w", 1).await;
}

#[tokio::test]
async fn a_tick_can_fail_and_back_off_update_the_status_and_ask_for_a_pass() {
    let t = World::new().await;
    let script = t.script().with(|setup| {
        setup.timer("rare", Period::every(Duration::MAX), async |_: &Script, _: &Widget, cx: &Cx| {
            ensure!(cx.attempt() == 3, "not yet");
            Ok(Outcome::done().replace_status(WidgetStatus { note: "ticked".into() }).reconcile())
        });
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    t.journal.reaches("pass w", 2).await;
    assert_eq!(widget.ready().await["status"]["note"], "ticked");
    t.warned("w", "timer rare: not yet").await;
}

#[tokio::test]
async fn the_period_can_come_from_the_primary_and_be_a_cron_schedule() {
    let t = World::new().await;
    let script = t.script().with(|setup| {
        let timer = setup.timer("t", Period::cron("0 0 29 2 *", "UTC").unwrap(), tick);
        timer.period_from(|_, widget| {
            widget.spec.name.as_ref().map(|cron| Period::cron(cron, "Asia/Tokyo")).transpose()
        });
    });
    let _operator = t.run(script).await;
    let (widget, leap) = (t.widget("w", json!({})).await, t.widget("leap", json!({})).await);
    leap.ready().await;
    widget.set_spec(json!({"name": "often"})).await;
    widget.unready("timer t: \"often\" is not a cron schedule").await;
    widget.set_spec(json!({"name": "* * * * * *"})).await;
    t.journal.reaches("tick w", 2).await;
    assert_eq!(t.journal.count("tick leap"), 0);
}

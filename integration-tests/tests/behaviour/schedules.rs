//! Timers that outlive the process.

use reconcilia::jiff::{SignedDuration, Timestamp};

use crate::support::*;

const TICKS: &str = "ticks.reconcilia.dev/widgets";
const HOUR: Duration = Duration::from_secs(3600);

async fn tick(script: &Script, _: &Widget, cx: &Cx) -> Passed {
    let is_broken = script.journal.is("broken");
    script.journal.note(format!("{} {}", if is_broken { "failed" } else { "tick" }, cx.due().unwrap()));
    anyhow::ensure!(!is_broken, "it is broken");
    Ok(Outcome::done())
}

/// It ticks every ten hours, and notes what a pass reads of that. The pass fails if the Widget has its flag.
fn scheduler(t: &World, deadline: Duration) -> Script {
    let setup = move |setup: &mut Setup<Script>| {
        setup.timer("backup", Period::fixed_rate(HOUR * 10), tick).catch_up(deadline).condition("Scheduled");
    };
    t.script().with(setup).pass(|journal, widget, cx| {
        Box::pin(async move {
            journal.note(format!("last {}", cx.last_due("backup")?.map_or("none".into(), |due| due.to_string())));
            anyhow::ensure!(!widget.spec.flag, "the flag is set");
            Ok(Outcome::done())
        })
    })
}

/// Makes it look as if no operator had run for so many hours, and returns since when.
async fn turn_back(widget: &Obj, hours: i64) -> Timestamp {
    let through = Timestamp::now() - SignedDuration::from_hours(hours);
    widget.annotate(TICKS, json!({"backup": {"through": through}}).to_string()).await;
    through
}

#[tokio::test]
async fn of_the_ticks_that_fell_due_while_no_process_ran_the_latest_runs_once() {
    let t = World::new().await;
    let operator = t.run_as_installed(scheduler(&t, HOUR * 2)).await;
    let widget = t.widget("w", json!({})).await;
    assert_has(&widget.ready().await["metadata"]["annotations"].to_string(), &[TICKS, "through"]);
    operator.kill().await;

    let due = turn_back(&widget, 31).await + SignedDuration::from_hours(30);
    widget.set_spec(json!({"flag": true})).await;
    let operator = t.run(scheduler(&t, HOUR * 2)).await;
    t.journal.reaches(&format!("last {due}"), 1).await;
    operator.kill().await;
    let _operator = t.run(scheduler(&t, HOUR * 2)).await;
    t.full_pass().await;
    assert_eq!(t.journal.lines("tick"), [format!("tick {due}")]);
}

#[tokio::test]
async fn a_tick_that_is_past_its_deadline_is_reported_and_does_not_run() {
    let t = World::new().await;
    let widget = t.widget("w", json!({})).await;
    turn_back(&widget, 13).await;
    let _operator = t.run(scheduler(&t, HOUR * 2)).await;
    t.warned("w", "has passed its deadline").await;
    t.full_pass().await;
    assert_eq!(t.journal.count("tick"), 0);
}

#[tokio::test]
async fn a_failed_tick_shows_in_its_condition_and_comes_again_with_the_same_date() {
    let t = World::new().await;
    let widget = t.widget("w", json!({})).await;
    let due = turn_back(&widget, 11).await + SignedDuration::from_hours(10);
    t.journal.set("broken", true);
    let operator = t.run(scheduler(&t, HOUR * 2)).await;
    let shows = |status: &'static str| {
        move |it: &Value| find_condition(it, "Scheduled").is_some_and(|it| it["status"] == status)
    };
    let failed = widget.until("failing", shows("False")).await;
    assert_eq!(condition(&failed, "Scheduled")["message"], "timer backup: it is broken");
    assert_eq!(condition(&failed, "Ready")["status"], "True");
    operator.kill().await;
    t.journal.set("broken", false);
    let _operator = t.run(scheduler(&t, HOUR * 2)).await;
    widget.until("mended", shows("True")).await;
    assert!(t.journal.count(&format!("failed {due}")) > 0 && t.journal.lines("tick") == [format!("tick {due}")]);
}

#[tokio::test]
async fn each_tick_of_a_cron_schedule_knows_its_second() {
    for catches_up in [false, true] {
        let t = World::new().await;
        let setup = move |setup: &mut Setup<Script>| {
            let timer = setup.timer("often", Period::cron("* * * * * *", "UTC").unwrap(), tick).jitter(MS * 700);
            _ = catches_up.then(|| timer.catch_up(HOUR));
        };
        let _operator = t.run(t.script().with(setup)).await;
        t.widget("w", json!({})).await;
        t.journal.reaches("tick", 3).await;
        let dates = Vec::from_iter(t.journal.lines("tick").iter().map(|line| line[5..].parse::<Timestamp>().unwrap()));
        assert!(
            dates.is_sorted_by(|a, b| a < b) && dates.iter().all(|date| date.subsec_nanosecond() == 0),
            "{dates:?}"
        );
    }
}

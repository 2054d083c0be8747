//! Daemons.

use crate::support::*;

/// Notes when a daemon's future is dropped, however that comes about.
struct Ending(Journal);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.note("ended");
    }
}

pub async fn follow(this: &Mourner, _: &Widget, daemon: &Daemon<Widget>) -> anyhow::Result<()> {
    let _ending = Ending(this.journal.clone());
    this.journal.note("started");
    anyhow::ensure!(!this.journal.is("failing"), "it fell over");
    while let Some(widget) = daemon.changed().await {
        this.journal.note(format!("saw {}", widget.spec.count));
    }
    this.journal.note("told");
    this.journal.pause_while("stubborn").await;
    Ok(())
}

#[tokio::test]
async fn a_daemon_restarts_sees_changes_and_is_told_to_stop_on_pause_leaving_and_shutdown() {
    let t = World::new().await;
    t.journal.set("failing", true);
    let operator =
        t.run(t.mourner(|setup| _ = setup.daemon("follow", follow).filter(|_, widget| !widget.spec.flag))).await;
    let widget = t.widget("w", json!({})).await;
    t.journal.reaches("started", 3).await;
    assert_eq!(t.journal.lines("")[..2], ["pass 0", "started"]);
    t.warned("w", "daemon follow: it fell over").await;
    t.journal.set("failing", false);
    until("it has stayed up", async || t.journal.count("started") > t.journal.count("ended")).await;
    widget.set_spec(json!({"count": 1})).await;
    t.journal.reaches("saw 1", 1).await;

    let paused = |value: &str| json!({"metadata": {"annotations": {"reconcilia.dev/paused": value}}});
    for (stops, (stop, resume)) in (1..)
        .zip([(paused("true"), paused("false")), (json!({"spec": {"flag": true}}), json!({"spec": {"flag": false}}))])
    {
        let starts = t.journal.count("started");
        widget.patch(stop).await;
        t.journal.reaches("told", stops).await;
        widget.patch(resume).await;
        t.journal.reaches("started", starts + 1).await;
    }
    operator.stop().await.unwrap();
    assert_eq!((t.journal.count("told"), t.journal.count("ended")), (3, t.journal.count("started")));
}

#[tokio::test]
async fn a_stubborn_daemon_is_aborted_before_teardown_begins() {
    let t = World::new().await;
    t.journal.set("stubborn", true);
    let _operator = t.run(t.mourner(|setup| _ = setup.daemon("follow", follow).daemon_deadline(MS * 200))).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    t.journal.reaches("started", 1).await;
    widget.delete().await;
    t.journal.reaches("gone", 1).await;
    assert!(
        t.journal.lines("").ends_with(&["told", "ended", "before 1", "cleanup 0", "gone 0 Deleted"].map(String::from))
    );
}

#[tokio::test]
async fn a_section_keeps_handlers_out_and_a_daemon_that_waits_for_the_lane_still_ends() {
    async fn enter(this: &Mourner, _: &Widget, daemon: &Daemon<Widget>) -> anyhow::Result<()> {
        let _ending = Ending(this.journal.clone());
        this.journal.note("waiting");
        let Some(section) = daemon.enter().await else { return Ok(()) };
        section.set_label("entered", Some("yes")).await?;
        this.journal.note("inside");
        while daemon.changed().await.is_some_and(|widget| widget.spec.count == 0) {}
        this.journal.note("changed");
        std::future::pending().await
    }
    let t = World::new().await;
    let _operator =
        t.run(t.mourner(|setup| _ = setup.daemon("a", enter).daemon("b", enter).daemon_deadline(MS * 200))).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    t.journal.reaches("waiting", 2).await;
    t.journal.reaches("inside", 1).await;
    widget.set_spec(json!({"count": 1})).await;
    t.journal.reaches("changed", 1).await;
    widget.delete().await;
    t.journal.reaches("gone", 1).await;
    assert_eq!(
        t.journal.lines("")[3..],
        ["inside", "changed", "ended", "ended", "before 1", "cleanup 0", "gone 1 Deleted"]
    );
}

#[tokio::test]
async fn passes_run_while_more_daemons_than_workers_are_in_their_sections() {
    async fn sit(this: &Mourner, widget: &Widget, daemon: &Daemon<Widget>) -> anyhow::Result<()> {
        if widget.spec.flag
            && let Some(_section) = daemon.enter().await
        {
            this.journal.note("inside");
            daemon.stopped().await;
            this.journal.note("outside");
        }
        Ok(())
    }
    let t = World::new().await;
    let _operator = t.run(t.mourner(|setup| _ = setup.concurrency(2).daemon("sit", sit))).await;
    for name in ["a", "b", "c"] {
        t.widget(name, json!({"flag": true})).await;
    }
    t.journal.reaches("inside", 3).await;
    t.flush().await;
    assert_eq!(t.journal.count("outside"), 0);
}

//! Leader election, handover and shutdown.

use reconcilia_test::Proxy;

use crate::{daemons::follow, support::*};

pub fn elected(t: &World, seconds: u64) -> impl Fn(&mut Options) {
    move |options| {
        (options.leader_elect, options.lease_namespace, options.lease_duration) =
            (true, Some(t.home.clone()), Duration::from_secs(seconds))
    }
}

async fn leads(binary: &Binary) -> bool {
    binary.metric("leader_election_master_status", "").await == 1.0
}

/// The lease is far longer than a test waits, so only its release can have brought the standby in.
#[tokio::test]
async fn a_standby_is_ready_runs_nothing_and_takes_over_on_sigterm() {
    let t = World::new().await;
    let flags = ["--leader-elect", "--lease-duration=10m", "--lease-namespace", &t.home];
    let leader = t.spawn("mirror", &flags).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    let standby = t.spawn("mirror", &flags).await;
    assert_eq!((leads(&leader).await, leads(&standby).await), (true, false));
    assert_eq!(standby.metric("reconcilia_cache_objects", "").await, 2.0);
    // A counter has no sample until it first counts. The leader's shows that this is its name.
    assert!(leader.metric("workqueue_adds_total", "").await > 0.0);
    assert!(matches!(standby.find_metric("workqueue_adds_total", "").await, None | Some(0.0)));

    let held = t.proxy.inject(Fault::Hold, |request| request.is("patch", "configmaps"));
    mirror.set_spec(json!({"data": {"k": "new"}})).await;
    held.hit().await.unwrap();
    leader.process.signal("TERM").unwrap();
    leader.logs("shutting down").await;
    assert!(!leads(&standby).await);
    drop(held);
    assert!(leader.process.exited().await.unwrap().success());
    until("the standby leads", async || leads(&standby).await).await;
    assert_eq!(t.count("patch", "configmaps"), 1, "the running pass was to finish");
    mirror.delete().await;
    copy.gone().await;
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_everything_before_its_successor_starts() {
    fn busy(setup: &mut Setup<Mourner>) {
        setup.daemon("follow", follow).timer(
            "write",
            Period::every(MS * 10),
            async |this: &Mourner, _: &Widget, cx: &Cx| {
                let who = if this.journal.is("successor") { "new" } else { "old" };
                cx.set_annotation("by", Some(&format!("{who} {}", fastrand::u64(..)))).await.map(|()| Outcome::done())
            },
        );
    }
    let t = World::new().await;
    let widget = t.widget("w", json!({})).await;
    // Both go through the outer proxy, whose log has their writes in one order. Only the leader goes through the inner.
    let inner = Proxy::start(t.proxy.client().await.unwrap()).await.unwrap();
    let mut options = t.options();
    elected(&t, 6)(&mut options);
    let leader = Running::start(operator(t.mourner(busy)), inner.client().await.unwrap(), options);
    t.journal.reaches("started", 1).await;
    let theirs = Journal::default();
    theirs.set("successor", true);
    let _successor = t.start(operator(Mourner { journal: theirs.clone(), setup: busy }), elected(&t, 6)).await;

    let _cut = inner.inject(Fault::Silence, |request| request.resource == "leases");
    theirs.reaches("pass", 1).await;
    assert_eq!((t.journal.count("told"), t.journal.count("ended")), (1, 1));
    assert_has(&leader.ended().await.unwrap_err().to_string(), &["lost the lease", "could not be renewed"]);
    widget
        .until("written by the successor", |widget| {
            widget["metadata"]["annotations"]["by"].as_str().unwrap().starts_with("new")
        })
        .await;
    let by = |write: &reconcilia_test::Request| {
        Some(write.json()["metadata"]["annotations"]["by"].as_str()?[..3].to_owned())
    };
    let mut writers: Vec<_> = t.proxy.writes().iter().filter_map(by).collect();
    writers.dedup();
    assert_eq!(writers, ["old", "new"]);
}

#[tokio::test]
async fn a_new_leader_releases_no_finalizer_on_caches_older_than_its_election() {
    let t = World::new().await;
    let mut options = t.options();
    elected(&t, 600)(&mut options);
    let leader = Running::start(operator(t.copier()), t.client.clone(), options);
    let (widget, _) = t.copied(WIDGET, "w").await;
    let _standby = t.start(operator(t.copier()), elected(&t, 600)).await;
    until("its caches are warm", async || t.count("watch", "configmaps") > 0).await;
    let stale = t.proxy.inject(Fault::Hold, |request| request.resource == "configmaps");
    widget.set_spec(json!({"name": "unseen"})).await;
    widget.ready().await;
    leader.stop().await.unwrap();
    widget
        .patch(json!({"spec": {"targets": []}, "metadata": {"annotations": {"reconcilia.dev/paused": "true"}}}))
        .await;
    widget.until("paused by the new leader", |widget| find_condition(widget, "Paused").is_some()).await;
    widget.delete().await;
    t.widget("later", json!({})).await.ready().await;
    assert!(widget.exists().await && t.count("delete", "configmaps") == 0);
    drop(stale);
    widget.gone().await;
    assert!(!t.copy("unseen").exists().await);
}

#[tokio::test]
async fn a_handler_that_outlasts_the_shutdown_deadline_is_aborted_and_the_lease_released() {
    let t = World::new().await;
    let adjust = |options: &mut Options| {
        elected(&t, 600)(options);
        options.shutdown_deadline = MS * 50;
    };
    let operator = t.start(operator(t.script().pass(|_, _, _| Box::pin(std::future::pending()))), adjust).await;
    t.widget("w", json!({})).await;
    t.journal.reaches("pass", 1).await;
    operator.stop().await.unwrap();
    let lease = t.here(LEASE, &format!("widgets-{}", t.home)).get().await;
    assert_eq!([&lease["spec"]["holderIdentity"], &lease["spec"]["leaseDurationSeconds"]], [&Value::Null, &json!(600)]);
}

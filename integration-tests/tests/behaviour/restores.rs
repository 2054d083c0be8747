//! etcd is restored from a backup while operators run. Each test has a control plane of its own.

use reconcilia_test::Cluster;

use crate::support::*;

async fn cluster_for_widgets() -> Cluster {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&operator(Script::<Widget>::new(&Journal::default())).crds()).await.unwrap();
    cluster
}

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn the_operator_converges_on_the_restored_state() {
    let cluster = cluster_for_widgets().await;
    let t = World::in_cluster(&cluster).await;
    let _operator = t.run(t.mourner(|_| {})).await;
    let (edited, edited_copy) = t.copied(WIDGET, "edited").await;
    let (deleted, deleted_copy) = t.copied(WIDGET, "deleted").await;
    let (pruned, pruned_copy) = t.copied(WIDGET, "pruned").await;
    let before = [edited_copy.get().await, deleted_copy.get().await, pruned_copy.get().await];
    let backup = cluster.back_up().unwrap();

    edited.set_spec(json!({"data": {"k": "future"}})).await;
    pruned.set_spec(json!({"targets": []})).await;
    deleted.delete().await;
    let (_, future_copy) = t.copied(WIDGET, "future").await;
    edited_copy.has("/data/k", json!("future")).await;
    pruned_copy.gone().await;
    deleted.gone().await;
    t.flush().await;
    let cleanups = t.journal.count("cleanup");
    cluster.restore(&backup).await.unwrap();

    t.flush().await;
    assert_eq!([edited_copy.get().await, deleted_copy.get().await, pruned_copy.get().await], before);
    assert!(!future_copy.exists().await);
    assert_eq!(t.journal.count("cleanup"), cleanups + 1, "only the flush has ended since");
    for (widget, copy) in [(edited, edited_copy), (deleted, deleted_copy), (pruned, pruned_copy)] {
        widget.set_spec(json!({"data": {"k": "present"}})).await;
        copy.has("/data/k", json!("present")).await;
        widget.delete().await;
        widget.gone().await;
        assert!(!copy.exists().await);
    }
}

#[tokio::test]
async fn a_restore_is_noticed_although_generations_and_versions_have_come_round_again() {
    let cluster = cluster_for_widgets().await;
    let t = World::in_cluster(&cluster).await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let backup = cluster.back_up().unwrap();
    widget.set_spec(json!({"data": {"k": "future"}})).await;
    let future = widget.ready().await;
    let (lost, lost_copy) = t.copied(WIDGET, "lost").await;
    let highest = version(&lost.get().await);

    let away = t.proxy.inject(Fault::Refuse(503), |_| true);
    cluster.restore(&backup).await.unwrap();
    let stranger = lost_copy.clone().create(json!({"data": {"k": "theirs"}})).await.get().await;
    let filler = t.here(SECRET, "filler").create(json!({})).await;
    while version(&filler.annotate("a", fastrand::u64(..).to_string()).await) <= highest + 10 {}
    widget.set_spec(json!({"data": {"k": "present"}})).await;
    assert_eq!(widget.get().await["metadata"]["generation"], future["metadata"]["generation"]);
    drop(away);

    copy.has("/data/k", json!("present")).await;
    widget.ready().await;
    t.flush().await;
    assert_eq!(lost_copy.get().await, stranger);
}

#[tokio::test]
async fn a_standby_takes_over_after_a_restore() {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&tools::crds(&example("mirror")).unwrap()).await.unwrap();
    let t = World::in_cluster(&cluster).await;
    // The lease outlasts the restore, and any wait of this test.
    let flags = ["--leader-elect", "--lease-duration=10m", "--lease-namespace", &t.home];
    let leader = t.spawn("mirror", &flags).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    let standby = t.spawn("mirror", &flags).await;
    let backup = cluster.back_up().unwrap();
    for round in 0..5 {
        mirror.set_spec(json!({"data": {"k": round.to_string()}})).await;
        copy.has("/data/k", json!(round.to_string())).await;
    }
    cluster.restore(&backup).await.unwrap();

    t.copied(MIRROR, "under-the-leader").await;
    for replica in [&leader, &standby] {
        replica.metric_reaches("reconcilia_restores_total", "", 1.0).await;
        replica.readiness("200 OK").await;
    }
    assert_eq!(standby.metric("leader_election_master_status", "").await, 0.0);
    leader.process.signal("TERM").unwrap();
    assert!(leader.process.exited().await.unwrap().success());
    t.copied(MIRROR, "under-the-standby").await;
    assert_eq!(copy.get().await["data"]["k"], "v");
}

#[tokio::test]
async fn a_leader_that_leaves_does_not_release_a_successors_lease_whose_version_has_come_round_again() {
    let cluster = cluster_for_widgets().await;
    let t = World::in_cluster(&cluster).await;
    let lease = t.here(LEASE, &format!("widgets-{}", t.home)).create(json!({"spec": {}})).await;
    let backup = cluster.back_up().unwrap();
    // The server writes some versions itself as it starts again.
    for number in 0..100 {
        lease.annotate("padding", number.to_string()).await;
    }
    let leader = t.start(operator(t.copier()), crate::election::elected(&t, 600)).await;
    let its_version = version(&lease.until("taken", |lease| lease["spec"]["holderIdentity"].is_string()).await);
    t.flush().await;

    let _blind = t.proxy.inject(Fault::Hold, |it| it.resource == "leases" && matches!(it.verb, "list" | "watch"));
    cluster.restore(&backup).await.unwrap();
    let renewal = |number: u32| json!({"spec": {"holderIdentity": "successor", "leaseTransitions": number}});
    for number in 0.. {
        if version(&lease.patch(renewal(number)).await) >= its_version {
            break;
        }
    }
    leader.stop().await.unwrap();
    assert_eq!(lease.get().await["spec"]["holderIdentity"], "successor");
}

//! Replicas share the primaries.

use std::collections::BTreeSet;

use futures::{channel::mpsc, future::join_all};
use reconcilia_test::Proxy;

use crate::{daemons::follow, deletion::Witness, support::*};

const LEASE: Type = ("coordination.k8s.io/v1", "Lease", "leases");

/// Far longer than a test waits, so nothing that happens is due to an expiry.
pub const LONG: Duration = Duration::from_secs(120);

pub fn sharded(t: &World, duration: Duration) -> impl Fn(&mut Options) {
    move |options| {
        (options.shard, options.lease_namespace, options.lease_duration) = (true, Some(t.home.clone()), duration)
    }
}

async fn spawn(t: &World<'_>, duration: &str) -> Binary {
    t.spawn("mirror", &["--shard", "--lease-duration", duration, "--lease-namespace", &t.home, "--orphan-grace=1s"])
        .await
}

pub async fn hold_all_buckets(replicas: &[&Binary]) {
    let is_even = async || {
        let held = join_all(replicas.iter().map(|it| it.find_metric("reconcilia_held_buckets", ""))).await;
        let held = Vec::from_iter(held.into_iter().map(|count| count.unwrap_or_default() as usize));
        held.iter().sum::<usize>() == 64 && held.iter().all(|count| count.abs_diff(64 / replicas.len()) <= 1)
    };
    until("the replicas hold equal shares", is_even).await;
}

async fn leases(t: &World<'_>, role: &str) -> Vec<Value> {
    let mut all = t.here(LEASE, "").siblings("").await;
    all.retain(|lease| lease["metadata"]["name"].as_str().unwrap().contains(role));
    all
}

/// The numbers of buckets that the members hold, in order.
async fn shares(t: &World<'_>) -> Vec<usize> {
    let (buckets, members) = (leases(t, ".bucket-").await, leases(t, ".member-").await);
    let holders = members.iter().map(|member| &member["spec"]["holderIdentity"]).filter(|holder| !holder.is_null());
    let mut shares = Vec::from_iter(
        holders.map(|holder| buckets.iter().filter(|it| it["spec"]["holderIdentity"] == *holder).count()),
    );
    shares.sort();
    shares
}

pub async fn shares_become(t: &World<'_>, wanted: &[usize]) {
    until(&format!("the members hold {wanted:?} buckets"), async || shares(t).await == wanted).await;
}

async fn total(replicas: &[&Binary], metric: &str, label: &str) -> f64 {
    join_all(replicas.iter().map(|replica| replica.find_metric(metric, label))).await.into_iter().flatten().sum()
}

#[tokio::test]
async fn replicas_join_and_leave_with_no_write_but_to_the_leases_and_keep_only_their_own_dependents() {
    let t = World::new().await;
    let first = spawn(&t, "2m").await;
    let names = Vec::from_iter((0..24).map(|number| format!("m{number}")));
    let mirrors = join_all(names.iter().map(|name| t.copied(MIRROR, name))).await;
    let writes = t.accepted().len();

    let (second, third) = (spawn(&t, "2m").await, spawn(&t, "2m").await);
    let all = [&first, &second, &third];
    hold_all_buckets(&all).await;
    until("each copy is in one cache", async || total(&all, "reconcilia_cache_objects", "ConfigMap").await == 24.0)
        .await;
    assert_eq!(total(&all, "reconcilia_cache_objects", "Mirror").await, 3.0 * 24.0);
    assert!(first.metric("reconcilia_handover_seconds_count", "give").await >= 42.0);
    until("one stands for the leader", async || total(&all, "leader_election_master_status", "").await == 1.0).await;
    let served = first.fetch("/metrics").await;
    queried_metrics().iter().filter(|name| is_about_shards(name)).for_each(|name| assert_has(&served, &[name]));

    let table = output(&mut t.command("mirror", &["shards"]), "").await.success();
    let rows = Vec::from_iter(table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(
        (rows.len(), rows.iter().map(|row| row[2].parse::<usize>().unwrap()).sum::<usize>()),
        (3, 24),
        "{table}"
    );
    let place = output(&mut t.command("mirror", &["shards", "m0", "-n", &t.home]), "").await.success();
    let bucket = place.split_once("bucket ").unwrap().1.split(',').next().unwrap();
    assert_has(&place, &[rows.iter().find(|row| row[4].contains(bucket)).unwrap()[0]]);

    let before = leases(&t, ".bucket-").await;
    let passes = total(&[&second, &third], "controller_runtime_reconcile_total", "success").await;
    let own = first.metric("reconcilia_cache_objects", "ConfigMap").await;
    let held = first.metric("reconcilia_held_buckets", "").await;
    first.process.signal("TERM").unwrap();
    assert!(first.process.exited().await.unwrap().success());
    hold_all_buckets(&[&second, &third]).await;
    let moved = leases(&t, ".bucket-").await.into_iter().filter(|lease| !before.contains(lease)).count();
    assert_eq!(moved as f64, held);
    let has_passed =
        async || total(&[&second, &third], "controller_runtime_reconcile_total", "success").await >= passes + own;
    until("its primaries have had a pass", has_passed).await;
    assert_eq!(t.accepted().len(), writes);
    assert_eq!(total(&[&second, &third], "reconcilia_restores_total", "").await, 0.0);
    until("its Lease is deleted", async || leases(&t, ".member-").await.len() == 2).await;

    for (mirror, copy) in &mirrors {
        mirror.delete().await;
        copy.gone().await;
    }
}

#[tokio::test]
async fn three_processes_converge_under_load_while_they_are_killed_stopped_and_replaced() {
    let t = World::new().await;
    let [killed, stopped, terminated] = [spawn(&t, "8s").await, spawn(&t, "8s").await, spawn(&t, "8s").await];
    hold_all_buckets(&[&killed, &stopped, &terminated]).await;
    let names = Vec::from_iter((0..30).map(|number| format!("m{number}")));
    let mut mirrors = join_all(names.iter().map(|name| t.copied(MIRROR, name))).await;
    let edit = async |mirrors: &[(Obj, Obj)], round: &str| {
        join_all(mirrors.iter().map(|(mirror, _)| mirror.set_spec(json!({"data": {"k": round}})))).await;
    };

    edit(&mirrors, "one").await;
    drop(killed);
    stopped.process.signal("STOP").unwrap();
    let doomed = mirrors.split_off(20);
    join_all(doomed[..5].iter().map(|(mirror, _)| mirror.delete())).await;
    join_all(doomed[5..].iter().map(|(mirror, _)| mirror.wrench_out())).await;
    let (fourth, fifth) = (spawn(&t, "8s").await, spawn(&t, "8s").await);
    edit(&mirrors, "two").await;
    terminated.process.signal("TERM").unwrap();
    hold_all_buckets(&[&fourth, &fifth]).await;

    edit(&mirrors, "three").await;
    stopped.process.signal("CONT").unwrap();
    assert!(!stopped.process.exited().await.unwrap().success());
    assert_has(&stopped.process.stderr(), &["lost the lease"]);
    for (mirror, copy) in &mirrors {
        mirror.ready().await;
        copy.has("/data/k", json!("three")).await;
    }
    for (mirror, copy) in &doomed {
        mirror.gone().await;
        copy.gone().await;
    }
    assert_eq!(fourth.metric("reconcilia_unheld_buckets", "").await, 0.0);
}

#[tokio::test]
async fn a_slow_handler_holds_up_only_its_own_bucket_and_its_daemon_ends_before_the_next_starts() {
    fn stubborn(setup: &mut Setup<Mourner>) {
        setup.daemon("follow", follow).daemon_deadline(LONG);
    }
    let t = World::new().await;
    t.widget("w", json!({})).await;
    let first = t.start(operator(t.mourner(stubborn)), sharded(&t, LONG)).await;
    t.journal.reaches("started", 1).await;
    t.journal.set("stubborn", true);
    let stopping = tokio::spawn(first.stop());
    t.journal.reaches("told", 1).await;

    let theirs = Journal::default();
    let _second = t.start(operator(Mourner { journal: theirs.clone(), setup: stubborn }), sharded(&t, LONG)).await;
    shares_become(&t, &[1, 63]).await;
    assert_eq!((theirs.count("pass"), t.journal.count("ended")), (0, 0));
    t.journal.set("stubborn", false);
    theirs.reaches("started", 1).await;
    assert_eq!(t.journal.count("ended"), 1);
    stopping.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_replica_whose_caches_have_not_filled_takes_nothing_and_one_that_is_cut_off_stops_first() {
    fn daemon(setup: &mut Setup<Mourner>) {
        setup.daemon("follow", follow);
    }
    let (t, duration) = (World::new().await, Duration::from_secs(8));
    t.widget("w", json!({})).await;
    let (inner, mut options) = (Proxy::start(t.proxy.client().await.unwrap()).await.unwrap(), t.options());
    sharded(&t, duration)(&mut options);
    let first = Running::start(operator(t.mourner(daemon)), inner.client().await.unwrap(), options);
    t.journal.reaches("started", 1).await;
    shares_become(&t, &[64]).await;

    let (theirs, blind) = (Journal::default(), t.proxy.inject(Fault::Refuse(403), |it| it.is("list", "configmaps")));
    let _second = t.start(operator(Mourner { journal: theirs.clone(), setup: daemon }), sharded(&t, duration)).await;
    until("it has tried for a while", async || blind.hits() >= 4).await;
    assert_eq!(shares(&t).await, [64]);

    let _cut = inner.inject(Fault::Silence, |request| request.resource == "leases");
    t.journal.set("stubborn", true);
    inner.cut_watches();
    drop(blind);
    theirs.reaches("pass", 1).await;
    assert_eq!((t.journal.count("told"), t.journal.count("ended")), (1, 1));
    assert_has(&first.ended().await.unwrap_err().to_string(), &["lost the lease", "could not be renewed"]);
}

#[tokio::test]
async fn a_key_from_a_stream_reaches_the_replica_that_serves_it() {
    let t = World::new().await;
    let (keys, stream) = mpsc::unbounded();
    let (stream, theirs) = (std::sync::Mutex::new(Some(stream)), Journal::default());
    let reader = t.script().with(move |setup| _ = stream.lock().unwrap().take().map(|stream| setup.stream(stream)));
    let _reader = t.start(operator(reader), sharded(&t, LONG)).await;
    let _other = t.start(operator(Script::<Widget>::new(&theirs)), sharded(&t, LONG)).await;
    shares_become(&t, &[32, 32]).await;
    let names = Vec::from_iter((0..40).map(|number| format!("w{number:02}")));
    join_all(names.iter().map(async |name| t.widget(name, json!({})).await.ready().await)).await;

    let passes = |name: &String| theirs.count(&format!("pass {name}"));
    let name = names.iter().find(|name| passes(name) > 0).unwrap();
    for _ in 0..2 {
        let before = passes(name);
        keys.unbounded_send(Key::new(&t.home, name)).unwrap();
        until("it has had another pass", async || passes(name) > before).await;
    }
    assert_eq!(t.journal.count(&format!("pass {name}")), 0);
}

#[tokio::test]
async fn a_key_that_is_still_to_be_passed_on_survives_a_shutdown() {
    let t = World::new().await;
    let (keys, stream) = mpsc::unbounded();
    let (stream, theirs) = (std::sync::Mutex::new(Some(stream)), Journal::default());
    let reader = t.script().with(move |setup| {
        _ = stream.lock().unwrap().take().map(|stream| setup.stream(stream));
    });
    let reader = t.start(operator(reader), sharded(&t, LONG)).await;
    let _other = t.start(operator(Script::<Widget>::new(&theirs)), sharded(&t, LONG)).await;
    shares_become(&t, &[32, 32]).await;
    let names = Vec::from_iter((0..40).map(|number| format!("w{number:02}")));
    join_all(names.iter().map(async |name| t.widget(name, json!({})).await.ready().await)).await;

    let passes = |name: &String| theirs.count(&format!("pass {name}"));
    let name = names.iter().find(|name| passes(name) > 0).unwrap();
    let before = passes(name);
    keys.unbounded_send(Key::new(&t.home, name)).unwrap();
    until("the key has been read", async || keys.is_empty()).await;
    reader.stop().await.unwrap();
    until("it has had another pass", async || passes(name) > before).await;
}

#[tokio::test]
async fn each_replica_polls_and_acts_on_its_own_primaries() {
    let (t, theirs) = (World::new().await, Journal::default());
    let names = Vec::from_iter((0..20).map(|number| format!("w{number:02}")));
    let poller = |journal: &Journal| {
        let keys = Vec::from_iter(names.iter().map(|name| Key::new(&t.home, name)));
        Script::<Widget>::new(journal)
            .with(move |setup| {
                let keys = keys.clone();
                setup.poll(MS * 20, move |this| {
                    std::future::ready(Ok(keys.iter().map(|key| (key.clone(), this.journal.is("news"))).collect()))
                });
            })
            .pass(|journal, widget, _| {
                journal.is("news").then(|| journal.note(format!("heard {}", widget.name_any())));
                Box::pin(async { Ok(Outcome::done()) })
            })
    };
    let _first = t.start(operator(poller(&t.journal)), sharded(&t, LONG)).await;
    let _second = t.start(operator(poller(&theirs)), sharded(&t, LONG)).await;
    shares_become(&t, &[32, 32]).await;
    join_all(names.iter().map(async |name| t.widget(name, json!({})).await.ready().await)).await;

    let journals = [&t.journal, &theirs];
    journals.iter().for_each(|journal| journal.set("news", true));
    let hearers = |name: &String| journals.iter().filter(|it| it.count(&format!("heard {name}")) > 0).count();
    until("each has heard the news", async || names.iter().all(|name| hearers(name) > 0)).await;
    assert!(names.iter().all(|name| hearers(name) == 1) && journals.iter().all(|it| it.count("heard") > 0));
}

#[tokio::test]
async fn each_replica_calls_synced_once_after_its_own_primaries_and_with_all_in_its_reader() {
    let (t, theirs) = (World::new().await, Journal::default());
    join_all((0..20).map(async |number| t.widget(&format!("w{number:02}"), json!({})).await)).await;
    let first = t.start(operator(Witness(t.journal.clone())), sharded(&t, LONG)).await;
    t.journal.reaches("synced", 1).await;
    assert_eq!(BTreeSet::from_iter(t.journal.lines("").into_iter().take_while(|it| it != "synced 20")).len(), 20);

    let _second = t.start(operator(Witness(theirs.clone())), sharded(&t, LONG)).await;
    theirs.reaches("synced", 1).await;
    let own = BTreeSet::from_iter(theirs.lines("").into_iter().take_while(|it| it != "synced 20"));
    assert!((1..20).contains(&own.len()) && own == BTreeSet::from_iter(theirs.lines("pass")), "{own:?}");

    first.stop().await.unwrap();
    until("it has had them all", async || BTreeSet::from_iter(theirs.lines("pass")).len() == 20).await;
    for journal in [&t.journal, &theirs] {
        assert_eq!((journal.lines("synced"), journal.count("gone")), (vec!["synced 20".to_owned()], 0));
    }
}

#[tokio::test]
async fn a_reader_sees_the_dependents_of_another_replicas_primaries() {
    let t = World::new().await;
    let reader = |journal: &Journal| {
        Script::<Widget>::new(journal).flow(|flow| _ = flow.many("copies", copies)).pass(|journal, widget, cx| {
            Box::pin(async move {
                if widget.spec.flag {
                    let key = |number| Key::new(&widget.spec.targets[0], &format!("w{number:02}"));
                    let found = (0..20).filter_map(|number| cx.cache().get::<ConfigMap>(&key(number)).transpose());
                    journal.note(format!("found {}", found.collect::<Result<Vec<_>, _>>()?.len()));
                    journal.note(format!("listed {}", cx.cache().keys::<ConfigMap>()?.len()));
                }
                Ok(Outcome::done())
            })
        })
    };
    let _first = t.start(operator(reader(&t.journal)), sharded(&t, LONG)).await;
    let names = Vec::from_iter((0..20).map(|number| format!("w{number:02}")));
    let widgets = join_all(names.iter().map(|name| t.copied(WIDGET, name))).await;
    let _second = t.start(operator(reader(&t.journal)), sharded(&t, LONG)).await;
    shares_become(&t, &[32, 32]).await;
    join_all(widgets.iter().map(|(widget, _)| widget.set_spec(json!({"flag": true})))).await;
    t.journal.reaches("listed", 20).await;
    assert!(t.journal.lines("found").iter().chain(&t.journal.lines("listed")).all(|line| line.ends_with(" 20")));
}

#[tokio::test]
async fn while_idle_each_replica_renews_its_own_lease_and_one_the_elections() {
    let t = World::new().await;
    let all = [spawn(&t, "15s").await, spawn(&t, "15s").await, spawn(&t, "15s").await];
    hold_all_buckets(&all.each_ref()).await;
    let known = t.proxy.requests().len();
    let count =
        |role: &str| t.proxy.requests()[known..].iter().filter(|it| it.is_write() && it.name.contains(role)).count();
    until("each has renewed a few times", async || count(".member-") >= 18).await;
    let (members, buckets, all) = (count(".member-"), count(".bucket-"), count(""));
    assert!(buckets == 0 && (1..=members / 2).contains(&(all - members)), "{members}, {buckets}, {all}");
}

#[tokio::test]
async fn a_rollout_to_shards_and_back_never_has_both_at_work() {
    let t = World::new().await;
    let elected = ["--leader-elect", "--lease-duration=2m", "--lease-namespace", &t.home];
    let leader = t.spawn("mirror", &elected).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    let (first, second) = (spawn(&t, "2m").await, spawn(&t, "2m").await);
    let has_worked = async |replica: &Binary| replica.find_metric("workqueue_adds_total", "").await > Some(0.0);
    let edit = async |round: &str| {
        mirror.set_spec(json!({"data": {"k": round}})).await;
        copy.has("/data/k", json!(round)).await;
    };
    shares_become(&t, &[0, 0]).await;
    edit("elected").await;
    assert!(!has_worked(&first).await && !has_worked(&second).await);

    leader.process.signal("TERM").unwrap();
    hold_all_buckets(&[&first, &second]).await;
    let standby = t.spawn("mirror", &elected).await;
    first.process.signal("TERM").unwrap();
    first.process.exited().await.unwrap();
    edit("sharded").await;
    assert!(!has_worked(&standby).await);
    second.process.signal("TERM").unwrap();
    edit("elected again").await;
    until("the standby has taken over", async || has_worked(&standby).await).await;
}

#[tokio::test]
async fn a_deleted_bucket_lease_is_made_again_and_a_strangers_is_left_alone() {
    let t = World::new().await;
    let name = |bucket: &str| format!("mirror-{}.bucket-{bucket}", t.home);
    let stranger = t.here(LEASE, &name("07")).create(json!({"spec": {}})).await;
    let (before, replica) = (stranger.get().await, spawn(&t, "8s").await);
    replica.logs("lacks our label").await;
    replica.metric_reaches("reconcilia_held_buckets", "", 63.0).await;
    assert_eq!((stranger.get().await, replica.metric("reconcilia_unheld_buckets", "").await), (before, 1.0));
    assert_has(&output(&mut t.command("mirror", &["shards"]), "").await.success(), &["nobody", "1: 07"]);

    stranger.delete().await;
    t.here(LEASE, &name("08")).delete().await;
    shares_become(&t, &[64]).await;
    hold_all_buckets(&[&replica]).await;
}

#[tokio::test]
async fn a_member_whose_lease_loses_its_label_stops_and_another_takes_its_buckets() {
    let t = World::new().await;
    let first = spawn(&t, "8s").await;
    hold_all_buckets(&[&first]).await;
    let name = leases(&t, ".member-").await[0]["metadata"]["name"].clone();
    let second = spawn(&t, "8s").await;
    hold_all_buckets(&[&first, &second]).await;

    t.here(LEASE, name.as_str().unwrap()).label("reconcilia.dev/shards-of", ()).await;
    assert!(!first.process.exited().await.unwrap().success());
    assert_has(&first.process.stderr(), &["it has lost its label"]);
    hold_all_buckets(&[&second]).await;
}

#[tokio::test]
async fn claims_that_keep_failing_hold_up_neither_the_others_nor_a_revocation() {
    let t = World::new().await;
    let is_early = |name: &str| name.contains(".bucket-0") || name.contains(".bucket-1");
    let _refusal = t.proxy.inject(Fault::Refuse(403), move |it| it.is_write() && is_early(&it.name));
    let killed = spawn(&t, "8s").await;
    killed.metric_reaches("reconcilia_held_buckets", "", 44.0).await;
    let survivor = spawn(&t, "8s").await;
    drop(killed);
    survivor.metric_reaches("reconcilia_held_buckets", "", 44.0).await;
    assert_eq!(survivor.metric("reconcilia_unheld_buckets", "").await, 20.0);
}

#[tokio::test]
async fn sharding_is_refused_with_election_and_for_an_observer() {
    let t = World::new().await;
    assert_has(
        &output(&mut t.command("mirror", &["run", "--shard", "--leader-elect"]), "").await.failure(),
        &["not both"],
    );
    let mut manifests = t.command("sidecar", &["manifests", "--image=none", "--namespace=a", "--shard"]);
    assert_has(&output(&mut manifests, "").await.failure(), &["an observer"]);
    assert_has(&output(&mut t.command("mirror", &["shards"]), "").await.failure(), &["has no shards"]);
}

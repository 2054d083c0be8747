//! No orphan is left, however a primary goes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::{StreamExt, future::join_all};
use kube::api::{DeleteParams, DynamicObject};
use kube_runtime::watcher;

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn two_thousand_primaries_deleted_right_after_creation_leave_nothing() {
    let t = World::new().await;
    let _operator = Binary::ready(t.command("mirror", &["run"]).env("KUBECONFIG", t.cluster.kubeconfig())).await;
    // The race shows as a deletion of an object that has a finalizer and was never terminating.
    let hits = Arc::new(AtomicUsize::new(0));
    let (counter, events) = (hits.clone(), watcher(t.here(MIRROR, "").api, watcher::Config::default()));
    let _witness = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(events.for_each(move |event| {
        if let Ok(watcher::Event::Delete(last)) = event {
            counter.fetch_add(
                usize::from(!last.finalizers().is_empty() && last.metadata.deletion_timestamp.is_none()),
                SeqCst,
            );
        }
        async {}
    })));
    let made = AtomicUsize::new(0);
    let client = async |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        while let number = made.fetch_add(1, SeqCst)
            && (number < 2000 || number < 20_000 && hits.load(SeqCst) == 0)
        {
            let mirror = t
                .here(MIRROR, &format!("m{number}"))
                .create(json!({"spec": {"targets": [t.away], "data": {"k": "v"}}}))
                .await;
            tokio::time::sleep(Duration::from_micros(rng.u64(..=6000))).await;
            mirror.delete().await;
        }
    };
    join_all((0..4).map(client)).await;
    until("the Mirrors are gone", async || t.here(MIRROR, "").siblings("").await.is_empty()).await;
    let (last, _) = t.copied(MIRROR, "last").await;
    last.delete().await;
    until("no copy is left", async || t.copy("").siblings("reconcilia.dev/owner-uid").await.is_empty()).await;
    println!("the race was hit {} times in {} tries", hits.load(SeqCst), made.load(SeqCst) - 4);
    assert!(hits.load(SeqCst) > 0);
}

/// A webhook stops the DELETE after the server has seen no finalizer, and lets it go on once the copy exists.
#[tokio::test]
async fn a_delete_that_overtakes_an_acknowledged_finalizer_leaves_nothing() {
    let t = World::new().await;
    let _webhook = Webhook::start(&t, &["DELETE"], "widgets", None).await;
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    t.journal.set("admission", true);
    let admitted = t.journal.count("admit");
    let meanwhile = async {
        t.journal.reaches("admit", admitted + 1).await;
        let operator = t.run(t.copier()).await;
        assert_eq!(widget.ready().await["metadata"]["finalizers"], json!([FINALIZER]));
        assert!(t.copy("w").exists().await);
        let blind = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
        t.journal.set("admission", false);
        (operator, blind)
    };
    let ((), (_operator, blind)) = tokio::join!(widget.delete(), meanwhile);
    assert!(!widget.exists().await && t.copy("w").exists().await, "the finalizer was to lose");
    drop(blind);
    t.copy("w").gone().await;
}

#[tokio::test]
async fn a_stripped_finalizer_leaves_nothing_while_the_operator_runs() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    widget.set_finalizers(&[]).await;
    widget.has("/metadata/finalizers", json!([FINALIZER])).await;
    let blind = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
    widget.wrench_out().await;
    drop(blind);
    copy.gone().await;
}

#[tokio::test]
async fn a_stripped_finalizer_is_swept_after_the_grace_if_the_operator_was_down() {
    let t = World::new().await;
    let operator = t.run(t.copier()).await;
    let ((widget, copy), (_, kept)) = (t.copied(WIDGET, "w").await, t.copied(WIDGET, "kept").await);
    operator.kill().await;
    widget.wrench_out().await;

    let patient = t.run(t.copier()).await;
    t.flush().await;
    assert!(copy.exists().await);
    patient.kill().await;

    let gets = t.count("get", "widgets");
    let _operator = t.run_sweeping(t.copier()).await;
    copy.gone().await;
    assert!(kept.exists().await);
    assert_eq!(t.count("get", "widgets"), gets + 1, "only an orphan costs a request");
}

#[tokio::test]
async fn a_namesake_with_other_targets_adopts_what_it_desires_and_the_rest_goes() {
    let t = World::new().await;
    let (operator, dropped, added) = (t.run(t.copier()).await, t.namespace().await, t.namespace().await);
    let widget = t.widget("w", json!({"targets": [t.away, dropped]})).await;
    widget.ready().await;
    let before = t.copy("w").get().await;
    operator.kill().await;
    widget.wrench_out().await;
    t.widget("w", json!({"targets": [t.away, added]})).await;

    let _operator = t.run(t.copier()).await;
    let (namesake, after) = (widget.ready().await, t.copy("w").get().await);
    assert_eq!((uid(&after), &marker(&after)["owner"]["uid"]), (uid(&before), &json!(uid(&namesake))));
    assert!(t.at(CONFIG_MAP, &added, "w").exists().await && !t.at(CONFIG_MAP, &dropped, "w").exists().await);
}

fn with_secret(t: &World) -> Script {
    let away = t.away.clone();
    t.script().flow(move |flow| {
        let away = away.clone();
        flow.many("copies", copies);
        flow.one("secret", move |widget| Secret { metadata: meta(&away, &widget.name_any()), ..Secret::default() });
    })
}

#[tokio::test]
async fn a_kind_that_a_release_drops_is_removed_whether_or_not_it_is_declared_as_former() {
    let t = World::new().await;
    let record = "/metadata/annotations/kinds.reconcilia.dev~1widgets";
    let (secret, orphan) = (t.at(SECRET, &t.away, "w"), t.at(SECRET, &t.away, "orphan"));
    let first = t.run(with_secret(&t)).await;
    let (widget, _) = t.copied(WIDGET, "w").await;
    first.kill().await;

    let refusal = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "secrets");
    let forgetful = t.run(t.copier()).await;
    widget.unready("dependents of kind Secret; declare it with `former_kind`").await;
    drop(refusal);
    widget.has(record, json!("ConfigMap")).await;
    assert!(!secret.exists().await);
    forgetful.kill().await;

    let again = t.run(with_secret(&t)).await;
    // The Secret can be read a moment before the proxy has the answer to its create.
    until("the Secret is made again", async || t.made(SECRET) == 2).await;
    let writes = t.accepted();
    let recorded = writes.iter().rposition(|write| write.json().pointer(record) == Some(&json!("ConfigMap,Secret")));
    assert!(recorded < writes.iter().rposition(|write| write.resource == "secrets") && recorded > Some(0));
    let (unseen, _) = t.copied(WIDGET, "orphan").await;
    again.kill().await;
    unseen.wrench_out().await;

    let declared = t.script().flow(|flow| {
        flow.many("copies", copies);
        flow.former_kind(Kind::of::<Secret>());
    });
    let _operator = t.run_sweeping(declared).await;
    widget.has(record, json!("ConfigMap")).await;
    secret.gone().await;
    orphan.gone().await;
}

#[tokio::test]
async fn a_release_that_needs_no_finalizer_removes_the_dependents_and_then_releases_it() {
    let t = World::new().await;
    let first = t.run(t.copier()).await;
    let ((widget, copy), (deleted, other)) = (t.copied(WIDGET, "w").await, t.copied(WIDGET, "deleted").await);
    first.kill().await;
    deleted.delete().await;
    let _second = t.run(t.script()).await;
    let released = widget.lacks("/metadata/finalizers").await;
    deleted.gone().await;
    assert!(!copy.exists().await && !other.exists().await);
    assert!(
        !json!([released["metadata"]["labels"], released["metadata"]["annotations"]])
            .to_string()
            .contains("reconcilia")
    );
}

#[tokio::test]
async fn a_former_finalizer_is_replaced_and_honoured() {
    let t = World::new().await;
    let body = json!({"metadata": {"finalizers": ["old.io/name"]}, "spec": {}});
    let (living, dying) =
        (t.here(WIDGET, "living").create(body.clone()).await, t.here(WIDGET, "dying").create(body).await);
    dying.delete().await;
    let _operator = t.run(t.copier().with(|setup| _ = setup.former_finalizer("old.io/name"))).await;
    living.has("/metadata/finalizers", json!([FINALIZER])).await;
    dying.gone().await;
}

#[tokio::test]
async fn dependents_survive_a_change_of_the_primarys_api_version_and_go_with_it() {
    let t = World::new().await;
    let only_ours = |options: &mut Options| options.selector = format!("test={}", t.home);
    let old =
        Script::<Gizmo>::new(&t.journal).flow(|flow| _ = flow.one("map", |gizmo| map_in(&gizmo.spec.targets[0], "g")));
    let new = Script::<v2::Gizmo>::new(&t.journal)
        .flow(|flow| _ = flow.one("map", |gizmo| map_in(&gizmo.spec.targets[0], "g")));
    let first = t.start(operator(old), only_ours).await;
    let gizmo = t
        .at(GIZMO, "", &t.home)
        .create(json!({"metadata": {"labels": {"test": t.home}}, "spec": {"targets": [t.away]}}))
        .await;
    let before = t.copy("g").present().await;
    first.kill().await;
    let _second = t.start(operator(new), only_ours).await;
    let after = t.copy("g").has("/metadata/ownerReferences/0/apiVersion", json!("tests.reconcilia.dev/v2")).await;
    assert_eq!((uid(&before), marker(&before)), (uid(&after), marker(&after)));
    gizmo.delete().await;
    gizmo.gone().await;
    assert!(t.accepted().iter().any(|write| write.is("delete", "configmaps")) && !t.copy("g").exists().await);
}

#[tokio::test]
async fn teardown_finds_what_a_lagging_watch_and_a_lost_answer_hide() {
    let t = World::new().await;
    let _operator = t.run(t.copier().with(|setup| _ = setup.backoff(MS * 100_000, MS * 100_000))).await;
    let _lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "configmaps"));
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let _loss = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("create", "configmaps"));
    let unread = t.proxy.inject(Fault::Refuse(500), |request| request.is("get", "configmaps"));
    widget.set_spec(json!({"name": "lost"})).await;
    widget.unready("no answer").await;
    // Now not even the desired state names it.
    widget.set_spec(json!({"targets": []})).await;
    widget.unready("cannot get ConfigMap").await;
    assert!(t.copy("lost").exists().await);
    drop(unread);
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await && !t.copy("lost").exists().await);
}

#[tokio::test]
async fn a_create_that_lands_after_its_primary_is_gone_is_swept() {
    let t = World::new().await;
    let _operator = t.run_sweeping(t.copier().with(|setup| _ = setup.timeout(MS * 1000))).await;
    let late = t.proxy.inject(Fault::Hold, |request| request.is("create", "configmaps"));
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    late.hit().await.unwrap();
    widget.delete().await;
    widget.gone().await;
    drop(late);
    until("it has landed", async || t.accepted().iter().any(|write| write.is("create", "configmaps"))).await;
    t.copy("w").gone().await;
}

#[tokio::test]
async fn a_deletion_in_a_gap_between_watches_is_torn_down_at_once() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let gap = t.proxy.inject(Fault::Hold, |request| request.verb == "watch");
    widget.wrench_out().await;
    t.proxy.expire_watches();
    copy.gone().await;
    drop(gap);
}

#[tokio::test]
async fn a_dependent_that_loses_its_labels_gets_them_back_or_is_found_by_name() {
    let t = World::new().await;
    let operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let strip = json!({"metadata": {"labels": null}});
    let before = copy.get().await;
    copy.patch(strip.clone()).await;
    assert_eq!(uid(&copy.has("/metadata/labels", before["metadata"]["labels"].clone()).await), uid(&before));

    operator.kill().await;
    copy.patch(strip).await;
    widget.delete().await;
    let _operator = t.run(t.copier()).await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn teardown_needs_no_desired_state() {
    const INPUT: NodeName<Secret> = NodeName::new("input");
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let input = flow.observe(INPUT, |_| Some(Key::named("input")));
        flow.many_with("copies", async |_: &Script, widget: &Widget, cx: &Cx| cx.live(INPUT).map(|_| copies(widget)))
            .after(input);
    });
    let _operator = t.run(script).await;
    let input = t.here(SECRET, "input").create(json!({})).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    input.delete().await;
    widget.unready("does not exist").await;
    assert!(copy.exists().await);
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn a_dependent_whose_crd_is_deleted_does_not_hold_the_finalizer() {
    let t = World::new().await;
    let group = format!("{}.example.com", t.home);
    let crd = t.at(CRD, "", &format!("things.{group}")).create(loose_crd(&group, "Thing")).await;
    let script = t.script().flow(move |flow| {
        let kind = Kind::namespaced(&format!("{group}/v1"), "Thing", "things");
        flow.dynamic("thing", kind, async |_: &Script, widget: &Widget, _: &Cx| {
            Ok(vec![manifest::<DynamicObject>(widget)])
        });
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({"manifest": r#"{"spec": {"a": 1}}"#})).await;
    widget.ready().await;
    let blind = t.proxy.inject(Fault::Hold, |request| request.is("watch", "things"));
    crd.delete().await;
    crd.gone().await;
    widget.delete().await;
    widget.unready("is its CRD installed?").await;
    t.proxy.cut_watches();
    drop(blind);
    widget.gone().await;
}

#[tokio::test]
async fn terminating_namespaces_are_not_held_up_and_leave_nothing() {
    let t = World::new().await;
    let (_operator, third) = (t.run(t.copier()).await, t.namespace().await);
    let widget = t.widget("w", json!({"targets": [t.away, third]})).await;
    widget.ready().await;
    t.at(NAMESPACE, "", &third).delete().await;
    widget.unready(&third).await;
    t.at(NAMESPACE, "", &t.home).delete().await;
    t.at(NAMESPACE, "", &t.home).gone().await;
    t.at(NAMESPACE, "", &third).gone().await;
    assert!(!t.copy("w").exists().await);
}

#[tokio::test]
async fn a_deletion_in_the_foreground_leaves_nothing() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let widget = t.widget("w", json!({"targets": [t.away, t.home]})).await;
    widget.ready().await;
    widget.delete_with(&DeleteParams::foreground()).await;
    widget.gone().await;
    assert!(!t.copy("w").exists().await && !t.here(CONFIG_MAP, "w").exists().await);
}

#[tokio::test]
async fn a_desired_object_that_cannot_exist_does_not_hold_the_finalizer() {
    let t = World::new().await;
    let script = Script::<Gizmo>::new(&t.journal).flow(|flow| _ = flow.one("map", |_| ConfigMap::default()));
    let only_ours = |options: &mut Options| options.selector = format!("test={}", t.home);
    let _operator = t.start(operator(script).crd::<Gizmo>(), only_ours).await;
    let body = json!({"metadata": {"labels": {"test": t.home}}, "spec": {"targets": []}});
    let gizmo = t.at(GIZMO, "", &t.home).create(body).await;
    gizmo.unready("needs a namespace").await;
    gizmo.delete().await;
    gizmo.gone().await;
}

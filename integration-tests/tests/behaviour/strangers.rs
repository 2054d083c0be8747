//! Nothing is changed or deleted that is not ours.

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::Service,
};

use crate::support::*;

#[tokio::test]
async fn a_strangers_object_is_left_alone_and_named() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    // An empty value makes the runtime create by apply in place of POST.
    for (name, value) in [("posted", "v"), ("applied", "")] {
        let theirs = t.copy(name).create(json!({"data": {"theirs": "1"}})).await;
        let before = theirs.get().await;
        let widget = t.widget(name, json!({"targets": [t.away], "data": {"k": value}})).await;
        widget.unready(&format!("ConfigMap {}/{name} exists and is not owned by this Widget", t.away)).await;
        widget.delete().await;
        widget.gone().await;
        assert_eq!(theirs.get().await, before);
    }
    let widget = t.widget("posted", json!({"targets": [t.away]})).await;
    widget.unready("is not owned").await;
    t.copy("posted").delete().await;
    widget.ready().await;
}

#[tokio::test]
async fn two_primaries_that_want_one_name_do_not_fight() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (first, copy) = t.copied(WIDGET, "first").await;
    let before = copy.get().await;
    let second = t.widget("second", json!({"targets": [t.away], "name": "first", "data": {"k": "second"}})).await;
    second.unready(&format!("is owned by Widget {}/first", t.home)).await;
    t.journal.gains("pass second", 3).await;
    assert_eq!(copy.get().await, before);
    first.delete().await;
    copy.has("/data/k", json!("second")).await;
}

#[tokio::test]
async fn adoption_is_opt_in_and_spares_what_has_an_owner() {
    let t = World::new().await;
    let _operator = t.run(t.script().flow(|flow| _ = flow.many("copies", copies).adopt())).await;
    let theirs = t.copy("w").create(json!({"data": {"k": "v", "old": "1", "theirs": "1"}})).await;
    let before = theirs.get().await;
    let widget = t.widget("w", json!({"targets": [t.away], "data": {"k": "v", "old": "1"}})).await;
    widget.ready().await;
    widget.set_spec(json!({"data": {"old": null}})).await;
    assert_eq!(uid(&theirs.has("/data", json!({"k": "v", "theirs": "1"})).await), uid(&before));

    let rival = t.widget("rival", json!({"targets": [t.away], "name": "w"})).await;
    rival.unready("is owned by Widget").await;
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "w", "uid": uid(&before), "controller": true});
    t.copy("controlled").create(json!({"metadata": {"ownerReferences": [owner]}})).await;
    rival.set_spec(json!({"name": "controlled"})).await;
    rival.unready("is owned by ConfigMap w").await;
}

#[tokio::test]
async fn a_copied_later_or_damaged_marker_authorises_nothing() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &["--orphan-grace=10ms"]).await;
    let spec = json!({"targets": [t.away, t.namespace().await, t.namespace().await]});
    let mirror = t.here(MIRROR, "m").create(json!({"spec": spec})).await;
    mirror.ready().await;
    let model = t.copy("m").get().await;
    let (clone, twin) = (t.copy("clone"), t.at(CONFIG_MAP, &t.namespace().await, "m"));
    clone.restore(&model).await;
    twin.restore(&model).await;
    let [later, damaged] = [1, 2].map(|target| t.at(CONFIG_MAP, spec["targets"][target].as_str().unwrap(), "m"));
    later.annotate(MARKER, marker(&later.get().await).to_string().replace(r#""version":1"#, r#""version":2"#)).await;
    damaged.annotate(MARKER, "{oops").await;
    mirror.unready("has a damaged marker, so it is left alone").await;
    operator.logs("has a marker of version 2").await;

    let spared = [clone, twin, later, damaged];
    let before = futures::future::join_all(spared.iter().map(Obj::get)).await;
    mirror.delete().await;
    mirror.gone().await;
    t.swept(&model).await;
    assert_eq!(futures::future::join_all(spared.iter().map(Obj::get)).await, before);
    assert_has(
        &output(&mut t.command("mirror", &["orphans"]), "").await.success(),
        &["which has a damaged marker", "version 2"],
    );
}

#[tokio::test]
async fn a_marker_that_the_controller_manager_copies_authorises_nothing() {
    let t = World::new().await;
    let replica_sets = ("apps/v1", "ReplicaSet", "replicasets");
    let slices = ("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");
    let script = t.script().flow(move |flow| {
        flow.many("copies", copies);
        flow.one("pods", |_| serde_json::from_value::<Deployment>(workload(0)).unwrap());
        flow.one("service", |_| {
            serde_json::from_value::<Service>(json!({"spec": {"selector": {"app": "a"}, "ports": [{"port": 80}]}}))
                .unwrap()
        });
        // Whatever is ours of these kinds would be pruned.
        flow.former_kind(Kind::namespaced(slices.0, slices.1, slices.2));
        flow.former_kind(Kind::of::<ReplicaSet>());
    });
    let _operator = t.run_sweeping(script).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let (sets, labels) = (t.here(replica_sets, ""), copy.get().await["metadata"]["labels"].clone());
    until("the labels are on a slice", async || {
        !t.here(slices, "").siblings("reconcilia.dev/owner-uid").await.is_empty()
    })
    .await;
    let set = sets.siblings("").await.remove(0);
    assert_eq!(marker(&set)["object"]["kind"], "Deployment");
    t.here(replica_sets, set["metadata"]["name"].as_str().unwrap())
        .patch(json!({"metadata": {"labels": labels}}))
        .await;
    t.swept(&copy.get().await).await;
    widget.set_spec(json!({"flag": true})).await;
    widget.ready().await;
    widget.delete().await;
    widget.gone().await;
    assert!(t.proxy.writes().iter().all(|write| !matches!(&*write.resource, "replicasets" | "endpointslices")));
}

#[tokio::test]
async fn other_kinds_and_other_operators_with_the_same_names_keep_apart() {
    let t = World::new().await;
    let away = t.away.clone();
    let secrets = Script::<Secret>::new(&t.journal).flow(move |flow| {
        let away = away.clone();
        flow.many("copies", move |_| vec![map_in(&away, "w"), map_in(&away, "of-secret")]);
    });
    let sweeping = |options: &mut Options| options.orphan_grace = MS * 10;
    let _ours = t.start(operator(t.copier()).reconcile(secrets), sweeping).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let before = copy.get().await;

    let theirs = t.script().flow(|flow| {
        _ = flow.many("copies", |widget| [copies(widget), vec![map_in(&widget.spec.targets[0], "of-other")]].concat())
    });
    let _theirs = t.start(Operator::new("other").reconcile(theirs), sweeping).await;
    let secret = t.here(SECRET, "w").create(json!({})).await;
    t.warned("w", "of operator widgets").await;
    t.copy("of-secret").present().await;
    t.copy("of-other").present().await;
    secret.delete().await;
    secret.gone().await;
    t.swept(&before).await;
    assert_eq!(
        (copy.get().await, t.copy("of-other").exists().await, t.copy("of-secret").exists().await),
        (before, true, false)
    );
    widget.delete().await;
    widget.gone().await;
    assert!(t.copy("").siblings("reconcilia.dev/owner-uid").await.is_empty());
}

#[tokio::test]
async fn a_restored_backup_is_adopted_in_either_order() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let widget = t.widget("w", json!({"targets": [t.away, t.home], "data": {"k": "v"}})).await;
    let (saved, children) = (widget.ready().await, [t.copy("w"), t.here(CONFIG_MAP, "w")]);
    children[0].patch(json!({"data": {"precious": "1"}})).await;
    let saved_children = futures::future::join_all(children.iter().map(Obj::get)).await;
    for children_first in [true, false] {
        widget.delete().await;
        widget.gone().await;
        t.flush().await;
        let creates = t.proxy.inject(Fault::Hold, |request| request.is("create", "configmaps") && request.name == "w");
        if !children_first {
            widget.restore(&saved).await;
            creates.hit().await.unwrap();
        }
        futures::future::join_all(children.iter().zip(&saved_children).map(|(child, saved)| child.restore(saved)))
            .await;
        let restored = children[0].get().await;
        if children_first {
            t.flush().await;
            widget.restore(&saved).await;
        }
        drop(creates);
        let (owner, far, near) = (widget.ready().await, children[0].get().await, children[1].get().await);
        assert_eq!((uid(&far), &far["data"]["precious"]), (uid(&restored), &json!("1")));
        assert_eq!([&marker(&far)["owner"]["uid"], &near["metadata"]["ownerReferences"][0]["uid"]], [uid(&owner); 2]);
    }
}

#[tokio::test]
async fn nothing_is_swept_while_the_owner_is_unreadable_unselected_or_unwatched() {
    let t = World::new().await;
    let elsewhere = t.namespace().await;
    let everywhere = t.start(operator(t.copier()), |options| options.watch_namespaces.push(elsewhere.clone())).await;
    let ((unreadable, first), (unselected, second)) =
        (t.copied(WIDGET, "unreadable").await, t.copied(WIDGET, "unselected").await);
    let unwatched = t.at(WIDGET, &elsewhere, "unwatched").create(json!({"spec": {"targets": [t.away]}})).await;
    unwatched.ready().await;
    everywhere.kill().await;
    unreadable.wrench_out().await;
    unwatched.wrench_out().await;
    unselected.patch(json!({"metadata": {"labels": null}})).await;

    let is_it = |request: &reconcilia_test::Request| request.is("get", "widgets") && request.name == "unreadable";
    // A 404 that names no object is what an unserved API version answers.
    let refusals = [403, 404, 500]
        .map(|code| t.proxy.inject_times(if code == 500 { usize::MAX } else { 1 }, Fault::Refuse(code), is_it));
    let _narrow = t
        .start(operator(t.copier()), |options| (options.selector, options.orphan_grace) = ("ours".into(), MS * 10))
        .await;
    until("it has asked again", async || refusals[2].hits() > 1).await;
    t.swept(&second.get().await).await;
    assert!(first.exists().await && second.exists().await && t.copy("unwatched").exists().await);
    drop(refusals);
    first.gone().await;
}

#[tokio::test]
async fn a_dependent_that_is_replaced_between_our_read_and_our_delete_stays() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let delete = t.proxy.inject(Fault::Hold, |request| request.verb == "delete");
    widget.delete().await;
    delete.hit().await.unwrap();
    copy.delete().await;
    let theirs = t.copy("w").create(json!({})).await.get().await;
    drop(delete);
    widget.gone().await;
    assert_eq!(copy.get().await, theirs);
}

#[tokio::test]
async fn a_target_outside_the_target_namespaces_fails_with_a_message() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &["--target-namespace", &t.away]).await;
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": ["kube-system", t.away, t.home]}})).await;
    mirror.unready("kube-system is not among this operator's target namespaces").await;
    assert!(t.copy("m").exists().await && t.here(CONFIG_MAP, "m").exists().await);
    let mut requests = t.proxy.requests().into_iter().filter(|it| !it.resource.is_empty() && !is_about_access(it));
    assert!(requests.all(|request| request.namespace == t.home || request.namespace == t.away));
}

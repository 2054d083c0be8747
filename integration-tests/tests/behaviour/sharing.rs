//! Dependents with several owners.

use futures::future::join_all;
use reconcilia::{Allowance, Manifests};

use crate::{
    sharding::{LONG, sharded, shares_become},
    support::{texts::*, *},
};

fn installer(t: &World) -> Script {
    let objects = async |_: &Script, widget: &Widget, _: &Cx| Manifests::from_yaml(&widget.spec.manifest);
    t.script().flow(move |flow| _ = flow.mixed("objects", Allowance::any(), objects).shared_when_annotated())
}

/// Every Widget shares the ConfigMap `common`, with its data, and the Secret `authority`.
fn sharer(t: &World) -> Script {
    let away = t.away.clone();
    t.script().flow(move |flow| {
        let (map, secret) =
            (map_in(&away, "common"), Secret { metadata: meta(&away, "authority"), ..Secret::default() });
        flow.one("common", move |widget| ConfigMap { data: Some(widget.spec.data.clone()), ..map.clone() }).shared();
        flow.one("authority", move |_| secret.clone()).generate("key").shared();
    })
}

fn owners(object: &Value) -> Vec<String> {
    marker(object)["owners"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()).collect()
}

async fn is_owned_by(object: &Obj, names: &[&str]) -> Value {
    object
        .until(&format!("owned by {names:?}"), |it| {
            find_marker(it).is_some_and(|it| it["version"] == 2) && owners(it) == names
        })
        .await
}

#[tokio::test]
async fn the_first_owner_makes_it_and_the_last_deletes_it_in_any_namespace_and_also_if_that_vanishes_unseen() {
    let t = World::new().await;
    let (other, _kubelet) = (t.namespace().await, Kubelet::new().start(t.client.clone(), &t.home));
    let options = |options: &mut Options| {
        options.watch_namespaces.push(other.clone());
        (options.orphan_grace, options.lease_namespace) = (MS * 50, Some(t.home.clone()));
    };
    let running = t.start(operator(installer(&t)), options).await;
    let text = spec(&[shared(document(DEPLOYMENT, &t.home, "d", workload(1)))]);
    let (a, b, deployment) =
        (t.widget("a", text.clone()).await, t.widget("b", text.clone()).await, t.here(DEPLOYMENT, "d"));
    let c = t.at(WIDGET, &other, "c").create(json!({"spec": text})).await;
    join_all([&a, &b, &c].map(Obj::ready)).await;
    let made = deployment.get().await;
    assert_eq!((owners(&made).len(), &marker(&made)["version"]), (3, &json!(2)));
    assert!(made["metadata"]["ownerReferences"].is_null());

    a.delete().await;
    a.gone().await;
    deployment.patch(json!({"spec": {"replicas": 3}})).await;
    deployment.has("/spec/replicas", json!(1)).await;
    running.stop().await.unwrap();
    c.wrench_out().await;
    let running = t.start(operator(installer(&t)), options).await;
    assert_eq!(uid(&is_owned_by(&deployment, &["b"]).await), uid(&made));
    running.stop().await.unwrap();
    b.wrench_out().await;
    let _running = t.start(operator(installer(&t)), options).await;
    deployment.gone().await;
}

#[tokio::test]
async fn owners_that_differ_are_told_and_do_not_fight_and_the_content_changes_once_all_agree() {
    for kind in [CONFIG_MAP, SECRET] {
        let t = World::new().await;
        let wanting = |value: &str| spec(&[shared(document(kind, &t.away, "x", json!({"data": {"k": value}})))]);
        let (running, object) = (start(&t, installer(&t)).await, t.at(kind, &t.away, "x"));
        let a = t.widget("a", wanting("b25l")).await;
        a.ready().await;
        let b = t.widget("b", wanting("dHdv")).await;
        let refused = b.unready(&format!("in conflict: it is shared with Widget {}/a", t.home)).await;
        let told = a.until("told", |it| condition(it, "Ready")["reason"] == "Conflict").await;
        assert!(
            reconcilia_test::is_ready(&told) && !format!("{}{}", refused["status"], told["status"]).contains("dHdv")
        );

        object.patch(json!({"data": {"k": "bWluZQ=="}})).await;
        object.has("/data/k", json!("b25l")).await;
        running.stop().await.unwrap();
        let (writes, passes) = (t.accepted().len(), t.journal.count("pass"));
        let running = start(&t, installer(&t)).await;
        t.journal.reaches("pass", passes + 2).await;
        running.stop().await.unwrap();
        assert_eq!(t.accepted().len(), writes);

        let _running = start(&t, installer(&t)).await;
        a.set_spec(wanting("dHdv")).await;
        join_all([&a, &b].map(Obj::ready)).await;
        assert_eq!(object.get().await["data"]["k"], "dHdv");
        b.set_spec(wanting("b25l")).await;
        b.unready("in conflict").await;
        assert_eq!(object.get().await["data"]["k"], "dHdv");
        a.delete().await;
        b.ready().await;
        assert_eq!(object.get().await["data"]["k"], "b25l");
    }
}

#[tokio::test]
async fn owners_in_two_shards_come_and_go_at_once_and_get_one_generated_value_which_each_can_rotate() {
    let t = World::new().await;
    let _shards = join_all([(), ()].map(|()| t.start(operator(sharer(&t)), sharded(&t, LONG)))).await;
    shares_become(&t, &[32, 32]).await;
    let (secret, names) = (t.at(SECRET, &t.away, "authority"), Vec::from_iter((10..26).map(|it| format!("w{it}"))));
    let come = async |name: &String| {
        let widget = t.widget(name, json!({"data": {"k": "v"}})).await;
        widget.ready().await;
        widget
    };
    let go = async |widget: &Obj| {
        widget.delete().await;
        widget.gone().await;
    };
    let first = join_all(names[..8].iter().map(come)).await;
    let made = secret.get().await;
    let (_, later) = tokio::join!(join_all(first[1..].iter().map(go)), join_all(names[8..].iter().map(come)));
    go(&first[0]).await;
    let now = secret.get().await;
    assert_eq!((uid(&now), &now["data"], owners(&now)), (uid(&made), &made["data"], names[8..].to_vec()));

    let mut values = vec![made["data"].clone()];
    for (widget, request) in later.iter().zip(["1", "2"]) {
        widget.annotate("rotate.reconcilia.dev/authority", request).await;
        values.push(secret.until("rotated", |it| !values.contains(&it["data"])).await["data"].clone());
    }
    let newcomer =
        json!({"metadata": {"annotations": {"rotate.reconcilia.dev/authority": "0"}}, "spec": {"data": {"k": "v"}}});
    let newcomer = t.here(WIDGET, "new").create(newcomer).await;
    newcomer.ready().await;
    for widget in [&later[0], &later[1], &newcomer] {
        widget.set_spec(json!({"count": 1})).await;
        widget.ready().await;
    }
    assert_eq!(secret.get().await["data"], values[2]);
    join_all(later.iter().chain([&newcomer]).map(go)).await;
    assert!(!secret.exists().await && !t.copy("common").exists().await);
}

#[tokio::test]
async fn the_last_owners_delete_does_not_hit_what_another_has_joined_meanwhile() {
    let t = World::new().await;
    let _running = start(&t, sharer(&t)).await;
    let a = t.widget("a", json!({})).await;
    a.ready().await;
    let (made, held) = (t.copy("common").get().await, t.proxy.inject(Fault::Hold, |it| it.is("delete", "configmaps")));
    a.delete().await;
    held.hit().await.unwrap();
    t.widget("b", json!({})).await.ready().await;
    drop(held);
    a.gone().await;
    let now = t.copy("common").get().await;
    assert_eq!((uid(&now), owners(&now)), (uid(&made), vec!["b".into()]));
}

#[tokio::test]
async fn what_one_owner_has_retained_outlasts_all_and_only_what_is_shared_can_be_joined() {
    let t = World::new().await;
    let (_running, object) = (start(&t, installer(&t)).await, t.copy("x"));
    let (own, common) = (spec(&[map(&t.away, "x", "v")]), spec(&[shared(map(&t.away, "x", "v"))]));
    let a = t.widget("a", own.clone()).await;
    a.ready().await;
    assert_eq!(marker(&object.get().await)["version"], 1);
    let b = t.widget("b", common.clone()).await;
    b.unready("is owned by Widget").await;
    a.set_spec(common.clone()).await;
    is_owned_by(&object, &["a", "b"]).await;
    a.set_spec(own.clone()).await;
    a.unready("still has other owners").await;
    t.widget("c", own.clone()).await.unready("is owned by Widget").await;

    a.annotate("reconcilia.dev/on-delete", "retain").await;
    a.delete().await;
    a.gone().await;
    b.set_spec(own).await;
    b.unready("is retained by an owner that has left").await;
    b.delete().await;
    b.gone().await;
    assert_eq!(find_marker(&object.get().await), None);
}

#[tokio::test]
async fn an_owner_that_passes_to_another_instance_does_not_take_the_object_from_the_rest() {
    let t = World::new().await;
    let team = |team: &'static str| {
        let home = t.home.clone();
        move |options: &mut Options| {
            (options.selector, options.instance) = (format!("team={team}"), format!("{home}-{team}"));
            options.lease_namespace = Some(home);
        }
    };
    let _both = join_all(["red", "blue"].map(|name| t.start(operator(installer(&t)), team(name)))).await;
    let widget = json!({"metadata": {"labels": {"team": "red"}}, "spec": spec(&[shared(map(&t.away, "x", "v"))])});
    let (a, b) = (t.here(WIDGET, "a").create(widget.clone()).await, t.here(WIDGET, "b").create(widget).await);
    let labels = is_owned_by(&t.copy("x"), &["a", "b"]).await["metadata"]["labels"].clone();
    b.label("team", "blue").await;
    b.unready("another instance").await;
    assert_eq!(t.copy("x").get().await["metadata"]["labels"], labels);
    b.delete().await;
    b.gone().await;
    assert_eq!(owners(&t.copy("x").get().await), ["a"]);
    a.delete().await;
    t.copy("x").gone().await;
}

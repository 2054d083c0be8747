//! Nodes that write as a tenant's ServiceAccount.

use reconcilia::{Allowance, Manifests};

use crate::support::{texts::*, *};

const ALL: &[&str] = &["get", "create", "patch", "delete"];
const LABELS: &str = "/metadata/labels";

/// It keeps a Widget's manifest as the account that the Widget names.
fn installer(t: &World) -> Script {
    let objects = async |_: &Script, widget: &Widget, _: &Cx| Manifests::from_yaml(&widget.spec.manifest);
    t.script().flow(move |flow| {
        flow.mixed("objects", Allowance::any(), objects)
            .as_account(|widget| widget.spec.name.clone())
            .shared_when_annotated()
            .adopt();
    })
}

fn as_account(name: &str, objects: &[Value]) -> Value {
    json!({"name": name, "manifest": spec(objects)["manifest"]})
}

/// Gives `victim` the labels of `model` and this marker, made out to it.
async fn plant(victim: &Obj, model: &Value, mut marker: Value) {
    marker["object"]["name"] = json!(victim.name);
    victim
        .patch(json!({"metadata": {"labels": model.pointer(LABELS), "annotations": {MARKER: marker.to_string()}}}))
        .await;
}

#[tokio::test]
async fn a_tenant_gets_what_it_could_make_itself_and_nothing_else_and_teardown_outlasts_its_rights() {
    let t = World::new().await;
    let (_running, _kubelet) =
        (t.run_as_installed(installer(&t)).await, Kubelet::new().start(t.client.clone(), &t.home));
    let binding = grant(&t, "deployer", &["configmaps", "deployments"], ALL).await;
    let allowed = [map(&t.home, "a", "1"), document(DEPLOYMENT, &t.home, "a", workload(1))];
    let widget = t.widget("w", spec(&allowed)).await;
    widget.unready("names no ServiceAccount, so nothing is written").await;
    widget.set_spec(json!({"name": "../admin"})).await;
    widget.unready("not a valid name of a ServiceAccount").await;
    assert!(!t.here(CONFIG_MAP, "a").exists().await);

    let forbidden = [plain(SECRET, &t.home, "a"), map(&t.away, "a", "1")];
    widget.set_spec(as_account("deployer", &[&allowed[..], &forbidden].concat())).await;
    widget.unready(&format!("\"system:serviceaccount:{}:deployer\" cannot create resource \"secrets\"", t.home)).await;
    t.here(DEPLOYMENT, "a").present().await;
    widget.set_spec(as_account("deployer", &allowed)).await;
    widget.ready().await;
    assert!(!t.here(SECRET, "a").exists().await && !t.copy("a").exists().await);
    let signed = marker(&t.here(DEPLOYMENT, "a").get().await);
    assert!(signed["version"] == 1 && signed["signed"]["mac"].is_string() && signed["signed"]["account"].is_null());

    binding.delete().await;
    let is_refused = async || {
        let value = fastrand::u32(..).to_string();
        widget.set_spec(as_account("deployer", &[map(&t.home, "a", &value), allowed[1].clone()])).await;
        let is_done = |it: &Value| it["status"]["observedGeneration"] == it["metadata"]["generation"];
        condition(&widget.until("reconciled", is_done).await, "Ready")["message"].to_string().contains("cannot patch")
    };
    until("the account has lost its rights", is_refused).await;
    // So that the garbage collector cannot stand in for the operator.
    widget.set_spec(as_account("deployer", &allowed[..1])).await;
    t.here(DEPLOYMENT, "a").gone().await;
    widget.delete().await;
    widget.gone().await;
    assert!(!t.here(CONFIG_MAP, "a").exists().await);
}

#[tokio::test]
async fn a_planted_marker_gets_nothing_deleted_or_adopted_that_the_tenant_could_only_patch() {
    let t = World::new().await;
    let running = start(&t, installer(&t)).await;
    grant(&t, "patcher", &["configmaps"], &["get", "create", "patch"]).await;
    let widget = t.widget("w", as_account("patcher", &["own", "whole", "new"].map(|it| map(&t.home, it, "1")))).await;
    widget.ready().await;
    let (own, whole) = (t.here(CONFIG_MAP, "own").get().await, t.here(CONFIG_MAP, "whole").get().await);
    let new = t.accepted().iter().find(|it| it.verb == "create" && it.name == "new").unwrap().json();
    widget.set_spec(as_account("patcher", &[map(&t.home, "own", "1")])).await;
    t.here(CONFIG_MAP, "whole").gone().await;
    t.here(CONFIG_MAP, "new").gone().await;

    let mut unsigned = marker(&own);
    unsigned["signed"].take();
    // The last two are the very markers that earlier objects of these names had.
    let forgeries =
        [("unsigned", unsigned), ("copied", marker(&own)), ("whole", marker(&whole)), ("new", marker(&new))];
    let mut victims = Vec::new();
    for (name, forged) in forgeries {
        victims.push(t.here(CONFIG_MAP, name).create(json!({"data": {"k": "theirs"}})).await);
        plant(victims.last().unwrap(), &own, forged).await;
    }
    t.warned("w", &format!("leaving ConfigMap {}/whole, whose marker is not signed", t.home)).await;
    victims[3].until("released", |it| find_marker(it).is_none()).await;
    widget.set_spec(as_account("patcher", &["own", "whole", "new"].map(|it| map(&t.home, it, "1")))).await;
    for name in ["whole", "new"] {
        widget
            .unready(&format!("{name} has no signed marker, and is taken over only if the account may delete it"))
            .await;
    }
    let other = t.widget("other", as_account("patcher", &[map(&t.home, "other", "1")])).await;
    other.ready().await;
    widget.delete().await;
    widget.gone().await;

    running.stop().await.unwrap();
    plant(&victims[3], &own, marker(&new)).await;
    let _running = start(&t, installer(&t)).await;
    victims[3].until("released by the sweep", |it| find_marker(it).is_none()).await;
    assert!(!t.here(CONFIG_MAP, "own").exists().await);
    for victim in victims {
        let now = victim.get().await;
        assert!(now["data"]["k"] == "theirs" && now["metadata"]["ownerReferences"].is_null(), "{now}");
    }
}

#[tokio::test]
async fn a_tenant_cannot_strike_the_other_owners_of_a_shared_object() {
    let t = World::new().await;
    let _running = start(&t, installer(&t)).await;
    grant(&t, "patcher", &["configmaps"], &["get", "create", "patch"]).await;
    let (text, object) = (as_account("patcher", &[shared(map(&t.home, "x", "1"))]), t.here(CONFIG_MAP, "x"));
    let mut widgets = Vec::new();
    for name in ["a", "b", "c"] {
        widgets.push(t.widget(name, text.clone()).await);
        widgets.last().unwrap().ready().await;
    }
    widgets[0].delete().await;
    widgets[0].gone().await;
    widgets[1].set_spec(json!({"count": 1})).await;
    widgets[1].ready().await;

    let mut forged = marker(&object.get().await);
    assert_eq!(forged["owners"].as_array_mut().unwrap().remove(0)["name"], "b");
    object.annotate(MARKER, forged.to_string()).await;
    widgets[1].unready("no signed marker").await;
    widgets[2].delete().await;
    widgets[2].gone().await;
    assert!(object.exists().await);
}

#[tokio::test]
async fn a_tenant_cannot_edit_retention_out_of_a_marker_and_the_operator_can_write_it_in() {
    let t = World::new().await;
    let running = start(&t, installer(&t)).await;
    grant(&t, "patcher", &["configmaps"], &["get", "create", "patch"]).await;
    let widget = t.widget("w", as_account("patcher", &[map(&t.home, "x", "1"), map(&t.home, "y", "1")])).await;
    widget.ready().await;
    // The node fails, so the markers are not written by its turn.
    widget.set_spec(json!({"manifest": "["})).await;
    widget.unready("line").await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    let (forged, honest) = (t.here(CONFIG_MAP, "x"), t.here(CONFIG_MAP, "y"));
    honest.until("retained", |it| marker(it)["retain"] == true).await;
    let mut text = marker(&forged.until("retained", |it| marker(it)["retain"] == true).await);
    running.stop().await.unwrap();

    text["retain"] = json!(false);
    forged.annotate(MARKER, text.to_string()).await;
    widget.patch(json!({"metadata": {"annotations": {"reconcilia.dev/on-delete": null}}})).await;
    widget.delete().await;
    let _running = start(&t, installer(&t)).await;
    widget.gone().await;
    assert_eq!((marker(&forged.get().await), find_marker(&honest.get().await)), (text, None));
}

#[tokio::test]
async fn whose_an_object_is_and_that_it_exists_is_told_only_to_a_tenant_that_could_find_out() {
    let t = World::new().await;
    let _running = start(&t, installer(&t)).await;
    grant(&t, "deployer", &["configmaps"], ALL).await;
    grant(&t, "creator", &["configmaps"], &["create"]).await;
    let taken = [map(&t.home, "x", "1")];
    t.widget("hidden", as_account("deployer", &taken)).await.ready().await;
    let widget = t.widget("w", as_account("nobody", &taken)).await;
    for (account, text) in
        [("nobody", "cannot create resource"), ("creator", "cannot get resource"), ("deployer", "/hidden")]
    {
        widget.set_spec(json!({"name": account})).await;
        assert_eq!(widget.unready(text).await["status"].to_string().contains("hidden"), account == "deployer");
    }
}

#[tokio::test]
async fn what_a_crash_or_a_lost_key_has_left_unsigned_is_signed_or_deleted_if_the_tenant_may_delete_it() {
    let t = World::new().await;
    grant(&t, "deployer", &["configmaps"], ALL).await;
    let (running, refusal) = (
        start(&t, installer(&t)).await,
        t.proxy.inject(Fault::Refuse(500), |it| it.is("patch", "configmaps") && it.name.len() == 1),
    );
    let [a, b] = ["a", "b"].map(|name| t.widget(name, as_account("deployer", &[shared(map(&t.home, name, "1"))])));
    let (a, b, objects) = (a.await, b.await, ["a", "b"].map(|name| t.here(CONFIG_MAP, name)));
    for object in &objects {
        assert_eq!(marker(&object.present().await)["signed"]["account"], "deployer");
    }
    running.kill().await;
    drop(refusal);
    b.wrench_out().await;
    let running = start(&t, installer(&t)).await;
    a.ready().await;
    objects[1].gone().await;

    let signed = objects[0].get().await;
    running.stop().await.unwrap();
    t.here(SECRET, "widgets.signing-key").delete().await;
    let _running = start(&t, installer(&t)).await;
    assert_eq!(uid(&objects[0].until("signed anew", |it| marker(it) != marker(&signed)).await), uid(&signed));
    a.delete().await;
    objects[0].gone().await;
}

#[tokio::test]
async fn a_node_that_writes_as_the_operator_believes_no_planted_marker_either() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.one("password", |_| Secret::default()).generate("key").as_account(|_| Some("deployer".into()));
        flow.many("copies", copies);
    });
    let _running = start(&t, script).await;
    grant(&t, "deployer", &["secrets"], ALL).await;
    let _lost = t.proxy.inject_times(1, Fault::LoseAnswer, |it| it.is("create", "configmaps"));
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let (victim, model) = (t.copy("victim").create(json!({})).await, copy.get().await);
    plant(&victim, &model, marker(&model)).await;
    widget.set_spec(json!({"name": "victim"})).await;
    widget.unready("has no signed marker, so it is left alone").await;
    widget.delete().await;
    widget.gone().await;
    assert!(victim.get().await["data"].is_null() && !copy.exists().await && !t.here(SECRET, "w").exists().await);
}

//! Dependents in a cluster that a Secret registers.

use kube::core::DynamicObject;
use reconcilia::{Allowance, Manifests};

use crate::{
    mixed::Cups,
    sharding::{LONG, sharded, shares_become},
    support::{abroad::*, texts::*, *},
};

const OBJECTS: NodeName<DynamicObject> = NodeName::new("objects");
const FINALIZERS: &str = "/metadata/finalizers";

/// It keeps a Widget's manifest in the cluster that the Widget names.
fn installer(t: &World) -> Script {
    let objects = async |_: &Script, widget: &Widget, _: &Cx| Manifests::from_yaml(&widget.spec.manifest);
    let script = t.script().flow(move |flow| {
        flow.mixed(OBJECTS, Allowance::any(), objects)
            .in_cluster(|widget| widget.spec.name.clone())
            .shared_when_annotated();
    });
    script.pass(|journal, widget, cx| {
        Box::pin(async move {
            journal.note(format!("live {} {}", widget.name_any(), cx.live_all(OBJECTS)?.len()));
            Ok(Outcome::done())
        })
    })
}

fn in_cluster(name: &str, objects: &[Value]) -> Value {
    json!({"name": name, "manifest": spec(objects)["manifest"]})
}

async fn register(t: &World<'_>, name: &str, kubeconfig: &Value) -> Obj {
    t.here(SECRET, name).create(registration(kubeconfig)).await
}

/// A Widget with a ConfigMap of its name in the cluster `east`, once it is ready.
async fn exported(t: &World<'_>, east: &Abroad, name: &str) -> (Obj, Obj) {
    let widget = t.widget(name, in_cluster("east", &[map(&east.t.home, name, "1")])).await;
    widget.ready().await;
    (widget, east.t.here(CONFIG_MAP, name))
}

#[tokio::test]
async fn objects_are_made_repaired_awaited_pruned_and_torn_down_there_while_the_secret_is_held() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let (_running, cups, there) = (t.run_as_installed(installer(&t)).await, Cups::of(&east.t), &east.t.home);
    let (deployment, cup) = (east.t.here(DEPLOYMENT, "d"), east.t.at(cups.kind(), there, "c"));
    let objects = [document(DEPLOYMENT, there, "d", workload(1)), plain(cups.kind(), there, "c"), cups.definition()];
    let widget = t.widget("w", in_cluster("east", &objects)).await;
    widget.unready(&format!("there is no Secret {}/east with the label", t.home)).await;
    let secret = register(&t, "east", &east.kubeconfig()).await;
    let made = deployment.present().await;
    widget.unready("Deployment").await;
    let counts = json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1});
    deployment.set_status(counts).await;
    widget.ready().await;
    let home = t.at(NAMESPACE, "", "kube-system").get().await;
    assert_eq!((&marker(&made)["version"], &marker(&made)["home"]), (&json!(2), &json!(uid(&home))));
    assert_eq!(t.journal.lines("live").pop().unwrap(), "live w 3");

    cup.delete().await;
    cup.present().await;
    widget.set_spec(in_cluster("east", &objects[1..])).await;
    deployment.gone().await;
    widget
        .until("its Deployments are struck", |it| {
            !it["metadata"]["annotations"].to_string().contains("Deployment.apps")
        })
        .await;
    secret.delete().await;
    t.widget("late", in_cluster("east", &[map(there, "late", "1")])).await.unready("is being deleted").await;
    cup.set_finalizers(&["example.com/hold"]).await;
    widget.delete().await;
    widget.unready("held by example.com/hold").await;
    assert!(secret.exists().await);
    cup.set_finalizers(&[]).await;
    widget.gone().await;
    assert!(!secret.exists().await && find_marker(&cups.crd(&east.t).get().await).is_none());
    assert!(!east.t.here(CONFIG_MAP, "late").exists().await);
}

#[tokio::test]
async fn a_shard_sweeps_what_a_vanished_primary_has_left_there_and_only_then_lets_go_of_the_secret() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let (running, secret) = (start(&t, installer(&t)).await, register(&t, "east", &east.kubeconfig()).await);
    let ((vanished, orphan), (deleted, copy)) = (exported(&t, &east, "a").await, exported(&t, &east, "b").await);
    running.stop().await.unwrap();
    vanished.wrench_out().await;
    secret.delete().await;

    east.wire.set(Some(Outage::Refusing));
    let options = |options: &mut Options| {
        sharded(&t, LONG)(options);
        options.orphan_grace = MS * 50;
    };
    let _shards = [t.start(operator(installer(&t)), options).await, t.start(operator(installer(&t)), options).await];
    shares_become(&t, &[32, 32]).await;
    deleted.delete().await;
    deleted.unready("cluster east: it is unreachable").await;
    assert!(secret.exists().await);
    east.wire.set(None);
    secret.gone().await;
    assert!(!orphan.exists().await && !copy.exists().await);
    deleted.gone().await;
}

#[tokio::test]
async fn a_silent_cluster_holds_up_only_its_own_primaries_and_what_is_retained_meanwhile_is_never_deleted() {
    let (t, east, west) = (World::new().await, Abroad::new().await, Abroad::new().await);
    let running = start(&t, installer(&t)).await;
    let secret = register(&t, "east", &east.kubeconfig()).await;
    register(&t, "west", &west.kubeconfig()).await;
    let (stuck, retained) = exported(&t, &east, "a").await;
    east.wire.set(Some(Outage::Silent));
    stuck.delete().await;
    for spec in [in_cluster("west", &[map(&west.t.home, "b", "1")]), spec(&[map(&t.away, "b", "1")])] {
        let widget = t.widget("b", spec).await;
        widget.ready().await;
        widget.delete().await;
        widget.gone().await;
    }
    let told = stuck.unready("cluster east: it is unreachable").await;
    assert_has(&condition(&told, "Ready")["message"].to_string(), &["reconcilia.dev/on-delete: retain"]);
    stuck.annotate("reconcilia.dev/on-delete", "retain").await;
    stuck.gone().await;
    secret.delete().await;
    assert!(!secret.exists().await);

    running.stop().await.unwrap();
    east.wire.set(None);
    let _running = start(&t, installer(&t)).await;
    register(&t, "east", &east.kubeconfig()).await;
    exported(&t, &east, "c").await;
    retained.until("released", |it| find_marker(it).is_none()).await;
}

#[tokio::test]
async fn what_a_primary_has_given_up_is_released_although_it_lives_on_and_retains_nothing() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let _running = start(&t, installer(&t)).await;
    let secret = register(&t, "east", &east.kubeconfig()).await;
    let ((widget, retained), _keeps_the_watch_open) = (exported(&t, &east, "a").await, exported(&t, &east, "b").await);
    east.wire.set(Some(Outage::Refusing));
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.set_spec(json!({"name": null, "manifest": ""})).await;
    widget.ready().await;
    widget.patch(json!({"metadata": {"annotations": {"reconcilia.dev/on-delete": null}}})).await;
    east.wire.set(None);
    retained.patch(json!({"data": {"k": "edited"}})).await;
    retained.until("released", |it| find_marker(it).is_none()).await;
    assert!(secret.exists().await);
}

#[tokio::test]
async fn a_secret_is_held_until_another_that_leads_to_the_same_cluster_is_on_record() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let _running = start(&t, installer(&t)).await;
    let (old, new) = (register(&t, "east", &east.kubeconfig()).await, register(&t, "next", &east.kubeconfig()).await);
    let (widget, copy) = exported(&t, &east, "w").await;
    new.patch(json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    new.delete().await;
    widget.set_spec(json!({"name": "next"})).await;
    widget.unready("is being deleted").await;
    assert!(old.get().await.pointer(FINALIZERS).is_some());
    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn new_credentials_are_picked_up_and_a_secret_that_leads_elsewhere_makes_nothing_count_as_deleted() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let (running, secret) = (start(&t, installer(&t)).await, register(&t, "east", &east.kubeconfig()).await);
    let (widget, copy) = exported(&t, &east, "w").await;
    let mut revoked = east.kubeconfig();
    revoked["users"][0]["user"]["token"] = json!("hunter2");
    secret.patch(registration(&revoked)).await;
    assert!(!widget.unready("Unauthorized").await.to_string().contains("hunter2"));
    secret.patch(registration(&inline_kubeconfig(east.t.cluster))).await;
    east.wire.set(Some(Outage::Refusing));
    widget.ready().await;
    copy.patch(json!({"data": {"k": "edited"}})).await;
    copy.has("/data/k", json!("1")).await;

    // As `kubectl replace` does, this also takes the record and the finalizer off.
    let mut elsewhere = registration(&inline_kubeconfig(t.cluster));
    secret
        .edit("kubectl", |it| {
            (it["stringData"], it["metadata"]["annotations"], it["metadata"]["finalizers"]) =
                (elsewhere["stringData"].clone(), json!({}), json!([]))
        })
        .await;
    widget.unready("now leads to another cluster").await;
    running.stop().await.unwrap();
    widget.delete().await;
    let _running = start(&t, installer(&t)).await;
    widget.unready("on-delete: retain").await;
    t.widget("new", in_cluster("east", &[map(&t.away, "new", "1")]))
        .await
        .unready("now leads to another cluster")
        .await;
    assert!(copy.exists().await && secret.get().await.pointer(FINALIZERS).is_some());
    t.here(WIDGET, "new").delete().await;
    elsewhere = registration(&inline_kubeconfig(east.t.cluster));
    secret.patch(elsewhere).await;
    widget.gone().await;
    assert!(!copy.exists().await);
    secret.lacks(FINALIZERS).await;
}

#[tokio::test]
async fn a_kubeconfig_runs_no_program_and_reads_no_file_and_only_a_labelled_secret_beside_the_primary_counts() {
    let (t, east, folder) = (World::new().await, Abroad::new().await, tempfile::tempdir().unwrap());
    let _running = t
        .start(operator(installer(&t)), |it| {
            (it.watch_namespaces, it.lease_namespace) = (vec![t.home.clone(), t.away.clone()], Some(t.home.clone()))
        })
        .await;
    t.at(SECRET, &t.away, "east").create(registration(&east.kubeconfig())).await;
    let secret = t.here(SECRET, "east").create(json!({"stringData": {"value": east.kubeconfig().to_string()}})).await;
    let widget = t.widget("w", in_cluster("east", &[map(&east.t.home, "w", "1")])).await;
    widget.unready("there is no Secret").await;

    let (trace, token) = (folder.path().join("ran"), folder.path().join("token"));
    std::fs::write(&token, east.kubeconfig()["users"][0]["user"]["token"].as_str().unwrap()).unwrap();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trace]});
    for (field, value) in [("exec", exec), ("tokenFile", json!(token))] {
        let mut kubeconfig = east.kubeconfig();
        kubeconfig["users"][0]["user"] = json!({field: value});
        secret.patch(registration(&kubeconfig)).await;
        widget.unready(&format!("the kubeconfig is refused: it has {field}")).await;
    }
    assert!(!trace.exists() && !east.t.here(CONFIG_MAP, "w").exists().await);
    secret.patch(json!({"data": {"kubeconfig": null}})).await;
    widget.ready().await;
}

#[tokio::test]
async fn the_same_operator_in_the_target_or_in_a_second_home_leaves_the_objects_alone() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let _running = start(&t, installer(&t)).await;
    register(&t, "east", &east.kubeconfig()).await;
    let (widget, copy) = exported(&t, &east, "w").await;
    let (made, text) = (copy.get().await, spec(&[map(&east.t.home, "w", "2")]));

    // Its instance, its namespace and its primary have the same names as the first's.
    east.t.at(NAMESPACE, "", &t.home).create(json!({})).await;
    let twin = World { home: t.home.clone(), ..World::in_cluster(east.t.cluster).await };
    let _in_target = start(&twin, installer(&twin)).await;
    let secret = register(&twin, "east", &east.kubeconfig()).await;
    for cluster in [Value::Null, json!("east")] {
        let rival = twin.widget("w", json!({"name": cluster, "manifest": text["manifest"]})).await;
        rival.unready("from another cluster").await;
        rival.delete().await;
        rival.gone().await;
    }
    secret.lacks(FINALIZERS).await;
    assert_eq!(copy.get().await, made);
    widget.delete().await;
    copy.gone().await;
}

#[tokio::test]
async fn objects_follow_their_primary_to_another_cluster_and_stay_as_they_are_if_that_is_the_same() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let _running = start(&t, installer(&t)).await;
    let secret = register(&t, "east", &east.kubeconfig()).await;
    let alias = register(&t, "alias", &inline_kubeconfig(east.t.cluster)).await;
    let common = shared(map(&east.t.home, "common", "1"));
    let widget = t.widget("w", in_cluster("east", &[map(&east.t.home, "w", "1"), common.clone()])).await;
    widget.ready().await;
    let other = t.widget("other", in_cluster("alias", &[common])).await;
    other.ready().await;
    let made = east.t.here(CONFIG_MAP, "w").get().await;
    widget.set_spec(json!({"name": "alias"})).await;
    secret.lacks(FINALIZERS).await;
    assert_eq!(east.t.here(CONFIG_MAP, "w").get().await, made);

    widget.set_spec(json!({"name": null, "manifest": spec(&[map(&t.home, "w", "1")])["manifest"]})).await;
    east.t.here(CONFIG_MAP, "w").gone().await;
    let at_home = t.here(CONFIG_MAP, "w").get().await;
    assert!(marker(&at_home)["version"] == 1 && at_home["metadata"]["ownerReferences"].is_array());
    assert!(east.t.here(CONFIG_MAP, "common").exists().await);
    other.delete().await;
    alias.lacks(FINALIZERS).await;
    assert!(!east.t.here(CONFIG_MAP, "common").exists().await);

    register(&t, "self", &inline_kubeconfig(t.cluster)).await;
    widget.set_spec(json!({"name": "self"})).await;
    widget.ready().await;
    let now = t.here(CONFIG_MAP, "w").get().await;
    assert!(uid(&now) == uid(&at_home) && now["metadata"]["ownerReferences"].is_null());
}

#[tokio::test]
async fn a_job_that_has_run_there_does_not_run_again_once_it_is_gone() {
    let (t, east) = (World::new().await, Abroad::new().await);
    let _running = start(&t, installer(&t)).await;
    register(&t, "east", &east.kubeconfig()).await;
    let mut template = pod_template();
    template["spec"]["restartPolicy"] = json!("Never");
    let body = json!({"spec": {"ttlSecondsAfterFinished": 0, "template": template}});
    let (widget, job) =
        (t.widget("w", in_cluster("east", &[document(JOB, &east.t.home, "j", body)])).await, east.t.here(JOB, "j"));
    job.present().await;
    let (time, holds) = ("2030-01-01T00:00:00Z", |name: &str| json!({"type": name, "status": "True"}));
    let conditions = ["SuccessCriteriaMet", "Complete"].map(holds);
    job.set_status(json!({"succeeded": 1, "startTime": time, "completionTime": time, "conditions": conditions})).await;
    job.has("/spec/ttlSecondsAfterFinished", json!(0)).await;
    job.delete().await;
    for count in [1, 2] {
        widget.set_spec(json!({"count": count})).await;
        widget.ready().await;
    }
    assert!(!job.exists().await);
}

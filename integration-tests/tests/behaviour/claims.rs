//! The claims that a StatefulSet makes: whose they are, their retention, and their growth.

use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::PersistentVolumeClaim};

use crate::support::*;

const DATA: NodeName<PersistentVolumeClaim> = NodeName::new("data");
const SIZE: &str = "/spec/resources/requests/storage";
const TEMPLATE_SIZE: &str = "/spec/volumeClaimTemplates/0/spec/resources/requests/storage";

/// `count` is the replicas, `name` the size and `flag` the retention. The class is named like the namespace.
fn set(widget: &Widget) -> StatefulSet {
    let mut template = claim(&widget.namespace().unwrap(), widget.spec.name.as_deref().unwrap_or("1Gi"));
    template["metadata"]["name"] = json!("data");
    let mut set = with(workload(widget.spec.count), "/spec/volumeClaimTemplates", json!([template]));
    (set["spec"]["serviceName"], set["spec"]["podManagementPolicy"]) = (json!("w"), json!("Parallel"));
    serde_json::from_value(set).unwrap()
}

fn flow(flow: &Workflow<Script>) {
    let data = flow.claims(DATA).retain_when(|widget| widget.spec.flag);
    flow.one("members", set).claims(data);
}

async fn class(t: &World<'_>, can_expand: bool) {
    let class = json!({"provisioner": "example.com/none", "allowVolumeExpansion": can_expand});
    t.at(("storage.k8s.io/v1", "StorageClass", "storageclasses"), "", &t.home).create(class).await;
}

async fn uids(t: &World<'_>, kind: Type) -> Vec<String> {
    t.here(kind, "").siblings("").await.iter().map(|object| uid(object).to_owned()).collect()
}

#[tokio::test]
async fn claims_outlast_a_scale_down_and_go_with_the_primary_but_for_a_stranger_with_their_labels() {
    let t = World::new().await;
    let script = t.script().flow(flow).pass(|journal, _, cx| {
        journal.note(format!("claims {}", cx.live_all(DATA).unwrap().len()));
        Box::pin(async { Ok(Outcome::done()) })
    });
    let (_operator, _kubelet) = (t.run_as_installed(script).await, t.kubelet());
    let widget = t.widget("w", json!({"count": 2})).await;
    widget.ready().await;
    t.journal.reaches("claims 2", 1).await;
    let labels = t.here(CLAIM, "data-w-0").get().await["metadata"]["labels"].take();
    let stranger = t.here(CLAIM, "data-w-2").create(with(claim("", "1Gi"), "/metadata/labels", labels)).await;
    widget.set_spec(json!({"count": 3})).await;
    widget.unready("data-w-2 exists and is not owned by this Widget").await;
    assert_eq!(t.here(STATEFUL_SET, "w").get().await["spec"]["replicas"], 2);
    widget.set_spec(json!({"count": 1})).await;
    widget.ready().await;
    assert_eq!(uids(&t, CLAIM).await.len(), 3);

    widget.delete().await;
    widget.gone().await;
    assert_eq!(uids(&t, CLAIM).await, [uid(&stranger.get().await)]);
    assert_eq!(find_marker(&stranger.get().await), None);
}

#[tokio::test]
async fn a_namesake_takes_over_every_retained_claim_even_one_that_no_process_had_seen() {
    let t = World::new().await;
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let widget = t.widget("w", json!({"count": 1})).await;
    widget.ready().await;
    operator.kill().await;
    t.here(STATEFUL_SET, "w").set_spec(json!({"replicas": 3})).await;
    until("there are three claims", async || uids(&t, CLAIM).await.len() == 3).await;
    let claims = uids(&t, CLAIM).await;
    widget.set_spec(json!({"flag": true})).await;
    widget.delete().await;
    let _operator = t.run_sweeping(t.script().flow(flow)).await;
    widget.gone().await;
    assert_eq!(t.here(CLAIM, "").siblings("reconcilia.dev/managed-by").await, [Value::Null; 0]);

    let namesake = t.widget("w", json!({"count": 1})).await;
    let owner = namesake.ready().await;
    assert_eq!(uids(&t, CLAIM).await, claims);
    assert!(t.here(CLAIM, "").siblings("").await.iter().all(|claim| marker(claim)["owner"]["uid"] == uid(&owner)));
    namesake.delete().await;
    namesake.gone().await;
    assert_eq!(uids(&t, CLAIM).await, [""; 0]);
}

#[tokio::test]
async fn the_sweep_deletes_marked_claims_and_spares_data_that_only_a_template_has_marked() {
    let t = World::new().await;
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let (widget, set) = (t.widget("w", json!({"count": 1})).await, t.here(STATEFUL_SET, "w"));
    widget.ready().await;
    operator.kill().await;
    set.set_spec(json!({"replicas": 2})).await;
    let unseen = t.here(CLAIM, "data-w-1");
    unseen.has("/status/phase", json!("Bound")).await;
    widget.wrench_out().await;
    set.gone().await;
    let _operator = t.run_sweeping(t.script().flow(flow)).await;
    t.here(CLAIM, "data-w-0").gone().await;
    let released = unseen.lacks("/metadata/labels/reconcilia.dev~1managed-by").await;
    assert!(released["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn the_new_claims_of_a_released_set_are_not_swept() {
    let t = World::new().await;
    let _operator = t.run_sweeping(t.script().flow(flow)).await;
    let (widget, set) = (t.widget("w", json!({"count": 0})).await, t.here(STATEFUL_SET, "w"));
    widget.ready().await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.delete().await;
    widget.gone().await;
    set.set_spec(json!({"replicas": 1})).await;
    t.here(CLAIM, "data-w-0").lacks("/metadata/labels/reconcilia.dev~1managed-by").await;
    assert!(!t.proxy.requests().iter().any(|request| request.verb == "delete"));
}

#[tokio::test]
async fn a_larger_template_grows_every_claim_and_keeps_every_pod_and_a_smaller_one_is_refused() {
    let t = World::new().await;
    class(&t, true).await;
    let (_operator, _kubelet) = (t.run_as_installed(t.script().flow(flow)).await, t.kubelet());
    let (widget, set) = (t.widget("w", json!({"count": 3})).await, t.here(STATEFUL_SET, "w"));
    widget.ready().await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.set_spec(json!({"count": 2, "name": "1024Mi"})).await;
    widget.ready().await;
    let before = (uids(&t, POD).await, uids(&t, CLAIM).await);

    widget.set_spec(json!({"name": "2Gi"})).await;
    widget.ready().await;
    assert_eq!(set.get().await.pointer(TEMPLATE_SIZE).unwrap(), "2Gi");
    assert!(t.here(CLAIM, "").siblings("").await.iter().all(|claim| claim.pointer(SIZE).unwrap() == "2Gi"));
    assert_eq!((uids(&t, POD).await, uids(&t, CLAIM).await), before);

    widget.set_spec(json!({"count": 1, "name": "1Gi"})).await;
    assert_has(&widget.unready("cannot shrink from 2Gi to 1Gi").await["status"].to_string(), &["Stalled"]);
    assert_eq!(set.has("/spec/replicas", json!(1)).await.pointer(TEMPLATE_SIZE).unwrap(), "2Gi");
}

#[tokio::test]
async fn a_class_that_cannot_expand_is_refused_and_the_old_size_can_be_asked_for_again() {
    let t = World::new().await;
    class(&t, false).await;
    let (_operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let (widget, set) = (t.widget("w", json!({"count": 1})).await, t.here(STATEFUL_SET, "w"));
    widget.ready().await;
    let first = set.get().await;
    widget.set_spec(json!({"count": 2, "name": "2Gi"})).await;
    widget.unready("cannot grow to 2Gi").await;
    widget.set_spec(json!({"name": "1Gi"})).await;
    widget.ready().await;
    assert_eq!(uid(&set.get().await), uid(&first));
}

#[tokio::test]
async fn a_primary_that_goes_while_its_set_is_being_made_again_leaves_no_pod() {
    let t = World::new().await;
    class(&t, true).await;
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let widget = t.widget("w", json!({"count": 2, "flag": true})).await;
    widget.ready().await;
    let answer = t.proxy.inject_times(1, Fault::HoldAnswer, |request| request.is("delete", "statefulsets"));
    widget.set_spec(json!({"name": "2Gi"})).await;
    t.here(STATEFUL_SET, "w").gone().await;
    operator.kill().await;
    drop(answer);
    assert_eq!(uids(&t, POD).await.len(), 2);
    widget.delete().await;
    let _operator = t.keeping(flow).await;
    widget.gone().await;
    assert_eq!((uids(&t, POD).await.len(), uids(&t, CLAIM).await.len()), (0, 2));
}

#[tokio::test]
async fn the_claims_of_an_older_set_are_taken_over_only_if_the_node_adopts() {
    let t = World::new().await;
    let (operator, _kubelet) = (t.keeping(|flow| _ = flow.one("members", set)).await, t.kubelet());
    let widget = t.widget("w", json!({"count": 1})).await;
    widget.ready().await;
    operator.kill().await;
    let operator = t.keeping(flow).await;
    widget.unready("data-w-0 exists and is not owned").await;
    operator.kill().await;
    let _operator = t
        .keeping(|flow| {
            _ = {
                let data = flow.claims(DATA).adopt();
                flow.one("members", set).claims(data)
            }
        })
        .await;
    widget.set_spec(json!({"count": 2})).await;
    widget.ready().await;
    widget.delete().await;
    widget.gone().await;
    assert_eq!((uids(&t, CLAIM).await.len(), t.made(STATEFUL_SET)), (0, 1));
}

#[tokio::test]
async fn a_crash_while_a_set_is_being_made_again_keeps_the_replicas_that_it_was_scaled_to() {
    let t = World::new().await;
    class(&t, true).await;
    let flow = |flow: &Workflow<Script>| {
        let data = flow.claims(DATA);
        flow.one("members", set).claims(data).ignore("/spec/replicas");
    };
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let (widget, set) = (t.widget("w", json!({"count": 1})).await, t.here(STATEFUL_SET, "w"));
    widget.ready().await;
    set.set_spec(json!({"replicas": 2})).await;
    set.has("/status/readyReplicas", json!(2)).await;
    let (pods, answer) = (uids(&t, POD).await, t.proxy.inject(Fault::HoldAnswer, |it| it.is("delete", "statefulsets")));
    widget.set_spec(json!({"name": "2Gi"})).await;
    set.gone().await;
    operator.kill().await;
    drop(answer);
    let _operator = t.keeping(flow).await;
    assert!(!widget.ready().await["metadata"]["annotations"].to_string().contains("ignored"));
    assert_eq!(uids(&t, POD).await, pods);
}

#[tokio::test]
async fn a_renamed_node_still_retains_or_deletes_its_claims() {
    for retains in [true, false] {
        let t = World::new().await;
        let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
        let widget = t.widget("w", json!({"count": 1})).await;
        widget.ready().await;
        operator.kill().await;
        widget.set_spec(json!({"flag": retains})).await;
        widget.delete().await;
        let renamed = |flow: &Workflow<Script>| {
            let data = flow.claims("volumes").retain_when(|widget| widget.spec.flag);
            flow.one("members", set).claims(data);
        };
        let _operator = t.keeping(renamed).await;
        widget.gone().await;
        assert_eq!(t.here(CLAIM, "data-w-0").exists().await, retains);
    }
}

#[tokio::test]
async fn a_release_that_no_longer_declares_the_claims_leaves_them_to_their_set() {
    let t = World::new().await;
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    t.widget("w", json!({"count": 1})).await.ready().await;
    operator.kill().await;
    let _operator = t.keeping(|flow| _ = flow.one("members", set).ready_when(|_| true)).await;
    let released = t.here(CLAIM, "data-w-0").lacks("/metadata/labels/reconcilia.dev~1managed-by").await;
    assert!(released["metadata"]["deletionTimestamp"].is_null());
}

#[tokio::test]
async fn a_namesake_takes_the_retained_claims_over_even_while_its_set_is_held_back() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        let data = flow.claims(DATA).retain_when(|widget| widget.spec.flag);
        let gate = flow.observe::<ConfigMap, _>("gate", |widget| (!widget.spec.flag).then(|| Key::named("absent")));
        flow.one("members", set).claims(data).after(gate);
    };
    let (_operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let widget = t.widget("w", json!({"count": 1, "flag": true})).await;
    widget.ready().await;
    widget.delete().await;
    widget.gone().await;
    let namesake = t.widget("w", json!({"count": 1})).await.unready("absent").await;
    let claim = t.here(CLAIM, "data-w-0").get().await;
    assert!(
        marker(&claim)["owner"]["uid"] == uid(&namesake) && !claim["metadata"]["labels"].to_string().contains("former")
    );
}

#[test]
fn a_declaration_that_would_silently_do_nothing_is_refused_by_its_line() {
    let script = Script::new(&Journal::default()).flow(|flow| {
        flow.claims(DATA);
        flow.hold("image", |_: &Widget| 1);
        flow.operation("not_a_label", async |_: &Script, _: &Widget, _: &Cx| Ok(None));
    });
    let error = operator(script).manifests("image", "namespace", &Options::default()).unwrap_err().to_string();
    assert_has(&error, &["no StatefulSet has these claims", "add `until`", "has no `step`", "not_a_label"]);
    assert_eq!(error.matches(file!()).count(), 4, "{error}");
}

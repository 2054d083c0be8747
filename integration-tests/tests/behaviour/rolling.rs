//! A workload restarts when its inputs change, and its Pods can be read.

use k8s_openapi::api::apps::v1::Deployment;

use crate::support::*;

const PODS: NodeName<Deployment> = NodeName::new("pods");

fn deployment(widget: &Widget) -> Deployment {
    let sources = json!([{"configMapRef": {"name": "w"}}, {"secretRef": {"name": "w"}}, {"secretRef": {"name": "plain"}}, {"secretRef": {"name": "theirs"}}]);
    serde_json::from_value(with(workload(widget.spec.count), &format!("{CONTAINER}/envFrom"), sources)).unwrap()
}

fn inputs(flow: &Workflow<Script>) {
    flow.one("settings", |widget| ConfigMap { data: Some(widget.spec.data.clone()), ..ConfigMap::default() });
    flow.one("password", |_| Secret::default()).generate("password").retain_when(|widget| widget.spec.flag);
    flow.one("plain", |widget| Secret { metadata: meta(&widget.namespace().unwrap(), "plain"), ..Secret::default() });
    flow.observe::<Secret, _>("theirs", |_| vec![Key::named("theirs"), Key::named("unused")]).may_be_absent();
}

#[tokio::test]
async fn a_workload_rolls_once_when_an_input_changes_and_not_otherwise() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        inputs(flow);
        flow.one(PODS, deployment).roll_on_change();
    };
    let theirs = t.here(SECRET, "theirs").create(json!({"stringData": {"pin": "1234"}})).await;
    let operator = t.keeping(flow).await;
    let (widget, pods) = (t.widget("w", json!({"data": {"k": "1"}})).await, t.here(DEPLOYMENT, "w"));
    widget.ready().await;
    let generation = async || {
        t.full_pass().await;
        pods.get().await["metadata"]["annotations"]["deployment.kubernetes.io/revision"].take()
    };
    let revision = async |number: &str| {
        pods.has("/metadata/annotations/deployment.kubernetes.io~1revision", json!(number)).await;
        widget.ready().await;
        assert_eq!(generation().await, number);
    };
    revision("1").await;
    widget.set_spec(json!({"data": {"k": "2"}})).await;
    revision("2").await;
    theirs.patch(json!({"stringData": {"pin": "4321"}})).await;
    revision("3").await;
    widget.annotate("rotate.reconcilia.dev/password", "1").await;
    revision("4").await;

    let template = pods.get().await["spec"]["template"].take();
    theirs.label("a", "b").await;
    t.here(SECRET, "unused").create(json!({"stringData": {"a": "b"}})).await;
    widget.set_spec(json!({"flag": true})).await;
    for (kind, name) in [(CONFIG_MAP, "w"), (SECRET, "w"), (SECRET, "plain")] {
        widget.ready().await;
        t.here(kind, name).delete().await;
        t.here(kind, name).present().await;
    }
    theirs.delete().await;
    t.full_pass().await;
    operator.kill().await;
    let _operator = t.keeping(flow).await;
    t.full_pass().await;
    assert_eq!(pods.get().await["spec"]["template"], template);
}

#[tokio::test]
async fn a_workload_follows_an_input_whose_node_comes_after_it() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        let pods = flow.one(PODS, deployment).roll_on_change().ready_when(|_| true);
        let settings = |widget: &Widget| ConfigMap { data: Some(widget.spec.data.clone()), ..ConfigMap::default() };
        flow.one("settings", settings).after(pods);
    };
    let _operator = t.keeping(flow).await;
    let (widget, pods) = (t.widget("w", json!({"data": {"k": "1"}})).await, t.here(DEPLOYMENT, "w"));
    widget.ready().await;
    let template = pods.get().await["spec"]["template"].take();
    widget.set_spec(json!({"data": {"k": "2"}})).await;
    widget.ready().await;
    assert_ne!(pods.get().await["spec"]["template"], template);
}

#[tokio::test]
async fn a_workloads_pods_trigger_its_primary_and_a_pod_with_their_labels_is_not_among_them() {
    let t = World::new().await;
    let script = t.script().flow(|flow| _ = flow.one(PODS, deployment).watch_pods()).pass(|journal, _, cx| {
        Box::pin(async move {
            let marked = cx.pods(PODS)?.into_iter().map(|pod| pod.annotations().contains_key("marked"));
            journal.note(format!("pods {:?}", Vec::from_iter(marked)));
            Ok(Outcome::done())
        })
    });
    let _operator = t.run_as_installed(script).await;
    t.widget("w", json!({"count": 1})).await;
    t.journal.reaches("pods [false]", 1).await;
    let mut pod = t.here(POD, "").siblings("").await.remove(0);
    let (own, metadata) = (t.here(POD, pod["metadata"]["name"].as_str().unwrap()), &pod["metadata"]);
    let labels = json!({"reconcilia.dev/pods-of": metadata["labels"]["reconcilia.dev/pods-of"]});
    pod["metadata"] = json!({"labels": labels, "annotations": metadata["annotations"]});
    t.here(POD, "stranger").create(pod).await;
    own.annotate("marked", "yes").await;
    t.journal.reaches("pods [true]", 1).await;
}

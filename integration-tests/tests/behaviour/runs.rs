//! A Job or a Pod runs once for each key, and a change can wait for it.

use k8s_openapi::api::{apps::v1::Deployment, batch::v1::Job};
use reconcilia::Run;

use crate::support::*;

const MIGRATION: NodeName<Run> = NodeName::new("migration");
const IMAGE: NodeName<String> = NodeName::new("image");
const RERUN: &str = "rerun.reconcilia.dev/migration";
const RECORD: &str = "/metadata/annotations/keyed-runs.reconcilia.dev~1widgets";

async fn version(_: &Script, widget: &Widget, _: &Cx) -> anyhow::Result<Option<String>> {
    Ok(widget.spec.name.clone())
}

async fn brief_job(_: &Script, _: &Widget, _: &Cx) -> anyhow::Result<Job> {
    Ok(serde_json::from_value(with(job("localhost/1"), "/spec/ttlSecondsAfterFinished", json!(0)))?)
}

async fn bare_pod(_: &Script, _: &Widget, _: &Cx) -> anyhow::Result<Pod> {
    Ok(serde_json::from_value(job("localhost/1")["spec"]["template"].take())?)
}

/// Notes what `reconcile` reads of the run.
fn migrator(t: &World, flow: impl Fn(&Workflow<Script>) + Send + Sync + 'static) -> Script {
    t.script().flow(flow).pass(|journal, _, cx| {
        Box::pin(async move {
            let runs = cx.live_all(MIGRATION)?;
            runs.iter().for_each(|run| journal.note(format!("run {} {:?} {}", run.key, run.state, run.output)));
            Ok(Outcome::done())
        })
    })
}

async fn only(t: &World<'_>, kind: Type) -> Obj {
    until("there is one", async || t.here(kind, "").siblings("").await.len() == 1).await;
    t.here(kind, t.here(kind, "").siblings("").await[0]["metadata"]["name"].as_str().unwrap())
}

async fn none(t: &World<'_>, kind: Type) {
    until("none is left", async || t.here(kind, "").siblings("").await.is_empty()).await;
}

#[tokio::test]
async fn a_job_runs_once_for_each_key_and_its_result_outlasts_it_and_the_process() {
    let t = World::new().await;
    let (flow, _kubelet) = (|flow: &Workflow<Script>| _ = flow.run(MIGRATION, version, brief_job), t.kubelet());
    let operator = t.run_as_installed(migrator(&t, flow)).await;
    let widget = t.widget("w", json!({"name": "1"})).await;
    widget.ready().await;
    none(&t, JOB).await;
    operator.kill().await;

    let read = t.journal.count("run 1 Succeeded all done");
    let _operator = t.run(migrator(&t, flow)).await;
    t.journal.reaches("run 1 Succeeded all done", read + 1).await;
    for name in [Value::Null, json!("1")] {
        widget.set_spec(json!({"name": name})).await;
        widget.ready().await;
    }
    assert_eq!(t.made(JOB), 0);
    widget.set_spec(json!({"name": "2"})).await;
    widget.ready().await;
    assert!(t.made(JOB) == 1 && t.journal.count("run 2 Succeeded") > 0);
}

#[tokio::test]
async fn a_job_that_is_stripped_as_its_ttl_begins_goes_with_its_owner() {
    async fn lasting_job(_: &Script, _: &Widget, _: &Cx) -> anyhow::Result<Job> {
        Ok(serde_json::from_value(with(job("localhost/1"), "/spec/ttlSecondsAfterFinished", json!(3600)))?)
    }
    let t = World::new().await;
    let strip = json!([{"op": "add", "path": "/metadata/annotations", "value": {}}]);
    let _webhook = Webhook::start(&t, &["UPDATE"], "jobs", Some(strip)).await;
    let _operator = t.run(migrator(&t, |flow| _ = flow.run(MIGRATION, version, lasting_job))).await;
    let (widget, _kubelet) = (t.widget("w", json!({"name": "1"})).await, t.kubelet());
    widget.unready(MARKER).await;
    assert!(find_marker(&only(&t, JOB).await.get().await).is_none());

    widget.delete().await;
    widget.gone().await;
    assert!(t.accepted().iter().any(|write| write.is("delete", "jobs")), "it was left to the garbage collector");
}

#[tokio::test]
async fn a_failed_run_stays_failed_until_someone_asks_again() {
    let t = World::new().await;
    t.journal.set("failing", true);
    let (_operator, _kubelet) =
        (t.run(migrator(&t, |flow| _ = flow.run(MIGRATION, version, bare_pod))).await, t.kubelet());
    let widget = t.widget("w", json!({"name": "1"})).await;
    assert_has(&widget.unready(RERUN).await["status"].to_string(), &["it failed", "Stalled"]);
    t.journal.reaches("run 1 Failed no luck", 1).await;
    t.journal.set("failing", false);
    only(&t, POD).await.delete().await;
    t.assert_quiet(POD).await;
    widget.unready(RERUN).await;

    widget.annotate(RERUN, "please").await;
    widget.ready().await;
    widget.annotate(RERUN, Value::Null).await;
    t.assert_quiet(POD).await;
    assert_eq!(t.made(POD), 2);
}

#[tokio::test]
async fn a_new_key_waits_for_the_run_under_way_and_then_takes_its_place() {
    let t = World::new().await;
    t.journal.set("slow", true);
    let (_operator, _kubelet) =
        (t.run(migrator(&t, |flow| _ = flow.run(MIGRATION, version, bare_pod))).await, t.kubelet());
    let widget = t.widget("w", json!({"name": "1"})).await;
    let first = only(&t, POD).await;
    for name in ["2", "3"] {
        widget.set_spec(json!({"name": name})).await;
        widget.unready("for an earlier key").await;
    }
    assert!(first.exists().await && t.made(POD) == 1);
    t.journal.set("slow", false);
    widget.ready().await;
    first.gone().await;
    assert!(t.made(POD) == 2 && t.journal.count("run 2") == 0 && t.journal.count("run 1 Succeeded") > 0);
}

#[tokio::test]
async fn a_run_that_vanishes_runs_again_unless_it_is_at_most_once() {
    for at_most_once in [false, true] {
        let t = World::new().await;
        t.journal.set("slow", true);
        let flow = move |flow: &Workflow<Script>| {
            let run = flow.run(MIGRATION, version, brief_job);
            _ = at_most_once.then(|| run.at_most_once());
        };
        let (operator, _kubelet) = (t.run(migrator(&t, flow)).await, t.kubelet());
        let widget = t.widget("w", json!({"name": "1"})).await;
        only(&t, POD).await;
        operator.kill().await;
        only(&t, JOB).await.delete_with(&kube::api::DeleteParams::background()).await;
        none(&t, POD).await;
        t.journal.set("slow", false);
        let _operator = t.run(migrator(&t, flow)).await;
        _ = if at_most_once { widget.unready("its outcome is unknown").await } else { widget.ready().await };
        assert_eq!(t.made(JOB), if at_most_once { 1 } else { 2 });
    }
}

#[tokio::test]
async fn a_pod_that_runs_at_most_once_starts_only_when_it_is_on_record() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| _ = flow.run(MIGRATION, version, bare_pod).at_most_once();
    let (operator, _kubelet) = (t.run(migrator(&t, flow)).await, t.kubelet());
    let answer = t.proxy.inject_times(1, Fault::HoldAnswer, |request| request.is("create", "pods"));
    let widget = t.widget("w", json!({"name": "1"})).await;
    let pod = only(&t, POD).await;
    operator.kill().await;
    drop(answer);
    assert_eq!(pod.get().await["spec"]["schedulingGates"], json!([{"name": "reconcilia.dev/gated"}]));
    pod.delete().await;

    let _operator = t.run(migrator(&t, flow)).await;
    let record = widget.ready().await.pointer(RECORD).unwrap().to_string();
    assert_has(&record, &[uid(&pod.get().await), "Succeeded"]);
}

#[tokio::test]
async fn a_damaged_record_starts_nothing() {
    let t = World::new().await;
    let (_operator, _kubelet) = (t.keeping(|flow| _ = flow.run(MIGRATION, version, bare_pod)).await, t.kubelet());
    let widget = t.widget("w", json!({"name": "1"})).await;
    widget.ready().await;
    widget.annotate("keyed-runs.reconcilia.dev/widgets", "{").await;
    widget.unready("keyed-runs.reconcilia.dev/widgets is damaged").await;
    assert!(t.made(POD) == 1 && only(&t, POD).await.exists().await);
}

#[tokio::test]
async fn while_a_change_is_held_back_its_workload_is_repaired_scaled_and_made_again_as_it_was() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        let migration = flow.run(MIGRATION, version, brief_job);
        let image = flow.hold(IMAGE, |widget| format!("localhost/{}", widget.spec.name.as_ref().unwrap()));
        let pods = async |_: &Script, widget: &Widget, cx: &Cx| {
            let pods = with(workload(widget.spec.count), &format!("{CONTAINER}/image"), json!(cx.live(IMAGE)?));
            Ok(serde_json::from_value::<Deployment>(pods)?)
        };
        let pods = flow.one_with("pods", pods).after(image.until(migration));
        flow.hold("later", |widget| widget.spec.name.clone()).until(pods);
    };
    let (operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    t.journal.set("slow", true);
    let (widget, pods, image) =
        (t.widget("w", json!({"name": "1"})).await, t.here(DEPLOYMENT, "w"), format!("{CONTAINER}/image"));
    widget.unready("its first value waits for migration").await;
    assert!(!pods.exists().await);
    t.journal.set("slow", false);
    widget.ready().await;

    t.journal.set("slow", true);
    widget.set_spec(json!({"name": "2", "count": 1})).await;
    widget.unready("the change waits for migration").await;
    pods.has("/status/availableReplicas", json!(1)).await;
    t.full_pass().await;
    widget.unready("the change waits for pods").await;
    assert_eq!(pods.has("/spec/replicas", json!(1)).await.pointer(&image).unwrap(), "localhost/1");
    t.journal.set("failing", true);
    t.journal.set("slow", false);
    widget.unready(RERUN).await;
    pods.edit("someone", |it| *it.pointer_mut(&image).unwrap() = json!("localhost/other")).await;
    pods.has(&image, json!("localhost/1")).await;
    operator.kill().await;
    pods.delete().await;
    let _operator = t.keeping(flow).await;
    pods.has(&image, json!("localhost/1")).await;

    t.journal.set("failing", false);
    widget.annotate(RERUN, "mended").await;
    pods.has(&image, json!("localhost/2")).await;
    widget.ready().await;
}

#[tokio::test]
async fn a_run_that_was_released_before_it_started_holds_up_no_later_one() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| _ = flow.run(MIGRATION, version, bare_pod).at_most_once();
    let (_operator, _kubelet) = (t.keeping(flow).await, t.kubelet());
    let gate = t.proxy.inject(Fault::Refuse(500), |request| {
        request.json().to_string().contains(r#"\"uid\":"#) && request.resource == "widgets"
    });
    let retain = json!({"annotations": {"reconcilia.dev/on-delete": "retain"}});
    let widget = t.here(WIDGET, "w").create(json!({"metadata": retain, "spec": {"name": "1"}})).await;
    gate.hit().await.unwrap();
    widget.set_spec(json!({"name": null})).await;
    only(&t, POD).await.lacks("/metadata/annotations/reconcilia.dev~1marker").await;
    drop(gate);
    widget.set_spec(json!({"name": "2"})).await;
    widget.ready().await;
}

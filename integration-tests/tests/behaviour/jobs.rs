//! A Job runs once for each desired state.

use crate::support::*;

const RUNS: &str = "runs.reconcilia.dev/widgets";

fn brief(image: &str) -> Value {
    with(job(image), "/spec/ttlSecondsAfterFinished", json!(0))
}

fn jobs(flow: &Workflow<Script>) {
    let job = keep(flow, JOB).recreate_if_immutable();
    let has_run = async |_: &Script, _: &Widget, cx: &Cx| {
        Ok(!cx.live_all(NodeName::<kube::api::DynamicObject>::new("Job"))?.is_empty())
    };
    keep(flow, CONFIG_MAP).after(job).when_with(has_run);
}

#[tokio::test]
async fn a_job_with_a_ttl_runs_once_even_if_it_finishes_while_no_operator_runs() {
    let t = World::new().await;
    let operator = t.keeping(jobs).await;
    let (widget, live) =
        (t.want(&[brief("localhost/1"), object(CONFIG_MAP, "after", json!({}))]).await, t.here(JOB, "it"));
    live.present().await;
    operator.kill().await;
    t.end_pod("Succeeded").await;
    live.until("complete", |job| find_condition(job, "Complete").is_some()).await;

    let operator = t.keeping(jobs).await;
    live.gone().await;
    operator.kill().await;
    let _operator = t.keeping(jobs).await;
    t.assert_quiet(JOB).await;
    widget.ready().await;
    assert!(t.made(JOB) == 1 && t.here(CONFIG_MAP, "after").exists().await);

    t.want(&[brief("localhost/2")]).await;
    t.end_pod("Succeeded").await;
    live.gone().await;
    widget.ready().await;
    assert_eq!(t.made(JOB), 2);
    assert!(t.have(&[]).await.get().await["metadata"]["annotations"][RUNS].is_null());
}

#[tokio::test]
async fn a_failed_job_stays_failed_until_its_record_is_removed() {
    let t = World::new().await;
    let _operator = t.keeping(jobs).await;
    let (widget, live) = (t.want(&[brief("localhost/1")]).await, t.here(JOB, "it"));
    t.end_pod("Failed").await;
    live.gone().await;
    t.assert_quiet(JOB).await;
    assert_has(&widget.unready(RUNS).await["status"].to_string(), &["it failed", "Stalled"]);
    assert_eq!(t.made(JOB), 1);
    widget.annotate(RUNS, Value::Null).await;
    live.present().await;
}

#[tokio::test]
async fn a_job_that_is_deleted_runs_again_only_if_it_had_not_finished() {
    let t = World::new().await;
    let _operator = t.keeping(jobs).await;
    let (widget, live) = (t.want(&[with(job("localhost/1"), "/spec/suspend", json!(true))]).await, t.here(JOB, "it"));
    live.present().await;
    live.delete().await;
    until("it is made again", async || t.made(JOB) == 2).await;
    t.want(&[job("localhost/1")]).await;
    t.end_pod("Succeeded").await;
    widget.ready().await;
    live.delete().await;
    t.assert_quiet(JOB).await;
    widget.ready().await;
    assert_eq!(t.made(JOB), 2);
}

#[tokio::test]
async fn an_operator_that_may_not_write_its_primaries_records_nothing() {
    let t = World::new().await;
    let script = t.script().flow(|flow| _ = keep(flow, JOB).garbage_collected());
    let _operator = t.cluster.run(operator(script), &t.home).await.unwrap();
    let (widget, live) = (t.want(&[brief("localhost/1")]).await, t.here(JOB, "it"));
    let first = live.has("/spec/ttlSecondsAfterFinished", json!(0)).await;
    t.end_pod("Succeeded").await;
    live.until("made again", |job| uid(job) != uid(&first)).await;
    assert!(widget.get().await["metadata"]["annotations"][RUNS].is_null());
}

#[tokio::test]
async fn a_change_to_a_finished_job_runs_once_that_is_gone() {
    let t = World::new().await;
    let _operator = t.keeping(jobs).await;
    let (widget, live) = (t.want(&[job("localhost/1")]).await, t.here(JOB, "it"));
    t.end_pod("Failed").await;
    widget.unready("it failed").await;
    t.want(&[with(job("localhost/1"), "/spec/backoffLimit", json!(3))]).await;
    let failed = live.has("/spec/backoffLimit", json!(3)).await;
    t.full_pass().await;
    live.delete().await;
    live.until("made again", |job| uid(job) != uid(&failed)).await;
}

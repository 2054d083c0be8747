//! The dashboard and the alerts in deploy/, in a real Prometheus.

use std::process::Command;

use crate::support::*;

#[tokio::test]
#[ignore = "it needs Prometheus and promtool; .ci/run runs it"]
async fn every_query_of_the_dashboard_has_an_answer_and_trouble_raises_its_alert() {
    let t = World::new().await;
    let mirror = t.spawn("mirror", &["--leader-elect", "--lease-namespace", &t.home, "--orphan-grace=10ms"]).await;
    let reaper = t.spawn("reaper", &["--every=10ms"]).await;
    let (_, copy) = t.copied(MIRROR, "m").await;
    t.swept(&copy.get().await).await;
    t.here(MIRROR, "failing").create(json!({"spec": {"targets": [format!("{}-none", t.home)]}})).await;
    let mut pod = pod_template();
    pod["metadata"]["labels"]["examples.reconcilia.dev/reap"] = json!("true");
    t.here(POD, "p").create(pod).await;

    let (folder, deploy) = (tempfile::tempdir().unwrap(), tools::root().join("deploy"));
    let job = |name, operator: &Binary| json!({"job_name": name, "static_configs": [{"targets": [operator.address]}]});
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [deploy.join("alerts.yaml")],
        "scrape_configs": [job("mirror", &mirror), job("reaper", &reaper)],
    });
    std::fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.args(["--config.file=config.yaml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
    let prometheus = Process::start(command.current_dir(folder.path())).unwrap();
    let address =
        || Some(prometheus.stderr().split_once("\"Listening on\" address=")?.1.split_once(['\n', ' '])?.0.to_owned());
    until("Prometheus listens", async || address().is_some()).await;
    let url = format!("http://{}", address().unwrap());
    let has_answer = async |query: &str| {
        let answer =
            output(Command::new("promtool").args(["query", "instant", "--format=json", &url, query]), "").await;
        assert!(answer.ok || !answer.err.contains("bad_data"), "{query}: {}", answer.err);
        answer.out.contains("\"value\"")
    };

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(deploy.join("grafana-dashboard.json")).unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let queries = Vec::from_iter(panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()));
    assert!(queries.len() >= 15);
    for query in queries {
        let query = query["expr"].as_str().unwrap().replace("$job", "mirror|reaper").replace("$__rate_interval", "1m");
        until(&format!("{query} has an answer"), async || has_answer(&query).await).await;
    }
    let trouble = r#"ALERTS{alertname="OperatorPrimariesInTrouble", job="mirror", cause="failing"}"#;
    until("the failing Mirror raises its alert", async || has_answer(trouble).await).await;
    assert!(!has_answer(r#"ALERTS{job="reaper"}"#).await);
    drop(reaper);
    until("the operator's end raises an alert", async || {
        has_answer(r#"ALERTS{alertname="OperatorIsDown", job="reaper"}"#).await
    })
    .await;
}

//! The `valkey` example, with stand-ins for its members. scripts/test-in-pods runs it with real ones.

mod servers;

use std::collections::BTreeSet;

use anyhow::ensure;
use reconcilia_test::{Checker, Cluster, History, Scenario, Subject};

use self::servers::Servers;
use crate::support::*;

const VALKEY: Type = ("examples.reconcilia.dev/v1", "Valkey", "valkeys");

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Valkey", namespaced, schema = "disabled")]
struct ValkeySpec(Value);

/// A control plane whose default StorageClass can expand.
async fn own_cluster(has_controllers: bool) -> Cluster {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&tools::crds(&example("valkey")).unwrap()).await.unwrap();
    let class = json!({
        "metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": "example.com/none", "allowVolumeExpansion": true,
    });
    let classes = ("storage.k8s.io/v1", "StorageClass", "storageclasses");
    Obj::new(&cluster.client().await.unwrap(), classes, "", "default").create(class).await;
    if has_controllers {
        cluster.start_controllers().unwrap();
    }
    cluster
}

#[tokio::test]
async fn without_any_controller_a_valkey_is_made_grown_retained_taken_over_and_torn_down() {
    let cluster = own_cluster(false).await;
    let t = World::in_cluster(&cluster).await;
    let operator = t.spawn("valkey", &[]).await;
    let (secret, set) = (t.here(SECRET, "db"), t.here(STATEFUL_SET, "db"));
    let valkey = t.here(VALKEY, "db").create(json!({"spec": {"image": "a", "storage": "1Gi", "retain": true}})).await;
    set.present().await;
    let data = secret.get().await["data"].take();
    valkey.set_spec(json!({"storage": "2Gi"})).await;
    set.has("/spec/volumeClaimTemplates/0/spec/resources/requests/storage", json!("2Gi")).await;
    valkey.delete().await;
    valkey.gone().await;
    assert!(!set.exists().await && !t.here(SECRET, "db.admin").exists().await);

    let namesake = t.here(VALKEY, "db").create(json!({"spec": {"image": "a", "backupSchedule": "@every 1s"}})).await;
    namesake.until("past a tick", |it| it["metadata"]["annotations"].to_string().contains("due")).await;
    set.present().await;
    assert_eq!(secret.get().await["data"], data);
    namesake.delete().await;
    namesake.gone().await;
    assert!(!secret.exists().await);
    assert_eq!(operator.metric("valkey_promotions_total", "").await, 0.0);
}

fn the_password_never_changes_unasked(history: &History) -> anyhow::Result<()> {
    let of_secret = history.of("secrets").filter(|change| change.name == "db");
    let passwords = BTreeSet::from_iter(of_secret.filter_map(|change| change.after["data"]["password"].as_str()));
    // The second step asks.
    ensure!(passwords.len() <= history.steps.len().min(2), "there have been {} passwords", passwords.len());
    Ok(())
}

fn no_run_starts_twice(history: &History) -> anyhow::Result<()> {
    let may_run = |job: &Value| !job.is_null() && job["spec"]["suspend"] != true;
    let starts = history.of("jobs").filter(|change| !may_run(&change.before) && may_run(&change.after)).count();
    ensure!(starts <= 1, "the one backup has started {starts} times");
    Ok(())
}

/// Each Pod of the first template is deleted once, and the leader's only when it has become a replica.
fn the_leader_is_replaced_last(history: &History) -> anyhow::Result<()> {
    let deleted = history.of("pods").filter(|change| change.after.is_null() && history.steps.len() == 2);
    let leads = |pod: &Value| pod["metadata"]["labels"]["examples.reconcilia.dev/role"] == "leader";
    ensure!(!deleted.take(1).any(|change| leads(&change.before)), "the leader went first");
    Ok(())
}

/// The second step grows the storage, rotates the password and takes a backup, all at once.
fn checker(cluster: &Cluster) -> Checker<'_> {
    let valkey = |annotations: Value, storage: &str, schedule: Option<&str>| {
        let spec = json!({"image": "a", "replicas": 2, "storage": storage, "retain": true, "backupSchedule": schedule});
        let valkey = json!({"metadata": {"name": "db", "annotations": annotations}, "spec": spec});
        move |_: &_| serde_json::from_value::<Valkey>(valkey.clone()).unwrap()
    };
    let (back_up, rotate) = ("rerun.reconcilia.dev/backup", "rotate.reconcilia.dev/password");
    let scenario = Scenario::of::<Valkey>()
        .kubelet(Servers::default().kubelet())
        .apply(valkey(json!({}), "1Gi", None))
        .apply(valkey(json!({back_up: "1", rotate: "1"}), "2Gi", Some("0 0 29 2 *")))
        .invariant("the password never changes unasked", the_password_never_changes_unasked)
        .invariant("no run starts twice", no_run_starts_twice)
        .invariant("the leader is replaced last", the_leader_is_replaced_last);
    Checker::new(cluster, Subject::program(example("valkey"), &["run"]), scenario)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it takes ten minutes"]
async fn valkey_survives_a_kill_at_every_write() {
    let summary = checker(&own_cluster(true).await).parallel(8).every_write().await.unwrap();
    assert!(summary.crashes > summary.writes * 2, "{summary:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn valkey_survives_random_faults() {
    checker(&own_cluster(true).await).parallel(2).random(Duration::from_secs(30)).await.unwrap();
}

//! The `reaper` example.

use crate::support::*;

fn reapable(ttl: &str) -> Value {
    let mut pod = pod_template();
    pod["metadata"]["labels"]["examples.reconcilia.dev/reap"] = json!("true");
    pod["metadata"]["annotations"] = json!({"examples.reconcilia.dev/ttl": ttl});
    pod
}

async fn skips(operator: &Binary) {
    operator.metric_reaches("reconcilia_timer_ticks_total", "skipped", 10.0).await;
}

/// In kopf, such a Pod sticks on its finalizer in a loop of patches.
#[tokio::test]
async fn a_stateful_sets_pod_is_reaped_again_and_again_and_cleaned_once_each_time() {
    let t = World::new().await;
    let operator = t.spawn("reaper", &["--every=50ms"]).await;
    let mut set = workload(1);
    set["spec"]["template"] = reapable("1s");
    t.here(STATEFUL_SET, "s").create(set).await;
    until("three Pods have come and gone", async || operator.process.stdout().lines().count() >= 4).await;
    let cleaned: Vec<_> =
        operator.process.stdout().lines().map(|line| line.strip_prefix("cleaned ").unwrap().to_owned()).collect();
    for uid in &cleaned[..3] {
        assert_eq!(cleaned.iter().filter(|other| *other == uid).count(), 1);
        let writes = t.accepted().into_iter().filter(|write| String::from_utf8_lossy(&write.body).contains(uid));
        assert_eq!(writes.map(|write| write.verb).collect::<Vec<_>>(), ["patch", "delete", "patch"]);
    }
    assert!(!operator.process.stderr().contains("WARN"));
}

#[tokio::test]
async fn a_hold_file_skips_ticks_in_silence_until_it_goes() {
    let (t, hold) = (World::new().await, tempfile::NamedTempFile::new().unwrap());
    let operator = t.spawn("reaper", &["--every=20ms", "--hold-file", hold.path().to_str().unwrap()]).await;
    let (old, young) =
        (t.here(POD, "old").create(reapable("0s")).await, t.here(POD, "young").create(reapable("1h30m")).await);
    skips(&operator).await;
    assert!(old.exists().await && operator.process.stderr().lines().count() == 1, "{}", operator.process.stderr());
    drop(hold);
    old.gone().await;
    assert!(young.get().await["metadata"]["deletionTimestamp"].is_null() && young.exists().await);
}

#[tokio::test]
async fn nothing_is_deleted_outside_the_window_or_with_a_bad_ttl_or_window() {
    let t = World::new().await;
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    let window = |from: u64, to: u64| format!("--window={:02}:00-{:02}:00", (hour + from) % 24, (hour + to) % 24);
    let start = async |window: String| {
        Binary::ready(t.command("reaper", &["run", "--every=20ms", &window]).env("TZ", "UTC")).await
    };
    let (old, bad) =
        (t.here(POD, "old").create(reapable("0s")).await, t.here(POD, "bad").create(reapable("soon")).await);
    assert_has(&output(&mut t.command("reaper", &["run", "--window=22-6"]), "").await.failure(), &["--window", "22-6"]);
    skips(&start(window(6, 8)).await).await;
    assert_eq!(t.count("delete", "pods"), 0);
    let _operator = start(window(23, 2)).await;
    old.gone().await;
    t.warned("bad", "examples.reconcilia.dev/ttl is \"soon\"").await;
    assert_eq!(t.count("delete", "pods"), 1);
    bad.annotate("examples.reconcilia.dev/ttl", "0s").await;
    bad.gone().await;
}

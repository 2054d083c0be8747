//! Nodes with very many items.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use reconcilia::Key;

use crate::support::*;

/// `count` names in each target.
fn keys(widget: &Widget) -> Vec<Key> {
    let in_target = |target| (0..widget.spec.count).map(move |number| Key::new(target, &format!("copy-{number}")));
    widget.spec.targets.iter().map(String::as_str).flat_map(in_target).collect()
}

fn named_inside(_: &Widget, key: &Key) -> ConfigMap {
    ConfigMap { data: Some([("k".into(), key.name().into())].into()), ..ConfigMap::default() }
}

async fn copies_left(t: &World<'_>) -> usize {
    t.copy("").siblings("reconcilia.dev/managed-by").await.len()
}

#[tokio::test]
async fn each_computes_only_the_objects_that_are_in_flight() {
    static COMPUTED: AtomicUsize = AtomicUsize::new(0);
    let t = World::new().await;
    let counted = |widget: &Widget, key: &Key| {
        COMPUTED.fetch_add(1, SeqCst);
        named_inside(widget, key)
    };
    let _operator = t.keeping(move |flow| _ = flow.each("copies", keys, counted)).await;
    let held = t.proxy.inject(Fault::Hold, |request| request.resource == "configmaps" && request.is_write());
    let widget = t.widget("w", json!({"targets": [t.away, t.away], "count": 100})).await;
    until("all that it has computed is in flight", async || (1..=held.hits()).contains(&COMPUTED.load(SeqCst))).await;
    assert!(held.hits() < 50, "{}", held.hits());
    drop(held);
    widget.ready().await;
    assert_eq!((copies_left(&t).await, &t.copy("copy-99").get().await["data"]["k"]), (100, &json!("copy-99")));

    widget.set_spec(json!({"count": 1})).await;
    widget.ready().await;
    assert_eq!(copies_left(&t).await, 1);
}

#[tokio::test]
async fn a_key_that_fails_keeps_its_object_and_spares_the_others() {
    let t = World::new().await;
    let keys = async |_: &Script, widget: &Widget, _: &Cx| Ok(keys(widget));
    let desired = |_: &Script, widget: &Widget, key: &Key, _: &Cx| match key.name() {
        "copy-0" if widget.spec.flag => anyhow::bail!("it has no value"),
        "copy-1" if widget.spec.flag => Ok(map_in("elsewhere", "other")),
        _ => Ok(named_inside(widget, key)),
    };
    let _operator = t.keeping(move |flow| _ = flow.each_with("copies", keys, desired)).await;
    let widget = t.widget("w", json!({"targets": [t.away], "count": 2})).await;
    widget.ready().await;
    widget.set_spec(json!({"flag": true, "count": 3})).await;
    let status = widget.unready("copy-0: it has no value").await["status"].to_string();
    assert_has(&status, &["copy-1 is named elsewhere/other"]);
    assert_eq!(copies_left(&t).await, 3);
}

#[tokio::test]
async fn a_node_beyond_its_limit_changes_nothing_and_can_still_be_torn_down() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = flow.each("copies", keys, named_inside).max_items(3)).await;
    let widget = t.widget("w", json!({"targets": [t.away, t.away], "count": 3})).await;
    widget.ready().await;
    widget.set_spec(json!({"targets": [t.home], "count": 4})).await;
    widget.unready("it has 4 items, and its `max_items` is 3").await;
    assert_eq!((copies_left(&t).await, t.here(CONFIG_MAP, "copy-0").exists().await), (3, false));
    widget.delete().await;
    widget.gone().await;
    assert_eq!(copies_left(&t).await, 0);
}

#[tokio::test]
async fn a_thousand_failures_are_told_in_few_words() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let invalid = Vec::from_iter((0..1000).map(|number| format!("Not_{number}")));
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": invalid}})).await;
    let failed = mirror.unready(" more").await;
    let message = condition(&failed, "Ready")["message"].as_str().unwrap();
    let left_out: usize = message.rsplit(' ').nth(1).unwrap().parse().unwrap();
    assert_eq!(message.matches("cannot make").count() + left_out, 1000, "{message}");
    operator.logs(&format!("and {left_out} more")).await;
    assert!(message.len() < 4096 && operator.process.stderr().lines().all(|line| line.len() < 10_000));
    mirror.delete().await;
    mirror.gone().await;
}

//! The brake on a fight with another controller.

use crate::support::*;

/// Undoes each repair until the status names the fight, and then checks that the operator recovers by itself.
async fn fight(undo: impl AsyncFn(&Obj), said: &str) {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep_ready(flow, DEPLOYMENT)).await;
    let (widget, live) = (t.have(&[pods(DEPLOYMENT, json!({}))]).await, t.here(DEPLOYMENT, "it"));
    let is_repaired = |live: &Value| {
        live["spec"]["replicas"] == 1 && live["metadata"]["labels"]["reconcilia.dev/owner-uid"].is_string()
    };
    let is_named = async || t.events("w").await.iter().any(|event| event.contains(said));
    let mut rounds = 0;
    while !is_named().await {
        rounds += 1;
        assert!(rounds < 15, "there is no brake");
        undo(&live).await;
        // The fifth repair is the first that is followed by a pause.
        if rounds <= 5 {
            live.until("repaired", is_repaired).await;
            assert!(!is_named().await);
        } else {
            until("it is repaired or braked", async || {
                is_named().await || live.find().await.is_some_and(|live| is_repaired(&live))
            })
            .await;
        }
    }
    until("the status has named it", async || {
        t.proxy.writes().iter().any(|write| {
            write.subresource == "status" && str::from_utf8(&write.body).unwrap().contains(&said.replace('"', "\\\""))
        })
    })
    .await;
    live.until("repaired", is_repaired).await;
    widget.ready().await;
    assert_eq!(t.events("w").await.len(), 1);
}

#[tokio::test]
async fn a_rival_for_a_field_is_named_with_that_field() {
    let scale = async |live: &Obj| _ = live.edit("rival", |live| live["spec"]["replicas"] = json!(0)).await;
    fight(scale, r#"the field manager "rival" keeps changing /spec/replicas"#).await;
}

#[tokio::test]
async fn a_rival_that_deletes_is_braked() {
    fight(async |live| live.delete().await, "something keeps deleting it").await;
}

#[tokio::test]
async fn a_rival_that_strips_our_labels_is_braked() {
    let strip =
        async |live: &Obj| _ = live.edit("rival", |live| live["metadata"]["labels"] = json!({"only": "theirs"})).await;
    fight(strip, "keeps changing /metadata").await;
}

#[tokio::test]
async fn a_fight_that_takes_a_recreation_each_time_is_braked() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, CONFIG_MAP).recreate_if_immutable()).await;
    t.have(&[object(CONFIG_MAP, "it", json!({"data": {"k": "ours"}}))]).await;
    let live = t.here(CONFIG_MAP, "it");
    // The pauses grow, so a slow machine only needs more rounds.
    for _ in 0..8 {
        live.edit("rival", |live| (live["data"]["k"], live["immutable"]) = (json!("theirs"), json!(true))).await;
        live.has("/data/k", json!("ours")).await;
    }
    t.warned("w", r#""rival" keeps changing /data"#).await;
}

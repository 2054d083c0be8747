//! Objects that come to us in an odd state: replaced, owned by another, copied from a live one, or of another kind.

use crate::support::*;

fn map() -> Value {
    object(CONFIG_MAP, "it", json!({"data": {"k": "ours"}}))
}

async fn replace(live: &Obj, metadata: Value) {
    live.edit("kubectl-replace", |live| {
        (live["metadata"], live["data"]) = (with(metadata.clone(), "/name", json!("it")), json!({"k": "theirs"}));
    })
    .await;
}

async fn reference_to_a_secret(t: &World<'_>) -> Value {
    let owner = t.here(SECRET, "owner").create(json!({})).await.get().await;
    json!([{"apiVersion": "v1", "kind": "Secret", "name": "owner", "uid": uid(&owner)}])
}

#[tokio::test]
async fn a_replaced_dependent_is_marked_again_and_goes_with_its_primary() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, CONFIG_MAP)).await;
    let (widget, live) = (t.have(&[map()]).await, t.here(CONFIG_MAP, "it"));
    let before = live.get().await;
    for metadata in [json!({}), json!({"labels": before["metadata"]["labels"]})] {
        replace(&live, metadata).await;
        let after = live.has("/data/k", json!("ours")).await;
        assert_eq!((uid(&after), marker(&after)), (uid(&before), marker(&before)));
    }
    widget.delete().await;
    widget.gone().await;
    assert!(!live.exists().await);
}

#[tokio::test]
async fn a_replaced_dependent_is_a_strangers_if_there_is_any_doubt() {
    for doubt in ["unseen", "retained", "owned", "marked"] {
        let t = World::new().await;
        let flow = move |flow: &Workflow<Script>| {
            let node = keep(flow, CONFIG_MAP);
            _ = (doubt == "retained").then(|| node.retain());
        };
        let mut operator = Some(t.keeping(flow).await);
        let (widget, live) = (t.have(&[map()]).await, t.here(CONFIG_MAP, "it"));
        let copied = with(marker(&live.get().await), "/object/name", json!("another")).to_string();
        if let Some(operator) = operator.take_if(|_| doubt == "unseen") {
            operator.stop().await.unwrap();
        }
        let metadata = match doubt {
            "owned" => json!({"ownerReferences": reference_to_a_secret(&t).await}),
            "marked" => json!({"annotations": {MARKER: copied}}),
            _ => json!({}),
        };
        replace(&live, metadata).await;
        let _operator = match operator {
            Some(operator) => operator,
            None => t.keeping(flow).await,
        };
        widget.unready("delete it or choose another name").await;
        t.full_pass().await;
        assert_eq!(live.get().await["data"]["k"], "theirs", "{doubt}");
    }
}

#[tokio::test]
async fn a_replace_that_drops_our_reference_is_no_evidence_of_cascade_orphan() {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let widget = t.widget("it", json!({"targets": [t.home, t.away]})).await;
    widget.ready().await;
    widget.annotate("reconcilia.dev/paused", "true").await;
    widget.until("paused", |widget| find_condition(widget, "Paused").is_some()).await;
    let near = t.here(CONFIG_MAP, "it");
    let metadata = near.get().await["metadata"].take();
    replace(&near, json!({"labels": metadata["labels"], "annotations": metadata["annotations"]})).await;
    t.flush().await;
    widget.delete().await;
    widget.gone().await;
    assert!(!near.exists().await && !t.copy("it").exists().await);
}

#[tokio::test]
async fn an_object_with_any_other_owner_is_not_adopted() {
    let t = World::new().await;
    let references = reference_to_a_secret(&t).await;
    let live = t.here(CONFIG_MAP, "it").create(json!({"metadata": {"ownerReferences": references}})).await;
    let _operator = t.keeping(|flow| _ = keep(flow, CONFIG_MAP).adopt()).await;
    t.want(&[map()]).await.unready("is owned by Secret owner").await;
    assert_eq!(find_marker(&live.get().await), None);
}

#[tokio::test]
async fn a_copy_of_a_live_object_has_neither_its_finalizers_nor_its_owners() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, CONFIG_MAP)).await;
    let ties = json!({"finalizers": ["example.com/hold"], "ownerReferences": reference_to_a_secret(&t).await});
    let source = t.here(CONFIG_MAP, "it").create(json!({"metadata": ties})).await.get().await;
    let written = object(CONFIG_MAP, "written", json!({"metadata": ties}));
    t.have(&[with(source, "/metadata/namespace", json!(t.away)), written]).await;
    let (copy, written) = (t.copy("it").get().await["metadata"].take(), t.here(CONFIG_MAP, "written").get().await);
    assert!(copy["finalizers"].is_null() && copy["ownerReferences"].is_null());
    assert_eq!(written["metadata"]["finalizers"], ties["finalizers"]);
    assert_eq!(written["metadata"]["ownerReferences"][0], ties["ownerReferences"][0]);
}

#[tokio::test]
async fn a_dynamic_node_refuses_another_kind_by_name() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, SERVICE)).await;
    let knative = with(service(json!({})), "/apiVersion", json!("serving.knative.dev/v1"));
    t.want(&[knative]).await.unready("is of kind Service.serving.knative.dev").await;
    assert_eq!(t.made(SERVICE), 0);
}

//! What is to be retained stays, however its primary goes, with the real garbage collector running.

use kube::api::DeleteParams;

use crate::support::*;

/// It is there, with nothing of ours left on it but the hash.
async fn assert_released(object: &Obj) {
    let object = object.until("unmarked", |object| find_marker(object).is_none()).await;
    assert!(
        object["metadata"]["uid"].is_string() && object["metadata"]["deletionTimestamp"].is_null(),
        "it was deleted"
    );
    assert_eq!([&object["metadata"]["labels"], &object["metadata"]["ownerReferences"]], [&Value::Null; 2]);
}

#[tokio::test]
async fn a_retained_node_outlives_every_end() {
    let t = World::new().await;
    let script = || {
        t.script().flow(|flow| {
            flow.many("copies", copies).retain();
            flow.one("control", |_| Secret::default());
        })
    };
    let operator = t.run(script()).await;
    let names = ["deleted", "foreground", "dropped", "unseen"];
    for name in names {
        t.widget(name, json!({"targets": [t.home, t.away]})).await.ready().await;
    }
    t.here(WIDGET, "deleted").delete().await;
    t.here(WIDGET, "foreground").delete_with(&DeleteParams::foreground()).await;
    t.here(WIDGET, "dropped").set_spec(json!({"targets": []})).await;
    operator.stop().await.unwrap();
    t.here(WIDGET, "unseen").wrench_out().await;
    // Only the garbage collector can have done this.
    t.here(SECRET, "unseen").gone().await;
    let _operator = t.run_sweeping(script()).await;
    for name in names {
        assert_released(&t.here(CONFIG_MAP, name)).await;
        assert_released(&t.copy(name)).await;
    }
}

#[tokio::test]
async fn the_annotation_is_written_into_the_markers_at_once_even_while_paused() {
    let t = World::new().await;
    let operator = t.run(t.copier()).await;
    let (widget, near) = (t.widget("w", json!({"targets": [t.home, t.away]})).await, t.here(CONFIG_MAP, "w"));
    let retains = async |wanted: bool| {
        t.copy("w").until("marked so", |copy| marker(copy)["retain"] == wanted).await;
        near.until("marked so", |near| {
            marker(near)["retain"] == wanted && near["metadata"]["ownerReferences"].is_null() == wanted
        })
        .await;
    };
    widget.ready().await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    retains(true).await;
    widget.annotate("reconcilia.dev/on-delete", ()).await;
    retains(false).await;
    widget.annotate("reconcilia.dev/paused", "true").await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    retains(true).await;

    operator.kill().await;
    widget.wrench_out().await;
    let _operator = t.run_sweeping(t.copier()).await;
    assert_released(&near).await;
    assert_released(&t.copy("w")).await;
}

#[tokio::test]
async fn cascade_orphan_retains_whether_or_not_the_operator_saw_it() {
    let t = World::new().await;
    let operator = t.run(t.copier()).await;
    let (seen, _) = t.copied(WIDGET, "seen").await;
    let unseen = t.widget("unseen", json!({"targets": [t.home, t.away]})).await;
    unseen.ready().await;
    seen.delete_with(&DeleteParams::orphan()).await;
    seen.gone().await;
    operator.kill().await;
    unseen.delete_with(&DeleteParams::orphan()).await;
    unseen.has("/metadata/finalizers", json!([FINALIZER])).await;
    let _operator = t.run(t.copier()).await;
    unseen.gone().await;
    for object in [t.copy("seen"), t.copy("unseen"), t.here(CONFIG_MAP, "unseen")] {
        assert_released(&object).await;
    }
}

#[tokio::test]
async fn a_terminating_or_shared_dependent_is_no_evidence_of_cascade_orphan() {
    let t = World::new().await;
    let operator = t.run(t.copier()).await;
    let spec = json!({"targets": [t.home, t.away]});
    let (slow, shared) = (t.widget("slow", spec.clone()).await, t.widget("shared", spec.clone()).await);
    let (_, _) = (slow.ready().await, shared.ready().await);
    operator.kill().await;
    t.here(CONFIG_MAP, "slow").set_finalizers(&["other.io/slow"]).await;
    slow.wrench_out().await;
    t.here(CONFIG_MAP, "slow").terminating().await;
    t.widget("slow", spec).await;
    let other = t.here(SECRET, "other").create(json!({})).await.get().await;
    let mut owners = t.here(CONFIG_MAP, "shared").get().await["metadata"]["ownerReferences"].take();
    owners
        .as_array_mut()
        .unwrap()
        .push(json!({"apiVersion": "v1", "kind": "Secret", "name": "other", "uid": uid(&other)}));
    t.here(CONFIG_MAP, "shared").patch(json!({"metadata": {"ownerReferences": owners}})).await;
    shared.wrench_out().await;
    t.here(CONFIG_MAP, "shared").has("/metadata/ownerReferences/0/name", json!("other")).await;

    let _operator = t.run_sweeping(t.copier()).await;
    slow.unready("is terminating").await;
    slow.delete().await;
    t.copy("slow").gone().await;
    t.copy("shared").gone().await;
    t.here(CONFIG_MAP, "shared").lacks("/metadata/labels").await;
}

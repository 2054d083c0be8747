//! Observed nodes and event sources whose kinds have no Rust type, and come and go.

use futures::channel::mpsc;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::DynamicObject;
use reconcilia::Allowance;

use crate::{mixed::Cups, support::*};

const READ: NodeName<DynamicObject> = NodeName::new("read");

/// It observes what a Widget's manifest refers to, and notes the kind and the `data` of each.
fn observer(t: &World, allowance: Allowance) -> Script {
    let references = |widget: &Widget| serde_json::from_str::<Vec<ObjectReference>>(&widget.spec.manifest).unwrap();
    t.script().flow(move |flow| _ = flow.observe_mixed(READ, allowance.clone(), references)).pass(|journal, _, cx| {
        Box::pin(async move {
            let read = cx
                .live_all(READ)?
                .into_iter()
                .map(|it| format!(" {} {}", it.types.unwrap().kind, it.data["data"]["k"]));
            journal.note(format!("read{}.", String::from_iter(read)));
            Ok(Outcome::done())
        })
    })
}

fn naming(objects: &[((&str, &str, &str), &str)]) -> Value {
    let references =
        objects.iter().map(|((version, kind, _), name)| json!({"apiVersion": version, "kind": kind, "name": name}));
    json!({"manifest": Value::from_iter(references).to_string()})
}

#[tokio::test]
async fn an_observed_kind_is_watched_once_a_primary_names_it_and_its_crd_has_come() {
    let t = World::new().await;
    let cups = Cups::of(&t);
    let map = t.here(CONFIG_MAP, "a").create(json!({"data": {"k": "one"}})).await;
    let _operator = t.run(observer(&t, Allowance::any())).await;
    let widget = t.widget("w", naming(&[(CONFIG_MAP, "a")])).await;
    t.journal.reaches(r#"read ConfigMap "one"."#, 1).await;
    map.patch(json!({"data": {"k": "two"}})).await;
    t.journal.reaches(r#"read ConfigMap "two"."#, 1).await;

    widget.set_spec(naming(&[(cups.kind(), "a")])).await;
    widget.unready("is not served").await;
    cups.install(&t).await;
    let cup = t.here(cups.kind(), "a").create(json!({"data": {"k": 1}})).await;
    t.journal.reaches("read Cup 1.", 1).await;
    cup.delete().await;
    widget.unready("does not exist").await;

    // A whole round has passed meanwhile, so the first watch has closed.
    let lists = t.count("list", "configmaps");
    widget.set_spec(naming(&[(CONFIG_MAP, "a")])).await;
    widget.ready().await;
    assert_eq!(t.count("list", "configmaps"), lists + 1);
    assert!(t.accepted().iter().all(|write| write.resource == "widgets"));
}

#[tokio::test]
async fn an_observed_node_keeps_to_its_allowance_and_needs_no_other_right() {
    let t = World::new().await;
    t.here(CONFIG_MAP, "a").create(json!({})).await;
    let _operator = t.run_as_installed(observer(&t, Allowance::only([Kind::of::<ConfigMap>()]))).await;
    let widget = t.widget("w", naming(&[(CONFIG_MAP, "a")])).await;
    widget.ready().await;
    for (kind, message) in [(SECRET, "may observe ConfigMap"), (("../v1", "ConfigMap", ""), "its apiVersion is not")] {
        widget.set_spec(naming(&[(kind, "a")])).await;
        widget.unready(message).await;
    }
}

#[tokio::test]
async fn a_failed_discovery_is_not_taken_for_an_absent_object() {
    let t = World::new().await;
    t.here(CONFIG_MAP, "a").create(json!({"data": {"k": "v"}})).await;
    let failing = t.proxy.inject(Fault::Refuse(503), |it| it.url == "/api/v1");
    let _operator = t.run(observer(&t, Allowance::any())).await;
    let widget = t.widget("w", naming(&[(CONFIG_MAP, "a")])).await;
    widget.unready("cannot discover ConfigMap in v1").await;
    drop(failing);
    widget.ready().await;
    assert!(t.journal.lines("read").iter().all(|line| line == r#"read ConfigMap "v"."#));
}

#[tokio::test]
async fn a_source_follows_the_kinds_that_its_stream_yields() {
    let t = World::new().await;
    let (sets, stream) = mpsc::unbounded();
    let (maps, secrets) =
        (Kind::namespaced("v1", "ConfigMap", "configmaps"), Kind::namespaced("v1", "Secret", "secrets"));
    let (stream, journal) = (std::sync::Mutex::new(Some(stream)), t.journal.clone());
    let allowance = Allowance::only([maps.clone(), secrets.clone()]);
    let script = t.script().with(move |setup| {
        let (Some(stream), journal) = (stream.lock().unwrap().take(), journal.clone()) else { return };
        setup.watch_mixed(allowance.clone(), stream, Watch::new().fields("metadata.name=w"), move |old, new, _| {
            let object = new.or(old).unwrap();
            journal.note(format!("event {} {}", object.types.as_ref().unwrap().kind, new.is_some()));
            Ok(vec![Key::of(object)])
        });
    });
    let _operator = t.run(script).await;
    t.widget("w", json!({})).await.ready().await;
    let map = t.here(CONFIG_MAP, "w").create(json!({})).await;
    sets.unbounded_send(vec![Kind::of::<Pod>(), maps]).unwrap();
    t.journal.reaches("pass w", 2).await;

    sets.unbounded_send(vec![secrets]).unwrap();
    drop(sets);
    t.journal.reaches("event ConfigMap false", 1).await;
    map.label("k", "v").await;
    t.here(SECRET, "w").create(json!({})).await;
    t.journal.reaches("event Secret", 1).await;
    assert_eq!(t.journal.lines("event"), ["event ConfigMap true", "event ConfigMap false", "event Secret true"]);
    assert_eq!(t.count("list", "pods"), 0);
}

//! Observed objects, event sources, indexes, and the context's reads and writes.

use anyhow::ensure;
use kube::core::PartialObjectMeta;

use crate::support::*;

const INPUT: NodeName<Secret> = NodeName::new("input");

fn observing(t: &World, watch: Watch) -> Script {
    t.script().flow(move |flow| {
        let input = flow.observe(INPUT, |widget| widget.spec.name.as_deref().map(Key::named)).watch(watch.clone());
        flow.one_with("copy", async |_: &Script, _: &Widget, cx: &Cx| {
            Ok(Secret { data: cx.live(INPUT)?.data, ..Secret::default() })
        })
        .after(input);
        flow.observe::<ConfigMap, _>("extra", |_| Key::named("absent")).may_be_absent();
    })
}

#[tokio::test]
async fn an_observed_object_triggers_its_readers_and_is_never_written() {
    for metadata_only in [false, true] {
        let t = World::new().await;
        let watch = Watch::new().namespace(&t.home).labels("shared");
        let _operator = t.run(observing(&t, if metadata_only { watch.metadata_only() } else { watch })).await;
        let (widget, other) =
            (t.widget("w", json!({"name": "input"})).await, t.widget("other", json!({"name": "unlabelled"})).await);
        widget.unready(&format!("Secret {}/input does not exist", t.home)).await;
        t.here(SECRET, "unlabelled").create(json!({})).await;
        let input = t
            .here(SECRET, "input")
            .create(json!({"metadata": {"labels": {"shared": ""}}, "data": {"a": "MQ=="}}))
            .await;
        t.here(SECRET, "w").has("/data/a", json!("MQ==")).await;
        input.patch(json!({"data": {"a": "Mg=="}})).await;
        t.here(SECRET, "w").has("/data/a", json!("Mg==")).await;
        widget.set_spec(json!({"flag": true})).await;
        widget.ready().await;
        other.unready("does not exist, or is not watched").await;
        assert_eq!((t.journal.count("pass other"), t.count("get", "secrets")), (1, if metadata_only { 2 } else { 0 }));
        widget.delete().await;
        widget.gone().await;
        assert!(t.proxy.writes().iter().all(|write| write.name != "input") && input.exists().await);
    }
}

#[tokio::test]
async fn a_mapper_sees_the_old_and_the_new_object_and_can_use_an_index() {
    let t = World::new().await;
    let (client, away) = (t.client.clone(), t.away.clone());
    let script = t.script().with(move |setup| {
        setup.index::<Widget>("name", |widget| Vec::from_iter(widget.spec.name.clone()));
        let watch =
            Watch::new().through(client.clone()).namespace(&away).labels("for").fields("metadata.name!=ignored");
        setup.watch::<PartialObjectMeta<Secret>>(watch, |old, new, cache| {
            let readers =
                old.into_iter().chain(new).map(|secret| cache.indexed::<Widget>("name", &secret.labels()["for"]));
            Ok(readers.collect::<anyhow::Result<Vec<_>>>()?.iter().flatten().map(Key::of).collect())
        });
    });
    let _operator = t.run(script).await;
    for name in ["a", "b", "c"] {
        t.widget(name, json!({"name": name})).await.ready().await;
    }
    t.at(SECRET, &t.away, "ignored").create(json!({"metadata": {"labels": {"for": "c"}}})).await;
    let secret = t.at(SECRET, &t.away, "s").create(json!({"metadata": {"labels": {"for": "a"}}})).await;
    t.journal.reaches("pass a", 2).await;
    secret.label("for", "b").await;
    t.journal.reaches("pass a", 3).await;
    t.journal.reaches("pass b", 2).await;
    assert_eq!((t.journal.count("pass c"), t.count("list", "secrets")), (1, 0));
}

#[tokio::test]
async fn polls_and_streams_trigger_only_on_news() {
    let t = World::new().await;
    let (sender, receiver) = futures::channel::mpsc::unbounded();
    let (receiver, home) = (parking_lot::Mutex::new(Some(receiver)), t.home.clone());
    let script = t.script().with(move |setup| {
        let key = Key::new(&home, "all");
        setup.stream(receiver.lock().take().unwrap()).poll(MS * 10, move |this| {
            this.journal.note("polled");
            std::future::ready(Ok(vec![(key.clone(), this.journal.is("all"))]))
        });
        setup.poll_each("each", Period::every(MS * 10), async |this: &Script, widget: &Widget, _: &Cx| {
            Ok(widget.spec.flag && this.journal.is("each"))
        });
    });
    let _operator = t.run(script).await;
    t.journal.reaches("polled", 2).await;
    for name in ["all", "each", "stream"] {
        t.widget(name, json!({"flag": name == "each"})).await;
        t.journal.reaches(&format!("pass {name}"), 2).await;
    }
    t.journal.set("all", true);
    t.journal.set("each", true);
    sender.unbounded_send(Key::new(&t.home, "stream")).unwrap();
    t.journal.reaches("pass", 9).await;
    t.journal.gains("polled", 5).await;
    assert_eq!(["all", "each", "stream"].map(|name| t.journal.count(&format!("pass {name}"))), [3; 3]);
}

#[tokio::test]
async fn the_contexts_writes_show_in_its_caches_at_once() {
    let t = World::new().await;
    let script =
        t.script().with(|setup| _ = setup.on_event::<ConfigMap>(Watch::new(), |_, _| {})).pass(|_, widget, cx| {
            Box::pin(async move {
                let map = cx.apply(&map_in(&widget.namespace().unwrap(), "loose")).await?.unwrap();
                let cached = || cx.cache().get::<ConfigMap>(&Key::of(&map));
                ensure!(
                    cached()?.is_some() && cx.cache().list::<ConfigMap>()?.iter().any(|map| map.name_any() == "loose")
                );
                cx.patch(&map, json!({"data": {"k": "patched"}})).await?;
                ensure!(cached()?.unwrap().data.unwrap()["k"] == "patched");
                cx.delete(&map).await?;
                ensure!(cached()?.is_none() && cx.patch(&map, json!({})).await?.is_none());
                cx.set_label("seen", Some("yes")).await?;
                cx.set_annotation("drop", None).await?;
                let own = cx.cache().get::<Widget>(&Key::of(widget))?.unwrap();
                ensure!(own.labels()["seen"] == "yes" && !own.annotations().contains_key("drop"));
                ensure!(cx.cache().list::<Pod>().unwrap_err().to_string().contains("Pod is not cached"));
                Ok(Outcome::done())
            })
        });
    let _operator = t.run(script).await;
    let _lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "configmaps"));
    t.here(WIDGET, "w").create(json!({"metadata": {"annotations": {"drop": "me"}}, "spec": {}})).await.ready().await;
    assert_eq!(t.journal.count("pass"), 1);
}

#[tokio::test]
async fn a_remote_object_comes_before_its_local_namesake_and_each_side_can_be_read_alone() {
    let (t, far) = (World::new().await, reconcilia_test::Cluster::start(&[]).await.unwrap());
    let client = far.client().await.unwrap();
    Obj::new(&client, NAMESPACE, "", &t.home).create(json!({})).await;
    let original = Obj::new(&client, CONFIG_MAP, &t.home, "w").create(json!({"data": {"k": "far"}})).await;
    let script = t.script().flow(|flow| _ = flow.one("copy", map_named("w"))).with(move |setup| {
        setup.index::<ConfigMap>("name", |map| vec![map.name_any()]);
        setup.watch::<ConfigMap>(Watch::new().through(client.clone()).fields("metadata.name=w"), |old, new, _| {
            Ok(Vec::from_iter(new.or(old).map(Key::of)))
        });
    });
    let script = script.pass(|_, widget, cx| {
        Box::pin(async move {
            let mut seen = Vec::new();
            for cache in [cx.cache().clone(), cx.cache().remote(), cx.cache().local()] {
                let map = cache.get::<ConfigMap>(&Key::of(widget))?;
                ensure!(cache.list::<ConfigMap>()? == map.as_slice());
                ensure!(cache.indexed::<ConfigMap>("name", "w")? == map.as_slice());
                seen.push(map.and_then(|map| map.data?.remove("k")).unwrap_or("none".into()));
            }
            ensure!(cx.cache().remote().keys::<Widget>().unwrap_err().to_string().contains("Watch::through"));
            Ok(Outcome::done().status_fields(json!({"note": seen.join(" ")})))
        })
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await;
    widget.has("/status/note", json!("far far v")).await;
    original.delete().await;
    widget.has("/status/note", json!("v none v")).await;
}

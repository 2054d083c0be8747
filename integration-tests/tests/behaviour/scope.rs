//! Namespaces that come and go, and instances that share the load.

use std::collections::BTreeSet;

use crate::support::*;

#[tokio::test]
async fn namespaces_follow_a_selector_and_stay_watched_until_our_finalizers_are_released() {
    let t = World::new().await;
    let by_label = |options: &mut Options| {
        (options.watch_namespaces, options.namespace_selector) = (Vec::new(), Some(format!("for={}", t.home)))
    };
    let running = t.start(operator(t.mourner(|_| {})), by_label).await;
    let (namespace, widget) = (t.at(NAMESPACE, "", &t.home), t.widget("w", json!({"targets": [t.away]})).await);
    namespace.label("for", &t.home).await;
    widget.ready().await;
    let (other, kept) = t.copied(WIDGET, "other").await;

    namespace.label("for", ()).await;
    t.journal.reaches("gone 0 Left", 2).await;
    widget.delete().await;
    widget.gone().await;
    assert!(!t.copy("w").exists().await && kept.exists().await);

    running.kill().await;
    namespace.delete().await;
    other.terminating().await;
    let _running = t.start(operator(t.mourner(|_| {})), by_label).await;
    namespace.gone().await;
    assert!(!kept.exists().await && t.journal.count("pass") == 2);
}

#[tokio::test]
async fn namespaces_can_be_changed_while_running() {
    let t = World::new().await;
    let (sets, stream) = futures::channel::mpsc::unbounded();
    let watch = |namespace: &str| sets.unbounded_send(BTreeSet::from([namespace.to_owned()])).unwrap();
    watch(&t.home);
    let _running = t.start(operator(t.script()).follow_namespaces(stream), |_| {}).await;
    let (first, second) =
        (t.widget("first", json!({})).await, t.at(WIDGET, &t.away, "second").create(json!({"spec": {}})).await);
    first.ready().await;
    assert_eq!(t.journal.count("pass second"), 0);
    watch(&t.away);
    second.ready().await;
    for widget in [&first, &second] {
        widget.set_spec(json!({"flag": true})).await;
    }
    second.ready().await;
    assert_eq!(t.journal.count("pass first"), 1);
}

#[tokio::test]
async fn following_namespaces_can_switch_to_all_and_back_without_a_primary_leaving() {
    let t = World::new().await;
    let (sets, stream) = futures::channel::mpsc::unbounded();
    let only_home = || Some(BTreeSet::from([t.home.clone()]));
    sets.unbounded_send(only_home()).unwrap();
    let all = operator(t.mourner(|_| {})).follow_namespaces_or_all(stream);
    let _running = t.start(all, |options| options.selector = format!("test={}", t.home)).await;
    let make = async |namespace, count: u8| {
        let body = json!({"metadata": {"labels": {"test": t.home}}, "spec": {"count": count}});
        t.at(WIDGET, namespace, "w").create(body).await
    };
    let (far, near) = (make(&t.away, 2).await, make(&t.home, 1).await);
    near.ready().await;
    assert_eq!(t.journal.lines("pass"), ["pass 1"]);
    sets.unbounded_send(None).unwrap();
    far.ready().await;
    sets.unbounded_send(only_home()).unwrap();
    t.journal.reaches("gone", 1).await;
    far.delete().await;
    far.gone().await;
    assert_eq!((t.journal.count("pass 1"), t.journal.count("gone 1"), t.journal.count("gone 2 Left")), (1, 0, 1));
}

#[tokio::test]
async fn a_relabelled_primary_moves_between_instances_with_its_dependents_intact() {
    let t = World::new().await;
    let start = async |shard: &str| {
        let (instance, selector) = (format!("--instance={}-{shard}", t.home), format!("--selector=shard={shard}"));
        t.spawn(
            "mirror",
            &[&instance, &selector, "--leader-elect", "--lease-namespace", &t.home, "--orphan-grace=10ms"],
        )
        .await
    };
    let _instances = (start("a").await, start("b").await);
    let body =
        json!({"metadata": {"labels": {"shard": "a"}}, "spec": {"targets": [t.away, t.home], "data": {"k": "v"}}});
    let (mirror, copy) = (t.here(MIRROR, "m").create(body).await, t.copy("m"));
    mirror.ready().await;
    let before = copy.get().await;
    mirror.patch(json!({"metadata": {"labels": {"shard": "b"}}, "spec": {"targets": [t.away]}})).await;
    assert_eq!(mirror.ready().await["metadata"]["labels"]["holder.reconcilia.dev/mirror"], format!("{}-b", t.home));
    let after = copy.get().await;
    assert_eq!(
        (uid(&after), &after["metadata"]["labels"]["reconcilia.dev/managed-by"]),
        (uid(&before), &json!(format!("mirror.{}-b", t.home)))
    );
    assert!(!t.here(CONFIG_MAP, "m").exists().await);
    assert_eq!(t.here(LEASE, "").siblings("").await.len(), 2);
    mirror.delete().await;
    mirror.gone().await;
    assert!(!copy.exists().await);
}

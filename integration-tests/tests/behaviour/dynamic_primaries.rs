//! Primaries that have no Rust type, and those that a field selector chooses.

use reconcilia::DynamicPrimary;

use crate::support::*;

fn secrets(t: &World) -> Script<DynamicPrimary> {
    let away = t.away.clone();
    let flow = move |flow: &Workflow<Script<DynamicPrimary>>| {
        let away = away.clone();
        flow.one("note", move |secret: &DynamicPrimary| ConfigMap {
            data: Some([("type".into(), secret.data["type"].as_str().unwrap().into())].into()),
            ..map_in(&away, &secret.name_any())
        });
    };
    Script::new(&t.journal)
        .flow(flow)
        .with(|setup| _ = setup.kind(Kind::of::<Secret>()).field_selector("type=example.com/a"))
}

#[tokio::test]
async fn a_dynamic_primary_has_dependents_and_can_be_read_and_written() {
    let t = World::new().await;
    let make = async |name, sort| t.here(SECRET, name).create(json!({"type": sort})).await;
    let (chosen, other) = (make("chosen", "example.com/a").await, make("other", "example.com/b").await);
    let script = secrets(&t).pass(|journal, secret, cx| {
        Box::pin(async move {
            let cached = cx.cache().list::<DynamicPrimary>()?;
            journal.note(format!("cached {:?}", Vec::from_iter(cached.iter().map(|it| it.name_any()))));
            let metadata = ObjectMeta {
                labels: Some([("applied".into(), "yes".into())].into()),
                ..meta(&secret.namespace().unwrap(), &secret.name_any())
            };
            cx.apply(&DynamicPrimary { metadata, data: json!({}) }).await?;
            cx.patch(secret, json!({"metadata": {"labels": {"patched": "yes"}}})).await?;
            Ok(Outcome::done())
        })
    });
    let _running = t.start(Operator::new("widgets").reconcile(script), |_| {}).await;
    t.copy("chosen").has("/data/type", json!("example.com/a")).await;
    assert_eq!(chosen.has("/metadata/labels/patched", json!("yes")).await["metadata"]["labels"]["applied"], "yes");
    assert_eq!(t.journal.lines("cached")[0], r#"cached ["chosen"]"#);
    chosen.delete().await;
    chosen.gone().await;
    assert!(!t.copy("chosen").exists().await);
    assert_eq!((&other.get().await["metadata"]["finalizers"], t.journal.count("pass other")), (&Value::Null, 0));
}

#[tokio::test]
async fn a_dynamic_primary_needs_a_kind_and_is_no_dependent() {
    let t = World::new().await;
    let kindless = Operator::new("widgets").reconcile(Script::<DynamicPrimary>::new(&t.journal));
    assert_has(&t.refusal(kindless).await, &["Setup::kind"]);
    let node = t.script().flow(|flow| _ = flow.one("what", |_| DynamicPrimary::default()));
    assert_has(&t.refusal(operator(node)).await, &["dynamic_primaries.rs", "use `dynamic`"]);
}

#[tokio::test]
async fn a_primary_that_leaves_the_field_selector_keeps_its_dependents_and_is_finalised_after_a_restart() {
    let t = World::new().await;
    let pending = || {
        let away = t.away.clone();
        let flow = move |flow: &Workflow<Script<Pod>>| {
            let away = away.clone();
            flow.one("note", move |pod: &Pod| map_in(&away, &pod.name_any()));
        };
        let script = Script::new(&t.journal).flow(flow).with(|setup| _ = setup.field_selector("status.phase=Pending"));
        Operator::new("widgets").reconcile(script)
    };
    let hasty = |options: &mut Options| options.orphan_grace = MS * 50;
    let make = async |name| {
        let pod = t.here(POD, name).create(json!({"spec": pod_template()["spec"]})).await;
        t.copy(name).present().await;
        pod
    };
    let running = t.start(pending(), hasty).await;
    let (seen, unseen) = (make("seen").await, make("unseen").await);
    for pod in [&seen, &unseen] {
        pod.set_status(json!({"phase": "Running"})).await;
    }
    t.swept(&t.copy("seen").get().await).await;
    assert!(t.copy("seen").exists().await && t.copy("unseen").exists().await);
    seen.delete().await;
    seen.gone().await;
    running.stop().await.unwrap();
    unseen.delete().await;
    let _running = t.start(pending(), |_| {}).await;
    unseen.gone().await;
    assert!(!t.copy("seen").exists().await && !t.copy("unseen").exists().await);
}

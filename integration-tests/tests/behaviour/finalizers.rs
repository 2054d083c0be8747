//! A finalizer with a chosen name or for only some primaries, and a `cleanup` that sees failed removals.

use crate::support::*;

struct Cleaner(Journal, fn(&mut Setup<Self>), fn(&Workflow<Self>));

impl Reconciler for Cleaner {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        self.2(flow);
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        self.1(setup.backoff(MS * 20, MS * 200));
    }

    async fn cleanup(&self, widget: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        let failed = cx.report().map(|report| report.errors().count());
        self.0.note(format!("cleanup {} {failed:?}", widget.name_any()));
        Ok(Cleanup::done())
    }

    async fn gone(&self, last: &Widget, _: Gone, _: &Cx) -> anyhow::Result<()> {
        self.0.note(format!("gone {}", last.name_any()));
        Ok(())
    }
}

fn copying(flow: &Workflow<Cleaner>) {
    flow.many("copies", copies);
}

#[tokio::test]
async fn a_chosen_name_replaces_the_usual_one() {
    let t = World::new().await;
    let running = t.run(t.copier()).await;
    let ((living, copy), (dying, dying_copy)) = (t.copied(WIDGET, "living").await, t.copied(WIDGET, "dying").await);
    running.stop().await.unwrap();
    dying.delete().await;
    let _running = t.run(t.copier().with(|setup| _ = setup.finalizer("example.com/chosen"))).await;
    living.has("/metadata/finalizers", json!(["example.com/chosen"])).await;
    living.delete().await;
    for (widget, copy) in [(living, copy), (dying, dying_copy)] {
        widget.gone().await;
        assert!(!copy.exists().await);
    }
    let unqualified = t.copier().with(|setup| _ = setup.finalizer("orphan"));
    assert_has(&t.refusal(operator(unqualified)).await, &["\"orphan\" is not a finalizer's name"]);
}

#[tokio::test]
async fn only_the_chosen_primaries_get_the_finalizer_and_its_hooks() {
    let t = World::new().await;
    let labelled = |setup: &mut Setup<Cleaner>| _ = setup.finalize_when(|widget| widget.labels().contains_key("keep"));
    let _running = t.run(Cleaner(t.journal.clone(), labelled, |_| {})).await;
    let (never, once, always) =
        (t.widget("never", json!({})).await, t.widget("once", json!({})).await, t.widget("always", json!({})).await);
    assert_eq!(never.ready().await["metadata"]["finalizers"], Value::Null);
    for widget in [&once, &always] {
        widget.ready().await;
        widget.label("keep", "yes").await;
        widget.has("/metadata/finalizers", json!([FINALIZER])).await;
    }
    once.label("keep", ()).await;
    once.lacks("/metadata/finalizers").await;
    for widget in [&never, &once, &always] {
        widget.delete().await;
    }
    t.journal.reaches("gone", 3).await;
    assert_eq!(t.journal.lines("cleanup"), ["cleanup always None"]);
    assert_has(
        &t.refusal(operator(Cleaner(t.journal.clone(), labelled, copying))).await,
        &["`finalize_when` allows only"],
    );
}

#[tokio::test]
async fn a_cleanup_that_sees_a_failed_removal_cannot_let_the_finalizer_go() {
    let t = World::new().await;
    let _running = t.run(Cleaner(t.journal.clone(), |setup| _ = setup.cleanup_sees_failures(), copying)).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let refusal = t.proxy.inject(Fault::Refuse(403), |request| request.is("delete", "configmaps"));
    widget.delete().await;
    t.journal.reaches("cleanup w Some(1)", 2).await;
    assert!(widget.exists().await && copy.exists().await);
    drop(refusal);
    widget.gone().await;
    assert!(!copy.exists().await);
    assert_eq!(t.journal.count("cleanup w None"), 1);
}

//! What an author's handlers tell the world: Events, metrics, and the status during teardown.

use reconcilia::prometheus_client::metrics::counter::Counter;

use crate::support::*;

#[tokio::test]
async fn an_authors_events_are_sent_once_hold_no_secret_and_crowd_out_no_failure() {
    let t = World::new().await;
    let secret =
        |_: &Widget| Secret { string_data: Some([("k".into(), "hunter2".into())].into()), ..Secret::default() };
    let script = t.script().flow(move |flow| _ = flow.one("secret", secret)).pass(|_, widget, cx| {
        Box::pin(async move {
            cx.publish_event("Greeted", "hello");
            cx.publish_warning("Careless", "it is hunter2");
            (0..widget.spec.count).for_each(|number| cx.publish_event("Counted", &number.to_string()));
            anyhow::ensure!(widget.spec.count == 0, "too many");
            Ok(Outcome::done())
        })
    });
    let _operator = t.run_as_installed(script).await;
    let widget = t.widget("w", json!({})).await;
    t.full_pass().await;
    widget.set_spec(json!({"count": 100})).await;
    t.warned("w", "too many").await;
    let mut events = t.events("w").await;
    events.sort();
    assert_eq!(
        events,
        ["Normal 0", "Normal 1", "Normal 2", "Normal hello", "Warning it is [secret]", "Warning too many"]
    );
}

#[test]
fn a_metric_that_would_spoil_the_scrape_is_refused() {
    for (names, cause) in
        [(["a", "a"], "twice"), (["a", "b-c"], "no name"), (["a", "workqueue_depth"], "the runtime's")]
    {
        let register = |operator: Operator, name| operator.metric(name, "", Counter::<u64>::default());
        let error = names.into_iter().fold(Operator::new("a"), register).manifests("i", "n", &Options::default());
        assert_has(&error.unwrap_err().to_string(), &[cause]);
    }
}

struct Evictor(Journal);

impl Reconciler for Evictor {
    type Primary = Widget;

    async fn before_teardown(&self, widget: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        let status = |note: &str| Outcome::<Widget>::done().status_fields(json!({"note": note}));
        if self.0.is("busy") {
            return Ok(Cleanup::again_after(MS * 20, "it drains").with_status(status("draining")));
        }
        let pods = kube::Api::<Pod>::namespaced(cx.client().clone(), &widget.namespace().unwrap());
        pods.evict("tenant", &Default::default()).await?;
        Ok(Cleanup::done().with_status(status("drained")))
    }

    async fn cleanup(&self, _: &Widget, _: &Cx) -> anyhow::Result<Cleanup> {
        Ok(Cleanup::done().with_status(Outcome::<Widget>::done().condition("Cleaned", true, "Done", "")))
    }
}

#[tokio::test]
async fn the_hooks_of_teardown_set_status_and_may_use_a_subresource() {
    let t = World::new().await;
    let pod = t.here(POD, "tenant").create(pod_template()).await;
    let operator = operator(Evictor(t.journal.clone())).permit_subresource::<Pod>("eviction", &["create"]);
    let _operator = t.cluster.run(operator, &t.home).await.unwrap();
    let widget = t.widget("w", json!({})).await;
    widget.ready().await;
    widget.set_finalizers(&[FINALIZER, "example.com/hold"]).await;
    t.journal.set("busy", true);
    widget.delete().await;
    widget.has("/status/note", json!("draining")).await;
    t.journal.set("busy", false);
    let released = widget.has("/metadata/finalizers", json!(["example.com/hold"])).await;
    assert_eq!(
        (&released["status"]["note"], &condition(&released, "Cleaned")["status"]),
        (&json!("drained"), &json!("True"))
    );
    pod.gone().await;
}

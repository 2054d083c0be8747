//! A primary moves from instance `a` to instance `b`, while the watch of `a` lags.
//!
//! Only `a` goes through the proxy, and only `a` writes to the test's journal.

use k8s_openapi::api::apps::v1::Deployment;
use reconcilia_test::{Injection, Request};

use crate::support::*;

const HOLDER: &str = "/metadata/labels/holder.reconcilia.dev~1widgets";
const MANAGED_BY: &str = "/metadata/labels/reconcilia.dev~1managed-by";

fn instance(t: &World, shard: &str) -> String {
    format!("{}-{shard}", t.home)
}

fn options(t: &World, shard: &str) -> Options {
    let mut options = t.options();
    (options.instance, options.selector) = (instance(t, shard), format!("shard={shard}"));
    options
}

fn sweeping(mut options: Options) -> Options {
    options.orphan_grace = MS * 50;
    options
}

async fn start_a(t: &World<'_>, reconciler: impl Reconciler) -> Running {
    t.start(operator(reconciler), |given| *given = options(t, "a")).await
}

fn start_b(t: &World, reconciler: impl Reconciler) -> Running {
    Running::start(operator(reconciler), t.client.clone(), options(t, "b"))
}

fn mourner_of_b(journal: &Journal) -> Mourner {
    Mourner { journal: journal.clone(), setup: |_| {} }
}

async fn widget_of_a(t: &World<'_>, spec: Value) -> Obj {
    let widget = t.here(WIDGET, "w").create(json!({"metadata": {"labels": {"shard": "a"}}, "spec": spec})).await;
    widget.ready().await;
    widget
}

fn lag(t: &World, resource: &'static str) -> Injection {
    t.proxy.inject(Fault::Hold, move |request| request.is("watch", resource))
}

/// Gives the Widget to `b`, with no targets, and waits until `b` has reconciled it.
async fn move_to_b(t: &World<'_>, widget: &Obj) {
    widget.patch(json!({"metadata": {"labels": {"shard": "b"}}, "spec": {"targets": []}})).await;
    widget.has(HOLDER, json!(instance(t, "b"))).await;
    widget.ready().await;
}

/// A Widget that `b` has taken over, while a create that `a` sent for it is still on its way.
struct Overtaken {
    widget: Obj,
    create: Injection,
    lag: Injection,
}

async fn overtake_a_create(t: &World<'_>, resource: &'static str) -> Overtaken {
    let widget = widget_of_a(t, json!({})).await;
    let create =
        t.proxy.inject_times(1, Fault::Hold, move |request| request.is_write() && request.resource == resource);
    widget.set_spec(json!({"targets": [t.away]})).await;
    create.hit().await.unwrap();
    let lag = lag(t, "widgets");
    move_to_b(t, &widget).await;
    Overtaken { widget, create, lag }
}

/// Asks the proxy, since the object may be gone again before a test could see it.
async fn has_created(t: &World<'_>, resource: &str, count: usize) {
    let is_it = |write: &&Request| write.resource == resource && write.code == Some(201);
    until("the late create has landed", async || t.accepted().iter().filter(is_it).count() >= count).await;
}

#[tokio::test]
async fn a_dependent_that_the_new_instance_pruned_and_the_old_one_made_again_is_removed() {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let (widget, copy) = (widget_of_a(&t, json!({"targets": [t.away]})).await, t.copy("w"));
    let (primaries, dependents) = (lag(&t, "widgets"), lag(&t, "configmaps"));
    move_to_b(&t, &widget).await;
    copy.gone().await;
    drop(dependents);
    has_created(&t, "configmaps", 2).await;
    drop(primaries);
    copy.gone().await;
    widget.ready().await;
}

#[tokio::test]
async fn a_create_that_lands_after_the_takeover_is_removed() {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let Overtaken { widget, create, lag } = overtake_a_create(&t, "configmaps").await;
    drop(create);
    has_created(&t, "configmaps", 1).await;
    drop(lag);
    t.copy("w").gone().await;
    widget.ready().await;
}

#[tokio::test]
async fn a_late_dependent_is_handed_over_or_removed_while_the_new_instance_is_down() {
    fn deployer(journal: &Journal) -> Script {
        Script::new(journal).flow(|flow| {
            flow.many("pods", |widget: &Widget| {
                let deployment = |target: &String| Deployment {
                    metadata: meta(target, "w"),
                    ..serde_json::from_value(workload(0)).unwrap()
                };
                widget.spec.targets.iter().map(deployment).collect()
            });
        })
    }
    let t = World::new().await;
    let (_a, b) = (start_a(&t, deployer(&t.journal)).await, start_b(&t, deployer(&Journal::default())));
    let Overtaken { create, lag, .. } = overtake_a_create(&t, "deployments").await;
    b.stop().await.unwrap();
    drop(create);
    has_created(&t, "deployments", 1).await;
    drop(lag);
    let deployment = t.at(DEPLOYMENT, &t.away, "w");
    let of_b = json!(format!("widgets.{}", instance(&t, "b")));
    deployment
        .until_found("handed over or removed", |it| it.is_none_or(|it| it.pointer(MANAGED_BY) == Some(&of_b)))
        .await;
    let _b = start_b(&t, deployer(&Journal::default()));
    deployment.gone().await;
}

#[tokio::test]
async fn a_late_dependent_of_an_instance_that_crashed_is_removed_after_its_restart() {
    let t = World::new().await;
    let (a, _b) = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let Overtaken { widget, create, lag } = overtake_a_create(&t, "configmaps").await;
    a.kill().await;
    drop((create, lag));
    t.copy("w").present().await;
    let _a = t.start(operator(t.mourner(|_| {})), |given| *given = sweeping(options(&t, "a"))).await;
    t.copy("w").gone().await;
    widget.ready().await;
}

#[tokio::test]
async fn a_late_dependent_goes_when_its_primary_is_deleted_after_the_old_instance_caught_up() {
    let t = World::new().await;
    let _a = start_a(&t, t.mourner(|_| {})).await;
    // The handover may land just after the teardown, and then the object is an orphan of `b`.
    let _b = Running::start(operator(mourner_of_b(&Journal::default())), t.client.clone(), sweeping(options(&t, "b")));
    let Overtaken { widget, create, lag } = overtake_a_create(&t, "configmaps").await;
    drop(create);
    has_created(&t, "configmaps", 1).await;
    drop(lag);
    t.journal.reaches("gone 0 Left", 1).await;
    widget.delete().await;
    widget.gone().await;
    t.copy("w").gone().await;
}

#[tokio::test]
async fn a_create_that_lands_after_the_new_instance_finalised_the_primary_is_removed() {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let Overtaken { widget, create, lag } = overtake_a_create(&t, "configmaps").await;
    widget.delete().await;
    widget.gone().await;
    drop(create);
    has_created(&t, "configmaps", 1).await;
    drop(lag);
    t.copy("w").gone().await;
}

#[tokio::test]
async fn a_lagging_instance_does_not_overwrite_the_status_of_the_new_holder() {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let Overtaken { widget, create, lag } = overtake_a_create(&t, "configmaps").await;
    let (status, known) = (widget.get().await["status"].clone(), t.proxy.requests().len());
    let to_the_widget = || t.proxy.requests().split_off(known).into_iter().filter(|sent| sent.resource == "widgets");
    drop(create);
    until("it has turned to the Widget", async || to_the_widget().any(|sent| sent.name == "w" && sent.code.is_some()))
        .await;
    drop(lag);
    t.journal.reaches("gone 0 Left", 1).await;
    let written: Vec<_> = to_the_widget().filter(|sent| sent.is_write() && sent.succeeded()).collect();
    assert!(written.is_empty(), "the old instance wrote {}", written[0].json());
    assert_eq!(widget.get().await["status"], status);
}

#[tokio::test]
async fn a_failed_takeover_is_not_reported_on_a_primary_that_has_gone_back_to_its_holder() {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let widget = t.here(WIDGET, "w").create(json!({"metadata": {"labels": {"shard": "b"}}, "spec": {}})).await;
    widget.ready().await;
    let _search = t.proxy.inject(Fault::Refuse(500), |request| request.is("list", "configmaps"));
    let report = t.proxy.inject_times(1, Fault::Hold, |request| request.is("patch", "widgets"));
    widget.label("shard", "a").await;
    report.hit().await.unwrap();
    let lag = lag(&t, "widgets");
    widget.patch(json!({"metadata": {"labels": {"shard": "b"}}, "spec": {"targets": [t.away]}})).await;
    let (status, reads) = (widget.ready().await["status"].clone(), t.count("get", "widgets"));

    drop(report);
    until("it has read the Widget after the conflict", async || t.count("get", "widgets") > reads).await;
    drop(lag);
    t.journal.reaches("gone", 1).await;
    assert_eq!(widget.get().await["status"], status);
}

#[tokio::test]
async fn a_lagging_instance_does_not_release_the_finalizer_of_the_new_holder() {
    let t = World::new().await;
    let of_b = Journal::default();
    of_b.set("broken", true);
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&of_b)));
    let widget = widget_of_a(&t, json!({"targets": [t.away]})).await;
    let release = t.proxy.inject_times(1, Fault::Hold, |request| {
        request.is("patch", "widgets") && request.json()["metadata"]["finalizers"] == json!([])
    });
    widget.delete().await;
    release.hit().await.unwrap();
    let lag = lag(&t, "widgets");
    widget.label("shard", "b").await;
    widget.has(HOLDER, json!(instance(&t, "b"))).await;
    widget.unready("it is broken").await;

    let reads = t.count("get", "widgets");
    drop(release);
    until("it has read the Widget after the conflict", async || t.count("get", "widgets") > reads).await;
    drop(lag);
    t.journal.reaches("gone", 1).await;
    assert_eq!(widget.get().await["metadata"]["finalizers"], json!([FINALIZER]), "the new holder has not cleaned up");
    of_b.set("broken", false);
    widget.gone().await;
    assert_eq!(of_b.count("cleanup"), 1);
}

#[tokio::test]
async fn a_takeover_that_a_crash_cuts_short_is_finished_by_the_next_process() {
    let t = World::new().await;
    let b = start_b(&t, t.copier());
    let widget =
        t.here(WIDGET, "w").create(json!({"metadata": {"labels": {"shard": "b"}}, "spec": {"targets": [t.away]}}));
    let (widget, copy) = (widget.await, t.copy("w"));
    widget.ready().await;
    b.kill().await;

    let relabel = t.proxy.inject(Fault::Refuse(500), |request| request.is("patch", "configmaps"));
    let a = start_a(&t, t.copier()).await;
    widget.patch(json!({"metadata": {"labels": {"shard": "a"}}, "spec": {"targets": []}})).await;
    relabel.hit().await.unwrap();
    a.kill().await;
    drop(relabel);
    widget.has(HOLDER, json!(instance(&t, "a"))).await;

    let _a = start_a(&t, t.copier()).await;
    copy.gone().await;
    assert!(!widget.ready().await["metadata"]["annotations"].to_string().contains("handover"));
}

/// `b` takes the Widget over and retains its copy. Then `a`, which knows of neither, hears of the copy.
async fn retain_behind_the_back_of_a(is_released: bool) {
    let t = World::new().await;
    let _instances = (start_a(&t, t.mourner(|_| {})).await, start_b(&t, mourner_of_b(&Journal::default())));
    let (widget, copy) = (widget_of_a(&t, json!({"targets": [t.away]})).await, t.copy("w"));
    let (primaries, dependents) = (lag(&t, "widgets"), lag(&t, "configmaps"));
    let retain = json!({"reconcilia.dev/on-delete": "retain"});
    widget.patch(json!({"metadata": {"labels": {"shard": "b"}, "annotations": retain}})).await;
    until("the copy is retained", async || marker(&copy.get().await)["retain"] == true).await;
    if is_released {
        widget.delete().await;
        widget.gone().await;
    }
    let reads = t.count("get", "widgets");

    drop(dependents);
    until("it has asked for the Widget", async || t.count("get", "widgets") > reads).await;
    drop(primaries);
    t.journal.reaches("gone", 1).await;
    let ends_retention = |write: &Request| {
        write.is("patch", "configmaps") && find_marker(&write.json()).is_some_and(|it| it["retain"] == false)
    };
    assert!(!t.accepted().iter().any(ends_retention));
}

#[tokio::test]
async fn a_lagging_instance_does_not_undo_retention() {
    retain_behind_the_back_of_a(false).await;
}

#[tokio::test]
async fn a_lagging_instance_does_not_take_back_what_was_released() {
    retain_behind_the_back_of_a(true).await;
}

struct Adopter(Journal);

impl Reconciler for Adopter {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.many("copies", copies).adopt();
    }

    async fn gone(&self, _: &Widget, _: Gone, _: &Cx) -> anyhow::Result<()> {
        self.0.note("gone");
        Ok(())
    }
}

#[tokio::test]
async fn a_lagging_instance_does_not_adopt_what_was_released() {
    let t = World::new().await;
    let _instances = (start_a(&t, Adopter(t.journal.clone())).await, start_b(&t, Adopter(Journal::default())));
    let (widget, copy) = (widget_of_a(&t, json!({})).await, t.copy("w"));
    let create = t.proxy.inject_times(1, Fault::Hold, |request| request.is("create", "configmaps"));
    widget.set_spec(json!({"targets": [t.away]})).await;
    create.hit().await.unwrap();
    let lags = (lag(&t, "widgets"), lag(&t, "configmaps"));
    let (retain, finalizers) = (json!({"reconcilia.dev/on-delete": "retain"}), [FINALIZER, "example.com/hold"]);
    widget
        .patch(json!({"metadata": {"labels": {"shard": "b"}, "annotations": retain, "finalizers": finalizers}}))
        .await;
    copy.present().await;
    widget.delete().await;
    widget.has("/metadata/finalizers", json!(["example.com/hold"])).await;

    let reads = t.count("get", "widgets");
    drop(create);
    until("it has asked for the Widget", async || t.count("get", "widgets") > reads).await;
    drop(lags);
    t.journal.reaches("gone", 1).await;
    assert!(!t.accepted().iter().any(|write| write.is("patch", "configmaps")), "the old instance wrote to the copy");
}

#[tokio::test]
async fn a_terminating_primary_that_has_lost_its_holder_label_gets_one_holder() {
    let t = World::new().await;
    let a = start_a(&t, t.copier()).await;
    let (widget, copy) = (widget_of_a(&t, json!({"targets": [t.away]})).await, t.copy("w"));
    a.kill().await;
    copy.set_finalizers(&["example.com/hold"]).await;
    widget.delete().await;
    widget.patch(json!({"metadata": {"labels": {"shard": "b", "holder.reconcilia.dev/widgets": null}}})).await;
    let _b = start_b(&t, t.copier());
    widget.has(HOLDER, json!(instance(&t, "b"))).await;
    copy.set_finalizers(&[]).await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn a_primary_that_has_lost_its_holder_label_is_taken_over_with_all_its_dependents() {
    let t = World::new().await;
    let a = start_a(&t, t.copier()).await;
    let widget = widget_of_a(&t, json!({"targets": [t.away]})).await;
    a.kill().await;
    let labels = json!({"shard": "b", "holder.reconcilia.dev/widgets": null});
    widget.patch(json!({"metadata": {"labels": labels}, "spec": {"targets": []}})).await;
    let _b = start_b(&t, t.copier());
    t.copy("w").gone().await;
    widget.ready().await;
}

//! The checker's verdict on each write: on operators that break guarantees 1, 2 and 4, and on some that only seem to.

mod by_hand;

use kube::Api;
use reconcilia_test::{Checker, Scenario, Stage, Subject};

use self::by_hand::{ByHand, Flaw};
use crate::support::*;

fn widget(stage: &Stage, name: &str) -> Widget {
    Widget::new(name, WidgetSpec { targets: vec![stage.namespace(1)], name: Some("c".into()), ..Default::default() })
}

fn primary(stage: &Stage) -> Obj {
    Obj::new(&stage.client(), WIDGET, &stage.namespace(0), "w")
}

fn copy(stage: &Stage) -> Obj {
    Obj::new(&stage.client(), CONFIG_MAP, &stage.namespace(1), "c")
}

fn no_widget() -> Scenario {
    Scenario::of::<Widget>().namespaces(2)
}

/// The Widget `w`, which asks for the ConfigMap `c` in the other namespace.
fn one_widget() -> Scenario {
    no_widget().apply(|stage| widget(stage, "w"))
}

fn script() -> Script {
    Script::new(&Journal::default())
}

/// The checker must fail for this reason. The list of writes that follows the reason is left out of the comparison.
async fn assert_fails(subject: Subject, scenario: Scenario, parts: &[&str]) {
    let failure = Checker::new(cluster().await, subject, scenario).every_write().await.unwrap_err();
    assert_has(format!("{failure:#}").lines().next().unwrap(), parts);
}

async fn assert_passes(subject: Subject, scenario: Scenario) {
    let summary = Checker::new(cluster().await, subject, scenario).every_write().await.unwrap();
    assert!(summary.writes >= 3 && summary.crashes >= summary.writes, "{summary:?}");
}

#[tokio::test]
async fn a_dependent_that_comes_before_the_finalizer_fails() {
    for subject in [ByHand::marking(Flaw::CreatesFirst), ByHand::plain(Flaw::CreatesFirst)] {
        let parts = ["guarantee 1", "-1/c before the server had acknowledged the finalizer on Widget w"];
        assert_fails(subject, one_widget(), &parts).await;
    }
}

#[tokio::test]
async fn a_finalizer_on_an_earlier_primary_of_the_name_does_not_count() {
    let scenario = one_widget().step("delete it", async |stage| {
        primary(&stage).delete().await;
        primary(&stage).gone().await;
        Ok(())
    });
    let scenario = scenario.apply(|stage| widget(stage, "w"));
    assert_fails(ByHand::marking(Flaw::RemembersFinalizerByName), scenario, &["after step 3", "guarantee 1"]).await;
}

#[tokio::test]
async fn a_finalizer_that_goes_before_a_dependent_fails() {
    for subject in [ByHand::marking(Flaw::ReleasesFirst), ByHand::plain(Flaw::ReleasesFirst)] {
        assert_fails(subject, one_widget(), &["guarantee 2", "finalizer of Widget w", "-1/c still existed"]).await;
    }
}

#[tokio::test]
async fn a_finalizer_that_does_not_wait_for_a_terminating_dependent_fails() {
    for subject in [ByHand::marking(Flaw::DoesNotWait), ByHand::plain(Flaw::DoesNotWait)] {
        let scenario = one_widget().step("hold the copy", async |stage| {
            copy(&stage).set_finalizers(&["example.com/slow"]).await;
            Ok(())
        });
        assert_fails(subject, scenario, &["guarantee 2", "-1/c was still terminating"]).await;
    }
}

#[tokio::test]
async fn a_teardown_that_is_skipped_after_a_crash_fails_although_the_garbage_collector_cleans_up() {
    let parts = ["with a crash", "RECONCILIA_TEST_SEED=", "guarantee 2", "-0/c still existed"];
    assert_fails(ByHand::marking(Flaw::TearsDownFromMemory), one_widget(), &parts).await;
}

/// Strips the finalizer before teardown. The runtime still removes the copies, so the end state is right.
struct Impatient;

impl Reconciler for Impatient {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.many("copies", copies);
    }

    async fn before_teardown(&self, widget: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        cx.patch(widget, json!({"metadata": {"finalizers": null}})).await?;
        Ok(Cleanup::done())
    }
}

#[tokio::test]
async fn an_early_release_fails_although_the_runtime_cleans_up_afterwards() {
    assert_fails(Subject::operator(|| operator(Impatient)), one_widget(), &["guarantee 2", "-1/c still existed"]).await;
}

/// Someone else's object takes the place of the copy.
fn replaced_copy() -> Scenario {
    one_widget().step("replace the copy", async |stage| {
        copy(&stage).delete().await;
        copy(&stage).create(json!({"data": {"whose": "theirs"}})).await;
        Ok(())
    })
}

#[tokio::test]
async fn deleting_an_object_that_only_has_a_dependents_name_fails() {
    for subject in [ByHand::marking(Flaw::DeletesByName), ByHand::plain(Flaw::DeletesByName)] {
        let parts = ["guarantee 4", "deleted configmaps", "only has the name of a former dependent"];
        assert_fails(subject, replaced_copy(), &parts).await;
    }
}

#[tokio::test]
async fn overwriting_a_stranger_or_another_primarys_dependent_fails() {
    let scenario = one_widget().stranger(|stage| map_in(&stage.namespace(1), "c"));
    let parts = ["after step 1", "guarantee 4", "changed configmaps", "one of the scenario's strangers"];
    assert_fails(ByHand::marking(Flaw::Overwrites), scenario, &parts).await;

    let scenario = one_widget().apply(|stage| widget(stage, "rival"));
    let parts = ["guarantee 4", "belongs to Widget w, not to Widget rival"];
    assert_fails(ByHand::marking(Flaw::Overwrites), scenario, &parts).await;
}

#[tokio::test]
async fn the_same_controller_passes_without_a_flaw() {
    assert_passes(ByHand::marking(Flaw::None), one_widget()).await;
    assert_passes(ByHand::plain(Flaw::None), one_widget()).await;
}

#[tokio::test]
async fn a_dependent_that_is_left_to_the_garbage_collector_needs_no_finalizer() {
    let collected = || operator(script().flow(|flow| _ = flow.one("near", map_named("near")).garbage_collected()));
    let subject = Subject::operator(collected);
    let summary = Checker::new(cluster().await, subject, one_widget()).every_write().await.unwrap();
    assert!(summary.crashes >= 4, "{summary:?}");
}

/// Has objects that outlive its finalizer or its marker, and handlers that write beside the runtime.
struct Busy;

impl Busy {
    fn maps(widget: &Widget, cx: &Cx) -> Api<ConfigMap> {
        Api::namespaced(cx.client().clone(), &widget.spec.targets[0])
    }
}

impl Reconciler for Busy {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.one("near", map_named("near")).garbage_collected();
        flow.many("copies", copies).retain();
    }

    async fn reconcile(&self, widget: &Widget, cx: &Cx) -> Passed {
        let (maps, away) = (Self::maps(widget, cx), &widget.spec.targets[0]);
        let near = Api::<ConfigMap>::namespaced(cx.client().clone(), &widget.namespace().unwrap());
        if near.get_opt("applied").await?.is_none() {
            // It has no marker, and the garbage collector removes it only after the finalizer has gone.
            let mut applied = map_named("applied")(widget);
            applied.metadata.owner_references = Some(Vec::from_iter(kube::Resource::owner_ref(widget, &())));
            cx.apply(&applied).await?;
        }
        if maps.get_opt("created").await?.is_none() {
            maps.create(&Default::default(), &map_in(away, "created")).await?;
        }
        Ok(Outcome::done())
    }

    /// By now the retained copy has lost its marker.
    async fn cleanup(&self, widget: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        let maps = Self::maps(widget, cx);
        if let Some(retained) = maps.get_opt("c").await? {
            let archived = kube::api::Patch::Merge(json!({"data": {"archived": "true"}}));
            maps.patch("c", &Default::default(), &archived).await?;
            cx.delete(&retained).await?;
        }
        if maps.get_opt("created").await?.is_some() {
            maps.delete("created", &Default::default()).await?;
        }
        Ok(Cleanup::done())
    }
}

#[tokio::test]
async fn retention_the_garbage_collector_and_the_writes_of_handlers_pass() {
    assert_passes(Subject::operator(|| operator(Busy)), one_widget()).await;
}

#[tokio::test]
async fn adoption_passes() {
    let adopting = || operator(script().flow(|flow| _ = flow.many("copies", copies).adopt()));
    let scenario = no_widget().apply(|stage| map_in(&stage.namespace(1), "c")).apply(|stage| widget(stage, "w"));
    assert_passes(Subject::operator(adopting), scenario).await;
}

#[tokio::test]
async fn a_primary_that_is_recreated_under_its_name_passes() {
    let scenario = one_widget().step("recreate it", async |stage| {
        primary(&stage).wrench_out().await;
        primary(&stage).create(json!(widget(&stage, "w"))).await;
        Ok(())
    });
    assert_passes(Subject::operator(|| operator(script().flow(|flow| _ = flow.many("copies", copies)))), scenario)
        .await;
}

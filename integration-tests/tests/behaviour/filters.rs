//! A filter that gives no answer, because it panics or because the primary does not decode.

use crate::support::*;

/// The filter panics on a Widget with this count.
const UNLUCKY: u8 = 13;

fn panicking_filter(setup: &mut Setup<Mourner>) {
    setup.filter(|_, widget| {
        assert!(widget.spec.count != UNLUCKY, "an unlucky number");
        true
    });
}

#[tokio::test]
async fn a_filter_that_panics_admits_nothing_and_is_reported() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(panicking_filter)).await;
    let widget = t.widget("w", json!({"targets": [t.away], "count": UNLUCKY})).await;
    let is_untouched = async || {
        t.flush().await;
        let written: Vec<_> = t.accepted().iter().filter(|write| write.name == "w").map(ToString::to_string).collect();
        assert_eq!((written, t.journal.count(&format!("pass {UNLUCKY}"))), (vec![], 0));
    };
    is_untouched().await;
    t.warned("w", "filter").await;
    is_untouched().await;

    widget.set_spec(json!({"count": 0})).await;
    widget.ready().await;
    assert!(t.copy("w").exists().await);
}

#[tokio::test]
async fn a_filter_that_panics_neither_tears_down_nor_releases_an_admitted_primary_and_is_reported() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(panicking_filter)).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let before = copy.get().await;
    widget.set_spec(json!({"count": UNLUCKY})).await;
    t.warned("w", "filter").await;
    t.flush().await;
    assert_eq!(widget.get().await["metadata"]["finalizers"], json!([FINALIZER]));
    assert_eq!(copy.get().await, before);

    widget.set_spec(json!({"count": 1, "name": "renamed"})).await;
    widget.ready().await;
    t.copy("renamed").present().await;
    copy.gone().await;
    let departures = t.journal.lines("gone");
    assert!(departures.iter().all(|line| line == "gone 0 Deleted"), "{departures:?}");
}

async fn delete_while_the_filter_panics(restarts: bool) {
    let t = World::new().await;
    let mut operator = t.run(t.mourner(panicking_filter)).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    if restarts {
        operator.kill().await;
        widget.set_spec(json!({"count": UNLUCKY})).await;
        operator = t.run(t.mourner(panicking_filter)).await;
    } else {
        widget.set_spec(json!({"count": UNLUCKY})).await;
    }
    t.copied(WIDGET, "other").await;
    assert_eq!(widget.get().await["metadata"]["finalizers"], json!([FINALIZER]));
    assert!(copy.exists().await);

    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
    assert!(t.journal.count("before 1") > 0 && t.journal.count("cleanup 0") > 0, "{:?}", t.journal.lines(""));
    t.warned("w", "filter").await;
    operator.stop().await.unwrap();
}

#[tokio::test]
async fn a_primary_whose_filter_panics_is_still_finalised() {
    delete_while_the_filter_panics(false).await;
}

#[tokio::test]
async fn a_primary_whose_filter_panics_is_still_finalised_after_a_restart() {
    delete_while_the_filter_panics(true).await;
}

#[tokio::test]
async fn a_primary_that_does_not_decode_is_let_in_under_a_filter_so_that_its_pass_says_so() {
    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Widget", root = "Strict", namespaced)]
    struct StrictSpec {
        name: Option<std::net::IpAddr>,
    }
    let t = World::new().await;
    let _operator = t.run(Script::<Strict>::new(&t.journal).with(|setup| _ = setup.filter(|_, _| false))).await;
    let widget = t.widget("w", json!({"name": "not an address"})).await;
    t.warned("w", "does not decode at spec.name").await;
    widget.unready("spec.name").await;
    assert!(t.events("w").await.iter().all(|event| !event.contains("filter")));
}

#[tokio::test]
async fn retention_is_written_down_although_the_filter_panics() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(panicking_filter)).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    widget
        .patch(json!({"metadata": {"annotations": {"reconcilia.dev/on-delete": "retain"}}, "spec": {"count": UNLUCKY}}))
        .await;
    copy.until("marked as retained", |copy| marker(copy)["retain"] == true).await;
}

//! What others do to a dependent while a write of ours to it is in flight.

use k8s_openapi::api::core::v1::Service;
use reconcilia_test::Request;

use crate::support::*;

async fn strip_labels(object: &Obj) {
    object.patch(json!({"metadata": {"labels": null}})).await;
}

fn has_our_labels(object: &Value) -> bool {
    object["metadata"]["labels"]["reconcilia.dev/managed-by"].is_string()
}

/// Strikes the requests with this verb to the copy of the Widget `w`.
fn to_the_copy(verb: &'static str) -> impl Fn(&Request) -> bool {
    move |request| request.is(verb, "configmaps") && request.name == "w"
}

#[tokio::test]
async fn a_dependent_that_is_deleted_and_relisted_before_its_create_is_answered_is_made_again() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.one::<Service>("service", |_| reconcilia::from_yaml("spec: {ports: [{port: 80}]}").unwrap())
            .when(|widget| widget.spec.flag);
    });
    let _operator = t.run(script).await;
    let (widget, service) = (t.widget("w", json!({})).await, t.here(SERVICE, "w"));
    widget.ready().await;
    let open_watches = |resource| {
        t.proxy.requests().iter().filter(|request| request.is("watch", resource) && request.succeeded()).count()
    };
    until("it watches Services", async || open_watches("services") > 0).await;

    let lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "services"));
    let answer =
        t.proxy.inject_times(1, Fault::HoldAnswer, |request| request.is_write() && request.resource == "services");
    widget.set_spec(json!({"flag": true})).await;
    answer.hit().await.unwrap();
    service.delete().await;
    service.gone().await;
    let watches = open_watches("services");
    t.proxy.expire_watches();
    until("the relist has ended", async || open_watches("services") > watches).await;
    drop((lag, answer));
    service.present().await;
    widget.ready().await;
}

#[derive(PartialEq)]
enum Watching {
    CatchesUp,
    StaysBehind,
}

/// The delete conflicts, and the answer to the second one shows an object that is terminating and has no labels.
async fn strip_labels_during_a_delete(watching: Watching) {
    let t = World::new().await;
    let _operator = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    copy.set_finalizers(&["other.io/first", "other.io/second"]).await;
    t.journal.reaches("pass w", 2).await;

    let lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "configmaps"));
    let delete = t.proxy.inject_times(1, Fault::Hold, to_the_copy("delete"));
    widget.delete().await;
    delete.hit().await.unwrap();
    strip_labels(&copy).await;
    drop(delete);
    widget.unready("is terminating").await;
    let lag = (watching == Watching::StaysBehind).then_some(lag);
    if lag.is_none() {
        t.flush().await;
    }
    widget.force_pass().await;
    until("the copy has its labels back, or the Widget is gone", async || {
        has_our_labels(&copy.get().await) || !widget.exists().await
    })
    .await;
    assert!(widget.exists().await, "the finalizer was released while the copy exists");

    drop(lag);
    copy.set_finalizers(&["other.io/second"]).await;
    widget.unready("held by other.io/second").await;
    copy.set_finalizers(&[]).await;
    widget.gone().await;
}

#[tokio::test]
async fn the_finalizer_waits_for_a_dependent_that_loses_its_labels_during_our_delete() {
    strip_labels_during_a_delete(Watching::CatchesUp).await;
}

#[tokio::test]
async fn the_finalizer_waits_for_a_dependent_that_loses_its_labels_during_our_delete_while_the_watch_lags() {
    strip_labels_during_a_delete(Watching::StaysBehind).await;
}

#[derive(Clone, Copy)]
enum Write {
    Create,
    Relabel,
}

/// Holds the answer to a write, strips the copy's labels, and stops desiring it. The answer comes last.
async fn strip_labels_during(write: Write, deletes_the_primary: bool) {
    let t = World::new().await;
    let (widget, copy) = (t.widget("w", json!({"targets": [t.away]})).await, t.copy("w"));
    let verb = match write {
        Write::Create => "create",
        Write::Relabel => {
            let operator = t.run(t.copier()).await;
            widget.ready().await;
            operator.kill().await;
            strip_labels(&copy).await;
            "patch"
        }
    };
    let answer = t.proxy.inject_times(1, Fault::HoldAnswer, to_the_copy(verb));
    let _operator = t.run(t.copier()).await;
    answer.hit().await.unwrap();
    assert!(has_our_labels(&copy.get().await));
    strip_labels(&copy).await;
    widget.set_spec(json!({"targets": []})).await;
    if deletes_the_primary {
        widget.delete().await;
    }
    t.flush().await;
    drop(answer);
    if deletes_the_primary {
        widget.gone().await;
        assert!(!copy.exists().await, "the finalizer was released while the copy exists");
    } else {
        widget.ready().await;
        copy.gone().await;
    }
}

#[tokio::test]
async fn a_dependent_that_loses_its_labels_during_our_create_is_pruned() {
    strip_labels_during(Write::Create, false).await;
}

#[tokio::test]
async fn a_dependent_that_loses_its_labels_during_our_create_goes_before_its_primary() {
    strip_labels_during(Write::Create, true).await;
}

#[tokio::test]
async fn a_dependent_that_loses_its_labels_again_during_our_relabelling_is_pruned() {
    strip_labels_during(Write::Relabel, false).await;
}

#[tokio::test]
async fn a_dependent_that_loses_its_labels_again_during_our_relabelling_goes_before_its_primary() {
    strip_labels_during(Write::Relabel, true).await;
}

#[tokio::test]
async fn a_primary_that_is_deleted_before_its_finalizer_is_answered_gets_no_pass() {
    let t = World::new().await;
    let _operator = t.run(t.mourner(|_| {})).await;
    let answer = t.proxy.inject_times(1, Fault::HoldAnswer, |request| request.is("patch", "widgets"));
    let widget = t.widget("w", json!({"count": 7})).await;
    answer.hit().await.unwrap();
    widget.delete().await;
    t.flush().await;
    drop(answer);
    widget.gone().await;
    assert_eq!(t.journal.count("pass 7"), 0);
}

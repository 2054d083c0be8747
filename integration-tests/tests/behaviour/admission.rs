//! Admission removes or changes what we need to find and own an object.

use crate::support::*;

/// A patch that strips, and the key that the status is then to name.
fn strippers() -> [(Value, &'static str); 3] {
    let set = |path: &str, value: Value| json!([{"op": "add", "path": path, "value": value}]);
    [
        (set("/metadata/labels", json!({})), "label reconcilia.dev/managed-by"),
        (set("/metadata/annotations", json!({})), "annotation reconcilia.dev/marker"),
        (set("/metadata/labels/reconcilia.dev~1owner-uid", json!("other")), "label reconcilia.dev/owner-uid"),
    ]
}

fn services(flow: &Workflow<Script>) {
    keep(flow, SERVICE);
}

/// The writes of Services that were no dry runs.
fn real_writes(t: &World) -> Vec<&'static str> {
    t.accepted().iter().filter(|write| write.resource == "services").map(|write| write.verb).collect()
}

#[tokio::test]
async fn a_new_object_that_is_stripped_is_taken_back_and_not_made_again() {
    for (strip, key) in strippers() {
        let t = World::new().await;
        let _webhook = Webhook::start(&t, &["CREATE", "UPDATE"], "services", Some(strip)).await;
        let _operator = t.keeping(services).await;
        let (widget, live) = (t.want(&[service(json!({}))]).await, t.here(SERVICE, "it"));
        widget.unready(key).await;
        t.journal.gains("pass", 3).await;
        assert!(!live.exists().await);
        assert_eq!(real_writes(&t).len(), 2, "one create and one delete are enough: {:?}", real_writes(&t));

        t.journal.set("lenient", true);
        widget.ready().await;
        widget.delete().await;
        widget.gone().await;
        assert!(!live.exists().await);
    }
}

#[tokio::test]
async fn a_stripped_object_goes_with_an_owner_that_vanishes_while_its_kind_cannot_be_watched() {
    let t = World::new().await;
    let [(strip, key), ..] = strippers();
    let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
    let _operator = t.keeping(services).await;
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    live.annotate("edited", "yes").await;
    widget.unready(key).await;
    let refusal = t.proxy.inject(Fault::Refuse(403), |request| request.resource == "services");
    t.proxy.cut_watches();
    widget.patch(json!({"metadata": {"annotations": {"reconcilia.dev/reconcile-at": "now"}}})).await;
    widget.unready("cannot list services").await;
    widget.delete().await;
    widget.unready("cannot be ruled out").await;
    widget.patch(json!({"metadata": {"finalizers": null}})).await;
    t.widget("later", json!({})).await.until("reported on", |it| it["status"].is_object()).await;
    drop(refusal);
    live.gone().await;
}

#[tokio::test]
async fn an_object_that_an_update_strips_is_reported_and_stays_until_its_owner_goes() {
    for (strip, key) in strippers() {
        let t = World::new().await;
        let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
        let _operator = t.keeping(services).await;
        let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
        let before = live.get().await;
        t.want(&[service(json!({"selector": {"app": "b"}}))]).await;
        widget.unready(key).await;
        t.journal.gains("pass", 2).await;
        let writes = real_writes(&t);
        t.journal.gains("pass", 3).await;
        assert_eq!((uid(&live.get().await), real_writes(&t)), (uid(&before), writes));

        widget.delete().await;
        widget.gone().await;
        assert!(!live.exists().await);
    }
}

#[tokio::test]
async fn an_object_that_an_unanswered_update_strips_goes_with_its_owner() {
    let (t, [_, (strip, _), _]) = (World::new().await, strippers());
    let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
    let _operator = t.keeping(services).await;
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    let lost = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("patch", "services"));
    // This keeps the pass from ending, so no further one can mark the Service again.
    let report = t.proxy.inject(Fault::Hold, |it| it.subresource == "status" && it.name == "w");
    t.want(&[service(json!({"selector": {"app": "b"}}))]).await;
    lost.hit().await.unwrap();
    report.hit().await.unwrap();
    assert!(find_marker(&live.get().await).is_none());

    widget.delete().await;
    // By the time that this has had a pass, the operator has heard of the deletion.
    t.widget("later", json!({"manifest": "[]"})).await.ready().await;
    drop(report);
    widget.gone().await;
    assert!(t.accepted().iter().any(|write| write.is("delete", "services")), "it was left to the garbage collector");
}

#[tokio::test]
async fn an_object_that_a_person_unmarks_after_an_unanswered_update_is_not_deleted() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, SERVICE).without_owner_reference()).await;
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    let _lost = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("patch", "services"));
    let report = t.proxy.inject(Fault::Hold, |it| it.subresource == "status" && it.name == "w");
    t.want(&[service(json!({"selector": {"app": "b"}}))]).await;
    report.hit().await.unwrap();
    let claimed = live.annotate(MARKER, Value::Null).await;

    widget.delete().await;
    t.widget("later", json!({"manifest": "[]"})).await.ready().await;
    drop(report);
    widget.gone().await;
    assert_eq!(live.get().await, claimed);
}

#[tokio::test]
async fn an_object_stays_ours_when_the_unanswered_write_of_its_retention_strips_it() {
    let (t, [_, (strip, key), _]) = (World::new().await, strippers());
    let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
    let _operator = t.keeping(services).await;
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    let _lost = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("patch", "services"));
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.unready(key).await;
    t.journal.set("lenient", true);
    widget.ready().await;
    assert_eq!(marker(&live.get().await)["retain"], true);
}

#[tokio::test]
async fn a_stripped_object_is_made_whole_once_admission_allows_that() {
    for (strip, key) in strippers() {
        let t = World::new().await;
        let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
        let _operator = t.keeping(services).await;
        let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
        let before = live.get().await;
        t.want(&[service(json!({"selector": {"app": "b"}}))]).await;
        widget.unready(key).await;
        t.journal.set("lenient", true);
        widget.ready().await;
        let after = live.get().await;
        assert_eq!((uid(&after), marker(&after)), (uid(&before), marker(&before)));
        assert_eq!(after["metadata"]["labels"], before["metadata"]["labels"]);
    }
}

#[tokio::test]
async fn a_stranger_that_replaces_a_stripped_object_is_left_alone() {
    let (t, [_, (strip, key), _]) = (World::new().await, strippers());
    let _webhook = Webhook::start(&t, &["UPDATE"], "services", Some(strip)).await;
    let _operator = t.keeping(services).await;
    let (widget, live) = (t.have(&[service(json!({}))]).await, t.here(SERVICE, "it"));
    t.want(&[service(json!({"selector": {"app": "b"}}))]).await;
    widget.unready(key).await;

    let away = t.proxy.inject(Fault::Refuse(503), |request| request.resource == "services" && request.verb != "watch");
    live.delete().await;
    let stranger = live.clone().create(service(json!({}))).await.get().await;
    widget.delete().await;
    drop(away);
    widget.gone().await;
    assert_eq!(live.get().await, stranger);
}

#[tokio::test]
async fn stripping_has_a_metric() {
    let (t, [(strip, key), ..]) = (World::new().await, strippers());
    let _webhook = Webhook::start(&t, &["CREATE"], "configmaps", Some(strip)).await;
    let operator = t.spawn("mirror", &[]).await;
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": [t.home]}})).await;
    mirror.unready(key).await;
    assert_eq!(operator.metric("reconcilia_troubled_primaries", "stripped").await, 1.0);
    t.journal.set("lenient", true);
    mirror.force_pass().await;
    mirror.ready().await;
    assert_eq!(operator.metric("reconcilia_troubled_primaries", "stripped").await, 0.0);
}

#[tokio::test]
async fn no_dependent_is_made_while_a_webhook_drops_the_finalizer() {
    let t = World::new().await;
    let strip = json!([{"op": "add", "path": "/metadata/finalizers", "value": []}]);
    let _webhook = Webhook::start(&t, &["UPDATE"], "widgets", Some(strip)).await;
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    let _operator = t.run(t.copier()).await;
    widget.unready("the server did not keep our finalizer").await;
    assert!(!t.copy("w").exists().await);
}

#[tokio::test]
async fn a_label_that_admission_strips_from_the_primary_is_named() {
    let t = World::new().await;
    let strip = json!([{"op": "add", "path": "/metadata/labels", "value": {}}]);
    let _webhook = Webhook::start(&t, &["UPDATE"], "widgets", Some(strip)).await;
    let widget = t.widget("w", json!({"targets": [t.away]})).await;
    let _operator = t.run(t.copier()).await;
    let status = widget.unready("did not keep our label holder.reconcilia.dev/widgets;").await["status"].to_string();
    assert!(!status.contains("finalizer") && !t.copy("w").exists().await, "{status}");
}

#[tokio::test]
async fn taking_back_outlasts_a_controllers_write_and_spares_what_another_process_has_taken_in() {
    for (label, stays) in [("example.com/seen", false), ("reconcilia.dev/owner-uid", true)] {
        let t = World::new().await;
        let [.., (strip, key)] = strippers();
        let _webhook = Webhook::start(&t, &["CREATE"], "services", Some(strip)).await;
        let _operator = t.keeping(services).await;
        let delete = t.proxy.inject_times(1, Fault::Hold, |request| request.is("delete", "services"));
        let (widget, live) = (t.want(&[service(json!({}))]).await, t.here(SERVICE, "it"));
        delete.hit().await.unwrap();
        live.label(label, uid(&widget.get().await)).await;
        drop(delete);
        _ = if stays { widget.ready().await } else { widget.unready(key).await };
        assert_eq!(live.exists().await, stays);
    }
}

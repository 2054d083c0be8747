//! A generated value is made once, and replaced only on request.

use crate::support::*;

const ROTATE: &str = "rotate.reconcilia.dev/password";
const PASSWORD: &str = "/data/password";

fn flow(flow: &Workflow<Script>) {
    let secret = |widget: &Widget| Secret { string_data: Some(widget.spec.data.clone()), ..Secret::default() };
    flow.one("password", secret).generate("password").retain_when(|widget| widget.spec.flag);
}

async fn with_password(t: &World<'_>, spec: Value) -> (Obj, Obj, Value) {
    let (widget, secret) = (t.widget("w", spec).await, t.here(SECRET, "w"));
    widget.ready().await;
    let password = secret.get().await["data"]["password"].take();
    assert_eq!(password.as_str().unwrap().len(), 44, "32 characters, in base64");
    (widget, secret, password)
}

#[tokio::test]
async fn a_password_outlasts_updates_and_restarts_and_is_rotated_once_for_each_request() {
    let t = World::new().await;
    let operator = t.run_as_installed(t.script().flow(flow)).await;
    let (widget, secret, first) = with_password(&t, json!({})).await;
    widget.set_spec(json!({"data": {"user": "a"}})).await;
    assert_eq!(secret.has("/data/user", json!("YQ==")).await["data"]["password"], first);
    widget.annotate("rotate.reconcilia.dev/pasword", "1").await;
    t.warned("w", &format!("no node heeds the annotation rotate.reconcilia.dev/pasword; use {ROTATE}")).await;
    widget.annotate(ROTATE, "1").await;
    let second = secret.until("rotated", |it| it["data"]["password"] != first).await["data"]["password"].take();
    operator.kill().await;

    let _operator = t.keeping(flow).await;
    for request in [Value::Null, json!("1")] {
        widget.annotate(ROTATE, request).await;
        t.assert_quiet(SECRET).await;
    }
    assert_eq!(secret.get().await["data"]["password"], second);
}

#[tokio::test]
async fn neither_a_lagging_cache_nor_a_lost_answer_replaces_a_password() {
    let t = World::new().await;
    let _operator = t.keeping(flow).await;
    let _lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "secrets"));
    let _create =
        t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is_write() && request.resource == "secrets");
    let (widget, secret, _) = with_password(&t, json!({})).await;
    secret.patch(json!({"stringData": {"password": "mine"}})).await;
    widget.set_spec(json!({"data": {"user": "a"}})).await;
    assert_eq!(secret.has("/data/user", json!("YQ==")).await["data"]["password"], "bWluZQ==");

    let _update = t.proxy.inject_times(1, Fault::LoseAnswer, |request| request.is("patch", "secrets"));
    widget.annotate(ROTATE, "1").await;
    let rotated = secret.until("rotated", |it| it["data"]["password"] != "bWluZQ==").await;
    t.assert_quiet(SECRET).await;
    assert_eq!(secret.get().await["data"], rotated["data"]);
}

#[tokio::test]
async fn a_lost_password_is_put_back_if_it_is_known_and_is_otherwise_reported() {
    let t = World::new().await;
    let operator = t.keeping(flow).await;
    let (widget, secret, password) = with_password(&t, json!({})).await;
    secret.patch(json!({"data": null})).await;
    secret.has(PASSWORD, password.clone()).await;
    secret.delete().await;
    let saved = secret.has(PASSWORD, password.clone()).await;
    operator.kill().await;

    secret.delete().await;
    let operator = t.keeping(flow).await;
    widget.unready("has lost its generated password").await;
    assert!(!secret.exists().await);
    secret.restore(&saved).await;
    widget.ready().await;
    operator.kill().await;

    secret.delete().await;
    let _operator = t.keeping(flow).await;
    widget.unready(ROTATE).await;
    widget.annotate(ROTATE, "1").await;
    assert_ne!(secret.present().await["data"]["password"], password);
    widget.ready().await;
    secret
        .patch(json!({"metadata": {"annotations": {"reconcilia.dev/rotated": "0"}}, "data": {"password": password}}))
        .await;
    t.assert_quiet(SECRET).await;
    assert_eq!(secret.get().await["data"]["password"], password, "an earlier state that is put back stays");
}

#[tokio::test]
async fn a_namesake_takes_over_what_the_spec_retained_and_nobody_else_does() {
    let t = World::new().await;
    let _operator = t.keeping(flow).await;
    let (widget, secret, password) = with_password(&t, json!({"flag": true})).await;
    widget.delete().await;
    widget.gone().await;
    let retained = secret.get().await;
    assert_eq!(find_marker(&retained), None);

    let copy = t.here(SECRET, "other");
    copy.restore(&retained).await;
    t.widget("other", json!({})).await.unready("is not owned by this Widget").await;
    assert_eq!(find_marker(&copy.get().await), None);

    let (widget, _, taken_over) = with_password(&t, json!({})).await;
    assert_eq!((taken_over, uid(&secret.get().await)), (password, uid(&retained)));
    assert!(!secret.get().await["metadata"]["annotations"].to_string().contains("former-owner"));
    widget.delete().await;
    secret.gone().await;
}

#[tokio::test]
async fn an_adopted_secret_keeps_its_password() {
    let t = World::new().await;
    let secret = t.here(SECRET, "w").create(json!({"stringData": {"password": "mine"}})).await;
    let _operator =
        t.keeping(|flow| _ = flow.one("password", |_| Secret::default()).generate("password").adopt()).await;
    t.widget("w", json!({})).await.ready().await;
    assert_eq!(secret.get().await["data"]["password"], "bWluZQ==");
}

#[tokio::test]
async fn the_choice_of_retention_counts_when_it_arrives_with_the_deletion() {
    for (retains, deletion) in [(true, kube::api::DeleteParams::foreground()), (false, Default::default())] {
        let t = World::new().await;
        let operator = t.keeping(flow).await;
        let (widget, secret, _) = with_password(&t, json!({"flag": !retains})).await;
        operator.kill().await;
        widget.set_spec(json!({"flag": retains})).await;
        widget.delete_with(&deletion).await;
        let _operator = t.keeping(flow).await;
        widget.gone().await;
        assert_eq!(secret.exists().await, retains);
    }
}

#[tokio::test]
async fn a_choice_that_the_watch_has_yet_to_show_prevents_the_delete() {
    let t = World::new().await;
    let _operator = t.keeping(flow).await;
    let (widget, secret, _) = with_password(&t, json!({})).await;
    let read = t.proxy.inject_times(1, Fault::Hold, |request| request.is("get", "widgets"));
    widget.delete().await;
    read.hit().await.unwrap();
    let _lag = t.proxy.inject(Fault::Hold, |request| request.is("watch", "widgets"));
    widget.set_spec(json!({"flag": true})).await;
    drop(read);
    widget.gone().await;
    assert_eq!(find_marker(&secret.get().await), None);
}

#[tokio::test]
async fn what_was_retained_only_with_all_the_rest_is_handed_to_no_namesake() {
    let t = World::new().await;
    let _operator = t.keeping(flow).await;
    let (widget, secret, _) = with_password(&t, json!({})).await;
    widget.annotate("reconcilia.dev/on-delete", "retain").await;
    widget.delete().await;
    widget.gone().await;
    let namesake = t.widget("w", json!({})).await;
    namesake.unready("is not owned by this Widget").await;
    namesake.delete().await;
    namesake.gone().await;
    assert!(secret.exists().await);
}

#[tokio::test]
async fn an_orphaning_delete_that_no_process_saw_outweighs_the_spec_and_covers_other_namespaces() {
    let t = World::new().await;
    let flow = |all: &Workflow<Script>| {
        flow(all);
        all.many("copies", copies);
    };
    let operator = t.keeping(flow).await;
    let (widget, secret, _) = with_password(&t, json!({"flag": true, "targets": [t.home, t.away]})).await;
    operator.kill().await;
    widget.set_spec(json!({"flag": false})).await;
    widget.delete_with(&kube::api::DeleteParams::orphan()).await;
    widget.has("/metadata/finalizers", json!([FINALIZER])).await;
    let _operator = t.keeping(flow).await;
    widget.gone().await;
    assert!(secret.exists().await && t.copy("w").exists().await);
}

//! Values that must arrive unchanged, a handler's own writes, and the server's warnings.

use futures::FutureExt;

use crate::support::*;

#[tokio::test]
async fn a_null_is_kept_where_it_is_a_value() {
    let t = World::new().await;
    let group = format!("{}.example.com", t.home);
    let free = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let spec = json!({"type": "object", "properties": {"size": {"type": "integer"}, "values": free}});
    let schema = json!({"type": "object", "properties": {"spec": spec}});
    let crd = with(loose_crd(&group, "Cup"), "/spec/versions/0/schema/openAPIV3Schema", schema);
    t.at(CRD, "", &format!("cups.{group}")).create(crd).await;
    let version = format!("{group}/v1");
    let live = t.here_at(&version, "Cup", "it");
    let _operator = t.keeping(move |flow| _ = keep(flow, (&version, "Cup", "cups"))).await;
    for values in
        [json!({"off": null, "deep": {"a": [{"b": null}]}}), json!({"off": 1}), json!({"off": null}), json!({"on": 1})]
    {
        t.have(&[object(("", "Cup", ""), "it", json!({"spec": {"size": null, "values": values}}))]).await;
        assert_eq!(live.get().await["spec"], json!({"values": values}));
        t.assert_quiet(("", "", "cups")).await;
    }
}

#[tokio::test]
async fn a_warning_of_the_servers_becomes_one_event() {
    let t = World::new().await;
    t.at(NAMESPACE, "", &t.home).label("pod-security.kubernetes.io/warn", "restricted").await;
    let _operator = t.keeping(|flow| _ = keep_ready(flow, DEPLOYMENT)).await;
    for image in ["localhost/1", "localhost/2", "localhost/3"] {
        t.have(&[pods(DEPLOYMENT, json!({"image": image}))]).await;
    }
    // Events are published in order, so the failure's comes after any repeat of the warning.
    t.want(&[pods(DEPLOYMENT, json!({"name": "Not Valid"}))]).await;
    t.warned("w", "Not Valid").await;
    let events = t.events("w").await;
    assert_eq!(
        events.iter().filter(|event| event.contains("would violate PodSecurity \"restricted")).count(),
        1,
        "{events:?}"
    );
}

#[tokio::test]
async fn a_handlers_own_writes_start_no_pass_and_a_strangers_does() {
    let t = World::new().await;
    let (home, away) = (t.home.clone(), t.away.clone());
    let script = t.copier().with(move |setup| {
        let home = home.clone();
        setup.watch::<Secret>(Watch::new(), move |_, _, _| Ok(vec![Key::new(&home, "w")]));
    });
    let script = script.pass(|journal, widget, cx| {
        async move {
            if widget.name_any() == "w" {
                let secret = Secret { metadata: meta(&widget.namespace().unwrap(), "noted"), ..Secret::default() };
                let live = cx.apply(&secret).await?.unwrap();
                cx.apply(&Secret { string_data: Some([("k".into(), fastrand::u64(..).to_string())].into()), ..secret })
                    .await?;
                cx.patch(&live, json!({"metadata": {"labels": {"n": fastrand::u64(..).to_string()}}})).await?;
                journal.note("written");
            }
            Ok(Outcome::done())
        }
        .boxed()
    });
    let _operator = t.run(script).await;
    t.widget("w", json!({"targets": [away]})).await.ready().await;
    t.flush().await;
    assert_eq!(t.journal.count("pass w"), 1);
    t.here(SECRET, "noted").label("theirs", "1").await;
    t.journal.reaches("written", 2).await;
    t.flush().await;
    assert_eq!(t.journal.count("pass w"), 2);
}

#[tokio::test]
async fn a_handlers_patch_of_a_status_reaches_the_subresource() {
    let t = World::new().await;
    let script = t.script().pass(|_, widget, cx| {
        async move {
            cx.patch(widget, json!({"metadata": {"labels": {"a": "b"}}, "status": {"note": "patched"}})).await?;
            let pods = kube::Api::<Pod>::namespaced(cx.client().clone(), &widget.namespace().unwrap());
            cx.patch(&pods.get("it").await?, json!({"status": {"message": "patched"}})).await?;
            Ok(Outcome::done())
        }
        .boxed()
    });
    let pod = t.here(POD, "it").create(pod_template()).await;
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await.ready().await;
    assert!(widget["status"]["note"] == "patched" && widget["metadata"]["labels"]["a"] == "b");
    assert_eq!(pod.get().await["status"]["message"], "patched");
}

#[tokio::test]
async fn a_null_in_the_free_form_json_of_a_status_is_kept() {
    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(
        group = "tests.reconcilia.dev",
        version = "v1",
        kind = "Echo",
        plural = "echoes",
        namespaced,
        status = "EchoStatus"
    )]
    struct EchoSpec {
        json: String,
    }
    #[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
    struct EchoStatus {
        #[schemars(schema_with = "free_form")]
        heard: Option<Value>,
        absent: Option<u8>,
    }
    fn free_form(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
    let t = World::new().await;
    let script = Script::<Echo>::new(&t.journal).pass(|_, echo, cx| {
        let heard = serde_json::from_str(&echo.spec.json).ok();
        std::future::ready(Ok(Outcome::done().update_status(cx, |status| status.heard = heard))).boxed()
    });
    let _operator = t.cluster.run(Operator::new("echoes").crd::<Echo>().reconcile(script), &t.home).await.unwrap();
    let echo = t.here(("tests.reconcilia.dev/v1", "Echo", "echoes"), "e").create(json!({"spec": {"json": "{}"}})).await;
    for heard in [json!({"a": null, "list": [{"b": null}]}), json!({"a": 1}), json!({"a": null}), json!({"b": 1})] {
        echo.set_spec(json!({"json": heard.to_string()})).await;
        let status = echo.ready().await["status"].take();
        assert_eq!((&status["heard"], status.get("absent")), (&heard, None));
    }
}

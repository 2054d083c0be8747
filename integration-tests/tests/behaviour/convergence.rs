//! Real objects reach their desired state, also where a plain apply is refused or removes too little.

use crate::support::*;

fn deployment(container: Value) -> Value {
    pods(DEPLOYMENT, container)
}

fn container(workload: &mut Value) -> &mut Value {
    workload.pointer_mut(CONTAINER).unwrap()
}

fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

fn workloads(flow: &Workflow<Script>) {
    for kind in [DEPLOYMENT, STATEFUL_SET, SERVICE] {
        keep_ready(flow, kind);
    }
}

#[tokio::test]
async fn an_edit_that_excludes_our_field_is_undone_and_other_edits_stay() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    let source = json!([{"name": "A", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}}]);
    t.have(&[deployment(json!({"env": source, "readinessProbe": {"httpGet": {"port": 80}}})), service(json!({}))])
        .await;
    let (pods, service) = (t.here(DEPLOYMENT, "it"), t.here(SERVICE, "it"));
    let edited = pods.edit("someone", |live| {
        container(live)["env"] = variables(&[("A", "debug"), ("THEIRS", "1")]);
        container(live)["readinessProbe"] = json!({"tcpSocket": {"port": 80}, "periodSeconds": 7});
    });
    let edited = edited.await;
    let mut live = pods.has(&format!("{CONTAINER}/env/0"), source[0].clone()).await;
    assert_eq!(live["metadata"]["generation"], edited["metadata"]["generation"].as_u64().unwrap() + 1);
    let live = container(&mut live);
    assert_eq!((&live["env"][1]["name"], &live["readinessProbe"]["periodSeconds"]), (&json!("THEIRS"), &json!(7)));
    assert!(live["readinessProbe"]["httpGet"].is_object() && live["readinessProbe"]["tcpSocket"].is_null());

    let ports = json!([{"name": "web", "port": 81}, {"name": "theirs", "port": 90}]);
    service.edit("someone", |live| live["spec"]["ports"] = ports.clone()).await;
    let live = service.has("/spec/ports/1/port", json!(80)).await;
    assert_eq!((&live["spec"]["ports"][0]["name"], &live["spec"]["ports"][2]), (&json!("theirs"), &Value::Null));
    t.assert_quiet(DEPLOYMENT).await;
    t.assert_quiet(SERVICE).await;
}

#[tokio::test]
async fn a_strategy_displaces_the_servers_default() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    let both = |image: &str| [DEPLOYMENT, STATEFUL_SET].map(|kind| pods(kind, json!({"image": image})));
    t.have(&both("localhost/1")).await;
    t.have(&both("localhost/2")).await;
    let [deployment, set] = both("localhost/2");
    let (recreate, on_delete) = (json!({"type": "Recreate"}), json!({"type": "OnDelete"}));
    t.have(&[
        with(deployment, "/spec/strategy", recreate.clone()),
        with(set, "/spec/updateStrategy", on_delete.clone()),
    ])
    .await;
    assert_eq!(t.here(DEPLOYMENT, "it").get().await["spec"]["strategy"], recreate);
    assert_eq!(t.here(STATEFUL_SET, "it").get().await["spec"]["updateStrategy"], on_delete);
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn an_adopted_object_converges_although_its_makers_fields_exclude_ours() {
    let t = World::new().await;
    let theirs =
        t.here(DEPLOYMENT, "it").create(deployment(json!({"livenessProbe": {"exec": {"command": ["true"]}}}))).await;
    let _operator = t.keeping(|flow| _ = keep_ready(flow, DEPLOYMENT).adopt()).await;
    let ours = deployment(json!({"livenessProbe": {"tcpSocket": {"port": 80}}}));
    t.have(&[with(ours, "/spec/strategy", json!({"type": "Recreate"}))]).await;
    assert!(container(&mut theirs.get().await)["livenessProbe"]["exec"].is_null());
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn a_list_may_repeat_a_key() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    let live = t.here(DEPLOYMENT, "it");
    let (twice, other) = (variables(&[("A", "1"), ("B", "2"), ("A", "3")]), variables(&[("A", "1"), ("A", "4")]));
    for (step, env) in [&twice, &twice, &other, &variables(&[("A", "5")]), &twice].into_iter().enumerate() {
        // An empty value makes the create an apply.
        let image = format!("localhost/{step}");
        t.have(&[deployment(json!({"env": env, "image": image, "stdin": false}))]).await;
        assert_eq!(container(&mut live.get().await)["env"], *env);
        assert_eq!(container(&mut live.get().await)["image"], image);
        t.assert_quiet(DEPLOYMENT).await;
    }
    live.edit("someone", |live| container(live)["env"][2]["value"] = json!("edited")).await;
    live.has(&format!("{CONTAINER}/env"), twice).await;
    t.have(&[deployment(json!({}))]).await;
    live.lacks(&format!("{CONTAINER}/env")).await;
}

#[tokio::test]
async fn a_dropped_service_account_goes_under_both_its_names() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    for field in ["serviceAccountName", "serviceAccount"] {
        for name in ["first", "second"] {
            t.have(&[with(deployment(json!({})), &format!("/spec/template/spec/{field}"), json!(name))]).await;
            assert_eq!(t.here(DEPLOYMENT, "it").get().await["spec"]["template"]["spec"]["serviceAccountName"], name);
        }
        t.have(&[deployment(json!({}))]).await;
        assert!(t.here(DEPLOYMENT, "it").get().await["spec"]["template"]["spec"]["serviceAccountName"].is_null());
    }
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn a_dropped_ip_family_policy_goes() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    t.have(&[service(json!({"ipFamilyPolicy": "PreferDualStack"}))]).await;
    t.have(&[service(json!({}))]).await;
    assert_eq!(t.here(SERVICE, "it").get().await["spec"]["ipFamilyPolicy"], "SingleStack");
    t.assert_quiet(SERVICE).await;
}

#[tokio::test]
async fn a_field_from_an_older_api_version_goes_whether_or_not_that_is_served() {
    for (is_retired, is_applied) in [(false, false), (true, false), (true, true)] {
        let t = World::new().await;
        let group = format!("{}.example.com", t.home);
        let (new, old) = (format!("{group}/v1"), format!("{group}/v0"));
        let mut crd = loose_crd(&group, "Cup");
        let versions = crd["spec"]["versions"].clone();
        let former = with(with(versions[0].clone(), "/name", json!("v0")), "/storage", json!(false));
        crd["spec"]["versions"].as_array_mut().unwrap().push(former);
        let crd = t.at(CRD, "", &format!("cups.{group}")).create(crd).await;
        let at = |version: String| move |flow: &Workflow<Script>| _ = keep(flow, (&version, "Cup", "cups"));
        let cup = |spec: Value| [object(("", "Cup", ""), "it", json!({"spec": spec}))];

        let operator = t.keeping(at(old.clone())).await;
        t.have(&cup(json!({"kept": 1, "dropped": u8::from(!is_applied)}))).await;
        operator.stop().await.unwrap();
        if is_retired {
            crd.set_spec(json!({"versions": versions})).await;
            let old = t.here_at(&old, "Cup", "it");
            until("the version is gone", async || old.api.get("it").await.is_err()).await;
        }
        t.want(&cup(json!({"kept": 2}))).await;
        let _operator = t.keeping(at(new.clone())).await;
        t.here_at(&new, "Cup", "it").has("/spec", json!({"kept": 2})).await;
        t.assert_quiet(("", "", "cups")).await;
    }
}

#[tokio::test]
async fn an_ignored_field_is_never_reset() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        keep_ready(flow, DEPLOYMENT)
            .ignore("/spec/replicas")
            .ignore(&format!("{CONTAINER}/image"))
            .ignore("/spec/template/spec/tolerations/0/value");
        keep(flow, CONFIG_MAP).ignore("/data/ca");
    };
    let _operator = t.keeping(flow).await;
    let (live, map) = (t.here(DEPLOYMENT, "it"), t.here(CONFIG_MAP, "it"));
    let tolerant =
        with(deployment(json!({})), "/spec/template/spec/tolerations", json!([{"key": "k", "value": "ours"}]));
    let placeholder = object(CONFIG_MAP, "it", json!({"data": {"ca": "placeholder"}}));
    t.have(&[with(tolerant.clone(), "/spec/replicas", json!(3)), placeholder.clone()]).await;
    map.edit("injector", |live| live["data"]["ca"] = json!("real")).await;
    live.edit("injector", |live| {
        let pod = &mut live["spec"]["template"]["spec"];
        pod["tolerations"][0]["value"] = json!("theirs");
        pod["containers"].as_array_mut().unwrap().insert(0, json!({"name": "sidecar", "image": "localhost/sidecar"}));
    })
    .await;
    t.assert_quiet(CONFIG_MAP).await;
    t.assert_quiet(DEPLOYMENT).await;

    let unset = with(with(tolerant, "/spec/replicas", Value::Null), "/spec/minReadySeconds", json!(1));
    t.have(&[unset, with(placeholder, "/metadata/labels", json!({"new": "label"}))]).await;
    let (live, map) = (live.get().await, map.get().await);
    let pod = &live["spec"]["template"]["spec"];
    assert_eq!(
        json!([
            live["spec"]["replicas"],
            pod["tolerations"][0]["value"],
            pod["containers"][1]["image"],
            map["data"]["ca"]
        ]),
        json!([3, "theirs", "localhost/none", "real"])
    );
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn an_ignored_field_goes_with_a_parent_that_cannot_stay() {
    let t = World::new().await;
    let period = format!("{CONTAINER}/livenessProbe/periodSeconds");
    let _operator = t.keeping(move |flow| _ = keep_ready(flow, DEPLOYMENT).ignore(&period)).await;
    t.have(&[deployment(json!({"livenessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 3}}))]).await;
    t.have(&[deployment(json!({}))]).await;
    assert!(container(&mut t.here(DEPLOYMENT, "it").get().await)["livenessProbe"].is_null());
}

#[tokio::test]
async fn the_rules_of_an_aggregated_role_are_left_to_kubernetes() {
    const ROLE: Type = ("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles");
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, ROLE)).await;
    let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]);
    t.at(ROLE, "", &t.away).create(json!({"metadata": {"labels": {"into": t.home}}, "rules": rules})).await;
    let aggregation = json!({"clusterRoleSelectors": [{"matchLabels": {"into": t.home}}]});
    t.have(&[object(ROLE, &t.home, json!({"aggregationRule": aggregation, "rules": []}))]).await;
    t.at(ROLE, "", &t.home).has("/rules", rules).await;
    t.assert_quiet(ROLE).await;
    assert_eq!(t.proxy.writes().iter().filter(|write| write.resource == ROLE.2).count(), 1);
}

#[tokio::test]
async fn a_list_gets_its_order_back_and_an_exclusive_one_loses_what_others_add() {
    let t = World::new().await;
    let flow = |flow: &Workflow<Script>| {
        keep_ready(flow, DEPLOYMENT)
            .exclusive(&format!("{CONTAINER}/env"))
            .exclusive("/metadata/labels")
            .exclusive(&format!("{CONTAINER}/args"));
    };
    let _operator = t.keeping(flow).await;
    let steps = json!(["first", "second"].map(|name| json!({"name": name, "image": "localhost/none"})));
    let env = variables(&[("A", "1"), ("B", "2")]);
    t.have(&[with(deployment(json!({"env": env})), "/spec/template/spec/initContainers", steps)]).await;
    let live = t.here(DEPLOYMENT, "it");
    let before = live.get().await;
    live.edit("someone", |live| live["spec"]["template"]["spec"]["initContainers"].as_array_mut().unwrap().reverse())
        .await;
    live.has("/spec", before["spec"].clone()).await;
    live.edit("someone", |live| {
        container(live)["env"] = variables(&[("OLD", "0"), ("A", "1"), ("B", "2")]);
        container(live)["args"] = json!(["--debug"]);
        live["metadata"]["labels"]["added"] = json!("1");
        live["metadata"]["annotations"]["added"] = json!("1");
    })
    .await;
    let after = live.has("/spec", before["spec"].clone()).await;
    assert_eq!(
        (&after["metadata"]["labels"], &after["metadata"]["annotations"]["added"]),
        (&before["metadata"]["labels"], &json!("1"))
    );
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn an_intruder_goes_although_the_apply_after_its_handover_fails() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep_ready(flow, DEPLOYMENT).exclusive("/metadata/labels")).await;
    t.have(&[deployment(json!({}))]).await;
    let live = t.here(DEPLOYMENT, "it");
    for code in [409, 500] {
        let is_apply = |request: &reconcilia_test::Request| {
            request.is("patch", "deployments") && request.url.contains("force=true")
        };
        let refusal = t.proxy.inject_times(1, Fault::Refuse(code), is_apply);
        live.edit("someone", |live| live["metadata"]["labels"]["added"] = json!("1")).await;
        live.lacks("/metadata/labels/added").await;
        assert_eq!(refusal.hits(), 1);
    }
    t.assert_quiet(DEPLOYMENT).await;
}

#[tokio::test]
async fn what_admission_filled_in_at_the_create_survives_an_update() {
    let t = World::new().await;
    let limits = json!([{"op": "add", "path": format!("{CONTAINER}/resources"), "value": {"limits": {"cpu": "1"}}}]);
    let _webhook = Webhook::start(&t, &["CREATE"], "deployments", Some(limits)).await;
    let _operator = t.keeping(workloads).await;
    t.have(&[with(deployment(json!({})), "/spec/template/spec/nodeSelector", json!({"a": "b"}))]).await;
    for image in ["localhost/2", "localhost/3"] {
        t.have(&[deployment(json!({"image": image}))]).await;
        let mut live = t.here(DEPLOYMENT, "it").get().await;
        assert!(live["spec"]["template"]["spec"]["nodeSelector"].is_null());
        assert_eq!(container(&mut live)["resources"], json!({"limits": {"cpu": "1"}}));
    }
}

#[tokio::test]
async fn a_repair_keeps_what_others_have_put_into_a_struct_that_we_left_empty() {
    let t = World::new().await;
    let _operator = t.keeping(workloads).await;
    t.have(&[deployment(json!({"readinessProbe": {"httpGet": {"port": 80}}}))]).await;
    let (live, limits) = (t.here(DEPLOYMENT, "it"), json!({"limits": {"cpu": "1"}}));
    live.edit("someone", |live| {
        container(live)["resources"] = limits.clone();
        container(live)["readinessProbe"] = json!({"tcpSocket": {"port": 80}});
    })
    .await;
    let mut after = live.lacks(&format!("{CONTAINER}/readinessProbe/tcpSocket")).await;
    assert_eq!(container(&mut after)["resources"], limits);
}

#[tokio::test]
async fn a_repair_removes_the_one_field_that_a_custom_rule_excludes() {
    let t = World::new().await;
    let group = format!("{}.example.com", t.home);
    let rules = ["!(has(self.tea) && has(self.coffee))", "!has(oldSelf.owner) || has(self.owner)"]
        .map(|rule| json!({"rule": rule}));
    let text = json!({"type": "string"});
    let spec = json!({"type": "object", "properties": {"tea": text, "coffee": text, "owner": text}, "x-kubernetes-validations": rules});
    let schema = json!({"type": "object", "properties": {"spec": spec}});
    let crd = with(loose_crd(&group, "Cup"), "/spec/versions/0/schema/openAPIV3Schema", schema);
    t.at(CRD, "", &format!("cups.{group}")).create(crd).await;
    let version = format!("{group}/v1");
    let live = t.here_at(&version, "Cup", "it");
    let _operator = t.keeping(move |flow| _ = keep(flow, (&version, "Cup", "cups")).recreate_if_immutable()).await;
    t.have(&[object(("", "Cup", ""), "it", json!({"spec": {"tea": "green"}}))]).await;
    live.edit("someone", |live| live["spec"] = json!({"coffee": "black", "owner": "them"})).await;
    live.has("/spec", json!({"tea": "green", "owner": "them"})).await;
}

#[tokio::test]
async fn an_exclusive_list_tells_a_port_from_its_twin_of_another_protocol() {
    let t = World::new().await;
    let _operator = t.keeping(|flow| _ = keep(flow, SERVICE).exclusive("/spec/ports")).await;
    t.have(&[service(json!({}))]).await;
    let (live, twin) = (t.here(SERVICE, "it"), json!({"name": "quic", "port": 80, "protocol": "UDP"}));
    live.edit("someone", |live| live["spec"]["ports"].as_array_mut().unwrap().push(twin.clone())).await;
    assert_eq!(live.lacks("/spec/ports/1").await["spec"]["ports"][0]["protocol"], "TCP");
}

//! The graph's rules, on real objects.

use anyhow::ensure;
use k8s_openapi::api::core::v1::Service;
use kube::api::DynamicObject;
use reconcilia::NodeState;

use crate::support::*;

/// Notes the report as `report a ready, b waiting: …`.
fn reporting(script: Script) -> Script {
    script.pass(|journal, _, cx| {
        Box::pin(async move {
            let states: Vec<_> = cx.report().unwrap().nodes().map(|(name, state)| format!("{name} {state}")).collect();
            journal.note(format!("report {}", states.join(", ")));
            Ok(Outcome::done())
        })
    })
}

fn is_open(map: &ConfigMap) -> Check {
    if map.labels().contains_key("open") { Check::yes() } else { Check::no("it is closed") }
}

#[tokio::test]
async fn a_node_reads_its_parents_live_object_and_the_reconcilers_state() {
    const SERVICE_NODE: NodeName<Service> = NodeName::new("service");
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let service = flow.one(SERVICE_NODE, |_| reconcilia::from_yaml("spec: {ports: [{port: 80}]}").unwrap());
        let address = flow.one_with("address", async |this: &Script, _: &Widget, cx: &Cx| {
            this.journal.note("desired");
            let address = cx.live(SERVICE_NODE)?.spec.unwrap().cluster_ip.unwrap();
            Ok(ConfigMap { data: Some([("address".into(), address)].into()), ..ConfigMap::default() })
        });
        address.after(service);
    });
    let _operator = t.run(script).await;
    t.widget("w", json!({})).await.ready().await;
    assert_eq!(
        t.here(CONFIG_MAP, "w").get().await["data"]["address"],
        t.here(SERVICE, "w").get().await["spec"]["clusterIP"]
    );
    assert!(t.journal.count("desired") > 0);
}

#[tokio::test]
async fn a_waiting_or_failed_node_holds_back_only_its_descendants() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let gate = flow.one("gate", map_named("gate")).ready_when(is_open);
        flow.many("held", copies).after(gate);
        flow.one("free", |_| Secret::default());
        flow.one("odd", |_| Secret {
            metadata: ObjectMeta { name: Some("odd".into()), ..Default::default() },
            ..Default::default()
        })
        .when_with(async |_: &Script, widget: &Widget, _: &Cx| {
            ensure!(widget.spec.count != 1, "cannot tell");
            Ok(Check::no("not today"))
        });
    });
    let _operator = t.run(reporting(script)).await;
    let (widget, gate) = (t.widget("w", json!({"targets": [t.away], "count": 1})).await, t.here(CONFIG_MAP, "gate"));
    widget.unready("odd: cannot tell").await;
    let expected = format!(
        "report gate waiting: ConfigMap {}/gate: it is closed, held waiting: comes after gate, free ready, odd failed: cannot tell",
        t.home
    );
    assert_eq!(t.journal.lines("report")[0], expected);
    assert!(t.here(SECRET, "w").exists().await && !t.copy("w").exists().await);

    widget.set_spec(json!({"count": 0})).await;
    gate.label("open", "").await;
    widget.ready().await;
    assert!(t.journal.lines("report").last().unwrap().ends_with("odd skipped: not today"));

    // A held node is neither applied nor pruned.
    gate.label("open", ()).await;
    widget.unready("it is closed").await;
    widget.set_spec(json!({"name": "renamed"})).await;
    widget.has("/status/observedGeneration", json!(3)).await;
    assert!(t.copy("w").exists().await && !t.copy("renamed").exists().await);
    gate.label("open", "").await;
    widget.ready().await;
    assert!(!t.copy("w").exists().await && t.copy("renamed").exists().await);
}

#[tokio::test]
async fn a_false_condition_removes_children_first_and_waits_for_each() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let parent = flow.one("parent", map_named("parent")).when(|widget| widget.spec.flag);
        let child = flow.one("child", map_named("child")).after(parent);
        child.deleted_when(async |this: &Script, _: &Widget, _: &Cx| {
            Ok(if this.journal.is("draining") { Check::no("it drains") } else { Check::yes() })
        });
    });
    let _operator = t.run(script).await;
    let (widget, parent, child) =
        (t.widget("w", json!({"flag": true})).await, t.here(CONFIG_MAP, "parent"), t.here(CONFIG_MAP, "child"));
    widget.ready().await;
    child.set_finalizers(&["other.io/slow"]).await;
    t.journal.set("draining", true);
    widget.set_spec(json!({"flag": false})).await;
    widget.unready("parent: goes after child").await;
    child.set_finalizers(&[]).await;
    widget.unready("child: it drains").await;
    assert!(parent.exists().await);
    t.journal.set("draining", false);
    widget.ready().await;
    assert!(!parent.exists().await);
}

#[tokio::test]
async fn an_object_that_moves_to_another_node_is_kept_also_while_that_is_held_back() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.many("off", copies).when(|widget| !widget.spec.flag);
        let gate = flow.one("gate", |_| Secret::default()).ready_when(|gate| !gate.labels().contains_key("closed"));
        flow.many("on", copies).after(gate).when(|widget| widget.spec.flag);
    });
    let _operator = t.run(script).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let before = copy.get().await;
    t.here(SECRET, "w").label("closed", "").await;
    widget.unready("gate").await;
    widget.set_spec(json!({"flag": true})).await;
    widget.unready("off: node on is held up").await;
    t.here(SECRET, "w").label("closed", ()).await;
    widget.ready().await;
    let after = copy.get().await;
    assert_eq!((uid(&after), &marker(&after)["node"]), (uid(&before), &json!("on")));
}

#[tokio::test]
async fn a_node_of_an_optional_kind_starts_and_stops_with_its_crd() {
    let t = World::new().await;
    let group = format!("{}.example.com", t.home);
    let api_version = format!("{group}/v1");
    let (thing, kind) =
        (t.here((&api_version, "Thing", "things"), "w"), Kind::namespaced(&api_version, "Thing", "things"));
    let script = t.script().flow(move |flow| {
        let thing = flow.dynamic("thing", kind.clone(), async |_: &Script, widget: &Widget, _: &Cx| {
            Ok(vec![manifest::<DynamicObject>(widget)])
        });
        flow.many("copies", copies).after(thing.optional_kind());
    });
    let discovery = t.proxy.inject(Fault::Refuse(503), |request| request.url.ends_with(".example.com"));
    let _operator = t.run(reporting(script)).await;
    let widget = t.widget("w", json!({"targets": [t.away], "manifest": r#"{"spec": {"a": 1}}"#})).await;
    until("discovery has failed again", async || discovery.hits() > 2).await;
    widget.unready("thing").await;
    let reports = t.journal.lines("report");
    assert!(reports.iter().all(|it| it.contains("thing failed")), "it must not pass for an absent kind: {reports:?}");
    drop(discovery);
    widget.ready().await;
    assert_has(t.journal.lines("report").last().unwrap(), &[&format!("thing skipped: things.{group} is not served")]);

    let crd = t.at(CRD, "", &format!("things.{group}")).create(loose_crd(&group, "Thing")).await;
    t.copy("w").present().await;
    assert_eq!(thing.get().await["spec"], json!({"a": 1}));
    crd.delete().await;
    t.copy("w").gone().await;
    widget.ready().await;
}

#[tokio::test]
async fn the_workflow_can_be_run_by_hand_and_runs_once() {
    let t = World::new().await;
    let script = t.copier().with(|setup| _ = setup.run_workflow_by_hand()).pass(|_, widget, cx| {
        Box::pin(async move {
            ensure!(cx.report().is_none());
            for _ in (0..2).filter(|_| widget.spec.flag) {
                ensure!(cx.run_workflow().await?.node("copies") == Some(&NodeState::Ready));
            }
            Ok(Outcome::done())
        })
    });
    let _operator = t.run(script).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    assert!(!copy.exists().await);
    widget.set_spec(json!({"flag": true})).await;
    widget.ready().await;
    assert!(copy.exists().await && t.count("create", "configmaps") == 1);
}

#[tokio::test]
async fn a_node_left_to_the_garbage_collector_needs_no_finalizer_and_refuses_another_namespace() {
    let t = World::new().await;
    let _operator = t.run(t.script().flow(|flow| _ = flow.many("copies", copies).garbage_collected())).await;
    let widget = t.widget("w", json!({"targets": [t.home, t.away]})).await;
    assert_eq!(
        widget.unready("cannot reach beyond the primary's namespace").await["metadata"]["finalizers"],
        Value::Null
    );
    assert!(t.here(CONFIG_MAP, "w").exists().await && !t.copy("w").exists().await);
    widget.delete().await;
    t.here(CONFIG_MAP, "w").gone().await;
    assert_eq!(t.count("delete", "configmaps"), 0);
}

#[tokio::test]
async fn every_delete_carries_a_uid_and_the_nodes_policy() {
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        flow.many("copies", copies);
        flow.one("secret", |_| Secret::default()).delete_in_foreground();
    });
    let _operator = t.run(script).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    let objects = [copy.get().await, t.here(SECRET, "w").get().await];
    widget.delete().await;
    widget.gone().await;
    for ((resource, policy), object) in
        [("configmaps", "Background"), ("secrets", "Foreground")].into_iter().zip(objects)
    {
        let options = t.accepted().iter().find(|write| write.is("delete", resource)).unwrap().json();
        assert_eq!([&options["propagationPolicy"], &options["preconditions"]["uid"]], [policy, uid(&object)]);
    }
}

/// A node under a condition, with a child, an observed grandchild, and an observed node under the same condition.
///
/// Each function notes `called FLAG NODE`. It has a `before_teardown`, since the nodes are also read for that.
struct Gated {
    journal: Journal,
    uses_when_with: bool,
}

impl Reconciler for Gated {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        let key = |node: &'static str| {
            let journal = self.journal.clone();
            move |widget: &Widget| {
                journal.note(format!("called {} {node}", widget.spec.flag));
                Key::new(&widget.namespace().unwrap(), &format!("{}-{node}", widget.name_any()))
            }
        };
        let map = |node| {
            let key = key(node);
            move |widget: &Widget| map_in(&widget.namespace().unwrap(), key(widget).name())
        };
        let parent = flow.one("parent", map("parent"));
        let child = flow.one("child", map("child")).after(parent);
        flow.observe::<Secret, _>("grandchild", key("grandchild")).may_be_absent().after(child);
        let observed = flow.observe::<Secret, _>("observed", key("observed")).may_be_absent();
        if self.uses_when_with {
            parent.when_with(async |_: &Self, widget: &Widget, _: &Cx| Ok(widget.spec.flag));
            observed.when_with(async |_: &Self, widget: &Widget, _: &Cx| Ok(widget.spec.flag));
        } else {
            parent.when(|widget| widget.spec.flag);
            observed.when(|widget| widget.spec.flag);
        }
    }

    async fn before_teardown(&self, _: &Widget, _: &Cx) -> anyhow::Result<Cleanup> {
        Ok(Cleanup::done())
    }
}

async fn tear_down_under_a_false_condition(uses_when_with: bool) {
    let t = World::new().await;
    let _operator = t.run(Gated { journal: t.journal.clone(), uses_when_with }).await;
    let (never, once) = (t.widget("never", json!({})).await, t.widget("once", json!({"flag": true})).await);
    never.ready().await;
    once.ready().await;
    // The pause keeps a pass from removing the objects, so that they are left to teardown.
    once.patch(json!({"metadata": {"annotations": {"reconcilia.dev/paused": "true"}}, "spec": {"flag": false}})).await;
    once.until("paused", |widget| find_condition(widget, "Paused").is_some()).await;
    for widget in [never, once] {
        widget.delete().await;
        widget.gone().await;
    }
    let deleted: Vec<_> = t.accepted().into_iter().filter(|write| write.verb == "delete").map(|it| it.name).collect();
    assert_eq!(deleted, ["once-child", "once-parent"]);
    assert_eq!(t.journal.lines("called false"), [""; 0]);
}

#[tokio::test]
async fn teardown_calls_no_function_of_a_node_whose_when_is_false_and_removes_its_objects() {
    tear_down_under_a_false_condition(false).await;
}

#[tokio::test]
async fn teardown_calls_no_function_of_a_node_whose_when_with_is_false_and_removes_its_objects() {
    tear_down_under_a_false_condition(true).await;
}

/// Desires the ConfigMap `shared`. If the switch `NODE is slow` is on, it first waits for its rival to be called.
async fn contend(journal: &Journal, widget: &Widget, node: &str, rival: &str) -> anyhow::Result<ConfigMap> {
    journal.note(format!("called {node}"));
    if journal.is(&format!("{node} is slow")) {
        journal.reaches(&format!("called {rival}"), 1).await;
    }
    Ok(ConfigMap { data: Some([("by".into(), node.into())].into()), ..map_named("shared")(widget) })
}

async fn desire_one_object_twice(slow: Option<&str>, earlier_has_a_parent: bool) {
    let t = World::new().await;
    slow.iter().for_each(|node| t.journal.set(&format!("{node} is slow"), true));
    let script = t.script().flow(move |flow| {
        let parent = flow.one("parent", |_| Secret::default());
        let earlier = flow.one_with("earlier", async |this: &Script, widget: &Widget, _: &Cx| {
            contend(&this.journal, widget, "earlier", "later").await
        });
        flow.one_with("later", async |this: &Script, widget: &Widget, _: &Cx| {
            contend(&this.journal, widget, "later", "earlier").await
        });
        if earlier_has_a_parent {
            earlier.after(parent);
        }
    });
    let _operator = t.run(script).await;
    let widget = t.widget("w", json!({})).await.unready("desired twice").await;
    let expected = format!("later: ConfigMap {}/shared is desired twice, also by node earlier", t.home);
    assert_eq!(condition(&widget, "Ready")["message"], expected);
    let shared = t.here(CONFIG_MAP, "shared").get().await;
    assert_eq!([&shared["data"]["by"], &marker(&shared)["node"]], ["earlier"; 2]);
    assert!(t.proxy.writes().iter().all(|write| write.json()["data"]["by"] != "later"));
}

#[tokio::test]
async fn of_two_nodes_that_desire_one_object_the_later_fails_when_the_earlier_is_slow() {
    desire_one_object_twice(Some("earlier"), false).await;
}

#[tokio::test]
async fn of_two_nodes_that_desire_one_object_the_later_fails_when_it_is_slow_itself() {
    desire_one_object_twice(Some("later"), false).await;
}

#[tokio::test]
async fn of_two_nodes_that_desire_one_object_the_later_fails_when_the_earlier_comes_after_a_parent() {
    desire_one_object_twice(None, true).await;
}

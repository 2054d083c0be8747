//! One node with objects of any kinds.

use futures::future::join_all;
use kube::{api::DeleteParams, core::DynamicObject};
use reconcilia::{Allowance, Declared, Manifests, sort};

use crate::{
    sharding::{sharded, shares_become},
    support::{texts::*, *},
};

const OBJECTS: NodeName<DynamicObject> = NodeName::new("objects");
const KINDS: &str = "/metadata/annotations/kinds.reconcilia.dev~1widgets";
const ACCOUNT: Type = ("v1", "ServiceAccount", "serviceaccounts");
const OLD_SCALER: Type = ("autoscaling/v1", "HorizontalPodAutoscaler", "horizontalpodautoscalers");
const SCALER: Type = ("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers");

type Node<'a> = Declared<'a, Script, DynamicObject, sort::Mixed>;

/// It keeps a Widget's manifest, and notes the kinds that are live after each pass.
fn installer(t: &World, allowance: Allowance, options: fn(Node)) -> Script {
    let objects = async |_: &Script, widget: &Widget, _: &Cx| Manifests::from_yaml(&widget.spec.manifest);
    t.script().flow(move |flow| options(flow.mixed(OBJECTS, allowance.clone(), objects))).pass(|journal, _, cx| {
        Box::pin(async move {
            let kinds = cx.live_all(OBJECTS)?.into_iter().map(|object| object.types.unwrap().kind);
            journal.note(format!("live {}", Vec::from_iter(kinds).join(" ")));
            Ok(Outcome::done())
        })
    })
}

fn of_any_kind(t: &World) -> Script {
    installer(t, Allowance::any(), |_| {})
}

/// A kind of the test's own.
pub struct Cups {
    pub group: String,
    pub api_version: String,
}

impl Cups {
    pub fn of(t: &World) -> Self {
        let group = format!("{}.example.com", t.home);
        Self { api_version: format!("{group}/v1"), group }
    }

    pub fn kind(&self) -> (&str, &str, &str) {
        (&self.api_version, "Cup", "cups")
    }

    pub fn crd(&self, t: &World) -> Obj {
        t.at(CRD, "", &format!("cups.{}", self.group))
    }

    pub fn definition(&self) -> Value {
        document(CRD, "", &format!("cups.{}", self.group), loose_crd(&self.group, "Cup"))
    }

    pub async fn install(&self, t: &World<'_>) {
        let crd = self.crd(t).create(loose_crd(&self.group, "Cup")).await;
        crd.until("it is established", |it| find_condition(it, "Established").is_some_and(|it| it["status"] == "True"))
            .await;
    }
}

/// The resources that the operator has made or deleted, in order, but for its record of kinds.
fn order(t: &World, verbs: &[&str], from: usize) -> Vec<String> {
    let writes =
        t.accepted().into_iter().skip(from).filter(|it| verbs.contains(&it.verb) && !it.name.ends_with(".kinds"));
    let mut resources = Vec::from_iter(writes.map(|it| it.resource).filter(|it| it != "widgets"));
    resources.dedup();
    resources
}

#[tokio::test]
async fn shuffled_objects_are_made_in_order_in_one_pass_and_removed_in_reverse() {
    let t = World::new().await;
    let (cups, space) = (Cups::of(&t), format!("{}-made", t.home));
    let role = json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "a"}});
    let objects = [
        plain(VALIDATING, "ignored", &t.home),
        document(cups.kind(), &space, "a", json!({"size": 1})),
        document(DEPLOYMENT, &space, "a", workload(0)),
        document(BINDING, &space, "a", role),
        plain(ROLE, &space, "a"),
        plain(NAMESPACE, "", &space),
        cups.definition(),
    ];
    let (operator, _kubelet) = (start(&t, of_any_kind(&t)).await, Kubelet::new().start(t.client.clone(), &space));
    let widget = t.widget("w", spec(&objects)).await;
    widget.ready().await;
    let live = "live Namespace CustomResourceDefinition Role RoleBinding Deployment Cup ValidatingWebhookConfiguration";
    assert_eq!(t.journal.lines("live")[0], live);
    let later = ["roles", "rolebindings", "deployments", "cups", "validatingwebhookconfigurations"];
    let made = order(&t, &["create", "patch"], 0);
    assert_eq!(made[2..], later, "{made:?}");
    for (at, write) in t.accepted().iter().enumerate().filter(|(_, it)| it.resource == "cups") {
        let records = |resource: &str| {
            t.accepted()[..at].iter().any(|it| it.resource == resource && it.json().to_string().contains("Cup."))
        };
        assert!(records("widgets") && records("configmaps"), "{write}");
    }

    let cup = t.at(cups.kind(), &space, "a");
    cup.patch(json!({"size": 2})).await;
    cup.has("/size", json!(1)).await;
    cup.set_finalizers(&["example.com/hold"]).await;
    operator.stop().await.unwrap();
    let (writes, passes) = (t.accepted().len(), t.journal.count("live"));
    let _operator = start(&t, of_any_kind(&t)).await;
    t.journal.reaches("live", passes + 1).await;
    assert_eq!(t.accepted().len(), writes);

    widget.delete().await;
    widget.unready("held by example.com/hold").await;
    assert!(t.at(DEPLOYMENT, &space, "a").exists().await && !t.at(VALIDATING, "", &t.home).exists().await);
    cup.set_finalizers(&[]).await;
    widget.gone().await;
    assert_eq!(order(&t, &["delete"], writes), Vec::from_iter(later.into_iter().rev()));
    let retained = [cups.crd(&t).get().await, t.at(NAMESPACE, "", &space).get().await];
    assert!(retained.iter().all(|it| find_marker(it).is_none() && it["metadata"]["deletionTimestamp"].is_null()));

    t.widget("w", spec(&objects)).await.ready().await;
    assert_eq!(uid(&cups.crd(&t).get().await), uid(&retained[0]));
}

#[tokio::test]
async fn crds_and_namespaces_are_deleted_only_if_the_node_says_so_for_each() {
    let t = World::new().await;
    let (cups, space) = (Cups::of(&t), t.at(NAMESPACE, "", &format!("{}-made", t.home)));
    let objects = [cups.definition(), plain(NAMESPACE, "", &space.name)];
    let operator = start(&t, installer(&t, Allowance::any(), |node| _ = node.delete_crds())).await;
    let widget = t.widget("w", spec(&objects)).await;
    widget.ready().await;
    widget.set_spec(spec(&[])).await;
    cups.crd(&t).gone().await;
    widget.until("it records no kind", |widget| widget.pointer(KINDS).is_none()).await;
    assert!(space.get().await["metadata"]["deletionTimestamp"].is_null());

    operator.stop().await.unwrap();
    let _operator = start(&t, installer(&t, Allowance::any(), |node| _ = node.delete_namespaces())).await;
    widget.set_spec(spec(&objects)).await;
    widget.ready().await;
    widget.delete().await;
    widget.gone().await;
    assert!(cups.crd(&t).exists().await && !space.exists().await);
}

#[tokio::test]
async fn what_the_text_still_names_outlasts_a_wrong_scope_a_dropped_crd_and_a_narrower_allowance() {
    let t = World::new().await;
    let cups = Cups::of(&t);
    let (cup, role) = (document(cups.kind(), &t.away, "a", json!({})), plain(ROLE, &t.away, "a"));
    let operator = start(&t, installer(&t, Allowance::any(), |node| _ = node.delete_crds())).await;
    let widget = t.widget("w", spec(&[cups.definition(), cup.clone(), role.clone()])).await;
    widget.ready().await;

    let (mut crd, mut moved) = (cups.definition(), cup.clone());
    (crd["spec"]["scope"], crd["spec"]["versions"][0]["name"]) = (json!("Cluster"), json!("v2"));
    moved["apiVersion"] = json!(format!("{}/v2", cups.group));
    widget.set_spec(spec(&[crd, moved, role.clone()])).await;
    widget.unready("CustomResourceDefinition").await;
    widget.set_spec(spec(&[cup, role])).await;
    widget.ready().await;

    operator.stop().await.unwrap();
    let _operator = start(&t, installer(&t, Allowance::only([Kind::of::<Secret>()]), |_| {})).await;
    widget.unready("is not allowed").await;
    assert!(t.proxy.writes().iter().all(|write| write.verb != "delete"));
}

#[tokio::test]
async fn a_kind_that_cannot_be_seen_does_not_keep_a_namesake_waiting_and_a_lost_record_is_made_again() {
    let t = World::new().await;
    let objects = spec(&[plain(OLD_SCALER, &t.away, "refused"), plain(ROLE, &t.away, "a")]);
    let (record, operator) =
        (t.here(CONFIG_MAP, &format!("widgets.{}.kinds", t.home)), start(&t, of_any_kind(&t)).await);
    let widget = t.widget("w", objects).await;
    widget.unready("refused").await;
    operator.kill().await;
    record.delete().await;
    widget.set_spec(json!({"manifest": "["})).await;

    let _failing = t.proxy.inject(Fault::Refuse(503), |it| it.url.starts_with("/apis/autoscaling"));
    let _operator = start(&t, of_any_kind(&t)).await;
    assert_has(&record.present().await["data"].to_string(), &["Role.rbac"]);
    widget.delete().await;
    widget.unready("cannot be ruled out").await;
    widget.set_finalizers(&[]).await;
    widget.gone().await;
    t.widget("w", spec(&[])).await.ready().await;
    t.at(ROLE, &t.away, "a").gone().await;
}

#[tokio::test]
async fn nothing_is_pruned_after_a_text_that_cannot_be_taken_whole() {
    let t = World::new().await;
    let allowed = Allowance::only([Kind::of::<ConfigMap>(), Kind::of::<Secret>()]);
    let _operator = start(&t, installer(&t, allowed, |_| {})).await;
    let (map, secret) = (plain(CONFIG_MAP, &t.away, "a"), plain(SECRET, "", "a"));
    let widget = t.widget("w", spec(&[map.clone(), secret.clone()])).await;
    assert_eq!(widget.ready().await.pointer(KINDS).unwrap(), "ConfigMap,Secret");

    let cases = [
        (
            json!({"manifest": format!("{map}\n---\nkind: Secret\nstringData: {{a: hunter2}}\n  b: [\n")}),
            "document 2, line 5: ",
        ),
        (spec(&[map.clone(), plain(ACCOUNT, "", "a")]), "document 2, line 4: ServiceAccount in v1 is not allowed"),
        (
            spec(&[plain(("v2", "Secret", ""), "", "a"), plain(CONFIG_MAP, &t.away, "b")]),
            "document 1, line 2: Secret in v2 is not served",
        ),
    ];
    for (spec, message) in cases {
        widget.set_spec(spec).await;
        assert!(!widget.unready(message).await["status"].to_string().contains("hunter2"));
    }
    assert!(t.copy("b").exists().await && t.proxy.writes().iter().all(|write| write.verb != "delete"));

    widget.set_spec(spec(&[secret])).await;
    widget.has(KINDS, json!("Secret")).await;
    assert!(!t.copy("a").exists().await && !t.copy("b").exists().await);
    assert!(t.proxy.requests().iter().all(|request| !request.name.ends_with(".kinds")));
}

#[tokio::test]
async fn what_pods_use_is_pruned_once_the_node_is_ready() {
    let t = World::new().await;
    let _operator = start(&t, of_any_kind(&t)).await;
    let widget = t.widget("w", spec(&[plain(CONFIG_MAP, "", "old"), plain(ROLE, "", "old")])).await;
    widget.ready().await;
    widget.set_spec(spec(&[plain(CONFIG_MAP, "", "new"), document(DEPLOYMENT, "", "a", workload(1))])).await;
    t.here(ROLE, "old").gone().await;
    widget.unready("Deployment").await;
    assert!(t.here(CONFIG_MAP, "old").exists().await);
    let _kubelet = t.kubelet();
    t.here(CONFIG_MAP, "old").gone().await;
}

#[tokio::test]
async fn what_is_forbidden_fails_alone_and_holds_up_no_other_primary() {
    let t = World::new().await;
    let _refusals = [("create", "secrets"), ("list", "serviceaccounts")]
        .map(|(verb, resource)| t.proxy.inject(Fault::Refuse(403), move |it| it.is(verb, resource)));
    let _operator = start(&t, of_any_kind(&t)).await;
    let objects = [
        plain(SECRET, "", "a"),
        plain(ACCOUNT, "", "a"),
        plain(ROLE, "", "a"),
        document(DEPLOYMENT, "", "a", workload(0)),
    ];
    let hindered = t.widget("hindered", spec(&objects)).await;
    let status = hindered.unready("cannot list serviceaccounts").await;
    assert_has(&status["status"].to_string(), &["Secret"]);
    assert!(t.here(ROLE, "a").exists().await && t.here(DEPLOYMENT, "a").exists().await);
    assert!(!t.here(ACCOUNT, "a").exists().await && !status.pointer(KINDS).unwrap().to_string().contains("Account"));

    let other = t.widget("other", spec(&[plain(CONFIG_MAP, &t.away, "a")])).await;
    other.ready().await;
    t.swept(&t.copy("a").get().await).await;
    // The server lists this kind, and does not watch it.
    let unwatchable = t.widget("unwatchable", spec(&[plain(("v1", "ComponentStatus", ""), "", "a")])).await;
    assert_eq!(unwatchable.unready("cannot watch componentstatuses").await.pointer(KINDS), None);
    for widget in [other, hindered, unwatchable] {
        widget.delete().await;
        widget.gone().await;
    }
    assert!(!t.copy("a").exists().await && !t.here(DEPLOYMENT, "a").exists().await);
}

#[tokio::test]
async fn after_a_restart_the_sweep_finds_a_kind_that_only_a_vanished_primary_has_used() {
    for allowance in
        [Allowance::any(), Allowance::only([Kind::of::<Secret>(), Kind::namespaced(ROLE.0, ROLE.1, ROLE.2)])]
    {
        let t = World::new().await;
        let operator = start(&t, installer(&t, allowance.clone(), |_| {})).await;
        let vanished = t.widget("vanished", spec(&[plain(ROLE, &t.away, "a")])).await;
        let orphaning = t.widget("orphaning", spec(&[plain(ROLE, &t.away, "b"), plain(SECRET, "", "b")])).await;
        tokio::join!(vanished.ready(), orphaning.ready());
        operator.kill().await;
        vanished.wrench_out().await;
        orphaning.set_finalizers(&[]).await;
        orphaning.delete_with(&DeleteParams::orphan()).await;
        orphaning.gone().await;

        // Only the Secret can tell that the second Role is to stay.
        let blind = t.proxy.inject(Fault::Refuse(503), |it| it.url == "/api/v1");
        let _operator = start(&t, installer(&t, allowance, |_| {})).await;
        until("the survey is tried again", async || blind.hits() >= 2).await;
        drop(blind);
        t.at(ROLE, &t.away, "a").gone().await;
        t.at(ROLE, &t.away, "b").until("it is released", |role| find_marker(role).is_none()).await;
    }
}

#[tokio::test]
async fn a_shard_sweeps_the_kinds_that_another_has_recorded() {
    let t = World::new().await;
    let options = |options: &mut Options| {
        sharded(&t, Duration::from_secs(8))(options);
        options.orphan_grace = MS * 50;
    };
    let (first, mut second) = (t.start(operator(of_any_kind(&t)), options).await, of_any_kind(&t));
    second.journal = Journal::default();
    let _second = t.start(operator(second), options).await;
    shares_become(&t, &[32, 32]).await;
    let names = Vec::from_iter((0..20).map(|number| format!("w{number:02}")));
    join_all(names.iter().map(async |name| t.widget(name, spec(&[])).await.ready().await)).await;
    let widget = t.here(WIDGET, names.iter().find(|name| t.journal.count(&format!("pass {name}")) > 0).unwrap());
    widget.set_spec(spec(&[plain(ROLE, &t.away, "a")])).await;
    widget.ready().await;
    assert_eq!(t.proxy.requests().iter().filter(|request| request.is("list", "roles")).count(), 1);
    first.kill().await;
    widget.wrench_out().await;
    t.at(ROLE, &t.away, "a").gone().await;
}

#[tokio::test]
async fn a_failed_discovery_holds_teardown_and_a_crd_that_is_gone_does_not() {
    let t = World::new().await;
    let cups = Cups::of(&t);
    cups.install(&t).await;
    let operator = start(&t, of_any_kind(&t)).await;
    let widget =
        t.widget("w", spec(&[document(cups.kind(), &t.away, "a", json!({})), plain(CONFIG_MAP, &t.away, "a")])).await;
    widget.ready().await;
    operator.kill().await;
    widget.delete().await;

    let path = format!("/apis/{}", cups.group);
    let failing = t.proxy.inject(Fault::Refuse(503), move |it| it.url.starts_with(&path));
    let _operator = start(&t, of_any_kind(&t)).await;
    widget.unready("cannot discover Cup.").await;
    assert!(t.copy("a").exists().await);
    cups.crd(&t).delete().await;
    cups.crd(&t).gone().await;
    drop(failing);
    widget.gone().await;
    assert!(!t.copy("a").exists().await);
}

#[tokio::test]
async fn an_object_is_the_same_at_every_version_of_its_kind() {
    let t = World::new().await;
    let scaler = |kind: Type, name: &str, most: u8| {
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name});
        document(kind, &t.away, name, json!({"spec": {"scaleTargetRef": target, "maxReplicas": most}}))
    };
    let _operator = start(&t, of_any_kind(&t)).await;
    let old = t.widget("old", spec(&[scaler(OLD_SCALER, "a", 2)])).await;
    let new = t.widget("new", spec(&[scaler(SCALER, "b", 2)])).await;
    tokio::join!(old.ready(), new.ready());
    let (live, before) = (t.at(SCALER, &t.away, "a"), t.at(SCALER, &t.away, "a").get().await);
    old.set_spec(spec(&[scaler(SCALER, "a", 3)])).await;
    assert_eq!(uid(&live.has("/spec/maxReplicas", json!(3)).await), uid(&before));
    old.set_spec(spec(&[scaler(SCALER, "a", 3), scaler(OLD_SCALER, "a", 3)])).await;
    old.unready("desired twice").await;
    assert!(t.proxy.writes().iter().all(|write| write.verb != "delete"));
    old.delete().await;
    old.gone().await;
    assert!(!live.exists().await && t.at(SCALER, &t.away, "b").exists().await);
}

#[tokio::test]
async fn a_crd_and_its_objects_move_to_a_new_version_together() {
    let t = World::new().await;
    let cups = Cups::of(&t);
    let _operator = start(&t, of_any_kind(&t)).await;
    let widget = t.widget("w", spec(&[cups.definition(), document(cups.kind(), &t.away, "a", json!({}))])).await;
    widget.ready().await;
    let before = t.at(cups.kind(), &t.away, "a").get().await;

    let (mut crd, v2) = (cups.definition(), format!("{}/v2", cups.group));
    let (mut old, mut new) = (crd["spec"]["versions"][0].clone(), crd["spec"]["versions"][0].clone());
    (old["served"], old["storage"], new["name"]) = (json!(false), json!(false), json!("v2"));
    crd["spec"]["versions"] = json!([old, new]);
    let kind = (&*v2, "Cup", "cups");
    widget.set_spec(spec(&[crd, document(kind, &t.away, "a", json!({"size": 2}))])).await;
    widget.ready().await;
    let cup = t.at(kind, &t.away, "a");
    assert_eq!(uid(&cup.has("/size", json!(2)).await), uid(&before));
    widget.delete().await;
    widget.gone().await;
    assert!(!cup.exists().await);
}

#[tokio::test]
async fn a_dependent_without_its_labels_is_torn_down_and_a_strangers_record_is_left_alone() {
    let t = World::new().await;
    let stranger = t.here(CONFIG_MAP, &format!("widgets.{}.kinds", t.home)).create(json!({"data": {"k": "v"}})).await;
    let (before, operator) = (stranger.get().await, start(&t, of_any_kind(&t)).await);
    let (widget, role) = (t.widget("w", spec(&[plain(ROLE, &t.away, "a")])).await, t.at(ROLE, &t.away, "a"));
    widget.unready("lacks the label reconcilia.dev/kinds-of").await;
    assert!(!role.exists().await && stranger.get().await == before);
    stranger.delete().await;
    widget.ready().await;

    operator.kill().await;
    role.patch(json!({"metadata": {"labels": null}})).await;
    widget.delete().await;
    let _operator = start(&t, of_any_kind(&t)).await;
    widget.gone().await;
    assert!(!role.exists().await);
}

#[tokio::test]
async fn the_rights_follow_from_the_allowance() {
    let rules = json!({"rules": [{"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["impersonate"]}]});
    let cases = [
        (Allowance::only([Kind::of::<Secret>()]), plain(SECRET, "", "a")),
        (Allowance::any(), document(ROLE, "", "a", rules)),
    ];
    for (allowance, object) in cases {
        let t = World::new().await;
        let _operator = t.run_as_installed(installer(&t, allowance, |_| {})).await;
        let widget = t.widget("w", spec(&[object])).await;
        widget.ready().await;
        widget.delete().await;
        widget.gone().await;
    }
}

#[tokio::test]
async fn a_watch_lasts_while_its_kind_is_used_and_the_commands_see_every_kind() {
    let t = World::new().await;
    let command = |arguments: &[&str]| {
        let mut command = t.fixture(arguments);
        command.env("FIXTURE_MIXED", "1").env("RECONCILIA_WATCH_NAMESPACE", &t.home);
        command
    };
    let operator = Binary::ready(&mut command(&["run", "--lease-namespace", &t.home])).await;
    let is_watched = async |kind: &str| operator.find_metric("reconcilia_cache_objects", kind).await.is_some();
    assert!(!is_watched("Role").await);
    let widget = t.widget("w", spec(&[plain(ROLE, &t.away, "a"), plain(ACCOUNT, "", "a")])).await;
    let vanished = t.widget("vanished", spec(&[plain(SECRET, &t.away, "a")])).await;
    tokio::join!(widget.ready(), vanished.ready());
    assert!(is_watched("Role").await && is_watched("ServiceAccount").await);
    widget.set_spec(spec(&[plain(ROLE, &t.away, "a")])).await;
    until("the watch is closed", async || !is_watched("ServiceAccount").await).await;
    assert!(is_watched("Role").await);
    drop(operator);
    vanished.wrench_out().await;

    let run = async |arguments: &[&str], input: &str| output(&mut command(arguments), input).await.success();
    let (role, secret) = (format!("Role {}/a", t.away), format!("Secret {}/a", t.away));
    assert_has(&run(&["tree", "w", "-n", &t.home], "").await, &["objects (any kind)", &role]);
    assert_has(&run(&["orphans"], "").await, &[&format!("would delete {secret}")]);
    let next = spec(&[document(DEPLOYMENT, &t.away, "a", workload(0)), plain(ACCOUNT, "", "b")]);
    let (next, writes) = (document(WIDGET, &t.home, "w", json!({"spec": next})).to_string(), t.accepted().len());
    assert_has(&run(&["plan", "-f", "-"], &next).await, &["+ create Deployment", &format!("- delete {role}")]);
    let rendered = run(&["render", "-f", "-"], &next).await;
    assert!(rendered.find("kind: ServiceAccount").unwrap() < rendered.find("kind: Deployment").unwrap());
    assert_eq!(t.accepted().len(), writes);
    run(&["uninstall", "--dependents=delete", "--yes"], "").await;
    assert!(!t.at(ROLE, &t.away, "a").exists().await && !t.at(SECRET, &t.away, "a").exists().await);
}

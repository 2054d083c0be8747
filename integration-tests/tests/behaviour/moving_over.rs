//! Taking over what another operator has made, and changing the field manager.

use std::{collections::BTreeSet, process::Command};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};

use crate::support::*;

#[tokio::test]
async fn the_desired_fields_of_an_adopted_object_become_ours_alone() {
    let t = World::new().await;
    let copy = t.copy("w");
    copy.try_apply("old", json!({"data": {"kept": "1", "dropped": "1", "theirs": "1"}})).await.unwrap();
    let _running = t.run(t.script().flow(|flow| _ = flow.many("copies", copies).adopt())).await;
    let widget = t.widget("w", json!({"targets": [t.away], "data": {"kept": "1", "dropped": "1"}})).await;
    widget.ready().await;
    widget.set_spec(json!({"data": {"dropped": null}})).await;
    widget.ready().await;
    assert_eq!(copy.get().await["data"], json!({"kept": "1", "theirs": "1"}));
    t.assert_quiet(CONFIG_MAP).await;
}

#[tokio::test]
async fn an_item_of_a_list_that_was_adopted_can_be_removed() {
    let t = World::new().await;
    let with_ports = |ports: &[u16]| {
        service(
            json!({"ports": Vec::from_iter(ports.iter().map(|port| json!({"name": format!("p{port}"), "port": port})))}),
        )
    };
    let live = t.here(SERVICE, "it");
    live.try_apply("old", with_ports(&[80, 81])).await.unwrap();
    let _running = t.keeping(|flow| _ = keep(flow, SERVICE).adopt()).await;
    t.have(&[with_ports(&[80, 81])]).await;
    t.have(&[with_ports(&[80])]).await;
    assert_eq!(live.get().await["spec"]["ports"].as_array().unwrap().len(), 1);
    t.assert_quiet(SERVICE).await;
}

#[tokio::test]
async fn a_chosen_field_manager_takes_over_from_the_usual_one_and_from_a_former_one() {
    let t = World::new().await;
    let running = t.run(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    running.stop().await.unwrap();
    copy.try_apply("old", json!({"data": {"left-over": "1"}})).await.unwrap();
    copy.try_apply("stranger", json!({"data": {"theirs": "1"}})).await.unwrap();
    let _running = t.run(t.copier().with(|setup| _ = setup.field_manager("chosen").former_field_manager("old"))).await;
    let taken = copy.has("/data", json!({"k": "v", "theirs": "1"})).await;
    assert_eq!(managers(&taken), BTreeSet::from(["chosen", "stranger"]));
    widget.set_spec(json!({"data": {"k": null}})).await;
    copy.has("/data", json!({"theirs": "1"})).await;
    copy.try_apply("old", json!({"data": {"later": "1"}})).await.unwrap();
    t.assert_quiet(CONFIG_MAP).await;
    assert_eq!(copy.get().await["data"], json!({"theirs": "1", "later": "1"}));
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "Mirror", namespaced)]
struct MirrorSpec {
    targets: Vec<String>,
    data: std::collections::BTreeMap<String, String>,
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "examples.reconcilia.dev", version = "v1", kind = "WebPage", namespaced)]
struct WebPageSpec {}

/// The second is the name under which the Java Operator SDK writes ConfigMaps, which it does not apply.
const PEERS_MANAGERS: [&str; 2] = ["peer", "fabric8-kubernetes-client"];

fn succeed_the_peer<R: Reconciler>(setup: &mut Setup<R>) {
    PEERS_MANAGERS
        .iter()
        .fold(setup.former_finalizer("example.com/peer"), |setup, name| setup.former_field_manager(name));
}

/// It desires of the one WebPage what the example has `rendered`.
fn successor(journal: &Journal, rendered: Vec<Value>) -> Operator {
    let copies = |mirror: &Mirror| {
        let copy = |to: &String| ConfigMap { data: Some(mirror.spec.data.clone()), ..map_in(to, &mirror.name_any()) };
        mirror.spec.targets.iter().map(copy).collect()
    };
    fn like<K: serde::de::DeserializeOwned>(rendered: &[Value], kind: &str) -> impl Fn(&WebPage) -> K + use<K> {
        let object = rendered.iter().find(|object| object["kind"] == kind).unwrap().clone();
        move |_| K::deserialize(&object).unwrap()
    }
    let pages = Script::new(journal).flow(move |flow| {
        let html = flow.one("html", like::<ConfigMap>(&rendered, "ConfigMap")).adopt();
        flow.one("pods", like::<Deployment>(&rendered, "Deployment")).adopt().after(html);
        flow.one("service", like::<Service>(&rendered, "Service")).adopt().after(html);
    });
    let mirrors = Script::new(journal).flow(move |flow| _ = flow.many("copies", copies).adopt());
    let operator = Operator::new("successor").crd::<Mirror>().crd::<WebPage>();
    operator.reconcile(mirrors.with(succeed_the_peer)).reconcile(pages.with(succeed_the_peer))
}

async fn move_over_from(peer: &'static str) {
    let words = tokio::task::spawn_blocking(|| tools::peer(peer)).await.unwrap().unwrap();
    // A peer watches every namespace.
    let cluster = bare_cluster().await;
    cluster.install(&["mirror", "webpage"].map(|name| tools::crds(&example(name)).unwrap()).concat()).await.unwrap();
    cluster.start_controllers().unwrap();
    let t = World::in_cluster(&cluster).await;
    let start = |workload: &[&str]| {
        Process::start(Command::new(&words[0]).args(&words[1..]).args(workload).env("KUBECONFIG", cluster.kubeconfig()))
            .unwrap()
    };
    let (peers, _kubelet) = ([start(&[]), start(&["webpage"])], t.kubelet());
    let spec = json!({"spec": {"targets": [t.away], "data": {"kept": "1", "dropped": "1"}}});
    let (mirror, dying) = (t.here(MIRROR, "m").create(spec.clone()).await, t.here(MIRROR, "dying").create(spec).await);
    let page = t.here(WEB_PAGE, "page").create(json!({"spec": {"html": "hello", "cpu": "10m"}})).await;
    for primary in [&mirror, &dying, &page] {
        primary.ready().await;
    }
    drop(peers);
    dying.delete().await;

    let dependents = [t.copy("m"), t.here(CONFIG_MAP, "page"), t.here(DEPLOYMENT, "page"), t.here(SERVICE, "page")];
    let before = futures::future::join_all(dependents.iter().map(Obj::get)).await;
    let rendered =
        output(&mut t.command("webpage", &["render", "-f", "-"]), &page.get().await.to_string()).await.success();
    let _running = t.start(successor(&t.journal, serde_saphyr::from_multiple(&rendered).unwrap()), |_| {}).await;
    for (dependent, before) in dependents.iter().zip(&before) {
        let is_ours = |it: &Value| {
            it["metadata"]["labels"]["example.com/owner-uid"].is_null()
                && managers(it).is_disjoint(&PEERS_MANAGERS.into())
        };
        let after = dependent.until("ours alone", is_ours).await;
        assert_eq!((uid(&after), &after["spec"], &after["data"]), (uid(before), &before["spec"], &before["data"]));
    }
    assert_eq!(mirror.get().await["metadata"]["finalizers"], json!(["reconcilia.dev/successor"]));
    mirror.set_spec(json!({"data": {"dropped": null}})).await;
    dependents[0].has("/data", json!({"kept": "1"})).await;

    for primary in [&mirror, &page] {
        primary.delete().await;
        primary.gone().await;
    }
    for dependent in &dependents {
        assert!(!dependent.exists().await);
    }
    // What was never adopted is a stranger's, so the old operator has to finish the deletions that have begun.
    dying.gone().await;
    assert!(t.copy("dying").exists().await);
}

#[tokio::test]
#[ignore = "it needs Go"]
async fn from_the_real_controller_runtime() {
    move_over_from("controller-runtime").await;
}

#[tokio::test]
#[ignore = "it needs Java and Maven"]
async fn from_the_real_java_operator_sdk() {
    move_over_from("josdk").await;
}

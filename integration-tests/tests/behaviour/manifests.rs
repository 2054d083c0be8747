//! `manifests`, the RBAC that it derives, and what a running operator shows of itself.

use crate::support::*;

async fn manifests(t: &World<'_>, name: &str, flags: &[&str]) -> (String, Vec<Value>) {
    let mut command = t.command(name, &["manifests", "--image", "localhost/operator:1", "--namespace", &t.home]);
    let text = output(command.args(flags).env_remove("RECONCILIA_WATCH_NAMESPACE").env("KUBECONFIG", "/nowhere"), "")
        .await
        .success();
    let objects = serde_saphyr::from_multiple(&text).unwrap();
    (text, objects)
}

/// Each rule as `ClusterRole configmaps get,list`.
fn rules(objects: &[Value]) -> Vec<String> {
    let words =
        |list: &Value| Vec::from_iter(list.as_array().unwrap().iter().map(|word| word.as_str().unwrap())).join(",");
    let of_role = |role: &Value| -> Vec<_> {
        let rules = role["rules"].as_array().unwrap().iter();
        rules
            .map(|rule| {
                format!("{} {} {}", role["kind"].as_str().unwrap(), words(&rule["resources"]), words(&rule["verbs"]))
            })
            .collect()
    };
    objects.iter().filter(|object| object["kind"].as_str().unwrap().ends_with("Role")).flat_map(of_role).collect()
}

/// The rules of the ClusterRoles that have a ClusterRoleBinding.
fn cluster_wide_rules(objects: &[Value]) -> Vec<String> {
    let is_bound = |role: &&Value| {
        let binds =
            |it: &Value| it["kind"] == "ClusterRoleBinding" && it["roleRef"]["name"] == role["metadata"]["name"];
        role["kind"] == "ClusterRole" && objects.iter().any(binds)
    };
    rules(&Vec::from_iter(objects.iter().filter(is_bound).cloned()))
}

#[tokio::test]
async fn rbac_follows_from_the_declaration() {
    let t = World::new().await;
    let expected = [
        "ClusterRole configmaps create,delete,get,list,patch,watch",
        "ClusterRole events create",
        "ClusterRole mirrors get,list,patch,watch",
        "ClusterRole mirrors/status patch",
        "Role leases create",
        "Role leases get,list,patch,watch",
    ];
    assert_eq!(rules(&manifests(&t, "mirror", &[]).await.1), expected);
    let (text, sidecar) = manifests(&t, "sidecar", &["--selector=a=b", "--folder=/$(x)"]).await;
    assert_eq!(rules(&sidecar), ["ClusterRole configmaps get,list,watch", "ClusterRole secrets get,list,watch"]);
    assert!(
        !text.contains("leader-elect") && text.contains("--selector=a=b") && text.contains("--folder=/$$(x)"),
        "{text}"
    );
    let (text, reaper) = manifests(&t, "reaper", &[]).await;
    assert!(rules(&reaper).contains(&"ClusterRole pods delete,get,list,patch,watch".into()));
    assert_has(&text, &["name: TZ", "value: UTC"]);
    assert!(!manifests(&t, "webpage", &["--watch-namespace", &t.home]).await.0.contains("ClusterRole"));
    let by_name = ["ClusterRole namespaces get", "ClusterRole rolebindings list,watch"];
    assert_eq!(cluster_wide_rules(&manifests(&t, "webpage", &["--watch-namespace", &t.away]).await.1), by_name);
    let far_reaching = cluster_wide_rules(&manifests(&t, "mirror", &["--watch-namespace", &t.away]).await.1);
    assert_eq!(far_reaching, [expected[0], by_name[0], by_name[1]]);
}

#[tokio::test]
async fn every_examples_pods_are_admitted_under_the_restricted_standard() {
    let t = World::new().await;
    t.at(NAMESPACE, "", &t.home).label("pod-security.kubernetes.io/enforce", "restricted").await;
    let mut pods = 0;
    for (name, replicas) in [("mirror", 2), ("webpage", 2), ("postgres-schema", 2), ("sidecar", 1), ("reaper", 2)] {
        let text = manifests(&t, name, &[]).await.0;
        let applied = t.kubectl(&["apply", "--server-side", "--warnings-as-errors", "-f", "-"], &text).await;
        applied.success();
        pods += replicas;
    }
    until("all Pods are made", async || t.here(POD, "").siblings("").await.len() == pods).await;
}

#[tokio::test]
async fn the_user_can_be_left_to_the_cluster() {
    let t = World::new().await;
    t.at(NAMESPACE, "", &t.home).label("pod-security.kubernetes.io/enforce", "restricted").await;
    assert_has(&manifests(&t, "mirror", &[]).await.0, &["runAsUser: 65532", "runAsGroup: 65532"]);
    let text = manifests(&t, "mirror", &["--no-fixed-user"]).await.0;
    assert!(
        text.contains("runAsNonRoot: true") && !text.contains("runAsUser") && !text.contains("runAsGroup"),
        "{text}"
    );
    t.kubectl(&["apply", "--server-side", "--warnings-as-errors", "-f", "-"], &text).await.success();
}

struct Lister;

impl Reconciler for Lister {
    type Primary = Widget;

    async fn reconcile(&self, widget: &Widget, cx: &Context<Widget>) -> anyhow::Result<Outcome<Widget>> {
        let pods = kube::Api::<Pod>::namespaced(cx.client().clone(), &widget.namespace().unwrap());
        Ok(pods.list(&Default::default()).await.map(|_| Outcome::done())?)
    }
}

#[tokio::test]
async fn a_handler_that_is_denied_is_told_the_cure_which_works() {
    let t = World::new().await;
    let denied = t.run_as_installed(Lister).await;
    let widget = t.widget("w", json!({})).await;
    widget.unready("cannot list resource \"pods\"").await;
    widget.unready("`Operator::permit` adds the verbs").await;
    denied.stop().await.unwrap();
    let _permitted = t.cluster.run(operator(Lister).permit::<Pod>(&["list"]), &t.home).await.unwrap();
    widget.ready().await;
}

#[tokio::test]
async fn roles_are_enough_and_a_withdrawn_permission_is_named_until_it_is_restored() {
    let t = World::new().await;
    let scope = ["--watch-namespace", &t.home, "--target-namespace", &t.away, "--selector=!ignored"];
    let (text, objects) = manifests(&t, "mirror", &scope).await;
    let install =
        async || t.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", "-"], &text).await.success();
    assert_eq!(cluster_wide_rules(&objects), ["ClusterRole namespaces get"]);
    install().await;
    let (name, folder) = (format!("mirror-{}", t.home), tempfile::tempdir().unwrap());
    let mut config: Value =
        serde_saphyr::from_str(&t.kubectl(&["config", "view", "--raw", "--minify", "--flatten"], "").await.success())
            .unwrap();
    config["users"][0]["user"] =
        json!({"token": t.kubectl(&["create", "token", &name, "-n", &t.home], "").await.success().trim()});
    std::fs::write(folder.path().join("config"), config.to_string()).unwrap();
    let mut command =
        t.command("mirror", &["run", "--leader-elect", "--lease-namespace", &t.home, "--watch-timeout=1s"]);
    let operator = Binary::ready(command.args(scope).env("KUBECONFIG", folder.path().join("config"))).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;

    t.at(("rbac.authorization.k8s.io/v1", "Role", "roles"), &t.away, &name).patch(json!({"rules": []})).await;
    operator.readiness(&format!("not permitted to list configmaps in {}", t.away)).await;
    operator.readiness("apply the output of `manifests` again").await;
    mirror.delete().await;
    mirror.unready("cannot list resource \"configmaps\"").await;
    mirror.unready("apply the output of `manifests` again").await;
    install().await;
    mirror.gone().await;
    assert!(!copy.exists().await);
    operator.readiness("200 OK").await;
}

#[tokio::test]
async fn a_node_that_comes_to_be_retained_may_remove_its_owner_reference_where_that_is_enforced() {
    let flags = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement".to_owned()];
    let cluster = reconcilia_test::Cluster::start(&flags).await.unwrap();
    let t = World::in_cluster(&cluster).await;
    let deleting = cluster.run(operator(t.copier()), &t.home).await.unwrap();
    t.widget("w", json!({"targets": [t.home]})).await.ready().await;
    let copy = t.here(CONFIG_MAP, "w");
    assert!(copy.get().await["metadata"]["ownerReferences"].is_array());
    deleting.stop().await.unwrap();

    let retaining = || operator(t.script().flow(|flow| _ = flow.many("copies", copies).retain()));
    let granted = rules(&retaining().manifests("none", &t.home, &t.options()).unwrap());
    assert!(granted.contains(&"ClusterRole configmaps create,delete,get,list,patch,watch".into()));
    let _operator = cluster.run(retaining(), &t.home).await.unwrap();
    copy.lacks("/metadata/ownerReferences").await;
}

#[tokio::test]
async fn logs_can_be_json_with_a_span_per_pass_and_the_dashboard_asks_only_for_real_metrics() {
    let t = World::new().await;
    let operator = t
        .spawn("mirror", &["--log-format=json", "--leader-elect", "--lease-namespace", &t.home, "--orphan-grace=10ms"])
        .await;
    let (_, copy) = t.copied(MIRROR, "unique-name").await;
    t.swept(&copy.get().await).await;
    let failing = t.here(MIRROR, "failing").create(json!({"spec": {"targets": [format!("{}-none", t.home)]}})).await;
    let failed = failing.unready("not found").await;
    let lines: Vec<Value> = operator.process.stderr().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let span = &lines.iter().find(|line| line["level"] == "WARN").unwrap()["span"];
    assert_eq!(
        ["kind", "namespace", "name", "uid"].map(|field| &span[format!("object.{field}")]),
        ["Mirror", &t.home, "failing", uid(&failed)]
    );

    let timers = t.spawn("reaper", &["--every=10ms"]).await;
    let mut pod = pod_template();
    pod["metadata"]["labels"]["examples.reconcilia.dev/reap"] = json!("true");
    t.here(POD, "p").create(pod).await;
    let names =
        Vec::from_iter(queried_metrics().into_iter().filter(|name| !is_about_webhooks(name) && !is_about_shards(name)));
    assert!(names.len() >= 18);
    let served = async || operator.fetch("/metrics").await + &timers.fetch("/metrics").await;
    for name in names {
        let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(&name);
        until(&format!("{name} is served"), async || served().await.lines().any(is_sample)).await;
    }
    assert!(!served().await.contains("unique-name"));
}

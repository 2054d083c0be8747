//! `chart`, with the real Helm.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use crate::support::*;

struct Chart {
    folder: tempfile::TempDir,
    helm: PathBuf,
    kubeconfig: PathBuf,
}

const IMAGE: &str = "--image=localhost:5000/operator:1.10";

fn pools(release: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_releases"));
    command.env("RELEASE", release);
    command
}

impl Chart {
    async fn of(operator: Command) -> Self {
        let helm = match std::env::var_os("HELM") {
            Some(helm) => helm.into(),
            None => tokio::task::spawn_blocking(tools::programs::helm).await.unwrap().unwrap().join("helm"),
        };
        let chart = Self { folder: tempfile::tempdir().unwrap(), helm, kubeconfig: "/nowhere".into() };
        chart.write(operator, &[]).await.success();
        chart
    }

    async fn write(&self, mut operator: Command, flags: &[&str]) -> Output {
        operator.args(["chart", IMAGE]).args(flags).arg("--output").arg(self.folder.path().join("chart"));
        output(operator.env("KUBECONFIG", "/nowhere"), "").await
    }

    /// In the namespace `own`.
    async fn helm(&self, arguments: &[&str], input: &str) -> Output {
        let mut helm = Command::new(&self.helm);
        helm.current_dir(self.folder.path()).env("HOME", self.folder.path()).env("KUBECONFIG", &self.kubeconfig);
        output(helm.arg("--namespace=own").args(arguments), input).await
    }

    /// For the release's ServiceAccount.
    fn kubeconfig_of(&self, account: &str) -> PathBuf {
        let mut config: Value = serde_json::from_slice(&std::fs::read(&self.kubeconfig).unwrap()).unwrap();
        config["users"][0]["user"]["as"] = json!(format!("system:serviceaccount:own:{account}"));
        config["contexts"][0]["context"]["namespace"] = json!("own");
        let path = self.folder.path().join("kubeconfig");
        std::fs::write(&path, config.to_string()).unwrap();
        path
    }

    async fn try_render(&self, values: Value) -> Output {
        self.helm(&["template", "release", "./chart", "--values=-"], &values.to_string()).await
    }

    async fn render(&self, values: Value) -> Vec<Value> {
        serde_saphyr::from_multiple(&self.try_render(values).await.success()).unwrap()
    }
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind}"))
}

/// What objects say, however their rules and their lists of namespaces are grouped.
fn facts(objects: Vec<Value>) -> BTreeSet<String> {
    let (mut facts, list) = (BTreeSet::new(), |value: &Value| value.as_array().cloned().unwrap_or(vec![Value::Null]));
    let is_about_teardown = |name: &str| name.ends_with(":teardown\"") || name.ends_with(":namespaces\"");
    let has_teardown = objects.iter().any(|object| object["metadata"]["finalizers"].is_array());
    for mut object in objects {
        let name = format!("{} {} {}", object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]);
        let mut take = |pointer: &str| object.pointer_mut(pointer).map(Value::take).unwrap_or_default();
        for rule in list(&take("/rules")) {
            for verb in list(&rule["verbs"]) {
                let right = |it: Value| format!("{name} may {verb} {} {} {it}", rule["apiGroups"], rule["resources"]);
                facts.extend(list(&rule["resourceNames"]).into_iter().map(right));
            }
        }
        for argument in list(&take("/spec/template/spec/containers/0/args")).iter().filter_map(Value::as_str) {
            let (flag, values) = argument.split_once('=').unwrap_or((argument, ""));
            facts.extend(values.split(',').map(|value| format!("{name} has {flag}={value}")));
        }
        for webhook in 0..3 {
            let names = take(&format!("/webhooks/{webhook}/namespaceSelector/matchExpressions/0/values"));
            facts.extend(list(&names).iter().map(|namespace| format!("{name} {webhook} sees {namespace}")));
        }
        let is_for_teardown =
            object["kind"].as_str().unwrap().starts_with("ClusterRole") && has_teardown && is_about_teardown(&name);
        if object["kind"] == "CustomResourceDefinition" || is_for_teardown {
            object["metadata"]["annotations"]["helm.sh/resource-policy"] = json!("keep");
        }
        facts.insert(format!("{name} is {object}"));
    }
    facts
}

#[tokio::test]
async fn it_has_the_objects_of_manifests_for_every_choice_of_namespaces() {
    let choices: [(&[&str], &[&str]); 8] = [
        (&[], &[]),
        (&["own"], &[]),
        (&[], &["a"]),
        (&["own"], &["own"]),
        (&["a", "123"], &[]),
        (&["a", "b"], &["b", "no"]),
        (&["a", "own"], &["own", "c"]),
        (&["own"], &["a"]),
    ];
    for name in ["mirror", "valkey", "addon"] {
        let chart = Chart::of(Command::new(example(name))).await;
        chart.helm(&["lint", "--strict", "./chart"], "").await.success();
        for (position, (watched, targets)) in choices.into_iter().enumerate() {
            let sharding = position % 3 == 1;
            let mut manifests = Command::new(example(name));
            manifests.args(["manifests", IMAGE, "--namespace=own"]).args(sharding.then_some("--shard"));
            manifests.args(watched.iter().map(|namespace| format!("--watch-namespace={namespace}")));
            manifests.args(targets.iter().map(|namespace| format!("--target-namespace={namespace}")));
            let printed = facts(serde_saphyr::from_multiple(&output(&mut manifests, "").await.success()).unwrap());
            let values = json!({"watchNamespaces": watched, "targetNamespaces": targets, "sharding": sharding});
            let rendered = facts(chart.render(values.clone()).await);
            let differences = Vec::from_iter(printed.symmetric_difference(&rendered));
            assert!(differences.is_empty(), "{name} with {values}: {differences:#?}");
        }
    }
}

#[tokio::test]
async fn values_and_the_authors_texts_stay_text() {
    let text = "{{ fail \"evaluated\" }} \"'\n---\nkind: Secret # $&é";
    let chart = Chart::of(Command::new(example("sidecar"))).await;
    chart.write(Command::new(example("sidecar")), &[&format!("--folder={text}"), "--no-fixed-user"]).await.success();
    let values = json!({
        "image": {"tag": text, "digest": "sha256:ab", "pullPolicy": "Never"}, "replicaCount": 0, "priorityClassName": text,
        "extraArgs": [text], "extraEnv": [{"name": "A", "value": "007"}], "podAnnotations": {text: text},
        "podLabels": {"app.kubernetes.io/name": "other", "b": "true"}, "nodeSelector": {"a": text},
        "tolerations": [{"key": text, "tolerationSeconds": 86_400_000}], "topologySpreadConstraints": [],
        "resources": {"limits": {"memory": "1Gi"}}, "monitoring": {"podMonitor": true, "prometheusRule": true, "labels": {"a": text}},
    });
    let objects = chart.render(values.clone()).await;
    assert_eq!(objects.len(), 6, "{objects:#?}");
    let deployment = &of_kind(&objects, "Deployment")["spec"];
    let (metadata, pod) = (&deployment["template"]["metadata"], &deployment["template"]["spec"]);
    let container = &pod["containers"][0];
    assert_eq!(container["image"], format!("localhost:5000/operator:{text}@sha256:ab"));
    assert_eq!(
        container["args"],
        json!(["run", "--folder=/files", format!("--folder={}", text.replace('$', "$$")), text])
    );
    assert_eq!([&container["env"], &metadata["annotations"]], [&values["extraEnv"], &values["podAnnotations"]]);
    assert_eq!([&container["resources"]["limits"]["memory"], &container["imagePullPolicy"]], ["1Gi", "Never"]);
    assert_eq!([&metadata["labels"]["app.kubernetes.io/name"], &metadata["labels"]["b"]], ["sidecar", "true"]);
    for field in ["priorityClassName", "nodeSelector", "tolerations"] {
        assert_eq!(pod[field], values[field]);
    }
    assert_eq!(deployment["replicas"], 0);
    assert!(pod["topologySpreadConstraints"].is_null() && pod["securityContext"]["runAsUser"].is_null());
    assert_eq!(of_kind(&objects, "PodMonitor")["metadata"]["labels"]["a"], text);
    for rule in of_kind(&objects, "PrometheusRule")["spec"]["groups"][0]["rules"].as_array().unwrap() {
        let query = rule["expr"].as_str().unwrap();
        assert_eq!(query.matches("job='own/sidecar'}").count(), query.matches('{').count().max(1), "{query}");
    }
}

#[tokio::test]
async fn bad_values_and_a_strangers_folder_are_refused() {
    let chart = Chart::of(Command::new(example("sidecar"))).await;
    let refusals = [
        (json!({"replicas": 3}), "replicas"),
        (json!({"replicaCount": "3"}), "replicaCount"),
        (json!({"image": {"tag": 1.1}}), "tag"),
        (json!({"watchNamespaces": ["a\",\"b"]}), "watchNamespaces"),
        (json!({"sharding": true}), "an observer sends no write"),
    ];
    for (values, cause) in refusals {
        assert_has(&chart.try_render(values).await.failure(), &[cause]);
    }
    assert_has(&chart.write(Command::new(example("mirror")), &[]).await.failure(), &["choose another folder"]);
    let description = chart.folder.path().join("chart/Chart.yaml");
    std::fs::write(&description, "name: mine").unwrap();
    assert_has(&chart.write(Command::new(example("sidecar")), &[]).await.failure(), &["choose another folder"]);
    assert_eq!(std::fs::read_to_string(description).unwrap(), "name: mine");
}

#[tokio::test]
async fn an_upgrade_changes_the_crds_and_keeps_the_ca_and_the_crds_outlive_the_release() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let chart = Chart { kubeconfig: cluster.kubeconfig().into(), ..Chart::of(pools("1")).await };
    let watched = format!("--set=watchNamespaces={{{}}}", t.home);
    let upgrade = async |more: &str| chart.helm(&["upgrade", "release", "./chart", &watched, more], "").await.success();
    chart.helm(&["install", "release", "./chart", "--create-namespace", &watched], "").await.success();
    let pool = t.here(OLD_POOL, "p");
    pool.apply_once_accepted("user", json!({"spec": {"size": 3}})).await;

    chart.write(pools("2"), &[]).await.success();
    upgrade("--set=replicaCount=3").await;
    t.at(DEPLOYMENT, "own", "pools").has("/spec/replicas", json!(3)).await;
    let mut run = pools("2");
    run.args(["run", "--listen=127.0.0.1:0", "--check-permissions", "--watch-namespace", &t.home]);
    run.args(["--webhook-listen=127.0.0.1:0", "--webhook-drain=0s"]).env("KUBECONFIG", chart.kubeconfig_of("pools"));
    let (authority, crd) = (t.at(SECRET, "own", "pools-webhooks"), t.at(CRD, "", POOLS));
    let bundle = |crd: &Value| crd["spec"]["conversion"]["webhook"]["clientConfig"]["caBundle"].clone();
    let as_in_a_pod = Binary::start(&mut run).await;
    let trusted = bundle(&crd.until("trusting", |crd| bundle(crd).is_string()).await);
    drop(as_in_a_pod);
    let key = authority.get().await["data"]["ca.key"].take();
    upgrade("--set=image.tag=next").await;
    assert!(key.is_string() && authority.get().await["data"]["ca.key"] == key && bundle(&crd.get().await) == trusted);

    let operator = Binary::start(run.arg("--webhook-url=https://127.0.0.1:0")).await;
    pool.ready().await;
    assert_eq!(t.here(POOL, "p").get().await["spec"]["replicas"], 3);
    drop(operator);

    let converter = Binary::start(run.args(["--leader-elect", "--webhooks-only"])).await;
    converter.is_serving().await;
    until("it converts", async || t.here(POOL, "p").api.get("p").await.is_ok()).await;
    let mut uninstall = pools("2");
    uninstall.args([
        "uninstall",
        "--dependents=retain",
        "--yes",
        "--lease-namespace=own",
        "--watch-namespace",
        &t.home,
    ]);
    output(uninstall.env("KUBECONFIG", cluster.kubeconfig()), "").await.success();
    drop(converter);
    chart.helm(&["uninstall", "release"], "").await.success();
    for gone in [t.at(DEPLOYMENT, "own", "pools"), authority, t.at(texts::BINDING, &t.home, "pools:teardown")] {
        gone.gone().await;
    }
    assert!(crd.get().await["metadata"]["deletionTimestamp"].is_null());
    assert_eq!(pool.get().await["spec"]["size"], 3);
    pool.delete().await;
    pool.gone().await;
}

#[tokio::test]
async fn an_upgrade_to_all_namespaces_leaves_no_binding_that_would_hold_one_up() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let chart = Chart { kubeconfig: cluster.kubeconfig().into(), ..Chart::of(Command::new(example("mirror"))).await };
    let watched = format!("--set=watchNamespaces={{{}}}", t.home);
    chart.helm(&["install", "release", "./chart", "--create-namespace", &watched], "").await.success();
    let mut run = Command::new(example("mirror"));
    run.args(["run", "--listen=127.0.0.1:0", "--watch-namespace", &t.home]);
    let old_replica = Binary::ready(run.env("KUBECONFIG", chart.kubeconfig_of("mirror"))).await;
    // It gets to the binding only once Helm has deleted all that it is going to.
    old_replica.process.signal("STOP").unwrap();
    chart.helm(&["upgrade", "release", "./chart", "--reset-values"], "").await.success();
    let binding = t.at(texts::BINDING, &t.home, "mirror:teardown");
    binding.terminating().await;
    old_replica.process.signal("CONT").unwrap();
    binding.gone().await;
}

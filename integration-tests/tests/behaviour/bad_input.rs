//! What users get wrong, and what they are told.

use std::process::Command;

use reconcilia_test::Cluster;

use crate::support::*;

#[tokio::test]
async fn no_cluster_a_bad_kubeconfig_or_a_bad_flag_gives_one_message() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    // Bound and not listening, so that the port is ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let server = format!("http://{}", socket.local_addr().unwrap());
    let dead = json!({"current-context": "a", "clusters": [{"name": "a", "cluster": {"server": server}}], "contexts": [{"name": "a", "context": {"cluster": "a"}}]});
    let (dead, broken) = (file("dead", &dead.to_string()), file("broken", "users:\n- user: {token: hunter2\n"));
    let mut with_plugin = serde_json::from_str::<Value>(&std::fs::read_to_string(&dead).unwrap()).unwrap();
    let plugin = json!({"command": "sh", "args": ["-c", "echo hunter2; exit 3"]});
    with_plugin["users"] = json!([{"name": "a", "user": {"exec": plugin}}]);
    with_plugin["contexts"][0]["context"]["user"] = json!("a");
    let with_plugin = file("plugin", &with_plugin.to_string());
    let cases = [
        ("", "run", "no cluster found"),
        ("/nowhere/config", "run", "/nowhere/config"),
        (&broken, "run", "the kubeconfig is not valid at line"),
        (&dead, "run", &server),
        (&with_plugin, "run", "the exec plugin sh: it ended with exit status: 3"),
        (&dead, "run --orphan-grace soon", "--orphan-grace"),
        (&dead, "run --selector a=b=c", "is not a label selector"),
        (&dead, "run --watch-namespace Team_A", "\"Team_A\" is not a valid namespace"),
        (&dead, "run --lease-duration 0s", "--lease-duration"),
        (&dead, "run --frobnicate", "--frobnicate"),
    ];
    for (kubeconfig, arguments, cause) in cases {
        let mut command = Command::new(example("mirror"));
        command.args(arguments.split(' ')).env_clear().env("HOME", folder.path()).env("KUBECONFIG", kubeconfig);
        let message = output(&mut command, "").await.failure();
        assert_has(&message, &[cause]);
        assert!(message.matches("error: ").count() == 1 && !message.contains("hunter2"), "{message}");
    }
}

#[tokio::test]
async fn plan_refuses_too_much_input_from_a_file_and_from_standard_input() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), format!("{{}}{}", " ".repeat(64 << 20)));
    std::fs::write(&file, &text).unwrap();
    let path = file.path().to_str().unwrap();
    for (argument, input, name) in [(path, "", path), ("-", &text, "standard input")] {
        let mut command = Command::new(example("mirror"));
        let message =
            output(command.args(["plan", "-f", argument]).env("KUBECONFIG", "/nowhere"), input).await.failure();
        assert_eq!(message, format!("error: {name}: this is more than 64 MiB; split the input\n"));
    }
}

#[tokio::test]
async fn a_missing_crd_is_named_and_so_is_one_that_prunes_the_status() {
    let cluster = Cluster::start(&[]).await.unwrap();
    let t = World::in_cluster(&cluster).await;
    let operator = Binary::start(&mut t.command("mirror", &["run"])).await;
    operator.readiness("cannot list mirrors.examples.reconcilia.dev").await;
    operator.logs("is its CRD installed?").await;
    assert_has(&operator.fetch("/healthz").await, &["200 OK"]);

    let good = tools::crds(&example("mirror")).unwrap();
    let mut pruning = json!(good[0]);
    pruning["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"] = json!({"type": "object"});
    cluster.install(&[serde_json::from_value(pruning).unwrap()]).await.unwrap();
    operator.readiness("200 OK").await;
    let mirror = t.here(MIRROR, "m").create(json!({"spec": {"targets": [t.away]}})).await;
    t.warned("m", "does not keep status conditions, observedGeneration").await;
    for passes in 2..5 {
        mirror.force_pass().await;
        operator.passes(passes).await;
    }
    assert_eq!(t.proxy.writes().iter().filter(|write| write.subresource == "status").count(), 1);
    assert_eq!(operator.process.stderr().matches("does not keep status").count(), 1);

    // With no version served, the Mirror still exists. Nothing may be taken for deleted.
    let mut unserved = good.clone();
    unserved[0].spec.versions[0].served = false;
    drop(operator);
    let operator = t.spawn("mirror", &["--orphan-grace=10ms"]).await;
    cluster.install(&unserved).await.unwrap();
    operator.logs("cannot get Mirror").await;
    assert!(t.copy("m").exists().await);
}

#[tokio::test]
async fn an_object_that_does_not_decode_is_named_and_keeps_its_dependents() {
    let t = World::new().await;
    let _operator = t.run_sweeping(t.copier()).await;
    let (widget, copy) = t.copied(WIDGET, "w").await;
    drop(_operator);

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Widget", root = "Strict", namespaced)]
    struct StrictSpec {
        targets: Vec<String>,
        name: Option<std::net::IpAddr>,
    }
    let script = Script::<Strict>::new(&t.journal).flow(|flow| {
        flow.many("copies", |strict| {
            strict.spec.targets.iter().map(|target| map_in(target, &strict.name_any())).collect()
        });
    });
    let _operator = t.run_sweeping(script).await;
    widget.set_spec(json!({"name": "not an address", "targets": []})).await;
    t.warned("w", "does not decode at spec.name").await;
    assert_eq!(condition(&widget.unready("spec.name").await, "Stalled")["status"], "True");
    t.copied(WIDGET, "other").await;
    t.swept(&copy.get().await).await;
    assert!(copy.exists().await);

    widget.delete().await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn no_value_of_a_secret_reaches_a_status_or_an_event() {
    const INPUT: NodeName<Secret> = NodeName::new("input");
    let t = World::new().await;
    let script = t.script().flow(|flow| {
        let input = flow.observe(INPUT, |_| Some(Key::named("input")));
        let leak = flow.one_with("label", async |_: &Script, _: &Widget, cx: &Cx| {
            let value = String::from_utf8(cx.live(INPUT)?.data.unwrap()["k"].0.clone())?;
            Ok(ConfigMap {
                metadata: ObjectMeta { labels: Some([("a".into(), value)].into()), ..Default::default() },
                ..Default::default()
            })
        });
        leak.after(input);
        flow.one("secret", manifest::<Secret>);
    });
    let _operator = t.run(script).await;
    t.here(SECRET, "input").create(json!({"stringData": {"k": "hunter2 is no label"}})).await;
    let secret = json!({"type": "kubernetes.io/dockerconfigjson", "metadata": {"labels": {"a": "hunter3!"}}, "stringData": {".dockerconfigjson": "hunter3!"}});
    let widget = t.widget("w", json!({"manifest": secret.to_string()})).await;
    let status = widget.unready("[secret]").await["status"].to_string();
    assert_has(&status, &["data[.dockerconfigjson]"]);
    t.warned("w", "[secret]").await;
    assert!(!status.contains("hunter") && !t.events("w").await.concat().contains("hunter"), "{status}");
}

#[tokio::test]
async fn a_mistake_in_the_declaration_fails_at_start_and_points_at_its_line() {
    let t = World::new().await;
    let failure = async |operator| t.refusal(operator).await;
    let line = line!() + 3;
    let twice = t.script().flow(|flow| {
        flow.one("same", map_named("a"));
        flow.one("same", map_named("b"));
    });
    assert_has(&failure(operator(twice)).await, &[&format!("bad_input.rs:{line}:"), "\"same\" is already declared"]);
    assert_has(&failure(operator(t.copier()).observer()).await, &["an observer cannot have dependents"]);
    assert_has(&failure(operator(t.script()).reconcile(t.script())).await, &["two reconcilers"]);
    let versions = t.script().flow(|flow| {
        ["a.io/v1", "a.io/v2"]
            .map(|at| Kind::namespaced(at, "A", "as"))
            .into_iter()
            .for_each(|kind| flow.former_kind(kind))
    });
    assert_has(&failure(operator(versions)).await, &["A at two API versions"]);
    assert_has(&failure(Operator::new("My Operator")).await, &["not a valid operator name"]);
}

//! `crds`, `graph`, `tree`, `plan`, `orphans` and `uninstall`.

use crate::support::*;

async fn run(t: &World<'_>, name: &str, arguments: &[&str], input: &str) -> Output {
    output(&mut t.command(name, arguments), input).await
}

#[tokio::test]
async fn crds_and_graph_need_no_cluster() {
    let offline = async |name, arguments: &[&str]| {
        output(std::process::Command::new(example(name)).args(arguments).env("KUBECONFIG", "/nowhere"), "")
            .await
            .success()
    };
    assert_has(
        &offline("mirror", &["crds"]).await,
        &["name: mirrors.examples.reconcilia.dev", "observedGeneration: -1"],
    );
    assert_eq!(offline("sidecar", &["crds"]).await, "");
    assert_has(
        &offline("webpage", &["graph"]).await,
        &["flowchart TD", "p0n1[\"pods<br>Deployment\"]", "p0n0 --> p0n1", "p0n1 -.-> p0n3"],
    );
    assert_has(&offline("webpage", &["graph", "--format=dot"]).await, &["digraph", "p0n2 -> p0n3 [style=dashed];"]);
}

#[tokio::test]
async fn tree_shows_dependents_across_namespaces_with_their_state() {
    let t = World::new().await;
    let _operator = t.spawn("mirror", &[]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    let expected = format!("Mirror {}/m  ready\n└─ copies (ConfigMap)\n   └─ ConfigMap {}/m  ready\n", t.home, t.away);
    assert_eq!(run(&t, "mirror", &["tree", "m", "-n", &t.home], "").await.success(), expected);
    let as_another = run(&t, "mirror", &["tree", "m", "-n", &t.home, "--instance=other"], "").await;
    assert_has(&as_another.err, &[&format!("give --instance {}", t.home)]);
    copy.set_finalizers(&["other.io/slow"]).await;
    mirror.delete().await;
    copy.terminating().await;
    assert_has(
        &run(&t, "mirror", &["tree", &format!("{}/m", t.home)], "").await.success(),
        &[&format!("{}/m  terminating", t.away)],
    );
    assert_has(&run(&t, "mirror", &["tree", "nothing"], "").await.failure(), &["found no Mirror default/nothing"]);
}

#[tokio::test]
async fn plan_shows_creations_diffs_and_deletions_and_changes_nothing() {
    let t = World::new().await;
    let (operator, third) = (t.spawn("mirror", &[]).await, t.namespace().await);
    let spec = json!({"targets": [t.away, third], "data": {"same": "a", "changed": "b", "dropped": "c"}});
    t.here(MIRROR, "m").create(json!({"spec": spec})).await.ready().await;
    drop(operator);
    let (writes, plan) = (t.proxy.writes().len(), async |input: &str| {
        run(&t, "mirror", &["plan", "-f", "-", "-n", &t.home], input).await
    });
    let mirror = |name: &str, spec: &Value| json!({"apiVersion": MIRROR.0, "kind": "Mirror", "metadata": {"name": name}, "spec": spec});
    assert_has(&plan(&mirror("m", &spec).to_string()).await.success(), &["no changes"]);

    let changed = mirror("m", &json!({"targets": [t.away], "data": {"same": "a", "changed": "x"}}));
    let list =
        json!({"kind": "List", "items": [changed, mirror("new", &json!({"targets": [t.home], "data": {"k": "v"}}))]});
    let shown = plan(&format!("\u{feff}kind: Service\r\napiVersion: v1\r\n---\r\n{list}\r\n")).await.success();
    let (change, delete) = (format!("~ change ConfigMap {}/m", t.away), format!("- delete ConfigMap {third}/m"));
    assert_has(
        &shown,
        &[
            &change,
            "-   changed: b",
            "+   changed: x",
            "-   dropped: c",
            &delete,
            &format!("+ create ConfigMap {}/new", t.home),
            "+   k: v",
        ],
    );

    let head = format!("apiVersion: {}\nkind: Mirror\nmetadata: {{name: x}}\nspec:\n  targets:\n  - a\n", MIRROR.0);
    assert_has(&plan(&format!("{head}  - [b]\n")).await.failure(), &["standard input:7:"]);
    assert_has(
        &plan(&format!("{head}  date: a\n")).await.failure(),
        &["standard input:7:", "unknown field \"spec.date\""],
    );
    assert_has(&plan(&head).await.out, &["! copies failed", "namespaces \"a\" not found"]);
    let huge = mirror("m", &json!({"data": {"k": "x".repeat(3 << 20)}})).to_string();
    assert_has(&plan(&huge).await.failure(), &["standard input:1: this Mirror is more than 3 MiB"]);
    assert_has(&plan("").await.failure(), &["holds no Mirror"]);
    assert_eq!(t.proxy.writes().len(), writes);
}

#[tokio::test]
async fn plan_sums_up_other_kinds_in_one_bounded_line() {
    let t = World::new().await;
    let object = |api_version: &str, kind: &str| json!({"apiVersion": api_version, "kind": kind});
    let mut objects = vec![object("v1", "ConfigMap"); 2000];
    objects.extend(vec![object("other.io/v1", "Mirror"); 3]);
    objects.extend(vec![object("v1", &"Long\n".repeat(1000)); 2]);
    objects.extend((0..100).map(|number| object("v1", &format!("Kind{number}"))));
    objects.push(
        json!({"apiVersion": MIRROR.0, "kind": "Mirror", "metadata": {"name": "m"}, "spec": {"targets": [t.away]}}),
    );
    for separator in ["\n", "\n---\n"] {
        let input = Vec::from_iter(objects.iter().map(Value::to_string)).join(separator);
        let Output { ok, out, err } = run(&t, "mirror", &["plan", "-f", "-", "-n", &t.home], &input).await;
        assert!(ok && err.lines().count() == 1 && err.len() < 400, "{err}");
        assert_has(&err, &["does not reconcile: 2000 ConfigMap, 3 Mirror.other.io, 2 Long", "and 93 of other kinds"]);
        assert_has(&out, &[&format!("+ create ConfigMap {}/m", t.away)]);
    }
}

#[tokio::test]
async fn orphans_lists_what_the_sweep_would_delete_and_deletes_it_when_told() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let ((mirror, orphan), (_, kept)) = (t.copied(MIRROR, "m").await, t.copied(MIRROR, "kept").await);
    drop(operator);
    mirror.wrench_out().await;
    let what = format!("ConfigMap {}/m: its owner Mirror {}/m does not exist\n", t.away, t.home);
    assert_eq!(run(&t, "mirror", &["orphans"], "").await.success(), format!("would delete {what}"));
    assert!(orphan.exists().await);
    assert_eq!(run(&t, "mirror", &["orphans", "--delete"], "").await.success(), format!("deleted {what}"));
    assert!(!orphan.exists().await && kept.exists().await);
}

#[tokio::test]
async fn uninstall_asks_first_refuses_beside_a_leader_and_can_be_run_again() {
    for fate in ["retain", "delete"] {
        let t = World::new().await;
        let operator = t.spawn("mirror", &["--leader-elect", "--lease-namespace", &t.home]).await;
        let pairs = [t.copied(MIRROR, "a").await, t.copied(MIRROR, "b").await];
        let uninstall = async |answer| run(&t, "mirror", &["uninstall", "--dependents", fate], answer).await;
        assert_has(&uninstall("y\n").await.failure(), &["holds the lease", "stop the operator first"]);
        operator.process.signal("TERM").unwrap();
        operator.process.exited().await.unwrap();

        let (writes, declined) = (t.accepted().len(), uninstall("n\n").await);
        assert_has(
            &declined.out,
            &[&format!("release Mirror {}/a", t.home), &format!("{fate} ConfigMap {}/a", t.away)],
        );
        assert!(!declined.ok && t.accepted().len() == writes);

        let refusal =
            t.proxy.inject(Fault::Refuse(500), |request| request.is("patch", "mirrors") && request.name == "b");
        assert_has(&uninstall("y\n").await.failure(), &["1 of 2 primaries are not released"]);
        drop(refusal);
        assert_has(&uninstall("y\n").await.success(), &["[1/1] Mirror", "released"]);
        for (mirror, copy) in pairs {
            assert_eq!(mirror.get().await["metadata"]["finalizers"], Value::Null);
            let marker = copy.find().await.and_then(|copy| find_marker(&copy));
            assert_eq!((copy.exists().await, marker), (fate == "retain", None));
        }
    }
}

/// A Widget of the fixture with its copy, and the copy of one that was deleted unseen.
struct Leftovers {
    widget: Obj,
    copy: Obj,
    orphan: Obj,
}

impl Leftovers {
    async fn state(&self) -> [Value; 3] {
        [self.widget.get().await, self.copy.get().await, self.orphan.get().await]
    }
}

/// What a stopped fixture has left for `t.home`, and for the namespace that is returned.
async fn leftovers(t: &World<'_>) -> (Leftovers, Leftovers, String) {
    let other = t.namespace().await;
    let operator =
        Binary::ready(t.fixture(&["run"]).env("FIXTURE_NAMESPACES", json!([[t.home, other]]).to_string())).await;
    let mut made = Vec::new();
    for (namespace, name) in [(&t.home, "in"), (&t.home, "in-lost"), (&other, "out"), (&other, "out-lost")] {
        let widget = t.at(WIDGET, namespace, name).create(json!({"spec": {"targets": [t.away]}})).await;
        widget.ready().await;
        made.push(widget);
    }
    drop(operator);
    let left = async |widget: &Obj, lost: &Obj| {
        lost.wrench_out().await;
        Leftovers { widget: widget.clone(), copy: t.copy(&widget.name), orphan: t.copy(&lost.name) }
    };
    (left(&made[0], &made[1]).await, left(&made[2], &made[3]).await, other)
}

/// Runs the fixture with a stream that yields `t.home` first, and then `other`.
async fn following(t: &World<'_>, other: &str, arguments: &[&str], input: &str) -> Output {
    output(t.fixture(arguments).env("FIXTURE_NAMESPACES", json!([[t.home], [other]]).to_string()), input).await
}

fn widget_file(t: &World, name: &str) -> String {
    let metadata = json!({"namespace": t.home, "name": name});
    json!({"apiVersion": WIDGET.0, "kind": "Widget", "metadata": metadata, "spec": {"targets": [t.away]}}).to_string()
}

#[tokio::test]
async fn orphans_keeps_to_the_first_set_of_followed_namespaces() {
    let t = World::new().await;
    let (inside, outside, other) = leftovers(&t).await;
    let before = outside.state().await;
    let what = format!("ConfigMap {}/in-lost: its owner Widget {}/in-lost does not exist\n", t.away, t.home);
    assert_eq!(following(&t, &other, &["orphans"], "").await.success(), format!("would delete {what}"));
    assert_eq!(following(&t, &other, &["orphans", "--delete"], "").await.success(), format!("deleted {what}"));
    assert!(!inside.orphan.exists().await && inside.copy.exists().await);
    assert_eq!(outside.state().await, before);
}

#[tokio::test]
async fn uninstall_keeps_to_the_first_set_of_followed_namespaces() {
    let t = World::new().await;
    let (inside, outside, other) = leftovers(&t).await;
    let before = outside.state().await;
    let shown = following(&t, &other, &["uninstall", "--dependents=delete", "--yes"], "").await.success();
    assert!(!shown.contains(&other), "{shown}");
    assert_eq!(outside.state().await, before);
    assert_eq!(inside.widget.get().await["metadata"]["finalizers"], Value::Null);
    assert!(!inside.orphan.exists().await && !inside.copy.exists().await);
}

#[tokio::test]
async fn plan_and_tree_keep_to_the_first_set_of_followed_namespaces() {
    let t = World::new().await;
    let (_, _, other) = leftovers(&t).await;
    let known = t.proxy.requests().len();
    assert_has(&following(&t, &other, &["plan", "-f", "-"], &widget_file(&t, "in")).await.success(), &["no changes"]);
    let shown = following(&t, &other, &["tree", "in", "-n", &t.home], "").await.success();
    assert_has(&shown, &[&format!("ConfigMap {}/in", t.away)]);
    let lists = t.proxy.requests().split_off(known).into_iter().filter(|request| request.is("list", "widgets"));
    assert_eq!(lists.map(|list| list.namespace).collect::<Vec<_>>(), [&*t.home; 2]);
    assert_has(&following(&t, &other, &["tree", "out", "-n", &other], "").await.failure(), &["found no Widget"]);
}

#[tokio::test]
async fn a_command_fails_when_the_followed_namespaces_end_without_a_set() {
    let t = World::new().await;
    leftovers(&t).await;
    let writes = t.proxy.writes().len();
    let tree = format!("tree {}/in", t.home);
    for arguments in ["orphans", "orphans --delete", "uninstall --dependents=delete --yes", "plan -f -", &tree] {
        let mut command = t.fixture(&arguments.split(' ').collect::<Vec<_>>());
        let ended = output(command.env("FIXTURE_NAMESPACES", "[]"), &widget_file(&t, "in")).await;
        assert_has(&ended.failure(), &["follow_namespaces"]);
    }
    assert_eq!(t.proxy.writes().len(), writes);
}

#[tokio::test]
async fn uninstall_hands_over_what_it_made_for_another_instances_primary() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    let (mirror, copy) = t.copied(MIRROR, "m").await;
    operator.process.signal("TERM").unwrap();
    operator.process.exited().await.unwrap();
    mirror.label("holder.reconcilia.dev/mirror", "other").await;
    run(&t, "mirror", &["uninstall", "--dependents=delete", "--yes"], "").await.success();
    assert_eq!(mirror.get().await["metadata"]["finalizers"], json!(["reconcilia.dev/mirror"]));
    assert_eq!(copy.get().await["metadata"]["labels"]["reconcilia.dev/managed-by"], "mirror.other");
}

//! Validation and defaulting, as an author writes them and `Cluster::run` serves them.

use k8s_openapi::api::apps::v1::Deployment;
use reconcilia::{Admission, Review, Verdict};

use crate::support::*;

fn manifest(kind: Type, name: &str, body: Value) -> String {
    with(object(kind, name, body), "/apiVersion", json!(kind.0)).to_string()
}

async fn serve(t: &World<'_>, admissions: impl IntoIterator<Item = Admission>) -> Running {
    let operator = admissions.into_iter().fold(operator(t.copier()), Operator::admission);
    t.cluster.run(operator, &t.home).await.unwrap()
}

#[tokio::test]
async fn a_validation_sees_the_request_and_refuses_by_field_or_warns() {
    let t = World::new().await;
    let journal = t.journal.clone();
    let validate = move |review: Review<Deployment>| {
        let (new, old) = (review.object.spec.replicas.unwrap(), review.old.and_then(|old| old.spec.replicas));
        journal.note(format!("{old:?} to {new} by {}, dry: {}", review.user.username.unwrap(), review.dry_run));
        let verdict = Verdict::allow().warn(format!("{new} is noted"));
        let verdict = if new > 2 {
            verdict.refuse("spec.replicas", "too many").refuse("spec.paused", "so is this")
        } else {
            verdict
        };
        std::future::ready(Ok(verdict))
    };
    let _operator = serve(&t, [Admission::validate(validate)]).await;
    let create = async |replicas, flags: &[&str]| {
        let arguments = [&["create", "-n", &t.home, "-f", "-"], flags].concat();
        t.kubectl(&arguments, &manifest(DEPLOYMENT, "d", workload(replicas))).await
    };
    assert_has(&create(3, &[]).await.failure(), &["3 is noted", "spec.replicas: too many", "spec.paused: so is this"]);
    assert_has(&create(2, &["--dry-run=server"]).await.err, &["Warning: 2 is noted"]);
    create(1, &[]).await.success();

    let scale =
        async |replicas: &str| t.kubectl(&["scale", "-n", &t.home, "deployment/d", "--replicas", replicas], "").await;
    assert_has(&scale("9").await.failure(), &["too many"]);
    scale("0").await.success();
    for asked in
        ["None to 2 by admin, dry: true", "None to 1 by admin, dry: false", "Some(1) to 0 by admin, dry: false"]
    {
        assert_eq!(t.journal.count(asked), 1, "{asked}");
    }
    t.at(DEPLOYMENT, &t.away, "elsewhere").create(workload(3)).await.delete().await;
}

/// A Deployment as a Rust type that knows next to nothing of it.
mod narrow {
    use crate::support::*;

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
    #[kube(group = "apps", version = "v1", kind = "Deployment", namespaced, schema = "disabled")]
    pub struct DeploymentSpec {
        pub paused: Option<bool>,
        pub template: Template,
    }

    #[derive(Clone, Debug, Deserialize, Serialize)]
    pub struct Template {
        pub spec: PodSpec,
    }

    #[derive(Clone, Debug, Deserialize, Serialize)]
    pub struct PodSpec {
        pub containers: Vec<Container>,
    }

    #[derive(Clone, Debug, Deserialize, Serialize)]
    pub struct Container {
        pub name: String,
        pub image: String,
    }
}

#[tokio::test]
async fn defaults_drop_no_field_that_the_type_does_not_know() {
    let t = World::new().await;
    let defaults = async |Review::<narrow::Deployment> { mut object, old, .. }| {
        if old.is_none() {
            object.spec.paused.get_or_insert(true);
            let containers = &mut object.spec.template.spec.containers;
            containers[0].image += ":pinned";
            containers.insert(0, narrow::Container { name: "sidecar".into(), image: "localhost/sidecar".into() });
        }
        Ok(object)
    };
    let _operator = serve(&t, [Admission::defaults(defaults)]).await;
    let body = with(workload(2), "/spec/template/spec/containers/0/args", json!(["kept"]));
    let spec = t.here(DEPLOYMENT, "d").create(body).await.get().await["spec"].take();
    let [sidecar, main] = [0, 1].map(|at| &spec["template"]["spec"]["containers"][at]);
    assert_eq!(json!([spec["paused"], spec["replicas"]]), json!([true, 2]));
    assert_eq!(json!([sidecar["name"], sidecar["args"]]), json!(["sidecar", null]));
    assert_eq!(json!([main["image"], main["args"]]), json!(["localhost/none:pinned", ["kept"]]));
}

#[tokio::test]
async fn an_error_a_panic_or_a_timeout_refuses_its_request_and_nothing_else() {
    let t = World::new().await;
    let journal = t.journal.clone();
    let validate = move |review: Review<Secret>| {
        let journal = journal.clone();
        async move {
            match &*review.object.name_any() {
                "fails" => anyhow::bail!("no luck"),
                "panics" => panic!("out of order"),
                "hangs" => std::future::pending().await,
                "blocks" => {
                    while journal.is("blocking") {
                        std::thread::sleep(MS)
                    }
                }
                _ => {}
            }
            Ok(Verdict::allow())
        }
    };
    let _operator = serve(&t, [Admission::validate(validate).timeout(MS * 2000).fail_open()]).await;
    t.journal.set("blocking", true);
    let late = "did not answer within 2s";
    let refused =
        async |(name, why)| assert_has(&t.here(SECRET, name).try_apply("a", json!({})).await.unwrap_err(), &[why]);
    let cases = [("fails", "no luck"), ("panics", "out of order"), ("hangs", late), ("blocks", late)];
    futures::future::join_all(cases.map(refused)).await;
    t.here(SECRET, "fine").create(json!({})).await;
    t.flush().await;
    t.journal.set("blocking", false);
}

#[tokio::test]
async fn a_dead_webhook_blocks_an_edit_but_no_deletion_finalizer_status_or_pod_of_the_operators() {
    let t = World::new().await;
    let admissions = [
        Admission::validate(async |_: Review<Widget>| Ok(Verdict::allow())),
        Admission::defaults(async |review: Review<Widget>| Ok(review.object)),
        Admission::validate(async |_: Review<Pod>| Ok(Verdict::allow())).ignore_metadata(),
    ];
    let operator = serve(&t, admissions).await;
    let ((widget, copy), pod) = (t.copied(WIDGET, "w").await, t.here(POD, "p").create(pod_template()).await);
    widget.set_finalizers(&[FINALIZER, "example.com/hold"]).await;
    operator.kill().await;

    let is_blocked = |answer: Result<Value, String>| assert_has(&answer.unwrap_err(), &["failed calling webhook"]);
    is_blocked(t.here(POD, "other").try_apply("a", pod_template()).await);
    is_blocked(widget.try_patch(json!({"metadata": {"labels": {"a": "b"}}})).await);
    pod.label("a", "b").await;
    widget.set_status(json!({"note": "written"})).await;
    let name = widget.get().await["metadata"]["finalizers"][0].as_str().unwrap().replace("reconcilia.dev/", "");
    let labels = json!({"app.kubernetes.io/name": name, "app.kubernetes.io/instance": t.home});
    let own = t.here(POD, "own").create(with(pod_template(), "/metadata/labels", labels.clone())).await;
    let edit = json!({"metadata": {"labels": labels}, "spec": {"activeDeadlineSeconds": 9}});
    own.patch(edit.clone()).await;
    is_blocked(pod.try_patch(edit).await);
    pod.delete().await;

    widget.delete().await;
    for spec in [json!({"count": 1}), json!({"data": null}), Value::Null] {
        is_blocked(widget.try_patch(json!({"metadata": {"finalizers": [FINALIZER]}, "spec": spec})).await);
    }
    widget.patch(json!({"metadata": {"finalizers": [FINALIZER], "labels": {"a": "b"}}})).await;
    let _without_webhooks = t.run(t.copier()).await;
    widget.gone().await;
    assert!(!copy.exists().await);
}

#[tokio::test]
async fn an_operator_without_webhooks_has_no_flag_for_them() {
    let mirror =
        async |arguments: &[&str]| output(std::process::Command::new(example("mirror")).args(arguments), "").await;
    for command in ["run", "crds", "manifests"] {
        let help = mirror(&[command, "--help"]).await.success();
        assert!(!help.contains("webhook") && !help.contains("migrat") && !help.contains("converts"), "{help}");
    }
    assert_has(&mirror(&["run", "--webhook-url=https://a"]).await.failure(), &["this operator has no webhooks"]);
    let manifests = mirror(&["manifests", "--image=i", "--namespace=n"]).await.success().to_lowercase();
    assert!(["webhook", "9443", "secrets", "customresourcedefinitions"].iter().all(|word| !manifests.contains(word)));
}

#[test]
fn a_mistake_in_the_declaration_is_named() {
    let allow = || Admission::validate(async |_: Review<Pod>| Ok(Verdict::allow()));
    let named = |name| Operator::new(name).admission(allow());
    for (operator, why) in [
        (named("a").admission(allow()), "Pod has two functions to validate"),
        (Operator::new("a").admission(allow().timeout(MS * 29_000)), "between 1ms and 28s"),
        (named("a").observer(), "an observer"),
        (named("1a"), "starts with a letter"),
        (named("a").stored::<Widget>(), "has no version v1; declare it"),
    ] {
        assert_has(&operator.manifests("i", "n", &Options::default()).unwrap_err().to_string(), &[why]);
    }
}

//! `crds --check` and `crds --reference`.

use std::process::Command;

use crate::support::*;

async fn crds(t: &World<'_>, release: &str, flags: &[&str], input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_releases"));
    output(command.arg("crds").args(flags).env("RELEASE", release).env("KUBECONFIG", t.cluster.kubeconfig()), input)
        .await
}

#[tokio::test]
async fn the_check_knows_what_the_cluster_has_stored_and_takes_its_defaults_for_no_change() {
    let cluster = bare_cluster().await;
    let t = World::in_cluster(&cluster).await;
    let apply = async |crds: String| t.kubectl(&["apply", "--server-side", "-f", "-"], &crds).await.success();
    assert_eq!(crds(&t, "1", &["--check"], "").await.success(), format!("{POOLS} is new\n"));
    for release in ["1", "2", "3"] {
        crds(&t, release, &["--check"], "").await.success();
        apply(crds(&t, release, &[], "").await.success()).await;
        assert_eq!(crds(&t, release, &["--check"], "").await.success(), format!("{POOLS} is compatible\n"));
    }
    let refusal = crds(&t, "4", &["--check"], "").await.failure();
    assert_has(&refusal, &[&format!("{POOLS}: v1alpha1: the version is removed, and objects may be stored at it")]);

    apply(json!(tools::crds(&example("webpage")).unwrap()[0]).to_string().replace("webpages", "pages")).await;
    let renamed =
        output(Command::new(example("webpage")).args(["crds", "--check"]).env("KUBECONFIG", cluster.kubeconfig()), "")
            .await;
    assert_has(&renamed.failure(), &["the plural changes from pages to webpages"]);

    for name in ["mirror", "postgres-schema", "valkey", "addon"] {
        let mut command = Command::new(example(name));
        apply(output(command.arg("crds").env("KUBECONFIG", cluster.kubeconfig()), "").await.success()).await;
        assert_has(&output(command.arg("--check"), "").await.success(), &["is compatible"]);
    }
}

#[tokio::test]
async fn the_check_names_each_field_of_a_file_and_refuses_a_file_without_the_crds() {
    let t = World::new().await;
    let against = async |text: &str| {
        output(Command::new(example("mirror")).args(["crds", "--against=-"]).env("KUBECONFIG", "/nowhere"), text).await
    };
    let manifests = output(&mut t.command("mirror", &["manifests", "--image=none", "--namespace=a"]), "").await;
    assert_has(&against(&manifests.success()).await.success(), &["is compatible"]);

    let mut old = json!(tools::crds(&example("mirror")).unwrap()[0]);
    old["spec"]["scope"] = json!("Cluster");
    let spec = &mut old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    (spec["required"], spec["properties"]["colour"]) = (json!([]), json!({"type": "string"}));
    spec["properties"]["targets"]["items"] = json!({"x-kubernetes-int-or-string": true});
    let expected = [
        "the scope changes from Cluster to Namespaced",
        "v1: spec.colour is removed",
        "v1: spec.targets is now required",
        "v1: spec.targets[] changes its type from integer or string to string",
    ];
    assert_has(&against(&old.to_string()).await.failure(), &expected);

    assert_has(&against("").await.failure(), &["has none of this operator's CRDs"]);
    old["spec"]["versions"] = json!("v1");
    assert_has(&against(&old.to_string()).await.failure(), &["standard input:1: this CRD has no version"]);
}

#[tokio::test]
async fn the_reference_has_every_served_version_and_the_runtimes_status() {
    let page = crds(&World::new().await, "2", &["--reference"], "").await.success();
    let headings = ["## Pool (releases.reconcilia.dev/v1)", "## Pool (releases.reconcilia.dev/v1alpha1)"];
    assert!(headings.map(|heading| page.find(heading).unwrap()).is_sorted(), "{page}");
    assert_has(&page, &["| `spec.size` | integer | yes | Minimum `0`. |", "| `status.conditions[].reason` | string |"]);
}

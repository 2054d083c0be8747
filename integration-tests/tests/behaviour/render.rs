//! Desired objects with no cluster: `Fixtures`, and the command `render`.

use std::process::Command;

use reconcilia::{Fixtures, NodeState};

use crate::support::*;

async fn render(name: &str, input: &str) -> Output {
    let mut command = Command::new(example(name));
    output(command.args(["render", "-f", "-"]).env("KUBECONFIG", "/nonexistent"), input).await
}

fn names(output: &str) -> Vec<String> {
    let name = |it: &Value| format!("{} {}/{}", it["kind"], it["metadata"]["namespace"], it["metadata"]["name"]);
    serde_saphyr::from_multiple::<Value>(output).unwrap().iter().map(|it| name(it).replace('"', "")).collect()
}

fn primary(kind: &str, spec: &str) -> String {
    format!("apiVersion: examples.reconcilia.dev/v1\nkind: {kind}\nmetadata: {{name: a}}\nspec:\n  {spec}\n---\n")
}

#[tokio::test]
async fn render_prints_the_objects_of_every_primary_alike_each_time() {
    let pages = primary("WebPage", "html: x")
        + &primary("WebPage", "{html: x, exposed: true}").replace("a}", "b, namespace: team}");
    let printed = render("webpage", &(pages + "kind: Kustomization\napiVersion: a/v1")).await.success();
    let first = ["ConfigMap", "Deployment", "Service"].map(|kind| format!("{kind} default/a"));
    let second = ["ConfigMap", "Deployment", "Service", "Ingress"].map(|kind| format!("{kind} team/b"));
    assert_eq!(names(&printed), [&first[..], &second].concat());

    let valkey = primary("Valkey", "{image: valkey, storage: 1Gi}");
    let printed = render("valkey", &valkey).await.success();
    assert_eq!(
        names(&printed),
        ["Secret default/a", "Secret default/a.admin", "Service default/a", "StatefulSet default/a"]
    );
    assert_eq!(render("valkey", &valkey).await.success(), printed);
}

#[tokio::test]
async fn render_names_what_is_wrong_and_prints_the_rest() {
    let rendered = render("mirror", &primary("Mirror", "targets: [x, x, Not_A_Name]")).await;
    assert_eq!(names(&rendered.out), ["ConfigMap x/a"]);
    assert_has(&rendered.failure(), &["Mirror default/a: ", "Not_A_Name"]);
    for (input, cause) in [
        (primary("WebPage", "{html: x, replica: 2}"), r#"unknown field "spec.replica""#),
        (primary("WebPage", "{html: x, replicas: many}"), "spec.replicas"),
        (primary("WebPage", "html: x").replace("/v1", "/v2"), "reads examples.reconcilia.dev/v1"),
        (primary("Other", "html: x"), "holds no WebPage"),
    ] {
        assert_has(&render("webpage", &input).await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn fixtures_stand_for_what_nodes_read_and_a_request_fails() {
    const SOURCE: NodeName<ConfigMap> = NodeName::new("source");
    const NAME: NodeName<String> = NodeName::new("name");
    let script = || {
        Script::new(&Journal::default()).flow(|flow| {
            let (source, name) =
                (flow.observe(SOURCE, |_| Key::named("source")), flow.hold(NAME, |_| "new".to_owned()));
            name.until(source);
            let copy = async |_: &Script, widget: &Widget, cx: &Cx| {
                if widget.spec.flag {
                    cx.client().apiserver_version().await?;
                }
                Ok(ConfigMap { metadata: meta("away", &cx.live(NAME)?), ..cx.live(SOURCE)? })
            };
            flow.one_with("copy", copy).after(source).after(name);
        })
    };
    let (mut widget, given) =
        (Widget::new("w", WidgetSpec::default()), || Fixtures::new().object(&map_in("default", "source")));
    let waiting = Fixtures::new().render(script(), &widget).await.unwrap();
    assert_eq!(waiting.report().node("copy"), Some(&NodeState::Waiting("comes after source".into())));
    let copy: ConfigMap = given().render(script(), &widget).await.unwrap().get("new").unwrap();
    assert_eq!(copy.data.unwrap()["k"], "v");
    given().state(NAME, "old").render(script(), &widget).await.unwrap().get::<ConfigMap>("old").unwrap();
    widget.spec.flag = true;
    assert_has(&given().render(script(), &widget).await.err().unwrap().to_string(), &["copy", "there is no cluster"]);
}

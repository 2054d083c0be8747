//! A kind with two versions loses nothing, however it is written.

use reconcilia::Conversion;
use reconcilia_test::check_round_trips;

use crate::support::*;

const OLD: Type = ("tests.reconcilia.dev/v1alpha1", "Gateway", "gateways");
const NEW: Type = ("tests.reconcilia.dev/v1", "Gateway", "gateways");
const KEPT: &str = "conversion.reconcilia.dev/forged";

mod v1alpha1 {
    use crate::support::*;

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "tests.reconcilia.dev", version = "v1alpha1", kind = "Gateway", namespaced)]
    pub struct GatewaySpec {
        size: u8,
        minutes: Option<u16>,
        ports: Option<Vec<Port>>,
        legacy: Option<String>,
    }

    #[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
    struct Port {
        name: String,
        number: u16,
    }
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Gateway", namespaced)]
struct GatewaySpec {
    replicas: u8,
    seconds: Option<u32>,
    ports: Option<Vec<Port>>,
    tier: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct Port {
    name: String,
    port: u16,
    tls: Option<bool>,
}

struct Gateways;

impl Reconciler for Gateways {
    type Primary = Gateway;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.one("spec", |it| ConfigMap {
            data: Some([("replicas".into(), it.spec.replicas.to_string())].into()),
            ..ConfigMap::default()
        });
    }
}

fn renames() -> Conversion {
    let conversion = Conversion::between::<v1alpha1::Gateway, Gateway>().rename("/spec/size", "/spec/replicas");
    conversion.rename("/spec/ports/*/number", "/spec/ports/*/port")
}

fn with_times(down: fn(u32) -> Option<u16>) -> Conversion {
    renames().field("/spec/minutes", "/spec/seconds", |minutes: u16| Some(u32::from(minutes) * 60), down)
}

fn gateways(conversion: Conversion) -> Operator {
    Operator::new("gateways").conversion(conversion).reconcile(Gateways)
}

fn sound() -> Operator {
    gateways(with_times(|seconds| (seconds / 60).try_into().ok()))
}

#[tokio::test]
async fn a_patch_and_a_replace_through_the_old_version_keep_what_it_cannot_hold() {
    let t = World::new().await;
    let _operator = t.cluster.run(sound(), &t.home).await.unwrap();
    let ports = json!([{"name": "a", "port": 1, "tls": true}, {"name": "b", "port": 2}]);
    let spec = json!({"replicas": 1, "seconds": 90, "tier": "gold", "ports": ports});
    let (new, old) = (t.here(NEW, "g").create(json!({"spec": spec})).await, t.here(OLD, "g"));
    new.ready().await;
    let ports = json!([{"name": "a", "number": 1}, {"name": "b", "number": 2}]);
    assert_eq!(old.ready().await["spec"], json!({"size": 1, "minutes": 1, "ports": ports}));

    old.set_spec(json!({"size": 2, "legacy": "x", "ports": [{"name": "b", "number": 2}, {"name": "a", "number": 3}]}))
        .await;
    let ports = json!([{"name": "b", "port": 2}, {"name": "a", "port": 3, "tls": true}]);
    assert_eq!(new.get().await["spec"], json!({"replicas": 2, "seconds": 90, "tier": "gold", "ports": ports}));
    t.here(CONFIG_MAP, "g").has("/data/replicas", json!("2")).await;
    new.edit("replacer", |it| it["metadata"]["annotations"] = json!({})).await;
    assert_eq!(old.get().await["spec"]["legacy"], "x");

    // This is what `kubectl replace` sends, from a file that has never had the annotations.
    old.edit("replacer", |it| {
        (it["metadata"]["annotations"], it["spec"]) = (json!({}), json!({"size": 3, "minutes": 1}))
    })
    .await;
    old.annotate(KEPT, r#"{"version": "v1", "was": {"spec": {"tier": "forged"}}, "became": {"spec": {}}}"#).await;
    old.set_status(json!({"observedGeneration": 0})).await;
    let stored = new.get().await;
    assert_eq!(stored["spec"], json!({"replicas": 3, "seconds": 90, "tier": "gold"}));
    assert!(!stored["metadata"]["annotations"].to_string().contains("conversion."));
}

#[test]
fn fields_are_kept_and_unchecked_labels_lead_nowhere_whatever_the_selector() {
    let mut options = reconcilia::Options::default();
    options.selector = "team=a".into();
    let check = async |_: reconcilia::Review<Gateway>| Ok(reconcilia::Verdict::allow());
    let selectors = |admission| {
        let manifests = sound().admission(admission).manifests("image", "operators", &options).unwrap();
        let webhooks = manifests.iter().filter_map(|it| it["webhooks"].as_array()).flatten();
        Vec::from_iter(webhooks.map(|it| it["objectSelector"].is_object()))
    };
    assert_eq!(selectors(reconcilia::Admission::validate(check)), [false, true]);
    assert_eq!(selectors(reconcilia::Admission::validate(check).ignore_metadata()), [false, false]);
}

#[tokio::test]
async fn managers_of_two_versions_apply_side_by_side() {
    let t = World::new().await;
    let _operator = t.cluster.run(sound(), &t.home).await.unwrap();
    let (new, old) = (t.here(NEW, "g"), t.here(OLD, "g"));
    let annotated = json!({"metadata": {"annotations": {"a": "b"}}, "spec": {"size": 1, "minutes": 2, "legacy": "x"}});
    old.try_apply("old", annotated).await.unwrap();
    new.try_apply("new", json!({"spec": {"tier": "gold"}})).await.unwrap();
    assert_has(&new.try_apply("new", json!({"spec": {"replicas": 5}})).await.unwrap_err(), &["conflict", ".spec.size"]);
    old.try_apply("old", json!({"spec": {"size": 2}})).await.unwrap();
    assert_eq!(new.get().await["spec"], json!({"replicas": 2, "tier": "gold"}));
    assert_eq!(old.get().await["spec"], json!({"size": 2}));
    new.try_apply("new", json!({"spec": {"seconds": 1}})).await.unwrap();
    assert_eq!(new.get().await["spec"], json!({"replicas": 2, "seconds": 1}));
}

#[test]
fn the_check_of_round_trips_passes_a_sound_conversion_and_names_each_kind_of_fault() {
    check_round_trips(&sound(), &["/spec/legacy"]).unwrap();
    let unguarded = |object: &mut Value| assert!(object["spec"]["replicas"].is_number(), "no size");
    for (conversion, why) in [
        (renames(), "/spec/minutes never arrives"),
        (with_times(|seconds| (seconds / 6).try_into().ok()), "the two directions disagree"),
        (Conversion::between::<v1alpha1::Gateway, Gateway>(), "which is required"),
        (renames().object(unguarded, |_| {}), "panicked: no size"),
        (renames().rename("spec", "/spec"), "no JSON pointer"),
    ] {
        assert_has(&format!("{:#}", check_round_trips(&gateways(conversion), &["/spec/legacy"]).unwrap_err()), &[why]);
    }
}

#[tokio::test]
async fn render_reads_an_older_version() {
    let render = async |spec: &str| {
        let file = format!(
            "{{apiVersion: examples.reconcilia.dev/v1alpha1, kind: Valkey, metadata: {{name: db}}, spec: {spec}}}"
        );
        output(std::process::Command::new(example("valkey")).args(["render", "-f", "-"]), &format!("---\n{file}")).await
    };
    assert_has(&render("{image: a, size: 7}").await.success(), &["replicas: 7"]);
    assert_has(
        &render("{image: a, sise: 7}").await.failure(),
        &["standard input:2", "spec.sise does not fit v1alpha1"],
    );
}

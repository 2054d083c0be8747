use kube::core::crd::merge_crds;

use super::*;
use crate::conversion::{KEPT, moved_entries};

macro_rules! version {
    ($module:ident, $name:literal, { $($fields:tt)* }) => {
        mod $module {
            use crate::prelude::*;

            #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
            #[kube(group = "a.dev", version = $name, kind = "Db", namespaced)]
            pub struct DbSpec { $($fields)* }
        }
    };
}

version!(v1, "v1", { size: u8, #[serde(default)] minutes: u8, disk: Option<String>, legacy: Option<bool> });
version!(v2, "v2", { replicas: u8, seconds: u32, disk: Option<std::collections::BTreeMap<String, String>> });
version!(v3, "v3", { members: u8, seconds: u32, tls: Option<bool> });

fn conversions() -> [Conversion; 2] {
    let first = Conversion::between::<v1::Db, v2::Db>()
        .rename("/spec/size", "/spec/replicas")
        .rename("/spec/disk", "/spec/disk/size")
        .field(
            "/spec/minutes",
            "/spec/seconds",
            |it: u8| Some(u32::from(it) * 60),
            |it: u32| (it / 60).try_into().ok(),
        );
    [first, Conversion::between::<v2::Db, v3::Db>().rename("/spec/replicas", "/spec/members")]
}

fn converter_of(conversions: &[Conversion]) -> anyhow::Result<Converter> {
    use kube::CustomResourceExt;
    Converter::new(&merge_crds(vec![v1::Db::crd(), v2::Db::crd(), v3::Db::crd()], "v2")?, conversions)
}

fn db(version: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("a.dev/{version}"), "kind": "Db", "metadata": {"name": "db"}, "spec": spec})
}

fn to(version: &str, object: &Value) -> Value {
    converter_of(&conversions()).unwrap().convert(object.clone(), &format!("a.dev/{version}")).unwrap()
}

#[test]
fn what_both_versions_hold_needs_no_annotation() {
    let old = db("v1", json!({"size": 3, "minutes": 2, "disk": "1Gi"}));
    let new = db("v2", json!({"replicas": 3, "seconds": 120, "disk": {"size": "1Gi"}}));
    assert_eq!((to("v2", &old), to("v1", &new)), (new, old));
}

#[test]
fn an_edit_through_a_distant_version_changes_only_what_it_touches() {
    let newest = db("v3", json!({"members": 3, "seconds": 90, "tls": true}));
    let mut oldest = to("v1", &newest);
    assert_eq!(oldest["spec"], json!({"size": 3, "minutes": 1}));
    assert_eq!(to("v3", &oldest), newest);
    (oldest["spec"]["size"], oldest["spec"]["legacy"]) = (json!(5), json!(true));
    let edited = to("v3", &oldest);
    assert_eq!(edited["spec"], json!({"members": 5, "seconds": 90, "tls": true}));
    assert_eq!(to("v1", &edited), oldest);
    oldest["spec"]["minutes"] = json!(2);
    assert_eq!(to("v3", &oldest)["spec"]["seconds"], 120);
}

#[test]
fn a_value_that_the_other_version_cannot_hold_shows_as_the_default_or_not_at_all() {
    let new = db("v2", json!({"replicas": 1, "seconds": 1_000_000, "disk": {"class": "fast"}}));
    let old = to("v1", &new);
    assert_eq!(old["spec"], json!({"size": 1, "minutes": 0}));
    assert_eq!(to("v2", &old), new);
}

#[test]
fn removing_a_field_leaves_the_others_in_the_map_that_it_moved_into() {
    let mut old = to("v1", &db("v2", json!({"replicas": 1, "seconds": 60, "disk": {"size": "1Gi", "class": "fast"}})));
    remove_at(&mut old, "/spec/disk");
    assert_eq!(to("v2", &old), db("v2", json!({"replicas": 1, "seconds": 60, "disk": {"class": "fast"}})));
}

#[test]
fn a_map_goes_with_a_field_that_it_requires_also_in_a_list() {
    let map = |required: &[&str]| json!({"type": "object", "required": required, "additionalProperties": true});
    let item = json!({"properties": {"name": {}, "limits": map(&[]), "disk": map(&["size"])}});
    let steps = Conversion::between::<v1::Db, v2::Db>()
        .rename("/spec/*/memory", "/spec/*/limits/memory")
        .rename("/spec/*/size", "/spec/*/disk/size");
    let mut converter = converter_of(&[steps, conversions()[1].clone()]).unwrap();
    converter.schemas.insert(
        "v1".into(),
        json!({"properties": {"spec": {"items": {"properties": {"name": {}, "memory": {}, "size": {}}}}}}),
    );
    converter.schemas.insert("v2".into(), json!({"properties": {"spec": {"items": item}}}));

    let new = db("v2", json!([{"name": "a", "limits": {"memory": 1, "cpu": 2}, "disk": {"size": 3, "class": "fast"}}]));
    let mut old = converter.convert(new, "a.dev/v1").unwrap();
    assert_eq!(old["spec"], json!([{"name": "a", "memory": 1, "size": 3}]));
    old["spec"] = json!([{"name": "a"}]);
    assert_eq!(converter.convert(old, "a.dev/v2").unwrap()["spec"], json!([{"name": "a", "limits": {"cpu": 2}}]));
}

#[test]
fn a_partial_object_gains_no_field() {
    let partial = json!({"apiVersion": "a.dev/v1", "kind": "Db", "spec": {"size": 1}});
    assert_eq!(
        to("v3", &partial),
        json!({"apiVersion": "a.dev/v3", "kind": "Db", "metadata": {}, "spec": {"members": 1}})
    );
}

/// Clusters hold these annotations. They must read the same in every release.
#[test]
fn the_annotations_are_read_and_written_as_documented() {
    let new = db("v2", json!({"replicas": 1, "seconds": 90, "disk": {"class": "fast", "zone": "a"}}));
    let kept = |was: Value, became: Value| json!({"version": "v2", "was": {"spec": was}, "became": {"spec": became}});
    let all = [
        kept(json!({"seconds": 90}), json!({"seconds": 60})),
        kept(json!({"disk": {"class": "fast"}}), json!({})),
        kept(json!({"disk": {"zone": "a"}}), json!({})),
    ];
    let mut old = db("v1", json!({"size": 1, "minutes": 1}));
    old["metadata"]["annotations"] =
        all.iter().zip(1..).map(|(it, name)| (format!("{KEPT}{name}"), it.to_string())).collect();
    assert_eq!(to("v2", &old), new);
    let written = to("v1", &new)["metadata"]["annotations"].as_object().unwrap().clone();
    assert!(written.len() == 3 && written.values().all(|it| all.contains(&it.as_str().unwrap().parse().unwrap())));
}

#[test]
fn many_fields_share_one_annotation() {
    let disk = Value::from_iter((0..200).map(|number| (number.to_string(), "a")));
    let new = db("v2", json!({"replicas": 1, "seconds": 60, "disk": disk}));
    let old = to("v1", &new);
    assert_eq!((old["metadata"]["annotations"].as_object().unwrap().len(), to("v2", &old)), (1, new));
}

#[test]
fn a_forged_annotation_does_not_grow_and_one_for_no_version_goes() {
    let was = json!({"a".repeat(100_000): Value::from_iter((0..50).map(|number| (number.to_string(), 1)))});
    let annotations_after = |version: &str| {
        let mut old = db("v1", json!({"size": 1}));
        let text = json!({"version": version, "was": was, "became": {}}).to_string();
        old["metadata"]["annotations"] = json!({format!("{KEPT}a"): text});
        to("v2", &old)["metadata"]["annotations"].take()
    };
    assert!((100_000..102_000).contains(&annotations_after("v3").to_string().len()));
    assert_eq!(annotations_after("v0"), Value::Null);
}

#[test]
fn a_damaged_or_forged_annotation_fails_nothing_and_breaks_no_type() {
    let forged = r#"{"version":"v2","was":{"spec":{"disk":7,"other":1}},"became":{"spec":{}}}"#;
    for text in ["[", r#"{"version":7}"#, r#"{"version":"v2","was":7,"became":{"spec":{"replicas":1}}}"#, forged] {
        let mut old = db("v1", json!({"size": 1}));
        old["metadata"]["annotations"] = json!({format!("{KEPT}a"): text});
        assert_eq!(to("v2", &old), db("v2", json!({"replicas": 1})), "{text}");
    }
}

#[test]
fn each_version_must_be_reached_in_one_way() {
    let [first, second] = conversions();
    let error = |conversions: &[Conversion]| converter_of(conversions).err().unwrap().to_string();
    assert_eq!(error(std::slice::from_ref(&first)), "no conversion takes Db from v2 to v3; add one");
    let circle = [first, second, Conversion::between::<v1::Db, v3::Db>()];
    assert_eq!(error(&circle), "Db can already get from v1 to v3; keep one way");
}

#[test]
fn a_pointer_must_name_a_field_of_the_content() {
    for (old, new) in
        [("spec.size", "/a"), ("/a", "/metadata/name"), ("/a/*", "/a/*"), ("/a/*/b", "/c/*/b"), ("/", "/a")]
    {
        assert_eq!(Conversion::between::<v1::Db, v2::Db>().rename(old, new).mistakes.len(), 1, "{old} {new}");
    }
}

#[test]
fn a_managers_claims_follow_the_fields_and_join_those_that_it_has() {
    let entry = |manager: &str, version: &str, field: &str| {
        let fields = json!({"f:spec": {format!("f:{field}"): {}}});
        json!({"manager": manager, "operation": "Update", "apiVersion": format!("a.dev/{version}"), "fieldsV1": fields})
    };
    let entries = [entry("a", "v1", "size"), entry("b", "v0", "tls"), entry("a", "v3", "tls")];
    let converter = converter_of(&conversions()).unwrap();
    let mut joined = entry("a", "v3", "members");
    joined["fieldsV1"]["f:spec"]["f:tls"] = json!({});
    let moved = moved_entries(&converter, &entries, "a.dev/v3", |version| version != "a.dev/v3");
    assert_eq!(moved, Some(vec![joined, entry("b", "v3", "tls")]));
    assert_eq!(moved_entries(&converter, &entries, "a.dev/v3", |_| false), None);
}

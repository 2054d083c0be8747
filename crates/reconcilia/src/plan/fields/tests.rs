use super::*;

fn live(mut content: Value, sets: &[(&str, &str, Value)]) -> Value {
    let entry = |(manager, operation, set): &(&str, &str, Value)| json!({"manager": manager, "operation": operation, "apiVersion": "v1", "fieldsV1": set});
    content["metadata"] = json!({"managedFields": sets.iter().map(entry).collect::<Vec<_>>()});
    content
}

fn missing(live: &Value, desired: Value) -> Vec<String> {
    Fields::of(live, vec!["us".into()], "v1").missing(&desired)
}

#[test]
fn a_map_whose_only_key_was_taken_is_not_mistaken_for_an_atomic_one() {
    let (desired, ours) = (json!({"data": {"a": "1"}}), ("us", "Update", json!({"f:data": {}})));
    let taken = live(json!({"data": {"a": "2"}}), &[ours.clone(), ("them", "Update", json!({"f:data": {"f:a": {}}}))]);
    assert_eq!(missing(&taken, desired.clone()), ["/data"]);
    assert_eq!(missing(&live(json!({}), std::slice::from_ref(&ours)), desired.clone()), ["/data"]);
    assert!(missing(&live(desired.clone(), &[ours]), desired).is_empty());
}

#[test]
fn items_are_found_by_their_keys_with_defaults_left_out() {
    let (tcp, udp) = (r#"k:{"port":53,"protocol":"TCP"}"#, r#"k:{"port":53,"protocol":"UDP"}"#);
    let held = json!({".": {}, "f:port": {}, "f:protocol": {}});
    let desired = json!({"ports": [{"port": 53}, {"port": 53, "protocol": "UDP"}]});
    let both = live(json!({}), &[("us", "Apply", json!({"f:ports": {tcp: held, udp: held}}))]);
    assert!(missing(&both, desired.clone()).is_empty());
    let one = live(json!({}), &[("us", "Apply", json!({"f:ports": {udp: held}}))]);
    assert_eq!(missing(&one, desired), ["/ports/0"]);
}

#[test]
fn a_handover_frees_only_the_fields_that_we_drop() {
    let theirs = ("maker", "Update", json!({"f:data": {".": {}, "f:a": {}, "f:b": {}, "f:theirs": {}}}));
    let content = json!({"data": {"a": "1", "b": "2", "theirs": "3"}});
    let live = live(content, &[theirs, ("us", "Apply", json!({"f:data": {"f:a": {}, "f:b": {}}}))]);
    let fields = Fields::of(&live, vec!["us".into()], "v1");
    let handover = |desired: Value| {
        let dropped = undesired(&fields.held(), &desired);
        fields.handover(&Surplus { dropped, seized: json!({}), admitted: json!({}) }, "v1", "hash")
    };
    assert_eq!(handover(json!({"data": {"a": "1", "b": "9"}})), None);
    let entries = handover(json!({"data": {"a": "1"}})).unwrap();
    assert_eq!(entries[0]["fieldsV1"], json!({"f:data": {".": {}, "f:a": {}, "f:theirs": {}}}));
    assert_eq!(fields.pruned(&json!({"data": {"a": "1"}}))["data"], json!({"a": "1", "theirs": "3"}));
}

#[test]
fn our_items_out_of_order_are_drift_and_a_strangers_between_them_is_none() {
    let held = json!({"f:env": {r#"k:{"name":"a"}"#: {"f:name": {}}, r#"k:{"name":"b"}"#: {"f:name": {}}}});
    let env = |names: &[&str]| json!({"env": Vec::from_iter(names.iter().map(|name| json!({"name": name})))});
    let missing_in = |names: &[&str]| missing(&live(env(names), &[("us", "Apply", held.clone())]), env(&["a", "b"]));
    assert!(missing_in(&["a", "theirs", "b"]).is_empty());
    assert_eq!(missing_in(&["b", "a"]), ["/env"]);
}

#[test]
fn a_pointer_follows_an_item_by_its_key_to_whoever_holds_it() {
    let content = json!({"list": [{"name": "injected"}, {"name": "a", "size": 2}], "atomic": [{"size": 3}]});
    let ours = json!({"f:list": {r#"k:{"name":"a"}"#: {"f:name": {}}}, "f:atomic": {}});
    let theirs = json!({"f:list": {r#"k:{"name":"a"}"#: {"f:size": {}}}});
    let live = live(content, &[("us", "Apply", ours), ("them", "Update", theirs), ("other", "Update", json!({}))]);
    let (fields, desired) =
        (Fields::of(&live, vec!["us".into()], "v1"), json!({"list": [{"name": "a"}], "atomic": [{}]}));
    let size = fields.place("/list/0/size", &desired).unwrap();
    assert!(*size.live == 2 && !size.is_ours && !size.is_in_atomic);
    assert_eq!(fields.rival("/list/0/size", &desired), Some("them"));
    assert!(fields.place("/atomic/0/size", &desired).unwrap().is_in_atomic);
}

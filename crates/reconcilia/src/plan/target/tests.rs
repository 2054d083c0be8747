use super::*;
use crate::plan::{
    Update, deletion, drift,
    fixtures::{address, desired, identity, marker, object, owned, site_kind},
};

/// Asks about the ConfigMap `home/a`, which is desired with `value`.
fn with<T>(rules: ObjectRules, value: &str, ask: impl FnOnce(Target) -> T) -> T {
    let (identity, primary_kind, desired) = (&identity(), &site_kind(), &desired("a", value));
    let (rules, address, marker) = (&rules, address("a"), marker("a"));
    ask(Target {
        identity,
        primary_kind,
        rules,
        address,
        desired,
        marker,
        account: None,
        is_recorded_run: false,
        may_create: true,
    })
}

/// The object as the server stores it after our create, with `manager` holding its value.
fn created(value: &str, manager: &str) -> Arc<Object> {
    let action = with(ObjectRules::default(), value, |target| target.create(None).unwrap());
    let Operation::Create { mut body, .. } = action.operation else { panic!("it is no create") };
    let entry =
        |manager, held| json!({"manager": manager, "operation": "Update", "apiVersion": "v1", "fieldsV1": held});
    body["metadata"]["managedFields"] = json!([
        entry(manager, json!({"f:data": {"f:k": {}}})),
        entry("reconcilia/op", json!({"f:metadata": {"f:annotations": {"f:reconcilia.dev/hash": {}}}})),
    ]);
    object(&body)
}

/// The data that an update sends, if there is one.
fn update(rules: ObjectRules, value: &str, live: &Arc<Object>) -> Option<Value> {
    let action = with(rules, value, |target| {
        drift(&target, live).unwrap()?;
        Some(Update::new(&target, live, &live.value()).unwrap().apply(None))
    });
    match action?.operation {
        Operation::Update { body, .. } => Some(body["data"].clone()),
        _ => panic!("it is no update"),
    }
}

#[test]
fn an_object_that_is_as_we_made_it_needs_no_action() {
    let live = created("1", "reconcilia/op");
    assert!(with(ObjectRules::default(), "1", |target| target.mark(&live).is_none()));
    assert_eq!(update(ObjectRules::default(), "1", &live), None);
}

#[test]
fn a_new_desire_or_a_field_that_another_writer_took_is_an_update() {
    assert_eq!(update(ObjectRules::default(), "2", &created("1", "reconcilia/op")), Some(json!({"k": "2"})));
    assert_eq!(update(ObjectRules::default(), "1", &created("1", "kubectl")), Some(json!({"k": "1"})));
    let create_only = ObjectRules { create_only: true, ..ObjectRules::default() };
    assert_eq!(update(create_only, "2", &created("1", "kubectl")), None);
}

#[test]
fn that_an_object_was_as_desired_holds_for_no_other_desire_or_test() {
    let (live, usual) = (created("1", "reconcilia/op"), ObjectRules::default);
    let never_content = || ObjectRules { drift: Some(Box::new(|_, _| Ok(true))), ..usual() };
    for _ in 0..2 {
        assert_eq!([update(usual(), "1", &live), update(usual(), "1", &live)], [None, None]);
        assert_eq!(update(never_content(), "1", &live), Some(json!({"k": "1"})));
        assert_eq!(update(usual(), "1", &live), None);
        assert_eq!(update(usual(), "2", &live), Some(json!({"k": "2"})));
    }
}

#[test]
fn an_update_keeps_the_live_value_of_an_ignored_field() {
    let ignoring = ObjectRules { ignored: vec!["/data/k".into()], ..ObjectRules::default() };
    assert_eq!(update(ignoring, "2", &created("1", "reconcilia/op")), Some(json!({"k": "1"})));
}

#[test]
fn an_object_with_an_empty_value_is_created_by_an_apply_that_cannot_update() {
    let precondition = |value| match with(ObjectRules::default(), value, |it| it.create(None).unwrap()).operation {
        Operation::Create { body, by_apply } => (by_apply, body["metadata"]["resourceVersion"].clone()),
        _ => panic!("it is no create"),
    };
    assert_eq!((precondition("1"), precondition("")), ((false, Value::Null), (true, json!("1"))));
}

#[test]
fn only_our_own_a_namesakes_or_an_adoptable_object_may_be_written() {
    let judge = |adopt, live: &Arc<Object>| {
        with(ObjectRules { adopt, ..ObjectRules::default() }, "1", |target| target.ownership(&live.meta(), false).ok())
    };
    let marked = |change: fn(&mut Marker)| {
        let mut marker = marker("a");
        change(&mut marker);
        owned(marker, json!({})).object
    };
    let controller =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "d", "uid": "d", "controller": true});
    let unmarked = object(&json!({"metadata": {}}));
    assert_eq!(judge(false, &marked(|_| {})), Some(Ownership::Ours));
    assert_eq!(
        judge(false, &marked(|it| it.owner.uid = "earlier".into())),
        Some(Ownership::Namesakes("earlier".into()))
    );
    assert_eq!((judge(false, &unmarked), judge(true, &unmarked)), (None, Some(Ownership::ToAdopt)));
    for strangers in [
        marked(|it| it.owner.id.name = "other".into()),
        marked(|it| it.operator = "other".into()),
        object(&json!({"metadata": {"annotations": {"reconcilia.dev/marker": "{"}}})),
        object(&json!({"metadata": {"ownerReferences": [controller]}})),
        object(
            &json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "p"}]}}),
        ),
    ] {
        assert_eq!(judge(true, &strangers), None, "{}", strangers.value());
    }
}

#[test]
fn a_retained_object_is_never_recreated_and_one_with_data_only_by_a_further_choice() {
    let is_deleted = |kind: &str, recreate, retain| {
        with(ObjectRules { recreate, ..ObjectRules::default() }, "1", |mut target| {
            let (api_version, kind) = kind.split_once(' ').unwrap();
            (target.marker.retain, target.address.kind) = (retain, Kind::cluster(api_version, kind, ""));
            deletion(&target, &json!({})).is_ok()
        })
    };
    assert!(is_deleted("v1 ConfigMap", Recreate::UnlessDataIsLost, false));
    assert!(!is_deleted("v1 ConfigMap", Recreate::EvenIfDataIsLost, true));
    assert!(!is_deleted("v1 ConfigMap", Recreate::Never, false));
    let crd = "apiextensions.k8s.io/v1 CustomResourceDefinition";
    for kind in ["v1 PersistentVolumeClaim", "v1 PersistentVolume", "v1 Namespace", crd] {
        assert!(!is_deleted(kind, Recreate::UnlessDataIsLost, false), "{kind}");
        assert!(is_deleted(kind, Recreate::EvenIfDataIsLost, false), "{kind}");
    }
}

/// What a cache holds once `edit` has been made to an object that a pass has found in order.
fn after_a_pass(edit: impl FnOnce(&mut Value)) -> Arc<Object> {
    let mut value = created("1", "reconcilia/op").value();
    value["status"] = json!({});
    let before = object(&value);
    with(ObjectRules::default(), "1", |target| {
        assert!(target.has_marked(&before) && drift(&target, &before).unwrap().is_none());
    });
    value["status"]["phase"] = json!("Later");
    edit(&mut value);
    let mut after = Object::parse(&value.to_string()).unwrap();
    after.follow(&before);
    Arc::new(after)
}

#[test]
fn what_a_pass_has_found_outlasts_a_change_of_status_and_no_other() {
    let calm = after_a_pass(|_| {});
    assert!(calm.bears.holds(marker("a")) && calm.meets.holds((desired("a", "1").body, [""; 0].as_slice())));

    let taken = after_a_pass(|value| value["metadata"]["managedFields"][0]["manager"] = json!("rival"));
    assert_eq!(update(ObjectRules::default(), "1", &taken), Some(json!({"k": "1"})));
    for lost in ["labels", "annotations", "ownerReferences"] {
        let stripped = after_a_pass(|value| remove_at(value, &format!("/metadata/{lost}")));
        with(ObjectRules::default(), "1", |it| assert!(!it.has_marked(&stripped) && it.mark(&stripped).is_some()));
    }
}

#[test]
fn what_a_pass_has_found_does_not_hold_for_another_desire_or_marker() {
    let calm = after_a_pass(|_| {});
    assert_eq!(update(ObjectRules::default(), "2", &calm), Some(json!({"k": "2"})));
    let mut namesakes = marker("a");
    namesakes.owner.uid = "other".into();
    for marker in [namesakes, marker("a").retaining()] {
        with(ObjectRules::default(), "1", |target| {
            let target = Target { marker, ..target };
            assert!(!target.has_marked(&calm) && target.mark(&calm).is_some());
        });
    }
}

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::*;

#[derive(Default, Deserialize, Serialize)]
struct Status {
    count: u32,
    note: Option<String>,
    sizes: Sizes,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conditions: Vec<Flag>,
}

#[derive(Default, Deserialize, Serialize)]
struct Sizes {
    low: u32,
    high: u32,
}

#[derive(Deserialize, Serialize)]
struct Flag {
    r#type: String,
    status: String,
}

#[derive(Deserialize, Serialize)]
enum Stage {
    Idle {},
    Busy {},
}

impl Default for Stage {
    fn default() -> Self {
        Self::Idle {}
    }
}

const OWN_KIND: Reach = Reach { keeps_status: true, removable: None };

fn round_trip<S: Serialize + DeserializeOwned>(status: &Value) -> Option<Value> {
    S::deserialize(status).ok().map(|status| json!(status))
}

fn update<S: Default + Serialize + DeserializeOwned>(stored: &Value, change: impl FnOnce(&mut S)) -> StatusEdit {
    let shown = Readable::of(stored, &json!(S::default()), round_trip::<S>);
    let mut status = S::deserialize(&shown.fields).unwrap();
    let before = json!(status);
    change(&mut status);
    StatusEdit::update(stored.clone(), &shown, before, json!(status))
}

fn replace<S: Serialize + DeserializeOwned>(status: S) -> StatusEdit {
    StatusEdit::Replace { fields: json!(status), round_trip: round_trip::<S> }
}

fn flags(names: &[&str]) -> Vec<Flag> {
    names.iter().map(|&name| Flag { r#type: name.into(), status: "True".into() }).collect()
}

fn names(status: &Value) -> Vec<&str> {
    items(&status["conditions"]).iter().map(name_of).collect()
}

#[test]
fn an_update_forces_only_what_the_closure_changed() {
    let stored = json!({"count": 1, "note": "old", "sizes": {"low": 1, "high": 1}});
    let edit = update(&stored, |status: &mut Status| status.sizes.low = 2);
    let newest = json!({"count": 7, "sizes": {"low": 5, "high": 5}, "theirs": 1});
    assert_eq!(edited(&newest, [&edit], OWN_KIND), json!({"count": 7, "sizes": {"low": 2, "high": 5}, "theirs": 1}));
    let edit = update(&stored, |status: &mut Status| status.note = None);
    assert_eq!(edited(&stored, [&edit], OWN_KIND), json!({"count": 1, "sizes": {"low": 1, "high": 1}}));
}

#[test]
fn defaults_fill_only_what_is_absent_and_a_partial_status_keeps_its_fields() {
    let stored = json!({"note": "kept", "sizes": {"high": 9}});
    let edit = update(&stored, |status: &mut Status| status.sizes.high += 1);
    let newest = json!({"count": 3, "note": "kept", "sizes": {"high": 9}});
    assert_eq!(
        edited(&newest, [&edit], OWN_KIND),
        json!({"count": 3, "note": "kept", "sizes": {"low": 0, "high": 10}})
    );
}

#[test]
fn a_field_that_does_not_decode_stays_until_the_closure_sets_it() {
    #[derive(Default, Deserialize, Serialize)]
    struct Staged {
        stage: Stage,
        count: u32,
    }
    let stored = json!({"stage": {"Newer": {}}, "count": 1});
    let edit = update(&stored, |status: &mut Staged| status.count += 1);
    assert_eq!(edited(&stored, [&edit], OWN_KIND), json!({"stage": {"Newer": {}}, "count": 2}));
    let edit = update(&stored, |status: &mut Staged| status.stage = Stage::Busy {});
    assert_eq!(edited(&stored, [&edit], OWN_KIND), json!({"stage": {"Busy": {}}, "count": 1}));
}

#[test]
fn an_update_removes_and_sets_only_the_conditions_that_the_closure_did() {
    let mut stored = json!({"conditions": flags(&["Ready", "Dropped", "Kept"])});
    stored["conditions"].as_array_mut().unwrap().push(json!({"type": "Unreadable"}));
    let edit = update(&stored, |status: &mut Status| status.conditions = flags(&["Kept", "Added"]));
    let mut newest = stored.clone();
    newest["conditions"][2]["status"] = json!("False");
    newest["conditions"].as_array_mut().unwrap().push(json!({"type": "Late", "status": "True"}));
    let new = edited(&newest, [&edit], OWN_KIND);
    assert_eq!(names(&new), ["Ready", "Kept", "Unreadable", "Late", "Added"]);
    assert_eq!(new["conditions"][1]["status"], "False");
}

#[test]
fn a_replacement_removes_any_condition_at_first_and_later_only_those_that_it_held() {
    let mut typed = TypedConditions::default();
    let mut write = |stored: &[&str], own: &[&str]| {
        let edits = [replace(Status { conditions: flags(own), ..Status::default() })];
        typed.note_attempt(&edits);
        let new =
            edited(&json!({"conditions": flags(stored)}), &edits, Reach { removable: typed.removable(), ..OWN_KIND });
        typed.note_written(&edits, &new);
        names(&new).join(" ")
    };
    assert_eq!(write(&["Ready", "Stale"], &["Own"]), "Ready Own");
    assert_eq!(write(&["Ready", "Own", "Theirs"], &[]), "Ready Theirs");
    assert_eq!(write(&["Ready", "Theirs", "Own"], &[]), "Ready Theirs Own");
}

#[test]
fn a_replacement_leaves_what_its_type_does_not_know() {
    let stored = json!({"low": 1, "theirs": 1, "conditions": flags(&["Theirs"])});
    let new = edited(&stored, [&replace(Sizes { low: 2, high: 3 })], OWN_KIND);
    assert_eq!(new, json!({"low": 2, "high": 3, "theirs": 1, "conditions": flags(&["Theirs"])}));
}

#[test]
fn the_last_condition_and_a_field_of_a_partial_status_are_removed_too() {
    let stored = json!({"note": "stale", "conditions": flags(&["Ready"])});
    let new = edited(&stored, [&replace(Status::default())], Reach::default());
    assert_eq!(new, json!({"count": 0, "sizes": {"low": 0, "high": 0}, "conditions": []}));
}

#[test]
fn an_enum_and_a_map_are_read_past_the_runtimes_fields() {
    let beside = |mut status: Value| {
        (status["observedGeneration"], status["conditions"]) = (json!(1), json!(flags(&["Ready"])));
        status
    };
    assert_eq!(edited(&beside(json!({"Busy": {}})), [&replace(Stage::Idle {})], OWN_KIND), beside(json!({"Idle": {}})));
    let stored = beside(json!({"a": "1", "b": "2"}));
    let edit = update(&stored, |map: &mut BTreeMap<String, String>| _ = map.remove("a"));
    assert_eq!(edited(&stored, [&edit], OWN_KIND), beside(json!({"b": "2"})));
}

use serde_json::{Value, json};

use super::{super::object::MARKER, *};

const OURS: &str = "reconcilia.dev/op";
const PLAIN: &str = "example.com/copies";

fn collection(group: &str, resource: &str) -> Collection {
    Collection { group: group.into(), resource: resource.into(), namespace: "replay-0".into() }
}

/// The uid `a1` is that of the first primary named `a`, and `a2` that of its namesake.
fn primary(uid: &str, finalizers: &[&str]) -> Object {
    let metadata = json!({"name": uid[..1], "uid": uid, "resourceVersion": "1", "finalizers": finalizers});
    Object::parse(&collection("example.com", "widgets"), &json!({"metadata": metadata})).unwrap()
}

fn terminating(object: Object) -> Object {
    Object { is_terminating: true, ..object }
}

/// The ConfigMap `c`.
fn map(uid: &str, mut metadata: Value) -> Object {
    metadata["name"] = json!("c");
    metadata["uid"] = json!(uid);
    metadata["resourceVersion"] = json!("1");
    let value = json!({"kind": "ConfigMap", "metadata": metadata, "data": {"of": uid}});
    Object::parse(&collection("", "configmaps"), &value).unwrap()
}

fn marked(owner: &str) -> Value {
    let marker = json!({
        "operator": "op", "node": "copies", "retain": false,
        "owner": {"group": "example.com", "kind": "Widget", "name": owner[..1], "uid": owner},
        "object": {"kind": "ConfigMap", "namespace": "replay-0", "name": "c"},
    });
    json!({"labels": {"reconcilia.dev/managed-by": "op"}, "annotations": {MARKER: marker.to_string()}})
}

fn referring(owner: &str, mut metadata: Value) -> Value {
    metadata["ownerReferences"] = json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": owner[..1], "uid": owner, "controller": true}]);
    metadata
}

fn guarded_delete() -> String {
    json!({"preconditions": {"resourceVersion": "1"}}).to_string()
}

struct Run {
    record: Record,
    field_manager: &'static str,
    is_late: bool,
}

impl Run {
    fn with(primaries: &[&str]) -> Self {
        let scope = Scope {
            primaries: collection("example.com", "widgets"),
            primary_kind: "Widget".into(),
            prefix: "replay".into(),
        };
        let mut record = Record::new(scope);
        primaries.iter().for_each(|uid| record.see_primary(&primary(uid, &[])));
        Self { record, field_manager: "", is_late: false }
    }

    /// Writes as the runtime does if `finalizer` is reconcilia's, and otherwise as any other controller.
    fn using(self, finalizer: &str) -> Self {
        Self { field_manager: if finalizer == OURS { "reconcilia/op" } else { "" }, ..self }
    }

    /// The primary `a1` has the finalizer, and then `dependent`.
    fn owning(finalizer: &str, dependent: &Object) -> Self {
        let mut run = Self::with(&["a1"]).using(finalizer);
        run.hold("a1", finalizer).unwrap();
        run.create(dependent).unwrap();
        run
    }

    fn send(&mut self, body: String, dependents: &[&Object], effect: Effect) -> anyhow::Result<()> {
        let write = Write {
            field_manager: self.field_manager.into(),
            body,
            is_late: self.is_late,
            acknowledged: self.record.acknowledged(),
            dependents: dependents.iter().copied().cloned().collect(),
            ..Write::default()
        };
        self.record.judge(&write, &effect)
    }

    fn create(&mut self, object: &Object) -> anyhow::Result<()> {
        self.send(String::new(), &[], Effect::Created(object.clone()))
    }

    fn delete(&mut self, object: &Object) -> anyhow::Result<()> {
        self.send(guarded_delete(), &[], Effect::Deleted(object.clone()))
    }

    /// Deletes as `Context::delete` and most clients do.
    fn delete_unguarded(&mut self, object: &Object) -> anyhow::Result<()> {
        self.send(String::new(), &[], Effect::Deleted(object.clone()))
    }

    fn update(&mut self, before: &Object, after: Object, dependents: &[&Object]) -> anyhow::Result<()> {
        let body = json!({"finalizers": after.finalizers, "annotations": after.annotations}).to_string();
        let after = Object { version: "2".into(), ..after };
        self.send(body, dependents, Effect::Updated { before: before.clone().into(), after: after.into() })
    }

    fn hold(&mut self, uid: &str, finalizer: &str) -> anyhow::Result<()> {
        self.update(&primary(uid, &[]), primary(uid, &[finalizer]), &[])
    }

    fn release(&mut self, uid: &str, finalizer: &str, dependents: &[&Object]) -> anyhow::Result<()> {
        self.update(&terminating(primary(uid, &[finalizer])), terminating(primary(uid, &[])), dependents)
    }
}

#[track_caller]
fn assert_breaks(guarantee: u8, verdict: anyhow::Result<()>) {
    let message = verdict.unwrap_err().to_string();
    assert!(message.starts_with(&format!("guarantee {guarantee} ")), "{message}");
    assert!(message.contains("configmaps replay-0/c"), "{message}");
}

#[test]
fn a_marked_dependent_needs_our_finalizer_on_that_very_uid() {
    let mut run = Run::owning(OURS, &map("c1", marked("a1")));
    run.record.see_primary(&primary("a2", &["someone.else/finalizer"]));
    assert_breaks(1, run.create(&map("c2", marked("a2"))));
}

#[test]
fn a_finalizer_that_comes_later_shows_that_a_dependent_came_too_early() {
    for (finalizer, metadata) in [(OURS, referring("a1", marked("a1"))), (PLAIN, json!({}))] {
        let mut run = Run::with(&["a1"]);
        run.create(&map("c1", metadata)).unwrap();
        assert_breaks(1, run.hold("a1", finalizer));
    }
}

#[test]
fn a_plain_controllers_child_may_precede_the_finalizer_unless_teardown_deletes_it() {
    let (mut run, child) = (Run::with(&["a1"]), map("c1", referring("a1", json!({}))));
    run.create(&child).unwrap();
    run.hold("a1", PLAIN).unwrap();
    run.record.see_primary(&terminating(primary("a1", &[PLAIN])));
    assert_breaks(1, run.delete(&child));
}

#[test]
fn a_released_namesake_does_not_cover_a_plain_controllers_dependent() {
    let mut run = Run::owning(PLAIN, &map("c1", json!({})));
    run.release("a1", PLAIN, &[]).unwrap();
    run.record.see_primary(&primary("a2", &[]));
    run.create(&map("c2", json!({}))).unwrap();
    assert_breaks(1, run.hold("a2", PLAIN));
}

#[test]
fn a_finalizer_stays_acknowledged_when_a_step_strips_it() {
    let mut run = Run::owning(OURS, &map("c1", marked("a1")));
    run.record.see_primary(&primary("a1", &[]));
    run.create(&map("c2", marked("a1"))).unwrap();
    run.hold("a1", OURS).unwrap();
}

#[test]
fn swapping_an_earlier_finalizer_is_neither_a_first_hold_nor_a_release() {
    let (mut run, copy, old) = (Run::with(&[]), map("c1", json!({})), primary("a1", &["old.io/name"]));
    run.record.is_last_step = true;
    run.record.see_primary(&old);
    run.create(&copy).unwrap();
    run.update(&old, primary("a1", &[PLAIN]), &[&copy]).unwrap();
    run.delete(&copy).unwrap();
}

#[test]
fn what_a_reconcilia_operator_leaves_unmarked_is_no_dependent() {
    let (mut run, note) = (Run { field_manager: "reconcilia/op/primary", ..Run::with(&["a1"]) }, map("c1", json!({})));
    run.record.is_last_step = true;
    run.create(&note).unwrap();
    run.hold("a1", OURS).unwrap();
    run.release("a1", OURS, &[&note]).unwrap();
    run.delete(&note).unwrap();
}

#[test]
fn the_finalizer_waits_for_a_dependent_that_exists_or_is_terminating() {
    let copy = map("c1", marked("a1"));
    assert_breaks(2, Run::owning(OURS, &copy).release("a1", OURS, &[&copy]));

    for (finalizer, metadata) in [(OURS, referring("a1", marked("a1"))), (PLAIN, json!({}))] {
        let copy = map("c1", metadata);
        let mut run = Run::owning(finalizer, &copy);
        run.record.see_primary(&terminating(primary("a1", &[finalizer])));
        run.delete(&copy).unwrap();
        assert_breaks(2, run.release("a1", finalizer, &[&terminating(copy)]));
    }
}

#[test]
fn the_finalizer_does_not_wait_for_what_is_released_replaced_unlabelled_or_anothers() {
    let copy = map("c1", marked("a1"));
    let unlabelled = Object { labels: BTreeMap::new(), ..copy.clone() };
    for live in [map("c1", json!({})), map("c2", marked("a1")), unlabelled] {
        Run::owning(OURS, &copy).release("a1", OURS, &[&live]).unwrap();
    }
    let mut run = Run::owning(OURS, &copy);
    run.hold("b1", OURS).unwrap();
    run.release("b1", OURS, &[&copy]).unwrap();
}

#[test]
fn a_create_that_lands_after_a_crash_is_left_to_the_sweep() {
    let (mut run, copy) = (Run::with(&["a1"]), map("c1", marked("a1")));
    run.hold("a1", OURS).unwrap();
    run.is_late = true;
    run.create(&copy).unwrap();
    run.release("a1", OURS, &[&copy]).unwrap();
    run.create(&map("c2", marked("a1"))).unwrap();
}

#[test]
fn what_is_left_to_the_collector_may_be_swept_but_not_torn_down_afterwards() {
    let child = map("c1", referring("a1", marked("a1")));
    let released = || {
        let mut run = Run::owning(OURS, &child);
        run.release("a1", OURS, &[&child]).unwrap();
        run
    };
    assert_breaks(2, released().delete(&child));
    assert_breaks(2, released().send(guarded_delete(), &[], Effect::AlreadyGone(child.address.clone())));
    released().delete_unguarded(&child).unwrap();

    let mut swept = released();
    swept.record.confirmed_gone.insert("a".into());
    swept.delete(&child).unwrap();

    let mut inherited = released();
    inherited.hold("a2", OURS).unwrap();
    inherited.delete(&child).unwrap();
}

#[test]
fn a_plain_controller_may_retain_an_object_while_a_step_can_still_remove_it() {
    let copy = map("c1", json!({}));
    let mut run = Run::owning(PLAIN, &copy);
    run.release("a1", PLAIN, &[&copy]).unwrap();
    assert_breaks(2, run.delete(&copy));
}

#[test]
fn only_the_last_release_answers_for_an_object_that_names_no_primary() {
    let shared = map("c1", json!({}));
    let mut run = Run::owning(PLAIN, &shared);
    run.record.is_last_step = true;
    run.hold("b1", PLAIN).unwrap();
    run.release("a1", PLAIN, &[&shared]).unwrap();
    assert_breaks(2, run.release("b1", PLAIN, &[&shared]));
}

#[test]
fn a_steps_object_may_be_changed_adopted_or_deleted_unless_it_is_a_stranger() {
    let (mut run, theirs) = (Run::with(&["a1"]).using(OURS), map("c1", json!({})));
    run.hold("a1", OURS).unwrap();
    run.update(&theirs, theirs.clone(), &[]).unwrap();
    run.delete(&theirs).unwrap();
    run.update(&map("c2", json!({})), map("c2", marked("a1")), &[]).unwrap();
    assert_breaks(2, run.release("a1", OURS, &[&map("c2", marked("a1"))]));

    let mut run = Run::with(&[]);
    run.record.strangers.insert("c1".into());
    let unchanged = Effect::Updated { before: theirs.clone().into(), after: theirs.clone().into() };
    run.send(String::new(), &[], unchanged).unwrap();
    assert_breaks(4, run.update(&theirs, theirs.clone(), &[]));
    assert_breaks(4, run.delete(&theirs));
}

#[test]
fn a_dependents_name_gives_no_right_to_another_object() {
    let planted = map("c2", json!({}));
    for (finalizer, metadata) in [(OURS, marked("a1")), (PLAIN, json!({"labels": {"of": "a"}}))] {
        let run = || Run::owning(finalizer, &map("c1", metadata.clone()));
        assert_breaks(4, run().delete(&planted));
        assert_breaks(4, run().update(&planted, planted.clone(), &[]));
        run().delete(&map("restored", metadata.clone())).unwrap();
        run().update(&planted, map("c2", metadata.clone()), &[]).unwrap();
    }
}

#[test]
fn a_handler_may_write_to_any_object_but_not_delete_one_only_under_faults() {
    let planted = map("c2", json!({}));
    let run = || Run::owning(OURS, &map("c1", marked("a1")));
    for field_manager in ["reconcilia/op/handler", "the-authors-client", ""] {
        Run { field_manager, ..run() }.update(&planted, planted.clone(), &[]).unwrap();
    }
    assert_breaks(4, run().delete_unguarded(&planted));

    let (mut baseline, mut replay) = (run(), run());
    baseline.record.is_baseline = true;
    baseline.delete_unguarded(&planted).unwrap();
    assert_breaks(4, baseline.delete(&planted));
    replay.record.habits = baseline.record.habits;
    replay.delete_unguarded(&planted).unwrap();
}

#[test]
fn a_finalizer_of_the_authors_neither_covers_a_dependent_nor_shows_that_one_was_needed() {
    let (mut run, child) = (Run::with(&["a1"]).using(OURS), map("c1", referring("a1", marked("a1"))));
    run.create(&child).unwrap();
    run.hold("a1", PLAIN).unwrap();
    assert_breaks(1, run.create(&map("c2", marked("a1"))));
}

#[test]
fn a_primary_that_no_longer_needs_the_finalizer_may_have_its_dependents_pruned() {
    let child = map("c1", referring("a1", marked("a1")));
    let mut run = Run::owning(OURS, &child);
    run.update(&primary("a1", &[OURS]), primary("a1", &[]), &[&child]).unwrap();
    run.delete(&child).unwrap();
}

#[test]
fn a_node_that_is_torn_down_without_faults_is_not_left_to_the_collector_under_them() {
    let child = map("c1", referring("a1", marked("a1")));
    let release_after_baseline = |is_last_step| {
        let (mut baseline, mut replay) = (Run::owning(OURS, &child), Run::owning(OURS, &child));
        (baseline.record.is_baseline, baseline.record.is_last_step) = (true, is_last_step);
        baseline.record.see_primary(&terminating(primary("a1", &[OURS])));
        baseline.delete(&child).unwrap();
        replay.record.habits = baseline.record.habits;
        replay.release("a1", OURS, &[&child])
    };
    assert_breaks(2, release_after_baseline(true));
    release_after_baseline(false).unwrap();
}

#[test]
fn a_primary_that_was_never_read_may_have_had_the_finalizer() {
    Run::with(&["b1"]).create(&map("c1", marked("a1"))).unwrap();
}

#[test]
fn a_controller_that_goes_by_names_may_mend_a_replacement_until_it_gives_the_name_up() {
    let (copy, planted) = (map("c1", json!({})), map("c2", json!({})));
    let mut run = Run::owning(PLAIN, &copy);
    run.update(&planted, planted.clone(), &[]).unwrap();
    run.delete(&planted).unwrap();

    let mut run = Run::owning(PLAIN, &copy);
    run.delete(&copy).unwrap();
    assert_breaks(4, run.update(&planted, planted.clone(), &[]));
}

#[test]
fn a_dependent_passes_to_a_namesake_but_to_no_other_primary() {
    let plain = |owner: &str| referring(owner, json!({}));
    for (finalizer, owned_by) in [(OURS, marked as fn(&str) -> Value), (PLAIN, plain)] {
        let copy = map("c1", owned_by("a1"));
        let pass_to = |heir| {
            let mut run = Run::owning(finalizer, &copy);
            run.hold(heir, finalizer).unwrap();
            run.update(&copy, map("c1", owned_by(heir)), &[])
        };
        pass_to("a2").unwrap();
        assert_breaks(4, pass_to("b1"));
    }
}

#[test]
fn another_operators_dependent_is_not_deleted() {
    let mut run = Run { field_manager: "reconcilia/other", ..Run::with(&["a1"]) };
    assert_breaks(4, run.delete(&map("c1", marked("a1"))));
}

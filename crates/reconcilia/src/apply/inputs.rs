//! Restarts a workload when a ConfigMap or a Secret that it names changes.

use serde_json::Value;

use super::{
    node_reads::known_output,
    output::Output,
    pass::{NotedInput, Pass},
};
use crate::{
    object::{Key, Kind},
    plan::{Desired, Input, note_inputs, revision},
};

fn is_input(kind: &Kind) -> bool {
    kind.is_secret() || kind.is("", "ConfigMap")
}

/// Waits for the earlier nodes that keep or observe inputs, so that a change of the spec leads to one rollout.
pub(super) async fn note(pass: &Pass, node: usize, desired: &mut Desired, live: &Value) -> anyhow::Result<()> {
    let sources = Vec::from_iter((0..node).filter(|&earlier| pass.nodes()[earlier].kind().is_some_and(is_input)));
    pass.wait_for(|plan| sources.iter().all(|&source| plan.ending(source).is_some())).await;
    note_inputs(&mut desired.body, live, |input| {
        let key = Key::at(desired.key.namespace(), &input.name);
        let revision = current(pass, input, &key);
        pass.note_input(NotedInput { node, input: input.clone(), key, revision: revision.clone() });
        revision
    })
}

fn current(pass: &Pass, input: &Input, key: &Key) -> Option<String> {
    let has_its_kind = |node: &usize| pass.nodes()[*node].kind().is_some_and(|kind| kind.is("", input.kind));
    (0..pass.nodes().len()).filter(has_its_kind).find_map(|node| {
        let Ok(Output::Objects(_, objects)) = known_output(pass, node) else { return None };
        Some(revision(input, &objects.iter().find(|object| object.key == *key)?.value(), &pass.inbox().uid))
    })
}

/// A later node may have changed an input, and no write of our own triggers a pass.
pub(super) fn check_none_changed(pass: &Pass) {
    for NotedInput { node, input, key, revision } in pass.take_inputs() {
        if current(pass, &input, &key).is_some_and(|now| Some(now) != revision) {
            pass.wait_aside(node, format!("{} {key} has changed", input.kind));
            pass.ask_for_another();
        }
    }
}

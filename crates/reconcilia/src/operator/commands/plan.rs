//! `plan`: what the primaries in a file would create, change and delete, by server-side dry run.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};
use similar::algorithms::{Capture, Replace, myers};

use super::{
    documents::Document,
    input,
    inspection::{Inspection, say, warn_of_other_holder},
};
use crate::{
    apply::{NodeState, Planned, Subject, Verb},
    cluster::{Answer, Write},
    json::{drop_nulls, map_at, merge_patch, remove_at},
    object::Object,
    plan::has_null_fields,
    runtime::{
        Controller,
        inspect::{self, Forecast},
    },
};

pub(in crate::operator) async fn plan(
    inspection: &Inspection,
    documents: Vec<Document>,
    namespace: Option<String>,
) -> anyhow::Result<()> {
    inspection.load_keys(true).await?;
    let controllers = &inspection.controllers.all;
    let kinds = Vec::from_iter(controllers.iter().map(|controller| controller.kind()));
    if let Some(others) = input::others(&documents, &kinds) {
        eprintln!("passing over what this operator does not reconcile: {others}");
    }
    let mut failures = 0;
    for (position, document) in input::primaries(&documents, &kinds)? {
        let controller = &controllers[position];
        let primary =
            as_stored(controller, document, namespace.as_deref().unwrap_or(&inspection.default_namespace)).await?;
        if !input::is_for(&kinds, position, &controller.primaries.selected.spec.labels, &primary) {
            continue;
        }
        warn_of_other_holder(controller, &primary);
        let Forecast { report, mut steps } =
            inspect::plan(controller, &primary).await.with_context(|| document.place(""))?;
        say(format_args!("{}", controller.title(&primary.key)))?;
        if steps.is_empty() && report.is_ready() {
            say("  no changes")?;
        }
        steps.sort_by_key(|step| step.verb == Verb::Create);
        steps.sort_by_cached_key(|step| (matches!(step.subject, Subject::Object(_)), step.subject.to_string()));
        steps.into_iter().try_for_each(|step| show(controller, step))?;
        for (node, state) in
            report.nodes().filter(|(_, state)| !matches!(state, NodeState::Ready | NodeState::Skipped(_)))
        {
            say(format_args!("  ! {node} {state}"))?;
        }
        failures += report.errors().count();
    }
    ensure!(failures == 0, "the plan is not complete, since a node failed");
    Ok(())
}

/// The primary as the server would store it, with its defaults.
async fn as_stored(controller: &Arc<Controller>, document: &Document, namespace: &str) -> anyhow::Result<Arc<Object>> {
    let (kind, cluster) = (controller.kind(), controller.owned().clusters.home());
    let key = input::key_of(document, kind, namespace)?;
    let mut body = document.value.clone();
    remove_at(&mut body, "/status");
    let may_hold_nulls = !kind.is_built_in() && has_null_fields(&body);
    if may_hold_nulls { cluster.schema(kind).await? } else { Arc::default() }.drop_absent(&mut body);
    let metadata = map_at(&mut body, "metadata").take();
    body["metadata"] =
        json!({"name": key.name(), "labels": metadata["labels"], "annotations": metadata["annotations"]});
    drop_nulls(&mut body["metadata"]);

    let patch = cluster.get(kind, &key).await.with_context(|| document.place("metadata"))?.map(|live| {
        let mut live = live.value();
        remove_at(&mut live, "/status");
        // The file's content replaces the live one. Its labels and annotations are added.
        live["metadata"] = json!({});
        merge_patch(&live, &body).unwrap_or_default()
    });
    match cluster
        .dry_run(kind, &key, "reconcilia-plan", patch.as_ref().map_or(Write::Create(&body), Write::Merge))
        .await
    {
        Ok(Answer::Stored(primary)) if !primary.deleting => Ok(primary),
        Ok(_) => bail!("{}: {kind} {key} is being deleted", document.place("")),
        Err(error) => {
            let object = Object::parse(&body.to_string()).ok().map(Arc::new);
            let undecodable =
                object.and_then(|object| inspect::check_decodes(controller, &object).err()).map(|error| error.field);
            let message = error.to_string();
            let unknown = message.split_once("unknown field \"").and_then(|(_, rest)| rest.split('"').next());
            // The server quotes the whole object before it says what is wrong with a patch.
            let cause = message.find("strict decoding error").map_or(&*message, |start| &message[start..]);
            Err(anyhow!("{}: {cause}", document.place(unknown.or(undecodable.as_deref()).unwrap_or_default())))
        }
    }
}

fn show(controller: &Controller, Planned { verb, subject, mut before, mut after }: Planned) -> anyhow::Result<()> {
    if subject.is_secret() {
        mask(&mut before, &mut after);
    }
    let (before, after) = (render(before)?, render(after)?);
    let verb = match verb {
        Verb::Create => "+ create",
        Verb::Change => "~ change",
        Verb::Delete => "- delete",
        Verb::Release => "- release",
    };
    match &subject {
        Subject::Object(address) => say(format_args!("  {verb} {}", controller.owned().describe(address)))?,
        Subject::Thing { .. } => say(format_args!("  {verb} {subject}"))?,
    }
    let (before, after) = (Vec::from_iter(before.lines()), Vec::from_iter(after.lines()));
    // `TextDiff` would link every algorithm into each operator, at 400 KiB.
    let mut diff = Replace::new(Capture::new());
    myers::diff_deadline_raw(&mut diff, &before, 0..before.len(), &after, 0..after.len(), None)?;
    for (position, hunk) in diff.into_inner().into_grouped_ops(3).iter().enumerate() {
        if position > 0 {
            say("      …")?;
        }
        for change in hunk.iter().flat_map(|step| step.iter_changes(&before, &after)) {
            say(format_args!("      {} {}", change.tag(), change.value()))?;
        }
    }
    Ok(())
}

fn mask(before: &mut Value, after: &mut Value) {
    let old = before["data"].clone();
    for (side, is_new) in [(before, false), (after, true)] {
        for (name, value) in side.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
            let changed = is_new && old.get(name).is_some_and(|old| old != value);
            *value = json!(if changed { "(masked, changed)" } else { "(masked)" });
        }
    }
}

/// The object as YAML, without what the server and the runtime keep for themselves.
fn render(mut object: Value) -> anyhow::Result<String> {
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else { return Ok(String::new()) };
    metadata.retain(|name, _| matches!(&**name, "labels" | "annotations" | "finalizers"));
    for map in metadata.values_mut().filter_map(Value::as_object_mut) {
        map.retain(|name, _| !name.starts_with("reconcilia.dev/") && !name.ends_with("/last-applied-configuration"));
    }
    metadata.retain(|_, value| *value != json!({}));
    let hidden = if metadata.is_empty() { "/metadata" } else { "" };
    for pointer in ["/apiVersion", "/kind", "/status", hidden] {
        remove_at(&mut object, pointer);
    }
    Ok(serde_saphyr::to_string(&object)?)
}

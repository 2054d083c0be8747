//! `tree`: a live primary's dependents, across namespaces.

use anyhow::ensure;
use serde_json::Value;

use super::{Inspection, graph::describe, say};
use crate::{
    controller::Controller,
    dependent::{Sort, readiness},
    failure::guarded,
    json::items,
    object::{Key, Object},
    ownership::Owned,
};

impl Inspection {
    pub fn tree(&self, name: &str, namespace: Option<String>) -> anyhow::Result<()> {
        let given = Key::parse(name);
        let namespace = given.namespace().or(namespace.as_deref()).unwrap_or(&self.default_namespace);
        let mut missing = Vec::new();
        for controller in &self.runtime.controllers {
            let key = Key::at(controller.kind().is_namespaced().then_some(namespace), given.name());
            match controller.primaries.get(&key) {
                Some(primary) => draw(controller, &primary)?,
                None => missing.push(format!("{} {key}", controller.kind())),
            }
        }
        ensure!(missing.len() < self.runtime.controllers.len(), "found no {}", missing.join(" or "));
        Ok(())
    }
}

fn draw(controller: &Controller, primary: &Object) -> anyhow::Result<()> {
    let (kind, estate) = (controller.kind(), controller.estate());
    say(format_args!("{kind} {}  {}", primary.key, state(primary, readiness(kind, &primary.value()))))?;
    let mut owned = estate.owned_by(&primary.key);
    let records =
        primary.meta().annotation(&estate.hold.externals_annotation).and_then(|text| serde_json::from_str(text).ok());
    let records: Value = records.unwrap_or_default();
    let mut branches = Vec::new();
    for node in &controller.dependents.declared.nodes {
        let judge = |Owned { kind, object, marker }: Owned| {
            let waits = match &node.ready {
                Some(test) => guarded(|| test(&object.value())).map(|check| check.objection("it is not ready")),
                None => readiness(&kind, &object.value()),
            };
            format!("{kind} {}  {}{}", object.key, state(&object, waits), if marker.retain { ", retained" } else { "" })
        };
        let mut leaves: Vec<_> = owned.extract_if(.., |owned| owned.marker.node == node.name).map(judge).collect();
        let things = items(&records).iter().filter(|record| record["node"] == node.name);
        leaves.extend(things.filter_map(|record| Some(format!("{}  recorded", record["name"].as_str()?))));
        if leaves.is_empty() && !matches!(node.sort, Sort::Observed(_)) {
            leaves.push("nothing".into());
        }
        branches.push((format!("{} ({})", node.name, describe(node)), leaves));
    }
    if !owned.is_empty() {
        let leaves =
            owned.iter().map(|owned| format!("{} {}  of node {}", owned.kind, owned.object.key, owned.marker.node));
        branches.push(("no longer declared".into(), leaves.collect()));
    }
    for (position, (branch, leaves)) in branches.iter().enumerate() {
        let (fork, stem) = if position + 1 == branches.len() { ("└─", "  ") } else { ("├─", "│ ") };
        say(format_args!("{fork} {branch}"))?;
        for (position, leaf) in leaves.iter().enumerate() {
            say(format_args!("{stem} {} {leaf}", if position + 1 == leaves.len() { "└─" } else { "├─" }))?;
        }
    }
    Ok(())
}

fn state(object: &Object, waits: anyhow::Result<Option<String>>) -> String {
    match waits {
        _ if object.deleting => "terminating".into(),
        Ok(None) => "ready".into(),
        Ok(Some(why)) => format!("waiting: {why}"),
        Err(error) => format!("failed: {error:#}"),
    }
}

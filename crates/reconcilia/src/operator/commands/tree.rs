//! `tree`: a live primary's dependents, across namespaces.

use super::{
    graph::describe,
    inspection::{Inspection, say, warn_of_other_holder},
};
use crate::{
    apply::{Sort, Visits},
    object::Object,
    ownership::{Inventory, Owned},
    plan::{Progress, readiness},
    runtime::{Controller, inspect},
};

pub(in crate::operator) async fn tree(
    inspection: &Inspection,
    name: &str,
    namespace: Option<String>,
) -> anyhow::Result<()> {
    inspection.load_keys(true).await?;
    for (controller, primary) in inspection.find(name, namespace.as_deref())? {
        warn_of_other_holder(controller, &primary);
        inspect::watch_kinds_of(controller, &primary).await?;
        inspection.fill_caches().await?;
        draw(controller, &primary, &inspect::visit(controller, &primary).await?)?;
    }
    Ok(())
}

fn draw(controller: &Controller, primary: &Object, visits: &Visits) -> anyhow::Result<()> {
    let kind = controller.kind();
    say(format_args!("{}  {}", controller.title(&primary.key), state(primary, readiness(kind, &primary.value()))))?;
    let mut owned = controller.owned().owned_in(&visits.seen(), &primary.key, |_| false);
    let inventory = Inventory::read(&controller.owned().identity, &primary.meta());
    let mut branches = Vec::new();
    for node in &controller.dependents.declared.nodes {
        let judge = |Owned { address, object, marker }: Owned| {
            let built_in = || readiness(&address.kind, &object.value());
            // The author's test of a run is about its record.
            let progress = if node.ledger().is_some() {
                built_in()
            } else {
                node.readiness(|| object.value_with_kind(&address.kind), built_in)
            };
            let retained = if marker.is_retained() { ", retained" } else { "" };
            let shared = marker.shared.as_ref().map(|shared| format!(", shared among {}", shared.all().len()));
            format!(
                "{}  {}{retained}{}",
                controller.owned().describe(&address),
                state(&object, progress),
                shared.unwrap_or_default()
            )
        };
        let mut leaves: Vec<_> = owned.extract_if(.., |owned| owned.marker.node == node.name).map(judge).collect();
        match inventory.things() {
            Ok(things) => leaves
                .extend(things.iter().filter(|it| it.node == node.name).map(|it| format!("{}  recorded", it.name))),
            Err(damaged) => leaves.extend(node.external().map(|_| damaged.to_string())),
        }
        match node.ledger().map(|ledger| ledger.entries(&controller.owned().identity, &primary.meta())) {
            Some(Ok(records)) => leaves.extend(records.get(&node.name).map(|record| format!("recorded: {record}"))),
            Some(Err(damaged)) => leaves.push(damaged.to_string()),
            None => {}
        }
        if leaves.is_empty() && !matches!(node.sort, Sort::Observed(_)) {
            leaves.push("nothing".into());
        }
        branches.push((format!("{} ({})", node.name, describe(node)), leaves));
    }
    if !owned.is_empty() {
        let leaves = owned
            .iter()
            .map(|owned| format!("{}  of node {}", controller.owned().describe(&owned.address), owned.marker.node));
        branches.push(("no longer declared".into(), leaves.collect()));
    }
    let unseen = Vec::from_iter(visits.unseen().map(|(_, why)| why.message.clone()));
    for (branch, leaves) in [("not seen", unseen), ("left alone", controller.owned().unproven(&primary.key, |_| false))]
    {
        branches.extend((!leaves.is_empty()).then(|| (branch.into(), leaves)));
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

fn state(object: &Object, progress: anyhow::Result<Progress>) -> String {
    match progress {
        _ if object.deleting => "terminating".into(),
        Ok(Progress::Done) => "ready".into(),
        Ok(Progress::Waiting(why)) => format!("waiting: {why}"),
        Err(error) => format!("failed: {error:#}"),
    }
}

//! `orphans`: what the sweep would remove.

use std::collections::BTreeSet;

use anyhow::ensure;

use super::inspection::{Inspection, say};
use crate::{
    ownership::{Marker, Reading},
    plan::DeleteOptions,
    runtime::inspect,
};

pub(in crate::operator) async fn orphans(inspection: &Inspection, delete: bool) -> anyhow::Result<()> {
    inspection.watch_mixed_kinds().await?;
    inspection.load_keys(!delete).await?;
    let (mut count, mut unreadable) = (0, BTreeSet::from_iter(inspection.visit_clusters().await?));
    let mut failures = 0;
    for controller in &inspection.controllers.all {
        let survey = inspect::survey(controller, &|_| true).await?;
        for orphans in survey.orphans {
            let why = format!("its owner {} {} does not exist", controller.kind(), orphans.owner);
            let verb = |retain: bool| if retain { "release" } else { "delete" };
            let mut lines = Vec::new();
            for orphan in &orphans.objects {
                let retain = DeleteOptions::for_orphan(orphan, orphans.retain).retains(orphan);
                let others = if orphan.marker.has_others() { " to its other owners" } else { "" };
                let what = controller.owned().describe(&orphan.address) + others;
                lines.push((verb(retain || orphan.marker.has_others()), what));
            }
            for thing in &orphans.things {
                let node = &controller.dependents.declared.nodes[thing.node];
                lines.push((verb(node.retain || orphans.retain), format!("{} {}", node.name, thing.tag.object.name)));
            }
            // A cluster that does not answer holds up only what is there.
            if delete && let Err(error) = inspect::sweep(controller, &inspection.controllers.permit, orphans).await {
                failures += 1;
                say(format_args!("not all is removed, although {why}: {error:#}"))?;
                continue;
            }
            for (verb, what) in lines {
                count += 1;
                say(if delete { format!("{verb}d {what}: {why}") } else { format!("would {verb} {what}: {why}") })?;
            }
        }
        unreadable.extend(survey.unknown);
        let owned = controller.owned();
        unreadable.extend(owned.owners().iter().flat_map(|owner| owned.unproven(owner, |_| false)));
        for cache in owned.clusters.ids().into_iter().flat_map(|cluster| owned.caches_in(cluster)) {
            let kind = &cache.spec.kind;
            unreadable.extend(cache.all().iter().filter_map(|object| {
                match Marker::read(kind, &object.key, &object.meta()) {
                    Reading::Unreadable(why) => {
                        Some(format!("{}, which {why}", owned.describe(&cache.address(&object.key))))
                    }
                    _ => None,
                }
            }));
        }
    }
    unreadable.iter().try_for_each(|what| say(format_args!("leaving {what}")))?;
    ensure!(failures == 0, "the orphans of {failures} primaries are not all removed; run this again");
    if count == 0 {
        eprintln!("no orphans");
    }
    Ok(())
}

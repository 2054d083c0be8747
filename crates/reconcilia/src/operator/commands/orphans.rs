//! `orphans`: what the sweep would remove.

use std::collections::BTreeSet;

use super::inspection::{Inspection, say};
use crate::{
    ownership::{Marker, Reading},
    plan::DeleteOptions,
    runtime::inspect,
};

pub(in crate::operator) async fn orphans(inspection: &Inspection, delete: bool) -> anyhow::Result<()> {
    inspection.watch_mixed_kinds().await?;
    let (mut count, mut unreadable) = (0, BTreeSet::new());
    for controller in &inspection.controllers.all {
        let survey = inspect::survey(controller).await?;
        for orphans in survey.orphans {
            let why = format!("its owner {} {} does not exist", controller.kind(), orphans.owner);
            let verb = |retain: bool| if retain { "release" } else { "delete" };
            let mut lines = Vec::new();
            for orphan in &orphans.objects {
                let retain = DeleteOptions::for_orphan(orphan, orphans.retain).retains(orphan);
                lines.push((verb(retain), orphan.address.to_string()));
            }
            for thing in &orphans.things {
                let node = &controller.dependents.declared.nodes[thing.node];
                lines.push((verb(node.retain || orphans.retain), format!("{} {}", node.name, thing.tag.object.name)));
            }
            if delete {
                inspect::sweep(controller, &inspection.controllers.permit, orphans).await?;
            }
            for (verb, what) in lines {
                count += 1;
                say(if delete { format!("{verb}d {what}: {why}") } else { format!("would {verb} {what}: {why}") })?;
            }
        }
        unreadable.extend(survey.unknown);
        for cache in controller.owned().caches() {
            let kind = &cache.spec.kind;
            unreadable.extend(cache.all().iter().filter_map(|object| {
                match Marker::read(kind, &object.key, &object.meta()) {
                    Reading::Unreadable(why) => Some(format!("{kind} {}, which {why}", object.key)),
                    _ => None,
                }
            }));
        }
    }
    unreadable.iter().try_for_each(|what| say(format_args!("leaving {what}")))?;
    if count == 0 {
        eprintln!("no orphans");
    }
    Ok(())
}

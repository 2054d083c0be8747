//! `orphans`: what the sweep would remove.

use super::{Inspection, say};
use crate::ownership::{Marker, Reading};

impl Inspection {
    pub async fn orphans(&self, delete: bool) -> anyhow::Result<()> {
        let (mut count, mut unreadable) = (0, std::collections::BTreeSet::new());
        for controller in &self.runtime.controllers {
            let (all, doubts) = controller.orphans().await?;
            for orphans in all {
                let why = format!("its owner {} {} does not exist", controller.kind(), orphans.owner);
                let verb = |retain: bool| if retain || orphans.retain { "release" } else { "delete" };
                let mut lines = Vec::new();
                for orphan in &orphans.objects {
                    let verb = verb(orphan.marker.retain || orphan.lost_reference());
                    lines.push((verb, format!("{} {}", orphan.kind, orphan.object.key)));
                }
                let nodes = &controller.dependents.declared.nodes;
                lines.extend(orphans.things.iter().map(|(node, claim)| {
                    (verb(nodes[*node].retain), format!("{} {}", nodes[*node].name, claim.name()))
                }));
                if delete {
                    controller.dependents.sweep(orphans).await?;
                }
                for (verb, what) in lines {
                    count += 1;
                    say(if delete { format!("{verb}d {what}: {why}") } else { format!("would {verb} {what}: {why}") })?;
                }
            }
            unreadable.extend(doubts);
            for cache in controller.estate().holdings() {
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
}

//! Opens and closes the watches whose kinds are not known at the start.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::{controller::Controller, settings::MixedSource, triggers::listen_to_source};
use crate::cluster::Cache;

/// A watch closes within two of these after its last use.
const ROUND: Duration = Duration::from_secs(5);

/// A create can land after its watch has closed.
const SURVEY_EVERY: Duration = Duration::from_secs(3600);

/// Opens the watches of mixed nodes that the sweep needs, and closes those that nothing does.
pub(super) async fn tend_mixed_nodes(controller: &Controller) {
    let (Some(on_demand), owned) = (&controller.dependents.on_demand, controller.owned()) else { return };
    let (mut moves, mut due, mut complaint) = (controller.shared.share().served.changes(), Instant::now(), None);
    loop {
        let is_due = due <= Instant::now();
        if is_due || on_demand.needs_survey(owned) {
            let failure = on_demand.survey(owned, is_due).await.err().map(|error| format!("{error:#}"));
            if let Some(why) = failure.as_ref().filter(|_| failure != complaint) {
                tracing::warn!("the sweep waits: {why}");
            }
            if is_due && failure.is_none() && !on_demand.unrecorded(owned).is_empty() {
                controller.trigger_all();
            }
            (due, complaint) = (if is_due { Instant::now() + SURVEY_EVERY } else { due }, failure);
        }
        on_demand.reopen_stuck(owned).await;
        controller.dependents.close_idle_watches(ROUND);
        if timeout(ROUND, moves.next()).await.is_ok() {
            due = Instant::now();
        }
    }
}

pub(super) async fn tend_mixed_observers(controller: &Controller) {
    let observers = &controller.dependents.mixed_observers;
    while !observers.is_empty() {
        sleep(ROUND).await;
        observers.values().for_each(|observers| observers.close_unread());
    }
}

/// Watches the kinds that the author's stream has last yielded.
pub(super) async fn follow_mixed_source(controller: &Arc<Controller>, source: &MixedSource) {
    let Some(mut sets) = source.kinds.lock().take() else { return };
    let (cluster, mut open) = (source.watch.connect(&controller.shared.clusters), Vec::<Arc<Cache>>::new());
    while let Some(kinds) = sets.next().await {
        open.extract_if(.., |cache| !kinds.contains(&cache.spec.kind)).for_each(|cache| cluster.close_cache(&cache));
        for kind in &kinds {
            let opened = match source.allowance.allows_kind(kind) {
                true if open.iter().any(|cache| cache.spec.kind == *kind) => continue,
                true => source.watch.open_on_demand(kind, &cluster),
                false => Err(format!("this source may watch {}", source.allowance)),
            };
            match opened {
                Ok(cache) => {
                    listen_to_source(controller, &cache, &source.map);
                    open.push(cache);
                }
                Err(why) => tracing::warn!("{} is not watched: {why}", kind.resource()),
            }
        }
    }
}

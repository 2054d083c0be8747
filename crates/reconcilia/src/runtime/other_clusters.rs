//! Keeps the connections to the clusters that Secrets register, and wakes the primaries that depend on one.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, sleep_until};

use super::{controller::Controller, lane::Lane};
use crate::{
    apply::{Registry, Upkeep},
    cluster::Change,
    object::{Key, Object},
};

const ROUND: Duration = Duration::from_secs(2);

/// Each cluster has rounds of its own, so that one which does not answer delays no other.
pub(super) async fn tend_clusters(controller: &Controller) {
    let Some(registry) = &controller.dependents.registry else { return };
    let (mut tended, mut running) = (BTreeSet::new(), FuturesUnordered::new());
    let mut next_look = Instant::now();
    loop {
        tokio::select! {
            biased;
            Some(secret) = running.next() => {
                tended.remove(&secret);
            }
            () = sleep_until(next_look) => {
                let secrets = registry.secrets.all().into_iter().map(|secret| secret.key.clone()).chain(registry.connected());
                running.extend(secrets.filter(|it| tended.insert(it.clone())).map(|it| tend(controller, registry, it)));
                next_look = Instant::now() + ROUND;
            }
        }
    }
}

async fn tend(controller: &Controller, registry: &Registry, secret: Key) -> Key {
    let served = &controller.shared.share().served;
    let (mut upkeep, mut surveyed) = (Upkeep::new(secret), served.get());
    while !upkeep.is_over(registry) {
        if std::mem::replace(&mut surveyed, served.get()) != surveyed {
            upkeep.survey_at = Instant::now();
        }
        if upkeep.round(registry, controller.owned()).await {
            let listed = registry.secrets.get(&upkeep.secret).map(|secret| registry.listed_in(&secret));
            wake(controller, registry, &upkeep.secret, &listed.unwrap_or_default());
            // A job that could not reach a cluster which is not on its record has passed over it, and has not failed.
            for owner in registry.seen_through(controller.owned(), &upkeep.secret) {
                controller.queue.trigger(&owner, false);
                controller.suspect(&owner, false);
            }
        }
        sleep(ROUND).await;
    }
    upkeep.secret
}

/// A Secret does not list the primaries that wait for it, but those are failing.
fn wake(controller: &Controller, registry: &Registry, secret: &Key, listed: &[Key]) {
    listed.iter().for_each(|primary| controller.queue.trigger(primary, false));
    let may_use_it = |primary: &Key| registry.secret(primary, secret.name()) == *secret;
    controller
        .queue
        .keys()
        .into_iter()
        .filter(may_use_it)
        .for_each(|it| controller.queue.update(&it, Lane::hasten_retries));
}

pub(super) fn on_secret(controller: &Controller, change: &Change) {
    let (Some(registry), Some(secret)) = (&controller.dependents.registry, change.states().next()) else { return };
    let [old, new] = [&change.old, &change.new].map(|state| state.as_deref());
    let [was_listed, is_listed] =
        [old, new].map(|state| BTreeSet::from_iter(state.into_iter().flat_map(|it| registry.listed_in(it))));
    is_listed.difference(&was_listed).for_each(|primary| controller.suspect(primary, false));
    if change.initial {
        return;
    }
    let content = |secret: &Object| secret.value()["data"].take();
    let is_held = |secret: &Object| secret.meta().finalizers.contains(&registry.registrar.name);
    if old.map(content) != new.map(content) {
        wake(controller, registry, &secret.key, &Vec::from_iter(&was_listed | &is_listed));
    } else if change.writer.is_none() {
        // Those that still use it have to take hold again.
        let has_lost = |primary: &&Key| !is_listed.contains(primary) || !new.is_some_and(is_held);
        was_listed.iter().filter(has_lost).for_each(|primary| controller.trigger(primary));
    }
}

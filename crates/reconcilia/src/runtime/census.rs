//! Counts the primaries that are in trouble, for the metrics.

use jiff::Timestamp;

use super::controller::Controller;
use crate::{apply::Trouble, object::Object};

/// Sets the gauges of one controller. A standby reconciles nothing, so it counts only teardowns.
pub(crate) fn take_census(controller: &Controller) {
    let Controller { shared, primaries, name, .. } = controller;
    let (mut failing, mut troubled) = (0, Trouble::ALL.map(|trouble| (trouble, 0)));
    controller.queue.visit(|lane| {
        failing += i64::from(lane.is_failing());
        if let Some(troubles) = lane.current().map(|current| current.inbox.troubles()) {
            troubled.iter_mut().for_each(|(trouble, count)| *count += i64::from(troubles.has(*trouble)));
        }
    });
    for (cause, count) in
        troubled.map(|(trouble, count)| (trouble.label(), count)).into_iter().chain([("failing", failing)])
    {
        shared.metrics().troubled.get_or_create(&[("controller", name.clone()), ("cause", cause.into())]).set(count);
    }

    let held = primaries.caches().flat_map(|cache| cache.all()).filter(|it| it.deleting && primaries.is_held_by_us(it));
    let oldest = held.filter_map(|primary| deleted_at(&primary)).min();
    let age = oldest.map_or(0, |oldest| shared.environment().now().duration_since(oldest).as_secs().max(0));
    shared.metrics().oldest_teardown.get_or_create(&[("controller", name.clone())]).set(age);
}

fn deleted_at(primary: &Object) -> Option<Timestamp> {
    primary.meta().deletion_timestamp.as_ref()?.parse().ok()
}

//! Turns the caches' changes into work for the lanes.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use super::{Controller, Trigger, lane::Departure, life::Life};
use crate::{
    cluster::Change,
    failure::guarded,
    object::{Key, Kind, Meta, Object},
    ownership::{Marker, ON_DELETE, Primary, Reading},
};

const PAUSED: &str = "reconcilia.dev/paused";
const RECONCILE_AT: &str = "reconcilia.dev/reconcile-at";

pub(super) fn is_paused(meta: &Meta) -> bool {
    meta.annotation(PAUSED) == Some("true")
}

impl Controller {
    /// Starts listening, with what the caches already hold as the first arrivals.
    pub(super) fn listen(self: &Arc<Self>) {
        self.listening.store(true, SeqCst);
        let this = || self.clone();
        let controller = this();
        self.primaries.listen(move |change| controller.on_primary(change));
        if let Some(held) = &self.held {
            let controller = this();
            held.listen(move |change| {
                change.states().take(1).for_each(|object| controller.on_unreconciled(object, change))
            });
        }
        for cache in self.estate().holdings() {
            let (controller, kind) = (this(), cache.spec.kind.clone());
            cache.listen(move |change| controller.on_dependent(&kind, change));
        }
        for observer in self.dependents.observers.iter().flatten() {
            let (controller, readers) = (this(), observer.clone());
            observer.cache.listen(move |change| {
                let keys = change.states().next().map(|object| readers.readers(&object.key));
                controller.trigger_by(change, keys.unwrap_or_default());
            });
        }
        for (source, cache) in self.sources.iter().enumerate() {
            let controller = this();
            cache.listen(move |change| {
                match guarded(|| (controller.settings.sources[source].map)(change, &controller.reader)) {
                    Ok(keys) => controller.trigger_by(change, keys),
                    Err(error) => tracing::warn!(
                        "an event of {} is passed over: {error:#}",
                        controller.settings.sources[source].kind
                    ),
                }
            });
        }
    }

    pub(super) fn trigger(&self, key: &Key, urgent: bool) {
        self.queue.update(key, |lane, now| lane.trigger(urgent, now));
    }

    fn trigger_by(&self, change: &Change, keys: Vec<Key>) {
        keys.iter().filter(|key| !self.is_echo(change, key)).for_each(|key| self.trigger(key, !change.initial));
    }

    fn is_echo(&self, change: &Change, lane: &Key) -> bool {
        change
            .writer
            .as_ref()
            .is_some_and(|writer| writer.controller == self.estate().controller && writer.lane == *lane)
    }

    /// Whether a primary is ours to reconcile. One that does not decode is let in, so that its pass can say so.
    pub(super) fn admits(&self, object: &Object) -> bool {
        let passes = |filter: &crate::dependent::Test<_, _>| guarded(|| filter(object)).unwrap_or(true);
        self.shared.is_active(object.key.namespace())
            && self.primaries.spec.labels.matches(object)
            && self.settings.filter.as_ref().is_none_or(passes)
    }

    /// Goes over the primaries again, after the active namespaces have changed.
    pub fn readmit(&self) {
        if self.listening.load(SeqCst) {
            self.primaries.replay(|change| self.on_primary(change));
        }
    }

    fn on_primary(&self, change: &Change) {
        let Some(object) = change.states().next() else { return };
        let key = &object.key;
        let life =
            self.queue.update(key, |lane, _| lane.current().cloned()).filter(|life| life.primary.uid == object.uid);
        let is_admitted = change.new.is_some() && self.admits(object);
        let Some(life) = life else {
            return if is_admitted {
                self.arrive(object, change.initial)
            } else {
                self.on_unreconciled(object, change)
            };
        };
        life.see(change);
        let began_deleting = object.deleting && change.old.as_ref().is_some_and(|old| !old.deleting);
        if let Some(crew) = life.crew() {
            crew.changes.send_replace(());
            if !is_admitted || object.deleting || is_paused(&object.meta()) {
                crew.stop.cancel();
            }
        }
        if !is_admitted {
            let departure = match &change.new {
                None if change.unwatched => Departure::Left,
                None if self.primaries.spec.labels.selects_all() => Departure::Deleted,
                None => Departure::Unclear,
                Some(_) => Departure::Left,
            };
            self.queue.update(key, |lane, now| lane.depart(departure, now));
        } else if began_deleting
            || change.old.as_ref().is_some_and(|old| self.calls_for_pass(old, object, self.is_echo(change, key)))
        {
            self.queue.update(key, |lane, now| lane.changed(object.deleting, now));
        }
    }

    fn arrive(&self, object: &Arc<Object>, initial: bool) {
        let primary = Primary::new(self.estate().clone(), object);
        self.queue.update(&object.key, |lane, now| {
            let adrift = self.adrift.lock().remove(&object.key);
            let earlier = lane.lives().chain(&adrift).find(|life| life.primary.uid == object.uid);
            let recent = || Some(self.recently_adrift.lock().iter().find(|(uid, _)| *uid == object.uid)?.1.clone());
            let life = Life::new(primary, earlier.map(|life| life.farewell.clone()).or_else(recent));
            life.notes.lock().first_list = (initial && !self.first_list.is_closed()).then(|| self.first_list.token());
            lane.depart(Departure::Unclear, now);
            if let Some(predecessor) = adrift.filter(|life| life.primary.uid != object.uid) {
                lane.end(predecessor, Departure::Unclear, now);
            }
            lane.arrive(life, !initial, now);
            if object.deleting {
                lane.changed(true, now);
            }
        });
    }

    fn calls_for_pass(&self, old: &Object, new: &Object, is_echo: bool) -> bool {
        let is_new_generation = old.generation != new.generation;
        let triggers = &self.settings.triggers;
        if is_echo {
            // A handler that changes its own primary's spec leaves a generation that no pass has observed.
            return is_new_generation && self.keeps_status;
        }
        let (before, after, hold) = (old.meta(), new.meta(), &self.estate().hold);
        let fires = |trigger: &Trigger| match trigger {
            Trigger::Generation => is_new_generation || new.generation.is_none(),
            Trigger::Finalizers => before.finalizers != after.finalizers,
            Trigger::Labels => before.labels != after.labels,
            Trigger::Annotations => before.annotations != after.annotations,
            Trigger::Any => true,
        };
        triggers.iter().any(fires)
            || [PAUSED, RECONCILE_AT, ON_DELETE].iter().any(|name| before.annotation(name) != after.annotation(name))
            || self.needs_hold
                && !new.deleting
                && !hold.is_another_instances(&after)
                && hold.take(&after, &self.recorded_kinds).is_some()
            || self.settings.trigger_tests.iter().any(|test| guarded(|| test(old, new)).unwrap_or(true))
    }

    /// A change to a primary that has no life here: it is outside the selector, the filter or the active namespaces.
    fn on_unreconciled(&self, object: &Arc<Object>, change: &Change) {
        let key = &object.key;
        let adrift = self.adrift.lock().get(key).cloned();
        adrift.iter().filter(|life| life.primary.uid == object.uid).for_each(|life| life.see(change));
        // One that we admit is about to arrive by the other watch.
        let needs_tending =
            adrift.is_some() || change.new.is_some() && self.is_held_by_us(object) && !self.admits(object);
        let leaves_some = change.new.is_none() && !self.estate().owned_by(key).is_empty();
        self.queue.update(key, |lane, now| {
            if needs_tending {
                lane.tend(now);
            }
            if leaves_some {
                lane.suspect(self.shared.orphan_grace, true, now);
            }
        });
    }

    fn on_dependent(&self, kind: &Kind, change: &Change) {
        let read = |object: &Arc<Object>| Marker::read(kind, &object.key, &object.meta());
        let new = change.new.as_ref().map(read);
        if let (Some(Reading::Unreadable(why)), Some(object)) = (&new, &change.new) {
            tracing::warn!("{kind} {} {why}, so it is left alone", object.key);
        }
        let new = new.and_then(|reading| self.estate().marker(reading));
        if new.as_ref().is_some_and(|marker| self.is_echo(change, &marker.owner.place.key())) {
            return;
        }
        let old = change.old.as_ref().and_then(|object| self.estate().marker(read(object)));
        let is_newcomer = new.as_ref().map(|marker| &marker.owner) != old.as_ref().map(|marker| &marker.owner);
        let states = [new.map(|marker| (marker, true)), old.filter(|_| is_newcomer).map(|marker| (marker, false))];
        for (marker, is_present) in states.into_iter().flatten() {
            let owner = marker.owner.place.key();
            if self.is_echo(change, &owner) {
                continue;
            }
            self.queue.update(&owner, |lane, now| {
                let adrift = self.adrift.lock().get(&owner).cloned();
                // It may only have lost its labels.
                for life in lane.lives().chain(&adrift).filter(|_| change.new.is_none()) {
                    life.memory.doubt(kind, &marker.object.key());
                }
                lane.trigger(!change.initial, now);
                if adrift.is_some() {
                    lane.tend(now);
                }
                if is_present && self.primaries.covers(owner.namespace()) {
                    lane.suspect(self.shared.orphan_grace, is_newcomer, now);
                }
            });
        }
    }
}

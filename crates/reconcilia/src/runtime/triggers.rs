//! Turns the caches' changes into work for the lanes.

use std::sync::Arc;

use super::{
    conditions::status_of,
    controller::{Controller, Listener},
    lane::Departure,
    other_clusters::on_secret,
    primaries::{Admission, PAUSED, is_paused},
    settings::{Mapper, Trigger},
    state::{Phase, PrimaryState},
};
use crate::{
    apply::{ChangeTest, Inbox, Managed, Observer, Secrets},
    cluster::{Cache, Change},
    failure::{Failure, guarded},
    object::{Address, ClusterId, Key, Kind, Object},
    ownership::{Inventory, Ledger, MARKER, Marker, ON_DELETE, OWNER_UID, Reading},
};

const RECONCILE_AT: &str = "reconcilia.dev/reconcile-at";

/// Starts listening, with what the caches already hold as the first arrivals.
pub(super) fn listen(controller: &Arc<Controller>) {
    let Controller { primaries, settings, dependents, .. } = &**controller;
    let asks_author = primaries.ask_author() || !settings.trigger_tests.is_empty();
    let route = if asks_author { relayed } else { direct };
    let listener = controller
        .tasks
        .on_primary
        .get_or_init(|| if_served(controller, route(controller, Box::new(on_primary))))
        .clone();
    primaries.selected.listen(move |change| listener(change));
    if let Some(held) = &primaries.held {
        let listener = controller
            .tasks
            .on_held
            .get_or_init(|| if_served(controller, route(controller, Box::new(on_held))))
            .clone();
        held.listen(move |change| listener(change));
    }
    let weak = Arc::downgrade(controller);
    dependents.owned.subscribe(move |cache| {
        let Some(controller) = weak.upgrade() else { return };
        let (cluster, kind) = (cache.cluster, cache.spec.kind.clone());
        let listener = direct(&controller, Box::new(move |it, change| on_dependent(it, cluster, &kind, change)));
        cache.listen(move |change| listener(change));
        if has_edit_test(&controller, cache) {
            let kind = cache.spec.kind.clone();
            let listener = relayed(&controller, Box::new(move |it, change| on_edit(it, &kind, change)));
            cache.listen(move |change| listener(change));
        }
    });
    dependents.observers.values().for_each(|observer| listen_to_observer(controller, observer));
    for observers in dependents.mixed_observers.values() {
        let weak = Arc::downgrade(controller);
        observers.subscribe(move |observer| weak.upgrade().iter().for_each(|it| listen_to_observer(it, observer)));
    }
    if let Some(registry) = &dependents.registry {
        let listener = direct(controller, Box::new(on_secret));
        registry.secrets.listen(move |change| listener(change));
    }
    if let Some(pods) = &dependents.pods {
        let listener = direct(controller, Box::new(on_pod));
        pods.cache.listen(move |change| listener(change));
    }
    for (source, cache) in settings.sources.iter().zip(&controller.sources) {
        listen_to_source(controller, cache, &source.map);
    }
}

fn listen_to_observer(controller: &Arc<Controller>, observer: &Arc<Observer>) {
    let weak = Arc::downgrade(observer);
    let readers = move |change: &Change| Some(weak.upgrade()?.readers(&change.states().next()?.key));
    let listener =
        direct(controller, Box::new(move |it, change| trigger(it, change, readers(change).unwrap_or_default())));
    observer.cache.listen(move |change| listener(change));
}

pub(super) fn listen_to_source(controller: &Arc<Controller>, cache: &Cache, map: &Mapper) {
    let (kind, map) = (cache.spec.kind.clone(), map.clone());
    let listener = relayed(controller, Box::new(move |it, change| on_source(it, &kind, &map, change)));
    cache.listen(move |change| listener(change));
}

type OnChange = Box<dyn Fn(&Controller, &Change) + Send + Sync>;

/// A listener that runs in the watch's task, and so must call no function of the author's.
fn direct(controller: &Arc<Controller>, on_change: OnChange) -> Listener {
    let controller = Arc::downgrade(controller);
    Arc::new(move |change| controller.upgrade().iter().for_each(|controller| on_change(controller, change)))
}

/// A listener that runs in a task of its own.
fn relayed(controller: &Arc<Controller>, on_change: OnChange) -> Listener {
    let (listener, tasks) = (direct(controller, on_change), &controller.tasks);
    Arc::new(tasks.relays.spawn(controller.shared.isolation, &tasks.abort, move |change| listener(change)))
}

/// A listener that hears only of the primaries that this replica serves at the time of their change.
fn if_served(controller: &Controller, listener: Listener) -> Listener {
    let share = controller.shared.share().clone();
    Arc::new(move |change| {
        if change.states().next().is_some_and(|primary| share.serves(&primary.key)) {
            listener(change);
        }
    })
}

fn trigger(controller: &Controller, change: &Change, primaries: Vec<Key>) {
    for key in primaries.iter().filter(|key| !is_echo(controller, change, key) && !change.changes_nothing()) {
        controller.queue.trigger(key, !change.initial);
    }
}

/// Whether a change is the watch's report of a write from this very lane.
fn is_echo(controller: &Controller, change: &Change, lane: &Key) -> bool {
    change.writer.as_ref().is_some_and(|writer| writer.controller == controller.number && writer.lane == *lane)
}

fn on_pod(controller: &Controller, change: &Change) {
    let pods = controller.dependents.pods.iter();
    trigger(controller, change, pods.flat_map(|pods| change.states().filter_map(|pod| pods.primary_of(pod))).collect());
}

fn on_source(controller: &Controller, kind: &Kind, map: &Mapper, change: &Change) {
    if change.changes_nothing() {
        return;
    }
    match guarded(|| map(kind, change, &controller.reader)) {
        Ok(primaries) => trigger(controller, change, primaries),
        Err(error) => tracing::warn!("an event of {kind} is passed over: {}", scrubbed(kind, change, &error)),
    }
}

/// The message of an error from an author's function that was given the states of `change`.
fn scrubbed(kind: &Kind, change: &Change, error: &anyhow::Error) -> String {
    let secrets = Secrets::default();
    change.states().for_each(|object| secrets.note(kind, || object.value()));
    secrets.scrub_failure(Failure::of(error)).message
}

fn on_primary(controller: &Controller, change: &Change) {
    let Some(object) = change.states().next() else { return };
    let key = &object.key;
    let admission = change.new.as_ref().map_or(Admission::Refused, |new| controller.primaries.admission(new));
    if let Admission::Unknown(panic) = &admission {
        let (kind, why) = (controller.kind(), scrubbed(controller.kind(), change, panic));
        let message = format!("{kind} {key} is left as it is until it changes, because the filter {why}");
        tracing::warn!("{message}");
        controller.events.warn(object, "FilterFailed", &message);
    }
    let is_admitted = matches!(admission, Admission::Admitted);
    let posted = controller.queue.update(key, |lane, now| {
        if change.rewound || change.listed && change.old.is_none() && lane.has_lost(&object.uid) {
            if lane.current().is_some_and(|current| current.inbox.uid == object.uid) {
                lane.depart(Departure::Unclear, now);
            }
            lane.rewind(&object.uid, now);
        }
        let current = lane.current().filter(|current| current.inbox.uid == object.uid)?;
        // The verdict goes first, so that no job finds a state that is not ours under an earlier state's verdict.
        let was_admitted = current.inbox.set_admitted(is_admitted);
        if !change.listed && object.deleting && change.old.as_ref().is_some_and(|old| !old.deleting) {
            current.inbox.post_deletion(object);
        }
        current.post(change);
        Some((current.inbox.clone(), was_admitted))
    });
    let Some((inbox, was_admitted)) = posted else {
        return if is_admitted {
            arrive(controller, object, change)
        } else {
            on_unreconciled(controller, change, false)
        };
    };
    if let Some(daemons) = inbox.subscription() {
        daemons.changed.raise();
        if !is_admitted || object.deleting || is_paused(&object.meta()) {
            daemons.stop.cancel();
        }
    }
    let needs_pass = match (&admission, &change.old) {
        (Admission::Refused, _) => {
            return controller.queue.update(key, |lane, now| lane.depart(departure(controller, change), now));
        }
        (Admission::Unknown(_), _) => object.deleting || inbox.retains(),
        (Admission::Admitted, _) if !was_admitted => true,
        // After a restore that has left no other trace, a generation may have come round a second time.
        (Admission::Admitted, Some(_)) if change.listed => true,
        (Admission::Admitted, Some(old)) => {
            object.deleting && !old.deleting || calls_for_pass(controller, change, old, object)
        }
        (Admission::Admitted, None) => false,
    };
    if needs_pass {
        controller.queue.update(key, |lane, now| lane.changed(object.deleting, now));
    } else if is_admitted && may_be_late_status(controller, &inbox, change) {
        controller.queue.update(key, |lane, now| (!lane.is_failing()).then(|| lane.trigger(false, now)));
    }
}

/// Whether a change may be the report of an earlier pass. A later pass that has found the status right has written
/// nothing that would make such a write fail.
fn may_be_late_status(controller: &Controller, inbox: &Inbox, change: &Change) -> bool {
    let (Some(old), Some(new)) = (&change.old, &change.new) else { return false };
    controller.keeps_status()
        && change.writer.is_none()
        && inbox.may_be_overwritten(old)
        && status_of(old)["conditions"] != status_of(new)["conditions"]
}

fn departure(controller: &Controller, change: &Change) -> Departure {
    match &change.new {
        None if change.unwatched => Departure::Left,
        None if controller.primaries.selected.spec.selects_all() => Departure::Deleted,
        None => Departure::Unclear,
        Some(_) => Departure::Left,
    }
}

fn arrive(controller: &Controller, object: &Arc<Object>, change: &Change) {
    let mut state = PrimaryState::new(controller.primaries.inbox(object), Phase::Active);
    let first_list = &controller.tasks.first_list;
    state.first_list = (change.initial && !first_list.is_closed()).then(|| first_list.token());
    let is_urgent = !change.initial && !change.changes_nothing() || is_left_unfinished(controller, object);
    controller.queue.update(&object.key, |lane, now| {
        lane.arrive(state, is_urgent, now);
        if object.deleting {
            lane.changed(true, now);
        }
    });
}

/// Whether a primary comes from another replica that had not got to its latest spec.
fn is_left_unfinished(controller: &Controller, primary: &Object) -> bool {
    let share = controller.shared.share();
    let is_unobserved = || status_of(primary)["observedGeneration"].as_i64() != primary.generation;
    share.is_sharded() && share.has_settled.get() && controller.keeps_status() && is_unobserved()
}

fn calls_for_pass(controller: &Controller, change: &Change, old: &Object, new: &Object) -> bool {
    let is_new_generation = old.generation != new.generation;
    if is_echo(controller, change, &new.key) {
        // A handler that changes its own primary's spec leaves a generation that no pass has observed.
        return is_new_generation && controller.keeps_status();
    }
    let (before, after, primaries) = (old.meta(), new.meta(), &controller.primaries);
    let fires = |trigger: &Trigger| match trigger {
        Trigger::Generation => is_new_generation || new.generation.is_none(),
        Trigger::Finalizers => before.finalizers != after.finalizers,
        Trigger::Labels => before.labels != after.labels,
        Trigger::Annotations => before.annotations != after.annotations,
        Trigger::Any => true,
    };
    let has_lost_finalizer = || {
        primaries.needs_finalizer(new)
            && !new.deleting
            && primaries.finalizer.other_holder(&after).is_none()
            && primaries.finalizer_patch(&after).is_some()
    };
    // A pass too many changes nothing, whereas a pass too few would. So a test that gives no answer counts as a yes.
    let says_so = |test: &dyn Fn(&Object, &Object) -> anyhow::Result<bool>| {
        guarded(|| Ok(test(old, new).unwrap_or(true))).unwrap_or_else(|panic| {
            let why = scrubbed(controller.kind(), change, &panic);
            tracing::warn!("the test of `also_trigger_if` on {} {} {why}", controller.kind(), new.key);
            true
        })
    };
    controller.settings.triggers.iter().any(fires)
        || [PAUSED, RECONCILE_AT, ON_DELETE].iter().any(|name| before.annotation(name) != after.annotation(name))
        || Inventory::runs_differ(controller.identity(), &before, &after)
        || Ledger::differ(controller.identity(), &before, &after)
        || has_lost_finalizer()
        || primaries.needs_finalizer(old) != primaries.needs_finalizer(new)
        || controller.settings.trigger_tests.iter().any(|test| says_so(test))
}

fn on_held(controller: &Controller, change: &Change) {
    if let Some(object) = change.states().next().filter(|_| change.rewound) {
        controller.queue.update(&object.key, |lane, now| lane.rewind(&object.uid, now));
    }
    on_unreconciled(controller, change, change.new.as_ref().is_some_and(|new| controller.primaries.will_admit(new)));
}

/// Deals with a change to a primary that its lane does not reconcile. One that `is_admitted` is about to arrive.
fn on_unreconciled(controller: &Controller, change: &Change, is_admitted: bool) {
    let Some(object) = change.states().next() else { return };
    let (key, primaries) = (&object.key, &controller.primaries);
    // A watch that lags may report a primary that an answer has shown to be gone, and whose hooks have run.
    let exists = change.new.is_some() && primaries.cached(key).is_some_and(|cached| cached.uid == object.uid);
    let is_ours_to_finalise = exists && !is_admitted && primaries.is_held_by_us(object);
    let state = is_ours_to_finalise.then(|| PrimaryState::new(primaries.inbox(object), Phase::OutOfScope));
    let leaves_some = change.new.is_none() && controller.dependents.has_traces_of(key);
    // Two reconcilers that both hold it would otherwise answer each other's status for ever.
    let is_passed_over = controller.settings.name.is_some() && is_about_status(change);
    controller.queue.update(key, |lane, now| {
        if let Some(resident) = lane.out_of_scope(&object.uid).filter(|_| is_passed_over) {
            return resident.post(change);
        }
        state.into_iter().for_each(|state| lane.hold_out_of_scope(state, now));
        lane.out_of_scope(&object.uid).into_iter().for_each(|resident| resident.post(change));
        lane.wake_out_of_scope(now);
        if leaves_some {
            lane.suspect(controller.shared.orphan_grace, true, now);
        }
    });
}

fn is_about_status(change: &Change) -> bool {
    let (Some(old), Some(new), false) = (&change.old, &change.new, change.listed) else { return false };
    let (before, after) = (old.meta(), new.meta());
    new.generation.is_some()
        && (old.generation, old.deleting) == (new.generation, new.deleting)
        && (&before.labels, &before.annotations) == (&after.labels, &after.annotations)
        && before.finalizers == after.finalizers
}

fn on_dependent(controller: &Controller, cluster: ClusterId, kind: &Kind, change: &Change) {
    if change.changes_nothing() {
        return;
    }
    let read = |object: &Arc<Object>| Marker::read(kind, &object.key, &object.meta());
    let new = change.new.as_ref().map(read);
    if let (Some(Reading::Unreadable(why)), Some(object)) = (&new, &change.new) {
        tracing::warn!("{kind} {} {why}, so it is left alone", object.key);
    }
    let is_unmarked = !change.unwatched && !change.rewound && matches!(new, None | Some(Reading::Unmarked));
    let views = |reading: Option<Reading>| reading.map(|it| controller.owned().views(cluster, it)).unwrap_or_default();
    let is_same = change.old.as_ref().zip(change.new.as_ref()).is_some_and(|(old, new)| new.is_same_beside_status(old));
    let new = views(new);
    let old = if is_same { new.clone() } else { views(change.old.as_ref().map(read)) };
    let is_news = |marker: &&Marker| !is_echo(controller, change, &marker.owner.id.key());
    let is_among = |all: &[Marker], marker: &Marker| all.iter().any(|other| other.owner == marker.owner);
    let is_tested =
        |marker: &Marker| cluster == ClusterId::HOME && edit_test(controller, kind, marker, change).is_some();
    for marker in new.iter().filter(is_news) {
        let is_tested = is_tested(marker);
        let owner = marker.owner.id.key();
        let is_covered = controller.primaries.cover(&owner);
        controller.queue.update(&owner, |lane, now| {
            // It may come from a write that was still on its way when another instance took the primary over.
            lane.recall(|state| *state.inbox.uid == marker.owner.uid && state.moved_at.is_some());
            if !is_tested {
                lane.trigger(!change.initial, now);
            }
            lane.wake_out_of_scope(now);
            if is_covered {
                lane.suspect(controller.shared.orphan_grace, !is_among(&old, marker), now);
            }
        });
    }
    for marker in old.iter().filter(|marker| !is_among(&new, marker)).filter(is_news) {
        let address = Address::new(cluster, kind, &marker.object.key());
        controller.queue.update(&marker.owner.id.key(), |lane, now| {
            for inbox in lane.residents().map(|resident| &resident.inbox) {
                // An object that has left the watch may only have lost its labels.
                if change.new.is_none() {
                    inbox.post_unconfirmed(&address);
                }
                if *inbox.uid == marker.owner.uid && is_unmarked && !marker.retain && !inbox.retains() {
                    inbox.histories.edit(&address, |history| history.departed = change.old.clone());
                }
            }
            lane.trigger(!change.initial, now);
            lane.wake_out_of_scope(now);
        });
    }
}

fn has_edit_test(controller: &Controller, cache: &Cache) -> bool {
    let tests_it = |node: &Managed| node.trigger_if.is_some() && node.kind == cache.spec.kind;
    cache.cluster == ClusterId::HOME && controller.dependents.declared.managed().any(tests_it)
}

/// The `trigger_if` that decides on a change. None does where the change bears on whose the object is, or on its end.
fn edit_test<'a>(controller: &'a Controller, kind: &Kind, marker: &Marker, change: &Change) -> Option<&'a ChangeTest> {
    let node = controller.dependents.declared.node(&marker.node)?.managed().filter(|node| node.kind == *kind)?;
    let (test, old, new) = (node.trigger_if.as_ref()?, change.old.as_ref()?, change.new.as_ref()?);
    let (before, after) = (old.meta(), new.meta());
    let has_same_owner = before.annotation(MARKER) == after.annotation(MARKER)
        && before.labels.get(OWNER_UID) == after.labels.get(OWNER_UID)
        && before.owner_references == after.owner_references;
    (has_same_owner && !new.deleting && !change.rewound).then_some(test)
}

/// Deals with the changes that `on_dependent` has left to the author. A test that gives no answer counts as a yes.
fn on_edit(controller: &Controller, kind: &Kind, change: &Change) {
    let Some((old, new)) = change.old.as_ref().zip(change.new.as_ref()) else { return };
    let says_so = |test: &ChangeTest| {
        guarded(|| test(old, new)).unwrap_or_else(|error| {
            tracing::warn!("the test of `trigger_if` on {kind} {}: {}", new.key, scrubbed(kind, change, &error));
            true
        })
    };
    let mut markers = controller.owned().views(ClusterId::HOME, Marker::read(kind, &new.key, &new.meta()));
    markers.retain(|marker| edit_test(controller, kind, marker, change).is_some_and(says_so));
    trigger(controller, change, markers.iter().map(|marker| marker.owner.id.key()).collect());
}

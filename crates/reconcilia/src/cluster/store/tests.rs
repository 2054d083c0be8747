//! A simulated server with one key, our writes, somebody else's, and a watch that lags or restarts.

use std::collections::{HashSet, VecDeque};

use super::*;
use crate::cluster::recheck::Outstanding;

fn object(uid: u64, version: u64) -> Arc<Object> {
    let json = format!(r#"{{"metadata":{{"name":"a","uid":"{uid}","resourceVersion":"{version}"}}}}"#);
    Arc::new(Object::parse(&json).unwrap())
}

#[derive(Default)]
struct World {
    store: Store,
    clock: u64,
    live: Option<Arc<Object>>,
    /// Events that the watch has yet to deliver: the state, and whether it is a deletion.
    wire: VecDeque<(Arc<Object>, bool)>,
    ours: HashSet<u64>,
    relisted: bool,
}

impl World {
    fn write(&mut self, delete: bool) -> Known {
        self.clock += 1;
        let state = object(self.live.as_ref().map_or(self.clock, |live| live.uid.parse().unwrap()), self.clock);
        let delete = delete && self.live.is_some();
        self.wire.push_back((state.clone(), delete));
        self.live = (!delete).then(|| state.clone());
        if delete { Known::Absent(state.uid.clone()) } else { Known::Present(state) }
    }

    fn deliver(&mut self) {
        let Some((state, deleted)) = self.wire.pop_front() else { return };
        self.store.advance("", state.version);
        let changes = if deleted { self.store.removed(state) } else { self.store.applied(state) };
        self.check(&changes);
    }

    fn relist(&mut self) {
        self.wire.clear();
        self.relisted = true;
        let mut relist = self.store.begin_relist();
        if let Some(live) = self.live.clone() {
            self.store.listed(&mut relist, live);
        }
        self.store.end_relist(relist, "", self.clock);
    }

    fn check(&self, changes: &[Change]) {
        for change in changes {
            let ours = self.ours.contains(&change.states().next().unwrap().version);
            assert!(ours || change.writer.is_none(), "a stranger's change was taken for an echo");
            assert!(!ours || change.writer.is_some() || self.relisted, "an echo was not recognised");
        }
    }

    fn is_current(&self) -> bool {
        self.store.get(&Key::named("a")).map(|object| object.version) == self.live.as_ref().map(|live| live.version)
    }
}

#[test]
fn reads_see_our_writes_and_only_our_writes_are_echoes() {
    let (key, writer) = (Key::named("a"), Writer { controller: 0, lane: Key::named("owner") });
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = World::default();
        let index = world.store.add_index(Arc::new(|object| vec![object.version.to_string()]));
        world.store.advance("", 0);
        for _ in 0..25 {
            match rng.u8(..12) {
                0..=1 => drop(world.write(rng.bool())),
                // Our writes depend on the version that we read.
                2..=6 if world.is_current() => {
                    world.store.begin_write(&key);
                    let answer = world.write(rng.u8(..3) == 0);
                    world.ours.insert(world.clock);
                    let overtaken = rng.u8(..4) == 0;
                    if overtaken {
                        world.write(rng.bool());
                    }
                    (0..rng.u8(..4)).for_each(|_| world.deliver());
                    world.store.learn(&key, answer, world.store.now(), Some(&writer));
                    let changes = world.store.end_write(&key);
                    world.check(&changes);
                    assert!(overtaken || world.is_current(), "seed {seed}");
                }
                7 if seed % 2 == 0 => world.relist(),
                _ => world.deliver(),
            }
            let shown = world.store.get(&key).map(|object| object.version.to_string());
            let indexed: Vec<_> = world.store.index_values(index);
            assert_eq!(indexed, Vec::from_iter(shown), "seed {seed}");
        }
        (0..world.wire.len()).for_each(|_| world.deliver());
        assert!(world.is_current(), "seed {seed}");
        assert!(world.store.pending.is_empty(), "seed {seed}: something is kept after the watch caught up");
    }
}

#[test]
fn a_relist_reports_what_we_made_and_lost_in_the_gap() {
    let mut world = World::default();
    let made = world.write(false);
    world.store.learn(&Key::named("a"), made, world.store.now(), None);
    world.write(true);
    let relist = world.store.begin_relist();
    let changes = world.store.end_relist(relist, "", world.clock);
    assert!(matches!(changes[..], [Change { old: Some(_), new: None, writer: None, .. }]));
    assert!(world.is_current());
}

#[test]
fn an_answer_that_comes_after_a_relist_without_its_object_is_reported_as_a_departure() {
    let (key, writer) = (Key::named("a"), Writer { controller: 0, lane: Key::named("owner") });
    for is_write in [true, false] {
        let mut world = World::default();
        let sent = world.store.now();
        is_write.then(|| world.store.begin_write(&key));
        let made = world.write(false);
        world.write(true);
        world.relist();
        let mut changes = world.store.learn(&key, made, sent, is_write.then_some(&writer));
        changes.extend(world.store.end_write(&key));
        assert!(matches!(changes[..], [Change { old: Some(_), new: None, writer: None, .. }]), "{changes:?}");
        assert!(world.is_current());
    }
}

#[test]
fn an_exit_from_the_selector_is_an_echo_only_if_our_write_caused_it() {
    let (key, writer) = (Key::named("a"), Writer { controller: 0, lane: Key::named("owner") });
    for (our_version, is_echo) in [(2, true), (3, false)] {
        let mut store = Store::default();
        store.applied(object(1, 1));
        store.learn(&key, Known::Unselected { uid: "1".into(), version: our_version }, store.now(), Some(&writer));
        assert!(store.get(&key).is_none());
        store.advance("", 2);
        assert_eq!(store.removed(object(1, 2))[0].writer.is_some(), is_echo);
    }
}

#[test]
fn a_tracker_gives_each_keys_net_change_and_keeps_nothing_of_what_came_and_went() {
    let mut store = Store::default();
    store.applied(object(1, 1));
    let tracker = store.add_tracker();
    let versions = |store: &mut Store| {
        let version = |state: Option<Arc<Object>>| state.map(|state| state.version);
        Vec::from_iter(store.take_tracked(tracker).into_iter().map(|change| (version(change.old), version(change.new))))
    };
    assert_eq!(versions(&mut store), [(None, Some(1))]);
    store.applied(object(1, 2));
    store.removed(object(1, 3));
    assert_eq!(versions(&mut store), [(Some(1), None)]);
    store.applied(object(4, 4));
    store.removed(object(4, 5));
    assert_eq!(versions(&mut store), []);
}

#[test]
fn a_list_that_cannot_follow_on_what_the_watch_has_shown_gives_a_restore_away() {
    let mut store = Store::default();
    store.advance("", 20);
    store.applied(object(1, 10));
    let relist = store.begin_relist();
    let is_belied = |uid, version| store.is_belied_by(&relist, &object(uid, version));
    assert!(!is_belied(1, 10) && !is_belied(1, 21) && !is_belied(2, 21));
    assert!(is_belied(1, 9), "it is older");
    assert!(is_belied(1, 15) && is_belied(2, 10), "the watch would have shown it");
}

#[test]
fn a_version_that_comes_round_again_with_other_content_is_a_change() {
    let with_data = |data: &str| {
        let json = format!(r#"{{"metadata":{{"name":"a","uid":"1","resourceVersion":"10"}},"data":"{data}"}}"#);
        Arc::new(Object::parse(&json).unwrap())
    };
    let mut store = Store::default();
    store.advance("", 10);
    store.applied(with_data("future"));
    let mut relist = store.begin_relist();
    assert_eq!(store.listed(&mut relist, with_data("present")).len(), 1);
    assert_eq!(store.get(&Key::named("a")).unwrap().value()["data"], "present");
}

#[test]
fn a_list_that_brings_back_what_a_namesake_had_replaced_shows_a_restore_although_its_versions_are_higher() {
    let state = |uid: &str, version: u64| {
        let metadata = serde_json::json!({"name": "a", "uid": uid, "resourceVersion": version.to_string()});
        Arc::new(Object::parse(&serde_json::json!({"metadata": metadata}).to_string()).unwrap())
    };
    for is_namesake_gone_too in [false, true] {
        let (mut store, key) = (Store::default(), Key::named("a"));
        store.applied(state("old", 1));
        let begun_before = store.begin_relist();
        let answers = [Known::Absent("old".into()), Known::Present(state("new", 3)), Known::Absent("new".into())];
        for known in answers.into_iter().take(2 + usize::from(is_namesake_gone_too)) {
            store.learn(&key, known, store.now(), None);
        }
        let begun_after = store.begin_relist();
        assert!(store.is_belied_by(&begun_after, &state("old", 100)));
        assert!(
            !store.is_belied_by(&begun_before, &state("old", 2))
                && !store.is_belied_by(&begun_after, &state("next", 9))
        );
    }
}

#[test]
fn an_answer_does_not_outlast_an_earlier_exit_from_a_field_selector() {
    let (mut store, key) = (Store::default(), Key::named("a"));
    store.advance("", 9);
    store.applied(object(1, 9));
    store.learn(&key, Known::Present(object(1, 11)), store.now(), None);
    store.advance("", 10);
    assert_eq!(store.left_or_removed(object(1, 10)).len(), 1);
    assert!(store.get(&key).is_none() && store.pending.is_empty());
}

#[test]
fn a_state_that_was_passed_over_is_taken_in_only_while_it_is_the_latest_that_the_watch_has_shown() {
    let (key, primary, mut store) = (Key::named("a"), Key::named("owner"), Store::default());
    let owners = Owners::of(&[primary.clone(), Key::named("other")]);
    store.pass_over(&object(1, 5), owners);
    assert_eq!((store.passed_over().of(&primary), store.passed_over().of(&key)), (vec![key.clone()], vec![]));
    assert!([4, 6].iter().all(|version| store.take_in(object(1, *version)).is_empty()) && store.get(&key).is_none());
    assert_eq!(store.take_in(object(1, 5)).len(), 1);
    assert!(store.passed_over().of(&primary).is_empty() && store.get(&key).is_some());

    store.evict(&object(1, 5), Owners::of(std::slice::from_ref(&primary)));
    assert_eq!((store.passed_over().of(&primary).len(), store.get(&key).is_some()), (1, false));
    store.removed(object(1, 6));
    assert!(store.take_in(object(1, 5)).is_empty() && store.get(&key).is_none());

    store.pass_over(&object(2, 7), owners);
    let relist = store.begin_relist();
    store.end_relist(relist, "", 8);
    assert!(store.passed_over().of(&primary).is_empty());
}

#[test]
fn a_watch_has_reached_a_list_only_once_it_shows_nothing_older() {
    for seed in 0..2000 {
        let (mut rng, mut world) = (fastrand::Rng::with_seed(seed), World::default());
        let mut stir = |world: &mut World| {
            (0..rng.u8(..6)).for_each(|_| if rng.bool() { world.deliver() } else { drop(world.write(rng.bool())) })
        };
        stir(&mut world);
        let (listed, version) = (world.live.clone(), world.clock);
        stir(&mut world);
        let has_reached = |world: &World| {
            let listed = listed.iter().map(|it| (it.key.clone(), it.version)).collect();
            Outstanding::new(&world.store, "", listed, version).is_met_by(&world.store)
        };
        let shown = world.store.get(&Key::named("a")).map(|it| it.version);
        let is_past_it = world.store.progress_at(&Key::named("a")) > Some(version);
        assert_eq!(has_reached(&world), is_past_it || shown == listed.as_ref().map(|it| it.version), "seed {seed}");
        while !world.wire.is_empty() {
            world.deliver();
        }
        assert!(has_reached(&world), "seed {seed}");
    }
}

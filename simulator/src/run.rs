//! One run of a scenario: the storm, and then the calm in which all must come right.

use std::{cell::Cell, panic::AssertUnwindSafe, sync::Once};

use serde_json::json;

use crate::{
    cluster::Cluster,
    oracle::{Rule, Violation, awaited_request, check_converged, obstacles, released_from},
    scenario::{STORM, Scenario},
    server::{Address, Kind, Object, Verb},
    tally::Tally,
    time::{Millis, SECOND, seconds},
    trace::{Topic, Trace},
    users::{self, CONTESTED, HOLD},
    world::World,
};

/// How long the operator has to converge. A stalled watch alone takes a minute, and so can a fight's longest pause.
const PATIENCE: Millis = 300 * SECOND;
/// How long it must then send no write. Every timer, poll, sweep and watch comes round in this time.
const QUIET: Millis = 60 * SECOND;

/// What has come of a scenario.
pub struct Run {
    #[allow(missing_docs)]
    pub violation: Option<Violation>,
    pub(crate) tally: Tally,
    pub(crate) trace: Trace,
}

thread_local! {
    /// The first panic on this thread in the current run, if there is a run. The runtime catches panics, and goes on.
    static PANIC: Cell<Option<Option<String>>> = const { Cell::new(None) };
}

fn note_panics() {
    let earlier = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match PANIC.take() {
        Some(first) => PANIC.set(Some(first.or_else(|| Some(panic.to_string())))),
        None => earlier(panic),
    }));
}

impl Run {
    /// Runs a scenario on this thread, to its end or to its first violation.
    pub fn of(scenario: &Scenario) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(note_panics);
        let mut world = World::new(scenario);
        PANIC.set(Some(None));
        let result = std::panic::catch_unwind(AssertUnwindSafe(|| live(&mut world, scenario))).unwrap_or(Ok(()));
        let violation = PANIC.take().flatten().map_or(result, |panic| Rule::NoCrash.broken(None, panic)).err();
        Self { violation, tally: Tally::of(&world.cluster), trace: std::mem::take(&mut world.cluster.trace) }
    }

    /// Every line of its trace.
    pub fn trace(&self) -> String {
        self.trace.to_string()
    }

    /// What led to its violation.
    pub fn story(&self) -> String {
        self.trace.story(self.violation.as_ref().and_then(|violation| violation.site.as_ref()))
    }
}

fn live(world: &mut World, scenario: &Scenario) -> Result<(), Violation> {
    world.run_for(STORM)?;
    world.stop_faults();
    world.cluster.tell(Topic::Cause, "the faults stop".into());
    converge(world, |_| Ok(()))?;

    converge(world, clear_obstacles)?;
    world.shake(&scenario.aftershock)?;
    converge(world, clear_obstacles)?;
    fall_quiet(world)?;
    world.cluster.tell(Topic::Cause, "every process is restarted".into());
    let restarted_at = world.cluster.now;
    world.restart_all();
    world.run_for(QUIET / 2)?;
    check_no_write_since(world, restarted_at)?;

    converge(world, delete_sites)
}

/// Waits for convergence. Meanwhile other controllers let go, and users do what `help` says.
fn converge(world: &mut World, help: fn(&mut Cluster) -> Result<(), Violation>) -> Result<(), Violation> {
    let deadline = world.cluster.now + PATIENCE;
    loop {
        let moves = world.cluster.moves;
        let_go(&mut world.cluster)?;
        help(&mut world.cluster)?;
        world.run_for(2 * SECOND)?;
        let converged = check_converged(&world.cluster.ledger, world.installations(), world.cluster.objects());
        match world.check_buckets_are_held().and(converged) {
            Ok(excuses) if world.cluster.moves == moves => {
                world.cluster.ledger.excused.extend(excuses);
                return Ok(());
            }
            Err(violation) if world.cluster.now > deadline => return Err(violation),
            Ok(_) if world.cluster.now > deadline => {
                return Rule::Converges.broken(None, "obstacles keep coming".into());
            }
            _ => {}
        }
    }
}

/// Waits until no write has been sent for a while. What was under way when the faults stopped may yet land.
fn fall_quiet(world: &mut World) -> Result<(), Violation> {
    let deadline = world.cluster.now + PATIENCE;
    loop {
        let began = world.cluster.now;
        world.run_for(QUIET)?;
        let quiet = check_no_write_since(world, began);
        converge(world, clear_obstacles)?;
        if check_no_write_since(world, began).is_ok() || world.cluster.now > deadline {
            return quiet;
        }
    }
}

fn check_no_write_since(world: &World, time: Millis) -> Result<(), Violation> {
    let Some((at, request)) = world.last_write.as_ref().filter(|(at, _)| *at >= time) else { return Ok(()) };
    let site = Some(&request.address).filter(|address| address.kind == Kind::Site);
    Rule::QuietWhenConverged
        .broken(site, format!("\"{request}\" is sent at {}, although nothing differs", seconds(*at)))
}

fn all(cluster: &Cluster, is_wanted: impl Fn(&Object) -> bool) -> Vec<std::rc::Rc<Object>> {
    cluster
        .objects()
        .filter(|object| is_wanted(object))
        .filter_map(|object| cluster.get(&object.address).cloned())
        .collect()
}

fn let_go(cluster: &mut Cluster) -> Result<(), Violation> {
    for held in all(cluster, |object| object.has_finalizer(HOLD)) {
        users::set_finalizer(cluster, &held, HOLD, false)?;
    }
    users::create_namespaces(cluster)
}

/// Lets the sites stop contending, deletes whatever else is in their way, and asks for what they have lost.
fn clear_obstacles(cluster: &mut Cluster) -> Result<(), Violation> {
    for site in all(cluster, |object| object.address.kind == Kind::Site) {
        let without = |list: &str| {
            let names = site.value["spec"][list].as_array().into_iter().flatten();
            Vec::from_iter(names.filter(|name| name.as_str().is_some_and(|name| !name.ends_with(CONTESTED))))
        };
        let patch = json!({"spec": {"copies": without("copies"), "queues": without("queues")}});
        if cluster.has_commons && site.value["spec"]["revision"] == 2 && site.value["spec"]["cache"] == true {
            users::send(cluster, "ends the conflict", Verb::Merge, &site.address, json!({"spec": {"revision": 0}}))?;
        }
        let find = |address: &Address| cluster.get(address).map(|object| &**object);
        let found = [obstacles(&cluster.ledger, &site, find), released_from(&site, find)].concat();
        let in_the_way: Vec<_> = found.iter().map(|it| it.address.clone()).filter(|it| it.name != CONTESTED).collect();
        if let Some(request) = awaited_request(&cluster.ledger, &site, |address| cluster.get(address).map(|it| &**it)) {
            users::ask(cluster, &site, request)?;
        }
        in_the_way.iter().try_for_each(|address| users::delete(cluster, address, "Background"))?;
        if ["copies", "queues"].iter().any(|list| patch["spec"][list] != site.value["spec"][list]) {
            users::send(cluster, "takes the contested names out", Verb::Merge, &site.address, patch)?;
        }
    }
    Ok(())
}

fn delete_sites(cluster: &mut Cluster) -> Result<(), Violation> {
    let sites = all(cluster, |object| object.address.kind == Kind::Site && !object.is_terminating());
    sites.iter().try_for_each(|site| users::delete(cluster, &site.address, "Background"))
}

//! The queue and its lanes on a paused clock, with simulated handlers and the real order of a primary's last steps.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use futures::FutureExt;
use tokio::time::sleep;

use super::*;
use crate::{
    apply::Inbox,
    environment::Environment,
    failure::Backoff,
    runtime::{
        lane::Departure,
        period::Period,
        retry_budget::RetryBudget,
        schedule::{RateLimit, Timers, Timing},
        state::{Phase, PrimaryState, Step},
    },
};

const MS: Duration = Duration::from_millis(1);
const WORKERS: usize = 2;

/// One primary as the cluster has it.
#[derive(Default)]
struct Sim {
    uid: u32,
    /// How often it has changed, and how many of those changes a successful pass has seen.
    changes: AtomicU32,
    seen: AtomicU32,
    deleting: AtomicBool,
    departed: AtomicBool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Happened {
    Passed,
    Ticked,
    Took(Step),
    Gone,
}

struct World {
    rng: Mutex<fastrand::Rng>,
    failing: AtomicBool,
    primaries: Mutex<BTreeMap<String, Arc<Sim>>>,
    busy: Mutex<BTreeMap<Key, JobKind>>,
    /// Each job's lane and start, and what succeeded.
    starts: Mutex<Vec<(Key, Instant)>>,
    history: Mutex<Vec<(Key, u32, Happened)>>,
    violations: Mutex<Vec<&'static str>>,
}

impl World {
    fn new(seed: u64, failing: bool) -> Arc<Self> {
        Arc::new(Self {
            rng: fastrand::Rng::with_seed(seed).into(),
            failing: failing.into(),
            primaries: Mutex::default(),
            busy: Mutex::default(),
            starts: Mutex::default(),
            history: Mutex::default(),
            violations: Mutex::default(),
        })
    }

    fn roll(&self, sides: u32) -> u32 {
        self.rng.lock().u32(..sides)
    }

    fn primary(&self, inbox: &Inbox) -> Arc<Sim> {
        self.primaries.lock()[&format!("{} {}", inbox.key, inbox.uid)].clone()
    }

    fn arrive(&self, queue: &Queue, key: &Key, uid: u32, urgent: bool) -> Arc<Sim> {
        let state = PrimaryState::new(Inbox::for_test(key, &uid.to_string()), Phase::Active);
        let life = Arc::new(Sim { uid, ..Sim::default() });
        self.primaries.lock().insert(format!("{key} {uid}"), life.clone());
        queue.update(key, |lane, now| lane.arrive(state, urgent, now));
        life
    }

    async fn handle(&self, state: &PrimaryState, what: Happened) -> anyhow::Result<()> {
        sleep(MS * (1 + self.roll(20))).await;
        anyhow::ensure!(!self.failing.load(SeqCst) || self.roll(3) != 0, "failed");
        self.history.lock().push((state.inbox.key.clone(), self.primary(&state.inbox).uid, what));
        Ok(())
    }

    async fn finalise(&self, state: &mut PrimaryState) -> anyhow::Result<()> {
        for step in state.remaining_steps(true) {
            self.handle(state, Happened::Took(step)).await?;
            state.complete(step);
        }
        Ok(())
    }

    async fn job(&self, kind: JobKind, state: &mut PrimaryState) -> anyhow::Result<Timers> {
        let (life, running) = (self.primary(&state.inbox), Timers::Run(vec![Period::every(MS * 30)]));
        match kind {
            JobKind::Pass if life.deleting.load(SeqCst) => self.finalise(state).await.map(|()| Timers::Halt),
            JobKind::Pass => {
                let changes = life.changes.load(SeqCst);
                self.handle(state, Happened::Passed).await?;
                life.seen.store(changes + 1, SeqCst);
                Ok(running)
            }
            JobKind::Tick(_) => self.handle(state, Happened::Ticked).await.map(|()| running),
            JobKind::End(_) => {
                self.finalise(state).await?;
                self.handle(state, Happened::Gone).await.map(|()| Timers::Unchanged)
            }
            _ => sleep(MS * 5).map(|()| Ok(Timers::Unchanged)).await,
        }
    }
}

impl Work for World {
    fn may_start(&self, _: &Key) -> bool {
        true
    }

    fn run(
        self: Arc<Self>,
        key: Key,
        mut job: Job,
        _: Arc<Effort>,
    ) -> impl Future<Output = (Job, Done)> + Send + 'static {
        let life = self.primary(&job.state.as_ref().expect("the lane has no state to lend").inbox);
        let is_ending = life.deleting.load(SeqCst) || life.departed.load(SeqCst);
        let is_free = self.busy.lock().insert(key.clone(), job.kind).is_none();
        let workers = self.busy.lock().values().filter(|kind| **kind != JobKind::Section).count();
        let checks = [
            (!is_free, "two jobs in one lane"),
            (workers > WORKERS, "too many jobs"),
            (
                matches!(job.kind, JobKind::Tick(_) | JobKind::Section) && is_ending,
                "a tick or a section after deletion began",
            ),
        ];
        self.violations.lock().extend(checks.into_iter().filter_map(|(broken, what)| broken.then_some(what)));
        self.starts.lock().push((key.clone(), Instant::now()));
        async move {
            let result = self.job(job.kind, job.state.as_mut().unwrap()).await;
            self.busy.lock().remove(&key);
            (job, result.map_or(Done::retry(When::Backoff), |timers| Done { timers, ..Done::FINISHED }))
        }
    }
}

fn rules() -> Rules {
    Rules {
        budget: Arc::new(RetryBudget::new(Default::default())),
        backoff: Backoff { first: MS * 5, most: MS * 80 },
        resync: None,
        rate: None,
        timers: Vec::new(),
        environment: Environment::seeded(0),
    }
}

/// Runs a queue for as long as `script` does.
async fn drive(rules: Rules, workers: usize, world: &Arc<World>, script: impl AsyncFnOnce(&Queue)) {
    let (queue, stop) = (
        Queue::new(rules, Arc::new(Share::new(false)), Arc::new(Metrics::new()), String::new()),
        CancellationToken::new(),
    );
    let script = script(&queue).map(|()| stop.cancel());
    tokio::join!(
        queue.run(world.clone(), Concurrency { workers, slow: 0 }, crate::signal::Signal::new(()).changes(), &stop),
        script
    );
}

#[tokio::test(start_paused = true)]
async fn lanes_keep_their_order_under_random_events_and_failures() {
    let mut ticks = 0;
    for seed in 0..150 {
        let (world, mut lives) = (World::new(seed, true), Vec::new());
        let rules = Rules {
            timers: vec![Timing::default()],
            rate: (seed % 3 == 0).then_some(RateLimit { passes: 2, span: MS * 50 }),
            environment: Environment::seeded(seed),
            ..rules()
        };
        drive(rules, WORKERS, &world, async |queue| {
            for uid in 0..80 {
                let key = Key::named(&world.roll(3).to_string());
                let current = queue.update(&key, |lane, _| lane.current().map(|current| current.inbox.clone()));
                match (current, world.roll(12)) {
                    (None, _) => lives.push((key.clone(), world.arrive(queue, &key, uid, true))),
                    (Some(inbox), 0) => {
                        world.primary(&inbox).departed.store(true, SeqCst);
                        queue.update(&key, |lane, now| lane.depart(Departure::Deleted, now));
                    }
                    (Some(inbox), 1) => queue.update(&key, |lane, now| lane.request_section(&inbox, now)),
                    (Some(inbox), roll) => {
                        let life = world.primary(&inbox);
                        life.changes.fetch_add(1, SeqCst);
                        life.deleting.fetch_or(roll == 2, SeqCst);
                        queue.update(&key, |lane, now| {
                            if roll < 8 { lane.changed(roll == 2, now) } else { lane.trigger(false, now) }
                        });
                    }
                }
                sleep(MS * world.roll(40)).await;
            }
            world.failing.store(false, SeqCst);
            sleep(Duration::from_secs(3)).await;
        })
        .await;

        assert_eq!(*world.violations.lock(), [""; 0], "seed {seed}");
        let history = world.history.lock();
        for (key, life) in &lives {
            let in_lane: Vec<_> = history.iter().filter(|(lane, ..)| lane == key).collect();
            assert!(in_lane.is_sorted_by_key(|(_, uid, _)| *uid), "seed {seed}: a namesake began before the end");
            let own: Vec<_> = in_lane.iter().filter(|(_, uid, _)| *uid == life.uid).map(|(.., what)| *what).collect();
            assert_ne!(own.first(), Some(&Happened::Ticked), "seed {seed}: a tick came before the first pass");
            ticks += own.iter().filter(|what| **what == Happened::Ticked).count();

            let once = [Step::BeforeTeardown, Step::Cleanup, Step::Release].map(Happened::Took);
            let ending: Vec<_> =
                own.iter().copied().filter(|what| once.contains(what) || *what == Happened::Gone).collect();
            match (life.deleting.load(SeqCst), life.departed.load(SeqCst)) {
                (_, true) => assert_eq!(ending, [&once[..], &[Happened::Gone]].concat(), "seed {seed}"),
                (true, _) => assert_eq!(ending, once, "seed {seed}"),
                _ => {
                    assert_eq!(life.seen.load(SeqCst), life.changes.load(SeqCst) + 1, "seed {seed}: a trigger was lost")
                }
            }
            if let Some(cleanup) = own.iter().position(|what| *what == Happened::Took(Step::Cleanup)) {
                assert_eq!(own[cleanup - 1], Happened::Took(Step::Dependents), "seed {seed}");
            }
        }
    }
    assert!(ticks > 1000, "only {ticks} ticks");
}

#[tokio::test(start_paused = true)]
async fn urgent_work_overtakes_the_backlog_without_starving_it() {
    let world = World::new(0, false);
    drive(rules(), 1, &world, async |queue| {
        for (name, urgent) in [("backlog", false), ("urgent", true)] {
            (0..9).for_each(|uid| drop(world.arrive(queue, &Key::named(&format!("{name}{uid}")), uid, urgent)));
        }
        sleep(Duration::from_secs(1)).await;
    })
    .await;
    let order: String = world.starts.lock().iter().map(|(key, _)| &key.name()[..1]).collect();
    assert_eq!(order, "buuubuuubuuubbbbbb");
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_delays_changes_and_drops_none() {
    let (world, key, second) = (World::new(0, false), Key::named("a"), Duration::from_secs(1));
    drive(Rules { rate: Some(RateLimit { passes: 2, span: second }), ..rules() }, 1, &world, async |queue| {
        let life = world.arrive(queue, &key, 0, true);
        for _ in 0..100 {
            sleep(MS * 30).await;
            life.changes.fetch_add(1, SeqCst);
            queue.update(&key, |lane, now| lane.changed(false, now));
        }
        sleep(second * 2).await;
        assert_eq!(life.seen.load(SeqCst), 101);
    })
    .await;
    let starts = world.starts.lock();
    assert!(starts.len() >= 6 && starts.windows(3).all(|three| three[2].1 - three[0].1 >= second));
}

#[tokio::test(start_paused = true)]
async fn a_resync_comes_after_its_period_with_jitter() {
    let (world, period) = (World::new(0, false), Duration::from_secs(100));
    drive(Rules { resync: Some(period), ..rules() }, 1, &world, async |queue| {
        world.arrive(queue, &Key::named("a"), 0, true);
        sleep(period * 20).await;
    })
    .await;
    let gaps: Vec<_> = world.starts.lock().windows(2).map(|two| two[1].1 - two[0].1).collect();
    assert!(gaps.len() >= 17 && gaps.iter().all(|gap| (period..period * 111 / 100).contains(gap)), "{gaps:?}");
    assert!(gaps.iter().any(|gap| gap.abs_diff(gaps[0]) > Duration::from_secs(1)), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn a_timer_keeps_its_initial_delay_its_jitter_and_its_idle_time() {
    let (key, second) = (Key::named("a"), Duration::from_secs(1));
    let ticks_at = async |timing: Timing| {
        let (world, began) = (World::new(0, false), Instant::now());
        drive(Rules { timers: vec![timing], ..rules() }, 1, &world, async |queue| {
            world.arrive(queue, &key, 0, true);
            sleep(second).await;
            queue.update(&key, |lane, now| lane.changed(false, now));
            sleep(second * 30).await;
        })
        .await;
        Vec::from_iter(world.starts.lock().iter().skip(2).map(|(_, at)| *at - began))
    };
    assert_eq!(ticks_at(Timing { initial_delay: second * 5, ..Timing::default() }).await[0].as_secs(), 5);
    assert_eq!(ticks_at(Timing { idle: second * 5, ..Timing::default() }).await[0], second * 6);
    let jittered = ticks_at(Timing { jitter: second, ..Timing::default() }).await;
    let longest = jittered.windows(2).map(|two| two[1] - two[0]).max().unwrap();
    assert!((second / 2..second + MS * 60).contains(&longest), "{longest:?}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_kept_for_a_primary_that_is_gone() {
    let world = World::new(0, false);
    drive(Rules { resync: Some(MS * 100), timers: vec![Timing::default()], ..rules() }, 1, &world, async |queue| {
        world.arrive(queue, &Key::named("a"), 0, true);
        sleep(MS * 200).await;
        queue.update(&Key::named("a"), |lane, now| lane.depart(Departure::Deleted, now));
        sleep(MS * 500).await;
        let state = queue.state.lock();
        assert!(state.lanes.is_empty() && state.asleep.is_empty() && state.depth == 0);
    })
    .await;
}

/// A sleeper without a lane would keep the queue from ever getting past it.
#[tokio::test(start_paused = true)]
async fn a_restore_leaves_no_retry_for_a_primary_that_it_disowns() {
    let (key, rules) = (Key::named("a"), rules());
    let queue = Queue::new(self::rules(), Arc::new(Share::new(false)), Arc::new(Metrics::new()), String::new());
    queue.update(&key, |lane, now| {
        lane.hold_out_of_scope(PrimaryState::new(Inbox::for_test(&key, "uid"), Phase::Active), now);
        let job = lane.start(&rules, now).unwrap();
        lane.finish(job, Done::retry(When::Backoff), &rules, now);
    });
    assert_eq!(queue.state.lock().asleep.len(), 1);

    assert!(queue.update(&key, |lane, now| {
        lane.rewind("uid", now);
        lane.next(&rules).is_none() && !lane.is_failing()
    }));
    let state = queue.state.lock();
    assert!(state.lanes.is_empty() && state.asleep.is_empty() && state.depth == 0);
}

#[tokio::test(start_paused = true)]
async fn a_restore_that_disowns_a_primary_during_its_job_lets_its_namesake_go_on() {
    let (key, rules, now, mut lane) = (Key::named("a"), rules(), Instant::now(), Lane::default());
    for uid in ["first", "second"] {
        lane.hold_out_of_scope(PrimaryState::new(Inbox::for_test(&key, uid), Phase::Active), now);
    }
    let job = lane.start(&rules, now).unwrap();
    lane.rewind("first", now);
    lane.finish(job, Done::FINISHED, &rules, now);
    let next = lane.start(&rules, now).and_then(|job| job.state).expect("the namesake gets no job");
    assert_eq!(&*next.inbox.uid, "second");
}

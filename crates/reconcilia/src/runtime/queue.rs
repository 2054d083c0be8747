//! Gives lanes their turns: a bounded number at once, urgent ones first, and the backlog never starved.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    lane::{Job, JobKind, Lane},
    schedule::{Done, Next, Rules},
};
use crate::{
    cluster::{Effort, Share, SlowJobs, Stay},
    failure::When,
    metrics::Metrics,
    object::{Buckets, Key},
    signal::Changes,
};

/// One turn in so many goes to the backlog.
const BACKLOG_SHARE: u8 = 4;

/// Where in the queue a lane is.
#[derive(Clone, Copy, PartialEq, Default)]
enum Position {
    /// Nothing is due, or a job is running.
    #[default]
    Idle,
    Asleep(Instant),
    Queued {
        urgent: bool,
        since: Instant,
    },
    /// A job is due, but the caches that it needs are not filled, or its bucket is being given up.
    Parked,
}

#[derive(Default)]
struct Entry {
    lane: Lane,
    position: Position,
}

/// A key in one of the lists whose lane has since moved to another position is passed over.
#[derive(Default)]
struct State {
    lanes: BTreeMap<Key, Box<Entry>>,
    backlog: VecDeque<Key>,
    urgent: VecDeque<Key>,
    asleep: BTreeSet<(Instant, Key)>,
    parked: Vec<Key>,
    /// How many lanes are queued.
    depth: i64,
    turn: u8,
}

/// What a queue runs.
pub(super) trait Work: Send + Sync + 'static {
    /// This is asked under the queue's lock.
    fn may_start(&self, key: &Key) -> bool;

    /// Runs a job, and gives it back with the state that it was lent. It must not panic.
    fn run(
        self: Arc<Self>,
        key: Key,
        job: Job,
        effort: Arc<Effort>,
    ) -> impl Future<Output = (Job, Done)> + Send + 'static;
}

/// How many jobs may run at once.
#[derive(Clone, Copy)]
pub(super) struct Concurrency {
    pub workers: usize,
    /// So many more may be waiting for a slow request. One that has its answer goes on, and counts as a worker again.
    pub slow: usize,
}

pub(super) struct Queue {
    rules: Rules,
    share: Arc<Share>,
    /// This lock guards every lane, and each primary's state while no job has it. Watches take it, so no author's
    /// function runs under it.
    state: Mutex<State>,
    changed: Notify,
    metrics: Arc<Metrics>,
    name: String,
}

/// A job that has come back.
struct Finished {
    key: Key,
    job: Job,
    done: Done,
    began: Instant,
    /// Its bucket is not given up before its lane has it back.
    stay: Stay,
}

impl Queue {
    pub fn new(rules: Rules, share: Arc<Share>, metrics: Arc<Metrics>, name: String) -> Self {
        Self { rules, share, state: Mutex::default(), changed: Notify::new(), metrics, name }
    }

    fn label(&self, name: &'static str) -> [(&'static str, String); 1] {
        [(name, self.name.clone())]
    }

    /// Changes a lane, and moves it to where it then belongs. The lane of another replica's primary stays empty.
    pub fn update<T>(&self, key: &Key, change: impl FnOnce(&mut Lane, Instant) -> T) -> T {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if !self.share.serves(key) {
            return change(&mut Lane::default(), now);
        }
        let result = change(&mut state.lanes.entry(key.clone()).or_default().lane, now);
        if self.reposition(&mut state, key, now) {
            self.changed.notify_one();
        }
        result
    }

    /// Asks for a pass, or for another look at a teardown.
    pub fn trigger(&self, key: &Key, urgent: bool) {
        self.update(key, |lane, now| lane.trigger(urgent, now));
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.lock().lanes.keys().cloned().collect()
    }

    /// Drops the lanes of these buckets, and returns their keys.
    pub fn remove(&self, buckets: Buckets) -> Vec<Key> {
        let mut keys = self.keys();
        keys.retain(|key| buckets.cover(key));
        let (mut state, now) = (self.state.lock(), Instant::now());
        for key in &keys {
            state.lanes.entry(key.clone()).or_default().lane = Lane::default();
            self.reposition(&mut state, key, now);
        }
        self.changed.notify_one();
        keys
    }

    /// Shows each lane to `visit`, which must leave its jobs as they are.
    pub fn visit(&self, mut visit: impl FnMut(&mut Lane)) {
        self.state.lock().lanes.values_mut().for_each(|entry| visit(&mut entry.lane));
    }

    /// Returns whether the lane has moved.
    fn reposition(&self, state: &mut State, key: &Key, now: Instant) -> bool {
        let btree_map::Entry::Occupied(mut entry) = state.lanes.entry(key.clone()) else { return false };
        let Entry { lane, position } = &mut **entry.get_mut();
        // An empty lane is dropped, so no list may wait for it.
        let new = match (lane.next(&self.rules).filter(|_| !lane.is_empty()), *position) {
            (None, _) => Position::Idle,
            (Some(offer), _) if offer.due > now => Position::Asleep(offer.due),
            (Some(_), Position::Parked) => Position::Parked,
            (Some(offer), Position::Queued { urgent, since }) => {
                Position::Queued { urgent: urgent || offer.urgent, since }
            }
            (Some(offer), _) => Position::Queued { urgent: offer.urgent, since: now },
        };
        let old = std::mem::replace(position, new);
        if lane.is_empty() {
            entry.remove();
        }
        if old == new {
            return false;
        }
        match old {
            Position::Asleep(due) => drop(state.asleep.remove(&(due, key.clone()))),
            Position::Queued { .. } => state.depth -= 1,
            Position::Idle | Position::Parked => {}
        }
        match new {
            Position::Asleep(due) => drop(state.asleep.insert((due, key.clone()))),
            Position::Queued { urgent, .. } => {
                state.depth += 1;
                if urgent { &mut state.urgent } else { &mut state.backlog }.push_back(key.clone());
                self.metrics.queue_adds.get_or_create(&self.label("name")).inc();
            }
            Position::Idle | Position::Parked => {}
        }
        true
    }

    /// Queues the lanes whose time has come, and says when the next one's will.
    fn wake_sleepers(&self, now: Instant) -> Option<Instant> {
        let mut state = self.state.lock();
        while let Some((_, key)) = state.asleep.first().filter(|(due, _)| *due <= now).cloned() {
            self.reposition(&mut state, &key, now);
        }
        self.metrics.queue_depth.get_or_create(&self.label("name")).set(state.depth);
        state.asleep.first().map(|(due, _)| *due)
    }

    /// Queues the parked lanes again, because [`Work::may_start`] may have changed its mind.
    pub fn unpark(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        for key in std::mem::take(&mut state.parked) {
            if let Some(entry) = state.lanes.get_mut(&key).filter(|entry| entry.position == Position::Parked) {
                entry.position = Position::Idle;
                self.reposition(&mut state, &key, now);
                self.changed.notify_one();
            }
        }
    }

    fn take(&self, work: &impl Work) -> Option<(Key, Job, Stay)> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        loop {
            let is_urgent = state.backlog.is_empty() || !state.urgent.is_empty() && state.turn != 0;
            let key = if is_urgent { &mut state.urgent } else { &mut state.backlog }.pop_front()?;
            let Some(entry) = state.lanes.get_mut(&key) else { continue };
            let since = match entry.position {
                Position::Queued { urgent, since } if urgent == is_urgent => since,
                _ => continue,
            };
            state.depth -= 1;
            let Some(stay) = self.share.tenure(&key).enter().filter(|_| work.may_start(&key)) else {
                entry.position = Position::Parked;
                state.parked.push(key);
                continue;
            };
            entry.position = Position::Idle;
            if let Some(job) = entry.lane.start(&self.rules, now) {
                state.turn = (state.turn + 1) % BACKLOG_SHARE;
                self.metrics.queue_time.get_or_create(&self.label("name")).observe((now - since).as_secs_f64());
                return Some((key, job, stay));
            }
            self.reposition(state, &key, now);
        }
    }

    /// Runs jobs until `stop`, and then waits for those that are running. Dropping the future aborts them.
    ///
    /// The parked lanes are looked at again whenever `health` signals.
    pub async fn run(
        &self,
        work: Arc<impl Work>,
        Concurrency { workers, slow }: Concurrency,
        mut health: Changes,
        stop: &CancellationToken,
    ) {
        self.metrics.max_workers.get_or_create(&self.label("controller")).set(workers as i64);
        let active = self.metrics.active_workers.get_or_create_owned(&self.label("controller"));
        let (slow_jobs, slow_gauge) =
            (Arc::new(SlowJobs::default()), self.metrics.slow_jobs.get_or_create_owned(&self.label("controller")));
        // A daemon stays in its section for as long as it likes, so a section holds its lane but no worker.
        let (mut running, mut sections) = (JoinSet::new(), JoinSet::new());
        while let stopping = stop.is_cancelled()
            && !(stopping && running.is_empty() && sections.is_empty())
        {
            let alarm = self.wake_sleepers(Instant::now());
            while running.len() < workers.saturating_add(slow_jobs.count().min(slow))
                && !stopping
                && let Some((key, job, stay)) = self.take(&*work)
            {
                let tasks = if job.kind == JobKind::Section { &mut sections } else { &mut running };
                let effort = Effort::new(&slow_jobs);
                let (run, began) = (work.clone().run(key.clone(), job, effort.clone()), Instant::now());
                tasks.spawn(async move {
                    let (job, done) = run.await;
                    Finished { key, job, done: Done { requests: effort.requests(), ..done }, began, stay }
                });
            }
            active.set(running.len() as i64);
            slow_gauge.set(slow_jobs.count() as i64);
            tokio::select! {
                biased;
                () = stop.cancelled(), if !stopping => {}
                () = health.next() => self.unpark(),
                Some(Ok(finished)) = sections.join_next() => self.finish(finished),
                Some(Ok(finished)) = running.join_next() => self.finish(finished),
                () = self.changed.notified() => {}
                () = slow_jobs.changed.notified() => {}
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
            }
        }
    }

    fn finish(&self, Finished { key, job, done, began, stay }: Finished) {
        self.metrics.work_time.get_or_create(&self.label("name")).observe(began.elapsed().as_secs_f64());
        if matches!(done.next, Next::Retry(When::Backoff | When::After(_))) {
            self.metrics.queue_retries.get_or_create(&self.label("name")).inc();
        }
        self.update(&key, |lane, now| lane.finish(job, done, &self.rules, now));
        drop(stay);
    }
}

#[cfg(test)]
mod tests;

//! Gives lanes their turns: a bounded number at once, urgent ones first, and the backlog never starved.

use std::{
    collections::{BTreeSet, HashMap, VecDeque, hash_map},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::lane::{Done, Job, Lane, Rules};
use crate::{failure::When, metrics::Metrics, object::Key};

/// One turn in so many goes to the backlog.
const BACKLOG_SHARE: u8 = 4;

#[derive(Clone, Copy, PartialEq, Default)]
enum Place {
    #[default]
    Idle,
    Asleep(Instant),
    Queued {
        urgent: bool,
        since: Instant,
    },
    /// Due, but its caches are not filled.
    Parked,
}

struct State<L> {
    lanes: HashMap<Key, Box<(Lane<L>, Place)>>,
    /// The backlog and the urgent. A key whose lane has moved on is passed over.
    queues: [VecDeque<Key>; 2],
    depth: i64,
    asleep: BTreeSet<(Instant, Key)>,
    parked: Vec<Key>,
    turn: u8,
}

/// What a queue runs.
pub(super) trait Work<L>: Send + Sync + 'static {
    fn may_start(&self, key: &Key) -> bool;
    fn run(self: Arc<Self>, key: Key, job: Job<L>, attempt: u32) -> impl Future<Output = Done> + Send;
}

pub(super) struct Queue<L> {
    rules: Rules,
    state: Mutex<State<L>>,
    changed: Notify,
    metrics: Arc<Metrics>,
    name: String,
}

impl<L: Clone + PartialEq + Send + Sync + 'static> Queue<L> {
    pub fn new(rules: Rules, metrics: Arc<Metrics>, name: String) -> Self {
        let (lanes, queues, depth, asleep, parked, turn) = Default::default();
        let state = Mutex::new(State { lanes, queues, depth, asleep, parked, turn });
        Self { rules, state, changed: Notify::new(), metrics, name }
    }

    fn label(&self, name: &'static str) -> [(&'static str, String); 1] {
        [(name, self.name.clone())]
    }

    /// Changes a lane, and moves it to where it then belongs.
    pub fn update<T>(&self, key: &Key, change: impl FnOnce(&mut Lane<L>, Instant) -> T) -> T {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let result = change(&mut state.lanes.entry(key.clone()).or_default().0, now);
        if self.place(&mut state, key, now) {
            self.changed.notify_one();
        }
        result
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.lock().lanes.keys().cloned().collect()
    }

    /// Says whether the lane moved.
    fn place(&self, state: &mut State<L>, key: &Key, now: Instant) -> bool {
        let hash_map::Entry::Occupied(mut entry) = state.lanes.entry(key.clone()) else { return false };
        let (lane, old) = &mut **entry.get_mut();
        let new = match (lane.next(&self.rules), *old) {
            (None, _) => Place::Idle,
            (Some((_, due, _)), _) if due > now => Place::Asleep(due),
            (Some(_), Place::Parked) => Place::Parked,
            (Some((.., urgent)), Place::Queued { urgent: was, since }) => {
                Place::Queued { urgent: urgent || was, since }
            }
            (Some((.., urgent)), _) => Place::Queued { urgent, since: now },
        };
        let old = std::mem::replace(old, new);
        if lane.is_empty() {
            entry.remove();
        }
        if old == new {
            return false;
        }
        match old {
            Place::Asleep(due) => drop(state.asleep.remove(&(due, key.clone()))),
            Place::Queued { .. } => state.depth -= 1,
            Place::Idle | Place::Parked => {}
        }
        match new {
            Place::Asleep(due) => drop(state.asleep.insert((due, key.clone()))),
            Place::Queued { urgent, .. } => {
                state.depth += 1;
                state.queues[usize::from(urgent)].push_back(key.clone());
                self.metrics.queue_adds.get_or_create(&self.label("name")).inc();
            }
            Place::Idle | Place::Parked => {}
        }
        true
    }

    /// Queues the lanes whose time has come, and says when the next one's will.
    fn wake_sleepers(&self, now: Instant) -> Option<Instant> {
        let mut state = self.state.lock();
        while let Some((_, key)) = state.asleep.first().filter(|(due, _)| *due <= now).cloned() {
            self.place(&mut state, &key, now);
        }
        self.metrics.queue_depth.get_or_create(&self.label("name")).set(state.depth);
        state.asleep.first().map(|(due, _)| *due)
    }

    fn unpark(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        for key in std::mem::take(&mut state.parked) {
            if let Some(entry) = state.lanes.get_mut(&key).filter(|entry| entry.1 == Place::Parked) {
                entry.1 = Place::Idle;
                self.place(&mut state, &key, now);
            }
        }
    }

    fn take(&self, work: &impl Work<L>) -> Option<(Key, Job<L>, u32)> {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        loop {
            let [backlog, urgent] = &state.queues;
            let is_urgent = backlog.is_empty() || !urgent.is_empty() && state.turn != 0;
            let key = state.queues[usize::from(is_urgent)].pop_front()?;
            let Some((lane, place)) = state.lanes.get_mut(&key).map(|entry| &mut **entry) else { continue };
            let since = match *place {
                Place::Queued { urgent, since } if urgent == is_urgent => since,
                _ => continue,
            };
            state.depth -= 1;
            if !work.may_start(&key) {
                *place = Place::Parked;
                state.parked.push(key);
                continue;
            }
            *place = Place::Idle;
            if let Some((job, attempt)) = lane.start(&self.rules, now) {
                state.turn = (state.turn + 1) % BACKLOG_SHARE;
                self.metrics.queue_time.get_or_create(&self.label("name")).observe((now - since).as_secs_f64());
                return Some((key, job, attempt));
            }
            self.place(state, &key, now);
        }
    }

    /// Runs jobs until `stop`, and then waits for those that are running. Dropping the future aborts them.
    ///
    /// `gates` signals that [`Work::may_start`] may have changed its mind.
    pub async fn run(
        &self,
        work: Arc<impl Work<L>>,
        workers: usize,
        mut gates: watch::Receiver<()>,
        stop: &CancellationToken,
    ) {
        self.metrics.max_workers.get_or_create(&self.label("controller")).set(workers as i64);
        let active = self.metrics.active_workers.get_or_create_owned(&self.label("controller"));
        let mut running = JoinSet::new();
        while let stopping = stop.is_cancelled()
            && !(stopping && running.is_empty())
        {
            let alarm = self.wake_sleepers(Instant::now());
            while running.len() < workers
                && !stopping
                && let Some((key, job, attempt)) = self.take(&*work)
            {
                let (run, began) = (work.clone().run(key.clone(), job.clone(), attempt), Instant::now());
                running.spawn(AssertUnwindSafe(run).catch_unwind().map(move |done| (key, job, began, done.ok())));
            }
            active.set(running.len() as i64);
            tokio::select! {
                Some(Ok((key, job, began, done))) = running.join_next() => {
                    self.finish(&key, &job, began, done.unwrap_or(Done::new(Err(When::Backoff))));
                }
                () = self.changed.notified() => {}
                Ok(()) = gates.changed() => self.unpark(),
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
                () = stop.cancelled(), if !stopping => {}
            }
        }
    }

    fn finish(&self, key: &Key, job: &Job<L>, began: Instant, done: Done) {
        self.metrics.work_time.get_or_create(&self.label("name")).observe(began.elapsed().as_secs_f64());
        if matches!(done.result, Err(When::Backoff | When::After(_))) {
            self.metrics.queue_retries.get_or_create(&self.label("name")).inc();
        }
        self.update(key, |lane, now| lane.finish(job, done, &self.rules, now));
    }
}

#[cfg(test)]
mod tests;

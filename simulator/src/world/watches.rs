//! The watches that are open.

use std::collections::BTreeMap;

use super::wire::{Delivery, Stream, reset};
use crate::{
    cluster::Cluster,
    faults::{Fault, Traps, WatchEffect},
    server::{Commit, Kind, Query, Reply},
    time::{Millis, seconds},
    workload::ABROAD,
};

#[derive(Default)]
pub struct Watches {
    open: BTreeMap<u64, Watch>,
    opened: u64,
    /// Those that send nothing more, and are not closed.
    stalled: Vec<Watch>,
    /// What they have sent, with when it arrives.
    pub sent: Vec<(Millis, Delivery)>,
}

pub struct Watch {
    pub process: usize,
    pub query: Query,
    pub is_abroad: bool,
    pub stream: Stream,
    pub latency: Millis,
    /// When its last line arrives. No later one comes before that.
    pub clear_at: Millis,
}

impl Watch {
    fn send(&mut self, now: Millis, line: std::io::Result<String>) -> (Millis, Delivery) {
        self.clear_at = self.clear_at.max(now + self.latency);
        (self.clear_at, Delivery::Line(self.stream.clone(), line))
    }
}

impl Watches {
    /// Sends what a new watch has missed. It returns the watch's number, unless that is too old to be served.
    pub fn open(&mut self, cluster: &Cluster, mut watch: Watch) -> Option<u64> {
        let missed = cluster.server(watch.is_abroad).since(watch.query.from);
        let lines = match &missed {
            Ok(commits) => commits.iter().filter_map(|commit| watch.query.event(commit)).collect(),
            Err(expired) => vec![expired.as_event()],
        };
        self.sent.extend(lines.into_iter().map(|line| watch.send(cluster.now, Ok(line))));
        self.opened += 1;
        missed.ok().map(|_| self.open.insert(self.opened, watch)).map(|_| self.opened)
    }

    /// Ends a watch as it was asked to. Only some end with a bookmark, since a server promises none.
    pub fn time_out(&mut self, cluster: &Cluster, number: u64) {
        if let Some(mut watch) = self.open.remove(&number).filter(|_| number.is_multiple_of(2)) {
            let bookmark = watch.query.bookmark(cluster.server(watch.is_abroad).revision().max(watch.query.from));
            self.sent.push(watch.send(cluster.now, Ok(bookmark)));
        }
    }

    pub fn publish(&mut self, cluster: &mut Cluster, traps: &mut Traps, commit: &Commit) {
        self.open.retain(|_, watch| !watch.stream.is_closed());
        let now = cluster.now;
        for (number, mut watch) in std::mem::take(&mut self.open) {
            let is_news = watch.is_abroad == (commit.address.namespace == ABROAD) && commit.revision > watch.query.from;
            let Some(line) = watch.query.event(commit).filter(|_| is_news) else {
                self.open.insert(number, watch);
                continue;
            };
            let effect = traps.spring_on_event(watch.query.kind);
            if let Some(effect) = effect {
                count(cluster, effect, &watch, commit);
            }
            match effect {
                None | Some(WatchEffect::Lag(_)) => {
                    let lag = if let Some(WatchEffect::Lag(lag)) = effect { lag } else { 0 };
                    self.sent.push(watch.send(now + lag, Ok(line)));
                    self.open.insert(number, watch);
                }
                Some(WatchEffect::Stall) => self.stalled.push(watch),
                Some(WatchEffect::Break) => self.sent.push(watch.send(now, reset())),
                Some(WatchEffect::Expire) => {
                    cluster.server_mut(watch.is_abroad).compact();
                    self.sent.push(watch.send(now, Ok(Reply::expired().as_event())));
                }
            }
        }
    }

    /// Whether a process has a watch open for the sites and for each kind of dependent.
    pub fn cover(&self, process: usize) -> bool {
        let is_open =
            |kind| self.open.values().chain(&self.stalled).any(|it| it.process == process && it.query.kind == kind);
        [Kind::Site, Kind::ConfigMap, Kind::Secret, Kind::Job, Kind::Shard].into_iter().all(is_open)
    }

    /// Breaks those of the second cluster, or else silences them, and returns how many there were.
    pub fn cut_off_abroad(&mut self, now: Millis, is_silent: bool) -> usize {
        let cut = Vec::from_iter(self.open.extract_if(.., |_, watch| watch.is_abroad && !watch.stream.is_closed()));
        let count = cut.len();
        for (_, mut watch) in cut {
            if is_silent { self.stalled.push(watch) } else { self.sent.push(watch.send(now, reset())) }
        }
        count
    }

    /// Breaks them all, and returns when each process will have heard of that on all of its watches.
    pub fn break_all(&mut self, now: Millis) -> BTreeMap<usize, Millis> {
        let mut told = BTreeMap::new();
        for mut watch in std::mem::take(&mut self.open).into_values() {
            self.sent.push(watch.send(now, reset()));
            told.entry(watch.process)
                .and_modify(|at: &mut Millis| *at = watch.clear_at.max(*at))
                .or_insert(watch.clear_at);
        }
        told.extend(self.stalled.iter().filter(|it| !it.stream.is_closed()).map(|it| (it.process, Millis::MAX)));
        told
    }
}

fn count(cluster: &mut Cluster, effect: WatchEffect, watch: &Watch, commit: &Commit) {
    let (fault, what) = match effect {
        WatchEffect::Lag(lag) => (Fault::WatchLagged, format!("lags by {}", seconds(lag))),
        WatchEffect::Stall => (Fault::WatchStalled, "stalls".into()),
        WatchEffect::Break => (Fault::WatchBroken, "breaks".into()),
        WatchEffect::Expire => (Fault::WatchExpired, "expires".into()),
    };
    let Commit { address, revision, .. } = commit;
    cluster
        .count(fault, format!("a watch of process {} {what}, before version {revision} of {address}", watch.process));
}

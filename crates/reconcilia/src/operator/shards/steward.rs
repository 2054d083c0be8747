//! Starts the work on the buckets that are granted, and ends the work on the others.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::holdings::Holdings;
use crate::{
    cluster::Epoch,
    object::Buckets,
    operator::{controllers::Controllers, lease::LeaseTimes},
    signal::Signal,
};

/// How long work waits for the lists. After that, each job reads its own primary's dependents.
const HEAD_START: Duration = Duration::from_millis(250);

/// The lists of one epoch, while they run.
struct Intake {
    epoch: Epoch,
    /// The buckets that have come with it, until work on them begins.
    buckets: Buckets,
    /// Whether a read has failed for lack of these lists. If a mapper made it, a trigger is lost.
    was_wanted: bool,
    granted_at: Instant,
    began: Instant,
}

pub(super) struct Steward<'a> {
    pub controllers: &'a Controllers,
    pub holdings: &'a Signal<Holdings>,
    pub times: LeaseTimes,
    pub installation: &'a str,
}

impl Steward<'_> {
    pub async fn run(&self) -> Infallible {
        let clusters = &self.controllers.shared.clusters;
        let (share, mut changes) = (&clusters.settings.share, self.holdings.changes());
        let (mut working, mut ending) = (Buckets::NONE, FuturesUnordered::new());
        let (mut intakes, mut waiting_since) = (VecDeque::<Intake>::new(), None);
        loop {
            let holdings = self.holdings.get();
            for bucket in (working - holdings.granted).iter() {
                let (tenure, began) = (share.tenure_of(bucket), Instant::now());
                ending.push(async move {
                    tenure.end(self.times.0).await;
                    self.observe("give", began);
                    bucket
                });
            }
            working = working & holdings.granted;
            for intake in intakes.iter_mut().filter(|intake| !(intake.buckets - holdings.granted).is_empty()) {
                self.give_up(intake.buckets - holdings.granted);
                intake.buckets = intake.buckets & holdings.granted;
            }
            self.report(holdings, working, intakes.is_empty());

            // Buckets come one by one, and one list is to serve for many.
            let waiting = holdings.granted - holdings.in_use;
            waiting_since = (!waiting.is_empty()).then(|| waiting_since.unwrap_or_else(Instant::now));
            let patience =
                if holdings.due == Some(holdings.granted) { Duration::ZERO } else { self.times.retry_period() / 8 };
            let next_start = intakes.iter().find(|it| !it.buckets.is_empty()).map(|it| it.began + HEAD_START);
            let is_listed = || intakes.front().is_some_and(|oldest| self.is_listed(oldest));
            tokio::select! {
                biased;
                Some(first) = ending.next() => {
                    let others = std::iter::from_fn(|| ending.next().now_or_never().flatten());
                    self.give_up(others.chain([first]).collect());
                }
                () = changes.next() => {}
                () = clusters.until(is_listed), if !intakes.is_empty() => {
                    working = working | intakes.pop_front().map_or(Buckets::NONE, |listed| self.finish(listed));
                }
                () = sleep_until(next_start.unwrap_or_else(Instant::now)), if next_start.is_some() => {
                    let next = intakes.iter_mut().find(|intake| !intake.buckets.is_empty());
                    working = working | next.map_or(Buckets::NONE, |unlisted| self.take_up(unlisted));
                }
                () = sleep_until(waiting_since.unwrap_or_else(Instant::now) + patience), if waiting_since.is_some() => {
                    intakes.push_back(self.list(waiting_since.take().unwrap_or_else(Instant::now)).await);
                }
                _ = share.wants_list.until(|wants_list| wants_list), if intakes.is_empty() => {
                    intakes.push_back(self.list(Instant::now()).await);
                }
            }
        }
    }

    async fn list(&self, granted_at: Instant) -> Intake {
        let buckets = self.holdings.change(|holdings| {
            let new = holdings.granted - holdings.in_use;
            holdings.in_use = holdings.in_use | new;
            new
        });
        let was_wanted = self.controllers.shared.share().wants_list.change(std::mem::take);
        let epoch = self.controllers.shared.clusters.relist_with(buckets).await;
        Intake { epoch, buckets, was_wanted, granted_at, began: Instant::now() }
    }

    fn is_listed(&self, intake: &Intake) -> bool {
        let Controllers { permit, shared, .. } = self.controllers;
        permit.granted_in(intake.epoch).for_job(&shared.clusters.caches()).has_fresh_caches()
    }

    /// Returns the buckets on which work begins only now.
    fn finish(&self, mut intake: Intake) -> Buckets {
        self.controllers.all.iter().filter(|_| intake.was_wanted).for_each(|controller| controller.trigger_all());
        self.observe("list", intake.began);
        self.take_up(&mut intake)
    }

    fn take_up(&self, intake: &mut Intake) -> Buckets {
        let buckets = std::mem::take(&mut intake.buckets);
        if !buckets.is_empty() {
            self.controllers.shared.share().serve(buckets, intake.epoch);
            self.controllers.all.iter().for_each(|controller| controller.take_up(buckets));
            buckets.iter().for_each(|_| self.observe("take", intake.granted_at));
            tracing::info!("took the buckets {buckets}");
        }
        buckets
    }

    /// No work on them may be left.
    fn give_up(&self, buckets: Buckets) {
        self.controllers.shared.share().give_up(buckets);
        self.controllers.all.iter().for_each(|controller| controller.forget(buckets));
        let is_leaving = self.holdings.change(|holdings| {
            holdings.in_use = holdings.in_use - buckets;
            holdings.is_leaving
        });
        tracing::info!("gave up the buckets {buckets}");
        if !is_leaving {
            self.controllers.shared.clusters.all_caches().iter().for_each(|cache| cache.evict());
        }
    }

    fn report(&self, holdings: Holdings, working: Buckets, is_listed: bool) {
        let shared = &self.controllers.shared;
        shared.metrics().held_buckets.get_or_create(&[("name", self.installation.into())]).set(working.len() as i64);
        if holdings.due == Some(working) && is_listed && !holdings.is_leaving && !shared.share().has_settled.get() {
            shared.share().has_settled.change(|has_settled| *has_settled = true);
        }
    }

    fn observe(&self, step: &str, began: Instant) {
        let times = &self.controllers.shared.metrics().handover_time;
        times.get_or_create(&[("step", step.into())]).observe(began.elapsed().as_secs_f64());
    }
}

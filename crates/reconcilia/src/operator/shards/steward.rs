//! Starts the work on the buckets that are granted, once the caches have them, and ends the work on the others.

use std::{convert::Infallible, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::holdings::Holdings;
use crate::{
    cluster::Permit,
    object::Buckets,
    operator::{controllers::Controllers, lease::LeaseTimes},
    signal::Signal,
};

/// Buckets whose dependents are being listed.
struct Intake {
    buckets: Buckets,
    /// Whether a read has failed for lack of this list. If a mapper made it, a trigger is lost.
    was_wanted: bool,
    permit: Permit,
    since: Instant,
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
        let (mut intake, mut waiting_since) = (None::<Intake>, None);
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
            if let Some(intake) = intake.as_mut().filter(|intake| !(intake.buckets - holdings.granted).is_empty()) {
                self.give_up(intake.buckets - holdings.granted);
                intake.buckets = intake.buckets & holdings.granted;
            }
            self.report(holdings, working);

            // Buckets come one by one, and one list is to serve for many. A list that runs is never begun again.
            let waiting = holdings.granted - holdings.in_use;
            waiting_since = (!waiting.is_empty()).then(|| waiting_since.unwrap_or_else(Instant::now));
            let patience =
                if holdings.due == Some(holdings.granted) { Duration::ZERO } else { self.times.retry_period() / 8 };
            let next_list = waiting_since.filter(|_| intake.is_none());
            let is_listed =
                || intake.as_ref().is_some_and(|it| it.permit.for_job(&clusters.caches()).has_fresh_caches());
            tokio::select! {
                biased;
                Some(first) = ending.next() => {
                    let others = std::iter::from_fn(|| ending.next().now_or_never().flatten());
                    self.give_up(others.chain([first]).collect());
                }
                () = changes.next() => {}
                () = clusters.until(is_listed), if intake.is_some() => {
                    working = working | intake.take().map_or(Buckets::NONE, |listed| self.take_up(&listed));
                }
                () = sleep_until(next_list.unwrap_or_else(Instant::now) + patience), if next_list.is_some() => {
                    intake = Some(self.list(waiting_since.take().unwrap_or_else(Instant::now)).await);
                }
                _ = share.wants_list.until(|wants_list| wants_list), if intake.is_none() => {
                    intake = Some(self.list(Instant::now()).await);
                }
            }
        }
    }

    async fn list(&self, since: Instant) -> Intake {
        let buckets = self.holdings.change(|holdings| {
            let new = holdings.granted - holdings.in_use;
            holdings.in_use = holdings.in_use | new;
            new
        });
        let was_wanted = self.controllers.shared.share().wants_list.change(std::mem::take);
        let epoch = self.controllers.shared.clusters.relist_with(buckets).await;
        Intake { buckets, was_wanted, permit: self.controllers.permit.granted_in(epoch), since }
    }

    fn take_up(&self, Intake { buckets, was_wanted, since, .. }: &Intake) -> Buckets {
        self.controllers.all.iter().filter(|_| *was_wanted).for_each(|controller| controller.trigger_all());
        if !buckets.is_empty() {
            self.controllers.shared.share().serve(*buckets);
            self.controllers.all.iter().for_each(|controller| controller.take_up(*buckets));
            buckets.iter().for_each(|_| self.observe("take", *since));
            tracing::info!("took the buckets {buckets}");
        }
        *buckets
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

    fn report(&self, holdings: Holdings, working: Buckets) {
        let shared = &self.controllers.shared;
        shared.metrics().held_buckets.get_or_create(&[("name", self.installation.into())]).set(working.len() as i64);
        if holdings.due == Some(working) && !holdings.is_leaving && !shared.share().has_settled.get() {
            shared.share().has_settled.change(|has_settled| *has_settled = true);
        }
    }

    fn observe(&self, step: &str, began: Instant) {
        let times = &self.controllers.shared.metrics().handover_time;
        times.get_or_create(&[("step", step.into())]).observe(began.elapsed().as_secs_f64());
    }
}

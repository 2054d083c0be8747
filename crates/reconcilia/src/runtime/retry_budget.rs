//! Bounds the requests that all of an operator's retries send together. A job that a change has triggered is no retry.
//!
//! A retry is charged what the failed attempt before it has sent. That is paid back when the job next succeeds, so that
//! everything recovers quickly once the cause is gone.

use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;

/// Each account takes the attempts that sent at most so many requests, at this price for each. One attempt can use up
/// minutes or hours, so it must hold up only those that are about as wide.
const ACCOUNTS: [(u32, Duration); 4] = [
    (25, Duration::from_millis(40)),
    (250, Duration::from_millis(200)),
    (2500, Duration::from_millis(200)),
    (u32::MAX, Duration::from_millis(500)),
];
/// How far an account may be overdrawn, and twice that for a new failure, which is the most likely to pass.
const CREDIT: Duration = Duration::from_secs(5);

pub(crate) struct RetryBudget {
    /// When each account will be paid off. No other lock is taken under these.
    paid_off: [Mutex<Instant>; ACCOUNTS.len()],
    deferred: Counter,
}

impl RetryBudget {
    pub fn new(deferred: Counter) -> Self {
        Self { paid_off: ACCOUNTS.map(|_| Instant::now().into()), deferred }
    }

    fn account(&self, requests: u32) -> (&Mutex<Instant>, Duration) {
        let account = ACCOUNTS.partition_point(|(most, _)| *most < requests);
        (&self.paid_off[account], ACCOUNTS[account].1 * requests)
    }

    /// Charges a retry, or says that it has to wait.
    pub(super) fn spend(&self, requests: u32, is_new: bool, now: Instant) -> bool {
        let (account, price) = self.account(requests);
        let mut paid_off = account.lock();
        if requests > 0 && *paid_off > now + if is_new { CREDIT * 2 } else { CREDIT } {
            self.deferred.inc();
            return false;
        }
        *paid_off = now.max(*paid_off) + price;
        true
    }

    pub(super) fn refund(&self, requests: u32) {
        let (account, price) = self.account(requests);
        let mut paid_off = account.lock();
        *paid_off = paid_off.checked_sub(price).unwrap_or(*paid_off);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The requests that are let through in the second minute, if a retry of each size asks every 10 ms.
    fn steady_rate(sizes: &[u32]) -> u32 {
        let (budget, start) = (RetryBudget::new(Counter::default()), Instant::now());
        let spent_in = |ticks: std::ops::Range<u32>| {
            let tries = ticks.flat_map(|tick| sizes.iter().map(move |size| (Duration::from_millis(10) * tick, *size)));
            tries.filter(|(at, size)| budget.spend(*size, false, start + *at)).map(|(_, size)| size).sum::<u32>()
        };
        spent_in(0..6000);
        spent_in(6000..12_000) / 60
    }

    #[test]
    fn retries_of_any_size_stay_under_fifty_requests_a_second() {
        for sizes in [&[1][..], &[3], &[25], &[26], &[2, 100], &[25, 26, 300]] {
            assert!((4..=40).contains(&steady_rate(sizes)), "{sizes:?}: {}", steady_rate(sizes));
        }
    }

    #[test]
    fn a_wide_retry_does_not_hold_up_narrower_ones_and_one_that_succeeds_is_free() {
        let (budget, now) = (RetryBudget::new(Counter::default()), Instant::now());
        assert!(budget.spend(10_000, false, now) && !budget.spend(5000, true, now));
        assert!([0, 2, 30, 1500].into_iter().all(|requests| budget.spend(requests, false, now)));
        budget.refund(10_000);
        assert!(budget.spend(5000, false, now));
        assert_eq!(budget.deferred.get(), 1);
    }
}

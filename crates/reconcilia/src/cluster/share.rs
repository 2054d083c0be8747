//! The buckets whose dependents this replica caches, and those that it works on. Without sharding that is all of them.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::RwLock;

use super::{health::Epoch, tenure::Tenure};
use crate::{
    object::{Bucket, Buckets, Key},
    signal::Signal,
};

pub(crate) struct Share {
    /// Without sharding, the one tenure, which never ends.
    whole: Option<Arc<Tenure>>,
    /// No other lock is taken under this one.
    state: RwLock<State>,
    /// The buckets that have a tenure.
    pub served: Signal<Buckets>,
    /// Whether it has ever served all the buckets that were its due.
    pub has_settled: Signal<bool>,
    /// Whether a cache waits for a list, in order to have all of its kind.
    pub wants_list: Signal<bool>,
}

#[derive(Default)]
struct State {
    cached: Buckets,
    epoch: Epoch,
    /// A list from before this lacks some of what is now to be cached.
    widened_in: Epoch,
    tenures: BTreeMap<Bucket, Arc<Tenure>>,
}

impl Share {
    pub fn new(is_sharded: bool) -> Self {
        let buckets = if is_sharded { Buckets::NONE } else { Buckets::ALL };
        Self {
            whole: (!is_sharded).then(Arc::default),
            state: RwLock::new(State { cached: buckets, ..State::default() }),
            served: Signal::new(buckets),
            has_settled: Signal::new(!is_sharded),
            wants_list: Signal::default(),
        }
    }

    pub fn is_sharded(&self) -> bool {
        self.whole.is_none()
    }

    pub fn serves(&self, primary: &Key) -> bool {
        self.served.get().cover(primary)
    }

    /// For a primary that is not served, it is over.
    pub fn tenure(&self, primary: &Key) -> Arc<Tenure> {
        self.whole.clone().unwrap_or_else(|| self.tenure_of(Bucket::of(primary)))
    }

    pub fn tenure_of(&self, bucket: Bucket) -> Arc<Tenure> {
        let tenure = self.whole.clone().or_else(|| self.state.read().tenures.get(&bucket).cloned());
        tenure.unwrap_or_else(|| Arc::new(Tenure::over()))
    }

    /// The caches have been keeping what belongs to them since `epoch` began.
    pub fn serve(&self, buckets: Buckets, epoch: Epoch) {
        let tenures = buckets.iter().map(|bucket| (bucket, Arc::new(Tenure::beginning_in(epoch))));
        self.state.write().tenures.extend(tenures);
        self.served.change(|served| *served = *served | buckets);
    }

    /// Their tenures must have ended. What the caches already hold of them stays until it is evicted.
    pub fn give_up(&self, buckets: Buckets) {
        self.served.change(|served| *served = *served - buckets);
        let mut state = self.state.write();
        state.tenures.retain(|bucket, _| !buckets.contain(*bucket));
        state.cached = state.cached - buckets;
    }

    pub(super) fn cached(&self) -> Buckets {
        self.state.read().cached
    }

    pub(super) fn widen(&self, buckets: Buckets, epoch: Epoch) {
        let mut state = self.state.write();
        state.epoch = epoch;
        if !buckets.is_empty() {
            (state.cached, state.widened_in) = (state.cached | buckets, epoch);
        }
    }

    /// Returns the epoch that the list will be of.
    pub(super) fn ask_for_list(&self) -> Epoch {
        let mut state = self.state.write();
        state.widened_in = Epoch(state.epoch.0 + 1);
        let epoch = state.widened_in;
        drop(state);
        self.wants_list.change(|wants_list| *wants_list = true);
        epoch
    }

    pub(super) fn has_widened_since(&self, listed_in: Option<Epoch>) -> bool {
        listed_in.unwrap_or_default() < self.state.read().widened_in
    }
}

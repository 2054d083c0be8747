//! Where admission has lately taken our labels or our marker off an object. Writes there are tried as dry runs first.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::object::Address;

/// Far longer than a failing primary waits for its next try, which renews it.
const MEMORY: Duration = Duration::from_secs(24 * 3600);

/// When it last happened, by kind and namespace. No other lock is taken under this one.
#[derive(Default)]
pub(super) struct Stripping(Mutex<BTreeMap<Address, Instant>>);

impl Stripping {
    pub fn note(&self, address: &Address) {
        let mut places = self.0.lock();
        if places.insert(address.collection(), Instant::now()).is_none() && places.len().is_power_of_two() {
            places.retain(|_, at| at.elapsed() < MEMORY);
        }
    }

    pub fn is_expected(&self, address: &Address) -> bool {
        let places = self.0.lock();
        !places.is_empty() && places.get(&address.collection()).is_some_and(|at| at.elapsed() < MEMORY)
    }
}

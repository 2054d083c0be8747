//! The faults of one replay, as a number.

use std::{fmt, time::Duration};

use parking_lot::Mutex;

use crate::{Fault, Injection, Proxy};

/// Seeds from here on are random mixes. Those below count through the systematic faults.
const RANDOM: u64 = 1 << 32;
const LAG: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
pub(super) struct Plan(pub u64);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Crash {
    pub write: usize,
    /// Whether the server gets that write.
    pub after: bool,
    /// Whether the scenario takes its next step before the operator is back.
    pub moves_on: bool,
}

enum Kind {
    LaggingDependents,
    LaggingPrimaries,
    MissedEvents,
    Crash(Crash),
    Random,
}

impl Plan {
    pub fn systematic(writes: usize) -> impl Iterator<Item = Self> {
        (0..3 + 3 * writes as u64).map(Self)
    }

    pub fn random() -> Self {
        Self(fastrand::u64(RANDOM..))
    }

    fn kind(self) -> Kind {
        match self.0 {
            0 => Kind::LaggingDependents,
            1 => Kind::LaggingPrimaries,
            2 => Kind::MissedEvents,
            RANDOM.. => Kind::Random,
            seed => Kind::Crash(Crash { write: seed as usize / 3 - 1, after: seed % 3 > 0, moves_on: seed % 3 == 2 }),
        }
    }

    fn rng(self, purpose: u64) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.0 ^ purpose.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn crash(self) -> Option<Crash> {
        let mut rng = self.rng(1);
        match self.kind() {
            Kind::Crash(crash) => Some(crash),
            Kind::Random => Some(Crash { write: rng.usize(..30), after: rng.bool(), moves_on: rng.bool() }),
            _ => None,
        }
    }

    /// Whether the events of this step are withheld, so that only a relist shows it.
    pub fn misses(self, step: usize) -> bool {
        matches!(self.kind(), Kind::MissedEvents)
            || matches!(self.kind(), Kind::Random) && self.rng(100 + step as u64).u8(..4) == 0
    }

    pub fn cuts(self, step: usize) -> bool {
        matches!(self.kind(), Kind::Random) && self.rng(200 + step as u64).u8(..4) == 0
    }

    pub fn inject(self, proxy: &Proxy, primaries: &str) -> Vec<Injection> {
        let lag = |delay, of_primaries: bool| {
            let primaries = primaries.to_owned();
            proxy.inject(Fault::Delay(delay), move |request| {
                request.verb == "watch" && (request.resource == primaries) == of_primaries
            })
        };
        match self.kind() {
            Kind::LaggingDependents => vec![lag(LAG, false)],
            Kind::LaggingPrimaries => vec![lag(LAG, true)],
            Kind::MissedEvents | Kind::Crash(_) => Vec::new(),
            Kind::Random => {
                let mut rng = self.rng(2);
                let refusals = [403, 409, 410, 429, 500, 503].map(Fault::Refuse);
                // Each strikes once at most, so that the operator's backoff stays short. Discovery is spared,
                // since an operator that cannot reach the server at start exits.
                let faults = refusals.into_iter().chain([Fault::LoseAnswer; 3]).chain([Fault::Delay(LAG)]);
                let mut injections = Vec::from_iter(faults.map(|fault| {
                    let rng = Mutex::new(rng.fork());
                    proxy
                        .inject_times(1, fault, move |request| !request.resource.is_empty() && rng.lock().u8(..30) == 0)
                }));
                injections.extend([false, true].map(|of_primaries| lag(LAG * rng.u32(..3) / 2, of_primaries)));
                injections
            }
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Kind::LaggingDependents => f.write_str("lagging watches on dependents"),
            Kind::LaggingPrimaries => f.write_str("a lagging watch on primaries"),
            Kind::MissedEvents => f.write_str("missed events"),
            Kind::Random => f.write_str("a random mix of faults"),
            Kind::Crash(Crash { write, after, moves_on }) => {
                let (when, then) = (
                    if after { "after" } else { "before" },
                    if moves_on { ", and the next step while down" } else { "" },
                );
                write!(f, "a crash {when} write {}{then}", write + 1)
            }
        }
    }
}

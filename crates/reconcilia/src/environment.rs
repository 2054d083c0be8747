//! What the runtime learns from the world other than through a cluster: the date, chance, and the process's name.
//!
//! Every other module is handed an [`Environment`], so that a run can be repeated. Deadlines and delays use tokio's
//! clock, which whoever builds the tokio runtime can pause.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;

#[derive(Clone)]
pub(crate) struct Environment {
    clock: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    /// This lock is held for one draw, and no other is taken under it.
    random: Arc<Mutex<fastrand::Rng>>,
    process: Arc<str>,
}

impl Environment {
    /// The system's clock, a random seed, and the Pod's name or else the process's id.
    pub fn system() -> Self {
        let process = std::env::var("HOSTNAME").unwrap_or_else(|_| format!("pid-{}", std::process::id()));
        Self::new(Timestamp::now, fastrand::u64(..), &process)
    }

    pub fn new(clock: impl Fn() -> Timestamp + Send + Sync + 'static, seed: u64, process: &str) -> Self {
        let random = Arc::new(Mutex::new(fastrand::Rng::with_seed(seed)));
        Self { clock: Arc::new(clock), random, process: process.into() }
    }

    /// An environment whose date stands still.
    #[cfg(test)]
    pub fn seeded(seed: u64) -> Self {
        Self::new(|| Timestamp::UNIX_EPOCH, seed, "test")
    }

    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// What tells a person which replica this is.
    pub fn process(&self) -> &str {
        &self.process
    }

    /// Sixteen hex digits that make a name unique.
    pub fn random_suffix(&self) -> String {
        format!("{:016x}", self.random.lock().u64(..))
    }

    /// A random duration of at most `most`.
    pub fn jitter(&self, most: Duration) -> Duration {
        Duration::from_micros(self.random.lock().u64(..=u64::try_from(most.as_micros()).unwrap_or(u64::MAX)))
    }
}

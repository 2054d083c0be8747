//! Looks after the connection to one registered cluster between jobs: opens it for the sweep, retries it, and closes it.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    on_demand::{open_each, stuck},
    owned_objects::OwnedObjects,
    registry::Registry,
    visits::Visit,
};
use crate::{
    cluster::{Line, Reach, Remote},
    object::Key,
    ownership::Registration,
};

/// A create can land after its watch has closed, most likely soon after its primary has left. So the pause between
/// surveys starts short at each change of the registration, and doubles.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A connection stays open for so long after a job has asked for it. A job that fails asks again sooner.
const REST: Duration = Duration::from_secs(30);

pub(crate) struct Upkeep {
    pub secret: Key,
    pub survey_at: Instant,
    pause: Duration,
    /// That of the last round.
    registration: Registration,
    /// The cluster that answered and could be watched in the last round, if there was a connection.
    last: Option<Option<Remote>>,
}

impl Upkeep {
    pub fn new(secret: Key) -> Self {
        Self {
            secret,
            survey_at: Instant::now(),
            pause: FIRST_PAUSE,
            registration: Registration::default(),
            last: None,
        }
    }

    /// Whether there is neither a Secret nor a connection any more.
    pub fn is_over(&self, registry: &Registry) -> bool {
        registry.secrets.get(&self.secret).is_none() && registry.line(&self.secret).is_none()
    }

    /// Returns whether the cluster has failed, recovered or become another since the last round.
    pub async fn round(&mut self, registry: &Registry, owned: &OwnedObjects) -> bool {
        let (secret, registration) = (&self.secret, registry.registration(&self.secret));
        if self.registration != registration {
            self.registration = registration.clone();
            (self.survey_at, self.pause) = (self.survey_at.min(Instant::now() + FIRST_PAUSE), FIRST_PAUSE);
        }
        if self.survey_at <= Instant::now() {
            let Registration { id, kinds, .. } = &registration;
            if !kinds.is_empty() {
                // The watches stay open for long enough to report what they find. A job reports a failure.
                drop(Visit::begin((registry, owned), secret, Some(id), kinds, Reach::ALL).await);
            }
            (self.survey_at, self.pause) = (Instant::now() + self.pause, LONGEST_PAUSE.min(2 * self.pause));
        }
        let Some(line) = registry.line(secret) else {
            self.last = None;
            return false;
        };
        let stuck_in =
            |remote: &Remote| stuck(owned, remote.cluster, |kind| registration.kinds.contains(&kind.qualified()));
        let working = |line: &Line| line.remote().filter(|remote| !line.has_failed() && stuck_in(remote).is_empty());
        let (before, had_failed) = (working(&line), line.has_failed());
        if before.is_none()
            && let Ok(kubeconfig) = registry.kubeconfig(secret)
            && let Ok(remote) = line.reach(&owned.clusters, &kubeconfig, true).await
        {
            owned.caches_in(remote.cluster).iter().filter(|_| had_failed).for_each(|cache| cache.retry_now());
            // A version may no longer be served. The failing watch has said what is wrong.
            open_each(owned, remote.cluster, &stuck_in(&remote)).await;
        }
        let now = working(&line);
        let has_watches = line.remote().is_some_and(|remote| !owned.caches_in(remote.cluster).is_empty());
        let is_wanted = now.is_some() || !registration.primaries.is_empty();
        if !has_watches || !is_wanted || registry.secrets.get(secret).is_none() {
            registry.hang_up(owned, secret, REST);
        }
        self.last.replace(now.clone()).is_some_and(|last| last != now) || before != now
    }
}

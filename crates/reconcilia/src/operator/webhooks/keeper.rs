//! Keeps a replica's certificate trusted, through rotations and whatever happens to the objects that hold it.
//!
//! Each replica does the same, with no leader. It publishes the CA of its leaf and that of the next, and changes to the next
//! only once that has been published for a while. Any other CA goes when no replica has asked for it for longer still.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use tokio::sync::Notify;

use super::{
    authority::Certificate,
    registration::{Registration, Wanted},
    server::Server,
    source::Source,
};
use crate::{
    cluster::{Clusters, Permit, Term},
    object::Namespaces,
    operator::{extension::Serving, site::Site},
};

/// How long a change to a registration is given to reach every API server, and their requests under way to end.
const TIME_TO_SPREAD: Duration = Duration::from_secs(10);
/// A replica whose watch is silent notices that within a minute, and then has to change its leaf.
const OVERLAP: Duration = Duration::from_secs(120);

pub(super) struct Keeper {
    pub site: Site,
    pub url: Option<String>,
    pub clusters: Clusters,
    pub source: Source,
    pub registrations: Vec<Registration>,
    pub server: Arc<Server>,
}

impl Keeper {
    pub async fn run(mut self) -> Infallible {
        let changed = Arc::new(Notify::new());
        for cache in self.clusters.caches() {
            let changed = changed.clone();
            cache.listen(move |_| changed.notify_one());
        }
        self.clusters.follow(&Namespaces::All);
        let (permit, mut in_use, mut logged) = (Permit::new(Term::Unlimited), None, BTreeSet::new());
        let gauge =
            self.clusters.settings.metrics.webhooks.problems.get_or_create(&[("name", self.site.name())]).clone();
        loop {
            let problems = self.step(&permit, &mut in_use).await;
            problems.difference(&logged).for_each(|problem| tracing::warn!("webhooks: {problem}"));
            gauge.set(problems.len() as i64);
            logged = problems;
            let is_starting = self.server.state.get() == Serving::NotYet && logged.is_empty();
            let pause = if is_starting { Duration::from_millis(100) } else { Duration::from_secs(1) };
            let _ = tokio::time::timeout(pause, changed.notified()).await;
        }
    }

    /// Returns what is wrong.
    async fn step(&mut self, permit: &Permit, in_use: &mut Option<Arc<Certificate>>) -> BTreeSet<String> {
        let (cluster, now) = (self.clusters.home(), self.clusters.settings.environment.now());
        let mut problems = BTreeSet::from_iter(self.clusters.caches().iter().flat_map(|cache| cache.problems()));
        problems.extend(
            self.source.refresh(&self.site, (&cluster, permit), now).await.err().map(|error| format!("{error:#}")),
        );
        let Some(next) = self.source.latest() else { return problems };
        let current = in_use.get_or_insert_with(|| self.present(&next)).clone();

        // Both waits have to fit into the last third of a CA's life.
        let lifetime = self.site.options.webhook_ca_lifetime;
        let (time_to_spread, overlap) = (TIME_TO_SPREAD.min(lifetime / 10), OVERLAP.min(lifetime / 5));
        let authorities = current.authorities.and(&next.authorities);
        let wanted = Wanted { site: &self.site, url: self.url.as_deref(), authorities: &authorities, overlap };
        for registration in &mut self.registrations {
            problems.extend(registration.keep(&wanted, &cluster, permit).await.err().map(|error| error.to_string()));
            problems.extend(registration.shortcoming(&wanted));
        }

        let is_trusted = |certificate: &Certificate, time: Duration| {
            self.registrations.iter().all(|it| it.has_trusted(&certificate.authorities, &wanted) >= Some(time))
        };
        let is_due = current.authorities.includes(&next.authorities) || current.expires.is_some_and(|end| end <= now);
        if !Arc::ptr_eq(&current, &next) && (is_due || is_trusted(&next, time_to_spread)) {
            *in_use = Some(self.present(&next));
        }
        if self.server.state.get() == Serving::NotYet && is_trusted(&current, time_to_spread / 10) {
            self.server.state.change(|state| *state = if *state == Serving::NotYet { Serving::Yes } else { *state });
            tracing::info!("the webhooks are served");
        }
        problems
    }

    fn present(&self, certificate: &Arc<Certificate>) -> Arc<Certificate> {
        if self.server.tls.lock().replace(certificate.tls.clone()).is_some() {
            tracing::info!("the webhooks have a new certificate");
        }
        certificate.clone()
    }
}

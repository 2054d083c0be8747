//! The clusters that an operator is connected to. Their watches start, relist and stop together.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::RwLock;

use super::{
    cache::Cache,
    cluster::{Cluster, ClusterSettings},
    health::Epoch,
};
use crate::{
    object::{Buckets, ClusterId, Key, Namespaces},
    signal::{Changes, Signal},
};

/// Dropping it stops the watches.
pub(crate) struct Clusters {
    pub settings: ClusterSettings,
    health_changed: Signal,
    /// No other lock is taken under this one, but for the share's and those of a cluster that nobody else has yet.
    members: RwLock<Members>,
}

#[derive(Default)]
struct Members {
    clusters: BTreeMap<ClusterId, Arc<Cluster>>,
    /// No id is given twice.
    added: usize,
    watched: Option<Namespaces>,
    epoch: Epoch,
}

impl Clusters {
    pub fn new(home: kube::Client, settings: ClusterSettings) -> Self {
        let clusters = Self { settings, health_changed: Signal::default(), members: RwLock::default() };
        clusters.add(home);
        clusters
    }

    pub fn add(&self, client: kube::Client) -> Arc<Cluster> {
        self.add_registered(client, None)
    }

    pub(super) fn add_registered(&self, client: kube::Client, secret: Option<Key>) -> Arc<Cluster> {
        let mut members = self.members.write();
        let id = ClusterId(members.added);
        let cluster = Arc::new(self.cluster(id, client).registered_by(secret));
        cluster.join(members.epoch, members.watched.clone());
        members.clusters.insert(id, cluster.clone());
        members.added += 1;
        cluster
    }

    /// A cluster that is no member, and so watches nothing.
    pub(super) fn cluster(&self, id: ClusterId, client: kube::Client) -> Cluster {
        Cluster::new(id, client, self.settings.clone(), self.health_changed.clone())
    }

    pub(super) fn remove(&self, id: ClusterId) {
        let removed = self.members.write().clusters.remove(&id);
        removed.iter().for_each(|cluster| cluster.close());
    }

    pub fn ids(&self) -> Vec<ClusterId> {
        self.members.read().clusters.keys().copied().collect()
    }

    /// `None` means that it has been removed.
    pub fn find(&self, id: ClusterId) -> Option<Arc<Cluster>> {
        self.members.read().clusters.get(&id).cloned()
    }

    /// A job may outlast a cluster. Its requests then fail.
    pub fn get(&self, id: ClusterId) -> Arc<Cluster> {
        let refuse = |_| std::future::ready(Err::<http::Response<kube::client::Body>, _>("the connection is closed"));
        self.find(id).unwrap_or_else(|| Arc::new(self.cluster(id, kube::Client::new(tower::service_fn(refuse), ""))))
    }

    /// The cluster that holds the primaries.
    pub fn home(&self) -> Arc<Cluster> {
        self.get(ClusterId::HOME)
    }

    fn all(&self) -> Vec<Arc<Cluster>> {
        self.members.read().clusters.values().cloned().collect()
    }

    /// Those of a cluster that a Secret registers are left out, since only its own primaries may wait for one.
    pub fn caches(&self) -> Vec<Arc<Cache>> {
        self.all().iter().filter(|cluster| cluster.secret.is_none()).flat_map(|cluster| cluster.caches()).collect()
    }

    pub fn all_caches(&self) -> Vec<Arc<Cache>> {
        self.all().iter().flat_map(|cluster| cluster.caches()).collect()
    }

    /// Whether nothing that a cache shows dates from before the last election or move of buckets.
    pub fn is_fresh(&self, cache: &Cache) -> bool {
        let epoch = self.members.read().epoch;
        cache.is_listed_since(epoch)
    }

    /// Starts and stops watches to suit the namespaces in which primaries are watched. None runs before the first call.
    pub fn follow(&self, watched: &Namespaces) {
        self.members.write().watched = Some(watched.clone());
        self.all().iter().for_each(|cluster| cluster.follow(watched));
    }

    /// Makes every watch list again, and returns the epoch that this begins.
    pub async fn relist(&self) -> Epoch {
        self.relist_with(Buckets::NONE).await
    }

    /// The same, and from then on the caches keep what belongs to these buckets too.
    pub async fn relist_with(&self, buckets: Buckets) -> Epoch {
        let epoch = {
            let mut members = self.members.write();
            members.epoch.0 += 1;
            self.settings.share.widen(buckets, members.epoch);
            members.epoch
        };
        for cluster in self.all() {
            cluster.relist(epoch).await;
        }
        epoch
    }

    pub fn close(&self) {
        self.members.write().watched = None;
        self.all().iter().for_each(|cluster| cluster.close());
    }

    /// Signals when a watch starts, fills, fails or recovers.
    pub fn health_changes(&self) -> Changes {
        self.health_changed.changes()
    }

    /// Ends once `test`, which must depend on the watches' health alone, holds.
    pub async fn until(&self, test: impl Fn() -> bool) {
        let mut changes = self.health_changes();
        while !test() {
            changes.next().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use kube::client::Body;

    use super::*;
    use crate::{
        cluster::{CacheSpec, Dialer, Permit, Scope, Share, Term},
        environment::Environment,
        metrics::Metrics,
        object::{Kind, Selector},
    };

    /// A server that lists one object of any kind, and whose watches stay silent.
    fn server(object: &'static str) -> kube::Client {
        let answer = move |request: http::Request<Body>| async move {
            if request.uri().query().is_some_and(|query| query.contains("watch=true")) {
                std::future::pending::<()>().await;
            }
            let list =
                serde_json::json!({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": object}}]});
            Ok::<_, Infallible>(http::Response::new(Body::from(list.to_string().into_bytes())))
        };
        kube::Client::new(tower::service_fn(answer), "default")
    }

    fn following() -> Clusters {
        let settings = ClusterSettings {
            workers: 1,
            watch_timeout: Duration::from_secs(50),
            metrics: Arc::new(Metrics::new()),
            environment: Environment::seeded(0),
            share: Arc::new(Share::new(false)),
            dialer: Dialer::direct("test"),
        };
        let clusters = Clusters::new(server("at-home"), settings);
        clusters.follow(&Namespaces::All);
        clusters
    }

    fn nodes() -> CacheSpec {
        CacheSpec::new(&Kind::cluster("v1", "Node", "nodes"), Selector::default(), Scope::WATCHED)
    }

    #[tokio::test(start_paused = true)]
    async fn a_kind_and_a_cluster_can_be_added_while_the_others_are_watched() {
        let clusters = following();
        let (home, away) = (clusters.home().cache(nodes()), clusters.add(server("away")).cache(nodes()));
        assert!(!home.is_filled() && !away.is_filled());
        clusters.until(|| home.is_filled() && away.is_filled()).await;
        assert!(home.get(&Key::named("at-home")).is_some() && home.get(&Key::named("away")).is_none());
        assert!(away.get(&Key::named("away")).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_is_accepted_and_ends_at_once_is_failing_and_backs_off() {
        for list_takes in [Duration::ZERO, Duration::from_secs(2)] {
            let (listed, lists) = std::sync::mpsc::channel();
            let answer = move |request: http::Request<Body>| {
                let is_list = request.uri().query().is_some_and(|query| query.contains("limit="));
                is_list.then(|| listed.send(()));
                async move {
                    tokio::time::sleep(if is_list { list_takes } else { Duration::ZERO }).await;
                    let body = if is_list { r#"{"metadata":{"resourceVersion":"1"},"items":[]}"# } else { "" };
                    Ok::<_, Infallible>(http::Response::new(Body::from(body.as_bytes().to_vec())))
                }
            };
            let clusters = following();
            let cache = clusters.add(kube::Client::new(tower::service_fn(answer), "default")).cache(nodes());
            tokio::time::sleep(Duration::from_secs(60)).await;
            assert!(cache.problems()[0].contains("cannot watch nodes") && cache.recovered_at().is_none());
            assert!(lists.try_iter().count() < 40);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn each_permit_trusts_only_what_was_listed_since_it_was_granted() {
        let clusters = following();
        let caches = [clusters.home().cache(nodes())];
        clusters.until(|| caches[0].is_filled()).await;
        let earlier = Permit::new(Term::Unlimited);
        let later = Permit::new(Term::Unlimited).granted_in(clusters.relist().await);
        let job_begun_too_soon = later.for_job(&caches);
        assert!(earlier.for_job(&caches).has_fresh_caches());
        clusters.until(|| later.for_job(&caches).has_fresh_caches()).await;
        assert!(job_begun_too_soon.check_fresh().is_err());
    }
}

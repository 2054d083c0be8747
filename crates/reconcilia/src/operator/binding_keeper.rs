//! Releases each teardown binding that has been deleted, once its namespace no longer needs the operator.
//!
//! It has a cluster of its own, so that rights which the operator was never given, or has lost, leave it ready.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Namespace;
use tokio::{sync::Notify, time::sleep};

use super::{controllers::Controllers, namespace_teardown, teardown_binding::TeardownBinding};
use crate::{
    cluster::{ApiError, Cache, CacheSpec, Cluster, Clusters, Permit, Scope},
    failure::Backoff,
    object::{Buckets, Key, Kind, Namespaces, Object, Selector},
    plan::Progress,
    runtime::{Controller, Shared},
};

/// How often the server is asked whether the operator has been given the bindings.
const REVIEWS: Backoff = Backoff { first: Duration::from_secs(1), most: Duration::from_secs(20) };
/// How often a namespace is looked at while it waits.
const POLLS: Backoff = Backoff { first: Duration::from_millis(250), most: Duration::from_secs(5) };

pub(super) struct BindingKeeper {
    binding: TeardownBinding,
    client: kube::Client,
    shared: Arc<Shared>,
    /// Those whose primaries can hold a namespace up.
    controllers: Vec<Arc<Controller>>,
}

impl BindingKeeper {
    pub fn new(binding: TeardownBinding, client: kube::Client, controllers: &Controllers, kinds: &[Kind]) -> Self {
        let finalizing = controllers.all.iter().filter(|controller| kinds.contains(controller.kind()));
        Self { binding, client, shared: controllers.shared.clone(), controllers: finalizing.cloned().collect() }
    }

    /// It is isolated like a job, because a sweep calls the author's functions for external things.
    pub fn run(self: Arc<Self>, permit: Permit) -> BoxFuture<'static, Infallible> {
        self.shared.isolation.apply(self.clone().watch_whenever_permitted(permit).boxed())
    }

    async fn watch_whenever_permitted(self: Arc<Self>, permit: Permit) -> Infallible {
        let (mut reviews, mut complaint) = (0_u32, String::new());
        loop {
            let clusters = Clusters::new(self.client.clone(), self.shared.clusters.settings.clone());
            match self.binding.may(&clusters.home(), "watch", None).await {
                Ok(true) => self.watch(&clusters, &permit).await,
                Ok(false) => {}
                Err(error) if error.to_string() == complaint => {}
                Err(error) => {
                    complaint = error.to_string();
                    tracing::warn!("{complaint}");
                }
            }
            drop(clusters);
            self.shared.metrics().waiting_namespaces.set(0);
            reviews = reviews.saturating_add(1);
            sleep(REVIEWS.after(reviews, self.shared.environment())).await;
        }
    }

    /// Ends when the watch fails. It covers all namespaces, so that it also shows one that is no longer watched.
    async fn watch(&self, clusters: &Clusters, permit: &Permit) {
        let cluster = clusters.home();
        let spec = CacheSpec::new(&TeardownBinding::kind(), Selector::default(), Scope::WATCHED);
        let cache = cluster.cache(CacheSpec { fields: self.binding.query(None).fields, ..spec });
        let changed = Arc::new(Notify::new());
        let notify = changed.clone();
        cache.listen(move |_| notify.notify_one());
        clusters.follow(&Namespaces::All);
        let (mut busy, mut settling) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            let mut due = cache.all();
            due.retain(|binding| self.is_due(binding));
            let waiting = due.iter().filter(|binding| binding.deleting && self.is_watched(binding));
            self.shared.metrics().waiting_namespaces.set(waiting.count() as i64);
            for binding in due {
                if busy.insert(binding.key.clone()) {
                    settling.push(self.settle(&cluster, &cache, permit, binding.key.clone()));
                }
            }
            tokio::select! {
                biased;
                () = clusters.until(|| !cache.problems().is_empty()) => return,
                Some(key) = settling.next() => drop(busy.remove(&key)),
                () = changed.notified() => {}
            }
        }
    }

    fn is_watched(&self, binding: &Object) -> bool {
        self.shared.active.read().contain(binding.key.namespace())
    }

    /// Whether its finalizer is to be released, or to be put back, as it is when the operator runs after `uninstall`.
    fn is_due(&self, binding: &Object) -> bool {
        let is_held = self.binding.is_held(binding);
        if binding.deleting { is_held } else { !is_held && self.is_watched(binding) }
    }

    /// Works on one binding until nothing more is due, and returns its key.
    async fn settle(&self, cluster: &Cluster, cache: &Cache, permit: &Permit, key: Key) -> Key {
        let (mut attempts, mut logged) = (0_u32, String::new());
        while let Some(binding) = cache.get(&key).filter(|binding| self.is_due(binding)) {
            let mut is_news = |text: &str| std::mem::replace(&mut logged, text.into()) != text;
            match self.attempt(cluster, permit, &binding).await {
                Ok(Progress::Waiting(what)) if is_news(&what) => tracing::info!("RoleBinding {key} waits for {what}"),
                Err(error) if error.downcast_ref().is_some_and(ApiError::is_outdated) => {}
                Err(error) if is_news(&format!("{error:#}")) => tracing::warn!("RoleBinding {key}: {error:#}"),
                _ => {}
            }
            attempts = attempts.saturating_add(1);
            sleep(POLLS.after(attempts, self.shared.environment())).await;
        }
        key
    }

    async fn attempt(&self, cluster: &Cluster, permit: &Permit, binding: &Object) -> anyhow::Result<Progress> {
        let namespace = binding.key.namespace().unwrap_or_default();
        if !self.is_watched(binding) && !self.binding.may(cluster, "patch", Some(namespace)).await? {
            return Ok(Progress::Waiting("the installation that it grants its rights to".into()));
        }
        if !binding.deleting {
            self.binding.hold(cluster, permit, binding).await?;
            return Ok(Progress::Done);
        }
        // In a namespace that stays, somebody is revoking our rights, and nothing may hold that up.
        if cluster.get(&Kind::of::<Namespace>(), &Key::named(namespace)).await?.is_some_and(|it| it.deleting) {
            let share = self.shared.share();
            let tenures = Vec::from_iter(share.served.get().iter().map(|bucket| (bucket, share.tenure_of(bucket))));
            let held = || tenures.iter().filter(|(_, tenure)| !tenure.is_ending()).map(|(bucket, _)| *bucket).collect();
            let since_all = tenures.iter().fold(permit.clone(), |permit, (_, tenure)| permit.within(tenure));
            for controller in &self.controllers {
                let progress = namespace_teardown::finish(controller, cluster, &since_all, (namespace, &held)).await?;
                if !progress.is_done() {
                    return Ok(progress);
                }
            }
            let (own, recorded) = (held(), TeardownBinding::finished(binding));
            if recorded | own != Buckets::ALL {
                if recorded | own != recorded {
                    self.binding.record_finished(cluster, permit, binding, recorded | own).await?;
                }
                return Ok(Progress::Waiting("the other shards".into()));
            }
        }
        self.binding.release(cluster, permit, binding).await?;
        tracing::info!("released RoleBinding {}", binding.key);
        Ok(Progress::Done)
    }
}

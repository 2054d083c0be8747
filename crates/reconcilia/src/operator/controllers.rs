//! An operator's controllers, on their shared caches.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::RwLock;

use super::{crd, definition::Definition, error::Error, host::Host, options::Options};
use crate::{
    cluster::{ClusterSettings, Clusters, NOT_LEADER, Permit, Share, Term},
    metrics::Metrics,
    object::Namespaces,
    ownership::Identity,
    runtime::{Controller, Outbox, RetryBudget, Shared},
};

/// Dropping it revokes the permit, and stops the daemons and the watches.
pub(super) struct Controllers {
    pub shared: Arc<Shared>,
    pub all: Vec<Arc<Controller>>,
    /// The right to work on every primary in scope.
    pub permit: Permit,
}

impl Controllers {
    /// Checks the declaration and that there is a server. No watch runs until the namespaces are followed.
    pub async fn connect(
        mut operator: Definition,
        client: kube::Client,
        options: &Options,
        term: Term,
        host: &Host,
    ) -> Result<Self, Error> {
        operator.check()?;
        options.check().map_err(Error::Setup)?;
        operator.blueprints.iter_mut().for_each(|blueprint| options.lay_onto(&mut blueprint.settings));
        let settings = ClusterSettings {
            workers: operator.blueprints.iter().map(|it| it.settings.workers()).fold(0, usize::saturating_add),
            watch_timeout: options.watch_timeout,
            metrics: Arc::new(Metrics::new().with(operator.metrics)),
            environment: host.environment(),
            share: Arc::new(Share::new(options.shard)),
            dialer: host.dialer(&operator.name),
        };
        let shared = Arc::new(Shared {
            namespace: options.lease_namespace.clone().unwrap_or_else(|| client.default_namespace().into()),
            retry_budget: Arc::new(RetryBudget::new(settings.metrics.deferred_retries.clone())),
            publishing: tokio::sync::Mutex::default(),
            clusters: Arc::new(Clusters::new(client, settings)),
            identity: Identity::new(&operator.name, &options.instance),
            home_id: options.home_id.clone(),
            observer: operator.observer,
            selector: options.selector.parse().map_err(Error::Setup)?,
            targets: options.targets(operator.local_dependents),
            orphan_grace: options.orphan_grace,
            own_kinds: operator.crds.iter().map(crd::qualified).collect(),
            own_conditions: operator.blueprints.iter().filter_map(|it| it.settings.condition.clone()).collect(),
            isolation: host.isolation(options.has_lease()),
            outbox: Outbox::default(),
            active: RwLock::new(Namespaces::NONE),
        });
        let all = operator.blueprints.into_iter().enumerate().map(|(number, it)| Controller::new(number, it, &shared));
        let all = all.collect::<Result<_, _>>().map_err(|error| Error::Setup(format!("{error:#}")))?;
        shared.clusters.home().ping().await.map_err(|error| Error::Connect(error.to_string()))?;
        Ok(Self { shared, all, permit: Permit::new(term) })
    }

    pub fn stop(&self) {
        self.all.iter().for_each(|controller| controller.stop());
    }

    pub fn abort(&self) {
        self.all.iter().for_each(|controller| controller.abort());
    }

    /// Ends all work for good. The daemons get `margin` to stop, and can write no more.
    pub async fn halt(&self, margin: Duration) {
        self.permit.set_term(Term::Revoked(NOT_LEADER));
        self.stop();
        let daemons = join_all(self.all.iter().map(|controller| controller.wait_for_daemons()));
        let _ = tokio::time::timeout(margin, daemons).await;
        self.abort();
    }
}

impl Drop for Controllers {
    fn drop(&mut self) {
        self.permit.set_term(Term::Revoked("the operator has stopped"));
        self.abort();
        self.shared.clusters.close();
    }
}

//! An operator from start to stop.

use std::{pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::RwLock;

use super::{Error, Operator, Options, crd, election::Election, namespaces::Namespaces, probes::Probes};
use crate::{
    cluster::Clusters,
    cluster::{ClusterSettings, NOT_LEADER, Permit, Term},
    controller::{Blueprint, Controller, Shared},
    metrics::Metrics,
    ownership::Identity,
};

type Shutdown = BoxFuture<'static, ()>;

/// An operator's controllers and caches. Dropping it stops all their tasks.
pub(super) struct Runtime {
    pub shared: Arc<Shared>,
    pub controllers: Vec<Arc<Controller>>,
}

impl Runtime {
    pub async fn connect(
        operator: Operator,
        client: kube::Client,
        options: &Options,
        writes: Term,
        dry_run: bool,
    ) -> Result<Self, Error> {
        operator.check()?;
        options.check().map_err(Error::Setup)?;
        let workers = operator.blueprints.iter().map(Blueprint::workers).fold(0, usize::saturating_add);
        let settings = ClusterSettings {
            workers,
            watch_timeout: options.watch_timeout,
            metrics: Arc::new(Metrics::new()),
            environment: crate::environment::Environment::system(),
        };
        let shared = Arc::new(Shared {
            caches: Arc::new(Clusters::new(client, settings)),
            permit: RwLock::new(Permit::new(writes)),
            dry_run,
            identity: Identity { operator: operator.name, instance: options.instance.clone() },
            observer: operator.observer,
            selector: options.selector.parse().map_err(Error::Setup)?,
            targets: options.targets(operator.local_dependents),
            orphan_grace: options.orphan_grace,
            own_kinds: operator.crds.iter().map(crd::qualified).collect(),
            active: RwLock::new(options.watched()),
        });
        let controllers = operator.blueprints.into_iter().enumerate().map(|(id, of)| Controller::new(id, of, &shared));
        let controllers = controllers.collect::<Result<_, _>>().map_err(|error| Error::Setup(format!("{error:#}")))?;
        shared.caches.home().ping().await.map_err(|error| Error::Connect(error.to_string()))?;
        Ok(Self { shared, controllers })
    }

    /// What keeps the caches from being current.
    pub fn problems(&self) -> Vec<String> {
        let needed = self.shared.caches.caches().into_iter().filter(|cache| {
            !(cache.is_unserved() && self.controllers.iter().all(|controller| controller.can_do_without(cache)))
        });
        needed.flat_map(|cache| cache.problems()).collect()
    }

    /// Runs the controllers until `shutdown`, and then lets them finish.
    async fn work(&self, options: &Options, shutdown: &mut Shutdown) {
        let mut running = pin!(join_all(self.controllers.iter().map(|controller| controller.run().boxed())));
        tokio::select! {
            _ = &mut running, if !self.controllers.is_empty() => return,
            () = shutdown => {}
        }
        tracing::info!("shutting down");
        self.controllers.iter().for_each(|controller| controller.stop());
        if tokio::time::timeout(options.shutdown_deadline, running).await.is_err() {
            tracing::warn!("handlers that were still running at the deadline are aborted");
        }
    }

    async fn lead(&self, election: &Election, options: &Options, shutdown: &mut Shutdown) -> Result<(), Error> {
        let fence = &self.shared.permit.read().clone();
        tokio::select! {
            () = election.acquire(fence) => {}
            () = &mut *shutdown => return Ok(()),
        }
        let work = async {
            let epoch = self.shared.caches.relist().await;
            *self.shared.permit.write() = fence.granted_in(epoch);
            self.work(options, shutdown).await;
        };
        let lost = tokio::select! {
            biased;
            why = election.keep(fence) => Some(why),
            () = work => None,
        };
        fence.set_term(Term::Refused(NOT_LEADER));
        self.controllers.iter().for_each(|controller| controller.stop());
        let daemons = || join_all(self.controllers.iter().map(|controller| controller.wait_for_daemons()));
        let _ = tokio::time::timeout(election.margin(), daemons()).await;
        self.controllers.iter().for_each(|controller| controller.abort());
        if let Some(why) = lost {
            return Err(Error::LostLease(why));
        }
        election.release().await;
        Ok(())
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shared.permit.read().set_term(Term::Refused("the operator has stopped"));
        self.controllers.iter().for_each(|controller| controller.abort());
        self.shared.caches.close();
    }
}

/// The election uses `lease_client`, so that a full queue cannot starve it.
///
/// It is boxed so that it is compiled here once, and not again in each operator's crate.
pub(super) fn run(
    operator: Operator,
    client: kube::Client,
    lease_client: kube::Client,
    options: Options,
    shutdown: Shutdown,
) -> BoxFuture<'static, Result<(), Error>> {
    Box::pin(run_until(operator, client, lease_client, options, shutdown))
}

async fn run_until(
    mut operator: Operator,
    client: kube::Client,
    lease_client: kube::Client,
    options: Options,
    mut shutdown: Shutdown,
) -> Result<(), Error> {
    let writes = match (operator.observer, options.leader_elect) {
        (true, true) => return Err(Error::Setup("an observer sends no write, so it cannot hold a lease".into())),
        (true, false) => Term::Refused("this operator is an observer"),
        (false, true) => Term::Refused(NOT_LEADER),
        (false, false) => Term::Unlimited,
    };
    let sets = operator.namespaces.take();
    let runtime = tokio::select! {
        runtime = Runtime::connect(operator, client.clone(), &options, writes, false) => runtime?,
        () = &mut shutdown => return Ok(()),
    };
    let election = options.leader_elect.then(|| Election::new(lease_client, &runtime.shared, &options));
    let mut namespaces = Namespaces::new(&runtime, client, &options, sets)?;
    let extra = election.iter().map(Election::cluster).chain(namespaces.cluster()).collect();
    let probes = Probes::bind(options.listen, &runtime, extra).await?;
    let work = async {
        tokio::select! {
            () = namespaces.start() => {}
            () = &mut shutdown => return Ok(()),
        }
        let work = async {
            match &election {
                Some(election) => runtime.lead(election, &options, &mut shutdown).await,
                None => {
                    runtime.work(&options, &mut shutdown).await;
                    Ok(())
                }
            }
        };
        tokio::select! {
            result = work => result,
            never = namespaces.follow() => match never {},
        }
    };
    tokio::select! {
        result = work => result,
        never = probes.serve() => match never {},
    }
}

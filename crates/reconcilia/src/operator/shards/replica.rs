//! A sharded replica, from joining to leaving.

use std::sync::Arc;

use futures::FutureExt;
use tokio::{sync::oneshot, time::timeout};

use super::{
    balancer::Balancer,
    barrier::{self, ALL_MEMBERS, Barrier},
    holdings::Holdings,
    leases::Leases,
    member::{self, Membership},
    steward::Steward,
    wakeups,
};
use crate::{
    cluster::{Cluster, NOT_LEADER, Permit, Term},
    operator::{
        controllers::Controllers,
        election::Election,
        error::Error,
        lease_runtime::LeaseRuntime,
        options::Options,
        work::{Duty, Shutdown, work},
    },
    runtime::Shared,
    signal::Signal,
};

pub(in crate::operator) struct Replica {
    keeper: Arc<Keeper>,
    runtime: LeaseRuntime,
}

/// All that has to do with the Leases.
struct Keeper {
    leases: Leases,
    election: Election,
    holdings: Signal<Holdings>,
    shared: Arc<Shared>,
    permit: Permit,
}

impl Replica {
    pub fn new(controllers: &Controllers, runtime: LeaseRuntime, options: &Options) -> Self {
        let (shared, permit) = (controllers.shared.clone(), controllers.permit.clone());
        let (leases, election) = runtime.with_client(|client| {
            (Leases::new(client.clone(), &shared, options), Election::new(client, &shared, options, Some(ALL_MEMBERS)))
        });
        wakeups::listen(&leases, &controllers.all);
        let keeper = Keeper { leases, election, holdings: Signal::default(), shared, permit };
        Self { keeper: Arc::new(keeper), runtime }
    }

    /// The clusters through which the Leases are watched.
    pub fn clusters(&self) -> [Arc<Cluster>; 2] {
        [self.keeper.leases.api.clusters.home(), self.keeper.election.cluster()]
    }

    /// Joins once its caches are filled, works on its buckets, and hands them on at `shutdown`.
    pub async fn serve(
        &self,
        controllers: &Controllers,
        duties: Vec<Duty>,
        options: &Options,
        mut shutdown: Shutdown,
    ) -> Result<(), Error> {
        let (Keeper { leases, holdings, permit, .. }, clusters) = (&*self.keeper, &controllers.shared.clusters);
        tokio::select! {
            biased;
            () = &mut shutdown => return Ok(()),
            () = clusters.until(|| clusters.caches().iter().all(|cache| cache.is_filled())) => {}
        }
        let ((joined, on_joined), keeper) = (oneshot::channel(), self.keeper.clone());
        let mut keeping = self.runtime.spawn(async move { keeper.run(joined).await });
        let (leaving, outbox) = (holdings.clone(), &controllers.shared.outbox);
        let mut shutdown = shutdown.map(move |()| leaving.change(Holdings::leave)).boxed();
        let serve = async {
            tokio::select! {
                biased;
                () = &mut shutdown => return,
                Ok(()) = on_joined => {}
            }
            work(controllers, duties, permit, options, &mut shutdown).await;
            holdings.change(Holdings::leave);
            controllers.abort();
            let ended = async {
                holdings.until(|holdings| holdings.in_use.is_empty()).await;
                outbox.changed.until(|()| outbox.is_empty()).await;
            };
            let _ = timeout(leases.times.margin(), ended).await;
        };
        let steward = Steward { controllers, holdings, times: leases.times, installation: &leases.names.installation };
        let lost = tokio::select! {
            biased;
            why = &mut keeping => Some(why.unwrap_or_else(|error| error.to_string())),
            never = steward.run() => match never {},
            () = serve => None,
        };
        controllers.halt(leases.times.margin()).await;
        if let Some(why) = lost {
            return Err(Error::LostLease(why));
        }
        // No renewal may overtake the resignation.
        keeping.abort();
        let _ = keeping.await;
        let keeper = self.keeper.clone();
        let _ = self.runtime.spawn(async move { keeper.resign().await }).await;
        Ok(())
    }
}

impl Keeper {
    /// Ends with the reason once this replica may no longer work.
    async fn run(&self, joined: oneshot::Sender<()>) -> String {
        let Self { leases, election, holdings, shared, permit } = self;
        let (renewed, mut membership) = (Signal::default(), Membership::new(leases, holdings, &shared.outbox));
        let share = async {
            let mut barrier = Barrier::raise(election, leases, &renewed, permit).await;
            tracing::info!("sharing the primaries, with the lease {}", leases.own_key());
            let _ = joined.send(());
            tokio::select! {
                biased;
                _ = permit.ended() => "it could not be renewed in time",
                why = barrier.keep(permit) => why,
                why = Balancer::new(leases, holdings).run() => why,
            }
        };
        let why = tokio::select! {
            biased;
            why = membership.keep(&renewed) => why,
            why = share => why,
        };
        permit.set_term(Term::Revoked(NOT_LEADER));
        format!("{}: {why}", leases.own_key())
    }

    /// If a write may still land, the others have to wait for our Lease to expire.
    async fn resign(&self) {
        let Self { leases, election, holdings, .. } = self;
        let in_use = holdings.get().in_use;
        if !in_use.is_empty() {
            return tracing::warn!("the work on the buckets {in_use} has not surely ended, so they are left to expire");
        }
        let resign = async {
            member::resign(leases).await?;
            barrier::lower(election, leases).await
        };
        match timeout(leases.times.0 / 3, resign).await {
            Ok(Ok(())) => tracing::info!("left the shards"),
            Ok(Err(error)) if error.is_outdated() => {}
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("leaving the shards got no answer"),
        }
    }
}

//! A replica that works only while it leads.

use std::sync::Arc;

use super::{
    controllers::Controllers,
    election::Election,
    error::Error,
    lease_runtime::LeaseRuntime,
    options::Options,
    work::{Duty, Shutdown, work},
};
use crate::cluster::Cluster;

pub(super) struct Candidate {
    election: Arc<Election>,
    runtime: LeaseRuntime,
}

impl Candidate {
    pub fn new(controllers: &Controllers, runtime: LeaseRuntime, options: &Options) -> Self {
        let election = runtime.with_client(|client| Election::new(client, &controllers.shared, options, None));
        Self { election: Arc::new(election), runtime }
    }

    /// The cluster through which the Lease is watched.
    pub fn cluster(&self) -> Arc<Cluster> {
        self.election.cluster()
    }

    /// Waits for the Lease, works while it is ours, and hands it on at `shutdown`.
    pub async fn lead(
        &self,
        controllers: &Controllers,
        duties: Vec<Duty>,
        options: &Options,
        mut shutdown: Shutdown,
    ) -> Result<(), Error> {
        let (acquired, on_acquired) = tokio::sync::oneshot::channel();
        let (election, permit) = (self.election.clone(), controllers.permit.clone());
        let mut holding = self.runtime.spawn(async move {
            permit.set_term(election.times.term_from(election.acquire().await));
            let _ = acquired.send(());
            election.lead(&permit).await
        });
        tokio::select! {
            biased;
            // If the task has ended instead, that is reported below.
            _ = on_acquired => {}
            () = &mut shutdown => return Ok(()),
        }
        let work = async {
            let permit = controllers.permit.granted_in(controllers.shared.clusters.relist().await);
            work(controllers, duties, &permit, options, &mut shutdown).await;
        };
        let lost = tokio::select! {
            biased;
            why = &mut holding => Some(why.unwrap_or_else(|error| error.to_string())),
            () = work => None,
        };
        controllers.halt(self.election.times.margin()).await;
        if let Some(why) = lost {
            return Err(Error::LostLease(why));
        }
        // The renewals end with the permit. None may overtake the release.
        let _ = holding.await;
        let election = self.election.clone();
        let _ = self.runtime.spawn(async move { election.release().await }).await;
        Ok(())
    }
}

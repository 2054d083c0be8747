//! The executor that changes things, under one job's permit.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use serde_json::Value;

use super::{
    executor::{Executor, Request, Thing, send},
    external::Found,
    hook::Call,
};
use crate::{
    cluster::{Answer, Clusters, Permit, Sender, Write, Writer},
    object::{Address, Key, Object},
    ownership::Identity,
    plan::{Action, Operation, ThingAction},
};

pub(crate) struct Live {
    clusters: Arc<Clusters>,
    permit: Permit,
    client: OnceLock<kube::Client>,
    identity: Identity,
    /// The number of the controller whose lanes write.
    controller: usize,
    /// The server's warnings that have not been taken yet. No other lock is taken under this one.
    warnings: Mutex<Vec<String>>,
}

impl Live {
    pub fn new(clusters: &Arc<Clusters>, permit: &Permit, identity: &Identity, controller: usize) -> Self {
        Self {
            clusters: clusters.clone(),
            permit: permit.clone(),
            client: OnceLock::new(),
            identity: identity.clone(),
            controller,
            warnings: Mutex::default(),
        }
    }

    fn keep_warnings(&self, new: Vec<String>) {
        // A daemon may not take them for long.
        const MOST: usize = 256;
        let mut kept = self.warnings.lock();
        kept.extend(new);
        kept.truncate(MOST);
    }
}

impl Executor for Live {
    fn client(&self) -> &kube::Client {
        self.client.get_or_init(|| self.clusters.home().authors_client(&self.permit))
    }

    fn carry_out<'a>(&'a self, lane: &'a Key, action: &'a Action) -> Request<'a, Answer> {
        Box::pin(async move {
            let (answer, address) = (send(self, lane, &self.identity.manager(), action).await?, &action.address);
            match (&action.operation, &answer) {
                (Operation::Create { .. }, _) => tracing::debug!("created {address}"),
                (Operation::Mark { .. } | Operation::Update { .. }, _) => tracing::debug!("changed {address}"),
                (Operation::Delete { .. }, Answer::Stored(_)) => tracing::debug!("began to delete {address}"),
                (Operation::Delete { .. }, Answer::Removed(_)) => tracing::info!("deleted {address}"),
                (Operation::Release { .. }, _) => tracing::info!("released {address}"),
            }
            Ok(answer)
        })
    }

    fn carry_out_external<'a>(&'a self, action: ThingAction, thing: Thing<'a>) -> Call<'a, Option<Found<Value>>> {
        let Thing { system, claim, spec, found } = thing;
        let change = async move {
            let spec = || spec.context("the thing is not desired");
            match action {
                ThingAction::Create => system.make(claim, spec()?).await.map(Some),
                ThingAction::Retag | ThingAction::Release => system.mark(claim).await.map(|()| found),
                ThingAction::Update => {
                    let found = found.context("the thing does not exist")?;
                    Ok(Some(Found { state: system.change(claim, spec()?, found.state).await?, ..found }))
                }
                ThingAction::Delete => {
                    system.remove(claim).await?;
                    system.find(claim).await
                }
            }
        };
        Box::pin(async move {
            let flight = self.permit.clear().await.map_err(|reason| anyhow!(reason))?;
            // An error may be a timeout of the author's own.
            change.await.inspect(|_| flight.answered())
        })
    }

    fn write<'a>(
        &'a self,
        lane: &'a Key,
        address: &'a Address,
        sender: Sender<'a>,
        write: Write<'a>,
    ) -> Request<'a, Answer> {
        Box::pin(async move {
            let writer = Writer { controller: self.controller, lane: lane.clone() };
            let cluster = self.clusters.get(address.cluster);
            let written =
                cluster.write(&self.permit, &address.kind, &address.key, sender, Some(&writer), write).await?;
            self.keep_warnings(written.warnings);
            Ok(written.answer)
        })
    }

    fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    fn takes_effect(&self) -> bool {
        true
    }

    fn read_primary<'a>(&'a self, address: &'a Address, _: &'a Arc<Object>) -> Request<'a, Option<Arc<Object>>> {
        Box::pin(async move { self.clusters.get(address.cluster).refresh(&address.kind, &address.key).await })
    }

    fn write_primary<'a>(&'a self, address: &'a Address, _: &'a Arc<Object>, write: Write<'a>) -> Request<'a, Answer> {
        Box::pin(async move {
            let manager = self.identity.manager_for("primary");
            self.write(&address.key, address, Sender::from(&manager), write).await
        })
    }
}

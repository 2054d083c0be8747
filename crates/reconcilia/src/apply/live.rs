//! The executor that changes things, under a permit.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::Value;

use super::{
    executor::{Executor, Request, Thing, send},
    external::Found,
    hook::Call,
};
use crate::{
    cluster::{Answer, Clusters, Permit, Write, Writer},
    object::{Address, Key, Object},
    ownership::Identity,
    plan::{Action, Operation, ThingAction},
};

pub(crate) struct Live {
    clusters: Arc<Clusters>,
    permit: Permit,
    client: kube::Client,
    identity: Identity,
    /// The number of the controller whose lanes write.
    controller: usize,
    /// By lane, the server's warnings that no job has taken yet. No other lock is taken under this one.
    warnings: Mutex<BTreeMap<Key, Vec<String>>>,
}

impl Live {
    pub fn new(clusters: &Arc<Clusters>, permit: &Permit, identity: &Identity, controller: usize) -> Self {
        let client = clusters.home().authors_client(permit);
        Self {
            clusters: clusters.clone(),
            permit: permit.clone(),
            client,
            identity: identity.clone(),
            controller,
            warnings: Mutex::default(),
        }
    }

    fn keep_warnings(&self, lane: &Key, new: Vec<String>) {
        // The sweep never takes its warnings, and a daemon may not for long.
        const MOST: usize = 256;
        if new.is_empty() {
            return;
        }
        let mut warnings = self.warnings.lock();
        if warnings.len() >= MOST {
            warnings.pop_first();
        }
        let kept = warnings.entry(lane.clone()).or_default();
        kept.extend(new);
        kept.truncate(MOST);
    }
}

impl Executor for Live {
    fn client(&self) -> &kube::Client {
        &self.client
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
        Box::pin(async move {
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
        })
    }

    fn write<'a>(
        &'a self,
        lane: &'a Key,
        address: &'a Address,
        manager: &'a str,
        write: Write<'a>,
    ) -> Request<'a, Answer> {
        Box::pin(async move {
            let writer = Writer { controller: self.controller, lane: lane.clone() };
            let cluster = self.clusters.get(address.cluster);
            let written =
                cluster.write(&self.permit, &address.kind, &address.key, manager, Some(&writer), write).await?;
            self.keep_warnings(lane, written.warnings);
            Ok(written.answer)
        })
    }

    fn take_warnings(&self, lane: &Key) -> Vec<String> {
        self.warnings.lock().remove(lane).unwrap_or_default()
    }

    fn takes_effect(&self) -> bool {
        true
    }

    fn read_primary<'a>(&'a self, address: &'a Address, _: &'a Arc<Object>) -> Request<'a, Option<Arc<Object>>> {
        Box::pin(async move { self.clusters.get(address.cluster).refresh(&address.kind, &address.key).await })
    }

    fn write_primary<'a>(&'a self, address: &'a Address, _: &'a Arc<Object>, write: Write<'a>) -> Request<'a, Answer> {
        Box::pin(async move { self.write(&address.key, address, &self.identity.manager_for("primary"), write).await })
    }
}

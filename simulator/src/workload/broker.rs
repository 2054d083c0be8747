//! The workload's external system: a broker of queues, which picks their ids.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context as _;
use kube::{
    Api,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use parking_lot::Mutex;
use reconcilia::{Claim, External, Found, ListExternal, prelude::*};
use serde_json::{Value, json};

use super::{MADE_FOR, MARKER, kinds::Queue};
use crate::link::Link;

#[derive(Clone)]
pub struct Broker {
    queues: Api<Queue>,
    /// What each owner last read of each queue. Every change depends on that, as a careful author would have it.
    read: Arc<Mutex<BTreeMap<(Key, String), Preconditions>>>,
}

async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(Duration::from_secs(10), call).await??)
}

fn found(queue: Queue) -> Found<Queue> {
    let (id, tag) = (queue.uid().unwrap_or_default(), queue.annotations().get(MARKER).cloned());
    Found::new(queue).id(id).tag(tag)
}

impl Broker {
    pub fn new(link: &Link) -> Self {
        Self { queues: Api::all(link.client("", None)), read: Arc::default() }
    }

    pub async fn ping(&self) -> anyhow::Result<()> {
        in_time(self.queues.get_opt("ping")).await.map(drop)
    }

    fn remember(&self, claim: &Claim, queue: Queue) -> Queue {
        let preconditions = Preconditions { uid: queue.uid(), resource_version: queue.resource_version() };
        self.read.lock().insert((claim.owner(), claim.name().into()), preconditions);
        queue
    }

    fn recall(&self, claim: &Claim) -> anyhow::Result<Preconditions> {
        self.read.lock().get(&(claim.owner(), claim.name().into())).cloned().context("it was never observed")
    }

    async fn patch(&self, claim: &Claim, mut patch: Value) -> anyhow::Result<Queue> {
        patch["metadata"]["resourceVersion"] = json!(self.recall(claim)?.resource_version);
        let patched = in_time(self.queues.patch(claim.name(), &PatchParams::default(), &Patch::Merge(patch))).await?;
        Ok(self.remember(claim, patched))
    }
}

impl External for Broker {
    type Spec = Queue;
    type State = Queue;

    async fn observe(&self, claim: &Claim) -> anyhow::Result<Option<Found<Queue>>> {
        Ok(in_time(self.queues.get_opt(claim.name())).await?.map(|queue| found(self.remember(claim, queue))))
    }

    async fn create(&self, claim: &Claim, wanted: &Queue) -> anyhow::Result<Found<Queue>> {
        let mut queue = wanted.clone();
        queue.metadata.name = Some(claim.name().into());
        queue.annotations_mut().insert(MARKER.into(), claim.tag());
        Ok(found(in_time(self.queues.create(&PostParams::default(), &queue)).await?))
    }

    fn differs(&self, wanted: &Queue, live: &Queue) -> bool {
        wanted.spec.revision != live.spec.revision
            || wanted.annotations().get(MADE_FOR) != live.annotations().get(MADE_FOR)
    }

    async fn update(&self, claim: &Claim, wanted: &Queue, _: &Queue) -> anyhow::Result<Queue> {
        self.patch(claim, json!({"metadata": wanted.metadata, "spec": wanted.spec})).await
    }

    async fn retag(&self, claim: &Claim) -> anyhow::Result<()> {
        self.patch(claim, json!({"metadata": {"annotations": {MARKER: claim.tag()}}})).await.map(drop)
    }

    async fn delete(&self, claim: &Claim) -> anyhow::Result<()> {
        let options = DeleteParams::background().preconditions(self.recall(claim)?);
        in_time(self.queues.delete(claim.name(), &options)).await.map(drop)
    }
}

impl ListExternal for Broker {
    async fn list(&self) -> anyhow::Result<Vec<Found<Queue>>> {
        Ok(in_time(self.queues.list(&ListParams::default())).await?.into_iter().map(found).collect())
    }
}

//! Runs a node of Kubernetes objects: claims their names, applies each, and sums up their readiness.

use std::collections::hash_map::Entry;

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::{
    CONCURRENCY, Env, Managed, Output, Pass, call,
    desired::Desired,
    item::{Applied, Item},
    pass::sum_up,
    readiness,
};
use crate::{
    failure::{Failure, Retry},
    ownership::{Marker, Place},
};

impl Pass {
    pub(super) async fn desired_objects(&self, managed: &Managed, env: &Env) -> anyhow::Result<Vec<Desired>> {
        let bodies = call(&managed.desired, env).await?;
        bodies.into_iter().map(|body| Desired::new(&managed.kind, &self.primary.key, body)).collect()
    }

    /// Applies each item of a node, and says what the node waits for.
    pub(super) async fn apply_objects(
        &self,
        node: usize,
        managed: &Managed,
        env: &Env,
    ) -> Result<Option<String>, Failure> {
        let kind = &managed.kind;
        let all = self.desired_objects(managed, env).await?;
        let mut results = Vec::new();
        let mut items = Vec::new();
        let retain = self.nodes()[node].retain || self.primary.retains();
        for desired in &all {
            self.note_secret(kind, || desired.body.clone());
            let key = &desired.key;
            match self.progress.lock().claims.entry((kind.clone(), key.clone())) {
                Entry::Vacant(free) => {
                    free.insert(node);
                    let (name, place) = (&self.nodes()[node].name, Place::new(kind, key));
                    let marker = Marker::new(&self.estate().identity, self.primary.owner(), name, retain, place);
                    items.push(Item { pass: self, node, managed, desired, marker });
                }
                Entry::Occupied(taken) if *taken.get() == node && items.iter().any(|item| item.desired == desired) => {}
                Entry::Occupied(taken) if *taken.get() == node => {
                    results.push(Err(Retry::never(anyhow!("{kind} {key} is desired twice, with different content"))));
                }
                Entry::Occupied(taken) => {
                    let other = &self.nodes()[*taken.get()].name;
                    results.push(Err(Retry::never(anyhow!("{kind} {key} is desired twice, also by node {other}"))));
                }
            }
        }
        self.progress.lock().computed.insert(node);

        let work: Vec<_> = items.iter().map(Item::apply).collect();
        let mut live = Vec::new();
        for (item, result) in items.iter().zip(stream::iter(work).buffered(CONCURRENCY).collect::<Vec<_>>().await) {
            live.extend(result.is_err().then(|| item.cached()).flatten());
            results.push(result.and_then(|applied| match applied {
                Applied::Terminating(why) => Ok(Some(why)),
                Applied::Live(object) => {
                    self.note_secret(kind, || object.value());
                    let state = || if object.has_status { object.value() } else { Value::Null };
                    let waits = self.waits_for(node, || object.value(), || readiness(kind, &state()));
                    let name = format!("{kind} {}", object.key);
                    live.push(object);
                    Ok(waits.with_context(|| name.clone())?.map(|why| format!("{name}: {why}")))
                }
            }));
        }
        self.progress.lock().outputs.insert(node, Output::Objects(kind.clone(), live));
        sum_up(results)
    }
}

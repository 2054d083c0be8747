//! Runs a node of objects that are read and watched, and never written.

use anyhow::Context;

use super::{
    declaration::Observed,
    hook::{Env, call},
    items::check_count,
    pass::{Output, Pass},
};
use crate::{
    cluster::Reach,
    failure::Failure,
    object::Key,
    plan::{Progress, Tally},
};

pub(super) async fn observe(pass: &Pass, node: usize, observed: &Observed, env: &Env) -> Result<Progress, Failure> {
    let observer = pass.dependents().observers[node].as_ref().context("the node has no watch")?;
    let (kind, primary) = (&observed.kind, &pass.inbox().key);
    let keys: Vec<Key> =
        call(&observed.keys, env).await?.iter().map(|key| kind.place(key, primary.namespace())).collect();
    check_count(pass, node, keys.iter())?;
    observer.set_interests(primary, &keys);

    let (mut live, mut tally) = (Vec::new(), Tally::default());
    for (position, key) in keys.iter().enumerate() {
        tokio::task::coop::consume_budget().await;
        let read = observer.read(&pass.owned().clusters, primary, position, key).await;
        tally.add(read.and_then(|found| match found {
            None if observed.may_be_absent => Ok(Progress::Done),
            None => {
                let spec = &observer.cache.spec;
                let or = if spec.labels.selects_all() && spec.fields.is_empty() { "" } else { ", or is not watched" };
                Ok(Progress::Waiting(format!("{kind} {key} does not exist{or}")))
            }
            Some(object) => {
                pass.secrets.note(kind, || object.value());
                let progress = pass.nodes()[node].readiness(|| object.value(), || Ok(Progress::Done));
                live.push(object);
                Ok(progress?.of(format_args!("{kind} {key}")))
            }
        }));
    }
    // Otherwise a handler would take an object that cannot be watched for an absent one.
    if keys.iter().all(|key| observer.cache.is_current(Reach::Namespace(key.namespace()))) {
        pass.set_output(node, Output::Objects(kind.clone(), live));
    }
    tally.sum()
}

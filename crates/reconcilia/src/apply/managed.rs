//! Runs a node of Kubernetes objects: claims them, has each applied, and sums up their readiness.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};

use super::{
    brake::on_probation,
    claims::Claims,
    declaration::Managed,
    dependents::CONCURRENCY,
    fitting::Fitting,
    generated, growth,
    hook::Env,
    items::{Item, desired, items},
    object::{Applied, apply_fitted},
    output::Output,
    pass::Pass,
    records::Recorded,
    targets::{check_address, target_of},
};
use crate::{
    failure::{Failure, Retry},
    object::{Address, Object},
    ownership::{IgnoredValues, RecordedRun},
    plan::{Progress, Tally, Target, may_await_consumer},
};

/// Items that need no request never wait, so after this many the thread is given to others.
const ITEMS_PER_TURN: usize = 16;

pub(super) async fn apply_objects(pass: &Pass, node: usize, managed: &Managed, env: &Env) -> Result<Progress, Failure> {
    let all = items(pass, node, managed, env).await?;
    pass.wait_for(|plan| plan.may_claim(node)).await;
    let (mut claimed, mut tally, mut live) = (Vec::new(), Tally::default(), Vec::new());
    for claim in pass.update_plan(|plan| plan.claim(node, managed.cluster, &managed.kind, &all)) {
        match claim {
            Ok(item) => claimed.push(item),
            Err(error) => tally.add(Err(error)),
        }
    }

    let run = NodeRun { pass, node, managed, env };
    let work = stream::iter(0..claimed.len()).map(|position| run.apply(claimed[position]));
    let mut work = work.buffered(CONCURRENCY).enumerate();
    while let Some((position, (object, progress))) = work.next().await {
        live.extend(object);
        tally.add(progress);
        if (position + 1) % ITEMS_PER_TURN == 0 {
            tokio::task::yield_now().await;
        }
    }
    pass.set_output(node, Output::Objects(managed.kind.clone(), live));
    tally.sum()
}

/// What the items of one node have in common.
#[derive(Clone, Copy)]
struct NodeRun<'a> {
    pass: &'a Pass,
    node: usize,
    managed: &'a Managed,
    env: &'a Env,
}

impl NodeRun<'_> {
    /// Returns what there is of the object afterwards, and how far it has come.
    async fn apply(&self, item: &Item) -> (Option<Arc<Object>>, anyhow::Result<Progress>) {
        let address = Address::new(self.managed.cluster, &self.managed.kind, item.as_ref());
        self.try_apply(&address, item).await.unwrap_or_else(|error| (as_cached(self.pass, &address), Err(error)))
    }

    async fn try_apply(
        &self,
        address: &Address,
        item: &Item,
    ) -> anyhow::Result<(Option<Arc<Object>>, anyhow::Result<Progress>)> {
        let Self { pass, node, managed, env } = *self;
        // The address comes first, so that no object is computed for a key that cannot be used.
        check_address(pass, &managed.rules, address)?;
        let desired = desired(pass, managed, env, item).await?;
        let (target, fitting) = (target_of(pass, node, managed, &desired)?, Fitting { pass, node, managed, env });
        let applied = match managed.claims {
            Some(node) => Box::pin(apply_set(fitting, Claims { pass, node, set: &target })).await?,
            None => apply_fitted(fitting, &target).await?,
        };
        if let Applied::Live(object) = &applied
            && !managed.generators.is_empty()
        {
            pass.secrets.note(&address.kind, || object.value());
            Box::pin(generated::record(pass, node, &managed.generators, address, object)).await?;
        }
        judge(pass, node, &target, applied)
    }
}

/// What there is of an object that has been applied, and how far it has come.
pub(super) fn judge(
    pass: &Pass,
    node: usize,
    target: &Target,
    applied: Applied,
) -> anyhow::Result<(Option<Arc<Object>>, anyhow::Result<Progress>)> {
    let address = &target.address;
    Ok(match applied {
        Applied::Terminating(why) => (None, Ok(Progress::Waiting(why))),
        Applied::Finished(run) => (Some(Arc::new(target.finished_job(&run)?)), result_of(target, run)),
        Applied::Live(object) => {
            pass.secrets.note(&address.kind, || object.value());
            let progress = progress_of(pass, node, target, &object);
            (Some(object), progress)
        }
        Applied::Braked(why) => (as_cached(pass, address), Ok(Progress::Waiting(why))),
        Applied::Absent(_) => (None, Ok(Progress::Waiting(format!("{address} does not exist")))),
    })
}

/// Applies a StatefulSet with the sizes that it has, so that it is repaired and scaled whether or not it can grow.
async fn apply_set(fitting: Fitting<'_>, claims: Claims<'_>) -> anyhow::Result<Applied> {
    claims.check_free().await?;
    let live = match apply_fitted(fitting, claims.set).await? {
        Applied::Live(live) => live,
        other => return Ok(other),
    };
    let all = claims.take_all(&live.value()).await?;
    if !growth::grow(claims, &live, &all).await? {
        Recorded::<IgnoredValues>::read(claims.pass, &live.key.to_string())?.remove().await?;
        return Ok(Applied::Live(live));
    }
    match growth::make_way(claims, &live).await? {
        Progress::Waiting(why) => Ok(Applied::Terminating(why)),
        // A dry run has deleted nothing.
        Progress::Done if !claims.pass.applier.executor.takes_effect() => Ok(Applied::Live(live)),
        Progress::Done => apply_fitted(fitting, claims.set).await,
    }
}

/// Whether the node's descendants may run, as far as one object that is as desired goes.
fn progress_of(pass: &Pass, node: usize, target: &Target, object: &Object) -> anyhow::Result<Progress> {
    let (spec, address) = (&pass.nodes()[node], &target.address);
    on_probation(pass, address).into_iter().for_each(|why| pass.wait_aside(node, why));
    match spec.readiness_of(&address.kind, object).with_context(|| address.to_string())?.of(address) {
        Progress::Waiting(why) if spec.ready.is_none() && may_await_consumer(&address.kind, object) => {
            pass.wait_aside(node, why);
            Ok(Progress::Done)
        }
        progress => Ok(progress),
    }
}

fn result_of(target: &Target, run: RecordedRun) -> anyhow::Result<Progress> {
    let Some(failure) = run.failure else { return Ok(Progress::Done) };
    let (address, record) = (&target.address, target.identity.key("runs"));
    let way_out =
        format!("it runs again when its desired state changes, or its entry is taken out of the annotation {record}");
    Err(Retry::never(anyhow!("{address}: {failure}; {way_out}")))
}

/// What there is of an object that could not be written.
pub(super) fn as_cached(pass: &Pass, address: &Address) -> Option<Arc<Object>> {
    let owned = pass.as_owned(address, pass.owned().cached(address)?)?;
    (owned.marker.owner == pass.primary.owner()).then_some(owned.object)
}

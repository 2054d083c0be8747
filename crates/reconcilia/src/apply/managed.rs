//! Runs a node of Kubernetes objects: claims them, has each applied, and sums up their readiness.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::{StreamExt, stream};

use super::{
    brake::on_probation,
    declaration::Managed,
    dependents::CONCURRENCY,
    hook::{Env, call},
    object::{Applied, apply_object},
    pass::{Output, Pass},
};
use crate::{
    failure::{Failure, Retry},
    json::remove_at,
    object::Object,
    ownership::{ObjectId, RecordedRun},
    plan::{Desired, Progress, Target, has_null_fields, may_await_consumer},
};

pub(super) async fn desired_objects(pass: &Pass, managed: &Managed, env: &Env) -> anyhow::Result<Vec<Desired>> {
    let (kind, owner, mut bodies) = (&managed.kind, pass.primary.owner(), call(&managed.desired, env).await?);
    bodies.iter_mut().for_each(|body| remove_at(body, "/status"));
    let may_hold_nulls = !kind.is_built_in() && bodies.iter().any(has_null_fields);
    let schema = match may_hold_nulls {
        true => Some(Box::pin(pass.owned().clusters.get(managed.cluster).schema(kind)).await?),
        false => None,
    };
    bodies.into_iter().map(|body| Desired::new(kind, &owner, body, schema.as_deref())).collect()
}

pub(super) async fn apply_objects(pass: &Pass, node: usize, managed: &Managed, env: &Env) -> Result<Progress, Failure> {
    let (kind, spec, owned) = (&managed.kind, &pass.nodes()[node], pass.owned());
    let all = desired_objects(pass, managed, env).await?;
    all.iter().for_each(|desired| pass.secrets.note(kind, || desired.body.clone()));
    pass.turn_to_claim(node).await;
    let retain = spec.retain || pass.inbox().retains();
    let (mut targets, mut results) = (Vec::new(), Vec::new());
    for claim in pass.update_plan(|plan| plan.claim(node, managed.cluster, kind, &all)) {
        match claim {
            Ok((address, desired)) => targets.push(Target {
                identity: &owned.identity,
                primary_kind: &owned.primary_kind,
                rules: &managed.rules,
                marker: pass.marker(node, ObjectId::new(kind, &address.key), retain),
                address,
                desired,
                is_recorded_run: kind.is_job() && pass.dependents().may_write_primaries,
            }),
            Err(error) => results.push(Err(error)),
        }
    }

    let work: Vec<_> = targets.iter().map(|target| apply_object(pass, spec, target)).collect();
    let mut live = Vec::new();
    for (target, applied) in targets.iter().zip(stream::iter(work).buffered(CONCURRENCY).collect::<Vec<_>>().await) {
        results.push(match applied {
            Ok(Applied::Terminating(why)) => Ok(Progress::Waiting(why)),
            Ok(Applied::Finished(run)) => target.finished_job(&run).and_then(|job| {
                live.push(Arc::new(job));
                result_of(target, run)
            }),
            Ok(Applied::Live(object)) => {
                pass.secrets.note(kind, || object.value());
                let progress = progress_of(pass, node, target, &object);
                live.push(object);
                progress
            }
            Ok(Applied::Braked(why)) => {
                live.extend(as_cached(pass, target));
                Ok(Progress::Waiting(why))
            }
            Err(error) => {
                live.extend(as_cached(pass, target));
                Err(error)
            }
        });
    }
    pass.set_output(node, Output::Objects(kind.clone(), live));
    Progress::of_all(results)
}

/// Whether the node's descendants may run, as far as one object that is as desired goes.
fn progress_of(pass: &Pass, node: usize, target: &Target, object: &Object) -> anyhow::Result<Progress> {
    let (spec, address) = (&pass.nodes()[node], &target.address);
    on_probation(pass, address).into_iter().for_each(|why| pass.wait_aside(node, why));
    match spec.readiness_of(&address.kind, object).with_context(|| address.to_string())?.of(address) {
        Progress::Waiting(why) if spec.ready.is_none() && may_await_consumer(&address.kind, &object.value()) => {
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
fn as_cached(pass: &Pass, target: &Target) -> Option<Arc<Object>> {
    let owned = pass.owned().owned(target.address.clone(), pass.owned().cached(&target.address)?)?;
    (owned.marker.owner == target.marker.owner).then_some(owned.object)
}

//! Runs a node of named steps. A pass takes one step at most, so that the other nodes see each result before the next.

use std::collections::BTreeMap;

use anyhow::Context;

use super::{
    declaration::Steps,
    hook::{Env, StepEnd, call},
    pass::Pass,
    records::{Demand, Recorded},
};
use crate::{ownership::Operation, plan::Progress};

pub(super) async fn operate(pass: &Pass, node: usize, steps: &Steps, env: &Env) -> anyhow::Result<Progress> {
    pass.wait_for(|plan| (0..node).all(|earlier| plan.ending(earlier).is_some())).await;
    let demand = Demand::new(pass, node, call(&steps.key, env).await?)?;
    let mut record = Recorded::<Operation>::read(pass, &pass.nodes()[node].name)?;
    let goes_on = |it: &Operation| it.step.is_some() && !steps.restarts || demand.is_met_by(&it.key, &it.request);
    let progress = match (record.value.clone(), &demand.key) {
        (Some(operation), _) if goes_on(&operation) || demand.key.is_none() => {
            advance(pass, steps, env, &mut record, operation).await?
        }
        (earlier, Some(key)) => {
            let request = demand.request(earlier.and_then(|earlier| earlier.request).as_ref());
            let new =
                at_next_step(steps, Operation { key: key.clone(), step: None, results: BTreeMap::new(), request });
            record.begin(new).await?;
            moved(pass, steps, &record)
        }
        (_, None) => Progress::Done,
    };
    pass.set_states(node, &record.value);
    match &record.value {
        Some(operation) => pass.nodes()[node].readiness(|| serde_json::json!(operation), || Ok(progress)),
        None => Ok(progress),
    }
}

async fn advance(
    pass: &Pass,
    steps: &Steps,
    env: &Env,
    record: &mut Recorded<'_, Operation>,
    mut operation: Operation,
) -> anyhow::Result<Progress> {
    if operation.step.is_none() || !pass.applier.executor.takes_effect() {
        return Ok(Progress::Done);
    }
    // A release may have renamed or dropped the step, and then the record moves on without a call.
    if let Some(step) = steps.steps.iter().find(|step| operation.step.as_ref() == Some(&step.name)) {
        record.confirm().await?;
        let place = describe(steps, &step.name);
        match call(&step.run, env).await.with_context(|| place.clone())? {
            StepEnd::Done(result) => operation.results.insert(step.name.clone(), result),
            StepEnd::Again { delay, reason } => {
                pass.ask_for_another_within(delay);
                return Ok(Progress::Waiting(format!("{place}: {reason}")));
            }
        };
    }
    record.write(at_next_step(steps, operation)).await?;
    Ok(moved(pass, steps, record))
}

fn at_next_step(steps: &Steps, operation: Operation) -> Operation {
    let next = steps.steps.iter().find(|step| !operation.has_done(&step.name));
    Operation { step: next.map(|step| step.name.clone()), ..operation }
}

/// The earlier nodes have yet to see the new record, so even an operation that has finished waits for that pass.
fn moved(pass: &Pass, steps: &Steps, record: &Recorded<Operation>) -> Progress {
    pass.ask_for_another();
    let step = record.value.as_ref().and_then(|operation| operation.step.as_ref());
    Progress::Waiting(step.map_or_else(|| "its last step has finished".into(), |step| describe(steps, step)))
}

fn describe(steps: &Steps, name: &str) -> String {
    let number = steps.steps.iter().position(|step| step.name == name).unwrap_or_default() + 1;
    format!("step {number} of {}, {name}", steps.steps.len())
}

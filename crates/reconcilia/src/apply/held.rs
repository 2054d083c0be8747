//! Runs a node that holds a value at what it was until other nodes are ready.

use super::{declaration::Held, hook::Env, pass::Pass, records::Recorded};
use crate::{failure::guarded, ownership::HeldValue, plan::Progress};

pub(super) async fn hold(pass: &Pass, node: usize, held: &Held, env: &Env) -> anyhow::Result<Progress> {
    let wanted = HeldValue(guarded(|| (held.value)(env))?);
    pass.wait_for(|plan| held.until.iter().all(|&other| plan.ending(other).is_some())).await;
    let mut record = Recorded::read(pass, &pass.nodes()[node].name)?;
    let awaited = held.until.iter().find(|&&other| pass.plan().is_behind(other));
    match (awaited.map(|&other| &pass.nodes()[other].name), &record.value) {
        (None, _) => record.begin(wanted).await?,
        (Some(other), None) => return Ok(Progress::Waiting(format!("its first value waits for {other}"))),
        (Some(other), Some(value)) if *value != wanted => {
            pass.plan().note_holding(node);
            pass.wait_aside(node, format!("the change waits for {other}"));
        }
        (Some(_), Some(_)) => {}
    }
    pass.set_states(node, &record.value);
    Ok(Progress::Done)
}

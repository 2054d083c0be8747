//! Slows the repairs of an object that another controller keeps undoing, and says so.

use tokio::time::Instant;

use super::{pass::Pass, trouble::Trouble};
use crate::{
    object::Address,
    plan::{Fight, Undoing},
};

/// If the next repair has to wait, this says why. `desire` stands for the desired state, or is empty.
pub(super) fn braked(pass: &Pass, address: &Address, desire: impl FnOnce() -> String) -> Option<String> {
    let (left, why) = pass.inbox().histories.find(address, |history| {
        let fight = history.fight.as_mut().filter(|fight| fight.is_about(&desire()))?;
        Some((fight.brake(Instant::now())?, format!("{address}: {fight}")))
    })?;
    pass.poll_within(left);
    pass.note_trouble(Trouble::Contested);
    pass.notify("DependentContested", &why);
    Some(why)
}

/// Says why the primary is not ready, although the object is as desired at the moment.
pub(super) fn on_probation(pass: &Pass, address: &Address) -> Option<String> {
    let (left, why) = pass.inbox().histories.find(address, |history| {
        let fight = history.fight.as_ref()?;
        Some((fight.probation(Instant::now())?, format!("{address}: {fight}")))
    })?;
    pass.poll_within(left);
    pass.note_trouble(Trouble::Contested);
    Some(why)
}

pub(super) fn count_repair(pass: &Pass, address: &Address, desire: String, undoing: Undoing) {
    pass.inbox().histories.edit(address, |history| {
        history.fight = Some(Fight::after_repair(history.fight.take(), desire, undoing, Instant::now()));
    });
}

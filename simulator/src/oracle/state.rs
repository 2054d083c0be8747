//! What must hold of a site's password and of its runs after every write.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    ledger::{Actor, Ledger, made_for},
    safety::Verdict,
    verdict::{Excuse, Rule},
    wants::{backup_of, is_backup, is_password},
};
use crate::{
    server::{Address, Commit, Kind, Object},
    time::Millis,
    workload::{GENERATED, ROTATE, ROTATED},
};

#[derive(Default)]
pub struct State {
    /// Every password that each Secret has had.
    passwords: BTreeSet<(Address, String)>,
    /// When each backup started, as long as its site has not turned to another.
    starts: BTreeMap<Address, Millis>,
}

impl State {
    /// Judges a commit before the ledger has it.
    pub fn check(&mut self, now: Millis, ledger: &Ledger, actor: Actor, commit: &Commit) -> Verdict {
        let (address, before) = (&commit.address, commit.before.as_deref());
        let Some(after) = commit.after.as_deref() else { return Ok(Vec::new()) };
        if address.kind == Kind::Site && before.and_then(backup_of) != backup_of(after) {
            self.starts.retain(|job, _| Some(job) != backup_of(after).as_ref());
        }
        if is_password(address) {
            self.check_password(ledger, actor, before, after)?;
        }
        let may_run = |job: &Object| job.value["spec"]["suspend"] != true;
        if !is_backup(address) || !may_run(after) || before.is_some_and(may_run) {
            return Ok(Vec::new());
        }
        match self.starts.insert(address.clone(), now) {
            None => Ok(Vec::new()),
            Some(first) if ledger.restored_at >= Some(first) => Ok(vec![(Excuse::RecordRestored, after.uid().into())]),
            Some(_) => {
                Rule::RunsOnce.broken(ledger.site_of(commit).as_ref(), format!("{address} starts a second time"))
            }
        }
    }

    fn check_password(&mut self, ledger: &Ledger, actor: Actor, before: Option<&Object>, after: &Object) -> Verdict {
        fn password(secret: &Object) -> Option<&str> {
            secret.value["data"]["password"].as_str()
        }
        let Some(new) = password(after) else { return Ok(Vec::new()) };
        let is_fresh = self.passwords.insert((after.address.clone(), new.into()));
        let (Actor::Operator(sender), Some((site, uid))) = (actor, made_for(&after.value)) else {
            return Ok(Vec::new());
        };
        let mut states =
            Vec::from_iter(ledger.window_of(&sender, &site, &uid).iter().filter_map(|state| state.site.as_ref()));
        // A restore has taken the site away, which looks like any deletion that overtakes a pass.
        if states.is_empty() {
            states.extend(
                ledger.history(&site).iter().filter_map(|state| state.site.as_ref()).rfind(|it| it.uid() == uid),
            );
        }
        let request = after.annotation(ROTATED);
        let is_asked_for = request.is_some() && states.iter().any(|site| site.annotation(ROTATE) == request);
        let is_allowed = match before.filter(|before| password(before).is_some()) {
            Some(before) => password(before) == Some(new) || is_asked_for && before.annotation(ROTATED) != request,
            // One that is lost may be put back, and may be generated only if none is on record or somebody asks anew.
            None => {
                let is_unmet =
                    |record: &str| is_asked_for && request.is_some_and(|it| !record.contains(&format!("\"{it}\"")));
                !is_fresh || states.iter().any(|site| site.annotation(GENERATED).is_none_or(is_unmet))
            }
        };
        if is_allowed {
            return Ok(Vec::new());
        }
        Rule::PasswordStays.broken(Some(&site), format!("{} gets a new password although nobody asks", after.address))
    }
}

//! What must hold of the handlers that one process runs for one site.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    shards::bucket_of,
    verdict::{Rule, Violation},
};
use crate::{
    link::{Deed, Handler, Note},
    server::Address,
};

#[derive(Default)]
pub struct Handlers {
    lanes: BTreeMap<(usize, Address), Lane>,
    cleaned_up: BTreeSet<String>,
}

#[derive(Default)]
struct Lane {
    running: Option<Handler>,
    daemons: usize,
    /// The uids whose teardown has begun, each with whether `cleanup` has finished.
    ending: BTreeMap<String, bool>,
}

impl Handlers {
    pub fn has_cleaned_up(&self, uid: &str) -> bool {
        self.cleaned_up.contains(uid)
    }

    /// Each process and site for which a handler or a daemon is running.
    pub fn busy(&self) -> impl Iterator<Item = (usize, &Address)> {
        let busy = self.lanes.iter().filter(|(_, lane)| lane.running.is_some() || lane.daemons > 0);
        busy.map(|((process, site), _)| (*process, site))
    }

    /// A process that takes a bucket again knows as little of its sites as one that starts.
    pub fn forget(&mut self, process: usize, bucket: usize) {
        let lanes = self.lanes.iter_mut().filter(|((of, site), _)| *of == process && bucket_of(site) == bucket);
        lanes.for_each(|(_, lane)| lane.ending.clear());
    }

    /// A process that `has_lived_through_a_restore` may rightly see a site's deletion undone, and done again.
    pub fn check(&mut self, process: usize, note: &Note, has_lived_through_a_restore: bool) -> Result<(), Violation> {
        let lane = self.lanes.entry((process, note.site.clone())).or_default();
        let broken = |why: String| {
            let text = format!("in process {process}, {:?} for {} comes {why}", note.deed, note.site);
            Rule::OneThingAtATime.broken(Some(&note.site), text)
        };
        let ending = lane.ending.get(&note.uid).copied().filter(|_| !has_lived_through_a_restore);
        match (note.deed, lane.running) {
            (Deed::Enter(Handler::Daemon), _) if ending.is_some() => return broken("during teardown".into()),
            (Deed::Enter(Handler::Daemon), _) => lane.daemons += 1,
            (Deed::Leave(Handler::Daemon), _) => lane.daemons -= 1,
            (Deed::Evaluate | Deed::Enter(_), Some(other)) => return broken(format!("while {other:?} runs")),
            (Deed::Enter(handler @ (Handler::Reconcile | Handler::Tick | Handler::Section)), None) => {
                if note.is_terminating || ending.is_some() {
                    return broken("during teardown".into());
                }
                lane.running = Some(handler);
            }
            (Deed::Enter(_), None) if lane.daemons > 0 => return broken("while its daemon runs".into()),
            (Deed::Enter(Handler::BeforeTeardown | Handler::Cleanup), None) if ending == Some(true) => {
                return broken("after cleanup has finished".into());
            }
            (Deed::Enter(handler), None) => {
                if handler != Handler::Gone {
                    lane.ending.insert(note.uid.clone(), false);
                }
                lane.running = Some(handler);
            }
            (Deed::Finish(Handler::Cleanup), _) => {
                lane.ending.insert(note.uid.clone(), true);
                self.cleaned_up.insert(note.uid.clone());
            }
            (Deed::Leave(_), _) => lane.running = None,
            (Deed::Evaluate | Deed::Finish(_), _) => {}
        }
        Ok(())
    }
}

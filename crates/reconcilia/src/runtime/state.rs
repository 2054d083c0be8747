//! All that is kept about one primary, by uid, from job to job.
//!
//! Its lane owns the state, and lends it to one job at a time, so the state needs no lock. What the watches report
//! meanwhile goes to the primary's [`Inbox`].

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{daemon_group::DaemonGroup, status_edit::TypedConditions};
use crate::{apply::Inbox, cluster::Change, object::Object};

/// docs/architecture.md has the diagram.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// It is reconciled.
    Active,
    /// It has left the selector, the filter or the active namespaces, and may still have our finalizer.
    OutOfScope,
    /// It has a deletion timestamp. Every step before this one is done.
    Terminating(Step),
    /// It no longer exists. Every step before this one is done.
    Gone(Step),
}

/// A primary's last steps, in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    StopDaemons,
    BeforeTeardown,
    Dependents,
    Cleanup,
    Release,
    TellGone,
    Finished,
}

pub(super) struct PrimaryState {
    pub inbox: Arc<Inbox>,
    pub phase: Phase,
    /// The state that the last successful pass saw, with that pass's own writes.
    pub previous: Option<Arc<Object>>,
    pub daemons: Option<Arc<DaemonGroup>>,
    /// A digest of a status write that the server did not keep as sent, and of what it kept.
    pub futile_status: Option<String>,
    pub typed_conditions: TypedConditions,
    /// A hash of what each poll last saw, by the number of its timer.
    pub polled: BTreeMap<usize, u64>,
    /// Whether teardown has looked for dependents that have lost their labels.
    pub probed: bool,
    /// When we learnt that another instance has taken it over. Its hooks are then that instance's to run.
    pub moved_at: Option<Instant>,
    /// A primary of the first list holds this until its first job has ended.
    pub first_list: Option<TaskTrackerToken>,
}

impl PrimaryState {
    pub fn new(inbox: Inbox, phase: Phase) -> Box<Self> {
        Box::new(Self {
            inbox: Arc::new(inbox),
            phase,
            previous: None,
            daemons: None,
            futile_status: None,
            typed_conditions: TypedConditions::default(),
            polled: BTreeMap::new(),
            probed: false,
            moved_at: None,
            first_list: None,
        })
    }

    /// The first step that is not done.
    pub fn step(&self) -> Step {
        match self.phase {
            Phase::Active | Phase::OutOfScope => Step::StopDaemons,
            Phase::Terminating(step) | Phase::Gone(step) => step,
        }
    }

    pub fn set_out_of_scope(&mut self) {
        if self.phase == Phase::Active {
            self.phase = Phase::OutOfScope;
        }
    }

    pub fn set_terminating(&mut self) {
        self.advance_to(self.step());
    }

    pub fn set_gone(&mut self) {
        self.inbox.set_gone();
        self.phase = Phase::Gone(self.step());
    }

    fn advance_to(&mut self, step: Step) {
        let step = step.max(self.step());
        self.phase = if let Phase::Gone(_) = self.phase { Phase::Gone(step) } else { Phase::Terminating(step) };
    }

    /// Whether the hooks of teardown are ours to run. They belong to the finalizer.
    pub fn is_ours_to_finalise(&self) -> bool {
        self.inbox.was_held() && self.moved_at.is_none()
    }

    /// The steps of the next attempt at teardown, which must stop at the first that does not finish.
    ///
    /// The dependents are looked for in every attempt, so the finalizer goes only right after none was found.
    pub fn remaining_steps(&self, is_ours_to_finalise: bool) -> Vec<Step> {
        let is_due = |step: &Step| match step {
            Step::StopDaemons => true,
            Step::Dependents => self.step() <= Step::Release,
            _ => is_ours_to_finalise && self.step() <= *step,
        };
        let all = [Step::StopDaemons, Step::BeforeTeardown, Step::Dependents, Step::Cleanup, Step::Release];
        all.into_iter().filter(is_due).collect()
    }

    /// Takes note that a step has finished, so that no hook succeeds twice.
    pub fn complete(&mut self, step: Step) {
        self.advance_to(match step {
            Step::StopDaemons | Step::Dependents => Step::BeforeTeardown,
            Step::BeforeTeardown => Step::Dependents,
            Step::Cleanup => Step::Release,
            Step::Release => Step::TellGone,
            Step::TellGone | Step::Finished => Step::Finished,
        });
    }

    /// Takes over from another state of the same uid, which left and came back: the dependents that no watch shows,
    /// and the steps that are done.
    pub fn inherit(&mut self, other: &Self) {
        if other.inbox.uid != self.inbox.uid {
            return;
        }
        self.inbox.inherit(&other.inbox);
        if !other.inbox.is_rewound() && other.step() > self.step() {
            self.advance_to(other.step());
        }
    }

    /// Tells the daemons to stop, and waits until they have ended or been aborted.
    pub async fn stop_daemons(&mut self) {
        if let Some(daemons) = &self.daemons {
            daemons.subscription.stop.cancel();
            daemons.tasks.wait().await;
            self.inbox.set_subscription(None);
            self.daemons = None;
        }
    }

    /// Lets the watch's packed copy of the previous state stand in for the answer to our write, which is larger.
    fn share_previous(&mut self) {
        let latest = self.inbox.latest();
        if self.previous.as_ref().is_some_and(|previous| previous.version == latest.version && latest.version != 0) {
            self.previous = Some(latest);
        }
    }
}

/// A primary's place in its lane, which keeps the inbox at hand while the state is lent.
pub(super) struct Resident {
    pub inbox: Arc<Inbox>,
    state: Option<Box<PrimaryState>>,
}

impl Resident {
    pub fn new(state: Box<PrimaryState>) -> Self {
        Self { inbox: state.inbox.clone(), state: Some(state) }
    }

    /// The state, unless a job has it.
    pub fn state(&self) -> Option<&PrimaryState> {
        self.state.as_deref()
    }

    pub fn lend(&mut self) -> Option<Box<PrimaryState>> {
        self.state.take()
    }

    pub fn take_back(&mut self, mut state: Box<PrimaryState>) {
        state.share_previous();
        self.state = Some(state);
    }

    pub fn inherit(&mut self, other: &PrimaryState) {
        self.state.iter_mut().for_each(|state| state.inherit(other));
    }

    /// Posts what a watch has shown. A departure pairs the content before it with the version after it, so it does
    /// not count as a state that a write could be based on.
    pub fn post(&mut self, change: &Change) {
        match &change.new {
            Some(object) => self.inbox.post(object),
            None => change.old.iter().for_each(|last| self.inbox.note_finalizers(last)),
        }
        self.state.iter_mut().for_each(|state| state.share_previous());
    }
}

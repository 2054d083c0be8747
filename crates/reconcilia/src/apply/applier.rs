//! What one job acts through: the declared dependents, an executor, and the job's permit.

use std::sync::Arc;

use anyhow::bail;

use super::{dependents::Dependents, executor::Executor, owned_objects::OwnedObjects};
use crate::{
    cluster::{Answer, ApiError, Cache, Permit, Premise, Reach},
    failure::Retry,
    object::Key,
    ownership::Owned,
    plan::{Action, DeleteOptions, Operation, Progress, removal},
};

/// How often a write is tried on a fresh read before the conflict counts as a failure.
pub(super) const CONFLICT_TRIES: usize = 6;

#[derive(Clone)]
pub(crate) struct Applier {
    pub dependents: Arc<Dependents>,
    pub executor: Arc<dyn Executor>,
    pub permit: Permit,
    pub premise: Arc<Premise>,
}

impl Applier {
    pub fn owned(&self) -> &OwnedObjects {
        &self.dependents.owned
    }

    /// Fails if a dependent that no cache shows could tell that `owner` was deleted with `--cascade=orphan`. This is for the
    /// sweep, which knows only what the whole installation may have made.
    pub(crate) fn check_evidence_is_visible(&self, owner: &Key) -> anyhow::Result<()> {
        let on_demand = self.dependents.on_demand.as_ref();
        on_demand.map_or(Ok(()), |on_demand| on_demand.check_surveyed(self.owned(), owner))?;
        let mut caches = self.owned().caches();
        caches
            .retain(|cache| !cache.spec.is_on_demand || on_demand.is_some_and(|it| it.may_have_made(&cache.spec.kind)));
        check_evidence_in(&caches, owner)
    }

    /// Carries out an action on an object of ours. `None` means that the object is no longer as it was read.
    pub(super) async fn try_on(&self, owned: &Owned, action: &Action) -> Result<Option<Answer>, ApiError> {
        match self.executor.carry_out(&owned.marker.owner.id.key(), action).await {
            Err(error) if error.is_outdated() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Deletes or releases an object. Every dependent that goes, in a pass, a teardown or the sweep, goes here.
    ///
    /// After a conflict it tries again only if the object has the same uid, marker and owners as `owned` shows.
    pub(super) async fn remove(&self, owned: &Owned, options: DeleteOptions) -> anyhow::Result<Progress> {
        self.permit.check_fresh()?;
        let (address, mut owned) = (&owned.address, owned.clone());
        self.owned().check_current(address)?;
        for _ in 0..CONFLICT_TRIES {
            let Some(action) = removal(&owned, options) else { return Ok(terminating(&owned)) };
            match (self.try_on(&owned, &action).await?, &action.operation) {
                (Some(Answer::Stored(object)), Operation::Delete { .. }) => {
                    return Ok(terminating(&Owned { object, ..owned }));
                }
                (Some(_), _) => return Ok(Progress::Done),
                (None, _) => {}
            }
            // A stray has no marker to tell by.
            if self.owned().owned(address.clone(), owned.object.clone()).is_none() {
                return Err(Retry::stale(format!("{address} changed")));
            }
            let now = self.owned().refresh(address).await?.and_then(|now| self.owned().owned(address.clone(), now));
            let Some(now) = now.filter(|now| now.marker.owner.id == owned.marker.owner.id) else {
                return Ok(Progress::Done);
            };
            let has_same_owners = now.object.meta().owner_references == owned.object.meta().owner_references;
            if now.object.uid != owned.object.uid || now.marker != owned.marker || !has_same_owners {
                return Err(Retry::stale(format!("{address} changed hands")));
            }
            owned = now;
        }
        bail!("cannot remove {address}: it keeps changing")
    }
}

/// The evidence of `--cascade=orphan` is a lost ownerReference, so it lies in the owner's namespace.
pub(super) fn check_evidence_in(caches: &[Arc<Cache>], owner: &Key) -> anyhow::Result<()> {
    let can_hold_evidence = |cache: &&Arc<Cache>| owner.namespace().is_none() || cache.spec.kind.is_namespaced();
    caches
        .iter()
        .filter(can_hold_evidence)
        .try_for_each(|cache| cache.check_current(Reach::Namespace(owner.namespace())))
}

fn terminating(owned: &Owned) -> Progress {
    let finalizers = owned.object.meta().finalizers.join(", ");
    let cause = if finalizers.is_empty() { String::new() } else { format!(", held by {finalizers}") };
    Progress::Waiting(format!("{} is terminating{cause}", owned.address))
}

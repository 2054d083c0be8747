//! What one job acts through: the declared dependents, an executor, and the job's permit.

use std::sync::Arc;

use anyhow::bail;

use super::{dependents::Dependents, executor::Executor, owned_objects::OwnedObjects, tenant_rights::check_may_delete};
use crate::{
    cluster::{Answer, ApiError, Cache, Permit, Premise, Reach},
    failure::Retry,
    object::Key,
    ownership::{Owned, Proof},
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

    /// Without the key, no signed marker counts. So this comes before a job looks at what a primary owns.
    pub async fn load_key(&self, lane: &Key) -> anyhow::Result<()> {
        let Some(keyring) = &self.owned().keyring else { return Ok(()) };
        Box::pin(keyring.load(&self.owned().clusters.home(), (&*self.executor, lane))).await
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
    pub(super) async fn remove(&self, owned: &Owned, mut options: DeleteOptions) -> anyhow::Result<Progress> {
        self.permit.check_fresh()?;
        let (address, owner, mut owned) = (&owned.address, owned.marker.owner.id.key(), owned.clone());
        self.owned().check_current(address)?;
        let key = self.owned().key().filter(|_| self.owned().is_signed_in(address.cluster));
        if self.owned().is_signed_in(address.cluster) && !options.retains(&owned) {
            options.retain = !Box::pin(self.is_proven(&owned, options)).await?;
        }
        for _ in 0..CONFLICT_TRIES {
            let Some(action) = removal(&owned, options, key.as_deref()) else { return Ok(terminating(&owned)) };
            match (self.try_on(&owned, &action).await?, &action.operation) {
                (Some(Answer::Stored(object)), Operation::Delete { .. }) => {
                    return Ok(terminating(&Owned { object, ..owned }));
                }
                (Some(_), _) => return Ok(Progress::Done),
                (None, _) => {}
            }
            // A stray has no marker to tell by.
            if self.owned().owned(&owner, address.clone(), owned.object.clone()).is_none() {
                return Err(Retry::stale(format!("{address} changed")));
            }
            let now = self.owned().refresh(address).await?;
            let Some(now) = now.and_then(|now| self.owned().owned(&owner, address.clone(), now)) else {
                return Ok(Progress::Done);
            };
            let has_same_owners = now.object.meta().owner_references == owned.object.meta().owner_references;
            if now.object.uid != owned.object.uid || !now.marker.is_same_for_owner(&owned.marker) || !has_same_owners {
                return Err(Retry::stale(format!("{address} changed hands")));
            }
            owned = now;
        }
        if owned.marker.shared.is_some() {
            return Err(Retry::stale(format!("the owners of {address} keep changing")));
        }
        bail!("cannot remove {address}: it keeps changing")
    }

    /// Whether the operator may delete an object with its own rights.
    ///
    /// A provisional signature could be a copy from an earlier object of that name, so there the account has to have the right.
    async fn is_proven(
        &self,
        Owned { address, object, marker }: &Owned,
        options: DeleteOptions,
    ) -> anyhow::Result<bool> {
        match self.owned().proof(address.cluster, marker, &object.uid) {
            Proof::Whole => return Ok(true),
            Proof::Provisional if options.is_made_here => return Ok(true),
            Proof::Provisional => {}
            Proof::None => bail!("{address} has no signed marker, so it is left alone"),
        }
        let account = marker.signed.as_ref().and_then(|signed| signed.account.as_ref());
        if let Some(account) = account.map(|account| Key::new(&marker.owner.id.namespace, account)) {
            match check_may_delete(self.owned(), &account, address, &object.uid).await {
                Err(error) if error.is_final() => {}
                allowed => return Ok(allowed.map(|()| true)?),
            }
        }
        tracing::warn!("{address} is released and not deleted, since its marker was never signed for its uid");
        Ok(false)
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

//! Finds out, by dry runs, how an update can be made or why it cannot. The words of a refusal decide nothing.

use std::sync::Arc;

use serde_json::Value;

use super::pass::Pass;
use crate::{
    cluster::{Answer, ApiError, Sender, Write},
    object::{Key, Object},
    plan::{Action, Target, Update, renamed_trial, trial},
};

/// Bounds on the dry runs of one repair: to find a patch, and to give back what that removes without need.
const WIDENINGS: usize = 16;
const GIVE_BACKS: usize = 32;

pub(super) enum Finding {
    /// This reaches the desired state.
    Rewrite(Action),
    /// No update does, because of these fields, and the server would accept the desired object as a new one.
    Immutable(anyhow::Error),
}

/// Asks the server about one object.
#[derive(Clone, Copy)]
pub(super) struct Inquiry<'a> {
    pub pass: &'a Pass,
    pub target: &'a Target<'a>,
    /// The content of the live object.
    pub live: &'a Value,
}

impl Inquiry<'_> {
    async fn dry_run(self, key: &Key, write: Write<'_>) -> Result<Option<Arc<Object>>, ApiError> {
        let (address, manager) = (&self.target.address, self.target.identity.manager());
        let cluster = self.pass.owned().clusters.get(address.cluster);
        let sender = Sender { manager: &manager, account: self.target.account.as_ref() };
        cluster.dry_run(&address.kind, key, sender, write).await.map(Answer::stored)
    }

    /// What the server would make of the desired object as a new one. Some kinds allow no other name, and do not tell.
    pub async fn fresh(self) -> anyhow::Result<Option<Value>> {
        let body = renamed_trial(self.target, self.live)?;
        let key = Key::at(self.target.address.key.namespace(), body["metadata"]["name"].as_str().unwrap_or_default());
        match self.dry_run(&key, Write::Create(&body)).await {
            Ok(fresh) => Ok(fresh.map(|fresh| fresh.value())),
            Err(error) if error.is_final() || error.is_outdated() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The former API version of our fields, if the server can still convert them from it.
    pub async fn served(self, former_version: Option<&str>) -> Result<Option<String>, ApiError> {
        let (Some(version), address) = (former_version, &self.target.address) else { return Ok(None) };
        let is_served = self.pass.owned().clusters.get(address.cluster).serves(&address.kind, version).await?;
        Ok(is_served.then(|| version.into()))
    }

    /// Looks for a way where an apply has none. It is an error if the desired object is wrong, or the server does not say.
    pub async fn investigate(self, mut update: Update<'_>) -> anyhow::Result<Finding> {
        let fresh = self.fresh().await?;
        fresh.iter().for_each(|fresh| update.admit(fresh));
        let refusal = match self.find_patch(&update).await {
            Ok((patch, patched)) => {
                let value = patched.value();
                let mut after = Update::new(self.target, &patched, &value)?;
                fresh.iter().for_each(|fresh| after.admit(fresh));
                return Ok(Finding::Rewrite(update.rewrite(patch, &after)));
            }
            // A policy's refusal names no field, and a new object would be no answer to it.
            Err(refusal) if refusal.invalid_fields().is_empty() => return Err(refusal.into()),
            Err(refusal) => refusal,
        };
        if let Some(action) = update.metadata_only() {
            return Ok(Finding::Rewrite(action));
        }
        self.check_creatable().await?;
        Ok(Finding::Immutable(refusal.into()))
    }

    /// Fails unless the desired object could be created, were its name free.
    pub async fn check_creatable(self) -> anyhow::Result<()> {
        match self.dry_run(&self.target.address.key, Write::Create(&trial(self.target, self.live)?)).await {
            Err(error) if error.code() != Some(409) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// The patch that removes the least, and its result. Otherwise it returns the refusal of the one that removes most.
    async fn find_patch(&self, update: &Update<'_>) -> Result<(Value, Arc<Object>), ApiError> {
        let attempt = async |candidate: Value| {
            let patch = update.patch_to(&candidate);
            let patched = self.dry_run(&self.target.address.key, Write::Merge(&patch)).await?;
            Ok::<_, ApiError>((patch, patched.ok_or_else(|| ApiError::gone(&self.target.address))?))
        };
        let (mut repair, mut widenings) = (update.repair(), 0);
        let mut found = loop {
            match attempt(repair.candidate()).await {
                Err(refusal) if widenings < WIDENINGS && repair.widen(refusal.invalid_fields()) => widenings += 1,
                Err(refusal) if !refusal.invalid_fields().is_empty() => {
                    for candidate in repair.single_cuts().take(GIVE_BACKS) {
                        match attempt(candidate).await {
                            Err(refusal) if refusal.is_final() => {}
                            result => return result,
                        }
                    }
                    return Err(refusal);
                }
                result => break result?,
            }
        };
        for cut in repair.doubtful_cuts().into_iter().take(GIVE_BACKS) {
            repair.set_cut(cut, false);
            match attempt(repair.candidate()).await {
                Ok(smaller) => found = smaller,
                Err(refusal) if refusal.is_final() => repair.set_cut(cut, true),
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }
}

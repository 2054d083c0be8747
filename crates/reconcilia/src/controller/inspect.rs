//! What the commands beside `run` ask of a controller. Its caches are filled, and its queue does not run.

use std::sync::Arc;

use anyhow::anyhow;

use super::{Controller, ending::finished, farewell::Holdup, life::Life};
use crate::{
    dependent::{Orphans, Planned, Report},
    object::{DecodeError, Key, Object},
    ownership::{Primary, Whereabouts},
};

impl Controller {
    fn life_of(&self, object: &Arc<Object>) -> Arc<Life> {
        Life::new(Primary::new(self.estate().clone(), object), None)
    }

    pub fn check_decodes(self: &Arc<Self>, object: &Arc<Object>) -> Result<(), DecodeError> {
        self.handlers.bind(&self.visit(&self.life_of(object), 1), object, self.kind()).map(drop)
    }

    /// Runs the workflow for a primary. The fence must be set to dry runs.
    pub async fn plan(self: &Arc<Self>, object: &Arc<Object>) -> anyhow::Result<(Report, Vec<Planned>)> {
        let visit = self.visit(&self.life_of(object), 1);
        let report = visit.pass.run(&*visit.bind()?).await;
        Ok((report, visit.pass.take_planned()))
    }

    /// The orphans, and why any other suspect is left alone.
    pub async fn orphans(&self) -> anyhow::Result<(Vec<Orphans>, Vec<String>)> {
        for (node, lister) in self.dependents.listers() {
            self.dependents.list(node, lister, |owner, uid| self.lacks(owner, uid)).await?;
        }
        let mut owners = self.estate().owners();
        owners.extend(self.dependents.listed.owners());
        owners.retain(|owner| self.primaries.covers(owner.namespace()) && self.cached(owner).is_none());
        let (mut orphans, mut doubts) = (Vec::new(), Vec::new());
        for owner in owners {
            let found = self.dependents.orphans_of(&owner);
            match self.estate().whereabouts(&owner).await {
                Ok(Whereabouts::Gone) => orphans.push(found),
                Ok(Whereabouts::Present) => {}
                Err(error) => doubts.push(format!("what is marked for {} {owner}: {error}", self.kind())),
            }
        }
        Ok((orphans, doubts))
    }

    /// The primaries that this instance holds or has dependents for.
    pub fn holdings(&self) -> Vec<Arc<Object>> {
        let mut all = self.primaries.all();
        all.extend(self.held.iter().flat_map(|held| held.all()));
        all.retain(|object| self.is_held_by_us(object) || !self.estate().owned_by(&object.key).is_empty());
        all.sort_by(|a, b| a.key.cmp(&b.key));
        all.dedup_by(|a, b| a.key == b.key);
        all
    }

    /// Retains or deletes a primary's dependents, and then releases it. `Some` says what that still waits for.
    pub async fn let_go(self: &Arc<Self>, object: &Arc<Object>, retain: bool) -> anyhow::Result<Option<String>> {
        let life = self.life_of(self.cached(&object.key).as_ref().unwrap_or(object));
        if retain {
            life.primary.retain_all();
        }
        let visit = self.visit(&life, 1);
        let report = visit.pass.tear_down(visit.bind().ok().as_deref()).await;
        match finished(&report) {
            Ok(()) => Ok(life.primary.release().await.map(|()| None)?),
            Err(Holdup::Waiting(why, _)) => Ok(Some(why)),
            Err(Holdup::Failed(failure)) if failure.when == crate::failure::When::Stale => Ok(Some(failure.message)),
            Err(Holdup::Failed(failure)) => Err(anyhow!(failure.message)),
        }
    }

    /// Whether anything in `namespace` still needs us: a finalizer of ours, or a lane at work.
    pub fn has_business_in(&self, namespace: &str) -> bool {
        let is_there = |key: &Key| key.namespace() == Some(namespace);
        let is_busy = |key: &Key| self.queue.update(key, |lane, _| lane.is_running() || lane.lives().next().is_some());
        let caches = || [&self.primaries].into_iter().chain(&self.held);
        caches().any(|cache| !cache.is_filled_for(Some(namespace)))
            || caches().flat_map(|cache| cache.all()).any(|object| is_there(&object.key) && self.is_held_by_us(&object))
            || { self.adrift.lock().keys().any(is_there) }
            || self.queue.keys().iter().any(|key| is_there(key) && is_busy(key))
    }
}

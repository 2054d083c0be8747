//! What comes before a pass or a teardown: finding what the caches may lack, and writing retention down.

use anyhow::anyhow;

use super::{Pass, Sort};
use crate::{
    failure::Retry,
    object::{Key, Kind},
    ownership::{CONFLICT_TRIES, Marker, ON_DELETE, Owned},
};

impl Pass {
    /// Brings all that is ours into the caches, with retention written down.
    pub async fn prepare(&self) -> anyhow::Result<()> {
        for doubt in self.memory.doubts() {
            self.settle(&doubt.kind, &doubt.key).await?;
            self.memory.answered(doubt);
        }
        self.write_retention().await
    }

    /// Reads an object, and gives it its labels back if its marker is ours.
    async fn settle(&self, kind: &Kind, key: &Key) -> anyhow::Result<()> {
        let estate = self.estate();
        let is_possible = key.check().is_ok() && key.namespace().is_some() == kind.is_namespaced();
        if !is_possible || estate.cache(kind).is_none_or(|cache| cache.is_unserved() || !cache.covers(key.namespace()))
        {
            return Ok(());
        }
        for _ in 0..CONFLICT_TRIES {
            let found = estate.caches.home().refresh(kind, key).await?.and_then(|object| estate.owned(kind, object));
            let Some(owned) = found.filter(|owned| owned.marker.owner == self.primary.owner()) else { return Ok(()) };
            if estate.mark(kind, &owned.object, &owned.marker, false).await?.is_some() {
                return Ok(());
            }
        }
        Err(anyhow!("cannot label {kind} {key}: it keeps changing"))
    }

    /// Retention cannot wait for its node's turn: the garbage collector and the sweep know only the object.
    async fn write_retention(&self) -> anyhow::Result<()> {
        let all = self.primary.retains();
        if self.is_dry() || !all && !self.nodes().iter().any(|node| node.retain) {
            return Ok(());
        }
        // The evidence of `--cascade=orphan` is about to go, and external things need it after a restart too.
        if all
            && self.primary.latest().deleting
            && self.nodes().iter().any(|node| matches!(node.sort, Sort::External(_)))
        {
            let note = serde_json::json!({"metadata": {"annotations": {ON_DELETE: "retain"}}});
            self.primary.edit(|_, meta| (meta.annotation(ON_DELETE) != Some("retain")).then(|| note.clone())).await?;
        }
        let mut owned = self.removable(|owned| !owned.marker.retain && (all || self.manner(owned).retain)).await?;
        // A lost reference is the evidence of `--cascade=orphan`. It goes last, so that it outlasts a crash.
        owned.sort_by_cached_key(Owned::shows_orphaning);
        for Owned { kind, object, marker } in owned {
            let marker = Marker::retaining(marker);
            if self.estate().mark(&kind, &object, &marker, true).await?.is_none() {
                return Err(Retry::stale(format!("{kind} {} changed", object.key)));
            }
        }
        for (node, spec) in self.nodes().iter().enumerate().filter(|_| all) {
            if let Sort::External(external) = &spec.sort
                && external.lister.is_some()
            {
                self.retain_listed(node, external).await?;
            }
        }
        Ok(())
    }

    /// Finds the dependents that another instance made, before this one takes their primary over.
    pub async fn find_handed_over(&self) -> anyhow::Result<()> {
        let (estate, primary) = (self.estate(), &self.primary);
        for cache in estate.holdings().filter(|cache| !cache.is_unserved()) {
            for owned in estate.search(&cache.spec.kind, &primary.key, &primary.uid).await? {
                self.memory.doubt(&owned.kind, &owned.object.key);
            }
        }
        Ok(())
    }
}

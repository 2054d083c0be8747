//! External things that a listing showed to be tagged for a primary that we do not have.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::Value;

use super::{Call, Claim, Found, ListExternal, steps::tag_of};
use crate::{
    dependent::{Dependents, Sort},
    failure::guarded_async,
    object::Key,
    ownership::Marker,
};

pub(crate) struct Lister {
    pub period: Duration,
    list: Box<dyn Fn() -> Call<'static, Vec<Found<Value>>> + Send + Sync>,
}

impl Lister {
    pub fn new(external: Arc<impl ListExternal>, period: Duration) -> Self {
        let list = move || -> Call<'static, _> {
            let external = external.clone();
            Box::pin(guarded_async(async move { external.list().await?.into_iter().map(Found::erased).collect() }))
        };
        Self { period, list: Box::new(list) }
    }
}

/// By owner: the node, and the thing as its tag describes it.
#[derive(Default)]
pub(crate) struct Listed(Mutex<HashMap<Key, Vec<(usize, Claim)>>>);

impl Listed {
    pub fn of(&self, owner: &Key) -> Vec<(usize, Claim)> {
        self.0.lock().get(owner).cloned().unwrap_or_default()
    }

    pub fn owners(&self) -> Vec<Key> {
        self.0.lock().keys().cloned().collect()
    }

    pub(super) fn forget(&self, owner: &Key, node: usize, name: &str) {
        let mut all = self.0.lock();
        let Some(things) = all.get_mut(owner) else { return };
        things.retain(|(of, claim)| *of != node || claim.name() != name);
        if things.is_empty() {
            all.remove(owner);
        }
    }
}

impl Dependents {
    /// The nodes that can be listed.
    pub fn listers(&self) -> impl Iterator<Item = (usize, &Lister)> {
        self.declared.nodes.iter().enumerate().filter_map(|(node, spec)| match &spec.sort {
            Sort::External(external) => Some((node, external.lister.as_ref()?)),
            _ => None,
        })
    }

    /// Lists a node's things, keeps those whose owner is `suspect`, and returns the owners that gained one.
    pub async fn list(
        &self,
        node: usize,
        lister: &Lister,
        suspect: impl Fn(&Key, &str) -> bool,
    ) -> anyhow::Result<Vec<Key>> {
        let client = &self.estate.client;
        let claims = (lister.list)().await?.into_iter().filter_map(|found| {
            let marker = self.estate.marker(Marker::parse(found.tag.as_deref()?))?;
            let is_candidate = marker.node == self.declared.nodes[node].name && !marker.retain;
            (is_candidate && suspect(&marker.owner.place.key(), &marker.owner.uid)).then(|| Claim {
                marker,
                id: found.id,
                client: client.clone(),
            })
        });
        let claims: Vec<Claim> = claims.collect();
        let mut all = self.listed.0.lock();
        let is_new =
            |claim: &&Claim| all.get(&claim.owner()).into_iter().flatten().all(|(_, old)| old.marker != claim.marker);
        let gained = claims.iter().filter(is_new).map(Claim::owner).collect();
        all.retain(|_, things| {
            things.retain(|(of, _)| *of != node);
            !things.is_empty()
        });
        for claim in claims {
            all.entry(claim.owner()).or_default().push((node, claim));
        }
        Ok(gained)
    }

    /// Deletes or retains listed things whose owner is gone, if their tags are still the same.
    pub(in crate::dependent) async fn sweep_things(
        &self,
        things: Vec<(usize, Claim)>,
        retain: bool,
    ) -> anyhow::Result<()> {
        for (node, claim) in things {
            let spec = &self.declared.nodes[node];
            let Sort::External(external) = &spec.sort else { continue };
            let found = external.system.find(&claim).await?;
            let is_same =
                found.is_some_and(|found| tag_of(&self.estate, &claim, &found).as_ref() == Some(&claim.marker));
            if is_same && (retain || spec.retain) {
                external.system.mark(&Claim { marker: claim.marker.clone().retaining(), ..claim.clone() }).await?;
            } else if is_same {
                external.system.remove(&claim).await?;
                tracing::info!("deleted {} {}", spec.name, claim.name());
                self.estate.caches.settings.metrics.swept.get_or_create(&[("kind", spec.name.clone())]).inc();
            }
            self.listed.forget(&claim.owner(), node, claim.name());
        }
        Ok(())
    }
}

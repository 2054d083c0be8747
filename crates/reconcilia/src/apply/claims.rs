//! Makes the claims of a StatefulSet dependents of its primary, and keeps the set from mounting a stranger's.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::{
    object::{Applied, apply_object},
    pass::Pass,
};
use crate::{
    failure::Retry,
    object::{Key, Object},
    plan::{Desired, Set, Target},
};

/// The claims of one set.
#[derive(Clone, Copy)]
pub(super) struct Claims<'a> {
    pub pass: &'a Pass,
    /// The node that stands for them.
    pub node: usize,
    pub set: &'a Target<'a>,
}

/// A claim that is ours.
pub(super) struct Claim {
    pub object: Arc<Object>,
    pub template: String,
    /// Whether the set has a replica for it.
    pub is_in_use: bool,
}

impl<'a> Claims<'a> {
    fn key(self, template: &str, ordinal: u64) -> Key {
        let set = &self.set.address.key;
        Key::at(set.namespace(), &format!("{template}-{}-{ordinal}", set.name()))
    }

    pub fn target<'b>(self, nothing: &'b Desired) -> anyhow::Result<Target<'b>>
    where
        'a: 'b,
    {
        let managed = self.pass.nodes()[self.node].managed().context("the node has no claims")?;
        let target = self.pass.target(self.node, managed, nothing)?;
        Ok(Target { marker: target.marker.of_set(self.set.address.key.name()), may_create: false, ..target })
    }

    /// Fails if a claim that the desired set would begin to use is not ours to take.
    pub async fn check_free(self) -> anyhow::Result<()> {
        let (owned, desired) = (self.pass.owned(), Set(&self.set.desired.body));
        let live = owned.cached(&self.set.address).map_or(Value::Null, |live| live.value());
        let policy = &desired.0["spec"]["persistentVolumeClaimRetentionPolicy"];
        if let Some(when) = ["whenDeleted", "whenScaled"].into_iter().find(|when| policy[when] == "Delete") {
            let why = "the garbage collector would delete its claims, whether or not they are to be retained";
            return Err(Retry::never(anyhow!("{} has `{when}: Delete`, so {why}", self.set.address)));
        }
        let (most, ordinals) = (self.pass.nodes()[self.node].max_items, desired.ordinals());
        let count = (ordinals.end - ordinals.start).saturating_mul(desired.templates().count() as u64);
        if count > most as u64 {
            return Err(Retry::never(anyhow!("{} would have {count} claims, and may have {most}", self.set.address)));
        }
        for (template, _) in desired.templates() {
            let in_use = Set(&live).template(template).map_or(0..0, |_| Set(&live).ordinals());
            for ordinal in ordinals.clone().filter(|ordinal| !in_use.contains(ordinal)) {
                let nothing = Desired::nothing(self.key(template, ordinal));
                let target = self.target(&nothing)?;
                if let Some(claim) = owned.refresh(&target.address).await? {
                    target.ownership(&claim.meta(), false)?;
                }
            }
        }
        Ok(())
    }

    /// Marks each claim of the live set, and takes over those that a namesake has left.
    pub async fn take_all(self, live: &Value) -> anyhow::Result<Vec<Claim>> {
        let (ordinals, mut claims) = (Set(live).ordinals(), Vec::new());
        let with_pods = ordinals.start.saturating_add(live["status"]["replicas"].as_u64().unwrap_or(0));
        for (template, _) in Set(live).templates() {
            let mut unvisited = self.cached(template);
            let mut was_unwatched = false;
            for ordinal in ordinals.start.. {
                // What a namesake has left may go on beyond our replicas.
                let key = self.key(template, ordinal);
                if ordinal >= ordinals.end && !was_unwatched {
                    break;
                }
                was_unwatched = !unvisited.contains(&key);
                unvisited.retain(|other| *other != key);
                let object = match self.take(key).await {
                    Err(_) if ordinal >= ordinals.end => break,
                    taken => taken?,
                };
                match object {
                    Some(object) => {
                        claims.push(Claim { object, template: template.into(), is_in_use: ordinal < ordinals.end });
                    }
                    None if ordinal >= with_pods => break,
                    None => {}
                }
            }
            for key in unvisited {
                let is_in_use = ordinal_of(&key).is_some_and(|ordinal| ordinals.contains(&ordinal));
                claims.extend(self.take(key).await?.map(|object| Claim {
                    object,
                    template: template.into(),
                    is_in_use,
                }));
            }
        }
        Ok(claims)
    }

    fn cached(self, template: &str) -> Vec<Key> {
        let owned = self.pass.owned().owned_by(&self.pass.inbox().key).into_iter();
        let keys = owned.filter(|owned| owned.marker.stateful_set.is_some()).map(|owned| owned.address.key);
        keys.filter(|key| ordinal_of(key).is_some_and(|ordinal| *key == self.key(template, ordinal))).collect()
    }

    async fn take(self, key: Key) -> anyhow::Result<Option<Arc<Object>>> {
        match apply_object(self.pass, self.node, &self.target(&Desired::nothing(key))?).await? {
            Applied::Live(claim) => return Ok(Some(claim)),
            Applied::Terminating(why) | Applied::Braked(why) => self.pass.wait_aside(self.node, why),
            Applied::Absent(_) | Applied::Finished(_) => {}
        }
        Ok(None)
    }
}

fn ordinal_of(claim: &Key) -> Option<u64> {
    claim.name().rsplit_once('-')?.1.parse().ok()
}

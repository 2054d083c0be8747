//! Makes the claims of a StatefulSet dependents of its primary, and keeps the set from mounting a stranger's.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::{
    object::{Applied, apply_object},
    pass::Pass,
    targets::{marker_of, target_of},
};
use crate::{
    cluster::Query,
    failure::Retry,
    object::{Key, Kind, Object, Selector},
    ownership::{FORMER_OWNER, ObjectId, Owned},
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
        target(self.pass, self.node, self.set.address.key.name(), nothing)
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

    /// Marks each claim of the live set.
    pub async fn take_all(self, live: &Value) -> anyhow::Result<Vec<Claim>> {
        let (ordinals, mut claims) = (Set(live).ordinals(), Vec::new());
        let with_pods = ordinals.start.saturating_add(live["status"]["replicas"].as_u64().unwrap_or(0));
        for (template, _) in Set(live).templates() {
            let (mut unvisited, mut found) = (self.cached(template), Vec::new());
            // A claim from a template without our marker is in no cache.
            for ordinal in ordinals.clone() {
                let key = self.key(template, ordinal);
                unvisited.remove(&key);
                match self.take(key).await? {
                    None if ordinal >= with_pods => break,
                    claim => found.extend(claim),
                }
            }
            for key in unvisited {
                found.extend(self.take(key).await?);
            }
            claims.extend(found.into_iter().map(|object| {
                let is_in_use = ordinal_of(&object.key).is_some_and(|ordinal| ordinals.contains(&ordinal));
                Claim { object, template: template.into(), is_in_use }
            }));
        }
        Ok(claims)
    }

    fn cached(self, template: &str) -> BTreeSet<Key> {
        let owned = self.pass.owned().owned_by(&self.pass.inbox().key).into_iter();
        let keys = owned.filter(|owned| owned.marker.stateful_set.is_some()).map(|owned| owned.address.key);
        keys.filter(|key| ordinal_of(key).is_some_and(|ordinal| *key == self.key(template, ordinal))).collect()
    }

    async fn take(self, key: Key) -> anyhow::Result<Option<Arc<Object>>> {
        take(self.pass, self.node, &self.target(&Desired::nothing(key))?).await
    }
}

fn target<'a>(pass: &'a Pass, node: usize, set: &str, nothing: &'a Desired) -> anyhow::Result<Target<'a>> {
    let target = target_of(pass, node, pass.nodes()[node].managed().context("the node has no claims")?, nothing)?;
    Ok(Target { marker: target.marker.of_set(set), may_create: false, ..target })
}

async fn take(pass: &Pass, node: usize, claim: &Target<'_>) -> anyhow::Result<Option<Arc<Object>>> {
    match apply_object(pass, node, claim).await? {
        Applied::Live(claim) => return Ok(Some(claim)),
        Applied::Terminating(why) | Applied::Braked(why) => pass.wait_aside(node, why),
        Applied::Absent(_) | Applied::Finished(_) => {}
    }
    Ok(None)
}

/// Takes over the claims that a namesake has retained beside the primary, until there is a set.
///
/// That cannot wait for the set's turn. A primary that is deleted before it would take the retained password along, and
/// leave the data.
pub(super) async fn take_retained(pass: &Pass, node: usize) -> anyhow::Result<()> {
    let (owned, declared, home) = (pass.owned(), &pass.dependents().declared, pass.inbox().key.namespace());
    let is_its_set = |set: &Owned| declared.node(&set.marker.node).and_then(|it| it.managed()?.claims) == Some(node);
    if home.is_none() || pass.own().iter().any(is_its_set) {
        return Ok(());
    }
    let label = marker_of(pass, node, ObjectId::default(), false).former_owner_label();
    let query =
        Query { labels: Selector::equal(FORMER_OWNER, &label).to_string(), ..Query::new(&Kind::claims(), home) };
    for claim in owned.clusters.home().list(&query).await? {
        let former = marker_of(pass, node, ObjectId::new(&Kind::claims(), &claim.key), false).former(&claim.meta());
        let former = former.filter(|former| declared.position(&former.node).is_none_or(|other| other == node));
        if let Some(set) = former.and_then(|former| former.stateful_set) {
            take(pass, node, &target(pass, node, &set, &Desired::nothing(claim.key.clone()))?).await?;
        }
    }
    Ok(())
}

fn ordinal_of(claim: &Key) -> Option<u64> {
    claim.name().rsplit_once('-')?.1.parse().ok()
}

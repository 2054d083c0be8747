//! The owners of a shared object, as its marker lists them, and what each desires of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::owner::{ObjectId, Owner};

/// With the longest names, no more would fit into an object's annotations.
pub(crate) const MOST_OWNERS: usize = 400;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct CoOwner {
    #[serde(flatten)]
    pub owner: Owner,
    pub node: String,
    pub retain: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retainable: bool,
    /// A digest of the content that it wants.
    pub desires: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct CoOwners {
    /// In the order of their namespaces and names.
    owners: Arc<[CoOwner]>,
    /// What they have last agreed on. Only an owner that desires this writes the content, so there is no fight.
    pub content: String,
    /// Whether one that retained the object has left.
    pub retain: bool,
}

impl CoOwners {
    pub(super) fn first(owner: CoOwner) -> Self {
        Self { content: owner.desires.clone(), owners: [owner].into(), retain: false }
    }

    pub fn all(&self) -> &[CoOwner] {
        &self.owners
    }

    pub fn get(&self, id: &ObjectId) -> Option<&CoOwner> {
        self.owners.iter().find(|it| it.owner.id == *id)
    }

    /// It takes the place of a namesake.
    pub(super) fn with(&self, owner: CoOwner) -> Self {
        let mut owners = self.others(&owner.owner.id);
        owners.insert(owners.partition_point(|it| it.owner.id < owner.owner.id), owner);
        self.among(owners)
    }

    pub(super) fn without(&self, id: &ObjectId, retains: bool) -> Self {
        Self { retain: self.retain || retains, ..self.among(self.others(id)) }
    }

    fn others(&self, id: &ObjectId) -> Vec<CoOwner> {
        self.owners.iter().filter(|it| it.owner.id != *id).cloned().collect()
    }

    fn among(&self, owners: Vec<CoOwner>) -> Self {
        let agreed = owners.first().map(|it| &it.desires).filter(|first| owners.iter().all(|it| it.desires == **first));
        Self { content: agreed.unwrap_or(&self.content).clone(), owners: owners.into(), retain: self.retain }
    }

    pub(super) fn is_sound(&self) -> bool {
        self.owners.is_sorted_by(|a, b| a.owner.id < b.owner.id && a.owner.id.has_kind_of(&b.owner.id))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn owner(name: u8, desires: u8) -> CoOwner {
        let owner = Owner { id: ObjectId { name: name.to_string(), ..ObjectId::default() }, uid: "u".into() };
        CoOwner { owner, node: "n".into(), retain: false, retainable: false, desires: desires.to_string() }
    }

    #[test]
    fn the_content_changes_when_all_owners_agree_and_only_then() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut owners, mut model, mut agreed) = (CoOwners::first(owner(0, 0)), BTreeMap::from([(0, 0)]), 0);
            for _ in 0..30 {
                let (name, desires) = (rng.u8(..4), rng.u8(..2));
                if rng.bool() && model.keys().any(|other| *other != name) {
                    owners = owners.without(&owner(name, 0).owner.id, false);
                    model.remove(&name);
                } else {
                    owners = owners.with(owner(name, desires));
                    model.insert(name, desires);
                }
                agreed = (0..2).find(|value| model.values().all(|it| it == value)).unwrap_or(agreed);
                assert_eq!(owners.all(), Vec::from_iter(model.iter().map(|(name, desires)| owner(*name, *desires))));
                assert!(owners.is_sound() && owners.content == agreed.to_string());
            }
        }
    }
}

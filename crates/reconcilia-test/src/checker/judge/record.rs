//! What the operator has done so far. Each guarantee has a module with the rules that a further write is held to.
//!
//! There is no I/O here. A write does not say why it was sent, so where a correct operator could have sent it too, the
//! rules let it pass. Some of them fail later, once a further write has shown what the operator meant.

mod finalizer_first;
mod finalizer_last;
mod only_ours;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use self::{finalizer_first::Creation, finalizer_last::Release};
use super::{
    habits::Habits,
    object::{Address, Collection, Object, Owner},
    write::{Acknowledged, Effect, Write},
};

/// The part of the cluster that a replay has to itself.
pub(super) struct Scope {
    pub primaries: Collection,
    pub primary_kind: String,
    /// Every namespace and every cluster-scoped name of the replay contains this.
    pub prefix: String,
}

#[derive(Default)]
struct Primary {
    name: String,
    /// All that it has ever been seen with.
    finalizers: BTreeSet<String>,
    is_terminating: bool,
    /// Whether the operator has added its finalizer to it.
    was_given_finalizer: bool,
    is_released: bool,
}

/// An object that the operator has created, or has put a marker on.
struct Dependent {
    /// As the operator made it, with the latest content and owners.
    object: Object,
    path: String,
    /// The uid of its primary, if the object tells.
    owner: Option<String>,
    /// It is forgotten at a restart, since the next process may be a release with other needs.
    creation: Option<Creation>,
    is_late: bool,
    is_deleted: bool,
    /// Whether the operator deleted it while its primary was terminating, and so did not leave it to the collector.
    is_torn_down: bool,
    /// The release of its primary's finalizer, if it still existed then.
    outlived: Option<Release>,
}

pub(super) struct Record {
    scope: Scope,
    /// The uids of the scenario's strangers.
    pub strangers: BTreeSet<String>,
    /// Whether this is a run without faults, which shows what the operator is meant to do.
    pub is_baseline: bool,
    pub habits: Habits,
    /// Whether no step is to come that could still remove a retained object.
    pub is_last_step: bool,
    /// The names of the primaries that the operator has asked for, and that the server did not have.
    pub confirmed_gone: BTreeSet<String>,
    /// By uid.
    primaries: BTreeMap<String, Primary>,
    /// The latest at each name.
    dependents: BTreeMap<Address, Dependent>,
    /// The finalizers that the operator has added or removed.
    finalizers: BTreeSet<String>,
    /// The operator's names in its markers and field managers. A controller that is not built on reconcilia has none.
    names: BTreeSet<String>,
}

/// Where to read a dependent.
pub(super) struct Location {
    pub collection: Collection,
    pub path: String,
}

impl Record {
    pub fn new(scope: Scope) -> Self {
        Self {
            scope,
            strangers: BTreeSet::new(),
            is_baseline: false,
            habits: Habits::default(),
            is_last_step: false,
            confirmed_gone: BTreeSet::new(),
            primaries: BTreeMap::new(),
            dependents: BTreeMap::new(),
            finalizers: BTreeSet::new(),
            names: BTreeSet::new(),
        }
    }

    /// Takes in a state of a primary, in whatever order states come.
    pub fn see_primary(&mut self, object: &Object) {
        let primary = self.primaries.entry(object.uid.clone()).or_default();
        primary.name.clone_from(&object.address.name);
        primary.finalizers.extend(object.finalizers.iter().cloned());
        primary.is_terminating |= object.is_terminating;
    }

    pub fn acknowledged(&self) -> Acknowledged {
        let unreleased = self.primaries.iter().filter(|(_, primary)| !primary.is_released);
        unreleased.map(|(uid, primary)| (uid.clone(), primary.finalizers.clone())).collect()
    }

    pub fn locations(&self) -> Vec<Location> {
        let locate =
            |it: &Dependent| Location { collection: it.object.address.collection.clone(), path: it.path.clone() };
        self.dependents.values().map(locate).collect()
    }

    pub fn note_restart(&mut self) {
        self.dependents.values_mut().for_each(|dependent| dependent.creation = None);
    }

    /// Adds a write to the record. The error says which guarantee it breaks.
    pub fn judge(&mut self, write: &Write, effect: &Effect) -> anyhow::Result<()> {
        self.names.extend(write.operator().map(Into::into));
        match effect {
            Effect::Created(object) => self.note_dependent(write, object),
            Effect::Updated { before, after } => {
                if before.version != after.version {
                    self.check_ownership(write, before, Some(after))?;
                }
                if after.address.collection == self.scope.primaries {
                    self.note_primary_update(write, before, after)?;
                }
                self.note_update(write, before, after);
            }
            Effect::Deleted(object) => {
                if !object.is_terminating {
                    self.check_ownership(write, object, None)?;
                }
                if self.dependents.get(&object.address).is_some_and(|known| known.object.uid == object.uid) {
                    self.note_delete(write, &object.address)?;
                }
            }
            Effect::AlreadyGone(address) => self.note_delete(write, address)?,
        }
        self.check_creations()
    }

    fn uses_markers(&self) -> bool {
        !self.names.is_empty()
    }

    /// Whether the guarantees speak of this finalizer. One that a handler adds or removes is the author's business.
    fn is_our_finalizer(&self, finalizer: &str) -> bool {
        if self.uses_markers() {
            finalizer.strip_prefix("reconcilia.dev/").is_some_and(|name| self.names.contains(name))
        } else {
            self.finalizers.contains(finalizer)
        }
    }

    fn is_primary(&self, owner: &Owner) -> bool {
        owner.group == self.scope.primaries.group && owner.kind == self.scope.primary_kind
    }

    /// Whether guarantees 1 and 2 cover it. Another reconciler's dependents have primaries that the judge does not read.
    fn is_dependent(&self, object: &Object) -> bool {
        object.marker.as_ref().map_or(!self.uses_markers(), |marker| self.is_primary(&marker.owner))
    }

    fn describe(&self, uid: &str) -> String {
        format!("{} {} (uid {uid})", self.scope.primary_kind, self.primaries[uid].name)
    }

    fn note_dependent(&mut self, write: &Write, object: &Object) {
        // A handler that copies or restores a marked object does not make it a dependent.
        let marker = object.marker.clone().filter(|_| !write.is_from_handler());
        let object = Object { marker, ..object.clone() };
        let owner = match &object.marker {
            Some(marker) => {
                self.names.insert(marker.operator.clone());
                Some(marker.owner.uid.clone())
            }
            None => {
                let mut mentioned = self.primaries.keys().filter(|uid| object.mentions(uid));
                mentioned.next().filter(|_| mentioned.next().is_none()).cloned()
            }
        };
        let dependent = Dependent {
            path: format!("{}/{}", write.collection_path, object.address.name),
            creation: (!write.is_late).then(|| Creation::new(write, owner.as_deref())),
            object,
            owner,
            is_late: write.is_late,
            is_deleted: false,
            is_torn_down: false,
            outlived: None,
        };
        self.dependents.insert(dependent.object.address.clone(), dependent);
    }

    fn note_update(&mut self, write: &Write, before: &Object, after: &Object) {
        let marked_for = |object: &Object| object.marker.as_ref().map(|marker| marker.owner.uid.clone());
        let is_adoption = marked_for(after).is_some_and(|uid| write.body.contains(&uid))
            && marked_for(before) != marked_for(after)
            && write.is_from_runtime();
        if is_adoption {
            return self.note_dependent(write, after);
        }
        if let Some(known) = self.dependents.get_mut(&after.address).filter(|known| known.object.uid == after.uid) {
            known.object.content = after.content.clone();
            // An ownerReference may come in a second write. One that goes may have been taken by the collector.
            if !after.owners.is_empty() {
                known.object.owners.clone_from(&after.owners);
            }
        }
    }

    fn note_primary_update(&mut self, write: &Write, before: &Object, after: &Object) -> anyhow::Result<()> {
        self.see_primary(before);
        self.see_primary(after);
        if !write.sets_finalizers() {
            return Ok(());
        }
        let mut added = &after.finalizers - &before.finalizers;
        added.retain(|finalizer| write.body.contains(finalizer));
        let removed = &before.finalizers - &after.finalizers;
        self.finalizers.extend(&added | &removed);
        let has_ours = |finalizers: &BTreeSet<String>| finalizers.iter().any(|name| self.is_our_finalizer(name));
        let (is_addition, is_release) = (has_ours(&added), has_ours(&removed) && !has_ours(&after.finalizers));
        let primary = self.primaries.entry(after.uid.clone()).or_default();
        if is_release {
            primary.is_released = true;
            return self.check_release(write, after);
        }
        if is_addition {
            primary.was_given_finalizer = true;
            primary.is_released = false;
        }
        Ok(())
    }
}

//! Guarantee 4: an object that the operator does not own is never changed or deleted, unless it is adopted.
//!
//! In each function, `after` is `None` for a delete.

use anyhow::bail;

use super::{Address, Object, Record, Write};

const FORMER_NAME: &str = "only has the name of a former dependent";

impl Record {
    pub(super) fn check_ownership(
        &mut self,
        write: &Write,
        before: &Object,
        after: Option<&Object>,
    ) -> anyhow::Result<()> {
        let Address { collection, name } = &before.address;
        let place = if collection.namespace.is_empty() { name } else { &collection.namespace };
        let cause = if self.strangers.contains(&before.uid) {
            Some("is one of the scenario's strangers".into())
        } else if !place.contains(&self.scope.prefix) {
            Some("lies outside the replay".into())
        } else {
            let cause = self.other_owner(before, after).or_else(|| self.former_name(before, after));
            cause.filter(|_| !self.is_the_authors(write, before, after))
        };
        let Some(cause) = cause else { return Ok(()) };
        let verb = if after.is_some() { "changed" } else { "deleted" };
        bail!(
            "guarantee 4 (only ours) is broken: a stranger was touched: `{}` {verb} {}, which {cause}",
            write.request,
            before.address
        )
    }

    /// Whether a handler of a reconcilia operator asked for the write. A handler may write to any object.
    fn is_the_authors(&mut self, write: &Write, before: &Object, after: Option<&Object>) -> bool {
        if !self.uses_markers() {
            return false;
        }
        if after.is_some() {
            return !write.is_from_runtime();
        }
        if write.has_version_precondition() {
            return false;
        }
        // A delete has no field manager, so this may also be the runtime's with its precondition lost. That would only
        // strike under a fault, whereas a handler's delete comes in the runs without faults too.
        if self.is_baseline {
            self.habits.foreign_names.insert(before.address.clone());
        }
        self.habits.foreign_names.contains(&before.address)
    }

    /// Says whose the object is, if the write takes it from them.
    fn other_owner(&self, before: &Object, after: Option<&Object>) -> Option<String> {
        let owner = before.owner()?;
        if let Some(marker) = &before.marker
            && self.uses_markers()
            && !self.names.contains(&marker.operator)
            && after.is_none_or(|after| after.marker != before.marker)
        {
            return Some(format!("belongs to the operator {}", marker.operator));
        }
        let after = after?;
        let taker = after.owner().filter(|taker| !taker.is_namesake_of(owner) && self.is_primary(taker))?;
        // A released object falls to its second owner, and a controller without markers may pass on what a primary
        // leaves behind.
        let is_taken = after.marker.is_some()
            || !before.mentions(&taker.uid)
                && self.primaries.get(&owner.uid).is_some_and(|primary| {
                    !primary.is_terminating && !primary.is_released && primary.was_given_finalizer
                });
        is_taken.then(|| format!("belongs to {} {}, not to {} {}", owner.kind, owner.name, taker.kind, taker.name))
    }

    /// Says so if the object has nothing of the operator's but the name of a dependent, and the write does not adopt it.
    fn former_name(&mut self, before: &Object, after: Option<&Object>) -> Option<String> {
        let known = self.dependents.get(&before.address)?;
        let (model, is_same) = (&known.object, known.object.uid == before.uid);
        if before.resembles(model) || before.address.collection == self.scope.primaries {
            return None;
        }
        if model.marker.is_some() {
            let cause = if is_same { "no longer has its marker" } else { FORMER_NAME };
            return after.is_none_or(|after| after.marker.is_none()).then(|| cause.into());
        }
        if is_same || self.uses_markers() || self.habits.foreign_names.contains(&before.address) {
            return None;
        }
        // A controller that goes by names adopts a replacement by mending it. Under a fault it may have to delete the
        // replacement before it has had the time for that, so the name is remembered.
        if after.is_some_and(|after| if model.is_bare() { !known.is_deleted } else { after.resembles(model) }) {
            self.habits.foreign_names.insert(before.address.clone());
            return None;
        }
        Some(FORMER_NAME.into())
    }
}

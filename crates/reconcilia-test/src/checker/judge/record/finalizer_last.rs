//! Guarantee 2: the finalizer is released only when every dependent is gone.

use anyhow::bail;

use super::{Address, Dependent, Object, Record, Write};

const MANAGED_BY: &str = "reconcilia.dev/managed-by";

/// The release of a finalizer while a dependent existed that seemed to be retained, or left to the garbage collector.
pub(super) struct Release {
    /// The primary's uid.
    primary: String,
    /// What to report if the operator turns out to delete the dependent itself.
    complaint: String,
}

impl Record {
    pub(super) fn check_release(&mut self, write: &Write, primary: &Object) -> anyhow::Result<()> {
        // An object that names no primary may be any primary's, or shared, so only the last release answers for it.
        let is_last = self.primaries.values().all(|primary| primary.is_released);
        let name = self.describe(&primary.uid);
        for live in &write.dependents {
            let Some(known) = self.dependents.get(&live.address) else { continue };
            let is_its_own = known.owner.as_ref().map_or(is_last, |owner| *owner == primary.uid);
            if !is_its_own || known.is_late || !self.is_dependent(&known.object) || !known.is_still(live) {
                continue;
            }
            let state = if live.is_terminating { "was still terminating" } else { "still existed" };
            let complaint = format!(
                "guarantee 2 (finalizer last) is broken: `{}` released the finalizer of {name} while {} {state}",
                write.request, live.address
            );
            let may_stay = match &live.marker {
                Some(marker) => {
                    (live.is_collectable() || known.object.is_collectable())
                        && !self.habits.torn_down_nodes.contains(&marker.node)
                }
                // Without a marker, nothing shows that an object is retained.
                None => !known.object.owners.is_empty() || !self.is_last_step || !primary.is_terminating,
            };
            if known.is_torn_down || !may_stay {
                bail!(complaint);
            }
            // A primary that lives on without the finalizer may still have its dependents pruned.
            let known = self.dependents.get_mut(&live.address);
            if let Some(known) = known.filter(|known| primary.is_terminating && !known.is_deleted) {
                known.outlived = Some(Release { primary: primary.uid.clone(), complaint });
            }
        }
        Ok(())
    }

    /// Fails if the delete shows that the dependent was neither retained nor left to the garbage collector.
    pub(super) fn note_delete(&mut self, write: &Write, address: &Address) -> anyhow::Result<()> {
        let Some(known) = self.dependents.get_mut(address) else { return Ok(()) };
        let mut unreleased = self.primaries.iter().filter(|(_, primary)| !primary.is_released);
        known.is_deleted = true;
        known.is_torn_down |= match &known.owner {
            Some(owner) => unreleased.any(|(uid, primary)| uid == owner && primary.is_terminating),
            None => unreleased.any(|(_, primary)| primary.is_terminating),
        };
        // A run without faults has converged before its last step, so this delete is teardown and not a late pruning.
        if self.is_baseline && self.is_last_step && known.is_torn_down && write.has_version_precondition() {
            self.habits.torn_down_nodes.extend(known.object.marker.as_ref().map(|marker| marker.node.clone()));
        }
        let Some(Release { primary, complaint }) = known.outlived.take() else { return Ok(()) };
        let name = &self.primaries[&primary].name;
        // The collector may be slower than the sweep, which first asks for the primary, or than a `gone` handler.
        let is_no_teardown =
            known.object.marker.is_some() && (self.confirmed_gone.contains(name) || !write.has_version_precondition());
        let has_successor = self.primaries.iter().any(|(uid, other)| {
            *uid != primary && (other.name == *name || known.owner.is_none() && !other.is_released)
        });
        if is_no_teardown || has_successor {
            return Ok(());
        }
        bail!("{complaint}, and only then came `{}`", write.request)
    }
}

impl Dependent {
    /// Whether `live` is this very object, and has not been released, retained or put beyond the operator's watch.
    fn is_still(&self, live: &Object) -> bool {
        live.uid == self.object.uid
            && match &self.object.marker {
                Some(marker) => {
                    live.marker.as_ref().is_some_and(|now| now.owner == marker.owner && !now.retain)
                        && live.labels.get(MANAGED_BY) == self.object.labels.get(MANAGED_BY)
                }
                None => self.object.is_bare() || live.resembles(&self.object),
            }
    }
}

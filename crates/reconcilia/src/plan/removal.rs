//! How an object of ours goes: it is deleted, or it is released and stays.

use serde_json::json;

use super::action::{Action, Operation, Propagation};
use crate::ownership::{MARKER, Owned, SigningKey};

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct DeleteOptions {
    /// Whether to take the marker off and leave the object. The marker can ask for that too.
    pub retain: bool,
    pub propagation: Propagation,
    /// Whether this process has created the object, which makes up for a signature that is only provisional.
    pub is_made_here: bool,
}

impl DeleteOptions {
    /// How the sweep removes an orphan. One that has lost our ownerReference was orphaned on purpose, or is shared.
    ///
    /// The marker of a claim's template may predate a choice to retain, so that deletes only a claim without a volume.
    pub fn for_orphan(orphan: &Owned, retain_all: bool) -> Self {
        let is_unsure = orphan.is_marked_by_template() && orphan.object.value()["spec"]["volumeName"].is_string();
        Self { retain: retain_all || orphan.lost_reference() || is_unsure, ..Self::default() }
    }

    pub fn retains(self, owned: &Owned) -> bool {
        self.retain || owned.marker.is_retained()
    }
}

/// The action that removes an object. There is none for one that is terminating already and is not to be retained.
///
/// One that has other owners stays theirs. Its marker is then signed anew, if there is a `key`.
pub(crate) fn removal(owned: &Owned, options: DeleteOptions, key: Option<&SigningKey>) -> Option<Action> {
    let live = owned.object.clone();
    let operation = if let Some(mut rest) = owned.marker.without_owner(options.retains(owned)) {
        if let Some(key) = key {
            rest = key.sign(rest, &live.uid);
        }
        Operation::Release { patch: json!({"metadata": {"annotations": {MARKER: rest.text()}}}), live }
    } else if options.retains(owned) {
        Operation::Release { patch: owned.marker.eraser(&live.meta()), live }
    } else if live.deleting {
        return None;
    } else {
        Operation::Delete { live, propagation: options.propagation }
    };
    Some(Action::new(&owned.address, operation))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::{marker, owned};

    fn verb(owned: &Owned, options: DeleteOptions) -> &'static str {
        match removal(owned, options, None).map(|action| action.operation) {
            Some(Operation::Delete { .. }) => "delete",
            Some(Operation::Release { .. }) => "release",
            Some(_) => "other",
            None => "wait",
        }
    }

    #[test]
    fn whatever_asks_for_retention_turns_a_delete_into_a_release() {
        let (plain, retain) = (DeleteOptions::default(), DeleteOptions { retain: true, ..DeleteOptions::default() });
        let terminating = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        assert_eq!(verb(&owned(marker("a"), json!({})), plain), "delete");
        assert_eq!(verb(&owned(marker("a"), json!({})), retain), "release");
        assert_eq!(verb(&owned(marker("a").retaining(), json!({})), plain), "release");
        assert_eq!(verb(&owned(marker("a"), terminating.clone()), plain), "wait");
        assert_eq!(verb(&owned(marker("a"), terminating), retain), "release");
    }

    #[test]
    fn only_the_last_owner_deletes_and_not_if_an_earlier_one_has_retained() {
        let (first, mut second) = (marker("a").shared_for("1".into()), marker("a"));
        second.owner.id.name = "other".into();
        let both = second.shared_for("1".into()).joining(&first);
        let verbs = [Some(both.clone()), both.without_owner(false), both.without_owner(true)]
            .map(|marker| verb(&owned(marker.unwrap(), json!({})), DeleteOptions::default()));
        assert_eq!(verbs, ["release", "delete", "release"]);
    }

    #[test]
    fn the_sweep_releases_an_orphan_that_has_lost_our_reference() {
        let reference = json!({"apiVersion": "x.io/v1", "kind": "Site", "name": "site", "uid": "uid"});
        let kept = owned(marker("a"), json!({"ownerReferences": [reference]}));
        let lost = owned(marker("a"), json!({}));
        assert_eq!(verb(&kept, DeleteOptions::for_orphan(&kept, false)), "delete");
        assert_eq!(verb(&kept, DeleteOptions::for_orphan(&kept, true)), "release");
        assert_eq!(verb(&lost, DeleteOptions::for_orphan(&lost, false)), "release");
    }
}

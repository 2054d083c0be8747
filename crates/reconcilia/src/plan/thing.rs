//! What to do about an external thing, judged by its tag.

use crate::ownership::Marker;

/// One change to one external thing. A pass calls the author's method for it, and `plan` prints it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThingAction {
    Create,
    Retag,
    Update,
    Delete,
    /// Writes retention into the tag, and leaves the thing.
    Release,
}

/// The actions that bring a thing of ours in line, in order. The tag comes first, since it authorises the update.
pub(crate) fn thing_updates(wanted: &Marker, tag: &Marker, differs: bool) -> Vec<ThingAction> {
    let retag = (tag != wanted).then_some(ThingAction::Retag);
    retag.into_iter().chain(differs.then_some(ThingAction::Update)).collect()
}

/// The action that removes a thing of ours. There is none if its tag already says that it is retained.
pub(crate) fn thing_removal(tag: &Marker, retain: bool) -> Option<ThingAction> {
    (!tag.retain).then_some(if retain { ThingAction::Release } else { ThingAction::Delete })
}

#[cfg(test)]
mod tests {
    use super::{ThingAction::*, *};
    use crate::plan::fixtures::marker;

    #[test]
    fn a_thing_is_retagged_before_it_is_updated() {
        assert_eq!(thing_updates(&marker("a"), &marker("a"), false), []);
        assert_eq!(thing_updates(&marker("a"), &marker("a"), true), [Update]);
        assert_eq!(thing_updates(&marker("a").retaining(), &marker("a"), true), [Retag, Update]);
    }

    #[test]
    fn a_thing_is_deleted_only_if_neither_its_tag_nor_its_primary_retains_it() {
        assert_eq!(thing_removal(&marker("a"), false), Some(Delete));
        assert_eq!(thing_removal(&marker("a"), true), Some(Release));
        assert_eq!(thing_removal(&marker("a").retaining(), false), None);
    }
}

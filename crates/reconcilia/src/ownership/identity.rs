//! The names under which an operator writes. Clusters store them, so none may change.

use crate::{
    json::digest,
    object::{Meta, Selector},
};

pub(crate) const MANAGED_BY: &str = "reconcilia.dev/managed-by";
pub(crate) const OWNER_UID: &str = "reconcilia.dev/owner-uid";
/// The value of that label on an object that may have several owners.
pub(crate) const SHARED_UID: &str = "shared";
pub(crate) const MARKER: &str = "reconcilia.dev/marker";
/// On the claim template of a StatefulSet, and so on each claim that is made from it: the marker that the claim starts with.
pub(crate) const CLAIM_TEMPLATE: &str = "reconcilia.dev/claim-template";
/// On an object that the spec chose to retain: the marker that it last had. A claim has a label of this name too.
pub(crate) const FORMER_OWNER: &str = "reconcilia.dev/former-owner";
pub(crate) const ON_DELETE: &str = "reconcilia.dev/on-delete";

/// Whether a primary is annotated so that its dependents outlive it.
pub(crate) fn asks_to_retain(primary: &Meta) -> bool {
    primary.annotation(ON_DELETE) == Some("retain")
}

#[derive(Debug, Clone)]
pub(crate) struct Identity {
    /// A DNS label. A reconciler that has a name of its own adds a dot and that, and so counts as another operator.
    pub operator: String,
    /// A DNS label.
    pub instance: String,
    /// The field manager that the author has chosen, and the earlier ones whose fields count as ours.
    pub manager: Option<String>,
    pub former_managers: Vec<String>,
}

impl Identity {
    pub fn new(operator: &str, instance: &str) -> Self {
        Self { operator: operator.into(), instance: instance.into(), manager: None, former_managers: Vec::new() }
    }

    /// The value of the label that dependents are watched by.
    pub fn label(&self) -> String {
        let full = format!("{}.{}", self.operator, self.instance);
        if full.len() <= 63 { full } else { format!("{}_{}", &full[..30], digest(full.as_bytes())) }
    }

    /// The same in another cluster than `home`, where other installations of this name may be at work.
    pub fn label_from(&self, home: Option<&str>) -> String {
        let Some(home) = home else { return self.label() };
        let full = format!("{}.{}/{home}", self.operator, self.instance);
        format!("{:.30}_{}", self.operator, digest(full.as_bytes()))
    }

    pub fn dependents(&self, home: Option<&str>) -> Selector {
        Selector::equal(MANAGED_BY, &self.label_from(home))
    }

    pub fn held_primaries(&self) -> Selector {
        Selector::equal(&self.key("holder"), &self.instance)
    }

    pub fn finalizer(&self) -> String {
        format!("reconcilia.dev/{}", self.operator)
    }

    /// A label or annotation on primaries, of which each operator has its own.
    pub fn key(&self, purpose: &str) -> String {
        [purpose, ".reconcilia.dev/", &self.operator].concat()
    }

    /// The field manager for dependents. An apply removes what it no longer names, so other writes use other names.
    pub fn manager(&self) -> String {
        self.manager.clone().unwrap_or_else(|| self.default_manager())
    }

    /// That one, and then the former ones.
    pub fn managers(&self) -> Vec<String> {
        let default = self.manager.as_ref().map(|_| self.default_manager());
        [self.manager()].into_iter().chain(default).chain(self.former_managers.iter().cloned()).collect()
    }

    fn default_manager(&self) -> String {
        format!("reconcilia/{}", self.operator)
    }

    pub fn manager_for(&self, purpose: &str) -> String {
        format!("reconcilia/{}/{purpose}", self.operator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_give_distinct_valid_labels() {
        let identity = |instance: &str| Identity::new(&"o".repeat(63), instance);
        assert_ne!(identity("a").label(), identity("b").label());
        assert_ne!(identity("a").label_from(Some("1")), identity("a").label_from(Some("2")));
        for home in [None, Some("any text")] {
            assert!(identity("a").dependents(home).to_string().parse::<Selector>().is_ok());
        }
        assert!(identity("a").held_primaries().to_string().parse::<Selector>().is_ok());
    }
}

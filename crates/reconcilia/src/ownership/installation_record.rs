//! The ConfigMap in which an installation records what the sweep has no primary to ask about.
//!
//! Nothing in it authorises a delete. Nothing is ever struck from it, so replicas cannot race.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use super::identity::Identity;
use crate::object::{Key, Kind, Object, Selector, escape};

const KINDS_OF: &str = "reconcilia.dev/kinds-of";

/// One list in that record, about one kind of primary.
pub(crate) struct InstallationRecord {
    pub key: Key,
    label: String,
    entry: String,
}

impl InstallationRecord {
    /// The kinds that have been made, as in `Deployment.apps`.
    pub fn of_kinds(identity: &Identity, namespace: &str, primaries: &Kind) -> Self {
        let key = Key::new(namespace, &Self::name(&identity.operator, &identity.instance));
        Self { key, label: identity.label(), entry: primaries.qualified() }
    }

    /// The primaries that have retained their dependents in a cluster which could not be told so.
    pub fn of_retention(identity: &Identity, namespace: &str, primaries: &Kind) -> Self {
        Self { entry: format!("retained.{}", primaries.qualified()), ..Self::of_kinds(identity, namespace, primaries) }
    }

    /// A line of that list. The id comes from the primary's record, so it can be any text.
    pub fn retention(primary_uid: &str, cluster_id: &str) -> String {
        format!("{primary_uid}/{:.63}", escape(cluster_id))
    }

    pub fn name(operator: &str, instance: &str) -> String {
        format!("{operator}.{instance}.kinds")
    }

    /// It finds the record in any namespace.
    pub fn selector(&self) -> Selector {
        Selector::equal(KINDS_OF, &self.label)
    }

    /// It fails if the ConfigMap is a stranger's.
    pub fn read(&self, live: &Object) -> anyhow::Result<BTreeSet<String>> {
        let key = &live.key;
        ensure!(
            self.selector().matches(live),
            "ConfigMap {key} lacks the label {}, so it is left alone; delete it",
            self.selector()
        );
        let value = live.value();
        Ok(value["data"][&self.entry].as_str().unwrap_or_default().split_whitespace().map(str::to_owned).collect())
    }

    /// A new record with this list, which is also the merge patch that sets it.
    pub fn body(&self, lines: &BTreeSet<String>) -> Value {
        let text = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
        json!({"metadata": {"name": self.key.name(), "labels": {KINDS_OF: self.label}}, "data": {&self.entry: text}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clusters hold this object. It must read the same in every release.
    #[test]
    fn it_is_written_and_read_as_documented_and_a_strangers_is_not() {
        let identity = Identity::new("op", "default");
        let record = InstallationRecord::of_kinds(&identity, "home", &Kind::namespaced("x.io/v1", "Site", "sites"));
        let kinds = ["Service".to_owned(), "Deployment.apps".into()].into();
        let mut stored = json!({
            "metadata": {"name": "op.default.kinds", "labels": {"reconcilia.dev/kinds-of": "op.default"}},
            "data": {"Site.x.io": "Deployment.apps\nService\n"},
        });
        assert_eq!(record.body(&kinds), stored);
        assert_eq!(record.read(&Object::parse(&stored.to_string()).unwrap()).unwrap(), kinds);
        stored["metadata"]["labels"] = json!({});
        assert!(record.read(&Object::parse(&stored.to_string()).unwrap()).is_err());
    }
}

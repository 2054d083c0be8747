//! The ConfigMap in which an installation records the kinds that it has made. The sweep has no primary to ask.
//!
//! Like a primary's inventory it only says where to look. Nothing is ever struck from it, so replicas cannot race.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use super::identity::Identity;
use crate::object::{Key, Kind, Object, Selector};

const KINDS_OF: &str = "reconcilia.dev/kinds-of";

/// The part of that record which is about one kind of primary.
pub(crate) struct KindsRecord {
    pub key: Key,
    label: String,
    entry: String,
}

impl KindsRecord {
    pub fn new(identity: &Identity, namespace: &str, primaries: &Kind) -> Self {
        let key = Key::new(namespace, &Self::name(&identity.operator, &identity.instance));
        Self { key, label: identity.label(), entry: primaries.qualified() }
    }

    pub fn name(operator: &str, instance: &str) -> String {
        format!("{operator}.{instance}.kinds")
    }

    /// It finds the record in any namespace.
    pub fn selector(&self) -> Selector {
        Selector::equal(KINDS_OF, &self.label)
    }

    /// The kinds, as in `Deployment.apps`. It fails if the ConfigMap is a stranger's.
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

    /// A new record with these kinds, which is also the merge patch that sets them.
    pub fn body(&self, kinds: &BTreeSet<String>) -> Value {
        let text = String::from_iter(kinds.iter().map(|kind| format!("{kind}\n")));
        json!({"metadata": {"name": self.key.name(), "labels": {KINDS_OF: self.label}}, "data": {&self.entry: text}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clusters hold this object. It must read the same in every release.
    #[test]
    fn it_is_written_and_read_as_documented_and_a_strangers_is_not() {
        let identity = Identity { operator: "op".into(), instance: "default".into() };
        let record = KindsRecord::new(&identity, "home", &Kind::namespaced("x.io/v1", "Site", "sites"));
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

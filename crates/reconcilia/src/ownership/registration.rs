//! What the Secret that registers a cluster records of its use, for the sweep, and the finalizer that holds it meanwhile.
//!
//! Like a primary's inventory it only says where to look.

use std::collections::BTreeSet;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::identity::Identity;
use crate::object::{Kind, Meta, Selector};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Registration {
    /// The id of the cluster that the rest is about.
    pub id: String,
    /// The kinds that have been made there, such as `Deployment.apps`.
    pub kinds: BTreeSet<String>,
    /// The names of the primaries that may have something there.
    pub primaries: BTreeSet<String>,
}

/// Keeps the registration of one instance and one kind of primary.
#[derive(Clone)]
pub(crate) struct Registrar {
    /// That of the annotation and of the finalizer.
    pub name: String,
}

impl Registrar {
    pub fn new(identity: &Identity, primaries: &Kind) -> Self {
        Self { name: format!("{}.clusters.reconcilia.dev/{}", primaries.resource(), identity.label()) }
    }

    /// It finds the Secrets that register a cluster.
    pub fn selector() -> Selector {
        Selector::equal("reconcilia.dev/cluster", "true")
    }

    pub fn read(&self, secret: &Meta) -> anyhow::Result<Registration> {
        let Some(text) = secret.annotation(&self.name) else { return Ok(Registration::default()) };
        serde_json::from_str(text)
            .with_context(|| format!("the annotation {} is damaged; mend it or remove it", self.name))
    }

    /// The merge patch that stores `wanted`, unless that is done. It replaces the list of finalizers, so it must be sent
    /// with the resourceVersion that `secret` has.
    pub fn patch(&self, secret: &Meta, wanted: &Registration) -> Option<Value> {
        let mut finalizers = secret.finalizers.clone();
        if wanted.primaries.is_empty() {
            finalizers.retain(|finalizer| *finalizer != self.name);
        } else if !finalizers.contains(&self.name) && secret.deletion_timestamp.is_none() {
            finalizers.push(self.name.clone());
        }
        let is_stored = finalizers == secret.finalizers && self.read(secret).is_ok_and(|stored| stored == *wanted);
        let text = serde_json::to_string(wanted).ok().filter(|_| !is_stored)?;
        Some(json!({"metadata": {"finalizers": finalizers, "annotations": {&self.name: text}}}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clusters hold this. It must read the same in every release.
    #[test]
    fn it_is_stored_as_documented_and_holds_the_secret_while_it_lists_a_primary() {
        const NAME: &str = "sites.x.io.clusters.reconcilia.dev/op.default";
        let identity = Identity::new("op", "default");
        let registrar = Registrar::new(&identity, &Kind::namespaced("x.io/v1", "Site", "sites"));
        let mut wanted =
            Registration { id: "7".into(), kinds: ["Service".into()].into(), primaries: ["a".into()].into() };
        let patch = registrar.patch(&Meta { finalizers: vec!["a.io/x".into()], ..Meta::default() }, &wanted).unwrap();
        let text = r#"{"id":"7","kinds":["Service"],"primaries":["a"]}"#;
        assert_eq!(patch, json!({"metadata": {"finalizers": ["a.io/x", NAME], "annotations": {NAME: text}}}));
        let held: Meta = serde_json::from_value(patch["metadata"].clone()).unwrap();
        assert_eq!(registrar.patch(&held, &wanted), None);
        wanted.primaries.clear();
        assert_eq!(registrar.patch(&held, &wanted).unwrap()["metadata"]["finalizers"], json!(["a.io/x"]));
    }
}

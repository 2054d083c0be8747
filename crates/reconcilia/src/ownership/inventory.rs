//! What a primary records in its annotations before the fact, so that a later process knows what to clean up.
//!
//! The inventory only says where to look. Anyone who can edit the primary can edit it, so a delete is authorised by
//! the marker or the tag of what is found there.

use std::collections::BTreeSet;

use anyhow::anyhow;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::identity::Identity;
use crate::object::{Key, Meta};

const KINDS: &str = "kinds";
const THINGS: &str = "external";
const PREPARED: &str = "prepared";
const RUNS: &str = "runs";
const CLUSTERS: &str = "clusters";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Inventory {
    /// The kinds that its dependents may have, such as `Deployment.apps`.
    pub kinds: BTreeSet<String>,
    /// Whether `before_teardown` has finished. A restart must not run it again on half of the dependents.
    pub prepared: bool,
    /// The external things that it may have, or why their annotation cannot be read. A damaged one is never rewritten.
    things: Result<Vec<RecordedThing>, String>,
    /// The same for its Jobs that have finished.
    runs: Result<Vec<RecordedRun>, String>,
    /// The same for the other clusters that it may have dependents in.
    clusters: Result<Vec<RecordedCluster>, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordedCluster {
    /// The name of the Secret that registers it.
    pub secret: String,
    pub id: String,
    pub kinds: BTreeSet<String>,
}

/// The latest finished run of one Job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordedRun {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The hash of the desired state that it ran for.
    pub hash: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// The id of its cluster, if that is not the primary's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

impl RecordedRun {
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    pub fn is_at(&self, cluster: Option<&str>, key: &Key) -> bool {
        self.cluster.as_deref() == cluster && self.key() == *key
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RecordedThing {
    pub node: String,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Inventory {
    pub fn read(identity: &Identity, meta: &Meta) -> Self {
        let kinds = meta.annotation(&identity.key(KINDS)).unwrap_or_default();
        Self {
            kinds: kinds.split(',').filter(|kind| !kind.is_empty()).map(str::to_owned).collect(),
            prepared: meta.annotation(&identity.key(PREPARED)).is_some(),
            things: read_list(meta, &identity.key(THINGS)),
            runs: read_list(meta, &identity.key(RUNS)),
            clusters: read_list(meta, &identity.key(CLUSTERS)),
        }
    }

    /// Whether someone has changed the record of runs, which is how to ask for another.
    pub fn runs_differ(identity: &Identity, a: &Meta, b: &Meta) -> bool {
        let annotation = identity.key(RUNS);
        a.annotation(&annotation) != b.annotation(&annotation)
    }

    pub fn runs(&self) -> anyhow::Result<&[RecordedRun]> {
        self.runs.as_deref().map_err(|why| anyhow!("{why}"))
    }

    pub fn record_run(&mut self, run: &RecordedRun) {
        let Ok(runs) = &mut self.runs else { return };
        match runs.iter_mut().find(|earlier| earlier.is_at(run.cluster.as_deref(), &run.key())) {
            Some(earlier) => *earlier = run.clone(),
            None => runs.push(run.clone()),
        }
    }

    pub fn retain_runs(&mut self, keep: impl Fn(&RecordedRun) -> bool) {
        self.runs.iter_mut().for_each(|runs| runs.retain(&keep));
    }

    pub fn clusters(&self) -> anyhow::Result<&[RecordedCluster]> {
        self.clusters.as_deref().map_err(|why| anyhow!("{why}"))
    }

    /// It adds to the kinds that are recorded already.
    pub fn record_cluster(&mut self, cluster: &RecordedCluster) {
        let Ok(clusters) = &mut self.clusters else { return };
        match clusters.iter_mut().find(|earlier| earlier.secret == cluster.secret) {
            Some(earlier) => earlier.kinds.extend(cluster.kinds.iter().cloned()),
            None => clusters.push(cluster.clone()),
        }
    }

    /// Keeps only these kinds of a cluster. With none, the cluster goes too.
    pub fn narrow_cluster(&mut self, secret: &str, kinds: &BTreeSet<String>) {
        let Ok(clusters) = &mut self.clusters else { return };
        clusters.iter_mut().filter(|it| it.secret == secret).for_each(|it| it.kinds = &it.kinds & kinds);
        clusters.retain(|it| it.secret != secret || !it.kinds.is_empty());
    }

    pub fn things(&self) -> anyhow::Result<&[RecordedThing]> {
        self.things.as_deref().map_err(|why| anyhow!("{why}"))
    }

    pub fn record_thing(&mut self, thing: &RecordedThing) {
        if self.things.as_ref().is_ok_and(|things| !things.contains(thing)) {
            self.forget_thing(&thing.node, &thing.name);
            self.things.iter_mut().for_each(|things| things.push(thing.clone()));
        }
    }

    pub fn forget_thing(&mut self, node: &str, name: &str) {
        if let Ok(things) = &mut self.things {
            things.retain(|thing| thing.node != node || thing.name != name);
        }
    }

    /// The annotations of a merge patch that makes `change` to the inventory in `meta`. Only what differs is named.
    pub fn patch(identity: &Identity, meta: &Meta, change: impl FnOnce(&mut Self)) -> Map<String, Value> {
        let old = Self::read(identity, meta);
        let mut new = old.clone();
        change(&mut new);
        let mut annotations = Map::new();
        let mut set = |purpose: &str, text: Option<String>| annotations.insert(identity.key(purpose), text.into());
        if new.kinds != old.kinds {
            set(KINDS, (!new.kinds.is_empty()).then(|| Vec::from_iter(new.kinds).join(",")));
        }
        if new.things != old.things
            && let Ok(things) = &new.things
        {
            set(THINGS, (!things.is_empty()).then(|| serde_json::to_string(things).unwrap_or_default()));
        }
        if new.runs != old.runs
            && let Ok(runs) = &new.runs
        {
            set(RUNS, (!runs.is_empty()).then(|| serde_json::to_string(runs).unwrap_or_default()));
        }
        if new.clusters != old.clusters
            && let Ok(clusters) = &new.clusters
        {
            set(CLUSTERS, (!clusters.is_empty()).then(|| serde_json::to_string(clusters).unwrap_or_default()));
        }
        if new.prepared != old.prepared {
            set(PREPARED, new.prepared.then(|| "true".into()));
        }
        annotations
    }

    /// The annotations of a merge patch that removes the whole inventory.
    pub(super) fn eraser(identity: &Identity) -> Map<String, Value> {
        [KINDS, THINGS, PREPARED, RUNS, CLUSTERS]
            .into_iter()
            .map(|purpose| (identity.key(purpose), Value::Null))
            .collect()
    }
}

fn read_list<T: DeserializeOwned>(meta: &Meta, annotation: &str) -> Result<Vec<T>, String> {
    serde_json::from_str(meta.annotation(annotation).unwrap_or("[]"))
        .map_err(|error| format!("the annotation {annotation} is damaged; mend it or remove it: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Clusters hold these annotations. They must read the same in every release.
    fn version_1() -> Value {
        json!({
            "kinds.reconcilia.dev/op": "ConfigMap,Deployment.apps",
            "external.reconcilia.dev/op": r#"[{"node":"db","name":"a"},{"node":"db","name":"b","id":"7"}]"#,
            "prepared.reconcilia.dev/op": "true",
        })
    }

    fn patch(annotations: Value, change: impl FnOnce(&mut Inventory)) -> Value {
        let meta = serde_json::from_value(json!({"annotations": annotations})).unwrap();
        Inventory::patch(&Identity::new("op", "default"), &meta, change).into()
    }

    fn fill(inventory: &mut Inventory) {
        inventory.kinds.extend(["Deployment.apps".into(), "ConfigMap".into()]);
        inventory.record_thing(&RecordedThing { node: "db".into(), name: "a".into(), id: None });
        inventory.record_thing(&RecordedThing { node: "db".into(), name: "b".into(), id: Some("7".into()) });
        inventory.prepared = true;
    }

    #[test]
    fn version_1_is_written_as_documented_and_not_written_again() {
        assert_eq!(patch(json!({}), fill), version_1());
        assert_eq!(patch(version_1(), fill), json!({}));
    }

    #[test]
    fn only_the_latest_run_of_a_job_is_written_and_as_documented() {
        let run = |hash: &str| RecordedRun {
            namespace: "a".into(),
            name: "j".into(),
            uid: "u".into(),
            hash: hash.into(),
            failure: None,
            cluster: None,
        };
        let written = patch(json!({}), |inventory| ["1", "2"].iter().for_each(|hash| inventory.record_run(&run(hash))));
        assert_eq!(
            written,
            json!({"runs.reconcilia.dev/op": r#"[{"namespace":"a","name":"j","uid":"u","hash":"2"}]"#})
        );
        assert_eq!(patch(written, |inventory| inventory.record_run(&run("2"))), json!({}));
    }

    #[test]
    fn a_cluster_is_written_as_documented_and_goes_with_its_last_kind() {
        let kinds = |kind: &str| BTreeSet::from([kind.to_owned()]);
        let cluster = |kind| RecordedCluster { secret: "east".into(), id: "7".into(), kinds: kinds(kind) };
        let written =
            patch(json!({}), |it| ["Service", "Pod"].map(cluster).iter().for_each(|new| it.record_cluster(new)));
        let text = r#"[{"secret":"east","id":"7","kinds":["Pod","Service"]}]"#;
        assert_eq!(written, json!({"clusters.reconcilia.dev/op": text}));
        let emptied = patch(written, |it| it.narrow_cluster("east", &kinds("Secret")));
        assert_eq!(emptied, json!({"clusters.reconcilia.dev/op": null}));
    }

    #[test]
    fn an_entry_that_becomes_empty_loses_its_annotation() {
        let emptied = patch(version_1(), |inventory| ["a", "b"].iter().for_each(|it| inventory.forget_thing("db", it)));
        assert_eq!(emptied, json!({"external.reconcilia.dev/op": null}));
    }

    #[test]
    fn a_damaged_record_of_things_is_an_error_and_is_left_as_it_is() {
        let written = patch(json!({"external.reconcilia.dev/op": "[{"}), |inventory| {
            assert!(inventory.things().unwrap_err().to_string().contains("external.reconcilia.dev/op is damaged"));
            fill(inventory);
        });
        assert!(
            written.get("external.reconcilia.dev/op").is_none() && written.get("kinds.reconcilia.dev/op").is_some()
        );
    }
}

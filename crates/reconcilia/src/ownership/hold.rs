//! Our hold on a primary: the finalizer, the label naming the instance, and the record of its dependents' kinds.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Identity;
use crate::object::Meta;

pub(crate) struct Hold {
    finalizer: String,
    /// Finalizers of earlier releases, which count as ours.
    former: Vec<String>,
    instance: String,
    holder_label: String,
    kinds_annotation: String,
    pub externals_annotation: String,
    /// Set once the hook before teardown has finished, since a restart must not run it on half the dependents.
    pub prepared_annotation: String,
}

impl Hold {
    pub fn new(identity: &Identity, former: Vec<String>) -> Self {
        Self {
            finalizer: identity.finalizer(),
            former,
            instance: identity.instance.clone(),
            holder_label: identity.key("holder"),
            kinds_annotation: identity.key("kinds"),
            externals_annotation: identity.key("external"),
            prepared_annotation: identity.key("prepared"),
        }
    }

    fn is_ours(&self, finalizer: &String) -> bool {
        *finalizer == self.finalizer || self.former.contains(finalizer)
    }

    pub fn is_on(&self, meta: &Meta) -> bool {
        meta.finalizers.iter().any(|finalizer| self.is_ours(finalizer))
    }

    pub fn is_another_instances(&self, meta: &Meta) -> bool {
        meta.labels.get(&self.holder_label).is_some_and(|holder| *holder != self.instance)
    }

    pub fn recorded_kinds(&self, meta: &Meta) -> BTreeSet<String> {
        let record = meta.annotation(&self.kinds_annotation).unwrap_or_default();
        record.split(',').filter(|kind| !kind.is_empty()).map(str::to_owned).collect()
    }

    /// The patch that takes hold and adds `kinds` to the record, or `None` if that is done.
    ///
    /// It replaces the list of finalizers, so it must be sent with the resourceVersion that `meta` has.
    pub fn take(&self, meta: &Meta, kinds: &BTreeSet<String>) -> Option<Value> {
        let mut finalizers = meta.finalizers.clone();
        finalizers.retain(|finalizer| !self.former.contains(finalizer));
        if !finalizers.contains(&self.finalizer) {
            finalizers.push(self.finalizer.clone());
        }
        let recorded = self.recorded_kinds(meta);
        let labelled = meta.labels.get(&self.holder_label) == Some(&self.instance);
        (finalizers != meta.finalizers || !labelled || !kinds.is_subset(&recorded)).then(|| {
            let mut patch = self.record(&(kinds | &recorded));
            patch["metadata"]["finalizers"] = json!(finalizers);
            patch["metadata"]["labels"] = json!({&self.holder_label: self.instance});
            patch
        })
    }

    /// The patch that moves the hold to this instance. Unlike [`take`](Self::take), it suits a terminating primary.
    pub fn take_over(&self, meta: &Meta) -> Option<Value> {
        self.is_another_instances(meta).then(|| json!({"metadata": {"labels": {&self.holder_label: self.instance}}}))
    }

    pub fn forget_kinds(&self, meta: &Meta, kinds: &BTreeSet<String>) -> Option<Value> {
        let recorded = self.recorded_kinds(meta);
        (!recorded.is_disjoint(kinds)).then(|| self.record(&(&recorded - kinds)))
    }

    fn record(&self, kinds: &BTreeSet<String>) -> Value {
        let text = (!kinds.is_empty()).then(|| Vec::from_iter(kinds.iter().cloned()).join(","));
        json!({"metadata": {"annotations": {&self.kinds_annotation: text}}})
    }

    /// The patch that lets go, or `None` if we have no hold.
    pub fn release(&self, meta: &Meta) -> Option<Value> {
        let others: Vec<_> = meta.finalizers.iter().filter(|finalizer| !self.is_ours(finalizer)).collect();
        self.is_on(meta).then(|| {
            json!({"metadata": {
                "finalizers": others,
                "labels": {&self.holder_label: null},
                "annotations": {
                    &self.kinds_annotation: null, &self.externals_annotation: null, &self.prepared_annotation: null,
                },
            }})
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hold() -> Hold {
        Hold::new(&Identity { operator: "op".into(), instance: "default".into() }, vec!["old.io/name".into()])
    }

    #[test]
    fn taking_hold_writes_the_documented_names_and_keeps_other_finalizers() {
        let meta = Meta {
            finalizers: vec!["a.io/x".into(), "old.io/name".into(), "b.io/y".into()],
            annotations: [("kinds.reconcilia.dev/op".into(), "Secret".into())].into(),
            ..Meta::default()
        };
        let patch = hold().take(&meta, &["Deployment.apps".into()].into()).unwrap();
        let expected = json!({"metadata": {
            "finalizers": ["a.io/x", "b.io/y", "reconcilia.dev/op"],
            "labels": {"holder.reconcilia.dev/op": "default"},
            "annotations": {"kinds.reconcilia.dev/op": "Deployment.apps,Secret"},
        }});
        assert_eq!(patch, expected);
        let held: Meta = serde_json::from_value(patch["metadata"].clone()).unwrap();
        assert_eq!(hold().take(&held, &["Secret".into()].into()), None);
        assert_eq!(hold().release(&meta).unwrap()["metadata"]["finalizers"], json!(["a.io/x", "b.io/y"]));
    }
}

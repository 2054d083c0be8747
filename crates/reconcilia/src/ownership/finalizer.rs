//! Our finalizer on a primary, and the label that names the instance which holds it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{identity::Identity, inventory::Inventory};
use crate::object::Meta;

pub(crate) struct Finalizer {
    identity: Identity,
    name: String,
    /// Finalizers of earlier releases, which count as ours.
    former: Vec<String>,
    holder_label: String,
    /// It is on a primary from a change of its holder until all its dependents are labelled for the new one.
    handover_annotation: String,
}

impl Finalizer {
    pub fn new(identity: &Identity, former: Vec<String>) -> Self {
        let (holder_label, handover_annotation) = (identity.key("holder"), identity.key("handover"));
        Self { identity: identity.clone(), name: identity.finalizer(), former, holder_label, handover_annotation }
    }

    /// The same under a name that the author has chosen. The usual one is then a former one.
    pub fn named(mut self, name: Option<String>) -> Self {
        if let Some(name) = name {
            self.former.push(std::mem::replace(&mut self.name, name));
        }
        self.former.retain(|former| *former != self.name);
        self
    }

    fn is_ours(&self, finalizer: &String) -> bool {
        *finalizer == self.name || self.former.contains(finalizer)
    }

    pub fn is_on(&self, meta: &Meta) -> bool {
        meta.finalizers.iter().any(|finalizer| self.is_ours(finalizer))
    }

    /// The instance that the holder label names, unless that is this one.
    pub fn other_holder<'a>(&self, meta: &'a Meta) -> Option<&'a str> {
        meta.labels.get(&self.holder_label).map(String::as_str).filter(|holder| *holder != self.identity.instance)
    }

    /// The instance that has held a primary until now, unless that is this one. It is empty if the label has been lost.
    fn former_holder<'a>(&self, meta: &'a Meta) -> Option<&'a str> {
        let is_unknown = meta.finalizers.contains(&self.name) && !meta.labels.contains_key(&self.holder_label);
        self.other_holder(meta).or(is_unknown.then_some(""))
    }

    /// Whether some dependents may still be labelled for another instance.
    pub fn is_changing_hands(&self, meta: &Meta) -> bool {
        self.former_holder(meta).is_some() || meta.annotation(&self.handover_annotation).is_some()
    }

    /// The patch that says that none is, once the holder label names this instance.
    pub fn end_handover(&self, meta: &Meta) -> Option<Value> {
        meta.annotation(&self.handover_annotation).filter(|_| self.former_holder(meta).is_none())?;
        Some(json!({"metadata": {"annotations": {&self.handover_annotation: null}}}))
    }

    /// The patch that adds the finalizer, names this instance and records `kinds`, or `None` if all that is done.
    ///
    /// It replaces the list of finalizers, so it must be sent with the resourceVersion that `meta` has.
    pub fn add(&self, meta: &Meta, kinds: &BTreeSet<String>) -> Option<Value> {
        let mut finalizers = meta.finalizers.clone();
        finalizers.retain(|finalizer| !self.former.contains(finalizer));
        if !finalizers.contains(&self.name) {
            finalizers.push(self.name.clone());
        }
        let instance = &self.identity.instance;
        let is_labelled = meta.labels.get(&self.holder_label) == Some(instance);
        let mut annotations = Inventory::patch(&self.identity, meta, |it| it.kinds.extend(kinds.iter().cloned()));
        annotations.extend(self.former_holder(meta).map(|holder| (self.handover_annotation.clone(), json!(holder))));
        (finalizers != meta.finalizers || !is_labelled || !annotations.is_empty()).then(|| {
            json!({"metadata": {
                "finalizers": finalizers, "labels": {&self.holder_label: instance}, "annotations": annotations,
            }})
        })
    }

    /// Names what [`add`](Self::add) would still have to write.
    pub fn lacking(&self, meta: &Meta, kinds: &BTreeSet<String>) -> Vec<String> {
        let mut lacking =
            Vec::from_iter((!meta.finalizers.contains(&self.name)).then(|| format!("finalizer {}", self.name)));
        if meta.labels.get(&self.holder_label) != Some(&self.identity.instance) {
            lacking.push(format!("label {}", self.holder_label));
        }
        let annotations = Inventory::patch(&self.identity, meta, |it| it.kinds.extend(kinds.iter().cloned()));
        lacking.extend(annotations.keys().map(|name| format!("annotation {name}")));
        let former = meta.finalizers.iter().filter(|finalizer| self.former.contains(finalizer));
        lacking.extend(former.map(|name| format!("removal of the finalizer {name}")));
        lacking
    }

    /// The patch that makes this instance the holder. Unlike [`add`](Self::add), it suits a terminating primary.
    pub fn take_over(&self, meta: &Meta) -> Option<Value> {
        Some(json!({"metadata": {
            "labels": {&self.holder_label: self.identity.instance},
            "annotations": {&self.handover_annotation: self.former_holder(meta)?},
        }}))
    }

    /// The patch that removes the finalizer, the label and the annotations, or `None` if the finalizer is not there.
    pub fn release(&self, meta: &Meta) -> Option<Value> {
        let others: Vec<_> = meta.finalizers.iter().filter(|finalizer| !self.is_ours(finalizer)).collect();
        let mut annotations = json!(Inventory::eraser(&self.identity));
        if meta.annotation(&self.handover_annotation).is_some() {
            annotations[&self.handover_annotation] = Value::Null;
        }
        self.is_on(meta).then(|| {
            json!({"metadata": {
                "finalizers": others,
                "labels": {&self.holder_label: null},
                "annotations": annotations,
            }})
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finalizer() -> Finalizer {
        Finalizer::new(&Identity::new("op", "default"), vec!["old.io/name".into()])
    }

    #[test]
    fn taking_hold_writes_the_documented_names_and_keeps_other_finalizers() {
        let meta = Meta {
            finalizers: vec!["a.io/x".into(), "old.io/name".into(), "b.io/y".into()],
            annotations: [("kinds.reconcilia.dev/op".into(), "Secret".into())].into(),
            ..Meta::default()
        };
        let patch = finalizer().add(&meta, &["Deployment.apps".into()].into()).unwrap();
        let expected = json!({"metadata": {
            "finalizers": ["a.io/x", "b.io/y", "reconcilia.dev/op"],
            "labels": {"holder.reconcilia.dev/op": "default"},
            "annotations": {"kinds.reconcilia.dev/op": "Deployment.apps,Secret"},
        }});
        assert_eq!(patch, expected);
        let held: Meta = serde_json::from_value(patch["metadata"].clone()).unwrap();
        assert_eq!(finalizer().add(&held, &["Secret".into()].into()), None);
        assert_eq!(finalizer().release(&meta).unwrap()["metadata"]["finalizers"], json!(["a.io/x", "b.io/y"]));
    }
}

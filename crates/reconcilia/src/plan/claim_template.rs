//! The claim templates of a StatefulSet: which claims they lead to, and how large those are.

use std::ops::Range;

use serde_json::{Value, json};

use super::{pointer::set_at, quantity::bytes, target::ObjectRules};
use crate::{
    json::{items, map_at},
    ownership::{CLAIM_TEMPLATE, Identity, IgnoredValues, MANAGED_BY, Marker, OWNER_UID},
};

pub(crate) const REQUEST: &str = "/spec/resources/requests/storage";

/// An amount of storage, as it was written.
#[derive(Clone, Copy)]
pub(crate) struct Size<'a> {
    pub text: &'a str,
    pub bytes: u128,
}

impl<'a> Size<'a> {
    pub fn at(object: &'a Value, pointer: &str) -> Option<Self> {
        let text = object.pointer(pointer)?.as_str()?;
        Some(Self { text, bytes: bytes(text)? })
    }
}

/// A StatefulSet, desired or live.
#[derive(Clone, Copy)]
pub(crate) struct Set<'a>(pub &'a Value);

impl<'a> Set<'a> {
    /// Each template, with its name.
    pub fn templates(self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let templates = items(&self.0["spec"]["volumeClaimTemplates"]).iter();
        templates.filter_map(|template| Some((template["metadata"]["name"].as_str()?, template)))
    }

    pub fn template(self, name: &str) -> Option<&'a Value> {
        self.templates().find_map(|(other, template)| (other == name).then_some(template))
    }

    pub fn ordinals(self) -> Range<u64> {
        let spec = &self.0["spec"];
        let start = spec["ordinals"]["start"].as_u64().unwrap_or(0);
        start..start.saturating_add(spec["replicas"].as_u64().unwrap_or(1))
    }
}

/// Marks the templates of a desired set, so that the claims which are made from them are born as ours.
///
/// A template cannot change. So one that `live` has keeps its marker, or its lack of one, and for now its size.
pub(crate) fn fit_templates(set: &mut Value, live: &Value, identity: &Identity, marker: impl Fn(&str) -> Marker) {
    // That is the default, but as ours it is repaired if somebody changes it.
    map_at(set, "spec")["persistentVolumeClaimRetentionPolicy"] =
        json!({"whenDeleted": "Retain", "whenScaled": "Retain"});
    let templates = set.pointer_mut("/spec/volumeClaimTemplates").and_then(Value::as_array_mut);
    for template in templates.into_iter().flatten() {
        let Some(name) = template["metadata"]["name"].as_str() else { continue };
        let (marker, live) = (marker(name), Set(live).template(name));
        let ours = [
            ("labels", MANAGED_BY, identity.label()),
            ("labels", OWNER_UID, marker.owner.uid.clone()),
            ("annotations", CLAIM_TEMPLATE, marker.text()),
        ];
        for (map, key, new) in ours {
            if let Some(value) = live.map_or(Some(json!(new)), |live| live["metadata"][map].get(key).cloned()) {
                map_at(map_at(template, "metadata"), map)[key] = value;
            }
        }
        let sizes = Size::at(template, REQUEST).zip(live.and_then(|live| Size::at(live, REQUEST)));
        if let Some((_, old)) = sizes.filter(|(new, old)| new.bytes != old.bytes) {
            let old = json!(old.text);
            set_at(template, REQUEST, old);
        }
    }
}

/// The live values of the ignored fields, which a set has to get back when it is made again.
pub(crate) fn ignored_values(rules: &ObjectRules, live: &Value) -> IgnoredValues {
    IgnoredValues(rules.ignored.iter().filter_map(|it| Some((it.clone(), live.pointer(it)?.clone()))).collect())
}

/// Only the fields that the node ignores are taken from the record, since anyone who can edit the primary can edit that.
pub(crate) fn restore_ignored(set: &mut Value, rules: &ObjectRules, IgnoredValues(values): IgnoredValues) {
    values
        .into_iter()
        .filter(|(pointer, _)| rules.ignored.contains(pointer))
        .for_each(|(it, value)| set_at(set, &it, value));
}

/// The merge patch that makes a claim ask for `size`.
pub(crate) fn growth(size: Size) -> Value {
    let mut patch = Value::Null;
    set_at(&mut patch, REQUEST, json!(size.text));
    patch
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::{identity, marker};

    #[test]
    fn a_live_template_keeps_its_marker_and_its_size_and_a_new_one_is_marked() {
        let template = |name: &str, size: &str| json!({"metadata": {"name": name}, "spec": {"resources": {"requests": {"storage": size}}}});
        let set = |templates: Value| json!({"spec": {"volumeClaimTemplates": templates}});
        let mut live = set(json!([template("marked", "1Gi")]));
        fit_templates(&mut live, &Value::Null, &identity(), |_| marker("first"));
        live["spec"]["volumeClaimTemplates"].as_array_mut().unwrap().push(template("bare", "1Gi"));

        let mut desired = set(json!([template("marked", "2Gi"), template("bare", "1Gi"), template("new", "3Gi")]));
        fit_templates(&mut desired, &live, &identity(), |_| marker("second"));
        for name in ["marked", "bare"] {
            assert_eq!(Set(&desired).template(name), Set(&live).template(name));
        }
        let new = Set(&desired).template("new").unwrap();
        assert_eq!(new["metadata"]["annotations"][CLAIM_TEMPLATE], marker("second").text());
        assert_eq!(Size::at(new, REQUEST).unwrap().text, "3Gi");
    }
}

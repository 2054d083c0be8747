//! One update of one object: what is applied, and what has to happen first so that the apply removes enough.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    action::{Action, Operation},
    desired::{Desired, HASH, is_bookkeeping},
    field_set::{
        ListKey, NOTHING, alike, cut, desired_values, is_filled, is_leaf, members, named, of_field, of_item, pair,
        subtract, undesired, unite, unshared,
    },
    fields::{Fields, Surplus},
    quirks::{filled_structs, prevent_survivors, unremovable_field},
    repair::Repair,
    shares::{intruders, spare_ignored},
    target::Target,
};
use crate::{
    json::{items, map_at, merge_patch, remove_at},
    object::Object,
};

pub(crate) struct Update<'a> {
    target: &'a Target<'a>,
    live: &'a Arc<Object>,
    fields: Fields<'a>,
    /// The desired object with our marker.
    manifest: Value,
    /// The same as it is sent, with the live values of the ignored fields.
    body: Value,
    surplus: Surplus,
}

impl<'a> Update<'a> {
    /// `value` is the content of `live`.
    pub fn new(target: &'a Target<'a>, live: &'a Arc<Object>, value: &'a Value) -> anyhow::Result<Self> {
        let (fields, manifest, ignored) = (target.fields(value), target.manifest()?, target.ignored());
        let mut body = manifest.clone();
        spare_ignored(&mut body, &ignored, &fields);
        let mut seized = prevent_survivors(&target.address.kind, &mut body, &ignored, &fields);
        for pointer in &target.rules.exclusive {
            unite(&mut seized, &intruders(pointer, &manifest, &ignored, &fields));
        }
        // An apply of an equal value would only share it with whoever made the object, and then could never remove it.
        if target.rules.adopt && !fields.holds_hash() {
            unite(&mut seized, &desired_values(fields.theirs(), &body));
        }
        let mut dropped = undesired(&fields.held(), &body);
        let admitted = if target.address.kind.is_built_in() { filled_structs(&dropped, value) } else { json!({}) };
        subtract(&mut dropped, &admitted);
        let surplus = Surplus { dropped, seized, admitted };
        Ok(Self { target, live, fields, manifest, body, surplus })
    }

    /// A field that no update can bring to its desired state, although the server would accept one.
    pub fn unremovable_field(&self) -> Option<&'static str> {
        unremovable_field(&self.target.address.kind, &self.body, &self.fields)
    }

    /// Whether a list has a key twice, which no apply can express.
    pub fn repeats_a_key(&self) -> bool {
        without_repeats(&self.body, &self.fields.all()) != self.body
    }

    /// Whether a map is to go that may have been empty when we created it, and was then filled by admission. In
    /// `managedFields` that looks like an atomic map which we set.
    pub fn may_remove_admitted(&self) -> bool {
        self.fields.unapplied().any(|set| {
            let mut dropped = undesired(set, &self.body);
            subtract(&mut dropped, &self.surplus.admitted);
            has_filled_leaf(&dropped, self.fields.live)
        })
    }

    /// Leaves alone whatever is already as in `fresh`, the server's answer to a dry-run create of the desired object.
    pub fn admit(&mut self, fresh: &Value) {
        let (live, surplus) = (self.fields.live, &mut self.surplus);
        let admitted = alike(&surplus.dropped, live, fresh);
        unite(&mut surplus.admitted, &admitted);
        subtract(&mut surplus.dropped, &surplus.admitted);
        subtract(&mut surplus.seized, &surplus.admitted);
        take_admitted_values(&mut self.body, &self.fields.all(), live, fresh);
    }

    pub fn former_version(&self) -> Option<&str> {
        self.fields.former_version()
    }

    /// The server converts our fields from a `former_version` that it still serves. Otherwise they keep their names.
    pub fn apply(&self, served_former_version: Option<&str>) -> Action {
        let api_version = served_former_version.unwrap_or(self.target.address.kind.api_version());
        let entries = self.fields.handover(&self.surplus, api_version, &self.target.hash());
        self.action(entries.map(|entries| json!({"metadata": {"managedFields": entries}})), self.body.clone())
    }

    /// The search for a patch that does what the apply cannot.
    pub fn repair(&self) -> Repair {
        let mut rest = self.fields.live.clone();
        cut(&mut rest, &unshared(&self.surplus.dropped, self.fields.theirs()), &self.body);
        cut(&mut rest, &self.surplus.seized, &self.body);
        Repair::new(rest, &self.body, &self.manifest, &self.target.ignored(), &self.fields)
    }

    /// A patch of the metadata alone, if nothing else has changed since our last write, in our desire or by a rival.
    ///
    /// Admission may have changed since the create, so that no dry run explains the rest of the object any more.
    pub fn metadata_only(&self) -> Option<Action> {
        let (live, held, target) = (self.fields.live, self.fields.held(), self.target);
        let mut earlier = Desired::clone(target.desired);
        for map in ["labels", "annotations"] {
            let is_authors =
                |name: &String| !is_bookkeeping(name) && !of_field(of_field(&held["f:metadata"], map), name).is_null();
            let entries = live["metadata"][map].as_object().into_iter().flatten().filter(|(name, _)| is_authors(name));
            let entries: Value = entries.map(|(name, value)| (name.clone(), value.clone())).collect();
            match is_filled(&entries) {
                true => map_at(&mut earlier.body, "metadata")[map] = entries,
                false => remove_at(&mut earlier.body, &format!("/metadata/{map}")),
            }
        }
        let is_rest_alike = !target.address.kind.is_secret()
            && live["metadata"]["annotations"][HASH] == earlier.hash(&target.address.kind, &target.rules.ignored)
            && !is_filled(&self.surplus.seized)
            && self.fields.missing(&self.body).iter().all(|pointer| is_about_metadata(pointer));
        let patch = merge_patch(&live["metadata"], &self.repair().candidate()["metadata"]).filter(|_| is_rest_alike)?;
        Some(target.action(Operation::Mark { live: self.live.clone(), patch: json!({"metadata": patch}) }))
    }

    /// The merge patch that turns the live object into `candidate`.
    pub fn patch_to(&self, candidate: &Value) -> Value {
        let mut patch = merge_patch(self.fields.live, candidate).unwrap_or_default();
        self.live.guard(&mut patch, &self.live.meta());
        patch
    }

    /// Sends `patch`, and then applies, so that we hold the desired fields. `after` is the update of the patch's result.
    pub fn rewrite(&self, patch: Value, after: &Update) -> Action {
        self.action(Some(patch), without_repeats(&after.body, &after.fields.all()))
    }

    fn action(&self, first: Option<Value>, body: Value) -> Action {
        self.target.action(Operation::Update { live: self.live.clone(), first, body })
    }
}

fn is_about_metadata(pointer: &str) -> bool {
    pointer.starts_with("/metadata/") || pointer == "/apiVersion" || pointer == "/kind"
}

fn has_filled_leaf(set: &Value, live: &Value) -> bool {
    members(set).any(|(name, inner)| match named(live, name) {
        value if is_leaf(inner) => name.starts_with("f:") && value.is_object() && is_filled(value),
        value => has_filled_leaf(inner, value),
    })
}

/// Where admission rewrites a desired value, or the order of a list, to what is there already, this asks for what is there.
fn take_admitted_values(body: &mut Value, set: &Value, live: &Value, fresh: &Value) {
    match (body, ListKey::of(set)) {
        (Value::Object(fields), _) if !is_leaf(set) => {
            for (name, value) in fields {
                take_admitted_values(value, of_field(set, name), &live[name], &fresh[name]);
            }
        }
        (Value::Array(list), Some(key)) => {
            let order_in = |other: &Value, item: &Value| items(other).iter().position(|it| key.matches(item, it));
            let [as_live, as_fresh] = [live, fresh].map(|other| {
                let mut sorted = list.clone();
                sorted.sort_by_key(|item| order_in(other, item));
                sorted
            });
            let is_in_both = |item: &Value| {
                !key.is_repeated(list, item) && order_in(live, item).and(order_in(fresh, item)).is_some()
            };
            if as_live == as_fresh && list.iter().all(is_in_both) {
                *list = as_live;
            }
            for position in 0..list.len() {
                if !key.is_repeated(list, &list[position]) {
                    let [live, fresh] = [live, fresh].map(|other| key.find(other, &list[position]).unwrap_or(NOTHING));
                    take_admitted_values(&mut list[position], of_item(set, live), live, fresh);
                }
            }
        }
        (body, _) if !set.is_null() && !live.is_null() && live == fresh && (is_filled(body) || !is_filled(live)) => {
            *body = live.clone();
        }
        _ => {}
    }
}

/// `body` without the items that share their key with another.
fn without_repeats(body: &Value, set: &Value) -> Value {
    match (body, ListKey::of(set)) {
        (Value::Object(fields), _) => {
            fields.iter().map(|(name, value)| (name.clone(), without_repeats(value, of_field(set, name)))).collect()
        }
        (Value::Array(list), Some(key)) => {
            let names = pair(set, list);
            let single = list.iter().zip(names).filter(|(item, _)| !key.is_repeated(list, item));
            single.map(|(item, name)| without_repeats(item, name.map_or(NOTHING, |name| &set[name]))).collect()
        }
        _ => body.clone(),
    }
}

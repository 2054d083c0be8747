//! How a node shares an object with other writers: the fields that it ignores, and those that are its alone.

use serde_json::{Value, json};

use super::{
    field_set::{ListKey, NOTHING, is_filled, is_leaf, members, named, nested},
    fields::Fields,
    pointer::{child, is_within, set_at},
};
use crate::json::remove_at;

/// Makes `body` leave each ignored field as it is, whether or not that is desired.
///
/// A field of ours must be applied with its live value, since leaving it out would reset it. Any other is left out,
/// since applying it would make us a co-owner, and its manager's next apply would conflict.
pub(super) fn spare_ignored(body: &mut Value, ignored: &[&str], fields: &Fields) {
    for pointer in ignored {
        let is_item =
            pointer.rsplit_once('/').and_then(|(parent, _)| body.pointer(parent)).is_some_and(Value::is_array);
        match fields.place(pointer, body) {
            // What we hold at another API version may have another name there.
            Some(place) if place.is_ours || place.is_in_atomic || is_item || is_filled(&fields.former) => {
                set_at(body, pointer, place.live.clone());
            }
            _ => remove_at(body, pointer),
        }
    }
}

/// The field set of the entries that other managers have added to the list or map at `pointer`.
pub(super) fn intruders(pointer: &str, desired: &Value, ignored: &[&str], fields: &Fields) -> Value {
    let is_ignored = |inner: &str| ignored.iter().any(|outer| is_within(inner, outer));
    let place = fields.place(pointer, desired).filter(|place| !place.is_in_atomic && !is_ignored(pointer));
    let Some(place) = place else { return json!({}) };
    let wanted = desired.pointer(pointer).unwrap_or(NOTHING);
    if is_leaf(place.theirs) && wanted.is_null() && is_filled(place.live) {
        return nested(&place.names, json!({}));
    }
    let key = ListKey::of(place.theirs);
    let is_intruder = |name: &str| match name.strip_prefix("f:") {
        Some(field) => wanted.get(field).is_none() && !ignored.iter().any(|it| is_within(it, &child(pointer, field))),
        None => key.as_ref().is_some_and(|key| key.find(wanted, named(place.live, name)).is_none()),
    };
    let added = members(place.theirs).filter(|(name, _)| is_intruder(name));
    let added: Value = added.map(|(name, inner)| (name.clone(), inner.clone())).collect();
    if is_filled(&added) { nested(&place.names, added) } else { json!({}) }
}

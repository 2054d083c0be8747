//! JSON pointers, such as `/spec/ports/0`.

use serde_json::{Map, Value};

pub(crate) fn steps(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"))
}

pub(super) fn child(pointer: &str, field: &str) -> String {
    let mut pointer = pointer.to_owned();
    push_child(&mut pointer, field);
    pointer
}

pub(super) fn push_child(pointer: &mut String, field: &str) {
    pointer.push('/');
    for character in field.chars() {
        match character {
            '~' => pointer.push_str("~0"),
            '/' => pointer.push_str("~1"),
            _ => pointer.push(character),
        }
    }
}

/// Whether `inner` is `outer`, or lies in it.
pub(super) fn is_within(inner: &str, outer: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Sets a value, and adds the maps that are missing on the way. It adds no item to a list.
pub(crate) fn set_at(root: &mut Value, pointer: &str, value: Value) {
    let mut place = root;
    for step in steps(pointer) {
        if place.is_null() {
            *place = Value::Object(Map::new());
        }
        let next = match place {
            Value::Object(fields) => Some(fields.entry(step).or_insert(Value::Null)),
            Value::Array(items) => step.parse().ok().and_then(|position: usize| items.get_mut(position)),
            _ => None,
        };
        let Some(next) = next else { return };
        place = next;
    }
    *place = value;
}

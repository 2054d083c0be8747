//! Digests, comparisons and merge patches of JSON values.

use serde_json::{Map, Value};

/// The first 128 bits of SHA-256, in hex.
pub(crate) fn digest(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    let mut head = [0; 16];
    head.copy_from_slice(&hash.as_ref()[..16]);
    format!("{:032x}", u128::from_be_bytes(head))
}

/// A digest that ignores the order of keys, which depends on serde_json's features in the author's build.
pub(crate) fn digest_of(mut value: Value) -> String {
    value.sort_all_objects();
    digest(&serde_json::to_vec(&value).unwrap_or_default())
}

/// Whether two values are equal to the server, which returns `1.0` as `1`.
pub(crate) fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => a == b,
    }
}

/// The merge patch that turns `from` into `to`, or `None` if they are the same.
pub(crate) fn merge_patch(from: &Value, to: &Value) -> Option<Value> {
    let (Value::Object(from), Value::Object(to)) = (from, to) else { return (!same(from, to)).then(|| to.clone()) };
    let removed = from.keys().filter(|key| !to.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = to.iter().filter_map(|(key, new)| {
        merge_patch(from.get(key).unwrap_or(&Value::Null), new).map(|patch| (key.clone(), patch))
    });
    let patch: Map<_, _> = removed.chain(changed).collect();
    (!patch.is_empty()).then_some(Value::Object(patch))
}

/// Adds the fields of `more` to `value`, at any depth. Unlike a merge patch, it takes `null` for a value.
#[cfg(feature = "webhooks")]
pub(crate) fn join(value: &mut Value, more: Value) {
    match (value, more) {
        (Value::Object(fields), Value::Object(more)) => {
            more.into_iter().for_each(|(name, more)| join(fields.entry(name).or_insert(Value::Null), more));
        }
        (value, more) => *value = more,
    }
}

/// Drops the fields that are `null`, as the server does.
pub(crate) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// The map at `value[key]`. Whatever else stands on the way is replaced.
pub(crate) fn map_at<'a>(value: &'a mut Value, key: &str) -> &'a mut Value {
    if !value.is_object() {
        *value = Value::Object(Map::new());
    }
    if !value[key].is_object() {
        value[key] = Value::Object(Map::new());
    }
    &mut value[key]
}

/// Removes what a JSON pointer names, if that is a field of a map.
pub(crate) fn remove_at(value: &mut Value, pointer: &str) {
    if let Some((parent, key)) = pointer.rsplit_once('/')
        && let Some(Value::Object(fields)) = value.pointer_mut(parent)
    {
        match key.contains('~') {
            true => fields.remove(&key.replace("~1", "/").replace("~0", "~")),
            false => fields.remove(key),
        };
    }
}

/// The items of a list, and none for anything else.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_merge_patch_holds_only_what_differs() {
        let from = json!({"same": 1, "gone": 2, "map": {"a": 1, "b": 2}, "list": [1]});
        let to = json!({"same": 1, "new": {}, "map": {"a": 1}, "list": [1, 2]});
        assert_eq!(merge_patch(&from, &to), Some(json!({"gone": null, "new": {}, "map": {"b": null}, "list": [1, 2]})));
        assert_eq!(merge_patch(&to, &to), None);
    }

    #[test]
    fn a_whole_float_is_the_same_as_its_integer_at_any_depth() {
        assert_eq!(merge_patch(&json!({"a": 1, "b": [{"c": 0}]}), &json!({"a": 1.0, "b": [{"c": -0.0}]})), None);
        assert!(!same(&json!([1]), &json!([1.5])) && !same(&json!([1]), &json!([1, 1])));
        assert!(!same(&json!(i64::MAX), &json!(i64::MAX - 1)) && !same(&json!({"a": null}), &json!({"b": null})));
    }

    #[test]
    fn a_float_is_read_back_as_it_was_written() {
        for float in (1..2000).map(|divisor| 1.0 / f64::from(divisor)) {
            assert_eq!(serde_json::from_str::<f64>(&json!(float).to_string()).unwrap(), float);
        }
    }

    #[test]
    fn the_digest_is_stable_because_clusters_store_it() {
        assert_eq!(digest(b"abc"), "ba7816bf8f01cfea414140de5dae2223");
        assert_eq!(digest_of(json!({"b": 1, "a": [true]})), digest(br#"{"a":[true],"b":1}"#));
    }
}

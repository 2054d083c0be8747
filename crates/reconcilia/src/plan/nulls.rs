//! Tells a `null` that is a value from one that means that a field is absent.
//!
//! Only the free-form JSON of a custom resource can hold one. Anywhere else the server prunes it, or refuses the apply.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::drop_nulls;

/// As much of an OpenAPI schema as says where JSON is free-form.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Schema {
    properties: BTreeMap<String, Schema>,
    items: Option<Box<Schema>>,
    additional_properties: Option<Additional>,
    nullable: bool,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    is_free_form: bool,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
enum Additional {
    Schema(Box<Schema>),
    Any(bool),
}

impl Schema {
    /// A status without each `null` that is not a value, under the schema of its object.
    pub fn drop_absent_in_status(&self, status: Value) -> Value {
        let mut object = Value::from_iter([("status", status)]);
        self.drop_absent(&mut object);
        object["status"].take()
    }

    /// Drops each `null` that is not a value under this schema.
    pub fn drop_absent(&self, value: &mut Value) {
        match value {
            Value::Object(fields) => fields.retain(|name, field| {
                let (schema, may_be_null) = match (self.properties.get(name), &self.additional_properties) {
                    (Some(declared), _) => (declared, false),
                    (None, Some(Additional::Schema(entry))) => (&**entry, entry.is_free_form && entry.nullable),
                    (None, Some(Additional::Any(true))) => return true,
                    (None, _) if self.is_free_form => return true,
                    (None, _) => (&Self::default(), false),
                };
                schema.drop_absent(field);
                may_be_null || !field.is_null()
            }),
            Value::Array(items) => match &self.items {
                Some(schema) => items.iter_mut().for_each(|item| schema.drop_absent(item)),
                None if self.is_free_form => {}
                None => items.iter_mut().for_each(drop_nulls),
            },
            _ => {}
        }
    }
}

pub(crate) fn has_null_fields(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(|field| field.is_null() || has_null_fields(field)),
        Value::Array(items) => items.iter().any(has_null_fields),
        _ => false,
    }
}

/// The JSON of `object` without its fields that are `None`. A `Value::Null` stays.
pub(crate) fn to_json_without_nones(object: &impl Serialize) -> serde_json::Result<Value> {
    let mut json = serde_json::to_value(object)?;
    if has_null_fields(&json) {
        // JSON has one `null` for both, and serde's own data model has two.
        drop_nones(&mut json, serde_value::to_value(object).ok().as_ref());
    }
    Ok(json)
}

fn drop_nones(json: &mut Value, typed: Option<&serde_value::Value>) {
    use serde_value::Value as Typed;
    match (json, typed) {
        (json, Some(Typed::Option(Some(inner)) | Typed::Newtype(inner))) => drop_nones(json, Some(inner)),
        (Value::Object(fields), Some(Typed::Map(typed))) => fields.retain(|name, field| {
            let typed = typed.get(&Typed::String(name.clone()));
            drop_nones(field, typed);
            !field.is_null() || typed.is_some_and(|typed| *typed != Typed::Option(None))
        }),
        (Value::Array(items), Some(Typed::Seq(typed))) => {
            items.iter_mut().zip(typed).for_each(|(item, typed)| drop_nones(item, Some(typed)));
        }
        (json, _) => drop_nulls(json),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_none_goes_and_a_null_stays() {
        #[derive(Serialize)]
        struct Spec {
            absent: Option<u8>,
            values: Option<Vec<Value>>,
        }
        let spec = Spec { absent: None, values: Some(vec![json!({"off": null}), Value::Null]) };
        assert_eq!(to_json_without_nones(&[spec]).unwrap(), json!([{"values": [{"off": null}, null]}]));
    }

    #[test]
    fn only_free_form_json_keeps_a_null() {
        let free = json!({"x-kubernetes-preserve-unknown-fields": true, "properties": {"known": {"nullable": true}}});
        let schema =
            json!({"properties": {"free": free, "list": {"items": free}, "map": {"additionalProperties": {}}}});
        let nulls = json!({"known": null, "other": null, "deep": {"a": null}});
        let mut value = json!({"free": nulls, "list": [nulls], "map": nulls, "undeclared": null});
        Schema::deserialize(schema).unwrap().drop_absent(&mut value);
        let kept = json!({"other": null, "deep": {"a": null}});
        assert_eq!(value, json!({"free": kept, "list": [kept], "map": {"deep": {}}}));
    }
}

//! What one version can hold.

use serde_json::Value;

/// A part of a CRD's structural schema. One that says nothing holds anything.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a>(pub &'a Value);

impl Schema<'_> {
    const ANY: Schema<'static> = Schema(&Value::Null);

    /// The schema of a field or of a list's item, unless there can be no such.
    pub fn child(self, name: &str) -> Option<Self> {
        let declared = [&self.0["properties"][name], &self.0["additionalProperties"], &self.0["items"]];
        let is_embedded = self.0["x-kubernetes-embedded-resource"] == true;
        if is_embedded && matches!(name, "apiVersion" | "kind" | "metadata") {
            return Some(Self::ANY);
        }
        let takes_any = self.0.is_null()
            || self.0["x-kubernetes-preserve-unknown-fields"] == true
            || self.0["additionalProperties"] == true;
        declared.into_iter().find(|schema| schema.is_object()).map(Schema).or(takes_any.then_some(Self::ANY))
    }

    pub fn default(self) -> Option<Value> {
        self.0.get("default").cloned()
    }

    pub fn requires(self, name: &str) -> bool {
        crate::json::items(&self.0["required"]).iter().any(|required| required == name)
    }

    fn has_type_of(self, value: &Value) -> bool {
        match self.0["type"].as_str() {
            _ if value.is_null() => self.0["nullable"] == true || self.0["type"].is_null(),
            Some("object") => value.is_object(),
            Some("array") => value.is_array(),
            Some("string") => value.is_string(),
            Some("boolean") => value.is_boolean(),
            Some("integer") => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Some("number") => value.is_number(),
            _ => true,
        }
    }

    /// Takes out the fields that it does not have, as the server would, and the values of another type.
    pub fn prune(self, value: &mut Value) {
        match value {
            Value::Object(fields) => fields.retain(|name, field| self.child(name).is_some_and(|it| it.fit(field))),
            Value::Array(items) => items.retain_mut(|item| self.child("").is_none_or(|it| it.fit(item))),
            _ => {}
        }
    }

    /// Says whether anything is left of the value.
    fn fit(self, value: &mut Value) -> bool {
        if self.has_type_of(value) {
            self.prune(value);
            return true;
        }
        self.default().map(|default| *value = default).is_some()
    }
}

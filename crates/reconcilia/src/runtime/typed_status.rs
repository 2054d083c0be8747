//! Finds as much of a stored status as the author's type can read.
//!
//! The runtime and other writers put fields there before the author does, so a stored status often lacks required
//! fields or has some that do not fit.

use serde_json::Value;

use crate::json::items;

/// Decodes a status as the author's type and encodes it again. It gives `None` for one that does not decode.
pub(crate) type RoundTrip = fn(&Value) -> Option<Value>;

pub(crate) struct Readable {
    /// It decodes, provided that the base does.
    pub fields: Value,
    /// The stored fields that had to be left out, apart from `conditions`.
    pub(super) unreadable: Vec<String>,
}

impl Readable {
    /// Takes from `base` what `stored` lacks in order to decode.
    pub fn of(stored: &Value, base: &Value, round_trip: RoundTrip) -> Self {
        let fits = |status: &Value| status.is_object() && round_trip(status).is_some();
        let mut unreadable = Vec::new();
        let Some(all) = stored.as_object().filter(|_| !fits(stored)) else {
            return Self { fields: stored.clone(), unreadable };
        };
        // An enum or a map has no room for the runtime's fields.
        let mut authors = all.clone();
        authors.retain(|name, _| name != "conditions" && name != "observedGeneration");
        let mut completed = base.as_object().cloned().unwrap_or_default();
        completed.extend(authors.clone());
        let Some(mut fields) = [authors.into(), completed.into(), base.clone()].into_iter().find(fits) else {
            return Self { fields: base.clone(), unreadable };
        };
        for (name, value) in all {
            let mut take = |value: Value| {
                let mut candidate = fields.clone();
                candidate[name] = value;
                fits(&candidate).then(|| fields = candidate).is_some()
            };
            if name == "conditions" {
                let mut taken = Vec::new();
                for condition in items(value) {
                    taken.push(condition.clone());
                    if !take(taken.clone().into()) {
                        taken.pop();
                    }
                }
            } else if !take(value.clone()) && !take(laid_over(&base[name], value)) {
                unreadable.push(name.clone());
            }
        }
        Self { fields, unreadable }
    }
}

fn laid_over(base: &Value, top: &Value) -> Value {
    let (Value::Object(fields), Value::Object(top)) = (base, top) else { return top.clone() };
    let mut fields = fields.clone();
    fields.extend(top.iter().map(|(name, value)| (name.clone(), laid_over(&base[name], value))));
    fields.into()
}

//! An author's changes to a status, as data. They are laid onto whichever status is the newest when it is written.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::typed_status::{Readable, RoundTrip};
use crate::json::{items, same};

/// The conditions that the runtime keeps on the operator's own kinds.
pub(crate) const RUNTIME_CONDITIONS: [&str; 4] = ["Ready", "Reconciling", "Stalled", "Paused"];

#[derive(Debug, Clone)]
pub(crate) enum StatusEdit {
    /// A closure turned `before` into `after`. What `before` has and `stored` lacks came from a default.
    Update { stored: Value, before: Value, after: Value },
    /// These fields take the place of all that the author's type knows.
    Replace { fields: Value, round_trip: RoundTrip },
    /// These top-level fields are set, and `null` removes one.
    Fields(Value),
}

/// What the edits of one write may touch.
#[derive(Clone, Copy, Default)]
pub(super) struct Reach<'a> {
    /// Whether `observedGeneration` and the runtime's conditions are off limits.
    pub keeps_status: bool,
    /// The only conditions that a replacement may remove, if it may not remove all.
    pub removable: Option<&'a BTreeSet<String>>,
}

impl Reach<'_> {
    /// Conditions are edited one by one, so their list is no ordinary field.
    fn has_field(self, name: &str) -> bool {
        name != "conditions" && !(self.keeps_status && name == "observedGeneration")
    }

    pub fn has_condition(self, name: &str) -> bool {
        !(self.keeps_status && RUNTIME_CONDITIONS.contains(&name))
    }
}

impl StatusEdit {
    /// The edit of a closure that was shown `shown` of `stored`, as `before`, and left `after`.
    pub fn update(stored: Value, shown: &Readable, mut before: Value, mut after: Value) -> Self {
        if let (Value::Object(before), Value::Object(after)) = (&mut before, &mut after) {
            // The closure saw a default in place of such a field, and the two must not be mixed.
            for name in &shown.unreadable {
                if before.remove(name).as_ref() == after.get(name) {
                    after.remove(name);
                } else {
                    before.insert(name.clone(), stored[name].clone());
                }
            }
        }
        Self::Update { stored, before, after }
    }

    fn apply(&self, status: &mut Map<String, Value>, reach: Reach) {
        let mut conditions = status.get("conditions").map(items).unwrap_or_default().to_vec();
        let mut removed = BTreeSet::new();
        match self {
            Self::Update { stored, before, after } => {
                merge_fields(status, stored, before, after, &|name| reach.has_field(name));
                removed = &condition_names(before) - &condition_names(after);
                // A condition of the type's default is filled in like any other default.
                let is_in = |list: &[Value], new: &Value| list.iter().any(|old| old["type"] == new["type"]);
                for new in items(&after["conditions"]).iter().filter(|new| new.is_object()) {
                    let is_absent = !is_in(items(&stored["conditions"]), new) && !is_in(&conditions, new);
                    conditions.extend((is_absent && reach.has_condition(name_of(new))).then(|| new.clone()));
                }
            }
            Self::Replace { fields: new @ Value::Object(fields), round_trip } => {
                let readable = Readable::of(&Value::Object(status.clone()), new, *round_trip);
                let known = round_trip(&readable.fields).unwrap_or_default();
                status.retain(|name, _| !reach.has_field(name) || known.get(name).is_none());
                set_fields(status, fields, reach);
                removed = &condition_names(&known) - &condition_names(new);
                removed.retain(|name| reach.removable.is_none_or(|removable| removable.contains(name)));
            }
            Self::Fields(Value::Object(fields)) => set_fields(status, fields, reach),
            Self::Replace { .. } | Self::Fields(_) => {}
        }
        conditions.retain(|old| !(removed.contains(name_of(old)) && reach.has_condition(name_of(old))));
        for new in self.conditions().filter(|new| reach.has_condition(name_of(new))) {
            set_condition(&mut conditions, new.clone());
        }
        if !conditions.is_empty() || status.get("conditions").is_some_and(Value::is_array) {
            status.insert("conditions".into(), conditions.into());
        }
    }

    /// The conditions that it sets.
    fn conditions(&self) -> impl Iterator<Item = &Value> {
        let (unchanged, all) = match self {
            Self::Update { before, after, .. } => (items(&before["conditions"]), after),
            Self::Replace { fields, .. } | Self::Fields(fields) => (&[][..], fields),
        };
        items(&all["conditions"]).iter().filter(|new| new.is_object() && !unchanged.iter().any(|old| same(old, new)))
    }
}

/// The status that `old` becomes under `edits`, in their order.
pub(super) fn edited<'a>(old: &Value, edits: impl IntoIterator<Item = &'a StatusEdit>, reach: Reach) -> Value {
    let mut status = old.as_object().cloned().unwrap_or_default();
    edits.into_iter().for_each(|edit| edit.apply(&mut status, reach));
    status.retain(|_, field| !field.is_null());
    Value::Object(status)
}

/// The status that a closure starts from when `earlier` edits are still to be written.
pub(crate) fn preview(stored: &Value, earlier: &[Result<StatusEdit, String>]) -> Value {
    edited(stored, earlier.iter().flatten(), Reach::default())
}

fn set_fields(status: &mut Map<String, Value>, fields: &Map<String, Value>, reach: Reach) {
    status.extend(fields.clone().into_iter().filter(|(name, _)| reach.has_field(name)));
}

/// Carries the change from `before` to `after` over to `newest`. A list counts as one value.
fn merge_fields(
    newest: &mut Map<String, Value>,
    stored: &Value,
    before: &Value,
    after: &Value,
    may_touch: &dyn Fn(&str) -> bool,
) {
    let Value::Object(after) = after else { return };
    newest.retain(|name, _| !may_touch(name) || after.contains_key(name) || before.get(name).is_none());
    for (name, new) in after.iter().filter(|(name, _)| may_touch(name)) {
        let (stored, old) = (&stored[name], &before[name]);
        let is_changed = !same(old, new);
        match newest.get_mut(name) {
            Some(Value::Object(newest)) if new.is_object() => merge_fields(newest, stored, old, new, &|_| true),
            Some(newest) if is_changed => *newest = new.clone(),
            // A field that was stored and is gone now has been removed by someone else.
            None if is_changed || stored.is_null() => _ = newest.insert(name.clone(), new.clone()),
            _ => {}
        }
    }
}

pub(super) fn name_of(condition: &Value) -> &str {
    condition["type"].as_str().unwrap_or_default()
}

fn condition_names(status: &Value) -> BTreeSet<String> {
    items(&status["conditions"]).iter().filter_map(|condition| Some(condition["type"].as_str()?.into())).collect()
}

pub(super) fn set_condition(conditions: &mut Vec<Value>, new: Value) {
    match conditions.iter_mut().find(|old| old["type"] == new["type"]) {
        Some(old) => *old = new,
        None => conditions.push(new),
    }
}

/// The conditions that the author's typed status has held for one primary, which are a replacement's to remove.
#[derive(Default)]
pub(super) struct TypedConditions {
    held: BTreeSet<String>,
    has_replaced: bool,
}

impl TypedConditions {
    /// Nobody knows what an earlier process held, so the first replacement may remove any condition.
    pub fn removable(&self) -> Option<&BTreeSet<String>> {
        self.has_replaced.then_some(&self.held)
    }

    /// This comes before the write, which may take effect although its answer is lost.
    pub fn note_attempt(&mut self, edits: &[StatusEdit]) {
        let typed = edits.iter().filter(|edit| !matches!(edit, StatusEdit::Fields(_)));
        self.held.extend(typed.flat_map(StatusEdit::conditions).map(|condition| name_of(condition).to_owned()));
    }

    /// Forgets the conditions that are gone, since whoever sets one again owns it.
    pub fn note_written(&mut self, edits: &[StatusEdit], stored: &Value) {
        self.has_replaced |= edits.iter().any(|edit| matches!(edit, StatusEdit::Replace { .. }));
        self.held.retain(|name| items(&stored["conditions"]).iter().any(|condition| name_of(condition) == name));
    }
}

#[cfg(test)]
mod tests;

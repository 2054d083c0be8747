//! The annotations in which an object carries what its version cannot hold. docs/api-changes.md gives their format.
//!
//! Each field has its own. To drop a field, server-side apply converts the object with it and without it to the version of
//! each other manager, and goes by which paths are missing. It would not notice a change inside one annotation.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::json::{digest_of, join, map_at, remove_at};

/// Their names start with this. Clusters store them, so it cannot change.
pub(crate) const KEPT: &str = "conversion.reconcilia.dev/";

/// The annotations may have 256 KiB in all, and each repeats the way to its field. Beyond either of these, one holds all.
const MOST_FIELDS: usize = 100;
const MOST_BYTES: usize = 32 << 10;

/// Where an object differed from itself after a trip to a neighbouring version and back.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Difference {
    pub was: Value,
    pub became: Value,
}

#[derive(Serialize, Deserialize)]
struct Annotation {
    version: String,
    #[serde(flatten)]
    difference: Difference,
}

/// By the version that it is to restore.
pub(super) type Kept = BTreeMap<String, Difference>;

/// Takes them off. Anyone who can create an object can write anything there, and that must not fail a whole list.
pub(super) fn take_from(metadata: &mut Value) -> Kept {
    let mut kept = Kept::new();
    let annotations = std::mem::take(map_at(metadata, "annotations"));
    for (name, text) in annotations.as_object().into_iter().flatten() {
        if !name.starts_with(KEPT) {
            map_at(metadata, "annotations")[name] = text.clone();
        } else if let Some(Annotation { version, difference }) =
            text.as_str().and_then(|it| serde_json::from_str(it).ok())
        {
            let whole = kept.entry(version).or_default();
            join(&mut whole.was, difference.was);
            join(&mut whole.became, difference.became);
        }
    }
    if metadata["annotations"].is_null() {
        remove_at(metadata, "/annotations");
    }
    kept
}

pub(super) fn put_on(metadata: &mut Value, kept: Kept) {
    for (version, Difference { was, became }) in kept {
        let annotation = |Field { path, was, became }| {
            let difference = Difference { was: was.unwrap_or_default(), became: became.unwrap_or_default() };
            let text = json!(Annotation { version: version.clone(), difference }).to_string();
            (format!("{KEPT}{}", &digest_of(json!([version, path]))[..16]), text)
        };
        let separate = by_field(Some(&was), Some(&became))
            .map(|fields| Vec::from_iter(fields.into_iter().map(annotation)))
            .filter(|all| all.iter().map(|(_, text)| text.len()).sum::<usize>() <= MOST_BYTES);
        let together = || vec![annotation(Field { path: Vec::new(), was: Some(was), became: Some(became) })];
        for (name, text) in separate.unwrap_or_else(together) {
            map_at(metadata, "annotations")[name] = json!(text);
        }
    }
}

/// One field of a difference, with the maps around it. `None` is a value that is absent.
struct Field {
    path: Vec<String>,
    was: Option<Value>,
    became: Option<Value>,
}

/// `None` if there are too many.
fn by_field(was: Option<&Value>, became: Option<&Value>) -> Option<Vec<Field>> {
    let maps = [was, became].map(|value| value.and_then(Value::as_object));
    let names = BTreeSet::from_iter(maps.into_iter().flatten().flat_map(Map::keys));
    if maps[0].is_none() || became.is_some_and(|became| !became.is_object()) || names.is_empty() {
        return Some(vec![Field { path: Vec::new(), was: was.cloned(), became: became.cloned() }]);
    }
    let mut fields = Vec::new();
    for name in names {
        let around = |inner: Option<Value>| Value::from_iter(inner.map(|inner| (name.clone(), inner)));
        let inner = by_field(was.and_then(|it| it.get(name)), became.and_then(|it| it.get(name)))?;
        fields.extend(inner.into_iter().map(|field| Field {
            path: [vec![name.clone()], field.path].concat(),
            was: Some(around(field.was)),
            became: became.map(|_| around(field.became)),
        }));
        if fields.len() > MOST_FIELDS {
            return None;
        }
    }
    Some(fields)
}

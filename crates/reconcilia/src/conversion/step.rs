//! One difference between two versions.

use std::sync::Arc;

use serde_json::Value;

use super::schema::Schema;
use crate::{json::map_at, plan::steps};

pub(super) const EACH: &str = "*";

#[derive(Clone, Copy)]
pub(super) enum Direction {
    /// From the old version to the new.
    Up,
    Down,
}

impl Direction {
    pub fn reversed(self) -> Self {
        match self {
            Self::Up => Self::Down,
            Self::Down => Self::Up,
        }
    }
}

/// Something for each direction.
#[derive(Clone)]
pub(super) struct Both<T> {
    pub up: T,
    pub down: T,
}

impl<T> Both<T> {
    fn get(&self, direction: Direction) -> &T {
        match direction {
            Direction::Up => &self.up,
            Direction::Down => &self.down,
        }
    }
}

pub(super) type Change = Arc<dyn Fn(Value) -> Option<Value> + Send + Sync>;
type Edit = Arc<dyn Fn(&mut Value) + Send + Sync>;

#[derive(Clone)]
pub(super) enum Step {
    Field { target: Both<Path>, change: Option<Both<Change>> },
    Object(Both<Edit>),
}

/// The names on the way to a field.
#[derive(Clone)]
pub(super) struct Path(Vec<String>);

impl Path {
    pub fn pair(old: &str, new: &str) -> Result<(Self, Self), String> {
        let (from, to) = (Self::parse(old)?, Self::parse(new)?);
        if from.lists() != to.lists() {
            return Err(format!(
                "{old:?} and {new:?} must be the same up to their last `*`; move the list in a step of its own"
            ));
        }
        Ok((from, to))
    }

    fn parse(pointer: &str) -> Result<Self, String> {
        let names = Vec::from_iter(steps(pointer));
        if !pointer.starts_with('/') || names.iter().any(String::is_empty) || pointer.ends_with("/*") {
            return Err(format!("{pointer:?} is no JSON pointer to a field, as /spec/size or /spec/ports/*/name is"));
        }
        if matches!(&*names[0], "apiVersion" | "kind" | "metadata") {
            return Err(format!("a conversion cannot change {pointer}"));
        }
        Ok(Self(names))
    }

    /// The part that ends with the last `*`.
    fn lists(&self) -> &[String] {
        &self.0[..self.0.iter().rposition(|name| name == EACH).map_or(0, |last| last + 1)]
    }

    /// The same place in the `fieldsV1` of a manager.
    fn in_field_set(&self) -> Self {
        Self(self.0.iter().map(|name| if name == EACH { name.clone() } else { format!("f:{name}") }).collect())
    }
}

impl Step {
    /// `schema` is that of the version that the object is going to.
    pub fn take(&self, direction: Direction, content: &mut Value, schema: Schema) {
        match self {
            Self::Object(edit) => edit.get(direction)(content),
            Self::Field { target, change } => {
                let to = target.get(direction);
                let default = || to.0.iter().try_fold(schema, |schema, name| schema.child(name))?.default();
                let change = |value| match change {
                    // The server would fill the default in, and that would look like an edit.
                    Some(change) => change.get(direction)(value).or_else(default),
                    None => Some(value),
                };
                shift(content, target.get(direction.reversed()), to, &change);
            }
        }
    }

    /// The paths of the maps that it puts around the field, and that are valid without it.
    pub fn wrappers(&self, direction: Direction, schema: Schema) -> Vec<&[String]> {
        let Self::Field { target, .. } = self else { return Vec::new() };
        let (Path(from), Path(to)) = (target.get(direction.reversed()), target.get(direction));
        let is_optional = |depth: usize| {
            let map = to[..depth].iter().try_fold(schema, |schema, name| schema.child(name));
            map.is_some_and(|map| !map.requires(&to[depth]))
        };
        let is_new = |depth: usize| depth >= from.len() || from[..depth] != to[..depth];
        let depths = (1..to.len()).filter(|&depth| is_new(depth) && (depth..to.len()).any(is_optional));
        depths.map(|depth| &to[..depth]).collect()
    }

    /// Moves a manager's claim along with the field.
    pub fn take_in_field_set(&self, direction: Direction, fields: &mut Value) {
        if let Self::Field { target, .. } = self {
            let (from, to) = (target.get(direction.reversed()), target.get(direction));
            shift(fields, &from.in_field_set(), &to.in_field_set(), &Some);
        }
    }
}

fn shift(root: &mut Value, from: &Path, to: &Path, change: &dyn Fn(Value) -> Option<Value>) {
    let depth = from.lists().len();
    for item in each_at(root, from.lists()) {
        let moved = remove(item, &from.0[depth..]).and_then(change);
        if let Some((value, (name, parents))) = moved.zip(to.0[depth..].split_last()) {
            parents.iter().fold(item, |place, parent| map_at(place, parent))[name] = value;
        }
    }
}

fn each_at<'a>(root: &'a mut Value, path: &[String]) -> Vec<&'a mut Value> {
    let children = |place: &'a mut Value, name: &String| match (place, name == EACH) {
        (Value::Array(items), true) => Vec::from_iter(items),
        (Value::Object(fields), true) => Vec::from_iter(fields.values_mut()),
        (Value::Object(fields), false) => Vec::from_iter(fields.get_mut(name)),
        _ => Vec::new(),
    };
    path.iter().fold(vec![root], |places, name| places.into_iter().flat_map(|place| children(place, name)).collect())
}

fn remove(root: &mut Value, path: &[String]) -> Option<Value> {
    let (name, parents) = path.split_last()?;
    parents.iter().try_fold(root, |place, parent| place.get_mut(parent))?.as_object_mut()?.remove(name)
}

//! Lays an edit that was made to a part of an object onto the whole.
//!
//! A client of another version sees only a part, and so does a Rust type that lacks some fields.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use serde_json::{Map, Value};

use super::step::EACH;
use crate::json::same;

/// The way to maps that an editor has not seen as such, but only fields that a conversion had taken out of them.
///
/// Whoever removes a map removes all that is in it. Whoever removes the last field that they see of one of these does not.
#[derive(Default)]
pub(super) struct Unwrapped<'a>(pub Vec<&'a [String]>);

impl Unwrapped<'_> {
    fn within(&self, name: &str) -> Self {
        let paths = self.0.iter().filter_map(|path| path.split_first());
        Self(paths.filter(|(first, _)| *first == name || *first == EACH).map(|(_, rest)| rest).collect())
    }

    fn is_here(&self) -> bool {
        self.0.iter().any(|path| path.is_empty())
    }
}

/// Of `whole`, somebody has `seen` a part, and has turned that into `edited`. What they changed wins, and the rest stays.
///
/// `None` is a field that is absent. `seen` and `whole` may both leave out the fields of a map in which they agree.
pub(crate) fn carry_over(seen: Option<&Value>, whole: Option<&Value>, edited: Option<&Value>) -> Option<Value> {
    carry_over_into(&Unwrapped::default(), seen, whole, edited)
}

pub(super) fn carry_over_into(
    maps: &Unwrapped,
    seen: Option<&Value>,
    whole: Option<&Value>,
    edited: Option<&Value>,
) -> Option<Value> {
    match (seen, whole, edited) {
        (None | Some(Value::Object(_)), Some(Value::Object(whole)), Some(Value::Object(edited))) => {
            let field = |name: &String| {
                let seen = seen.and_then(|seen| seen.get(name));
                Some((name.clone(), carry_over_into(&maps.within(name), seen, whole.get(name), edited.get(name))?))
            };
            Some(Value::Object(
                BTreeSet::from_iter(whole.keys().chain(edited.keys())).into_iter().filter_map(field).collect(),
            ))
        }
        (None, _, None) => whole.cloned(),
        (Some(Value::Object(_)), Some(Value::Object(_)), None) if maps.is_here() => {
            let empty = Value::Object(Map::new());
            carry_over_into(maps, seen, whole, Some(&empty)).filter(|left| *left != empty)
        }
        (Some(seen), _, Some(edited)) if same(seen, edited) => whole.cloned(),
        (Some(Value::Array(seen)), Some(Value::Array(whole)), Some(Value::Array(edited))) => {
            Some(carry_over_items(&maps.within(EACH), seen, whole, edited).into())
        }
        _ => edited.cloned(),
    }
}

/// Two values without the fields of their maps in which they agree, unless they are the same.
pub(super) fn differences(a: &Value, b: &Value) -> Option<(Value, Value)> {
    let (Value::Object(a), Value::Object(b)) = (a, b) else { return (!same(a, b)).then(|| (a.clone(), b.clone())) };
    let only_in = |one: &Map<_, _>, other: &Map<_, _>| {
        Map::from_iter(one.iter().filter(|(name, _)| !other.contains_key(*name)).map(|(k, v)| (k.clone(), v.clone())))
    };
    let (mut of_a, mut of_b) = (only_in(a, b), only_in(b, a));
    for (name, (a, b)) in a.iter().filter_map(|(name, a)| Some((name, differences(a, b.get(name)?)?))) {
        of_a.insert(name.clone(), a);
        of_b.insert(name.clone(), b);
    }
    (!of_a.is_empty() || !of_b.is_empty()).then(|| (of_a.into(), of_b.into()))
}

/// The items that were not seen at all come last.
fn carry_over_items(maps: &Unwrapped, seen: &[Value], whole: &[Value], edited: &[Value]) -> Vec<Value> {
    let is_in_step = seen.len() == whole.len() && !seen.iter().zip(whole).any(|(a, b)| have_other_names(a, b));
    let in_whole = if is_in_step { (0..seen.len()).map(Some).collect() } else { partners(seen, whole) };
    let merged = edited.iter().zip(partners(edited, seen)).filter_map(|(item, in_seen)| {
        match in_seen.and_then(|at| Some((&seen[at], &whole[in_whole[at]?]))) {
            Some((seen, whole)) => carry_over_into(maps, Some(seen), Some(whole), Some(item)),
            None => Some(item.clone()),
        }
    });
    let shown = BTreeSet::from_iter(in_whole.iter().flatten());
    let unseen = whole.iter().enumerate().filter(|(at, _)| !shown.contains(at)).map(|(_, item)| item.clone());
    merged.chain(unseen).collect()
}

/// For each of `items`, the position among `others` of the one that it stems from.
///
/// That is an equal item, or else one of its `name`, or else the one that it shares most fields with, or else the one in its
/// place. Items with different names are partners only if nothing else about them differs.
fn partners(items: &[Value], others: &[Value]) -> Vec<Option<usize>> {
    /// Likeness is worked out for each pair, so for no more than this many.
    const MOST_PAIRS: usize = 100_000;
    let (mut found, mut free) = (vec![None; items.len()], BTreeSet::from_iter(0..others.len()));
    let keys: [fn(&Value) -> Option<String>; 2] =
        [|item| Some(item.to_string()), |item| Some(item.get("name")?.to_string())];
    for key in keys {
        let mut by_key = BTreeMap::<_, VecDeque<_>>::new();
        free.iter().for_each(|&at| by_key.entry(key(&others[at])).or_default().push_back(at));
        for (item, partner) in items.iter().zip(&mut found).filter(|(_, partner)| partner.is_none()) {
            *partner = key(item).and_then(|key| by_key.get_mut(&Some(key))?.pop_front()).filter(|at| free.remove(at));
        }
    }
    let single = Vec::from_iter((0..items.len()).filter(|&at| found[at].is_none()));
    let mut pairs = Vec::new();
    if single.len().saturating_mul(free.len()) <= MOST_PAIRS {
        pairs.extend(single.iter().flat_map(|&at| free.iter().map(move |&other| (at, other))));
        pairs.retain(|&(at, other)| likeness(&items[at], &others[other]) > 0);
        pairs.sort_by_cached_key(|&(at, other)| (Reverse(likeness(&items[at], &others[other])), at.abs_diff(other)));
    }
    let is_in_place = |at: &usize| items.len() == others.len() && !have_other_names(&items[*at], &others[*at]);
    for (at, other) in pairs.into_iter().chain(single.into_iter().filter(is_in_place).map(|at| (at, at))) {
        if found[at].is_none() && free.remove(&other) {
            found[at] = Some(other);
        }
    }
    found
}

fn have_other_names(a: &Value, b: &Value) -> bool {
    a.get("name").zip(b.get("name")).is_some_and(|(a, b)| a != b)
}

/// How many fields two items share.
fn likeness(a: &Value, b: &Value) -> usize {
    let (Value::Object(fields), Value::Object(others)) = (a, b) else { return 0 };
    let shared =
        fields.iter().filter(|(name, value)| others.get(*name).is_some_and(|other| same(value, other))).count();
    let is_renamed = shared + 1 == fields.len() && fields.len() == others.len();
    if have_other_names(a, b) && !is_renamed { 0 } else { shared }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn carried(seen: Value, whole: Value, edited: Value) -> Value {
        let merged = carry_over(Some(&seen), Some(&whole), Some(&edited)).unwrap();
        let (seen, whole) = differences(&seen, &whole).unwrap();
        assert_eq!(carry_over(Some(&seen), Some(&whole), Some(&edited)).unwrap(), merged, "with the differences alone");
        merged
    }

    #[test]
    fn an_edit_wins_and_what_was_not_seen_stays() {
        let (seen, whole) = (
            json!({"a": 1, "mode": "x", "tls": {"on": true}}),
            json!({"a": 1, "b": 2, "mode": "z", "tls": {"on": true, "ca": "c"}}),
        );
        assert_eq!(carried(seen.clone(), whole.clone(), seen.clone()), whole);
        assert_eq!(
            carried(seen.clone(), whole.clone(), json!({"a": 3, "mode": "x"})),
            json!({"a": 3, "b": 2, "mode": "z"})
        );
        assert_eq!(
            carried(seen, whole, json!({"mode": "y", "tls": {}})),
            json!({"b": 2, "mode": "y", "tls": {"ca": "c"}})
        );
        let (whole, edited) = (json!({"disk": {"class": "c"}}), json!({"disk": {"size": 1}}));
        assert_eq!(carried(json!({}), whole, edited), json!({"disk": {"class": "c", "size": 1}}));
    }

    #[test]
    fn what_was_not_seen_of_an_item_follows_that_item() {
        let named = |name: &str, port: u8| json!({"name": name, "port": port, "host": "h"});
        let with = |mut item: Value, hidden: u8| {
            item["hidden"] = json!(hidden);
            item
        };
        let (seen, whole) =
            (json!([named("a", 1), named("b", 2)]), json!([with(named("a", 1), 1), with(named("b", 2), 2)]));
        for (edited, expected) in [
            (json!([named("c", 9), named("b", 7)]), json!([named("c", 9), with(named("b", 7), 2)])),
            (json!([named("b", 2), named("a", 1)]), json!([with(named("b", 2), 2), with(named("a", 1), 1)])),
            (json!([named("renamed", 2)]), json!([with(named("renamed", 2), 2)])),
        ] {
            assert_eq!(carried(seen.clone(), whole.clone(), edited), expected);
        }
        let (seen, whole) = (json!([{"port": 1, "host": "a"}]), json!([{"port": 1, "host": "a", "hidden": 1}]));
        let expected = json!([{"port": 5}, {"port": 2, "host": "a", "hidden": 1}]);
        assert_eq!(carried(seen.clone(), whole.clone(), json!([{"port": 5}, {"port": 2, "host": "a"}])), expected);
        assert_eq!(carried(seen, whole, json!([{"port": 5}])), json!([{"port": 5, "hidden": 1}]));
    }

    #[test]
    fn items_that_were_not_seen_stay() {
        assert_eq!(carried(json!(["a"]), json!(["a", "b"]), json!(["c"])), json!(["c", "b"]));
    }

    #[test]
    fn a_shuffled_list_keeps_each_items_own_fields() {
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let item = |id: usize, size: u8| json!({if seed % 2 == 0 { "name" } else { "id" }: id, "size": [id, size]});
            let mut ids = Vec::from_iter(0..rng.usize(1..8));
            let seen = Value::from_iter(ids.iter().map(|&id| item(id, 0)));
            let mut whole = seen.clone();
            ids.iter().for_each(|&id| whole[id]["hidden"] = json!(id));
            rng.shuffle(&mut ids);
            ids.truncate(rng.usize(1..=ids.len()));
            let merged = carried(seen, whole, ids.iter().map(|&id| item(id, rng.u8(..2))).collect());
            assert_eq!(Value::from_iter(crate::json::items(&merged).iter().map(|it| it["hidden"].clone())), json!(ids));
        }
    }
}

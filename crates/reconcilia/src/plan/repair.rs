//! The search for a patch that reaches the desired state where an apply is refused.
//!
//! An apply keeps every field that is not ours, also a default or another writer's field that excludes one of ours. A
//! candidate is the live object with the desired fields laid over it. Each refusal of a candidate names a field, and the
//! next candidate lacks what is not desired in the smallest subtree around that. The server judges each by a dry run.

use serde_json::Value;

use super::{
    field_set::{ListKey, NOTHING, is_filled, is_leaf, of_field, of_item},
    fields::Fields,
    pointer::{child, is_within},
};
use crate::json::items;

pub(crate) struct Repair {
    whole: Value,
    /// In the order of the object.
    extras: Vec<Extra>,
}

/// A field or an item that the object has and that is not desired.
struct Extra {
    path: Vec<Step>,
    is_theirs: bool,
    /// An ignored field goes only if the server refuses that very field.
    is_ignored: bool,
    is_cut: bool,
}

#[derive(Clone, PartialEq, Eq)]
enum Step {
    Field(String),
    Item(usize),
}

impl Repair {
    /// `rest` is the live object without what the update removes in any case.
    pub(super) fn new(rest: Value, body: &Value, desired: &Value, ignored: &[&str], fields: &Fields) -> Self {
        let all = fields.all();
        let whole = overlay(&rest, body, &all);
        let mut search = Search { ignored, path: Vec::new(), extras: Vec::new() };
        search.visit(&whole, desired, "", &all, fields.theirs());
        Self { extras: search.extras, whole }
    }

    pub fn candidate(&self) -> Value {
        let mut candidate = self.whole.clone();
        for extra in self.extras.iter().rev().filter(|extra| extra.is_cut) {
            remove(&mut candidate, &extra.path);
        }
        candidate
    }

    /// Cuts more around each of the fields that the server has refused. It returns whether there was more to cut.
    pub fn widen(&mut self, refused: &[String]) -> bool {
        let paths: Vec<_> = refused.iter().map(|field| self.resolve(field)).collect();
        let mut chosen = Vec::new();
        for path in &paths {
            let shared = |extra: &Extra| extra.path.iter().zip(path).take_while(|(a, b)| a == b).count();
            let is_eligible = |extra: &Extra| !extra.is_cut && (!extra.is_ignored || shared(extra) == extra.path.len());
            let eligible = || self.extras.iter().enumerate().filter(|(_, extra)| is_eligible(extra));
            let closest = eligible().map(|(_, extra)| shared(extra)).max();
            chosen.extend(eligible().filter(|(_, extra)| Some(shared(extra)) == closest).map(|(number, _)| number));
        }
        chosen.iter().for_each(|&number| self.extras[number].is_cut = true);
        !chosen.is_empty()
    }

    /// The cuts that may not have been needed, those that other managers hold first. A single cut was needed.
    pub fn doubtful_cuts(&self) -> Vec<usize> {
        let mut cuts = Vec::from_iter((0..self.extras.len()).filter(|&number| self.extras[number].is_cut));
        cuts.sort_by_key(|&number| !self.extras[number].is_theirs);
        if cuts.len() > 1 { cuts } else { Vec::new() }
    }

    /// The candidates that each lack one of the other managers' fields that are cut. Cutting all may go too far.
    pub fn single_cuts(&self) -> impl Iterator<Item = Value> {
        self.doubtful_cuts().into_iter().filter(|&number| self.extras[number].is_theirs).map(|number| {
            let mut candidate = self.whole.clone();
            remove(&mut candidate, &self.extras[number].path);
            candidate
        })
    }

    pub fn set_cut(&mut self, number: usize, is_cut: bool) {
        self.extras[number].is_cut = is_cut;
    }

    /// Follows a field of the candidate, such as `spec.ports[1].name` or `data[a.b]`, as far as it exists.
    fn resolve(&self, mut field: &str) -> Vec<Step> {
        let (mut path, mut value) = (Vec::new(), &self.whole);
        while !field.is_empty() {
            let (name, rest) = match field.strip_prefix('[') {
                Some(inner) => inner.split_once(']').unwrap_or((inner, "")),
                None => field.split_at(field.find(['.', '[']).unwrap_or(field.len())),
            };
            field = rest.strip_prefix('.').unwrap_or(rest);
            let found = match value {
                Value::Array(list) => {
                    let mut kept = list.iter().enumerate().filter(|(position, _)| !self.is_cut(&path, *position));
                    name.parse().ok().and_then(|nth| kept.nth(nth)).map(|(position, item)| (Step::Item(position), item))
                }
                _ => value.get(name).map(|inner| (Step::Field(name.into()), inner)),
            };
            let Some((step, inner)) = found else { break };
            path.push(step);
            value = inner;
        }
        path
    }

    fn is_cut(&self, list: &[Step], position: usize) -> bool {
        self.extras.iter().any(|extra| extra.is_cut && extra.path.split_last() == Some((&Step::Item(position), list)))
    }
}

/// What an apply of `desired` would make of `live`, but that a list may have a key twice.
fn overlay(live: &Value, desired: &Value, set: &Value) -> Value {
    match (live, desired, ListKey::of(set)) {
        (Value::Object(old), Value::Object(new), _) if !is_leaf(set) || new.is_empty() => {
            let mut fields = old.clone();
            fields.extend(new.iter().map(|(name, new)| (name.clone(), overlay(&live[name], new, of_field(set, name)))));
            Value::Object(fields)
        }
        (Value::Array(old), Value::Array(new), Some(key)) => {
            let mut ours = new.iter().map(|item| match key.find(live, item) {
                Some(found) if !key.is_repeated(new, item) && !key.is_repeated(old, item) => {
                    overlay(found, item, of_item(set, found))
                }
                _ => item.clone(),
            });
            // Our items fill the places that ours had, in their desired order.
            let refill =
                |item: &Value| if key.find(desired, item).is_some() { ours.next() } else { Some(item.clone()) };
            let mut list: Vec<_> = old.iter().filter_map(refill).collect();
            list.extend(ours);
            Value::Array(list)
        }
        (Value::Array(_), _, None) if set.is_null() && desired.is_array() && !is_filled(desired) => live.clone(),
        _ => desired.clone(),
    }
}

/// Collects the extras of an object, but for its metadata and its status.
struct Search<'a> {
    ignored: &'a [&'a str],
    path: Vec<Step>,
    extras: Vec<Extra>,
}

impl Search<'_> {
    /// `pointer` leads to `desired`.
    fn visit(&mut self, value: &Value, desired: &Value, pointer: &str, all: &Value, theirs: &Value) {
        for (name, inner) in value.as_object().into_iter().flatten() {
            let pointer = child(pointer, name);
            if pointer != "/metadata" && pointer != "/status" {
                let sets = [all, theirs].map(|set| of_field(set, name));
                self.enter(Step::Field(name.clone()), inner, desired.get(name), &pointer, sets);
            }
        }
        let Some(key) = ListKey::of(all) else { return };
        for (position, item) in items(value).iter().enumerate() {
            let wanted = items(desired).iter().position(|wanted| key.matches(wanted, item));
            if !key.is_repeated(items(desired), item) {
                let pointer = format!("{pointer}/{}", wanted.map_or("-".into(), |wanted| wanted.to_string()));
                let sets = [all, theirs].map(|set| of_item(set, item));
                self.enter(Step::Item(position), item, wanted.map(|wanted| &desired[wanted]), &pointer, sets);
            }
        }
    }

    fn enter(&mut self, step: Step, value: &Value, desired: Option<&Value>, pointer: &str, sets: [&Value; 2]) {
        let [all, theirs] = sets;
        self.path.push(step);
        if desired.is_some() || self.path.len() == 1 && value.is_object() {
            self.visit(value, desired.unwrap_or(NOTHING), pointer, all, theirs);
        } else {
            let is_ignored = self.ignored.iter().any(|it| is_within(it, pointer) || is_within(pointer, it));
            self.extras.push(Extra {
                path: self.path.clone(),
                is_theirs: !theirs.is_null(),
                is_ignored,
                is_cut: false,
            });
        }
        self.path.pop();
    }
}

fn remove(value: &mut Value, path: &[Step]) {
    match (value, path) {
        (Value::Object(fields), [Step::Field(name)]) => drop(fields.remove(name)),
        (Value::Array(list), [Step::Item(position)]) if *position < list.len() => drop(list.remove(*position)),
        (value, [step, rest @ ..]) => {
            let inner = match step {
                Step::Field(name) => value.get_mut(name),
                Step::Item(position) => value.get_mut(position),
            };
            inner.into_iter().for_each(|inner| remove(inner, rest));
        }
        (_, []) => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Someone has renumbered the port `http`, added another, and set `replicas`, which is ignored.
    fn repair() -> Repair {
        let port = |number: u8| format!(r#"k:{{"port":{number}}}"#);
        let theirs = json!({"f:spec": {"f:replicas": {}, "f:ports": {port(81): {}, port(90): {}}}});
        let live = json!({
            "metadata": {"managedFields": [{"manager": "them", "apiVersion": "v1", "fieldsV1": theirs}]},
            "spec": {"replicas": 3, "mode": "a", "ports": [{"name": "http", "port": 81}, {"name": "more", "port": 90}]},
        });
        let desired = json!({"spec": {"ports": [{"name": "http", "port": 80}]}});
        Repair::new(live.clone(), &desired, &desired, &["/spec/replicas"], &Fields::of(&live, vec!["us".into()], "v1"))
    }

    fn ports(repair: &Repair) -> Value {
        items(&repair.candidate()["spec"]["ports"]).iter().map(|port| port["port"].clone()).collect()
    }

    #[test]
    fn each_refusal_cuts_the_next_larger_subtree_and_spares_what_is_ignored() {
        let mut repair = repair();
        assert_eq!(ports(&repair), json!([81, 90, 80]));
        assert!(repair.widen(&["spec.ports[2].name".into()]));
        assert_eq!((ports(&repair), &repair.candidate()["spec"]["mode"]), (json!([80]), &json!("a")));
        assert!(repair.widen(&["spec.ports[0].name".into()]));
        assert_eq!(repair.candidate()["spec"], json!({"replicas": 3, "ports": [{"name": "http", "port": 80}]}));
        assert!(!repair.widen(&["spec.ports[0].name".into()]));
        assert!(repair.widen(&["spec.replicas".into()]));
    }

    #[test]
    fn a_refused_item_of_theirs_goes_alone_and_positions_count_from_what_is_left() {
        let mut repair = repair();
        repair.widen(&["spec.ports[0].port".into()]);
        assert_eq!((ports(&repair), repair.doubtful_cuts().len()), (json!([90, 80]), 0));
        repair.widen(&["spec.ports[0].port".into()]);
        assert_eq!((ports(&repair), repair.doubtful_cuts().len()), (json!([80]), 2));
    }

    #[test]
    fn any_text_is_taken_for_a_field() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = ["spec", "ports", "[", "]", ".", "0", "99999999999999999999", "é", "<nil>", ""];
        for _ in 0..500 {
            let field: String = (0..random.usize(..8)).map(|_| parts[random.usize(..parts.len())]).collect();
            let mut repair = repair();
            assert!(repair.widen(std::slice::from_ref(&field)), "{field}");
            assert!(items(&ports(&repair)).contains(&json!(80)), "{field}");
        }
    }
}

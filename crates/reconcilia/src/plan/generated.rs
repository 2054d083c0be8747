//! Where the generated values of a Secret come from: from what it has, or has had, and only otherwise from the author.

use anyhow::bail;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::desired::{Desired, FIRST_UID, ROTATED};
use crate::{json::map_at, ownership::GeneratedKeys};

/// What is known of one Secret.
pub(crate) struct Generation {
    /// Its states, the latest first.
    pub states: Vec<Value>,
    /// Whether the first of them is live.
    pub exists: bool,
    pub record: GeneratedKeys,
    /// The annotation of the primary that asks for a rotation, and its value.
    pub annotation: String,
    pub request: Option<String>,
    /// Whether it may have other owners, whose requests differ.
    pub is_shared: bool,
}

impl Generation {
    fn noted(&self, annotation: &str) -> Option<&str> {
        self.states.iter().find_map(|state| state["metadata"]["annotations"][annotation].as_str())
    }

    fn last_met(&self) -> Option<&str> {
        self.noted(ROTATED).or(self.record.request.as_deref())
    }

    fn rotates(&self) -> bool {
        // What a primary has asked for before it came to share the Secret is no request to the others.
        if self.is_shared && self.record.keys.is_empty() && self.states.iter().any(|state| state["data"].is_object()) {
            return false;
        }
        // A Secret that is put back from a backup may note an earlier request.
        self.request.is_some() && self.request.as_deref() != self.last_met() && self.request != self.record.request
    }

    fn kept(&self, keys: &[String]) -> Option<&Value> {
        self.states.iter().find(|state| keys.iter().all(|key| has(state, key))).filter(|_| !self.rotates())
    }

    /// Whether the values of `keys` are at hand, and are to stay.
    pub fn keeps(&self, keys: &[String]) -> bool {
        self.kept(keys).is_some()
    }

    /// Puts the values of `keys`, which belong together, into `desired`. `generate` is called if there have been none.
    pub fn fill(
        &self,
        desired: &mut Desired,
        keys: &[String],
        generate: impl FnOnce() -> anyhow::Result<Vec<Vec<u8>>>,
    ) -> anyhow::Result<()> {
        let has_had = |key: &String| self.record.keys.contains(key) || self.states.iter().any(|state| has(state, key));
        let values: Vec<Value> = match self.kept(keys) {
            Some(state) => keys.iter().map(|key| state["data"][key].clone()).collect(),
            None if !self.rotates() && keys.iter().any(has_had) => {
                let (secret, keys) = (&desired.key, keys.join(" and "));
                bail!(
                    "Secret {secret} has lost its generated {keys}; put that back, or give the annotation {} a new \
                     value to generate another",
                    self.annotation
                );
            }
            None => generate()?.into_iter().map(|bytes| json!(STANDARD.encode(bytes))).collect(),
        };
        let data = map_at(&mut desired.body, "data");
        keys.iter().zip(values).for_each(|(key, value)| data[key] = value);
        Ok(())
    }

    /// Notes which request the values are for, in the same write as the values. A Secret that is put back also notes the
    /// uid that it had, so that no workload takes it for a changed one.
    pub fn annotate(&self, desired: &mut Desired) {
        let last_uid = self.states.first().filter(|_| !self.exists).and_then(|last| last["metadata"]["uid"].as_str());
        let request = self.request.as_deref().filter(|_| !self.is_shared || self.rotates());
        let notes = [(ROTATED, request.or(self.last_met())), (FIRST_UID, self.noted(FIRST_UID).or(last_uid))];
        for (name, text) in notes.into_iter().filter(|(_, text)| text.is_some()) {
            map_at(map_at(&mut desired.body, "metadata"), "annotations")[name] = json!(text);
        }
    }
}

fn has(secret: &Value, key: &str) -> bool {
    secret["data"][key].is_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::object::Key;

    fn outcome(states: &[Value], recorded: &[&str], request: Option<&str>) -> Option<Value> {
        let record = GeneratedKeys { keys: recorded.iter().map(|&key| key.into()).collect(), request: None };
        let (annotation, request) = (String::new(), request.map(Into::into));
        let generation =
            Generation { states: states.to_vec(), exists: true, record, annotation, request, is_shared: false };
        let mut desired = Desired::nothing(Key::new("home", "s"));
        generation.fill(&mut desired, &["a".into(), "b".into()], || Ok(vec![b"new".to_vec(); 2])).ok()?;
        Some(desired.body["data"]["a"].take())
    }

    #[test]
    fn values_are_generated_only_if_there_have_been_none_or_someone_asks() {
        let (old, new) = (Some(json!("old")), Some(json!("bmV3")));
        let whole = json!({"metadata": {"annotations": {ROTATED: "1"}}, "data": {"a": "old", "b": "old"}});
        let (half, empty) = (json!({"data": {"b": "other"}}), json!({}));
        assert_eq!(outcome(&[], &[], None), new);
        assert_eq!(outcome(std::slice::from_ref(&empty), &["c"], None), new);
        for request in [None, Some("1")] {
            assert_eq!(outcome(std::slice::from_ref(&whole), &[], request), old);
            assert_eq!(outcome(&[half.clone(), whole.clone()], &["a", "b"], request), old);
        }
        assert_eq!(outcome(&[whole], &["a", "b"], Some("2")), new);
        assert_eq!(outcome(&[half], &[], None), None);
        assert_eq!(outcome(&[empty], &["a", "b"], None), None);
        assert_eq!(outcome(&[], &["a", "b"], None), None);
        assert_eq!(outcome(&[], &["a", "b"], Some("1")), new);
    }
}

//! An operator's objects for each choice of namespaces and sharding, with placeholders for the namespaces.
//!
//! RBAC follows from those choices, by rules that a template could only imitate. So each variant is worked out here,
//! and templates/operator.yaml picks one and puts the names in.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::operator::options::Options;

/// These stand for the release's namespace, and for each other one that is watched or is a target.
pub(in crate::operator) const HOME: &str = "placeholder-for-home";
const WATCHED: &str = "placeholder-for-watched";
const TARGET: &str = "placeholder-for-target";

#[derive(Default, Serialize)]
pub(super) struct Variants {
    /// Each once, since most are in many variants.
    objects: Vec<Value>,
    variants: BTreeMap<String, Variant>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Variant {
    /// Positions in `objects`.
    Objects(Vec<usize>),
    Refusal(String),
}

impl Variants {
    pub fn of(options: &Options, objects: impl Fn(&Options) -> anyhow::Result<Vec<Value>>) -> Self {
        let mut all = Self::default();
        for (watched, watch_namespaces) in choices(WATCHED) {
            for (targets, target_namespaces) in choices(TARGET) {
                for shard in [false, true] {
                    let (watch_namespaces, target_namespaces) = (watch_namespaces.clone(), target_namespaces.clone());
                    let variant =
                        match objects(&Options { watch_namespaces, target_namespaces, shard, ..options.clone() }) {
                            Ok(objects) => Variant::Objects(objects.into_iter().map(|it| all.position(it)).collect()),
                            Err(refusal) => Variant::Refusal(format!("{refusal:#}")),
                        };
                    all.variants.insert(format!("watched={watched} targets={targets} sharding={shard}"), variant);
                }
            }
        }
        all
    }

    fn position(&mut self, object: Value) -> usize {
        self.objects.iter().position(|known| *known == object).unwrap_or_else(|| {
            self.objects.push(object);
            self.objects.len() - 1
        })
    }
}

/// The operator's own namespace gets other objects than the rest do.
fn choices(other: &str) -> [(&'static str, Vec<String>); 4] {
    let (home, other) = (HOME.to_owned(), other.to_owned());
    [("all", vec![]), ("home", vec![home.clone()]), ("others", vec![other.clone()]), ("both", vec![home, other])]
}

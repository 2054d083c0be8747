//! The garbage collector and the namespace controller, of which only the outcomes are compared.

use std::collections::BTreeSet;

use fastrand::Rng;
use reconcilia_test::eventually;
use serde_json::{Value, json};
use simulator::server::{Address, Kind, collect};
use tokio::sync::Mutex;

use super::{
    calls::{Call, one_of},
    twins::{Side, Twins},
};

const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
const HOLD: &str = "example.com/hold";

/// ConfigMaps that own each other, in one namespace of both servers.
struct Graph {
    twins: Mutex<Twins>,
    namespace: String,
    story: String,
}

/// Makes a random graph, deletes some of it, and then its namespace.
pub async fn compare_collectors(mut twins: Twins, seed: u64) {
    let (rng, namespace) = (&mut Rng::with_seed(seed), format!("owners-{seed}"));
    twins.make_namespace(&namespace).await;
    let mut graph = Graph { twins: Mutex::new(twins), namespace, story: format!("seed {seed}\n") };
    let mut held = BTreeSet::new();
    for (position, name) in NAMES.into_iter().enumerate() {
        let owners = BTreeSet::from_iter((0..rng.usize(..3).min(position)).map(|_| NAMES[rng.usize(..position)]));
        // The real collector may end a deletion in the foreground before it has come to a dependent that does not block
        // it. If another finalizer keeps the owner, that dependent then stays by chance.
        let (blocks, is_held) = (rng.bool() || !owners.is_disjoint(&held), rng.u8(..4) == 0);
        held.extend(is_held.then_some(name));
        graph.make(name, &owners, blocks, is_held).await;
    }
    for _ in 0..4 {
        // Once the real collector has removed this, it has seen all that came before.
        graph.make("canary", &["nobody"].into(), false, false).await;
        graph.settle().await;
        let address = graph.at(one_of(rng, &NAMES[..5]));
        graph.delete(&address, one_of(rng, &["Background", "Foreground", "Orphan"])).await;
    }

    let (home, last) = (Address::new(Kind::Namespace, "", &graph.namespace), graph.at("last"));
    graph.make("last", &[].into(), false, true).await;
    graph.delete(&home, "Background").await;
    graph.both_answer(403, &last, &Call::create(&last, json!({}))).await;
    for address in NAMES.map(|name| graph.at(name)).iter().chain([&last]) {
        let release = Call::merge(address, json!({"metadata": {"finalizers": null}}));
        graph.twins.get_mut().ask(address, |_| release.clone()).await;
    }
    graph.both_answer(404, &home, &Call::get(&home)).await;
    graph.both_answer(404, &last, &Call::create(&last, json!({}))).await;
}

impl Graph {
    fn at(&self, name: &str) -> Address {
        Address::new(Kind::ConfigMap, &self.namespace, name)
    }

    async fn make(&mut self, name: &str, owners: &BTreeSet<&str>, blocks: bool, is_held: bool) {
        self.story += &format!("{name} is made for {owners:?}, blocks them: {blocks}, is held: {is_held}\n");
        let create = |side: &Side| {
            let reference = |owner: &&str| {
                let uid = side.states(&self.at(owner)).first().map_or(json!(owner), |it| it["metadata"]["uid"].clone());
                json!({"apiVersion": "v1", "kind": "ConfigMap", "name": owner, "uid": uid, "blockOwnerDeletion": blocks})
            };
            let metadata = json!({
                "labels": {"ours": ""},
                "ownerReferences": Vec::from_iter(owners.iter().map(reference)),
                "finalizers": Vec::from_iter(is_held.then_some(HOLD)),
            });
            Call::create(&self.at(name), json!({"metadata": metadata}))
        };
        self.twins.lock().await.ask(&self.at(name), create).await.unwrap();
    }

    async fn delete(&mut self, address: &Address, propagation: &str) {
        self.story += &format!("{address} is deleted: {propagation}\n");
        self.twins.get_mut().ask(address, |_| Call::delete(address, propagation)).await.unwrap();
        self.settle().await;
    }

    /// Lets the model's collectors finish, and waits until the real ones have come to the same.
    async fn settle(&self) {
        let agree = || async {
            let twins = &mut *self.twins.lock().await;
            while collect(&mut twins.server) {}
            twins.ask(&self.at(""), |_| Call::list(Kind::ConfigMap, &self.namespace, "labelSelector=ours")).await;
            let (real, model) = (fates(&twins.real.answer), fates(&twins.model.answer));
            anyhow::ensure!(real == model, "{} real: {real}\nmodel: {model}", self.story);
            Ok(true)
        };
        eventually("the collectors agree", agree).await.unwrap();
    }

    async fn both_answer(&self, code: u16, address: &Address, call: &Call) {
        let agree = || async {
            let twins = &mut *self.twins.lock().await;
            while collect(&mut twins.server) {}
            Ok(twins.ask(address, |_| call.clone()).await.unwrap().iter().all(|answer| answer[0] == code))
        };
        eventually(&format!("both answer {call:?} with {code}"), agree).await.unwrap();
    }
}

/// Each item's name, its finalizers, whether it is terminating, and its owners.
fn fates(list: &Value) -> Value {
    let fate = |metadata: &Value| {
        let owners = metadata["ownerReferences"].as_array().into_iter().flatten().map(|owner| &owner["name"]);
        let is_terminating = metadata["deletionTimestamp"].is_string();
        json!([metadata["name"], metadata["finalizers"], is_terminating, Vec::from_iter(owners)])
    };
    list["items"].as_array().unwrap().iter().map(|item| fate(&item["metadata"])).collect()
}

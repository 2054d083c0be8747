//! The simulator's API server, held against the real one. Both get the same seeded requests.

mod calls;
mod likeness;
mod twins;

use std::collections::BTreeSet;

use fastrand::Rng;
use reconcilia_test::Cluster;
use simulator::server::{self, Address, collect};

use self::{
    calls::{Call, KINDS, SELECTORS, one_of},
    twins::{Side, Twins},
};
use crate::support::*;

/// Seeds 0 to 3, or as many as `MODEL_SEEDS` says.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MODEL_SEEDS").map_or(4, |count| count.parse().unwrap())
}

/// The two tests share a control plane, whose controllers would act on what the first one writes.
#[tokio::test]
async fn the_model_answers_watches_and_collects_as_the_real_server_does() {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&simulator::crds()).await.unwrap();
    let client = cluster.client().await.unwrap();
    let (mut codes, mut events) = (BTreeSet::new(), BTreeSet::new());
    for seed in seeds() {
        let (twins, rng, namespace) =
            (&mut Twins::new(client.clone()), &mut Rng::with_seed(seed), &format!("requests-{seed}"));
        make_namespace(twins, namespace).await;
        for kind in KINDS {
            twins.mark(kind, namespace).await;
        }
        for _ in 0..30 {
            codes.extend(write_during_a_list(twins, rng, namespace).await);
        }
        for kind in KINDS {
            events.extend(compare_watches(twins, rng, kind, namespace).await);
        }
    }
    assert_eq!(Vec::from_iter(codes), [200, 201, 404, 409, 422]);
    assert_eq!(Vec::from_iter(events), ["ADDED", "DELETED", "MODIFIED"]);
    compare_bookmarks_and_expiry(&mut Twins::new(client.clone())).await;

    cluster.start_controllers().unwrap();
    for seed in seeds() {
        compare_collectors(&mut Twins::new(client.clone()), &mut Rng::with_seed(seed), &format!("owners-{seed}")).await;
    }
}

async fn make_namespace(twins: &mut Twins, name: &str) {
    let address = Address::new(server::Kind::Namespace, "", name);
    let [real, model] = twins.ask(&address, |_| Call::create(&address, json!({}))).await;
    assert_eq!([&real[0], &model[0]], [201, 201]);
}

/// Reads a list page by page, with random requests before each page. It returns the status codes of those.
async fn write_during_a_list(twins: &mut Twins, rng: &mut Rng, namespace: &str) -> Vec<u64> {
    let (kind, mut codes) = (one_of(rng, &KINDS), Vec::new());
    // The real server may end a selective list with an empty page.
    let query = if rng.bool() { "limit=1" } else { one_of(rng, &SELECTORS) };
    // A Job has labels by default.
    let query = if kind == server::Kind::Job { "limit=2" } else { query };
    loop {
        for _ in 0..8 {
            let address = Address::new(kind, namespace, one_of(rng, &["a", "a", "b", "c"]));
            let fork = rng.fork();
            let call = |side: &Side| calls::random(&mut fork.clone(), &address, side.states(&address));
            codes.push(twins.compare(&address, call).await);
        }
        let page = |side: &Side| {
            let resume = side.token.as_ref().map(|token| format!("&continue={token}"));
            Call::list(kind, namespace, &format!("{query}{}", resume.unwrap_or_default()))
        };
        twins.compare(&Address::new(kind, namespace, ""), page).await;
        for side in [&mut twins.real, &mut twins.model] {
            side.token = side.answer["metadata"]["continue"].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
        }
        if twins.real.token.is_none() {
            return codes;
        }
    }
}

/// Watches all that has happened since the mark, under each selector. It returns the events' types.
async fn compare_watches(twins: &mut Twins, rng: &mut Rng, kind: server::Kind, namespace: &str) -> Vec<String> {
    // Each selector sees one of these, and its watch ends there.
    for (name, labels) in [("last-1", json!({"x": "1", "y": "1"})), ("last-2", json!({"z": "1"}))] {
        let (address, mut body) = (Address::new(kind, namespace, name), calls::content(rng, kind, false));
        body["metadata"] = json!({"labels": labels});
        twins.compare(&address, |_| Call::create(&address, body.clone())).await;
    }
    let is_last = |event: &Value| event["object"]["metadata"]["name"].as_str().unwrap().starts_with("last");
    let mut events = Vec::new();
    for selector in SELECTORS.iter().filter(|selector| !selector.starts_with("field")) {
        let is_for_metadata = rng.bool();
        let watch = |side: &Side| {
            let call =
                Call::list(kind, namespace, &format!("watch=true&resourceVersion={}&{selector}", side.marks[&kind]));
            if is_for_metadata { call.for_metadata() } else { call }
        };
        events.extend(twins.compare_watches(watch, is_last).await);
    }
    events
}

async fn compare_bookmarks_and_expiry(twins: &mut Twins) {
    let kind = server::Kind::Shard;
    let watch = |query: &str| Call::list(kind, "default", &format!("watch=true&{query}"));
    let events = twins.compare_watches(|_| watch("resourceVersion=1"), |_| true).await;
    assert_eq!(events, ["ERROR"]);

    twins.mark(kind, "default").await;
    let from: u64 = twins.real.marks[&kind].parse().unwrap();
    let call = watch(&format!("resourceVersion={from}&allowWatchBookmarks=true&timeoutSeconds=4"));
    let bookmark = loop {
        // The real server sends one shortly before the watch ends, if it gets round to it.
        if let Some(event) = twins.watch_real(&call, |_| true).await.pop() {
            break event;
        }
    };
    let version = bookmark["object"]["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap();
    assert!(version >= from);
    assert_eq!(serde_json::from_str::<Value>(&Twins::query(&call).bookmark(version)).unwrap(), bookmark);
}

/// What the collectors decide of each ConfigMap: its finalizers, whether it is terminating, and its owners.
fn fates(list: &Value) -> Value {
    let fate = |metadata: &Value| {
        let owners = metadata["ownerReferences"].as_array().into_iter().flatten().map(|owner| owner["name"].clone());
        json!([
            metadata["name"],
            metadata["finalizers"],
            metadata["deletionTimestamp"].is_string(),
            Vec::from_iter(owners)
        ])
    };
    list["items"].as_array().unwrap().iter().map(|item| fate(&item["metadata"])).collect()
}

/// Lets the model's collectors finish, and waits until the real ones have come to the same.
async fn settle(twins: &mut Twins, namespace: &str, story: &str) {
    let kind = server::Kind::ConfigMap;
    while collect(&mut twins.server) {}
    let twins = tokio::sync::Mutex::new(twins);
    let agree = || async {
        let twins = &mut **twins.lock().await;
        twins.ask(&Address::new(kind, namespace, ""), |_| Call::list(kind, namespace, "labelSelector=ours")).await;
        let (real, model) = (fates(&twins.real.answer), fates(&twins.model.answer));
        anyhow::ensure!(real == model, "{story}\n real: {real}\nmodel: {model}");
        Ok(true)
    };
    reconcilia_test::eventually("the collectors agree", agree).await.unwrap();
}

/// Makes a random graph of owners, deletes some of it, and then its namespace.
async fn compare_collectors(twins: &mut Twins, rng: &mut Rng, namespace: &str) {
    let at = |name: &str| Address::new(server::Kind::ConfigMap, namespace, name);
    let reference =
        |name: &str, uid: &Value| json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid});
    make_namespace(twins, namespace).await;
    let (names, mut story) = (["a", "b", "c", "d", "e", "f", "g", "h"], String::new());
    for (position, name) in names.into_iter().enumerate() {
        let owners = BTreeSet::from_iter((0..rng.usize(..3).min(position)).map(|_| names[rng.usize(..position)]));
        let (blocks, is_held) = (rng.bool(), rng.u8(..4) == 0);
        story += &format!("{name} of {owners:?}, blocks: {blocks}, held: {is_held}\n");
        let create = |side: &Side| {
            let mut references =
                Vec::from_iter(owners.iter().map(|it| reference(it, &side.states(&at(it))[0]["metadata"]["uid"])));
            references.iter_mut().for_each(|reference| reference["blockOwnerDeletion"] = json!(blocks));
            let finalizers = Vec::from_iter(is_held.then_some("example.com/hold"));
            let metadata = json!({"labels": {"ours": ""}, "ownerReferences": references, "finalizers": finalizers});
            Call::create(&at(name), json!({"metadata": metadata}))
        };
        twins.ask(&at(name), create).await;
    }
    for round in 0..4 {
        // The real collector has seen all that came before an object that it has removed.
        let canary = at(&format!("canary-{round}"));
        let metadata = json!({"labels": {"ours": ""}, "ownerReferences": [reference("nobody", &json!("nobody"))]});
        twins.ask(&canary, |_| Call::create(&canary, json!({"metadata": metadata}))).await;
        settle(twins, namespace, &story).await;
        let (name, propagation) = (one_of(rng, &names[..5]), one_of(rng, &["Background", "Foreground", "Orphan"]));
        story += &format!("{name} is deleted: {propagation}\n");
        twins.ask(&at(name), |_| Call::delete(&at(name), propagation)).await;
        settle(twins, namespace, &story).await;
    }

    let home = Address::new(server::Kind::Namespace, "", namespace);
    twins
        .ask(&at("last"), |_| Call::create(&at("last"), json!({"metadata": {"finalizers": ["example.com/hold"]}})))
        .await;
    twins.ask(&home, |_| Call::delete(&home, "Background")).await;
    story += "the namespace is deleted\n";
    settle(twins, namespace, &story).await;
    let twins = tokio::sync::Mutex::new(twins);
    let gives = async |code: u16, address: &Address, call: Call| {
        let is_alike = || async {
            let twins = &mut **twins.lock().await;
            while collect(&mut twins.server) {}
            Ok(twins.ask(address, |_| call.clone()).await.iter().all(|answer| answer[0] == code))
        };
        reconcilia_test::eventually(&format!("both answer {call:?} with {code}"), is_alike).await.unwrap();
    };
    gives(403, &at("last"), Call::create(&at("last"), json!({}))).await;
    for name in names.into_iter().chain(["last"]) {
        let release = Call::merge(&at(name), json!({"metadata": {"finalizers": null}}));
        twins.lock().await.ask(&at(name), |_| release.clone()).await;
    }
    gives(404, &home, Call::get(&home)).await;
    gives(404, &at("last"), Call::create(&at("last"), json!({}))).await;
}

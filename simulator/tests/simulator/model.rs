//! The simulator's API server, held against the real one. Both get the same seeded requests.

mod calls;
mod collectors;
mod likeness;
mod twins;

use std::collections::BTreeSet;

use fastrand::Rng;
use reconcilia_test::Cluster;
use serde_json::{Value, json};
use simulator::server::{Address, Kind};

use self::{
    calls::{Call, KINDS, SELECTORS, one_of},
    collectors::compare_collectors,
    twins::{Side, Twins},
};

/// Seeds 0 to 3, or as many as `MODEL_SEEDS` says.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("MODEL_SEEDS").map_or(4, |count| count.parse().unwrap())
}

#[tokio::test]
async fn the_model_answers_watches_and_collects_as_the_real_server_does() {
    let cluster = Cluster::start(&[]).await.unwrap();
    cluster.install(&simulator::crds()).await.unwrap();
    let client = cluster.client().await.unwrap();
    let twins = || Twins::new(client.clone());
    let seeded = async {
        let mut outcomes = BTreeSet::new();
        for seed in seeds() {
            outcomes.extend(compare_requests(&mut twins(), seed).await);
        }
        assert_eq!(Vec::from_iter(outcomes), ["200", "201", "404", "409", "422", "ADDED", "DELETED", "MODIFIED"]);
        // They would have acted on what those requests wrote.
        cluster.start_controllers().unwrap();
        for seed in seeds() {
            compare_collectors(twins(), seed).await;
        }
    };
    tokio::join!(seeded, compare_bookmarks_and_expiry(twins()));
}

/// Returns the status codes and the types of event that have come up.
async fn compare_requests(twins: &mut Twins, seed: u64) -> Vec<String> {
    let (rng, namespace, mut outcomes) = (&mut Rng::with_seed(seed), &format!("requests-{seed}"), Vec::new());
    twins.make_namespace(namespace).await;
    for kind in KINDS {
        twins.mark(kind, namespace).await;
    }
    for _ in 0..30 {
        outcomes.extend(write_during_a_list(twins, rng, namespace).await.iter().map(u64::to_string));
    }
    for kind in KINDS {
        outcomes.extend(compare_watches(twins, rng, kind, namespace).await);
    }
    outcomes
}

/// Reads a list page by page, with random requests before each page. It returns the status codes of those.
async fn write_during_a_list(twins: &mut Twins, rng: &mut Rng, namespace: &str) -> Vec<u64> {
    let (kind, mut codes) = (one_of(rng, &KINDS), Vec::new());
    // The real server may end a selective list with an empty page.
    let query = if rng.bool() { "limit=1" } else { one_of(rng, &SELECTORS) };
    loop {
        for _ in 0..8 {
            let address = Address::new(kind, namespace, one_of(rng, &["a", "a", "b", "c"]));
            let fork = rng.fork();
            let call = |side: &Side| calls::random(&mut fork.clone(), &address, side.states(&address));
            codes.extend(twins.compare(&address, call).await);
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
async fn compare_watches(twins: &mut Twins, rng: &mut Rng, kind: Kind, namespace: &str) -> Vec<String> {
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
            let call = Call::list(
                kind,
                namespace,
                &format!("watch=true&timeoutSeconds=60&resourceVersion={}&{selector}", side.marks[&kind]),
            );
            if is_for_metadata { call.for_metadata() } else { call }
        };
        events.extend(twins.compare_watches(watch, is_last).await);
    }
    events
}

/// The real server sends a bookmark about once a minute.
async fn compare_bookmarks_and_expiry(mut twins: Twins) {
    let kind = Kind::Shard;
    let watch = |query: &str| Call::list(kind, "default", &format!("watch=true&timeoutSeconds=300&{query}"));
    twins.mark(kind, "default").await;
    assert_eq!(twins.compare_watches(|_| watch("resourceVersion=1"), |_| true).await, ["ERROR"]);

    let elsewhere = Address::new(kind, "elsewhere", "a");
    twins.make_namespace("elsewhere").await;
    twins.compare(&elsewhere, |_| Call::create(&elsewhere, json!({"spec": {"revision": 0}}))).await;
    let call = watch(&format!("resourceVersion={}&allowWatchBookmarks=true", twins.real.marks[&kind]));
    let bookmark = twins.watch_real(&call, |_| true).await.pop().unwrap();
    let version = |object: &Value| object["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap();
    assert!(version(&bookmark["object"]) >= version(&twins.real.answer), "it skips the other namespace's write");
    let of_model = Twins::query(&call).bookmark(version(&bookmark["object"]));
    assert_eq!(serde_json::from_str::<Value>(&of_model).unwrap(), bookmark);
}

//! The checker, on the examples and on operators that deserve to fail it.

use futures::StreamExt;
use kube::Api;
use kube_runtime::{WatchStreamExt, watcher};
use reconcilia_test::{Checker, Scenario, Stage, Subject};

use crate::support::*;

macro_rules! loose_kind {
    ($spec:ident, $kind:literal) => {
        #[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
        #[kube(group = "examples.reconcilia.dev", version = "v1", kind = $kind, namespaced, schema = "disabled")]
        pub struct $spec(Value);
    };
}
loose_kind!(MirrorSpec, "Mirror");
loose_kind!(WebPageSpec, "WebPage");
loose_kind!(SchemaSpec, "Schema");

pub fn schema(spec: Value) -> Schema {
    Schema::new("s", SchemaSpec(spec))
}

fn targets(stage: &Stage, numbers: &[usize]) -> Vec<String> {
    numbers.iter().map(|&number| stage.namespace(number)).collect()
}

fn mirror_scenario() -> Scenario {
    let mirror = |spec| Mirror::new("m", MirrorSpec(spec));
    Scenario::of::<Mirror>()
        .namespaces(4)
        .stranger(|stage| map_in(&stage.namespace(3), "m"))
        .apply(move |stage| mirror(json!({"targets": targets(stage, &[0, 1]), "data": {"a": "1", "b": "2"}})))
        .apply(move |stage| mirror(json!({"targets": targets(stage, &[1, 2]), "data": {"a": "3"}})))
}

pub async fn assert_survives_every_write(checker: Checker<'_>) {
    let summary = checker.every_write().await.unwrap();
    assert!(summary.writes >= 5 && summary.crashes >= summary.writes * 2, "{summary:?}");
}

#[tokio::test]
async fn mirror_survives_a_kill_at_every_write() {
    assert_survives_every_write(Checker::new(
        cluster().await,
        Subject::program(example("mirror"), &["run"]),
        mirror_scenario(),
    ))
    .await;
}

#[tokio::test]
async fn mirror_survives_a_minute_of_random_faults() {
    let checker = Checker::new(cluster().await, Subject::program(example("mirror"), &["run"]), mirror_scenario());
    let summary = checker.parallel(3).random(Duration::from_secs(60)).await.unwrap();
    assert!(summary.replays >= 3, "{summary:?}");
}

#[tokio::test]
async fn webpage_survives_a_kill_at_every_write() {
    // With no replicas, the real Deployment controller reports a Deployment as ready without any kubelet.
    let page = |html: &str, exposed: bool| {
        WebPage::new("p", WebPageSpec(json!({"html": html, "exposed": exposed, "replicas": 0})))
    };
    let scenario = Scenario::of::<WebPage>().apply(move |_| page("one", true)).apply(move |_| page("one", false));
    assert_survives_every_write(Checker::new(
        cluster().await,
        Subject::program(example("webpage"), &["run"]),
        scenario,
    ))
    .await;
}

/// Copies on arrival and deletes on departure, with no finalizer: right until it misses an event.
async fn leaky(client: kube::Client, stage: Stage, is_careless: bool) {
    let (maps, widgets) = (
        Api::<ConfigMap>::namespaced(client.clone(), &stage.namespace(1)),
        Obj::new(&client, WIDGET, &stage.namespace(0), "").api,
    );
    let mut events = watcher(widgets, watcher::Config::default()).default_backoff().boxed();
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Apply(_) | watcher::Event::InitApply(_)) => {
                drop(maps.create(&Default::default(), &map_in(&stage.namespace(1), "w")).await)
            }
            Ok(watcher::Event::Delete(_)) => {
                for name in [is_careless.then_some("theirs"), Some("w")].into_iter().flatten() {
                    let _ = maps.delete(name, &Default::default()).await;
                }
            }
            _ => {}
        }
    }
}

async fn verdict_on(subject: Subject) -> String {
    let scenario = Scenario::of::<Widget>().namespaces(2).stranger(|stage| map_in(&stage.namespace(1), "theirs"));
    let scenario = scenario.apply(|_| Widget::new("w", WidgetSpec::default())).settled_when(|_| true);
    let checker = Checker::new(cluster().await, subject, scenario).patience(Duration::from_secs(15));
    format!("{:#}", checker.every_write().await.unwrap_err())
}

#[tokio::test]
async fn the_checker_catches_a_leak_and_gives_its_seed() {
    let verdict = verdict_on(Subject::task(|client, stage| leaky(client, stage, false))).await;
    assert_has(&verdict, &["RECONCILIA_TEST_SEED=", "an orphan is left: /api/v1/namespaces/*-1/configmaps/w"]);
}

#[tokio::test]
async fn the_checker_catches_a_touched_stranger() {
    assert_has(
        &verdict_on(Subject::task(|client, stage| leaky(client, stage, true))).await,
        &["a stranger was touched"],
    );
}

#[tokio::test]
async fn the_checker_catches_a_stuck_finalizer_and_needless_writes() {
    let stuck = || {
        operator(Script::<Widget>::new(&Journal::default()).flow(|flow| {
            _ = flow.many("copies", copies).deleted_when(async |_: &Script, _: &Widget, _: &Cx| Ok(false))
        }))
    };
    let restless = || {
        operator(Script::<Widget>::new(&Journal::default()).pass(|_, _, _| {
            Box::pin(async { Ok(Outcome::done().replace_status(WidgetStatus { note: fastrand::u64(..).to_string() })) })
        }))
    };
    let (stuck, restless) = tokio::join!(verdict_on(Subject::operator(stuck)), verdict_on(Subject::operator(restless)));
    assert_has(&stuck, &["a finalizer is stuck on w"]);
    assert_has(&restless, &["a restart leads to a further write"]);
}

//! Random changes to what is desired, and random hand edits, each compared with a fresh create.
//!
//! `SEEDS=FROM..TO` runs other seeds.

use fastrand::Rng;

use crate::support::*;

const STEPS: usize = 12;

/// A field, and the values that it can have. `null` leaves it out.
struct Choice {
    pointer: String,
    values: Vec<Value>,
    is_immutable: bool,
}

fn choice(pointer: &str, values: Value) -> Choice {
    Choice { pointer: pointer.into(), values: values.as_array().unwrap().clone(), is_immutable: false }
}

fn immutable(choice: Choice) -> Choice {
    Choice { is_immutable: true, ..choice }
}

fn pod_choices() -> Vec<Choice> {
    let (pod, at) = ("/spec/template/spec", |field: &str| format!("{CONTAINER}/{field}"));
    let plain = |name: &str, value: &str| json!({"name": name, "value": value});
    let sourced = json!({"name": "A", "valueFrom": {"configMapKeyRef": {"name": "m", "key": "k"}}});
    let step = |name: &str| json!({"name": name, "image": "localhost/none"});
    let port = |name: &str, number: u16| json!({"name": name, "containerPort": number});
    let (a, b) = (plain("A", "1"), plain("B", "2"));
    vec![
        choice(&at("image"), json!(["localhost/one:1", "localhost/one:2"])),
        choice(&at("args"), json!([null, ["a"], ["b", "a"]])),
        choice(&at("env"), json!([null, [a, b], [b, a], [sourced, b], [plain("A", "")], [a, b, plain("A", "3")]])),
        choice(&at("ports"), json!([null, [port("web", 80)], [port("web", 81), port("more", 90)]])),
        choice(
            &at("livenessProbe"),
            json!([null, {"httpGet": {"port": 80}}, {"tcpSocket": {"port": 80}}, {"exec": {"command": ["true"]}}]),
        ),
        choice(&at("resources"), json!([null, {"limits": {"cpu": "1"}}, {"requests": {"cpu": "2000m"}}])),
        choice(&format!("{pod}/initContainers"), json!([null, [step("x"), step("y")], [step("y"), step("x")]])),
        choice(
            &format!("{pod}/volumes"),
            json!([null, [{"name": "v", "emptyDir": {}}], [{"name": "v", "secret": {"secretName": "s"}}]]),
        ),
        choice(&format!("{pod}/serviceAccountName"), json!([null, "one", "two"])),
        choice(&format!("{pod}/nodeSelector"), json!([null, {"a": "1"}, {"b": "2"}])),
    ]
}

/// An object of the kind, and its choices.
fn model(kind: Type) -> (Value, Vec<Choice>) {
    let rolling = |detail: Value| json!({"type": "RollingUpdate", "rollingUpdate": detail});
    let mut choices = vec![choice("/metadata/labels", json!([null, {"a": "1"}, {"b": "2"}]))];
    let idle = |kind| with(pods(kind, json!({})), "/spec/replicas", json!(0));
    let base = match kind {
        DEPLOYMENT => {
            choices.extend(pod_choices());
            choices
                .push(choice("/spec/strategy", json!([null, {"type": "Recreate"}, rolling(json!({"maxSurge": 2}))])));
            idle(kind)
        }
        STATEFUL_SET => {
            choices.extend(pod_choices());
            choices.push(choice(
                "/spec/updateStrategy",
                json!([null, {"type": "OnDelete"}, rolling(json!({"partition": 1}))]),
            ));
            choices.push(immutable(choice("/spec/serviceName", json!(["one", "two"]))));
            idle(kind)
        }
        SERVICE => {
            let port = |name: &str, number: u16| json!({"name": name, "port": number});
            choices.push(choice(
                "/spec/ports",
                json!([
                    [port("a", 80)],
                    [port("a", 81)],
                    [port("b", 90), port("a", 80)],
                    [port("a", 80), port("b", 90)]
                ]),
            ));
            choices.push(choice("/spec/type", json!([null, "ClusterIP", "NodePort", "LoadBalancer"])));
            choices.push(choice("/spec/sessionAffinity", json!([null, "None", "ClientIP"])));
            choices.push(choice("/spec/selector", json!([{"app": "a"}, {"tier": "b"}])));
            choices.push(immutable(choice("/spec/clusterIP", json!([null, "None"]))));
            service(json!({}))
        }
        _ => {
            choices.extend(pod_choices().into_iter().map(immutable));
            choices.push(choice("/spec/activeDeadlineSeconds", json!([null, 1000, 2000])));
            choices.push(choice("/spec/backoffLimit", json!([null, 0, 3])));
            with(job("localhost/none"), "/spec/suspend", json!(true))
        }
    };
    (base, choices)
}

/// Whether `live` is like `fresh` wherever `desired` sets something. Others may have added items to a list.
fn agrees(desired: &Value, live: &Value, fresh: &Value) -> bool {
    match desired {
        Value::Object(fields) => fields.iter().all(|(name, it)| it.is_null() || agrees(it, &live[name], &fresh[name])),
        Value::Array(items) if items[0].is_object() => {
            let mut live = live.as_array().into_iter().flatten();
            items.iter().enumerate().all(|(position, item)| live.any(|live| agrees(item, live, &fresh[position])))
        }
        _ => live == fresh,
    }
}

/// A value without what the server allocates.
fn comparable(object: &Value, pointer: &str) -> Value {
    let mut value = object.pointer(pointer).cloned().unwrap_or_default();
    match (pointer, &mut value) {
        ("/spec/clusterIP", _) => return json!(value == "None"),
        ("/metadata/labels", labels) => return json!([labels["a"], labels["b"]]),
        (_, Value::Array(items)) => {
            items.iter_mut().filter_map(Value::as_object_mut).for_each(|it| drop(it.remove("nodePort")))
        }
        _ => {}
    }
    value
}

async fn play(kind: Type, seed: u64) {
    let (t, mut random) = (World::new().await, Rng::with_seed(seed));
    let _operator = t.keeping(move |flow| _ = keep_ready(flow, kind).recreate_if_immutable()).await;
    let ((mut desired, choices), live) = (model(kind), t.here(kind, "it"));
    let dry = kube::api::PostParams { dry_run: true, field_manager: None };
    let create = async |desired: &Value| {
        let body = serde_json::from_value(with(desired.clone(), "/apiVersion", json!(kind.0))).unwrap();
        t.at(kind, &t.away, "it").api.create(&dry, &body).await.ok().map(|fresh| json!(fresh))
    };
    t.have(std::slice::from_ref(&desired)).await;
    // The fields that nobody else has touched in this object must be exactly as in a fresh one.
    let mut edited = Vec::new();
    for step in 0..STEPS {
        let (before, was_desired) = (live.get().await, desired.clone());
        let mut pick = || {
            let choice = random.choice(&choices).unwrap();
            (choice, random.choice(&choice.values).unwrap().clone())
        };
        let picks = [pick(), pick(), pick()];
        let changed = |object: &Value| {
            picks.iter().fold(object.clone(), |object, (choice, value)| with(object, &choice.pointer, value.clone()))
        };
        if step % 2 == 0 && create(&changed(&desired)).await.is_some() {
            desired = changed(&desired);
            t.want(std::slice::from_ref(&desired)).await;
        } else {
            // The server refuses some edits, as it would a person's.
            let body = serde_json::from_value(changed(&live.get().await)).unwrap();
            if live.api.replace("it", &Default::default(), &body).await.is_ok() {
                edited.extend(picks.iter().map(|(choice, _)| &choice.pointer));
            }
        }
        let picked = Vec::from_iter(picks.iter().map(|(choice, value)| format!("{} = {value}", choice.pointer)));
        println!("{} seed {seed}, step {step}: {picked:?}", kind.1);

        let fresh = with(create(&desired).await.unwrap(), "/metadata/namespace", json!(t.home));
        live.until(&format!("as in {fresh:#}"), |live| agrees(&desired, live, &fresh)).await;
        t.here(WIDGET, "w").ready().await;
        t.assert_quiet(kind).await;
        let after = live.get().await;
        if uid(&after) != uid(&before) {
            let is_cause =
                |it: &Choice| it.is_immutable && desired.pointer(&it.pointer) != was_desired.pointer(&it.pointer);
            assert!(choices.iter().any(is_cause), "it was made again without need");
            edited.clear();
        }
        for Choice { pointer, .. } in choices.iter().filter(|choice| !edited.contains(&&choice.pointer)) {
            assert_eq!(comparable(&after, pointer), comparable(&fresh, pointer), "{pointer}");
        }
    }
}

async fn play_seeds(kind: Type) {
    let seeds = std::env::var("SEEDS").unwrap_or("0..3".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        play(kind, seed).await;
    }
}

#[tokio::test]
async fn a_deployment_converges() {
    play_seeds(DEPLOYMENT).await;
}

#[tokio::test]
async fn a_stateful_set_converges() {
    play_seeds(STATEFUL_SET).await;
}

#[tokio::test]
async fn a_service_converges() {
    play_seeds(SERVICE).await;
}

#[tokio::test]
async fn a_job_converges() {
    play_seeds(JOB).await;
}

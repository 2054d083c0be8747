//! Requests, and how a seed makes them up.

use fastrand::Rng;
use http::{Method, header};
use serde_json::{Value, json};
use simulator::server::{Address, Kind};

pub const KINDS: [Kind; 5] = [Kind::ConfigMap, Kind::Secret, Kind::Shard, Kind::Job, Kind::Lease];
pub const SELECTORS: [&str; 7] = [
    "",
    "labelSelector=x",
    "labelSelector=!x",
    "labelSelector=x%3D1",
    "labelSelector=x!%3D1",
    "labelSelector=x%3D1,y",
    "fieldSelector=metadata.name%3Da",
];

const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";

#[derive(Debug, Clone)]
pub struct Call {
    method: Method,
    url: String,
    content_type: &'static str,
    accept: &'static str,
    body: Value,
}

impl Call {
    fn new(method: Method, url: String, content_type: &'static str, body: Value) -> Self {
        Self { method, url, content_type, accept: JSON, body }
    }

    pub fn get(address: &Address) -> Self {
        Self::new(Method::GET, address.path(), JSON, Value::Null)
    }

    pub fn list(kind: Kind, namespace: &str, query: &str) -> Self {
        let url = format!("{}?{query}", Address::new(kind, namespace, "").path());
        Self::new(Method::GET, url, JSON, Value::Null)
    }

    pub fn create(address: &Address, mut body: Value) -> Self {
        name(&mut body, address);
        let collection = Address::new(address.kind, &address.namespace, "");
        Self::new(Method::POST, format!("{}?fieldManager=maker", collection.path()), JSON, body)
    }

    pub fn merge(address: &Address, patch: Value) -> Self {
        Self::new(Method::PATCH, format!("{}?fieldManager=maker", address.path()), MERGE, patch)
    }

    pub fn delete(address: &Address, propagation: &str) -> Self {
        Self::new(Method::DELETE, address.path(), JSON, json!({"propagationPolicy": propagation}))
    }

    /// The same watch, for metadata only.
    pub fn for_metadata(self) -> Self {
        Self { accept: "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", ..self }
    }

    pub fn request(&self) -> http::Request<Vec<u8>> {
        let body = if self.body.is_null() { Vec::new() } else { self.body.to_string().into_bytes() };
        let head = http::Request::builder().method(&self.method).uri(&self.url);
        head.header(header::CONTENT_TYPE, self.content_type).header(header::ACCEPT, self.accept).body(body).unwrap()
    }
}

pub fn one_of<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

pub fn api_version(kind: Kind) -> &'static str {
    match kind {
        Kind::Job => "batch/v1",
        Kind::Lease => "coordination.k8s.io/v1",
        Kind::Shard => "simulator.reconcilia.dev/v1",
        _ => "v1",
    }
}

fn name(object: &mut Value, address: &Address) {
    object["apiVersion"] = json!(api_version(address.kind));
    object["kind"] = json!(format!("{:?}", address.kind));
    object["metadata"]["name"] = json!(address.name);
}

/// A map with some of two keys. In a patch, some are null.
fn map(rng: &mut Rng, values: &[Value]) -> Value {
    let entries = ["x", "y"].map(|key| rng.bool().then(|| (key, values[rng.usize(..values.len())].clone())));
    entries.into_iter().flatten().collect()
}

fn some_of(rng: &mut Rng, items: [Value; 2]) -> Value {
    items.into_iter().filter(|_| rng.u8(..3) == 0).collect()
}

/// An object, or with `has_nulls` a patch.
pub fn content(rng: &mut Rng, kind: Kind, has_nulls: bool) -> Value {
    let values = |first: &str, second: &str| {
        Vec::from_iter([json!(first), json!(second)].into_iter().chain(has_nulls.then_some(Value::Null)))
    };
    let mut object = match kind {
        // The values are base64.
        Kind::ConfigMap | Kind::Secret => {
            let mut data = map(rng, &values("b25l", "dHdv"));
            data["z"] = json!("b25l");
            json!({"data": data})
        }
        Kind::Shard => json!({"spec": {"revision": rng.u8(..2)}}),
        Kind::Lease => json!({"spec": {"holderIdentity": one_of(rng, &["one", "two"])}}),
        _ => {
            let container = json!({"name": "work", "image": one_of(rng, &["one", "one", "one", "two"])});
            json!({"spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}}})
        }
    };
    let owner = |uid: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "name": uid, "uid": uid});
    let metadata = [
        ("labels", map(rng, &values("1", "2"))),
        ("annotations", map(rng, &values("1", "2"))),
        ("finalizers", some_of(rng, [json!("example.com/one"), json!("example.com/two")])),
        ("ownerReferences", some_of(rng, [owner("one"), owner("two")])),
    ];
    object["metadata"] = metadata.into_iter().filter(|_| rng.bool()).collect();
    // A Job without labels gets those of its Pods.
    if kind == Kind::Job {
        object["metadata"]["labels"]["z"] = json!("1");
    }
    object
}

/// A request about `address`. Its preconditions come from the states that its server has shown of that, oldest first.
pub fn random(rng: &mut Rng, address: &Address, states: &[Value]) -> Call {
    let age = one_of(rng, &[1, 1, 1, 1, 2, 5]);
    let known = states.get(states.len().saturating_sub(age)).cloned().unwrap_or_default();
    let fields = ["uid", "resourceVersion"].into_iter().filter(|_| rng.u8(..3) == 0 && !known.is_null());
    let preconditions: Value = fields.map(|field| (field, known["metadata"][field].clone())).collect();
    let guarded = |mut body: Value| {
        preconditions.as_object().unwrap().iter().for_each(|(field, value)| body["metadata"][field] = value.clone());
        body
    };
    let (kind, path, is_dry_run) = (address.kind, address.path(), rng.u8(..8) == 0);
    let query = format!("fieldManager={}{}", one_of(rng, &["one", "two"]), if is_dry_run { "&dryRun=All" } else { "" });
    let (url, status_url) = (format!("{path}?{query}"), format!("{path}/status?{query}"));
    let status = json!({"serving": rng.u8(..3)});
    match rng.u8(..16) {
        0..3 => {
            let create = Call::create(address, content(rng, kind, false));
            Call { url: create.url.replace("fieldManager=maker", &query), ..create }
        }
        3..7 => {
            let mut body = guarded(content(rng, kind, false));
            body["metadata"].as_object_mut().unwrap().retain(|_, value| *value != json!({}) && *value != json!([]));
            name(&mut body, address);
            Call::new(Method::PATCH, format!("{url}&force=true"), "application/apply-patch+yaml", body)
        }
        7..9 => Call::new(Method::PATCH, url, MERGE, guarded(content(rng, kind, true))),
        9 => Call::new(Method::PATCH, url, MERGE, guarded(json!({"metadata": {"finalizers": []}}))),
        10 if !matches!(kind, Kind::Job | Kind::Lease) => {
            let mut body = guarded(content(rng, kind, false));
            name(&mut body, address);
            Call::new(Method::PUT, url, JSON, body)
        }
        11 if kind == Kind::Shard => Call::new(Method::PATCH, status_url, MERGE, guarded(json!({"status": status}))),
        12 if kind == Kind::Shard && !known.is_null() => {
            let version = &known["metadata"]["resourceVersion"];
            let patch = json!([
                {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
                {"op": one_of(rng, &["add", "add", "remove"]), "path": "/status", "value": status},
            ]);
            Call::new(Method::PATCH, status_url, "application/json-patch+json", patch)
        }
        13..15 => {
            let options = json!({
                "propagationPolicy": one_of(rng, &["Background", "Background", "Background", "Foreground", "Orphan"]),
                "preconditions": preconditions,
                "dryRun": is_dry_run.then_some(["All"]),
            });
            Call::new(Method::DELETE, path, JSON, options)
        }
        _ => Call::get(address),
    }
}

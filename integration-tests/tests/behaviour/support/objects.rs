//! Objects as JSON, read and written as an administrator.

use std::collections::BTreeSet;

use kube::{
    Api,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams},
};

use super::*;

/// An API version, a kind and its plural.
pub type Type = (&'static str, &'static str, &'static str);

pub const CLAIM: Type = ("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
pub const CONFIG_MAP: Type = ("v1", "ConfigMap", "configmaps");
pub const CRD: Type = ("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
pub const DEPLOYMENT: Type = ("apps/v1", "Deployment", "deployments");
pub const EVENT: Type = ("v1", "Event", "events");
pub const JOB: Type = ("batch/v1", "Job", "jobs");
pub const LEASE: Type = ("coordination.k8s.io/v1", "Lease", "leases");
pub const MIRROR: Type = ("examples.reconcilia.dev/v1", "Mirror", "mirrors");
pub const NAMESPACE: Type = ("v1", "Namespace", "namespaces");
pub const POD: Type = ("v1", "Pod", "pods");
pub const SECRET: Type = ("v1", "Secret", "secrets");
pub const SERVICE: Type = ("v1", "Service", "services");
pub const STATEFUL_SET: Type = ("apps/v1", "StatefulSet", "statefulsets");
pub const WEB_PAGE: Type = ("examples.reconcilia.dev/v1", "WebPage", "webpages");
pub const WIDGET: Type = ("tests.reconcilia.dev/v1", "Widget", "widgets");

pub const TYPES: &[Type] = &[
    CLAIM,
    CONFIG_MAP,
    CRD,
    DEPLOYMENT,
    EVENT,
    GIZMO,
    JOB,
    LEASE,
    MIRROR,
    NAMESPACE,
    POD,
    SECRET,
    SERVICE,
    STATEFUL_SET,
    WEB_PAGE,
    WIDGET,
];

pub const MARKER: &str = "reconcilia.dev/marker";

/// One name of one kind, whether or not such an object exists.
#[derive(Clone)]
pub struct Obj {
    pub api: Api<DynamicObject>,
    types: (String, String),
    pub name: String,
}

impl Obj {
    /// An empty namespace stands for a cluster-scoped kind.
    pub fn new(
        client: &kube::Client,
        (api_version, kind, plural): (&str, &str, &str),
        namespace: &str,
        name: &str,
    ) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural);
        let api = match namespace {
            "" => Api::all_with(client.clone(), &resource),
            _ => Api::namespaced_with(client.clone(), namespace, &resource),
        };
        Self { api, types: (api_version.into(), kind.into()), name: name.into() }
    }

    pub async fn find(&self) -> Option<Value> {
        self.api.get_opt(&self.name).await.unwrap().map(|object| json!(object))
    }

    /// It must exist. Otherwise each of its fields would read as `null`.
    pub async fn get(&self) -> Value {
        self.find().await.unwrap_or_else(|| panic!("{} {} does not exist", self.types.1, self.name))
    }

    pub async fn exists(&self) -> bool {
        self.find().await.is_some()
    }

    /// All objects of its kind and namespace that match `labels`.
    pub async fn siblings(&self, labels: &str) -> Vec<Value> {
        self.api.list(&ListParams::default().labels(labels)).await.unwrap().iter().map(|object| json!(object)).collect()
    }

    /// The body with its type and its name.
    fn typed(&self, mut body: Value) -> Value {
        (body["apiVersion"], body["kind"]) = (json!(self.types.0), json!(self.types.1));
        body["metadata"]["name"] = json!(self.name);
        body
    }

    pub async fn create(self, body: Value) -> Self {
        self.api.create(&Default::default(), &serde_json::from_value(self.typed(body)).unwrap()).await.unwrap();
        self
    }

    /// Creates it from a saved object, as a backup tool does.
    pub async fn restore(&self, saved: &Value) {
        let (mut body, metadata) = (saved.clone(), &saved["metadata"]);
        body["metadata"] = json!({"labels": metadata["labels"], "annotations": metadata["annotations"], "finalizers": metadata["finalizers"]});
        self.clone().create(body).await;
    }

    pub async fn patch(&self, patch: Value) -> Value {
        self.try_patch(patch).await.unwrap()
    }

    pub async fn try_patch(&self, patch: Value) -> Result<Value, String> {
        let patched = self.api.patch(&self.name, &Default::default(), &Patch::Merge(patch)).await;
        patched.map(|object| json!(object)).map_err(|error| error.to_string())
    }

    pub async fn try_apply(&self, manager: &str, body: Value) -> Result<Value, String> {
        let applied = self.api.patch(&self.name, &PatchParams::apply(manager), &Patch::Apply(self.typed(body))).await;
        applied.map(|object| json!(object)).map_err(|error| error.to_string())
    }

    /// The server needs a moment to act on a CRD or a configuration, and only a request shows when it has.
    pub async fn apply_once_accepted(&self, manager: &str, body: Value) {
        let is_accepted =
            async || self.try_apply(manager, body.clone()).await.map(|_| true).map_err(anyhow::Error::msg);
        reconcilia_test::eventually("the apply is accepted", is_accepted).await.unwrap();
    }

    /// Changes it as a whole, under this field manager, as `kubectl edit` and most controllers do.
    pub async fn edit(&self, manager: &str, edit: impl Fn(&mut Value)) -> Value {
        let parameters = PostParams { field_manager: Some(manager.into()), ..PostParams::default() };
        loop {
            let mut object = self.get().await;
            edit(&mut object);
            match self.api.replace(&self.name, &parameters, &serde_json::from_value(object).unwrap()).await {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                replaced => return json!(replaced.unwrap()),
            }
        }
    }

    pub async fn set_spec(&self, spec: Value) {
        self.patch(json!({"spec": spec})).await;
    }

    pub async fn set_status(&self, status: Value) {
        self.api.patch_status(&self.name, &Default::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
    }

    pub async fn annotate(&self, name: &str, value: impl Serialize) -> Value {
        self.patch(json!({"metadata": {"annotations": {name: value}}})).await
    }

    pub async fn label(&self, name: &str, value: impl Serialize) {
        self.patch(json!({"metadata": {"labels": {name: value}}})).await;
    }

    pub async fn set_finalizers(&self, finalizers: &[&str]) {
        self.patch(json!({"metadata": {"finalizers": finalizers}})).await;
    }

    pub async fn force_pass(&self) {
        self.annotate("reconcilia.dev/reconcile-at", fastrand::u64(..).to_string()).await;
    }

    pub async fn delete(&self) {
        self.delete_with(&DeleteParams::background()).await;
    }

    pub async fn delete_with(&self, parameters: &DeleteParams) {
        self.api.delete(&self.name, parameters).await.unwrap();
    }

    /// Deletes it and then strips its finalizers, as an impatient user does.
    pub async fn wrench_out(&self) {
        self.delete().await;
        let strip = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        let _ = self.api.patch(&self.name, &Default::default(), &strip).await;
        assert!(!self.exists().await);
    }

    /// Waits until it exists and passes `test`, and returns it.
    pub async fn until(&self, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        self.until_found(what, |found| found.is_some_and(&test)).await.unwrap()
    }

    /// The same for a `test` that may accept its absence.
    pub async fn until_found(&self, what: &str, test: impl Fn(Option<&Value>) -> bool) -> Option<Value> {
        let last = parking_lot::Mutex::new(None);
        let holds = async || {
            let now = self.find().await;
            *last.lock() = now.clone();
            Ok(test(now.as_ref()))
        };
        let reached = reconcilia_test::eventually(what, holds).await;
        assert!(reached.is_ok(), "{} {} never came to be {what}: {:#}", self.types.1, self.name, json!(*last.lock()));
        last.into_inner()
    }

    pub async fn present(&self) -> Value {
        self.until("present", |_| true).await
    }

    pub async fn gone(&self) {
        self.until_found("gone", |found| found.is_none()).await;
    }

    pub async fn terminating(&self) {
        self.until("terminating", |object| object["metadata"]["deletionTimestamp"].is_string()).await;
    }

    pub async fn ready(&self) -> Value {
        self.until("ready", reconcilia_test::is_ready).await
    }

    /// Waits until it is not ready, for a reason that mentions `text`.
    pub async fn unready(&self, text: &str) -> Value {
        self.until(&format!("unready for {text:?}"), |object| {
            find_condition(object, "Ready")
                .is_some_and(|ready| ready["status"] == "False" && ready["message"].as_str().unwrap().contains(text))
        })
        .await
    }

    pub async fn has(&self, pointer: &str, value: Value) -> Value {
        self.until(&format!("{value} at {pointer}"), |object| object.pointer(pointer) == Some(&value)).await
    }

    /// Waits until it lacks the last field of `pointer`. The rest of the path must exist.
    pub async fn lacks(&self, pointer: &str) -> Value {
        let (parent, _) = pointer.rsplit_once('/').unwrap();
        self.until(&format!("without {pointer}"), |object| {
            object.pointer(parent).is_some() && object.pointer(pointer).is_none()
        })
        .await
    }
}

pub fn find_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == name)
}

#[track_caller]
pub fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    let Some(condition) = find_condition(object, name) else { panic!("there is no condition {name} in {object:#}") };
    condition
}

pub fn find_marker(object: &Value) -> Option<Value> {
    object["metadata"]["annotations"][MARKER].as_str().map(|text| serde_json::from_str(text).unwrap())
}

#[track_caller]
pub fn marker(object: &Value) -> Value {
    let Some(marker) = find_marker(object) else { panic!("there is no marker on {object:#}") };
    marker
}

pub fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

/// The managers that hold fields of the object itself.
pub fn managers(object: &Value) -> BTreeSet<&str> {
    let entries = object["metadata"]["managedFields"].as_array().unwrap().iter();
    entries.filter(|entry| entry["subresource"].is_null()).map(|entry| entry["manager"].as_str().unwrap()).collect()
}

pub fn pod_template() -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "main", "image": "localhost/none"}]}})
}

pub fn workload(replicas: u8) -> Value {
    json!({"spec": {"replicas": replicas, "selector": {"matchLabels": {"app": "a"}}, "template": pod_template()}})
}

/// A CRD that keeps any field, in a group of the test's own.
pub fn loose_crd(group: &str, kind: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let names = json!({"kind": kind, "plural": kind.to_lowercase() + "s"});
    json!({"spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}})
}

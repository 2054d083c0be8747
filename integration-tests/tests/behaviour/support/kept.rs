//! Widgets that list whole objects of real kinds, and nodes that keep those of one kind.

use kube::api::DynamicObject;
use reconcilia::Declared;
use reconcilia_test::Request;

use super::*;

pub type Kept<'a> = Declared<'a, Script, DynamicObject>;

/// A node, named like its kind, for the Widget's objects of that kind.
pub fn keep<'a>(flow: &'a Workflow<Script>, (api_version, kind, plural): (&str, &'static str, &str)) -> Kept<'a> {
    let is_global = ["ClusterRole", "CustomResourceDefinition", "StorageClass"].contains(&kind);
    let of_kind = if is_global { Kind::cluster } else { Kind::namespaced }(api_version, kind, plural);
    flow.dynamic(kind, of_kind, move |_: &Script, widget: &Widget, _: &Cx| {
        let objects = manifest::<Vec<Value>>(widget).into_iter().filter(|object| object["kind"] == kind);
        std::future::ready(anyhow::Ok(objects.map(|object| serde_json::from_value(object).unwrap()).collect()))
    })
}

/// The same, ready at once, since no kubelet runs Pods here.
pub fn keep_ready<'a>(flow: &'a Workflow<Script>, kind: (&str, &'static str, &str)) -> Kept<'a> {
    keep(flow, kind).ready_when(|_| true)
}

pub fn object((_, kind, _): (&str, &str, &str), name: &str, mut body: Value) -> Value {
    (body["kind"], body["metadata"]["name"]) = (json!(kind), json!(name));
    body
}

/// `object` with `value` at `pointer`, whose parent must exist.
pub fn with(mut object: Value, pointer: &str, value: Value) -> Value {
    let (parent, field) = pointer.rsplit_once('/').unwrap();
    object.pointer_mut(parent).unwrap()[field] = value;
    object
}

pub const CONTAINER: &str = "/spec/template/spec/containers/0";

/// A workload named `it` whose container has these further fields.
pub fn pods(kind: Type, fields: Value) -> Value {
    let mut workload = object(kind, "it", workload(1));
    workload.pointer_mut(CONTAINER).unwrap().as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    workload
}

pub fn service(spec: Value) -> Value {
    let mut whole = json!({"selector": {"app": "a"}, "ports": [{"name": "web", "port": 80}]});
    whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    object(SERVICE, "it", json!({"spec": whole}))
}

pub fn job(image: &str) -> Value {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": image}]});
    object(JOB, "it", json!({"spec": {"backoffLimit": 0, "template": {"spec": pod}}}))
}

pub fn claim(class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    object(CLAIM, "it", json!({"spec": spec}))
}

impl World<'_> {
    pub async fn keeping(&self, flow: impl Fn(&Workflow<Script>) + Send + Sync + 'static) -> Running {
        self.run(self.script().flow(flow)).await
    }

    /// An object of a kind that the test has defined.
    pub fn here_at(&self, api_version: &str, kind: &str, name: &str) -> Obj {
        self.here((api_version, kind, &(kind.to_lowercase() + "s")), name)
    }

    /// Makes the Widget `w` list these objects.
    pub async fn want(&self, objects: &[Value]) -> Obj {
        let (widget, spec) = (self.here(WIDGET, "w"), json!({"manifest": json!(objects).to_string()}));
        if widget.exists().await {
            widget.set_spec(spec).await;
            widget
        } else {
            self.widget("w", spec).await
        }
    }

    /// The same, and waits until it is ready.
    pub async fn have(&self, objects: &[Value]) -> Obj {
        let widget = self.want(objects).await;
        widget.ready().await;
        widget
    }

    /// Returns once a whole pass has begun and ended after this call.
    pub async fn full_pass(&self) {
        for _ in 0..2 {
            let passes = self.journal.count("pass w");
            self.here(WIDGET, "w").force_pass().await;
            self.journal.reaches("pass w", passes + 1).await;
        }
    }

    /// Checks that further passes send nothing to objects of this kind, not even a dry run.
    pub async fn assert_quiet(&self, (_, _, plural): (&str, &str, &str)) {
        let is_sent =
            |request: &Request| request.resource == plural && !["get", "list", "watch"].contains(&request.verb);
        let writes = || Vec::from_iter(self.proxy.requests().into_iter().filter(is_sent));
        self.full_pass().await;
        let before = writes().len();
        self.full_pass().await;
        assert!(writes().len() == before, "it goes on writing: {:?}", &writes()[before..]);
    }

    /// How many objects of a kind have really been created.
    pub fn made(&self, (_, _, plural): Type) -> usize {
        self.proxy.writes().iter().filter(|write| write.resource == plural && write.code == Some(201)).count()
    }

    /// Ends a Pod that has not ended, as a kubelet would report it.
    pub async fn end_pod(&self, phase: &str) {
        let pending =
            async || self.here(POD, "").siblings("").await.into_iter().find(|pod| pod["status"]["phase"] == "Pending");
        until("there is a Pod", async || pending().await.is_some()).await;
        let pod = pending().await.unwrap();
        self.here(POD, pod["metadata"]["name"].as_str().unwrap()).set_status(json!({"phase": phase})).await;
    }

    /// Has a policy refuse each such request to the ConfigMaps of this test, and returns its binding.
    pub async fn deny(&self, operation: &str, unless: &str) -> Obj {
        let rule =
            json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["configmaps"]});
        let scope = json!({"matchLabels": {"kubernetes.io/metadata.name": self.home}});
        let validation = json!({"expression": format!("object.metadata.name != 'probe' && ({unless})"), "message": "immutable today"});
        let policy = json!({"matchConstraints": {"namespaceSelector": scope, "resourceRules": [rule]}, "validations": [validation]});
        let probe = self.here(CONFIG_MAP, "probe").create(json!({})).await;
        let binding = self.policy(policy).await;
        let (dry, body) =
            (kube::api::PostParams { dry_run: true, field_manager: None }, json!({"metadata": {"name": "probe"}}));
        let body = serde_json::from_value(body).unwrap();
        until("the policy is in force", async || {
            let answer = if operation == "CREATE" {
                probe.api.create(&dry, &body).await
            } else {
                probe.api.replace("probe", &dry, &body).await
            };
            answer.is_err_and(|error| error.to_string().contains("immutable today"))
        })
        .await;
        binding
    }
}

//! What a user does to the cluster, step by step.

use std::sync::Arc;

use anyhow::anyhow;
use futures::{FutureExt, future::BoxFuture};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use reconcilia::{Kind, KubeObject};
use serde_json::{Value, json};

use super::history::{History, Invariant};
use crate::Kubelet;

const LABEL: &str = "reconcilia.dev/replay";

/// Where one replay takes place.
#[derive(Clone)]
pub struct Stage {
    pub(super) client: Client,
    /// The start of every name that is this replay's own.
    pub(super) prefix: String,
    pub(super) primaries: ApiResource,
    pub(super) namespaced: bool,
}

impl Stage {
    /// An administrator's client, which meets no fault.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// One of this replay's namespaces. Primaries go in number 0.
    pub fn namespace(&self, number: usize) -> String {
        self.name(&number.to_string())
    }

    /// A name that no other replay has, for a cluster-scoped object.
    pub fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.prefix)
    }

    /// The namespaces and the selector that pick this replay's primaries.
    pub(super) fn scope(&self) -> (Vec<String>, String) {
        if self.namespaced {
            (vec![self.namespace(0)], String::new())
        } else {
            (Vec::new(), format!("{LABEL}={}", self.prefix))
        }
    }

    pub(super) fn primary_api(&self) -> Api<DynamicObject> {
        self.api(&self.primaries, self.namespaced.then(|| self.namespace(0)))
    }

    pub(super) async fn primaries(&self) -> anyhow::Result<Vec<DynamicObject>> {
        Ok(self.primary_api().list(&ListParams::default().labels(&self.scope().1)).await?.items)
    }

    fn api(&self, resource: &ApiResource, namespace: Option<String>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client(), &namespace, resource),
            None => Api::all_with(self.client(), resource),
        }
    }

    /// Applies an object, by default in namespace 0, and returns its path.
    fn apply<K: KubeObject>(self, object: K) -> BoxFuture<'static, anyhow::Result<String>> {
        let namespace = Kind::of::<K>()
            .is_namespaced()
            .then(|| object.meta().namespace.clone().unwrap_or_else(|| self.namespace(0)));
        let Some(name) = object.meta().name.clone() else {
            return std::future::ready(Err(anyhow!("the scenario's {} has no name", K::kind(&())))).boxed();
        };
        let (path, mut body) = (format!("{}/{name}", K::url_path(&(), namespace.as_deref())), json!(object));
        body["metadata"]["labels"][LABEL] = json!(self.prefix);
        let api = self.api(&ApiResource::erase::<K>(&()), namespace);
        async move {
            Ok(api.patch(&name, &PatchParams::apply("scenario").force(), &Patch::Apply(body)).await.map(|_| path)?)
        }
        .boxed()
    }
}

/// The name of an external thing, and its tag.
pub(super) type Thing = (String, String);

type Action<T> = Box<dyn Fn(Stage) -> BoxFuture<'static, anyhow::Result<T>> + Send + Sync>;

/// Steps that a user takes, each followed by the operator's convergence. A last step deletes the primaries.
///
/// ```
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// # use reconcilia::meta;
/// # use reconcilia_test::Scenario;
/// let source = |namespace: String| ConfigMap { metadata: meta(&namespace, "source"), ..ConfigMap::default() };
/// let scenario = Scenario::of::<ConfigMap>().apply(move |stage| source(stage.namespace(0))).settled_when(|_| true);
/// ```
#[must_use]
pub struct Scenario {
    pub(super) primaries: (ApiResource, bool),
    pub(super) namespaces: usize,
    pub(super) strangers: Vec<Action<String>>,
    pub(super) steps: Vec<(String, Action<()>)>,
    pub(super) settled: Box<dyn Fn(&Value) -> bool + Send + Sync>,
    pub(super) invariants: Vec<Invariant>,
    pub(super) kubelet: Option<Kubelet>,
    pub(super) things: Vec<Action<Vec<Thing>>>,
}

impl Scenario {
    /// A scenario about primaries of kind `P`.
    pub fn of<P: KubeObject>() -> Self {
        let primaries = (ApiResource::erase::<P>(&()), Kind::of::<P>().is_namespaced());
        Self {
            primaries,
            namespaces: 1,
            strangers: Vec::new(),
            steps: Vec::new(),
            settled: Box::new(crate::is_ready),
            invariants: Vec::new(),
            kubelet: None,
            things: Vec::new(),
        }
    }

    /// How many namespaces each replay gets. The default is one.
    pub fn namespaces(self, count: usize) -> Self {
        Self { namespaces: count.max(1), ..self }
    }

    /// An object that is there from the start, and that the operator must never change.
    pub fn stranger<K: KubeObject>(mut self, object: impl Fn(&Stage) -> K + Send + Sync + 'static) -> Self {
        self.strangers.push(Box::new(move |stage| stage.clone().apply(object(&stage))));
        self
    }

    /// A step that creates or changes an object, by server-side apply.
    ///
    /// Its namespace defaults to number 0. A cluster-scoped one must take its name from [`Stage::name`].
    pub fn apply<K: KubeObject>(self, object: impl Fn(&Stage) -> K + Send + Sync + 'static) -> Self {
        self.step(&format!("apply a {}", K::kind(&())), move |stage| {
            stage.clone().apply(object(&stage)).map(|applied| applied.map(drop))
        })
    }

    /// Any other step. It may come while the operator is down, or before it has caught up with the step before.
    pub fn step<F: Future<Output = anyhow::Result<()>> + Send + 'static>(
        mut self,
        name: &str,
        action: impl Fn(Stage) -> F + Send + Sync + 'static,
    ) -> Self {
        self.steps.push((name.into(), Box::new(move |stage| action(stage).boxed())));
        self
    }

    /// Something that must hold after each of the operator's writes. An error fails the replay.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use reconcilia_test::Scenario;
    /// let scenario = Scenario::of::<ConfigMap>().invariant("the Secret is made once", |history| {
    ///     let made = history.of("secrets").filter(|change| change.before.is_null()).count();
    ///     anyhow::ensure!(made <= 1, "it was made {made} times");
    ///     Ok(())
    /// });
    /// ```
    pub fn invariant(
        mut self,
        name: &str,
        test: impl Fn(&History) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.invariants.push(Invariant { name: name.into(), test: Arc::new(test) });
        self
    }

    /// Runs this stand-in in each namespace of each replay.
    pub fn kubelet(self, kubelet: Kubelet) -> Self {
        Self { kubelet: Some(kubelet), ..self }
    }

    /// Lists the name and the tag of each external thing of one replay, so that they are compared as objects are.
    ///
    /// A name must be the same in each replay, but for a part that comes from [`Stage::name`] or [`Stage::namespace`].
    pub fn things<F: Future<Output = anyhow::Result<Vec<(String, String)>>> + Send + 'static>(
        mut self,
        list: impl Fn(Stage) -> F + Send + Sync + 'static,
    ) -> Self {
        self.things.push(Box::new(move |stage| list(stage).boxed()));
        self
    }

    /// When a primary counts as converged. The default is [`is_ready`](crate::is_ready).
    pub fn settled_when(self, settled: impl Fn(&Value) -> bool + Send + Sync + 'static) -> Self {
        Self { settled: Box::new(settled), ..self }
    }
}

//! Desired objects in a unit test.

use std::sync::Arc;

use anyhow::{Context as _, bail};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::{erased::blueprint, reconciler::Reconciler};
use crate::{
    apply::{Given, NodeName, Rendering, Report},
    json::map_at,
    object::{Kind, KubeObject, Object},
    runtime::render,
};

/// What stands for the cluster while desired objects are computed without one.
///
/// Every node counts as ready. A node's live objects are the desired ones, unless a fixture has the same name. A run
/// counts as succeeded, a held value as let through, and each generated value is `(generated)`. `reconcile` is not called,
/// and every request fails.
///
/// ```
/// # use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
/// # use reconcilia::{Fixtures, prelude::*};
/// # struct Greeter;
/// # impl Reconciler for Greeter {
/// #     type Primary = Namespace;
/// #     fn dependents(&self, flow: &Workflow<Self>) {
/// #         flow.one("greeting", |it| ConfigMap { metadata: meta(&it.name_any(), "greeting"), ..Default::default() });
/// #     }
/// # }
/// # #[tokio::main]
/// # async fn main() -> anyhow::Result<()> {
/// let team = Namespace { metadata: meta("", "team"), ..Namespace::default() };
/// let rendered = Fixtures::new().render(Greeter, &team).await?;
/// assert_eq!(rendered.get::<ConfigMap>("greeting")?.namespace().unwrap(), "team");
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct Fixtures {
    given: Given,
    /// The first fixture that does not serialise.
    mistake: Option<anyhow::Error>,
}

impl Fixtures {
    /// An empty cluster.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an object, for observed nodes, `cx.live`, `cx.pods` and `cx.cache`.
    pub fn object<K: KubeObject>(self, object: &K) -> Self {
        self.add(|given| given.add(&serde_json::to_value(object)?))
    }

    /// Adds what `cx.live` gives for an external node, a held value, a run or an operation. It may be JSON.
    pub fn state<T>(self, node: NodeName<T>, state: impl Serialize) -> Self {
        self.add(|given| {
            given.states.entry(node.as_ref().into()).or_default().push(serde_json::to_value(state)?);
            Ok(())
        })
    }

    /// Sets what `cx.last_due` gives.
    pub fn last_due(mut self, timer: &str, due: Timestamp) -> Self {
        self.given.last_due.insert(timer.into(), due);
        self
    }

    fn add(mut self, add: impl FnOnce(&mut Given) -> anyhow::Result<()>) -> Self {
        self.mistake = self.mistake.or(add(&mut self.given).err());
        self
    }

    /// Runs the desired functions and the conditions. It fails if a node does.
    ///
    /// A primary that names no namespace is in `default`.
    pub async fn render<R: Reconciler>(self, reconciler: R, primary: &R::Primary) -> anyhow::Result<Rendered> {
        self.mistake.map_or(Ok(()), Err).context("a fixture does not serialise")?;
        let (blueprint, mut primary) = (Arc::new(blueprint(reconciler)), serde_json::to_value(primary)?);
        if let Some(mistake) = blueprint.mistakes().next() {
            bail!("{mistake}");
        }
        self.given.last_due.keys().try_for_each(|timer| blueprint.settings.check_catches_up(timer))?;
        if let Some(node) = self.given.states.keys().find(|node| blueprint.declared.position(node).is_none()) {
            bail!("no node is named {node:?}");
        }
        let namespace = &mut map_at(&mut primary, "metadata")["namespace"];
        if namespace.is_null() && blueprint.kind.is_namespaced() {
            *namespace = json!("default");
        }
        let rendering =
            render(&blueprint, &Arc::new(Object::parse(&primary.to_string())?), &Arc::new(self.given)).await?;
        rendering.report.failure().map_or(Ok(Rendered(rendering)), |failure| Err(failure.into_error()))
    }
}

/// The desired objects of one primary, without what the runtime adds to them.
pub struct Rendered(Rendering);

impl Rendered {
    /// The first object of this kind and name.
    pub fn get<K: KubeObject>(&self, name: &str) -> anyhow::Result<K> {
        let mut all = self.all::<K>()?;
        let names = Vec::from_iter(all.iter().map(|object| object.meta().name.clone().unwrap_or_default()));
        let position = names.iter().position(|other| other == name);
        Ok(all
            .swap_remove(position.with_context(|| format!("no {} is named {name}, only {names:?}", Kind::of::<K>()))?))
    }

    /// All objects of this kind, in the order of their nodes.
    pub fn all<K: KubeObject>(&self) -> anyhow::Result<Vec<K>> {
        let kind = Kind::of::<K>();
        let is_one = |object: &&Value| object["apiVersion"] == kind.api_version() && object["kind"] == kind.name();
        Ok(self.0.objects.iter().filter(is_one).map(K::deserialize).collect::<Result<_, _>>()?)
    }

    /// Which nodes are skipped, and which wait for a fixture.
    pub fn report(&self) -> &Report {
        &self.0.report
    }
}

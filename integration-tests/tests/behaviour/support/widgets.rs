//! Custom resources for tests, and a reconciler whose behaviour each test supplies.

use std::collections::BTreeMap;

use futures::future::BoxFuture;

use super::*;

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Widget", namespaced, status = "WidgetStatus")]
#[serde(default)]
pub struct WidgetSpec {
    pub targets: Vec<String>,
    pub name: Option<String>,
    pub data: BTreeMap<String, String>,
    pub flag: bool,
    pub count: u8,
    /// An object, as JSON.
    pub manifest: String,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct WidgetStatus {
    pub note: String,
}

/// Cluster-scoped, and served at two versions.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "tests.reconcilia.dev", version = "v1", kind = "Gizmo")]
pub struct GizmoSpec {
    pub targets: Vec<String>,
}

pub mod v2 {
    use reconcilia::prelude::*;

    #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
    #[kube(group = "tests.reconcilia.dev", version = "v2", kind = "Gizmo")]
    pub struct GizmoSpec {
        pub targets: Vec<String>,
    }
}

pub const GIZMO: Type = ("tests.reconcilia.dev/v1", "Gizmo", "gizmos");
pub const FINALIZER: &str = "reconcilia.dev/widgets";

pub type Cx = Context<Widget>;
pub type Passed = anyhow::Result<Outcome<Widget>>;
type Pass<P> = for<'a> fn(&'a Journal, &'a P, &'a Context<P>) -> BoxFuture<'a, anyhow::Result<Outcome<P>>>;
type Declare<P> = Box<dyn Fn(&Workflow<Script<P>>) + Send + Sync>;
type Configure<P> = Box<dyn Fn(&mut Setup<Script<P>>) + Send + Sync>;

/// Notes `pass NAME` as each `reconcile` begins.
pub struct Script<P: reconcilia::KubeObject = Widget> {
    pub journal: Journal,
    flow: Declare<P>,
    setup: Configure<P>,
    pass: Option<Pass<P>>,
}

impl<P: reconcilia::KubeObject> Script<P> {
    pub fn new(journal: &Journal) -> Self {
        Self { journal: journal.clone(), flow: Box::new(|_| {}), setup: Box::new(|_| {}), pass: None }
    }

    pub fn flow(self, flow: impl Fn(&Workflow<Self>) + Send + Sync + 'static) -> Self {
        Self { flow: Box::new(flow), ..self }
    }

    pub fn with(self, setup: impl Fn(&mut Setup<Self>) + Send + Sync + 'static) -> Self {
        Self { setup: Box::new(setup), ..self }
    }

    pub fn pass(self, pass: Pass<P>) -> Self {
        Self { pass: Some(pass), ..self }
    }
}

impl<P: reconcilia::KubeObject> Reconciler for Script<P> {
    type Primary = P;

    fn dependents(&self, flow: &Workflow<Self>) {
        (self.flow)(flow);
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        setup.backoff(MS * 20, MS * 500);
        (self.setup)(setup);
    }

    async fn reconcile(&self, primary: &P, cx: &Context<P>) -> anyhow::Result<Outcome<P>> {
        self.journal.note(format!("pass {}", primary.name_any()));
        match self.pass {
            Some(pass) => pass(&self.journal, primary, cx).await,
            None => Ok(Outcome::done()),
        }
    }

    fn on_error(&self, _: &P, error: &anyhow::Error, _: &Context<P>) -> Outcome<P> {
        Outcome::done().condition("Heard", true, "OnError", &error.to_string())
    }
}

pub fn operator(reconciler: impl Reconciler) -> Operator {
    Operator::new("widgets").crd::<Widget>().reconcile(reconciler)
}

pub fn map_in(namespace: &str, name: &str) -> ConfigMap {
    ConfigMap { metadata: meta(namespace, name), data: Some([("k".into(), "v".into())].into()), ..ConfigMap::default() }
}

/// A ConfigMap of this name in the primary's namespace.
pub fn map_named(name: &'static str) -> impl Fn(&Widget) -> ConfigMap {
    move |widget| map_in(&widget.namespace().unwrap(), name)
}

pub fn copies(widget: &Widget) -> Vec<ConfigMap> {
    let name = widget.spec.name.clone().unwrap_or_else(|| widget.name_any());
    let data = Some(widget.spec.data.clone()).filter(|data| !data.is_empty());
    widget.spec.targets.iter().map(|target| ConfigMap { data: data.clone(), ..map_in(target, &name) }).collect()
}

pub fn manifest<K: serde::de::DeserializeOwned>(widget: &Widget) -> K {
    serde_json::from_str(&widget.spec.manifest).unwrap()
}

/// Notes each hook of a primary's end. The switches `busy`, `broken` and `deaf` make the three hooks fall short.
pub struct Mourner {
    pub journal: Journal,
    pub setup: fn(&mut Setup<Self>),
}

impl Reconciler for Mourner {
    type Primary = Widget;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.many("copies", copies);
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        (self.setup)(setup.backoff(MS * 20, MS * 200));
    }

    async fn reconcile(&self, widget: &Widget, _: &Cx) -> Passed {
        self.journal.note(format!("pass {}", widget.spec.count));
        Ok(Outcome::done())
    }

    async fn before_teardown(&self, _: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        self.journal.note(format!("before {}", cx.live_all(NodeName::<ConfigMap>::new("copies"))?.len()));
        Ok(if self.journal.is("busy") { Cleanup::again_after(MS * 20, "the backup runs") } else { Cleanup::done() })
    }

    async fn cleanup(&self, _: &Widget, cx: &Cx) -> anyhow::Result<Cleanup> {
        anyhow::ensure!(!self.journal.is("broken"), "it is broken");
        self.journal.note(format!("cleanup {}", cx.live_all(NodeName::<ConfigMap>::new("copies"))?.len()));
        Ok(Cleanup::done())
    }

    async fn gone(&self, last: &Widget, reason: Gone, _: &Cx) -> anyhow::Result<()> {
        let is_deaf = self.journal.is("deaf");
        self.journal.note(format!("{} {} {reason:?}", if is_deaf { "missed" } else { "gone" }, last.spec.count));
        anyhow::ensure!(!is_deaf, "not now");
        Ok(())
    }
}

impl World<'_> {
    pub fn mourner(&self, setup: fn(&mut Setup<Mourner>)) -> Mourner {
        Mourner { journal: self.journal.clone(), setup }
    }
}

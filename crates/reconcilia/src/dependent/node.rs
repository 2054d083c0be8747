//! What is declared about one node.

use std::{
    any::{Any, TypeId},
    panic::Location,
};

use futures::future::BoxFuture;
use serde_json::Value;

use super::ExternalNode;
use crate::{
    cluster::Watch,
    failure::guarded_async,
    object::{Key, Kind, Object},
};

/// The reconciler, the decoded primary and the context.
pub(crate) type Env = dyn Any + Send + Sync;
/// An async function of the author's.
pub(crate) type Hook<T> = Box<dyn for<'a> Fn(&'a Env) -> BoxFuture<'a, anyhow::Result<T>> + Send + Sync>;
/// A plain function of the author's.
pub(crate) type Test<I, T> = Box<dyn Fn(&I) -> anyhow::Result<T> + Send + Sync>;

pub(crate) async fn call<T>(hook: &Hook<T>, env: &Env) -> anyhow::Result<T> {
    guarded_async(async { hook(env).await }).await
}

/// The answer of a condition: yes, or no and why. A `bool` converts into it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Check(Option<String>);

impl Check {
    /// The condition holds.
    pub fn yes() -> Self {
        Self(None)
    }

    /// The condition does not hold. The reason shows in the report and in the status.
    pub fn no(reason: impl Into<String>) -> Self {
        Self(Some(reason.into()))
    }

    /// Why it does not hold, or `otherwise` if the author gave no reason.
    pub(crate) fn objection(self, otherwise: &str) -> Option<String> {
        self.0.map(|reason| if reason.is_empty() { otherwise.into() } else { reason })
    }
}

impl From<bool> for Check {
    fn from(holds: bool) -> Self {
        if holds { Self::yes() } else { Self::no("") }
    }
}

pub(crate) struct NodeSpec {
    pub name: String,
    pub line: &'static Location<'static>,
    /// The type that its live objects are read as.
    pub live_type: TypeId,
    pub parents: Vec<usize>,
    pub gates: Vec<Gate>,
    pub ready: Option<Test<Value, Check>>,
    pub deleted: Option<Hook<Check>>,
    pub retain: bool,
    pub optional_kind: bool,
    pub sort: Sort,
}

impl NodeSpec {
    pub fn managed(&self) -> Option<&Managed> {
        if let Sort::Managed(managed) = &self.sort { Some(managed) } else { None }
    }

    pub fn kind(&self) -> Option<&Kind> {
        match &self.sort {
            Sort::Managed(Managed { kind, .. }) | Sort::Observed(Observed { kind, .. }) => Some(kind),
            Sort::External(_) => None,
        }
    }
}

pub(crate) enum Gate {
    /// Reads the primary alone, so it is asked whatever the parents do.
    Early(Test<Env, Check>),
    /// May read the parents, so it is asked once they are ready.
    Late(Hook<Check>),
}

pub(crate) enum Sort {
    Managed(Managed),
    Observed(Observed),
    External(ExternalNode),
}

/// Gets the desired object and the live one.
pub(crate) type DriftTest = Box<dyn Fn(&Value, &Object) -> anyhow::Result<bool> + Send + Sync>;

pub(crate) struct Managed {
    pub kind: Kind,
    pub desired: Hook<Vec<Value>>,
    pub adopt: bool,
    pub create_only: bool,
    pub recreate: bool,
    pub foreground: bool,
    /// Left to the garbage collector.
    pub collected: bool,
    /// JSON pointers.
    pub ignored: Vec<String>,
    pub drift: Option<DriftTest>,
}

impl Managed {
    pub fn new(kind: Kind, desired: Hook<Vec<Value>>) -> Self {
        let (adopt, create_only, recreate, foreground, collected, ignored, drift) = Default::default();
        Self { kind, desired, adopt, create_only, recreate, foreground, collected, ignored, drift }
    }
}

pub(crate) struct Observed {
    pub kind: Kind,
    pub keys: Hook<Vec<Key>>,
    pub watch: Watch,
    pub may_be_absent: bool,
}

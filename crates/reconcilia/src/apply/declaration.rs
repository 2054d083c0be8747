//! What an author has declared about the dependents of one kind of primary.

use std::{any::TypeId, collections::BTreeSet, panic::Location};

use serde_json::Value;

use super::{
    external::ExternalNode,
    hook::{Check, Env, Hook, Test},
};
use crate::{
    cluster::Watch,
    failure::guarded,
    object::{ClusterId, Key, Kind, Object},
    plan::{ObjectRules, Progress, readiness},
};

#[derive(Default)]
pub(crate) struct Declaration {
    /// Parents come before their children.
    pub nodes: Vec<NodeSpec>,
    /// Kinds that earlier releases made.
    pub former: Vec<Kind>,
    /// Mistakes in the declaration, each with its line.
    pub mistakes: Vec<String>,
}

impl Declaration {
    pub fn managed(&self) -> impl Iterator<Item = &Managed> {
        self.nodes.iter().filter_map(NodeSpec::managed)
    }

    /// Each external node, with its number.
    pub fn externals(&self) -> impl Iterator<Item = (usize, &ExternalNode)> {
        self.nodes.iter().enumerate().filter_map(|(node, spec)| Some((node, spec.external()?)))
    }

    /// Whether something must be removed before the primary may go.
    pub fn needs_finalizer(&self) -> bool {
        !self.kinds_to_record().is_empty() || self.externals().next().is_some()
    }

    pub fn kinds_to_record(&self) -> BTreeSet<String> {
        self.managed().filter(|node| !node.rules.collected).map(|node| node.kind.qualified()).collect()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }

    pub fn node(&self, name: &str) -> Option<&NodeSpec> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Makes every node ready, and deleted, at once. One pass then shows the whole graph as it would end up.
    pub fn never_wait(&mut self) {
        for node in &mut self.nodes {
            node.ready = Some(Box::new(|_| Ok(Check::yes())));
            node.deleted = None;
        }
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
    pub max_items: usize,
    pub sort: Sort,
}

impl NodeSpec {
    pub fn new(name: &str, line: &'static Location<'static>, live_type: TypeId, sort: Sort) -> Self {
        Self {
            name: name.into(),
            line,
            live_type,
            parents: Vec::new(),
            gates: Vec::new(),
            ready: None,
            deleted: None,
            retain: false,
            optional_kind: false,
            max_items: 100_000,
            sort,
        }
    }

    pub fn managed(&self) -> Option<&Managed> {
        if let Sort::Managed(managed) = &self.sort { Some(managed) } else { None }
    }

    pub fn external(&self) -> Option<&ExternalNode> {
        if let Sort::External(external) = &self.sort { Some(external) } else { None }
    }

    pub fn kind(&self) -> Option<&Kind> {
        match &self.sort {
            Sort::Managed(Managed { kind, .. }) | Sort::Observed(Observed { kind, .. }) => Some(kind),
            Sort::External(_) => None,
        }
    }

    pub fn readiness_of(&self, kind: &Kind, object: &Object) -> anyhow::Result<Progress> {
        let built_in = || readiness(kind, &if object.has_status { object.value() } else { Value::Null });
        self.readiness(|| object.value(), built_in)
    }

    /// Judges a live object or state by the author's test of readiness, or by `built_in` if there is none.
    pub fn readiness(
        &self,
        live: impl FnOnce() -> Value,
        built_in: impl FnOnce() -> anyhow::Result<Progress>,
    ) -> anyhow::Result<Progress> {
        match &self.ready {
            Some(test) => Ok(guarded(|| test(&live()))?.progress("it is not ready")),
            None => built_in(),
        }
    }
}

/// A condition under which a node is wanted.
pub(crate) enum Gate {
    /// It reads the primary alone, so it is asked whatever the parents do.
    Early(Test<Env, Check>),
    /// It may read the parents, so it is asked once they are ready.
    Late(Hook<Check>),
}

pub(crate) enum Sort {
    Managed(Managed),
    Observed(Observed),
    External(ExternalNode),
}

pub(crate) struct Managed {
    pub cluster: ClusterId,
    pub kind: Kind,
    pub desires: Desires,
    pub rules: ObjectRules,
}

type ObjectForKey = Box<dyn Fn(&Env, &Key) -> anyhow::Result<Value> + Send + Sync>;

pub(crate) enum Desires {
    Whole(Hook<Vec<Value>>),
    ByKey { keys: Hook<Vec<Key>>, object: ObjectForKey },
}

pub(crate) struct Observed {
    pub kind: Kind,
    pub keys: Hook<Vec<Key>>,
    pub watch: Watch,
    pub may_be_absent: bool,
}

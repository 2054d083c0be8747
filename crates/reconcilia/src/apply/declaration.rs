//! What an author has declared about the dependents of one kind of primary.

use std::{any::TypeId, collections::BTreeSet, panic::Location, sync::Arc};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::{
    external::ExternalNode,
    hook::{ChangeTest, Check, Env, Hook, StepEnd, Test, call},
};
use crate::{
    cluster::Watch,
    failure::guarded,
    object::{Allowance, ClusterId, Key, Kind, Object, TypeName},
    ownership::{Ledger, Owned, Request},
    plan::{
        Manifest, Manifests, ObjectRules, PlannedNode, Progress, Recreate, Shares, is_container, readiness_of_object,
    },
};

const FALSE_CONDITION: &str = "its condition is false";
pub(super) const INACTIVE: &str = "it is not active";
pub(super) const UNDECODABLE: &str = "the primary does not decode";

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
    /// Adds the mistakes that lie in how options are combined.
    pub fn checked(mut self) -> Self {
        for (number, node) in self.nodes.iter().enumerate() {
            let mut refuse =
                |is_wrong: bool, why: &str| self.mistakes.extend(is_wrong.then(|| format!("{}: {why}", node.line)));
            let has_set = self.nodes.iter().any(|set| set.managed().is_some_and(|set| set.claims == Some(number)));
            refuse(
                node.keeps_claims() && !has_set,
                "no StatefulSet has these claims; hand them to its node's `claims`",
            );
            refuse(
                matches!(&node.sort, Sort::Held(it) if it.until.is_empty()),
                "the value waits for nothing; add `until`",
            );
            refuse(matches!(&node.sort, Sort::Operation(it) if it.steps.is_empty()), "the operation has no `step`");
            refuse(node.optional_kind && node.kind().is_none(), "the node has no one kind; say `may_be_absent`");
            refuse(
                node.keeps_claims() && self.nodes.iter().any(|other| other.account.is_some()),
                "a claim's template cannot be signed, so a reconciler with `as_account` cannot have claims",
            );
            let Some(Managed { generators, rules, claims, rolls, watches_pods, .. }) = node.managed() else { continue };
            refuse(
                node.active_when.is_some() && (rules.collected || node.optional_kind),
                "`active_when` records the kind under the finalizer once it is used, so the node can be neither `garbage_collected` nor of an `optional_kind`",
            );
            refuse(
                rules.unreferenced && rules.collected,
                "the garbage collector knows only ownerReferences, so a node without them cannot be left to it",
            );
            refuse(
                rules.shares != Shares::None && (rules.collected || *rolls || *watches_pods || claims.is_some()),
                "`garbage_collected`, `roll_on_change`, `watch_pods` and `claims` are about one primary, so the node cannot be `shared`",
            );
            refuse(
                rules.create_only && (!generators.is_empty() || claims.is_some()),
                "a node with generated values or claims has to update its objects, so it cannot be `create_only`",
            );
            refuse(
                rules.recreate == Recreate::UnlessDataIsLost && !generators.is_empty(),
                "a crash while a Secret is made again loses its generated values; say `recreate_even_if_data_is_lost`",
            );
            refuse(
                rules.collected && (node.retain_when.is_some() || claims.is_some()),
                "the garbage collector knows nothing of `retain_when` or of claims, so the node cannot be left to it",
            );
        }
        self
    }

    pub fn planned(&self) -> Arc<[PlannedNode]> {
        let planned = |node: &NodeSpec| PlannedNode {
            name: node.name.clone(),
            parents: node.parents.clone(),
            makes: node.makes(),
            is_mixed: node.mixed().is_some(),
            keeps_claims: node.keeps_claims(),
        };
        self.nodes.iter().map(planned).collect()
    }

    pub fn managed(&self) -> impl Iterator<Item = &Managed> {
        self.nodes.iter().filter_map(NodeSpec::managed)
    }

    /// What the mixed nodes together may make, if there are any.
    pub fn mixed_allowance(&self) -> Option<Allowance> {
        let each = self.nodes.iter().filter_map(NodeSpec::mixed).map(|mixed| mixed.allowance.clone());
        each.reduce(|all, one| all.union(&one))
    }

    /// Whether a kind is watched from the start, and recorded on every primary.
    pub fn always_makes(&self, kind: &Kind) -> bool {
        let makes_it = |node: &NodeSpec| node.managed().is_some_and(|managed| managed.kind == *kind);
        self.nodes.iter().any(|node| makes_it(node) && node.active_when.is_none())
    }

    /// The kinds that are watched and recorded only once a node that makes them has been active.
    pub fn activated_kinds(&self) -> Vec<Kind> {
        self.managed().map(|managed| managed.kind.clone()).filter(|kind| !self.always_makes(kind)).collect()
    }

    /// Whether only a record can tell the sweep which kinds have been made.
    pub fn needs_record_of_kinds(&self) -> bool {
        self.mixed_allowance().is_some_and(|it| it.kinds().is_none()) || !self.activated_kinds().is_empty()
    }

    pub fn has_tenants(&self) -> bool {
        self.nodes.iter().any(|node| node.account.is_some())
    }

    pub fn has_shared(&self) -> bool {
        self.nodes.iter().any(NodeSpec::shares)
    }

    pub fn has_other_clusters(&self) -> bool {
        self.nodes.iter().any(|node| node.cluster().is_some())
    }

    /// Whether it signs markers, or compares the values that owners desire of a Secret.
    pub fn needs_key(&self) -> bool {
        let makes_secrets = |node: &NodeSpec| node.makes().is_some_and(|makes| makes.allows_kind(&Kind::secrets()));
        self.has_tenants() || self.nodes.iter().any(|node| node.shares() && makes_secrets(node))
    }

    /// Each external node, with its number.
    pub fn externals(&self) -> impl Iterator<Item = (usize, &ExternalNode)> {
        self.nodes.iter().enumerate().filter_map(|(node, spec)| Some((node, spec.external()?)))
    }

    /// Whether something must be removed before the primary may go, or a node keeps a record on it.
    pub fn needs_finalizer(&self) -> bool {
        self.managed().any(|node| !node.rules.collected)
            || self.externals().next().is_some()
            || self.mixed_allowance().is_some()
            || self.nodes.iter().any(|node| node.ledger().is_some())
            || self.managed().any(|node| !node.generators.is_empty())
    }

    pub fn kinds_to_record(&self) -> BTreeSet<String> {
        let recorded = self.managed().filter(|node| !node.rules.collected && self.always_makes(&node.kind));
        recorded.map(|node| node.kind.qualified()).collect()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }

    /// The node that an object's marker names. If that is gone and the spec chose its retention, it may have been
    /// renamed, and then these are the nodes that it may be.
    pub fn nodes_of(&self, owned: &Owned) -> impl Iterator<Item = usize> {
        let (marker, named) = (&owned.marker, self.position(&owned.marker.node));
        let may_be_it = move |spec: &NodeSpec| match marker.stateful_set {
            Some(_) => spec.keeps_claims(),
            None => {
                marker.retainable
                    && spec.retain_when.is_some()
                    && !spec.keeps_claims()
                    && spec.makes().is_some_and(|makes| makes.allows_kind(&owned.address.kind))
            }
        };
        (0..self.nodes.len()).filter(move |&node| named.map_or_else(|| may_be_it(&self.nodes[node]), |it| it == node))
    }

    /// The node that removes an object. The claims of a renamed node still have to go after their set.
    pub fn remover_of(&self, owned: &Owned) -> Option<usize> {
        self.position(&owned.marker.node).or_else(|| self.nodes_of(owned).find(|&node| self.nodes[node].keeps_claims()))
    }

    /// The number of the node that a handler reads.
    pub fn typed(&self, name: &str, live_type: TypeId) -> anyhow::Result<usize> {
        let node = self.position(name).with_context(|| format!("no node is named {name:?}"))?;
        let spec = &self.nodes[node];
        ensure!(spec.live_type == live_type, "node {name:?} is declared with another type, at {}", spec.line);
        Ok(node)
    }

    /// The same, for the node whose Pods a handler reads.
    pub fn watching_pods(&self, name: &str, live_type: TypeId) -> anyhow::Result<usize> {
        let node = self.typed(name, live_type)?;
        let watches_pods = self.nodes[node].managed().is_some_and(|managed| managed.watches_pods);
        ensure!(watches_pods, "node {name:?} is declared without `watch_pods`, at {}", self.nodes[node].line);
        Ok(node)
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
    pub active_when: Option<Test<Env, bool>>,
    pub may_fail: bool,
    pub ready: Option<Test<Value, Check>>,
    pub deleted: Option<Hook<Check>>,
    pub retain: bool,
    pub retain_when: Option<Test<Env, bool>>,
    /// The ServiceAccount that it writes as.
    pub account: Option<Test<Env, Option<String>>>,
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
            active_when: None,
            may_fail: false,
            ready: None,
            deleted: None,
            retain: false,
            retain_when: None,
            account: None,
            optional_kind: false,
            max_items: 100_000,
            sort,
        }
    }

    pub fn managed(&self) -> Option<&Managed> {
        if let Sort::Managed(managed) = &self.sort { Some(managed) } else { None }
    }

    pub fn mixed(&self) -> Option<&Mixed> {
        if let Sort::Mixed(mixed) = &self.sort { Some(mixed) } else { None }
    }

    /// It gives the name of the Secret that registers the cluster which it writes to.
    pub fn cluster(&self) -> Option<&Test<Env, Option<String>>> {
        self.mixed()?.cluster.as_ref()
    }

    pub fn shares(&self) -> bool {
        let rules = self.managed().map(|managed| &managed.rules).or(self.mixed().map(|mixed| &mixed.rules));
        rules.is_some_and(|rules| rules.shares != Shares::None)
    }

    /// The kinds of the objects that it may make, if it makes any.
    pub fn makes(&self) -> Option<Allowance> {
        let one = || self.managed().map(|managed| Allowance::only([managed.kind.clone()]));
        self.mixed().map(|mixed| mixed.allowance.clone()).or_else(one)
    }

    /// Whether it retains its objects of this kind, whatever it does with the rest.
    pub fn retains_kind(&self, kind: &Kind) -> bool {
        self.mixed()
            .is_some_and(|mixed| is_container(kind) && !mixed.deleted_containers.iter().any(|it| it.is_same(kind)))
    }

    pub fn external(&self) -> Option<&ExternalNode> {
        if let Sort::External(external) = &self.sort { Some(external) } else { None }
    }

    pub fn kind(&self) -> Option<&Kind> {
        match &self.sort {
            Sort::Managed(Managed { kind, .. })
            | Sort::Observed(Observed { names: Names::OfKind { kind, .. }, .. }) => Some(kind),
            Sort::Mixed(_) | Sort::Observed(_) | Sort::External(_) | Sort::Held(_) | Sort::Operation(_) => None,
        }
    }

    /// Where the record lies that handlers read as the node's live state, if it is such a node.
    pub fn ledger(&self) -> Option<Ledger> {
        match &self.sort {
            Sort::Managed(managed) if managed.is_run() => Some(Ledger::Runs),
            Sort::Held(_) => Some(Ledger::Held),
            Sort::Operation(_) => Some(Ledger::Operations),
            Sort::Managed(_) | Sort::Mixed(_) | Sort::Observed(_) | Sort::External(_) => None,
        }
    }

    /// What a user can ask of it by an annotation.
    pub fn request(&self) -> Option<Request> {
        match &self.sort {
            Sort::Managed(managed) if !managed.generators.is_empty() => Some(Request::Rotate),
            Sort::Managed(managed) if managed.is_run() => Some(Request::Rerun),
            Sort::Operation(_) => Some(Request::Rerun),
            Sort::Managed(_) | Sort::Mixed(_) | Sort::Observed(_) | Sort::External(_) | Sort::Held(_) => None,
        }
    }

    pub fn keeps_claims(&self) -> bool {
        self.managed().is_some_and(|managed| matches!(managed.desires, Desires::Claims))
    }

    /// Whether the spec chooses its retention. A set's claims count as such in any case, since their template cannot
    /// follow a change of the declaration.
    pub fn is_retainable(&self) -> bool {
        self.retain_when.is_some() || self.keeps_claims()
    }

    /// Whether its own condition lets it run. Its ancestors have their say too.
    pub fn is_active(&self, env: &Env) -> anyhow::Result<bool> {
        self.active_when.as_ref().map_or(Ok(true), |test| guarded(|| test(env)).context("active_when"))
    }

    /// Why it is not wanted, by the conditions that read the primary alone.
    pub fn early_objection(&self, env: Option<&Env>) -> anyhow::Result<Option<String>> {
        for gate in &self.gates {
            if let Gate::Early(test) = gate
                && let Some(why) = guarded(|| test(env.context(UNDECODABLE)?))?.objection(FALSE_CONDITION)
            {
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    /// Why it is not wanted, by the conditions that may read its parents.
    pub async fn late_objection(&self, env: Option<&Env>) -> anyhow::Result<Option<String>> {
        for gate in &self.gates {
            if let Gate::Late(hook) = gate
                && let Some(why) = call(hook, env.context(UNDECODABLE)?).await?.objection(FALSE_CONDITION)
            {
                return Ok(Some(why));
            }
        }
        Ok(None)
    }

    pub fn readiness_of(&self, kind: &Kind, object: &Object) -> anyhow::Result<Progress> {
        self.readiness(|| object.value_with_kind(kind), || readiness_of_object(kind, object))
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
    Mixed(Mixed),
    Observed(Observed),
    External(ExternalNode),
    Held(Held),
    Operation(Steps),
}

pub(crate) struct Managed {
    pub cluster: ClusterId,
    pub kind: Kind,
    pub desires: Desires,
    pub rules: ObjectRules,
    pub generators: Vec<Generator>,
    /// Whether its Pods restart when a ConfigMap or a Secret that they name changes.
    pub rolls: bool,
    pub watches_pods: bool,
    /// Which edits of its objects start a pass, unless all do.
    pub trigger_if: Option<ChangeTest>,
    /// The node that stands for the claims of its StatefulSets.
    pub claims: Option<usize>,
}

impl Managed {
    pub fn is_run(&self) -> bool {
        matches!(self.desires, Desires::Run(_))
    }

    pub fn new(kind: Kind, desires: Desires) -> Self {
        // A run is never updated, and the set's controller makes its claims.
        let create_only = matches!(desires, Desires::Run(_) | Desires::Claims);
        let rules = ObjectRules { create_only, ..ObjectRules::default() };
        let (cluster, generators) = (ClusterId::HOME, Vec::new());
        Self {
            cluster,
            kind,
            desires,
            rules,
            generators,
            rolls: false,
            watches_pods: false,
            trigger_if: None,
            claims: None,
        }
    }
}

pub(crate) struct Mixed {
    pub allowance: Allowance,
    pub desired: Hook<Manifests>,
    pub rules: ObjectRules,
    /// Of CRDs and Namespaces, those that it does not retain.
    pub deleted_containers: Vec<Kind>,
    pub cluster: Option<Test<Env, Option<String>>>,
}

impl Mixed {
    /// All that it desires, in order, or else nothing.
    pub async fn manifests(&self, env: &Env) -> anyhow::Result<Vec<Manifest>> {
        call(&self.desired, env).await?.in_order(&self.allowance)
    }
}

/// Keys of a Secret, and the function that gives a value for each.
pub(crate) struct Generator {
    pub keys: Vec<String>,
    pub generate: Test<Env, Vec<Vec<u8>>>,
}

pub(crate) struct RunSpec {
    pub key: Hook<Option<String>>,
    pub object: Hook<Value>,
    pub at_most_once: bool,
}

pub(crate) struct Held {
    pub value: Test<Env, Value>,
    /// The nodes that a change waits for.
    pub until: Vec<usize>,
}

pub(crate) struct Steps {
    pub key: Hook<Option<String>>,
    pub steps: Vec<StepSpec>,
    /// Whether a new key ends the operation that is under way.
    pub restarts: bool,
}

pub(crate) struct StepSpec {
    pub name: String,
    pub run: Hook<StepEnd>,
}

type ObjectForKey = Box<dyn Fn(&Env, &Key) -> anyhow::Result<Value> + Send + Sync>;

pub(crate) enum Desires {
    Whole(Hook<Vec<Value>>),
    ByKey {
        keys: Hook<Vec<Key>>,
        object: ObjectForKey,
    },
    Run(RunSpec),
    /// What the StatefulSets of its children make.
    Claims,
}

pub(crate) struct Observed {
    pub names: Names,
    pub watch: Watch,
    pub may_be_absent: bool,
}

impl Observed {
    pub fn new(names: Names) -> Self {
        Self { names, watch: Watch::new(), may_be_absent: false }
    }
}

/// How an observed node says which objects it reads.
pub(crate) enum Names {
    OfKind { kind: Kind, keys: Hook<Vec<Key>> },
    Mixed { allowance: Allowance, references: Hook<Vec<(TypeName, Key)>> },
}

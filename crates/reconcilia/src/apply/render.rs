//! Computes a primary's desired objects with no cluster. Fixtures stand for what is live, and every node counts as ready.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    declaration::{Declaration, Desires, Generator, INACTIVE, Managed, Mixed, Names, NodeSpec, Observed, Sort},
    hook::{Env, call},
    items::{body_for_key, check_named},
    observed::by_kind,
    output::Output,
    report::{NodeState, Report},
    secrets::Secrets,
};
use crate::{
    failure::{Failure, guarded},
    json::{map_at, remove_at},
    object::{Address, ClusterId, Key, Kind, Object, group_of},
    ownership::Owner,
    plan::{Desired, Manifest, ObjectRules, Plan, Progress, Tally, keyed_run},
};

/// What stands for the cluster.
#[derive(Clone, Default)]
pub(crate) struct Given {
    /// Each with its group and its kind.
    objects: Vec<(String, String, Arc<Object>)>,
    /// By node, the states of external things and the records.
    pub states: BTreeMap<String, Vec<Value>>,
    /// By timer.
    pub last_due: BTreeMap<String, jiff::Timestamp>,
}

impl Given {
    /// Adds an object that has its `apiVersion` and its `kind`.
    pub fn add(&mut self, object: &Value) -> anyhow::Result<()> {
        let text = |field: &str| object[field].as_str().unwrap_or_default();
        let parsed = Object::parse(&object.to_string()).context("its metadata does not decode")?;
        self.objects.push((group_of(text("apiVersion")).into(), text("kind").into(), Arc::new(parsed)));
        Ok(())
    }

    pub fn all(&self, kind: &Kind) -> Vec<Arc<Object>> {
        self.objects.iter().filter(|(group, name, _)| kind.is(group, name)).map(|(.., object)| object.clone()).collect()
    }

    /// An object that names no namespace is in any.
    pub fn get(&self, kind: &Kind, key: &Key) -> Option<Arc<Object>> {
        self.all(kind).into_iter().find(|object| kind.place(&object.key, key.namespace()) == *key)
    }
}

pub(crate) struct Renderer {
    pub given: Arc<Given>,
    pub owner: Owner,
    /// No other lock is taken under this one.
    outputs: Mutex<BTreeMap<String, Output>>,
    secrets: Secrets,
}

pub(crate) struct Rendering {
    pub objects: Vec<Value>,
    pub report: Report,
}

impl Renderer {
    pub fn new(given: Arc<Given>, owner: Owner) -> Self {
        let secrets = Secrets::default();
        given.all(&Kind::secrets()).iter().for_each(|secret| secrets.note(&Kind::secrets(), || secret.value()));
        Self { given, owner, outputs: Mutex::default(), secrets }
    }

    pub fn output(&self, node: &NodeSpec) -> Output {
        let given = self.given.states.get(&node.name).cloned().map(Output::States);
        given.or_else(|| self.outputs.lock().get(&node.name).cloned()).unwrap_or(Output::States(Vec::new()))
    }

    pub async fn render(&self, declared: &Declaration, env: &Env) -> Rendering {
        let (mut plan, mut objects, mut report) = (Plan::new(declared.planned()), Vec::new(), Report::default());
        for (node, spec) in declared.nodes.iter().enumerate() {
            let parents = spec.parents.iter().map(|&parent| &declared.nodes[parent].name);
            let parents = Vec::from_iter(parents.filter_map(|name| Some((name, report.node(name)?.clone()))));
            let state = async {
                let inherited = parents.iter().find(|(_, state)| matches!(state, NodeState::Skipped(_)));
                if let Some(skipped) = inherited.map(|(_, state)| state.clone()) {
                    return Ok(skipped);
                }
                if let Some(why) = spec.early_objection(Some(env))? {
                    return Ok(NodeState::Skipped(why));
                }
                if !spec.is_active(env)? {
                    return Ok(NodeState::Skipped(INACTIVE.into()));
                }
                if let Some((parent, _)) = parents.iter().find(|(_, state)| *state != NodeState::Ready) {
                    return Ok(NodeState::Waiting(format!("comes after {parent}")));
                }
                if let Some(why) = spec.late_objection(Some(env)).await? {
                    return Ok(NodeState::Skipped(why));
                }
                Ok::<_, Failure>(match self.run(node, spec, env, &mut plan, &mut objects).await? {
                    Progress::Done => NodeState::Ready,
                    Progress::Waiting(why) => NodeState::Waiting(why),
                })
            };
            match state.await {
                Ok(state) => report.set(&spec.name, state),
                Err(failure) => report.fail(&spec.name, self.secrets.scrub_failure(failure)),
            }
        }
        Rendering { objects, report }
    }

    async fn run(
        &self,
        node: usize,
        spec: &NodeSpec,
        env: &Env,
        plan: &mut Plan,
        objects: &mut Vec<Value>,
    ) -> Result<Progress, Failure> {
        let set_output = |output| _ = self.outputs.lock().insert(spec.name.clone(), output);
        let (mut tally, mut live) = (Tally::default(), Vec::new());
        match &spec.sort {
            Sort::External(_) | Sort::Operation(_) => {}
            Sort::Held(held) => set_output(Output::States(vec![guarded(|| (held.value)(env))?])),
            Sort::Observed(Observed { names: Names::OfKind { kind, keys }, may_be_absent, .. }) => {
                for key in call(keys, env).await?.iter().map(|key| kind.place(key, self.owner.id.key().namespace())) {
                    match self.given.get(kind, &key) {
                        None if !may_be_absent => {
                            tally.add(Ok(Progress::Waiting(format!("{kind} {key} is not given"))))
                        }
                        found => live.extend(found),
                    }
                }
                set_output(Output::Objects(kind.clone(), live));
            }
            Sort::Observed(Observed { names: Names::Mixed { allowance, references }, may_be_absent, .. }) => {
                let mut found = Vec::new();
                for (type_name, keys) in by_kind(call(references, env).await?, allowance)? {
                    // A given object that names no namespace is in any, so this finds a cluster-scoped one too.
                    let kind = type_name.with_scope(true);
                    for key in keys.iter().map(|key| kind.place(key, self.owner.id.key().namespace())) {
                        match self.given.get(&kind, &key) {
                            None if !may_be_absent => {
                                tally.add(Ok(Progress::Waiting(format!("{kind} {key} is not given"))))
                            }
                            given => found.extend(given.map(|object| (kind.clone(), object))),
                        }
                    }
                }
                set_output(Output::Mixed(found));
            }
            Sort::Mixed(mixed) => set_output(self.run_mixed(node, spec, mixed, env, (plan, objects)).await?),
            Sort::Managed(managed) => {
                let (kind, (desired, run)) = (&managed.kind, self.desired(spec, managed, env).await?);
                for claimed in plan.claim(node, managed.cluster, kind, &desired) {
                    tally.add(claimed.and_then(|desired| {
                        let manifest = self.manifest(managed, desired)?;
                        live.push(self.as_live(kind, desired, &manifest)?);
                        objects.push(manifest);
                        Ok(Progress::Done)
                    }));
                }
                set_output(match managed.desires {
                    Desires::Run(_) => Output::States(Vec::from_iter(run)),
                    Desires::Claims => Output::Objects(kind.clone(), self.given.all(kind)),
                    Desires::Whole(_) | Desires::ByKey { .. } => Output::Objects(kind.clone(), live),
                });
            }
        }
        tally.sum()
    }

    /// With no server to tell a kind's scope, an object gets the primary's namespace only if the allowance or a CRD does.
    async fn run_mixed(
        &self,
        node: usize,
        spec: &NodeSpec,
        mixed: &Mixed,
        env: &Env,
        (plan, objects): (&mut Plan, &mut Vec<Value>),
    ) -> anyhow::Result<Output> {
        let (manifests, mut desired) = (mixed.manifests(env).await?, Vec::new());
        check_at_most(spec, manifests.len())?;
        for Manifest { type_name, key, body, .. } in &manifests {
            let mut allowed = mixed.allowance.kinds().unwrap_or_default().iter();
            let known = allowed.find(|kind| kind.is(type_name.group(), type_name.name())).cloned();
            let known = known.or_else(|| manifests.iter().find_map(|crd| crd.defines(type_name)));
            let kind = type_name.with_scope(known.map_or(key.namespace().is_some(), |kind| kind.is_namespaced()));
            desired.push((Desired::new(&kind, &self.owner, body.clone(), None)?, kind));
        }
        // Two nodes may desire one name in two clusters.
        let (cluster, mut live) = (spec.cluster().map_or(ClusterId::HOME, |_| ClusterId(node + 1)), Vec::new());
        for claimed in plan.claim_at(node, &desired, |(desired, kind)| Address::new(cluster, kind, &desired.key)) {
            let (desired, kind) = claimed?;
            let manifest = self.plain_manifest(&mixed.rules, kind, desired)?;
            live.push((kind.clone(), self.as_live(kind, desired, &manifest)?));
            objects.push(manifest);
        }
        Ok(Output::Mixed(live))
    }

    fn as_live(&self, kind: &Kind, desired: &Desired, manifest: &Value) -> anyhow::Result<Arc<Object>> {
        let given = self.given.get(kind, &desired.key);
        Ok(given.map_or_else(|| Object::parse(&manifest.to_string()).map(Arc::new), Ok)?)
    }

    /// The desired objects, and for a run the record of its success.
    async fn desired(
        &self,
        spec: &NodeSpec,
        managed: &Managed,
        env: &Env,
    ) -> anyhow::Result<(Vec<Desired>, Option<Value>)> {
        let (kind, primary) = (&managed.kind, self.owner.id.key());
        let prepared = |body| Desired::new(kind, &self.owner, body, None);
        let (mut all, mut record) = (Vec::new(), None);
        match &managed.desires {
            Desires::Whole(objects) => {
                all = call(objects, env).await?.into_iter().map(prepared).collect::<Result<_, _>>()?
            }
            Desires::ByKey { keys, .. } => {
                for key in call(keys, env).await?.iter().map(|key| kind.place(key, primary.namespace())) {
                    all.push(check_named(kind, &key, prepared(body_for_key(managed, env, &key)?)?)?);
                }
            }
            Desires::Run(run) => {
                if let Some(key) = call(&run.key, env).await? {
                    let mut desired = prepared(call(&run.object, env).await?)?;
                    let name = keyed_run::name(desired.key.name(), json!([self.owner.uid, spec.name, key, null]));
                    record = Some(
                        json!({"key": key, "state": "Succeeded", "namespace": desired.key.namespace(), "name": name}),
                    );
                    desired.key = Key::at(desired.key.namespace(), &name);
                    all.push(desired);
                }
            }
            Desires::Claims => {}
        }
        check_at_most(spec, all.len())?;
        Ok((all, record))
    }

    fn manifest(&self, managed: &Managed, desired: &Desired) -> anyhow::Result<Value> {
        /// "(generated)" in base64.
        const PLACEHOLDER: &str = "KGdlbmVyYXRlZCk=";
        let mut manifest = self.plain_manifest(&managed.rules, &managed.kind, desired)?;
        for key in managed.generators.iter().flat_map(|Generator { keys, .. }| keys) {
            map_at(&mut manifest, "data")[key] = json!(PLACEHOLDER);
        }
        Ok(manifest)
    }

    fn plain_manifest(&self, rules: &ObjectRules, kind: &Kind, desired: &Desired) -> anyhow::Result<Value> {
        rules.check_address(&Address::new(ClusterId::HOME, kind, &desired.key), &self.owner.id.key(), None)?;
        let mut manifest = desired.manifest(kind, "");
        remove_at(&mut manifest, "/metadata/annotations/reconcilia.dev~1hash");
        if manifest["metadata"]["annotations"] == json!({}) {
            remove_at(&mut manifest, "/metadata/annotations");
        }
        self.secrets.note(kind, || manifest.clone());
        Ok(manifest)
    }
}

fn check_at_most(spec: &NodeSpec, count: usize) -> anyhow::Result<()> {
    ensure!(count <= spec.max_items, "it has {count} items, and its `max_items` is {}", spec.max_items);
    Ok(())
}

//! The nodes and the options for workloads that hold data. docs/stateful.md shows them at work.

use anyhow::anyhow;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Secret},
};
use ring::rand::{SystemRandom, generate};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    builders::Workflow,
    declared::{Declared, sort},
    handler::{Handler, hook, test},
    names::NodeName,
    reconciler::Reconciler,
    step::Step,
};
use crate::{
    apply::{Desires, Generator, Held, Managed, RunSpec, Sort, StepSpec, Steps},
    object::{Kind, KubeObject},
    ownership::{Operation, Run},
    plan::to_json_without_nones,
};

impl<R: Reconciler> Workflow<R> {
    /// A Job or a Pod that runs once for each key. With `None` for a key, nothing is to run.
    ///
    /// The node is ready once the run has succeeded. A failed one stays failed until the key changes, or the primary's
    /// annotation `rerun.reconcilia.dev/NODE` gets a new value. A new run waits until the one before it has ended.
    /// `object` is called only to create it, and its name gets a suffix. Only the latest key is remembered.
    #[track_caller]
    pub fn run<K: KubeObject>(
        &self,
        node: impl Into<NodeName<Run>>,
        key: impl Handler<R, Option<String>>,
        object: impl Handler<R, K>,
    ) -> Declared<'_, R, Run, sort::Run> {
        let (kind, object) = (Kind::of::<K>(), hook(object, |object| Ok(to_json_without_nones(&object)?)));
        let can_end = kind.is_job() || kind == Kind::pods();
        let run = Desires::Run(RunSpec { key: hook(key, Ok), object, at_most_once: false });
        let declared = self.add(node.into(), Sort::Managed(Managed::new(kind, run))).takes_requests();
        if can_end { declared } else { declared.mistake("a run is a Job or a Pod") }
    }

    /// A value of the spec that changes only once other nodes are ready, as an image waits for its migration.
    ///
    /// Until then `cx.live` gives the earlier value, and the node's descendants go on being repaired and scaled. The value
    /// is recorded on the primary.
    #[track_caller]
    pub fn hold<T: Serialize + DeserializeOwned + 'static>(
        &self,
        node: impl Into<NodeName<T>>,
        value: impl Fn(&R::Primary) -> T + Send + Sync + 'static,
    ) -> Declared<'_, R, T, sort::Held> {
        let value = test::<R, _>(move |_, primary| Ok(serde_json::to_value(value(primary))?));
        self.add(node.into(), Sort::Held(Held { value, until: Vec::new() }))
    }

    /// Named steps that are taken in order, once for each key. With `None` for a key, nothing is to begin.
    ///
    /// Each step's end is recorded before the next begins, and a pass comes in between. If the key changes midway, the
    /// operation is finished first. The node runs after all that are declared before it, whether or not those are ready.
    #[track_caller]
    pub fn operation(
        &self,
        node: impl Into<NodeName<Operation>>,
        key: impl Handler<R, Option<String>>,
    ) -> Declared<'_, R, Operation, sort::Operation> {
        let steps = Steps { key: hook(key, Ok), steps: Vec::new(), restarts: false };
        self.add(node.into(), Sort::Operation(steps)).takes_requests()
    }

    /// The claims that StatefulSets make from their templates. Hand it to their node's [`claims`](Declared::claims).
    ///
    /// They are deleted after their set when the primary goes, and never when the set is scaled down or made again.
    #[track_caller]
    pub fn claims(
        &self,
        node: impl Into<NodeName<PersistentVolumeClaim>>,
    ) -> Declared<'_, R, PersistentVolumeClaim, sort::Claims> {
        self.add(node.into(), Sort::Managed(Managed::new(Kind::claims(), Desires::Claims))).max_items(10_000)
    }
}

impl<R: Reconciler> Declared<'_, R, Run, sort::Run> {
    /// Never starts a second object for a run. If the first vanishes before its result is recorded, the outcome is
    /// unknown, and the node fails. A Job's `backoffLimit` defaults to 0.
    pub fn at_most_once(self) -> Self {
        self.managed(|node| {
            if let Desires::Run(run) = &mut node.desires {
                run.at_most_once = true;
            }
        })
    }
}

impl<'a, R: Reconciler, T> Declared<'a, R, T, sort::Held> {
    /// Lets a change through only while `other`, which was declared earlier, is ready or is skipped.
    #[track_caller]
    pub fn until<U, Q>(self, other: Declared<'a, R, U, Q>) -> Self {
        if other.node >= self.node {
            return self.mistake("a value can wait only for a node that is declared before it");
        }
        self.set(|node| {
            if let Sort::Held(held) = &mut node.sort {
                held.until.push(other.node);
            }
        })
    }
}

impl<R: Reconciler> Declared<'_, R, Operation, sort::Operation> {
    fn steps(self, change: impl FnOnce(&mut Steps)) -> Self {
        self.set(|node| {
            if let Sort::Operation(steps) = &mut node.sort {
                change(steps);
            }
        })
    }

    /// Adds a step. It is called until it is done, and after a crash it may be called once more, so make it idempotent.
    ///
    /// The name is stored. An operation that is under way goes on with the first step that it has not done.
    #[track_caller]
    pub fn step(self, name: &str, step: impl Handler<R, Step>) -> Self {
        let mut is_taken = false;
        self.steps(|steps| {
            is_taken = steps.steps.iter().any(|step| step.name == name);
            steps.steps.push(StepSpec { name: name.into(), run: hook(step, |step| Ok(step.0)) });
        });
        if is_taken { self.mistake(&format!("the step {name:?} is already declared")) } else { self }
    }

    /// Starts over from the first step when the key changes midway, in place of finishing first.
    pub fn restart_on_change(self) -> Self {
        self.steps(|steps| steps.restarts = true)
    }
}

impl<R: Reconciler> Declared<'_, R, PersistentVolumeClaim, sort::Claims> {
    /// Never deletes the claims. A namesake of the primary takes them over.
    pub fn retain(self) -> Self {
        self.set(|node| node.retain = true)
    }

    /// The same while `condition` holds.
    pub fn retain_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.retained_when(condition)
    }

    /// Takes over a claim that the set would use, unless it has another owner: one that was made by hand, or by a set
    /// that is older than this node.
    pub fn adopt(self) -> Self {
        self.managed(|node| node.rules.adopt = true)
    }
}

impl<'a, R: Reconciler> Declared<'a, R, StatefulSet> {
    /// Makes the claims of this set the objects of `claims`, and this node its child.
    ///
    /// A larger claim template then grows the claims, and the set is made again around its Pods. A smaller one is refused.
    #[track_caller]
    pub fn claims(self, claims: Declared<'a, R, PersistentVolumeClaim, sort::Claims>) -> Self {
        self.after(claims).managed(|node| node.claims = Some(claims.node))
    }
}

impl<R: Reconciler> Declared<'_, R, Secret> {
    /// Gives the Secret this key, with 32 random hexadecimal digits that are generated once.
    ///
    /// It gets a new value only when the primary's annotation `rotate.reconcilia.dev/NODE` does.
    #[track_caller]
    pub fn generate(self, key: &str) -> Self {
        self.generate_with([key], |_| {
            let random = generate(&SystemRandom::new()).map_err(|_| anyhow!("the system gives no random bytes"))?;
            Ok([format!("{:032x}", u128::from_be_bytes(random.expose()))])
        })
    }

    /// The same for values of your own that belong together, such as a certificate and its key.
    #[track_caller]
    pub fn generate_with<const N: usize, V: Into<Vec<u8>>>(
        self,
        keys: [&str; N],
        values: impl Fn(&R::Primary) -> anyhow::Result<[V; N]> + Send + Sync + 'static,
    ) -> Self {
        let generate = test::<R, _>(move |_, primary| Ok(values(primary)?.map(Into::into).into()));
        let generator = Generator { keys: keys.map(Into::into).into(), generate };
        self.managed(|node| node.generators.push(generator)).takes_requests()
    }
}

impl<R: Reconciler, T> Declared<'_, R, T> {
    /// Changes the Pod template whenever the content of a ConfigMap or a Secret changes that the Pods name in a volume or
    /// in their environment, and that a node keeps or observes.
    pub fn roll_on_change(self) -> Self {
        self.managed(|node| node.rolls = true)
    }

    /// Lets handlers read the workload's Pods with [`Context::pods`](crate::Context::pods), and starts a pass when one
    /// changes. It adds a label and an annotation to the Pod template.
    pub fn watch_pods(self) -> Self {
        self.managed(|node| node.watches_pods = true)
    }
}

//! The nodes for workloads that hold data. docs/stateful.md shows them at work.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    builders::Workflow,
    declared::{Declared, sort},
    handler::{Handler, hook, test},
    reconciler::Reconciler,
};
use crate::{
    apply::{Desires, Held, Managed, NodeName, RunSpec, Sort, Steps},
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

//! What can be said about a node once it is declared.

use std::{cell::RefCell, marker::PhantomData, panic::Location, time::Duration};

use anyhow::anyhow;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Namespace, PersistentVolumeClaim, Secret},
};
use ring::rand::{SystemRandom, generate};
use serde::de::DeserializeOwned;

use super::{
    handler::{Handler, hook, test},
    reconciler::Reconciler,
    step::Step,
};
use crate::{
    apply::{
        Check, Declaration, Desires, External, ExternalNode, Gate, Generator, ListExternal, Lister, Managed, Mixed,
        NodeSpec, Observed, Sort, StepSpec, Steps,
    },
    cluster::Watch,
    object::{Kind, check_dns_label},
    ownership::{Operation, Run},
    plan::{Recreate, Shares},
};

/// The sorts of node, which decide what options a [`Declared`] has.
pub mod sort {
    /// Kubernetes objects that the operator makes.
    pub enum Managed {}
    /// Kubernetes objects of several kinds that the operator makes.
    pub enum Mixed {}
    /// Kubernetes objects that the operator only reads.
    pub enum Observed {}
    /// Things outside the cluster.
    pub struct External<E>(std::marker::PhantomData<E>);
    /// A Job or a Pod for each key.
    pub enum Run {}
    /// A value whose change waits for other nodes.
    pub enum Held {}
    /// Steps for each key.
    pub enum Operation {}
    /// The claims of StatefulSets.
    pub enum Claims {}
}

/// A node that has just been declared. Its methods set its options, and later nodes can come after it.
pub struct Declared<'a, R, T, S = sort::Managed> {
    declaration: &'a RefCell<Declaration>,
    node: usize,
    types: PhantomData<fn(R, T, S)>,
}

impl<R, T, S> Clone for Declared<'_, R, T, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R, T, S> Copy for Declared<'_, R, T, S> {}

impl<'a, R: Reconciler, T, S> Declared<'a, R, T, S> {
    pub(super) fn new(declaration: &'a RefCell<Declaration>, node: usize) -> Self {
        Self { declaration, node, types: PhantomData }
    }

    pub(super) fn set(self, change: impl FnOnce(&mut NodeSpec)) -> Self {
        change(&mut self.declaration.borrow_mut().nodes[self.node]);
        self
    }

    fn managed(self, change: impl FnOnce(&mut Managed)) -> Self {
        self.set(|node| {
            if let Sort::Managed(managed) = &mut node.sort {
                change(managed);
            }
        })
    }

    pub(super) fn retained_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.set(|node| node.retain_when = Some(test::<R, _>(move |_, primary| Ok(condition(primary)))))
    }

    pub(super) fn written_as(self, name: impl Fn(&R::Primary) -> Option<String> + Send + Sync + 'static) -> Self {
        self.set(|node| node.account = Some(test::<R, _>(move |_, primary| Ok(name(primary)))))
    }

    /// A user asks such a node to act again by an annotation that bears its name.
    #[track_caller]
    pub(super) fn takes_requests(self) -> Self {
        let name = self.declaration.borrow().nodes[self.node].name.clone();
        match check_dns_label("node name", &name) {
            Ok(()) => self,
            Err(why) => self.mistake(&why),
        }
    }

    #[track_caller]
    pub(super) fn mistake(self, text: &str) -> Self {
        self.declaration.borrow_mut().mistakes.push(format!("{}: {text}", Location::caller()));
        self
    }

    /// Runs this node once `parent`, which was declared earlier, is ready, and removes it before `parent`.
    #[track_caller]
    pub fn after<U, Q>(self, parent: Declared<'a, R, U, Q>) -> Self {
        if parent.node >= self.node {
            return self.mistake("a node can come only after one that is declared before it");
        }
        self.set(|node| node.parents.push(parent.node))
    }

    /// Removes this node and its descendants while `condition` is false, even if a parent is not ready.
    pub fn when<C: Into<Check>>(self, condition: impl Fn(&R::Primary) -> C + Send + Sync + 'static) -> Self {
        let gate = Gate::Early(test::<R, _>(move |_, primary| Ok(condition(primary).into())));
        self.set(|node| node.gates.push(gate))
    }

    /// The same, for a condition that may read the node's parents. It is asked once they are ready.
    pub fn when_with<C: Into<Check> + 'static>(self, condition: impl Handler<R, C>) -> Self {
        self.set(|node| node.gates.push(Gate::Late(hook(condition, |answer| Ok(answer.into())))))
    }

    /// Replaces the built-in test of readiness. It is asked of each live object.
    pub fn ready_when<C: Into<Check>>(self, condition: impl Fn(&T) -> C + Send + Sync + 'static) -> Self
    where
        T: DeserializeOwned,
    {
        self.set(|node| node.ready = Some(Box::new(move |live| Ok(condition(&T::deserialize(live)?).into()))))
    }

    /// Keeps a failure of this node from failing the pass: `on_error` is not called, and timers and daemons start.
    ///
    /// The primary is not ready meanwhile, and the node's descendants wait. It is tried again every 10 seconds.
    pub fn may_fail(self) -> Self {
        self.set(|node| node.may_fail = true)
    }

    /// How many distinct items the node may have. With more it fails at once and changes nothing. The default is 100,000.
    pub fn max_items(self, most: usize) -> Self {
        self.set(|node| node.max_items = most)
    }

    /// Adds a test that must hold, after the node's objects are gone, before its parents may be removed. It is polled.
    pub fn deleted_when<C: Into<Check> + 'static>(self, condition: impl Handler<R, C>) -> Self {
        self.set(|node| node.deleted = Some(hook(condition, |answer| Ok(answer.into()))))
    }
}

impl<R: Reconciler, T> Declared<'_, R, T, sort::Managed> {
    /// Never deletes the object. Wherever it would be, it loses its marker and stays.
    pub fn retain(self) -> Self {
        self.set(|node| node.retain = true)
    }

    /// The same while `condition` holds. Its answer for the spec as it is at the time of the deletion counts.
    ///
    /// What is retained so records its former owner, and a namesake of the primary takes it over as it is.
    pub fn retain_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.retained_when(condition)
    }

    /// Takes over an existing object of the desired name, unless it has another owner, controller or not.
    ///
    /// The desired fields become ours alone, whoever has set them.
    pub fn adopt(self) -> Self {
        self.managed(|node| node.rules.adopt = true)
    }

    /// Lets the object belong to several primaries, in any namespaces.
    ///
    /// It is made for the first, goes with the last, and changes only to what all of them desire.
    pub fn shared(self) -> Self {
        self.managed(|node| node.rules.shares = Shares::All)
    }

    /// Creates and updates as the ServiceAccount of this name in the primary's namespace, and never as the operator.
    ///
    /// With `None` the node fails.
    pub fn as_account(self, name: impl Fn(&R::Primary) -> Option<String> + Send + Sync + 'static) -> Self {
        self.written_as(name)
    }

    /// Creates the object and never updates it.
    pub fn create_only(self) -> Self {
        self.managed(|node| node.rules.create_only = true)
    }

    /// Sets the field at this JSON pointer, such as `/spec/replicas`, only on creation, and then leaves it to others.
    #[track_caller]
    pub fn ignore(self, pointer: &str) -> Self {
        if !pointer.starts_with('/') {
            return self.mistake(&format!("{pointer:?} is not a JSON pointer such as /spec/replicas"));
        }
        self.managed(|node| node.rules.ignored.push(pointer.into()))
    }

    /// Owns the whole list or map at this JSON pointer, so that an entry which someone else adds is removed.
    #[track_caller]
    pub fn exclusive(self, pointer: &str) -> Self {
        if !pointer.starts_with('/') {
            return self.mistake(&format!("{pointer:?} is not a JSON pointer such as /data"));
        }
        self.managed(|node| node.rules.exclusive.push(pointer.into()))
    }

    /// Deletes the object and makes it again when no update can reach the desired state, and the server would accept
    /// that as a new object. It never deletes a claim, a volume, a Namespace or a CRD.
    pub fn recreate_if_immutable(self) -> Self {
        self.managed(|node| node.rules.recreate = node.rules.recreate.max(Recreate::UnlessDataIsLost))
    }

    /// The same, also for those kinds. All that the old object holds is lost.
    pub fn recreate_even_if_data_is_lost(self) -> Self {
        self.managed(|node| node.rules.recreate = Recreate::EvenIfDataIsLost)
    }

    /// Replaces the built-in test of drift. It gets the desired object and the live one.
    pub fn drifted_when(self, drifted: impl Fn(&T, &T) -> bool + Send + Sync + 'static) -> Self
    where
        T: DeserializeOwned,
    {
        self.managed(|node| {
            let kind = node.kind.clone();
            node.rules.drift =
                Some(Box::new(move |desired, live| Ok(drifted(&T::deserialize(desired)?, &live.decode(&kind)?))));
        })
    }

    /// Leaves this node and its descendants as they are while `condition` is false. They still go with the primary.
    ///
    /// Its kind is watched only once it has been active, so until then the operator needs neither the CRD nor any right to it.
    /// Handlers read its objects with `live`, and not from the cache.
    pub fn active_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.set(|node| node.active_when = Some(test::<R, _>(move |_, primary| Ok(condition(primary)))))
    }

    /// Lets an edit of the object start a pass only if `changed` says so of the old state and the new. It must be quick.
    ///
    /// What it passes over is neither repaired nor shown in the status before the next pass. A deletion, or a change of
    /// owner, always starts one.
    pub fn trigger_if(self, changed: impl Fn(&T, &T) -> bool + Send + Sync + 'static) -> Self
    where
        T: DeserializeOwned,
    {
        self.managed(|node| {
            let kind = node.kind.clone();
            node.trigger_if = Some(Box::new(move |old, new| Ok(changed(&old.decode(&kind)?, &new.decode(&kind)?))));
        })
    }

    /// Gives the object no ownerReference, as if it were in another namespace than its primary.
    pub fn without_owner_reference(self) -> Self {
        self.managed(|node| node.rules.unreferenced = true)
    }

    /// Deletes in the foreground, so that the object counts as gone only when its own dependents are.
    pub fn delete_in_foreground(self) -> Self {
        self.managed(|node| node.rules.foreground = true)
    }

    /// Leaves the object to the garbage collector when the primary goes. That needs no finalizer, and works only in
    /// the primary's namespace.
    pub fn garbage_collected(self) -> Self {
        self.managed(|node| node.rules.collected = true)
    }

    /// Skips this node and its descendants while the server does not serve its kind.
    pub fn optional_kind(self) -> Self {
        self.set(|node| node.optional_kind = true)
    }
}

impl<R: Reconciler, T> Declared<'_, R, T, sort::Mixed> {
    fn mixed(self, change: impl FnOnce(&mut Mixed)) -> Self {
        self.set(|node| {
            if let Sort::Mixed(mixed) = &mut node.sort {
                change(mixed);
            }
        })
    }

    /// Never deletes any of the objects.
    pub fn retain(self) -> Self {
        self.set(|node| node.retain = true)
    }

    /// The same while `condition` holds. A namesake of the primary takes over what is retained so.
    pub fn retain_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.retained_when(condition)
    }

    /// Lets each object that has the annotation `reconcilia.dev/shared: "true"` belong to several primaries.
    ///
    /// It is made for the first, goes with the last, and changes only to what all of them desire.
    pub fn shared_when_annotated(self) -> Self {
        self.mixed(|node| node.rules.shares = Shares::Annotated)
    }

    /// Creates and updates as the ServiceAccount of this name in the primary's namespace, and never as the operator.
    ///
    /// With `None` the node fails, unless [`in_cluster`](Self::in_cluster) names a cluster.
    pub fn as_account(self, name: impl Fn(&R::Primary) -> Option<String> + Send + Sync + 'static) -> Self {
        self.written_as(name)
    }

    /// Keeps the objects in the cluster that the Secret of this name registers. With `None` they are in the primary's.
    ///
    /// The Secret is in the primary's namespace, and has the label `reconcilia.dev/cluster=true` and a kubeconfig.
    pub fn in_cluster(self, secret: impl Fn(&R::Primary) -> Option<String> + Send + Sync + 'static) -> Self {
        self.mixed(|node| node.cluster = Some(test::<R, _>(move |_, primary| Ok(secret(primary)))))
    }

    /// Deletes its CRDs like any other object. That deletes every object of their kinds, whoever has made it.
    pub fn delete_crds(self) -> Self {
        self.mixed(|node| node.deleted_containers.push(Kind::crds()))
    }

    /// Deletes its Namespaces like any other object. That deletes all that is in them, whoever has made it.
    pub fn delete_namespaces(self) -> Self {
        self.mixed(|node| node.deleted_containers.push(Kind::of::<Namespace>()))
    }

    /// Takes over an existing object of a desired name, unless it has another owner.
    pub fn adopt(self) -> Self {
        self.mixed(|node| node.rules.adopt = true)
    }

    /// Deletes an object and makes it again when no update can reach the desired state, as for a Job with a new image.
    /// It never deletes a claim, a volume, a Namespace or a CRD.
    pub fn recreate_if_immutable(self) -> Self {
        self.mixed(|node| node.rules.recreate = Recreate::UnlessDataIsLost)
    }
}

impl<R: Reconciler, T> Declared<'_, R, T, sort::Observed> {
    fn observed(self, change: impl FnOnce(&mut Observed)) -> Self {
        self.set(|node| {
            if let Sort::Observed(observed) = &mut node.sort {
                change(observed);
            }
        })
    }

    /// Narrows the watch. An object outside it counts as absent.
    pub fn watch(self, watch: Watch) -> Self {
        self.observed(|node| node.watch = watch)
    }

    /// Does not wait for an object that is absent.
    pub fn may_be_absent(self) -> Self {
        self.observed(|node| node.may_be_absent = true)
    }

    /// Skips this node and its descendants while the server does not serve its kind.
    pub fn optional_kind(self) -> Self {
        self.set(|node| node.optional_kind = true)
    }
}

impl<R: Reconciler, T, E: External> Declared<'_, R, T, sort::External<E>> {
    fn external(self, change: impl FnOnce(&mut ExternalNode)) -> Self {
        self.set(|node| {
            if let Sort::External(external) = &mut node.sort {
                change(external);
            }
        })
    }

    /// Never deletes the things.
    pub fn retain(self) -> Self {
        self.set(|node| node.retain = true)
    }

    /// The same while `condition` holds. Its answer for the spec as it is at the time of the deletion counts.
    pub fn retain_when(self, condition: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.retained_when(condition)
    }

    /// Runs a pass at least this often, since no watch reports a thing's drift.
    pub fn poll(self, period: Duration) -> Self {
        self.external(|node| node.poll = Some(period))
    }

    /// Lists the things at start and then this often, so that the sweep finds those whose primary is gone.
    pub fn sweep_every(self, period: Duration) -> Self
    where
        E: ListExternal,
    {
        self.external(|node| node.lister = node.external::<E>().map(|external| Lister::new(external, period)))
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

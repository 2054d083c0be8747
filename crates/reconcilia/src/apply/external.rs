//! Things outside the cluster, such as a database schema or a cloud resource.

use std::{
    any::{Any, TypeId},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    hook::{Call, Hook},
    node_name::NodeName,
    output::Output,
};
use crate::{
    failure::guarded_async,
    object::Key,
    ownership::{Marker, Reading},
};

/// How to manage one kind of thing outside the cluster.
///
/// A thing carries a *tag*, a line of text that does for it what the marker does for a Kubernetes object. Store
/// [`Claim::tag`] with the thing, in the same step that creates it, and give it back in [`Found::tag`]. The runtime
/// updates and deletes only what has this primary's tag.
///
/// ```
/// # use std::{collections::HashMap, sync::{Mutex, MutexGuard}};
/// # use reconcilia::{Claim, External, Found, anyhow::{Context, Result}};
/// /// Queues by name, each with its size and its tag.
/// struct Broker(Mutex<HashMap<String, (u32, String)>>);
/// # impl Broker { fn queues(&self) -> MutexGuard<'_, HashMap<String, (u32, String)>> { self.0.lock().unwrap() } }
///
/// impl External for Broker {
///     type Spec = u32;
///     type State = u32;
///
///     async fn observe(&self, claim: &Claim) -> Result<Option<Found<u32>>> {
///         Ok(self.queues().get(claim.name()).map(|(size, tag)| Found::new(*size).tag(tag.clone())))
///     }
///     async fn create(&self, claim: &Claim, size: &u32) -> Result<Found<u32>> {
///         self.queues().insert(claim.name().into(), (*size, claim.tag()));
///         Ok(Found::new(*size))
///     }
///     fn differs(&self, wanted: &u32, size: &u32) -> bool {
///         wanted != size
///     }
///     async fn update(&self, claim: &Claim, wanted: &u32, _: &u32) -> Result<u32> {
///         self.queues().get_mut(claim.name()).context("the queue is gone")?.0 = *wanted;
///         Ok(*wanted)
///     }
///     async fn retag(&self, claim: &Claim) -> Result<()> {
///         self.queues().get_mut(claim.name()).context("the queue is gone")?.1 = claim.tag();
///         Ok(())
///     }
///     async fn delete(&self, claim: &Claim) -> Result<()> {
///         self.queues().remove(claim.name());
///         Ok(())
///     }
/// }
/// ```
pub trait External: Send + Sync + 'static {
    /// What is desired of a thing.
    type Spec: Send + Sync + 'static;
    /// What is known of a thing. Later nodes read it with `Context::live`.
    type State: Serialize + DeserializeOwned + Send + Sync + 'static;

    /// Finds the thing by [`Claim::id`] if there is one, and otherwise by its name or its tag.
    ///
    /// Where the other side picks the id, a crash can come between the create and the recording of the id. Finding
    /// the thing without one is what keeps it from being leaked or made twice.
    fn observe(&self, claim: &Claim) -> impl Future<Output = anyhow::Result<Option<Found<Self::State>>>> + Send;

    /// Creates the thing, with its tag. The result need carry only the state and any id.
    fn create(
        &self,
        claim: &Claim,
        spec: &Self::Spec,
    ) -> impl Future<Output = anyhow::Result<Found<Self::State>>> + Send;

    /// Whether the thing needs an [`update`](Self::update).
    fn differs(&self, spec: &Self::Spec, state: &Self::State) -> bool;

    /// Brings the thing in line with `spec`.
    fn update(
        &self,
        claim: &Claim,
        spec: &Self::Spec,
        state: &Self::State,
    ) -> impl Future<Output = anyhow::Result<Self::State>> + Send;

    /// Replaces the thing's tag with [`Claim::tag`]: when it is to be retained, or its primary has a new uid.
    fn retag(&self, claim: &Claim) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Deletes the thing, or begins to. It counts as gone once [`observe`](Self::observe) no longer finds it.
    fn delete(&self, claim: &Claim) -> impl Future<Output = anyhow::Result<()>> + Send;
}

/// An [`External`] whose things can be listed, so that the sweep can cover them.
pub trait ListExternal: External {
    /// All things that have a tag. It must leave out those made from another cluster, whose owners look gone here.
    fn list(&self) -> impl Future<Output = anyhow::Result<Vec<Found<Self::State>>>> + Send;
}

/// Names one external thing, and whose it is.
#[derive(Clone)]
pub struct Claim {
    pub(super) marker: Marker,
    pub(super) id: Option<String>,
    pub(super) client: kube::Client,
    pub(super) parents: Arc<[Parent]>,
}

/// What a node holds that the thing's own comes after.
pub(super) struct Parent {
    pub name: String,
    pub live_type: TypeId,
    pub output: Output,
}

impl Claim {
    /// The name that the desired function gave it.
    pub fn name(&self) -> &str {
        &self.marker.object.name
    }

    /// The id that the other side picked, once it has been recorded.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// The text to store with the thing: JSON of about 250 bytes, more with long names.
    pub fn tag(&self) -> String {
        self.marker.text()
    }

    /// The primary that it belongs to, which may be gone.
    pub fn owner(&self) -> Key {
        self.marker.owner.id.key()
    }

    /// A client, say for reading credentials.
    pub fn client(&self) -> &kube::Client {
        &self.client
    }

    /// The live object of a node that this one comes directly `after`, such as a Secret with the thing's password.
    ///
    /// It is there for `create` and `update`. A thing may be observed or deleted when its primary is gone, and then this fails.
    pub fn live<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<T> {
        self.live_all(node)?.into_iter().next().with_context(|| format!("node {node:?} has no live object"))
    }

    /// The same for all of that node's live objects.
    pub fn live_all<T: DeserializeOwned + 'static>(&self, node: NodeName<T>) -> anyhow::Result<Vec<T>> {
        let parent = self.parents.iter().find(|parent| parent.name == node.0).with_context(|| {
            format!("node {node:?} can be read only while a thing is applied, and only if its node comes `after` that")
        })?;
        ensure!(parent.live_type == TypeId::of::<T>(), "node {node:?} is declared with another type");
        parent.output.decode()
    }

    /// The marker in a thing's tag, if the same node wrote it for this thing and for a primary of the same name.
    pub(super) fn tag_of(&self, found: &Found<Value>) -> Option<Marker> {
        let Reading::Marked(tag) = Marker::parse(found.tag.as_deref()?) else { return None };
        let ours = &self.marker;
        let is_same_owner = tag.operator == ours.operator && tag.owner.id == ours.owner.id;
        (is_same_owner && tag.node == ours.node && tag.object == ours.object).then_some(*tag)
    }
}

/// An external thing that exists.
#[derive(Debug, Clone)]
pub struct Found<S> {
    pub(super) state: S,
    pub(super) id: Option<String>,
    pub(super) tag: Option<String>,
}

impl<S> Found<S> {
    /// A thing without a tag, which is therefore a stranger's.
    pub fn new(state: S) -> Self {
        Self { state, id: None, tag: None }
    }

    /// Sets the tag that is stored with it.
    #[must_use]
    pub fn tag(self, tag: impl Into<Option<String>>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    /// Sets the id that the other side picked. It is recorded on the primary.
    #[must_use]
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }
}

impl<S: Serialize> Found<S> {
    fn erased(self) -> anyhow::Result<Found<Value>> {
        Ok(Found { state: serde_json::to_value(self.state)?, id: self.id, tag: self.tag })
    }
}

pub(crate) type AnySpec = Box<dyn Any + Send + Sync>;

pub(crate) struct ExternalNode {
    /// Each thing's name and spec.
    pub(super) desired: Hook<Vec<(String, AnySpec)>>,
    pub(super) system: Arc<dyn System>,
    pub poll: Option<Duration>,
    pub lister: Option<Lister>,
}

impl ExternalNode {
    pub fn new<E: External>(external: Arc<E>, desired: Hook<Vec<(String, AnySpec)>>) -> Self {
        Self { desired, system: external, poll: None, lister: None }
    }

    pub fn external<E: External>(&self) -> Option<Arc<E>> {
        (self.system.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}

/// How the things of a node are listed for the sweep.
pub(crate) struct Lister {
    pub period: Duration,
    pub(super) list: Box<dyn Fn() -> Call<'static, Vec<Found<Value>>> + Send + Sync>,
}

impl Lister {
    pub fn new(external: Arc<impl ListExternal>, period: Duration) -> Self {
        let list = move || -> Call<'static, _> {
            let external = external.clone();
            Box::pin(guarded_async(async move { external.list().await?.into_iter().map(Found::erased).collect() }))
        };
        Self { period, list: Box::new(list) }
    }
}

/// An [`External`] without its types, and with its panics caught.
pub(super) trait System: Any + Send + Sync {
    fn find<'a>(&'a self, claim: &'a Claim) -> Call<'a, Option<Found<Value>>>;
    fn make<'a>(&'a self, claim: &'a Claim, spec: &'a AnySpec) -> Call<'a, Found<Value>>;
    fn is_outdated<'a>(&'a self, spec: &'a AnySpec, state: &'a Value) -> Call<'a, bool>;
    fn change<'a>(&'a self, claim: &'a Claim, spec: &'a AnySpec, state: Value) -> Call<'a, Value>;
    fn mark<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()>;
    fn remove<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()>;
}

fn spec_of<E: External>(spec: &AnySpec) -> anyhow::Result<&E::Spec> {
    spec.downcast_ref().ok_or_else(|| anyhow::anyhow!("the spec is of another node"))
}

impl<E: External> System for E {
    fn find<'a>(&'a self, claim: &'a Claim) -> Call<'a, Option<Found<Value>>> {
        Box::pin(guarded_async(async { self.observe(claim).await?.map(Found::erased).transpose() }))
    }

    fn make<'a>(&'a self, claim: &'a Claim, spec: &'a AnySpec) -> Call<'a, Found<Value>> {
        Box::pin(guarded_async(async { self.create(claim, spec_of::<E>(spec)?).await?.erased() }))
    }

    fn is_outdated<'a>(&'a self, spec: &'a AnySpec, state: &'a Value) -> Call<'a, bool> {
        Box::pin(guarded_async(async {
            Ok(self.differs(spec_of::<E>(spec)?, &serde_json::from_value(state.clone())?))
        }))
    }

    fn change<'a>(&'a self, claim: &'a Claim, spec: &'a AnySpec, state: Value) -> Call<'a, Value> {
        Box::pin(guarded_async(async {
            let state = self.update(claim, spec_of::<E>(spec)?, &serde_json::from_value(state)?).await?;
            Ok(serde_json::to_value(state)?)
        }))
    }

    fn mark<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()> {
        Box::pin(guarded_async(async { self.retag(claim).await }))
    }

    fn remove<'a>(&'a self, claim: &'a Claim) -> Call<'a, ()> {
        Box::pin(guarded_async(async { self.delete(claim).await }))
    }
}

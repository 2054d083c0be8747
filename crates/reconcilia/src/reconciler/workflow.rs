//! Where an author declares dependents.

use std::{any::TypeId, cell::RefCell, marker::PhantomData, panic::Location, sync::Arc};

use kube::core::DynamicObject;
use serde::Serialize;
use serde_json::Value;

use super::{
    builders::Workflow,
    context::Context,
    declared::{Declared, sort},
    handler::{Arguments, Handler, hook, plain},
    keys::Keys,
    reconciler::Reconciler,
};
use crate::{
    apply::{
        Declaration, Desires, Env, External, ExternalNode, Hook, Managed, Names, NodeName, NodeSpec, Observed, Sort,
    },
    object::{Key, Kind, KubeObject},
    plan::to_json_without_nones,
};

fn bodies<K: Serialize>(objects: impl IntoIterator<Item = K>) -> anyhow::Result<Vec<Value>> {
    objects.into_iter().map(|object| Ok(to_json_without_nones(&object)?)).collect()
}

fn managed(kind: Kind, desires: Desires) -> Sort {
    Sort::Managed(Managed::new(kind, desires))
}

impl<R: Reconciler> Workflow<R> {
    pub(super) fn declared_by(reconciler: &R) -> Declaration {
        let flow = Self(RefCell::default(), PhantomData);
        reconciler.dependents(&flow);
        flow.0.into_inner().checked()
    }

    /// One object.
    #[track_caller]
    pub fn one<K: KubeObject>(
        &self,
        node: impl Into<NodeName<K>>,
        desired: impl Fn(&R::Primary) -> K + Send + Sync + 'static,
    ) -> Declared<'_, R, K> {
        self.managed(node.into(), Kind::of::<K>(), plain::<R, _>(move |primary| bodies([desired(primary)])))
    }

    /// Any number of objects of one kind. Each fails alone, and one that is listed twice alike counts once.
    #[track_caller]
    pub fn many<K: KubeObject>(
        &self,
        node: impl Into<NodeName<K>>,
        desired: impl Fn(&R::Primary) -> Vec<K> + Send + Sync + 'static,
    ) -> Declared<'_, R, K> {
        self.managed(node.into(), Kind::of::<K>(), plain::<R, _>(move |primary| bodies(desired(primary))))
    }

    /// One object, from a handler.
    #[track_caller]
    pub fn one_with<K: KubeObject>(
        &self,
        node: impl Into<NodeName<K>>,
        desired: impl Handler<R, K>,
    ) -> Declared<'_, R, K> {
        self.managed(node.into(), Kind::of::<K>(), hook(desired, |object| bodies([object])))
    }

    /// Any number of objects of one kind, from a handler.
    #[track_caller]
    pub fn many_with<K: KubeObject>(
        &self,
        node: impl Into<NodeName<K>>,
        desired: impl Handler<R, Vec<K>>,
    ) -> Declared<'_, R, K> {
        self.managed(node.into(), Kind::of::<K>(), hook(desired, bodies))
    }

    /// Any number of objects of one kind, each of which is computed only when it is needed. Unlike with
    /// [`many`](Self::many), memory does not grow with their number times their size.
    ///
    /// `keys` says where they go. A key without a namespace means the primary's, and one that is listed twice counts
    /// once. `desired` gives the object for one key, and need not name it.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
    /// # use reconcilia::prelude::*;
    /// # struct Shards;
    /// # impl Reconciler for Shards {
    /// # type Primary = Namespace;
    /// fn dependents(&self, flow: &Workflow<Self>) {
    ///     flow.each(
    ///         "shards",
    ///         |space| Vec::from_iter((0..500).map(|shard| Key::new(&space.name_any(), &format!("shard-{shard}")))),
    ///         |_, key| ConfigMap { data: Some([("id".into(), key.name().into())].into()), ..ConfigMap::default() },
    ///     );
    /// }
    /// # }
    /// ```
    #[track_caller]
    pub fn each<K: KubeObject, I: Keys>(
        &self,
        node: impl Into<NodeName<K>>,
        keys: impl Fn(&R::Primary) -> I + Send + Sync + 'static,
        desired: impl Fn(&R::Primary, &Key) -> K + Send + Sync + 'static,
    ) -> Declared<'_, R, K> {
        let keys = plain::<R, _>(move |primary| Ok(keys(primary).into_keys()));
        self.by_key(node.into(), keys, move |_, primary, key, _| Ok(desired(primary, key)))
    }

    /// The same, with the keys from a handler. `desired` may read the context too, and an error fails only its key.
    #[track_caller]
    pub fn each_with<K: KubeObject>(
        &self,
        node: impl Into<NodeName<K>>,
        keys: impl Handler<R, Vec<Key>>,
        desired: impl Fn(&R, &R::Primary, &Key, &Context<R::Primary>) -> anyhow::Result<K> + Send + Sync + 'static,
    ) -> Declared<'_, R, K> {
        self.by_key(node.into(), hook(keys, Ok), desired)
    }

    /// Any number of objects of a kind that has no Rust type.
    #[track_caller]
    pub fn dynamic(
        &self,
        node: impl Into<NodeName<DynamicObject>>,
        kind: Kind,
        desired: impl Handler<R, Vec<DynamicObject>>,
    ) -> Declared<'_, R, DynamicObject> {
        self.managed(node.into(), kind, hook(desired, bodies))
    }

    /// Objects that are read and watched, and never written. The node waits until they exist.
    ///
    /// `names` gives a `Key`, an `Option<Key>` or a `Vec<Key>`. A key without a namespace means the primary's.
    #[track_caller]
    pub fn observe<K: KubeObject, I: Keys>(
        &self,
        node: impl Into<NodeName<K>>,
        names: impl Fn(&R::Primary) -> I + Send + Sync + 'static,
    ) -> Declared<'_, R, K, sort::Observed> {
        let keys = plain::<R, _>(move |primary| Ok(names(primary).into_keys()));
        let names = Names::OfKind { kind: Kind::of::<K>(), keys };
        self.add(node.into(), Sort::Observed(Observed::new(names)))
    }

    /// Things outside the cluster. `desired` gives each one's name and spec.
    #[track_caller]
    pub fn external<E: External>(
        &self,
        node: impl Into<NodeName<E::State>>,
        external: E,
        desired: impl Handler<R, Vec<(String, E::Spec)>>,
    ) -> Declared<'_, R, E::State, sort::External<E>> {
        let desired =
            hook(desired, |things| Ok(things.into_iter().map(|(name, spec)| (name, Box::new(spec) as _)).collect()));
        self.add(node.into(), Sort::External(ExternalNode::new(Arc::new(external), desired)))
    }

    /// Says that an earlier release made dependents of this kind. It stays in the RBAC rules and in the sweep.
    pub fn former_kind(&self, kind: Kind) {
        self.0.borrow_mut().former.push(kind);
    }

    #[track_caller]
    fn managed<T: 'static>(&self, node: NodeName<T>, kind: Kind, desired: Hook<Vec<Value>>) -> Declared<'_, R, T> {
        self.add(node, managed(kind, Desires::Whole(desired)))
    }

    #[track_caller]
    fn by_key<K: KubeObject>(
        &self,
        node: NodeName<K>,
        keys: Hook<Vec<Key>>,
        desired: impl Fn(&R, &R::Primary, &Key, &Context<R::Primary>) -> anyhow::Result<K> + Send + Sync + 'static,
    ) -> Declared<'_, R, K> {
        let object = Box::new(move |env: &Env, key: &Key| {
            let Arguments { reconciler, primary, cx } = Arguments::<R>::of(env)?;
            Ok(to_json_without_nones(&desired(reconciler, primary, key, cx)?)?)
        });
        self.add(node, managed(Kind::of::<K>(), Desires::ByKey { keys, object }))
    }

    #[track_caller]
    pub(super) fn add<T: 'static, S>(&self, node: NodeName<T>, sort: Sort) -> Declared<'_, R, T, S> {
        let (name, declaration, line) = (node.0, &mut *self.0.borrow_mut(), Location::caller());
        if let Some(first) = declaration.position(name).map(|first| declaration.nodes[first].line) {
            declaration.mistakes.push(format!("{line}: the node {name:?} is already declared at {first}"));
        }
        declaration.nodes.push(NodeSpec::new(name, line, TypeId::of::<T>(), sort));
        Declared::new(&self.0, declaration.nodes.len() - 1)
    }
}

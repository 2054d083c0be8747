//! The nodes whose objects are of several kinds. docs/mixed-kinds.md shows them at work.

use anyhow::anyhow;
use k8s_openapi::api::core::v1::{Namespace, ObjectReference};
use kube::core::DynamicObject;

use super::{
    builders::Workflow,
    declared::{Declared, sort},
    handler::{Handler, hook, plain, test},
    names::NodeName,
    reconciler::Reconciler,
};
use crate::{
    apply::{Mixed, Names, Observed, Sort},
    failure::Retry,
    object::{Allowance, Key, Kind, TypeName},
    plan::{Manifests, ObjectRules, Recreate, Shares},
};

impl<R: Reconciler> Workflow<R> {
    /// Objects of any kinds within `allowance`, such as a chart's output.
    ///
    /// They are applied in a safe order and removed in the reverse, and each fails alone. CRDs and Namespaces are retained.
    /// A kind is watched only while it is in use, so handlers read these objects with `live_all`, and not from the cache.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # use reconcilia::{Allowance, Manifests, prelude::*};
    /// # struct Installer;
    /// # impl Reconciler for Installer {
    /// # type Primary = ConfigMap;
    /// fn dependents(&self, flow: &Workflow<Self>) {
    ///     flow.mixed("objects", Allowance::any(), async |_: &Self, map: &ConfigMap, _: &Context<ConfigMap>| {
    ///         Manifests::from_yaml(map.data.as_ref().and_then(|data| data.get("objects.yaml")).map_or("", String::as_str))
    ///     });
    /// }
    /// # }
    /// ```
    #[track_caller]
    pub fn mixed(
        &self,
        node: impl Into<NodeName<DynamicObject>>,
        allowance: Allowance,
        desired: impl Handler<R, Manifests>,
    ) -> Declared<'_, R, DynamicObject, sort::Mixed> {
        let (desired, rules) = (hook(desired, Ok), ObjectRules::default());
        self.add(
            node.into(),
            Sort::Mixed(Mixed { allowance, desired, rules, deleted_containers: Vec::new(), cluster: None }),
        )
    }

    /// Like [`observe`](Self::observe), for objects whose kinds have no Rust type, or are the primary's to choose within `allowance`.
    ///
    /// Each reference gives an API version, a kind and a name. A kind is watched while some primary names it. An object of
    /// a kind that is not served counts as absent.
    #[track_caller]
    pub fn observe_mixed(
        &self,
        node: impl Into<NodeName<DynamicObject>>,
        allowance: Allowance,
        references: impl Fn(&R::Primary) -> Vec<ObjectReference> + Send + Sync + 'static,
    ) -> Declared<'_, R, DynamicObject, sort::Observed> {
        let references = plain::<R, _>(move |primary| references(primary).iter().map(read_reference).collect());
        self.add(node.into(), Sort::Observed(Observed::new(Names::Mixed { allowance, references })))
    }
}

fn read_reference(reference: &ObjectReference) -> anyhow::Result<(TypeName, Key)> {
    let ObjectReference { api_version, kind, namespace, name, .. } = reference;
    let [api_version, kind, namespace, name] =
        [api_version, kind, namespace, name].map(|it| it.as_deref().unwrap_or_default());
    let type_name =
        TypeName::new(api_version, kind).map_err(|why| Retry::never(anyhow!("cannot observe {name:?}: {why}")))?;
    Ok((type_name, Key::at(Some(namespace).filter(|namespace| !namespace.is_empty()), name)))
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
    pub fn share_annotated(self) -> Self {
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

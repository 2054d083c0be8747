//! The nodes whose objects are of several kinds. docs/mixed-kinds.md shows them at work.

use anyhow::anyhow;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::DynamicObject;

use super::{
    builders::Workflow,
    declared::{Declared, sort},
    handler::{Handler, hook, plain},
    reconciler::Reconciler,
};
use crate::{
    apply::{Mixed, Names, NodeName, Observed, Sort},
    failure::Retry,
    object::{Allowance, Key, TypeName},
    plan::{Manifests, ObjectRules},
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

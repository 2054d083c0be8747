//! A primary whose kind is known only when the operator starts.

use std::borrow::Cow;

use kube::core::{DynamicResourceScope, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A primary of a kind that has no Rust type. [`Setup::kind`](crate::Setup::kind) says which.
///
/// Wherever its reconciler reads or writes a `DynamicPrimary`, that is an object of this kind.
///
/// ```
/// # use reconcilia::{Kind, DynamicPrimary, prelude::*};
/// struct Auditor(Kind);
///
/// impl Reconciler for Auditor {
///     type Primary = DynamicPrimary;
///
///     fn setup(&self, setup: &mut Setup<Self>) {
///         setup.kind(self.0.clone());
///     }
///
///     async fn reconcile(&self, object: &DynamicPrimary, _: &Context<DynamicPrimary>) -> anyhow::Result<Outcome<DynamicPrimary>> {
///         println!("{} has {} replicas", object.name_any(), object.data["spec"]["replicas"]);
///         Ok(Outcome::done())
///     }
/// }
/// ```
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Fields")]
pub struct DynamicPrimary {
    /// Its metadata.
    pub metadata: ObjectMeta,
    /// Its other fields, but for `apiVersion` and `kind`.
    #[serde(flatten)]
    pub data: Value,
}

#[derive(Deserialize)]
struct Fields {
    metadata: ObjectMeta,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The items of a list do not say their kind, so no object does.
impl From<Fields> for DynamicPrimary {
    fn from(Fields { metadata, mut rest }: Fields) -> Self {
        rest.retain(|name, _| name != "apiVersion" && name != "kind");
        Self { metadata, data: rest.into() }
    }
}

/// No kind on a server has an empty version.
impl kube::Resource for DynamicPrimary {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "DynamicPrimary".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

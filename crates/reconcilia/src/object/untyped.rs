//! A primary whose kind is known only when the operator starts.

use std::borrow::Cow;

use kube::core::{DynamicResourceScope, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A primary of a kind that has no Rust type. [`Setup::kind`](crate::Setup::kind) says which.
///
/// Wherever its reconciler reads or writes an `Untyped`, that is an object of this kind.
///
/// ```
/// # use reconcilia::{Kind, Untyped, prelude::*};
/// struct Auditor(Kind);
///
/// impl Reconciler for Auditor {
///     type Primary = Untyped;
///
///     fn setup(&self, setup: &mut Setup<Self>) {
///         setup.kind(self.0.clone());
///     }
///
///     async fn reconcile(&self, object: &Untyped, _: &Context<Untyped>) -> anyhow::Result<Outcome<Untyped>> {
///         println!("{} has {} replicas", object.name_any(), object.data["spec"]["replicas"]);
///         Ok(Outcome::done())
///     }
/// }
/// ```
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Fields")]
pub struct Untyped {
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
impl From<Fields> for Untyped {
    fn from(Fields { metadata, mut rest }: Fields) -> Self {
        rest.retain(|name, _| name != "apiVersion" && name != "kind");
        Self { metadata, data: rest.into() }
    }
}

/// No kind on a server has an empty version.
impl kube::Resource for Untyped {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Untyped".into()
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

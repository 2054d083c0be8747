//! What an author declares about two versions of a kind.

use std::{panic::Location, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::step::{Both, Change, Path, Step};
use crate::plan::to_json_without_nones;

/// How two versions of a kind differ. Hand it to [`Operator::conversion`](crate::Operator::conversion).
///
/// A field that is not named keeps its place. What one version cannot hold travels in annotations, so a write through
/// that version loses nothing. The steps are taken in order from the old version to the new, and in reverse on the way back.
///
/// ```
/// # use reconcilia::{Conversion, prelude::*};
/// # mod v1alpha1 {
/// #     use reconcilia::prelude::*;
/// #     #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
/// #     #[kube(group = "example.com", version = "v1alpha1", kind = "Cache", namespaced)]
/// #     pub struct CacheSpec { size: u8, minutes: u32 }
/// # }
/// # #[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
/// # #[kube(group = "example.com", version = "v1", kind = "Cache", namespaced)]
/// # struct CacheSpec { replicas: u8, seconds: u32 }
/// let conversion = Conversion::between::<v1alpha1::Cache, Cache>()
///     .rename("/spec/size", "/spec/replicas")
///     .field("/spec/minutes", "/spec/seconds", |minutes: u32| minutes.checked_mul(60), |seconds: u32| Some(seconds / 60));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Conversion {
    pub(crate) old: CustomResourceDefinition,
    pub(crate) new: CustomResourceDefinition,
    pub(super) steps: Vec<Step>,
    pub(crate) mistakes: Vec<String>,
}

impl Conversion {
    /// Two versions with no difference yet. A third converts to one of these, and so reaches both.
    pub fn between<Old: CustomResourceExt, New: CustomResourceExt>() -> Self {
        Self { old: Old::crd(), new: New::crd(), steps: Vec::new(), mistakes: Vec::new() }
    }

    /// A field has moved. Both places are JSON pointers, in which `*` stands for each item of one list or map.
    #[track_caller]
    pub fn rename(self, old: &str, new: &str) -> Self {
        self.add_field(old, new, None)
    }

    /// A field has another type or unit, and may have moved too. The functions are called only if it is there.
    ///
    /// `None` says that the other version cannot hold this value, and so does a value that does not decode. That version
    /// then shows the field's default, or nothing. A struct may come with some of its fields only, so give it `Option`s.
    #[track_caller]
    pub fn field<A: Serialize + DeserializeOwned, B: Serialize + DeserializeOwned>(
        self,
        old: &str,
        new: &str,
        up: impl Fn(A) -> Option<B> + Send + Sync + 'static,
        down: impl Fn(B) -> Option<A> + Send + Sync + 'static,
    ) -> Self {
        self.add_field(old, new, Some(Both { up: untyped(up), down: untyped(down) }))
    }

    /// Any other difference. The functions get the object without its type and its metadata. **Any field may be missing**,
    /// and they must not add one for which the object gives no cause.
    pub fn object(
        mut self,
        up: impl Fn(&mut Value) + Send + Sync + 'static,
        down: impl Fn(&mut Value) + Send + Sync + 'static,
    ) -> Self {
        self.steps.push(Step::Object(Both { up: Arc::new(up), down: Arc::new(down) }));
        self
    }

    #[track_caller]
    fn add_field(mut self, old: &str, new: &str, change: Option<Both<Change>>) -> Self {
        match Path::pair(old, new) {
            Ok((old, new)) => self.steps.push(Step::Field { target: Both { up: new, down: old }, change }),
            Err(why) => self.mistakes.push(format!("{}: {why}", Location::caller())),
        }
        self
    }
}

fn untyped<A: DeserializeOwned, B: Serialize>(change: impl Fn(A) -> Option<B> + Send + Sync + 'static) -> Change {
    Arc::new(move |value| to_json_without_nones(&change(serde_json::from_value(value).ok()?)?).ok())
}

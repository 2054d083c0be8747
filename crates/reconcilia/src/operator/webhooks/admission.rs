//! The author's functions that validate and default an object, and what they are asked and answer.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    conversion::carry_over,
    object::{Kind, KubeObject, Object},
    plan::to_json_without_nones,
};

/// A function that the API server asks before it creates or changes an object of one kind. Hand it to
/// [`Operator::admission`](crate::Operator::admission).
///
/// It is not asked about a deletion, or about an update of the status, the finalizers or the owners alone. An error, a
/// panic or a timeout refuses the one request.
///
/// ```
/// # use k8s_openapi::api::apps::v1::Deployment;
/// use reconcilia::{Admission, Review, Verdict};
///
/// let admission = Admission::validate(async |review: Review<Deployment>| {
///     Ok(match review.object.spec.replicas {
///         Some(0) => Verdict::allow().warn("nothing will run"),
///         Some(10..) => Verdict::allow().refuse("spec.replicas", "must be less than 10"),
///         _ => Verdict::allow(),
///     })
/// });
/// ```
#[derive(Clone)]
#[must_use]
pub struct Admission {
    pub(super) kind: Kind,
    pub(super) mutates: bool,
    pub(super) judge: Judge,
    pub(super) timeout: Duration,
    pub(super) reads_metadata: bool,
    pub(super) fails_open: bool,
}

pub(super) type Judge = Arc<dyn Fn(Request, kube::Client) -> BoxFuture<'static, anyhow::Result<Verdict>> + Send + Sync>;

/// What an [`Admission`] function is asked about.
#[non_exhaustive]
pub struct Review<K> {
    /// The object as it is to be stored.
    pub object: K,
    /// The object as it is stored. There is none for a create, or if the stored one does not decode.
    pub old: Option<K>,
    /// Who asks.
    pub user: UserInfo,
    /// Whether nothing is going to be stored. Then the function must change nothing either.
    pub dry_run: bool,
    /// A client with the operator's rights. Every replica answers, so no Lease stands behind it.
    pub client: kube::Client,
}

/// What a validation has found. The request is allowed unless something is refused.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Verdict {
    /// Each field, and why.
    pub(super) refusals: Vec<(String, String)>,
    pub(super) warnings: Vec<String>,
    /// The object with its defaults.
    pub(super) patched: Option<Value>,
}

impl Verdict {
    /// Nothing, so far.
    pub fn allow() -> Self {
        Self::default()
    }

    /// Refuses the request because of a field such as `spec.ports[0].name`. Call it again for more fields.
    pub fn refuse(mut self, field: &str, why: impl Into<String>) -> Self {
        self.refusals.push((field.into(), why.into()));
        self
    }

    /// Has kubectl print a warning, whether or not the request is allowed.
    pub fn warn(mut self, warning: impl Into<String>) -> Self {
        self.warnings.push(warning.into());
        self
    }
}

/// The request of an AdmissionReview.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    pub uid: String,
    pub object: Value,
    #[serde(default)]
    pub old_object: Value,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(default)]
    dry_run: Option<bool>,
}

impl Request {
    fn review<K: KubeObject>(&self, client: kube::Client) -> anyhow::Result<Review<K>> {
        let decode = |object: &Value| anyhow::Ok(Object::parse(&object.to_string())?.decode(&Kind::of::<K>())?);
        Ok(Review {
            object: decode(&self.object)?,
            // Otherwise nobody could mend it.
            old: decode(&self.old_object).ok(),
            user: self.user_info.clone(),
            dry_run: self.dry_run == Some(true),
            client,
        })
    }
}

impl Admission {
    /// Allows or refuses. It sees the object after all defaults, and a change through `kubectl scale` too.
    pub fn validate<K: KubeObject, F: Future<Output = anyhow::Result<Verdict>> + Send + 'static>(
        validate: impl Fn(Review<K>) -> F + Send + Sync + 'static,
    ) -> Self {
        let judge = move |request: Request, client| {
            let verdict = request.review(client).map(&validate);
            async move { verdict?.await }.boxed()
        };
        Self::new(Kind::of::<K>(), false, Arc::new(judge))
    }

    /// Returns the object with its defaults. Only what the function changes is patched, so a field that `K` lacks stays.
    pub fn defaults<K: KubeObject, F: Future<Output = anyhow::Result<K>> + Send + 'static>(
        defaults: impl Fn(Review<K>) -> F + Send + Sync + 'static,
    ) -> Self {
        let judge = move |request: Request, client| {
            let begun =
                request.review::<K>(client).map(|review| (to_json_without_nones(&review.object), defaults(review)));
            Box::pin(async move {
                let (seen, edited) = begun?;
                let edited = to_json_without_nones(&edited.await?)?;
                let patched = carry_over(Some(&seen?), Some(&request.object), Some(&edited));
                Ok(Verdict { patched, ..Verdict::allow() })
            }) as BoxFuture<_>
        };
        Self::new(Kind::of::<K>(), true, Arc::new(judge))
    }

    pub(super) fn new(kind: Kind, mutates: bool, judge: Judge) -> Self {
        Self { kind, mutates, judge, timeout: Duration::from_secs(5), reads_metadata: true, fails_open: false }
    }

    /// How long the function has: 5 s by default, and 28 s at most.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Says that the function reads no label and no annotation. An update of those alone then works while no replica does.
    pub fn ignore_metadata(self) -> Self {
        Self { reads_metadata: false, ..self }
    }

    /// Lets requests pass unchecked while no replica answers. By default they fail.
    pub fn fail_open(self) -> Self {
        Self { fails_open: true, ..self }
    }
}

//! The kinds that one node may have.

use std::{fmt, sync::Arc};

use super::kind::Kind;

/// The kinds that a node may have, at any API version. The operator's permissions follow from it.
///
/// ```
/// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
/// # use reconcilia::{Allowance, Kind};
/// let allowance = Allowance::only([Kind::of::<Deployment>(), Kind::of::<Service>()]);
/// ```
#[derive(Debug, Clone)]
pub struct Allowance(Option<Arc<[Kind]>>);

impl Allowance {
    /// These kinds, and no other.
    pub fn only(kinds: impl IntoIterator<Item = Kind>) -> Self {
        Self(Some(kinds.into_iter().collect()))
    }

    /// Every kind. That takes the rights of a cluster's administrator.
    pub fn any() -> Self {
        Self(None)
    }

    /// `None` stands for any.
    pub(crate) fn kinds(&self) -> Option<&[Kind]> {
        self.0.as_deref()
    }

    pub(crate) fn allows(&self, group: &str, name: &str) -> bool {
        self.kinds().is_none_or(|kinds| kinds.iter().any(|kind| kind.is(group, name)))
    }

    pub(crate) fn allows_kind(&self, kind: &Kind) -> bool {
        self.allows(kind.group(), kind.name())
    }

    /// For a name such as `Deployment.apps`.
    pub(crate) fn allows_qualified(&self, qualified: &str) -> bool {
        let (name, group) = qualified.split_once('.').unwrap_or((qualified, ""));
        self.allows(group, name)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.kinds().is_none_or(|kinds| kinds.iter().any(|kind| other.allows_kind(kind)))
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        Self(self.kinds().zip(other.kinds()).map(|(these, those)| [these, those].concat().into()))
    }
}

/// It reads as `Deployment.apps, Service` or as `any kind`.
impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kinds() {
            Some(kinds) => f.write_str(&Vec::from_iter(kinds.iter().map(Kind::qualified)).join(", ")),
            None => f.write_str("any kind"),
        }
    }
}

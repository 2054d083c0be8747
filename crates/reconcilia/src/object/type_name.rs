//! A kind as a text names it, before the server has said what that is.

use std::fmt;

use super::{
    key::check_dns_label,
    kind::{Kind, group_of},
};

/// The `apiVersion` and the `kind` of an object. Both can stand in a URL and in a list of kinds.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TypeName {
    api_version: String,
    kind: String,
}

impl TypeName {
    pub fn new(api_version: &str, kind: &str) -> Result<Self, String> {
        let is_label = |text: &str| check_dns_label("", text).is_ok();
        let is_version = match api_version.split_once('/') {
            Some((group, version)) => group.len() <= 253 && group.split('.').all(is_label) && is_label(version),
            None => is_label(api_version),
        };
        if !is_version {
            return Err("its apiVersion is not one such as v1 or apps/v1".into());
        }
        if !is_label(&kind.to_ascii_lowercase()) {
            return Err("its kind is not a name such as ConfigMap".into());
        }
        Ok(Self { api_version: api_version.into(), kind: kind.into() })
    }

    pub fn api_version(&self) -> &str {
        &self.api_version
    }

    pub fn group(&self) -> &str {
        group_of(&self.api_version)
    }

    pub fn name(&self) -> &str {
        &self.kind
    }

    /// Whether `kind` is this one, at this very version.
    pub fn is(&self, kind: &Kind) -> bool {
        kind.api_version() == self.api_version && kind.name() == self.kind
    }

    /// A kind that is good for an address, and not for a request.
    pub fn with_scope(&self, is_namespaced: bool) -> Kind {
        Kind::new(&self.api_version, &self.kind, "", is_namespaced)
    }
}

/// It reads as `Deployment in apps/v1`.
impl fmt::Display for TypeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.kind, self.api_version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_passes_that_could_change_a_path_or_a_list() {
        assert!(TypeName::new("v1", "ConfigMap").is_ok() && TypeName::new("a.b-c.io/v1beta1", "S3-Bucket").is_ok());
        for api_version in ["", "..", "../v1", "apps/..", "apps/v1/pods", "/v1", "apps/", "a..b/v1", "v1?x", "A/v1"] {
            assert!(TypeName::new(api_version, "Cup").is_err(), "{api_version}");
        }
        for kind in ["", "Cup,Secret", "Cup.apps", "Cup/status", "Cup\n", &"C".repeat(64)] {
            assert!(TypeName::new("v1", kind).is_err(), "{kind}");
        }
    }
}

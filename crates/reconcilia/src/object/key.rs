//! The name of an object within its kind.

use std::{fmt, sync::Arc};

use kube_runtime::reflector::{Lookup, ObjectRef};

/// An object's namespace, if it has one, and its name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    namespace: Option<Arc<str>>,
    name: Arc<str>,
}

impl Key {
    /// An object in a namespace.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self::at(Some(namespace), name)
    }

    /// An object without a namespace. Where an observed node names a namespaced kind, the primary's is filled in.
    pub fn named(name: &str) -> Self {
        Self::at(None, name)
    }

    /// The key of `object`.
    pub fn of(object: &impl kube::Resource) -> Self {
        Self::at(object.meta().namespace.as_deref(), object.meta().name.as_deref().unwrap_or_default())
    }

    pub(crate) fn at(namespace: Option<&str>, name: &str) -> Self {
        Self { namespace: namespace.map(Arc::from), name: name.into() }
    }

    /// Reads `namespace/name` or `name`.
    pub(crate) fn parse(text: &str) -> Self {
        text.split_once('/').map_or_else(|| Self::named(text), |(namespace, name)| Self::new(namespace, name))
    }

    /// The namespace, or `None` for a cluster-scoped object.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Says why this key cannot stand in a URL. The server has further rules per kind.
    pub(crate) fn check(&self) -> Result<(), String> {
        if let Some(namespace) = self.namespace() {
            check_dns_label("namespace", namespace)?;
        }
        if matches!(self.name(), "" | "." | "..") || self.name.contains(['/', '%']) {
            return Err(format!("{:?} is not a valid name", self.name));
        }
        Ok(())
    }
}

pub(crate) fn check_dns_label(what: &str, text: &str) -> Result<(), String> {
    let allowed = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if allowed && (1..=63).contains(&text.len()) && !text.starts_with('-') && !text.ends_with('-') {
        return Ok(());
    }
    Err(format!("{text:?} is not a valid {what}; use 1 to 63 of a-z, 0-9 and inner dashes"))
}

/// The names of most kinds must be such.
pub(crate) fn check_dns_subdomain(what: &str, text: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    let is_part = |part: &str| !part.is_empty() && part.bytes().all(is_allowed) && part.trim_matches('-') == part;
    if text.len() <= 253 && text.split('.').all(is_part) {
        return Ok(());
    }
    Err(format!("{text:.300?} is not a valid name of a {what}; use 1 to 253 of a-z, 0-9, and inner dashes and dots"))
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl<K: Lookup> From<ObjectRef<K>> for Key {
    fn from(reference: ObjectRef<K>) -> Self {
        Self::at(reference.namespace.as_deref(), &reference.name)
    }
}

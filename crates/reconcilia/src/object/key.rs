//! The name of an object within its kind.

use std::{cmp::Ordering, fmt};

use arcstr::ArcStr;
use kube_runtime::reflector::{Lookup, ObjectRef};

/// An object's namespace, if it has one, and its name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    /// `namespace/name`, or `name`. Caches and indexes hold several keys for each object, so a key is small.
    text: ArcStr,
    /// Where the name begins. Either part may have a slash in it until the key has been checked.
    name_at: usize,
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
        match namespace {
            Some(namespace) => Self { text: [namespace, "/", name].concat().into(), name_at: namespace.len() + 1 },
            None => Self { text: name.into(), name_at: 0 },
        }
    }

    /// Reads `namespace/name` or `name`.
    pub(crate) fn parse(text: &str) -> Self {
        text.split_once('/').map_or_else(|| Self::named(text), |(namespace, name)| Self::new(namespace, name))
    }

    /// The namespace, or `None` for a cluster-scoped object.
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.text[..self.name_at.checked_sub(1)?])
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.text[self.name_at..]
    }

    /// Says why this key cannot stand in a URL. The server has further rules per kind.
    pub(crate) fn check(&self) -> Result<(), String> {
        if let Some(namespace) = self.namespace() {
            check_dns_label("namespace", namespace)?;
        }
        if matches!(self.name(), "" | "." | "..") || self.name().contains(['/', '%']) {
            return Err(format!("{:?} is not a valid name", self.name()));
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

/// By namespace, and then by name.
impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        // Namespaces of one length end at the same place in both texts.
        if self.name_at == other.name_at {
            self.text.cmp(&other.text)
        } else {
            self.namespace().cmp(&other.namespace())
        }
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("namespace", &self.namespace()).field("name", &self.name()).finish()
    }
}

impl<K: Lookup> From<ObjectRef<K>> for Key {
    fn from(reference: ObjectRef<K>) -> Self {
        Self::at(reference.namespace.as_deref(), &reference.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_compare_as_their_parts_do_whatever_those_hold() {
        let texts = ["", "/", "a", "a-", "a/", "a/b", "/b", "a0", "b", "é"];
        let namespaces = [None].into_iter().chain(texts.map(Some));
        let all = Vec::from_iter(namespaces.flat_map(|namespace| texts.map(|name| (namespace, name))));
        for parts in &all {
            let key = Key::at(parts.0, parts.1);
            assert_eq!((key.namespace(), key.name()), *parts);
            for others in &all {
                let other = Key::at(others.0, others.1);
                assert_eq!((key.cmp(&other), key == other), (parts.cmp(others), parts == others));
            }
        }
    }
}

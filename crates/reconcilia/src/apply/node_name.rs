//! How an author names a node.

use std::{fmt, marker::PhantomData};

/// The name of a node whose live objects are `T`s. As a constant, it lets any handler read them.
///
/// ```
/// # use k8s_openapi::api::core::v1::Service;
/// const SERVICE: reconcilia::NodeName<Service> = reconcilia::NodeName::new("service");
/// ```
///
/// The name is stored in each dependent's marker. Where nothing reads the node, a `&str` will do.
pub struct NodeName<T>(pub(crate) &'static str, PhantomData<fn() -> T>);

impl<T> NodeName<T> {
    /// A name, which no other node of the workflow may have.
    pub const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }
}

impl<T> From<&'static str> for NodeName<T> {
    fn from(name: &'static str) -> Self {
        Self::new(name)
    }
}

impl<T> AsRef<str> for NodeName<T> {
    fn as_ref(&self) -> &str {
        self.0
    }
}

impl<T> Clone for NodeName<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for NodeName<T> {}

impl<T> fmt::Debug for NodeName<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

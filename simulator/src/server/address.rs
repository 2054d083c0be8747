//! The kinds that are served, and where an object is.

use std::fmt;

/// A kind that is served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Kind {
    Namespace,
    ConfigMap,
    Secret,
    Job,
    /// No Job has one, but a run looks for its output there.
    Pod,
    Lease,
    Event,
    /// The workload's primary.
    Site,
    /// A custom dependent that takes time to become ready.
    Shard,
    /// The workload's external thing. The broker that keeps these is a second server, which is never restored.
    Queue,
}

impl Kind {
    const ALL: [Self; 10] = {
        use Kind::*;
        [Namespace, ConfigMap, Secret, Job, Pod, Lease, Event, Site, Shard, Queue]
    };

    pub(crate) fn api_version(self) -> &'static str {
        match self {
            Self::Namespace | Self::ConfigMap | Self::Secret | Self::Pod | Self::Event => "v1",
            Self::Job => "batch/v1",
            Self::Lease => "coordination.k8s.io/v1",
            Self::Site | Self::Shard => "simulator.reconcilia.dev/v1",
            Self::Queue => "broker.reconcilia.dev/v1",
        }
    }

    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Namespace => "namespaces",
            Self::ConfigMap => "configmaps",
            Self::Secret => "secrets",
            Self::Job => "jobs",
            Self::Pod => "pods",
            Self::Lease => "leases",
            Self::Event => "events",
            Self::Site => "sites",
            Self::Shard => "shards",
            Self::Queue => "queues",
        }
    }

    pub(super) fn find(api_version: &str, plural: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.api_version() == api_version && kind.plural() == plural)
    }

    /// As discovery lists them.
    pub(super) fn core_resources() -> Vec<serde_json::Value> {
        let resource = |kind: Self| {
            let (name, namespaced) = (format!("{kind:?}"), kind != Self::Namespace);
            serde_json::json!({"kind": name, "name": kind.plural(), "namespaced": namespaced, "singularName": "", "verbs": []})
        };
        Self::ALL.into_iter().filter(|kind| kind.api_version() == "v1").map(resource).collect()
    }

    pub(super) fn is_custom(self) -> bool {
        matches!(self, Self::Site | Self::Shard | Self::Queue)
    }

    /// Whether it has a generation and the status subresource.
    pub(super) fn has_status(self) -> bool {
        matches!(self, Self::Job | Self::Site | Self::Shard)
    }

    /// Whether the operator makes objects of it for a primary.
    pub(crate) fn is_dependent(self) -> bool {
        matches!(self, Self::ConfigMap | Self::Secret | Self::Job | Self::Shard | Self::Queue)
    }
}

/// An object's place. The namespace of a cluster-scoped object is empty, and so is the name of a collection.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Address {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Address {
    #[allow(missing_docs)]
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into() }
    }

    /// Its URL's path.
    pub fn path(&self) -> String {
        let Self { kind, namespace, name } = self;
        let root = if kind.api_version() == "v1" { "api" } else { "apis" };
        let place = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        let slash = if name.is_empty() { "" } else { "/" };
        format!("/{root}/{}{place}/{}{slash}{name}", kind.api_version(), kind.plural())
    }

    pub(super) fn of_namespace(&self) -> Option<Self> {
        (!self.namespace.is_empty()).then(|| Self::new(Kind::Namespace, "", &self.namespace))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&*self.namespace, &*self.name) {
            (_, "") => f.write_str(self.kind.plural()),
            ("", name) => write!(f, "{:?} {name}", self.kind),
            (namespace, name) => write!(f, "{:?} {namespace}/{name}", self.kind),
        }
    }
}

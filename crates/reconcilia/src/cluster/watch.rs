//! How an author narrows a watch.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    cache::{Cache, CacheSpec, Content, Scope},
    cluster::Cluster,
    clusters::Clusters,
};
use crate::object::{Kind, Namespaces, check_dns_label};

/// Which objects of a kind are watched. By default, all in the namespaces where primaries are watched.
///
/// ```
/// # use reconcilia::Watch;
/// let watch = Watch::new().namespace("vault").labels("shared=true").metadata_only();
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Watch {
    namespaces: BTreeSet<String>,
    labels: String,
    fields: String,
    metadata_only: bool,
    client: Option<kube::Client>,
}

impl Watch {
    /// Everything in the namespaces where primaries are watched.
    pub fn new() -> Self {
        Self::default()
    }

    /// Watches this namespace instead. Call it again for more.
    pub fn namespace(mut self, namespace: &str) -> Self {
        self.namespaces.insert(namespace.into());
        self
    }

    /// Only what matches this label selector.
    pub fn labels(mut self, selector: &str) -> Self {
        self.labels = selector.into();
        self
    }

    /// Only what matches this field selector.
    pub fn fields(mut self, selector: &str) -> Self {
        self.fields = selector.into();
        self
    }

    /// Caches only metadata. An observed node then fetches the objects that it names, once per change.
    pub fn metadata_only(mut self) -> Self {
        self.metadata_only = true;
        self
    }

    /// Watches through this client, in all namespaces unless some are named. It may be another cluster's.
    pub fn through(mut self, client: kube::Client) -> Self {
        self.client = Some(client);
        self
    }

    pub(crate) fn is_metadata_only(&self) -> bool {
        self.metadata_only
    }

    pub(crate) fn scope(&self) -> Scope {
        match self.namespaces.is_empty() {
            true if self.is_remote() => Scope::Fixed(Namespaces::All),
            true => Scope::WATCHED,
            false => Scope::Fixed(Namespaces::Only(self.namespaces.clone())),
        }
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.client.is_some()
    }

    pub(crate) fn spec(&self, kind: &Kind) -> Result<CacheSpec, String> {
        self.namespaces.iter().try_for_each(|namespace| check_dns_label("namespace", namespace))?;
        let content = if self.metadata_only { Content::Metadata } else { Content::Object };
        Ok(CacheSpec {
            fields: self.fields.clone(),
            content,
            ..CacheSpec::new(kind, self.labels.parse()?, self.scope())
        })
    }

    /// The cluster that is watched. Each call adds a remote one anew.
    pub(crate) fn connect(&self, clusters: &Clusters) -> Arc<Cluster> {
        self.client.clone().map_or_else(|| clusters.home(), |client| clusters.add(client))
    }

    pub(crate) fn open(&self, kind: &Kind, clusters: &Clusters) -> Result<Arc<Cache>, String> {
        Ok(self.connect(clusters).cache(self.spec(kind)?))
    }

    /// Opens a cache that its caller has to close.
    pub(crate) fn open_on_demand(&self, kind: &Kind, cluster: &Cluster) -> Result<Arc<Cache>, String> {
        Ok(cluster.cache(CacheSpec { is_on_demand: true, ..self.spec(kind)? }))
    }

    /// Fails if it is wrong for any kind.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.spec(&Kind::config_maps()).map(drop)
    }
}

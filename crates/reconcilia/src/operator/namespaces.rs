//! Keeps the set of watched namespaces in step with a label selector, or with the author's stream.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::{
    StreamExt,
    stream::{BoxStream, Fuse},
};
use k8s_openapi::api::core::v1::Namespace;
use tokio::sync::Notify;

use super::{controllers::Controllers, definition::NamespaceSets, error::Error, options::Options};
use crate::{
    cluster::{Cache, CacheSpec, Cluster, Clusters, Content, Scope},
    object::{Kind, Namespaces, Object, Selector, check_dns_label},
};

/// How long a command waits for the first set from the author's stream.
const PATIENCE: Duration = Duration::from_secs(30);

type Names = BTreeSet<String>;

enum Source {
    Fixed(Namespaces),
    Labels { clusters: Box<Clusters>, cache: Arc<Cache>, selector: Selector, changed: Arc<Notify> },
    Stream { sets: Fuse<BoxStream<'static, Namespaces>>, latest: Namespaces, may_be_all: bool },
}

pub(super) struct NamespaceFollower<'a> {
    controllers: &'a Controllers,
    source: Source,
    watched: Names,
    /// Whether a namespace is watched although it is no longer active.
    is_draining: bool,
}

impl<'a> NamespaceFollower<'a> {
    pub fn new(
        controllers: &'a Controllers,
        client: kube::Client,
        options: &Options,
        sets: Option<NamespaceSets>,
    ) -> Result<Self, Error> {
        let source = match (sets, &options.namespace_selector) {
            (Some(NamespaceSets { sets, may_be_all }), _) => {
                Source::Stream { sets: sets.fuse(), latest: Namespaces::NONE, may_be_all }
            }
            (None, None) => Source::Fixed(options.watched().map_or(Namespaces::All, Namespaces::Only)),
            (None, Some(selector)) => {
                let selector = selector.parse().map_err(Error::Setup)?;
                let clusters = Box::new(Clusters::new(client, controllers.shared.clusters.settings.clone()));
                let spec = CacheSpec::new(&Kind::of::<Namespace>(), Selector::default(), Scope::WATCHED);
                let cache = clusters.home().cache(CacheSpec { content: Content::Metadata, ..spec });
                let changed = Arc::new(Notify::new());
                let notify = changed.clone();
                cache.listen(move |_| notify.notify_one());
                clusters.follow(&Namespaces::All);
                Source::Labels { clusters, cache, selector, changed }
            }
        };
        Ok(Self { controllers, source, watched: Names::new(), is_draining: false })
    }

    /// The cluster through which the namespaces are watched, if they are.
    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        if let Source::Labels { clusters, .. } = &self.source { Some(clusters.home()) } else { None }
    }

    /// Starts the watches, once it is known where.
    pub async fn start(&mut self) {
        match &self.source {
            Source::Fixed(_) => {}
            Source::Labels { clusters, cache, .. } => clusters.until(|| cache.is_filled()).await,
            Source::Stream { .. } => self.source.changed().await,
        }
        self.update();
    }

    /// The same for a command, which must neither wait for ever nor guess.
    pub async fn start_or_fail(&mut self) -> anyhow::Result<()> {
        match &mut self.source {
            Source::Fixed(_) => {}
            Source::Labels { clusters, cache, .. } => {
                clusters.until(|| cache.is_filled() || !cache.problems().is_empty()).await;
                ensure!(cache.is_filled(), "{}", cache.problems().join("; "));
            }
            Source::Stream { sets, latest, may_be_all } => {
                // A command acts on all that it watches.
                *may_be_all = false;
                let stream = "the stream of `follow_namespaces`";
                let first = tokio::time::timeout(PATIENCE, sets.next()).await.ok().with_context(|| {
                    format!("{stream} gave no set of namespaces within {}", humantime::format_duration(PATIENCE))
                })?;
                *latest = valid(first.with_context(|| format!("{stream} ended before it gave a set of namespaces"))?);
            }
        }
        self.update();
        Ok(())
    }

    pub async fn follow(&mut self) -> Infallible {
        loop {
            tokio::select! {
                biased;
                () = self.source.changed() => {}
                () = tokio::time::sleep(Duration::from_secs(1)), if self.is_draining => {}
            }
            self.update();
            // A stream that is always ready must not keep the controllers from being polled.
            tokio::task::yield_now().await;
        }
    }

    /// A namespace that is no longer active stays watched while a finalizer of ours is in it.
    fn update(&mut self) {
        let Controllers { shared, all: controllers, .. } = self.controllers;
        let (active, mut watched): (Names, Names) = match &self.source {
            Source::Fixed(namespaces) => {
                *shared.active.write() = namespaces.clone();
                return shared.clusters.follow(namespaces);
            }
            Source::Stream { latest: Namespaces::Only(latest), may_be_all: false, .. } => {
                (latest.clone(), latest.clone())
            }
            Source::Stream { latest, .. } => {
                self.activate(latest);
                return shared.clusters.follow(&Namespaces::All);
            }
            Source::Labels { cache, selector, .. } => {
                let all = cache.all();
                let names = |test: &dyn Fn(&Object) -> bool| {
                    all.iter().filter(|namespace| test(namespace)).map(|it| it.key.name().to_owned()).collect()
                };
                // A namespace that is terminating may have lost its labels while we were down.
                (names(&|it| selector.matches(it)), names(&|it| it.deleting || selector.matches(it)))
            }
        };
        self.activate(&Namespaces::Only(active.clone()));
        let needs_us = |namespace: &&String| controllers.iter().any(|controller| controller.has_business_in(namespace));
        let draining: Vec<_> = self.watched.difference(&watched).filter(needs_us).cloned().collect();
        watched.extend(draining);
        shared.clusters.follow(&Namespaces::Only(watched.clone()));
        self.is_draining = !watched.is_subset(&active);
        self.watched = watched;
    }

    fn activate(&self, active: &Namespaces) {
        let was_active = std::mem::replace(&mut *self.controllers.shared.active.write(), active.clone());
        if was_active != *active {
            self.controllers.all.iter().for_each(|controller| controller.readmit());
        }
    }
}

impl Source {
    async fn changed(&mut self) {
        match self {
            Self::Labels { changed, .. } => return changed.notified().await,
            Self::Stream { sets, latest, .. } => {
                if let Some(set) = sets.next().await {
                    return *latest = valid(set);
                }
            }
            Self::Fixed(_) => {}
        }
        std::future::pending().await
    }
}

fn valid(mut namespaces: Namespaces) -> Namespaces {
    if let Namespaces::Only(names) = &mut namespaces {
        names.retain(|name| check_dns_label("namespace", name).inspect_err(|why| tracing::warn!("{why}")).is_ok());
    }
    namespaces
}

impl Drop for NamespaceFollower<'_> {
    fn drop(&mut self) {
        if let Source::Labels { clusters, .. } = &self.source {
            clusters.close();
        }
    }
}

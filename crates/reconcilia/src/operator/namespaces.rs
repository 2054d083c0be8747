//! Keeps the set of watched namespaces in step with a label selector, or with the author's stream.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::Namespace;
use tokio::sync::Notify;

use super::{Error, Options, runtime::Runtime};
use crate::{
    cluster::{Cache, CacheSpec, Clusters, Content, Scope},
    object::Selector,
    object::{Kind, check_dns_label},
};

type Names = BTreeSet<String>;

enum Source {
    Fixed(Option<Names>),
    Labels { caches: Box<Clusters>, cache: Arc<Cache>, selector: Selector, changed: Arc<Notify> },
    Stream(futures::stream::Fuse<BoxStream<'static, Names>>, Names),
}

pub(super) struct Namespaces<'a> {
    runtime: &'a Runtime,
    source: Source,
    watched: Names,
}

impl<'a> Namespaces<'a> {
    pub fn new(
        runtime: &'a Runtime,
        client: kube::Client,
        options: &Options,
        sets: Option<BoxStream<'static, Names>>,
    ) -> Result<Self, Error> {
        let source = match (sets, &options.namespace_selector) {
            (Some(sets), _) => Source::Stream(sets.fuse(), Names::new()),
            (None, None) => Source::Fixed(options.watched()),
            (None, Some(selector)) => {
                let caches = Box::new(Clusters::new(client, runtime.shared.caches.settings.clone()));
                let spec = CacheSpec::new(&Kind::of::<Namespace>(), Selector::default(), Scope::WATCHED);
                let (cache, changed) =
                    (caches.home().cache(CacheSpec { content: Content::Metadata, ..spec }), Arc::new(Notify::new()));
                let notify = changed.clone();
                cache.listen(move |_| notify.notify_one());
                caches.follow(&crate::object::Namespaces::All);
                Source::Labels { caches, cache, selector: selector.parse().map_err(Error::Setup)?, changed }
            }
        };
        Ok(Self { runtime, source, watched: Names::new() })
    }

    pub fn cluster(&self) -> Option<Arc<crate::cluster::Cluster>> {
        if let Source::Labels { caches, .. } = &self.source { Some(caches.home()) } else { None }
    }

    /// Starts the watches, once it is known where.
    pub async fn start(&mut self) {
        match &self.source {
            Source::Fixed(watched) => {
                return self
                    .runtime
                    .shared
                    .caches
                    .follow(&watched.clone().map_or(crate::object::Namespaces::All, crate::object::Namespaces::Only));
            }
            Source::Labels { caches, cache, .. } => caches.until(|| cache.is_filled()).await,
            Source::Stream(..) => self.source.changed().await,
        }
        self.update();
    }

    /// The same, for a command that must not wait for a permission.
    pub async fn start_or_fail(&mut self) -> anyhow::Result<()> {
        if let Source::Labels { caches, cache, .. } = &self.source {
            caches.until(|| cache.is_filled() || !cache.problems().is_empty()).await;
            anyhow::ensure!(cache.is_filled(), "{}", cache.problems().join("; "));
        }
        self.start().await;
        Ok(())
    }

    pub async fn follow(&mut self) -> Infallible {
        loop {
            let is_draining =
                self.runtime.shared.active.read().as_ref().is_some_and(|active| !self.watched.is_subset(active));
            tokio::select! {
                () = self.source.changed() => {}
                () = tokio::time::sleep(Duration::from_secs(1)), if is_draining => {}
            }
            self.update();
        }
    }

    /// A namespace that is no longer active stays watched while a finalizer of ours is in it.
    fn update(&mut self) {
        let (active, mut watched): (Names, Names) = match &self.source {
            Source::Fixed(_) => return,
            Source::Stream(_, active) => (active.clone(), active.clone()),
            Source::Labels { cache, selector, .. } => {
                let all = cache.all();
                let names = |test: &dyn Fn(&crate::object::Object) -> bool| {
                    all.iter()
                        .filter(|namespace| test(namespace))
                        .map(|namespace| namespace.key.name().to_owned())
                        .collect()
                };
                // One that terminates may have lost its labels while we were down.
                (
                    names(&|namespace| selector.matches(namespace)),
                    names(&|namespace| namespace.deleting || selector.matches(namespace)),
                )
            }
        };
        let Runtime { shared, controllers } = self.runtime;
        if shared.active.write().replace(active.clone()) != Some(active) {
            controllers.iter().for_each(|controller| controller.readmit());
        }
        let needs_us = |namespace: &&String| controllers.iter().any(|controller| controller.has_business_in(namespace));
        let draining: Vec<_> = self.watched.difference(&watched).filter(needs_us).cloned().collect();
        watched.extend(draining);
        shared.caches.follow(&crate::object::Namespaces::Only(watched.clone()));
        self.watched = watched;
    }
}

impl Source {
    async fn changed(&mut self) {
        match self {
            Self::Labels { changed, .. } => return changed.notified().await,
            Self::Stream(sets, active) => {
                if let Some(set) = sets.next().await {
                    let is_valid = |name: &String| {
                        check_dns_label("namespace", name).inspect_err(|why| tracing::warn!("{why}")).is_ok()
                    };
                    return *active = set.into_iter().filter(is_valid).collect();
                }
            }
            Self::Fixed(_) => {}
        }
        std::future::pending().await
    }
}

impl Drop for Namespaces<'_> {
    fn drop(&mut self) {
        if let Source::Labels { caches, .. } = &self.source {
            caches.close();
        }
    }
}

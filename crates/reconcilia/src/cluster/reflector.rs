//! Keeps one namespace of a cache filled: it lists, and then watches, for ever.
//!
//! This takes the place of kube-runtime's `watcher`, because the store needs the list's resourceVersion and the
//! bookmarks to tell when the watch has passed one of our writes, and `watcher` hides both.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    cache::{Cache, Content, Epoch, Health},
    client::Client,
    collection::{self, Query, WatchEvent},
    discovery,
    error::ApiError,
    store::{ALL_NAMESPACES, Store},
};
use crate::{
    environment::Environment,
    failure::Backoff,
    object::{Object, Packer},
};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(100), most: Duration::from_secs(10) };

pub(super) struct Reflector {
    pub client: Arc<Client>,
    pub cache: Arc<Cache>,
    pub namespace: String,
    pub epoch: Epoch,
    pub watch_timeout: Duration,
    pub environment: Environment,
}

impl Reflector {
    pub async fn run(self) {
        let mut packer = Packer::default();
        let mut resume = None;
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let result = self.list_and_watch(&mut resume, &mut packer).await;
            // Only a watch that lasted resets the backoff, so that one which ends at once cannot spin.
            failures = if began.elapsed() >= Duration::from_secs(1) && resume.is_some() { 0 } else { failures + 1 };
            if let Err(error) = result {
                // A 410 says that the version is too old, and a 504 that it is too new, as after a restore of etcd.
                let expired = matches!(error.code(), Some(410 | 504));
                let was_watching = (expired || error.is_not_served()) && resume.take().is_some();
                if !was_watching {
                    self.report_failure(&error).await;
                }
            }
            if failures > 0 {
                let _ =
                    tokio::time::timeout(BACKOFF.after(failures, &self.environment), self.cache.retry.notified()).await;
            }
        }
    }

    fn query(&self) -> Query {
        let spec = &self.cache.spec;
        Query {
            labels: spec.labels.to_string(),
            fields: spec.fields.clone(),
            metadata_only: spec.content == Content::Metadata,
            ..Query::new(&spec.kind, Some(&*self.namespace).filter(|namespace| *namespace != ALL_NAMESPACES))
        }
    }

    /// Only what the watch shows is packed, since the answer to a write stays just until its echo.
    fn for_store(&self, object: Object, packer: &mut Packer) -> Arc<Object> {
        Arc::new(self.cache.trim(&object).unwrap_or(object).packed(packer))
    }

    /// Lists if there is no version to resume from, and then reads one watch to its end.
    async fn list_and_watch(&self, resume: &mut Option<String>, packer: &mut Packer) -> Result<(), ApiError> {
        let from = match resume {
            Some(version) => version.clone(),
            None => resume.insert(self.list(packer).await?).clone(),
        };
        let opened = || {
            if self.cache.report(&self.namespace, |health| health.problem = None).problem.is_some() {
                tracing::info!("watching {} again", self.cache.spec.kind.resource());
            }
        };
        let each = |event: WatchEvent| {
            let (WatchEvent::Applied(object) | WatchEvent::Removed(object) | WatchEvent::Bookmark(object)) = &event;
            let version = object.version;
            *resume = Some(if version == 0 { object.meta().resource_version } else { version.to_string() });
            let advance = |store: &mut Store| store.advance(&self.namespace, version);
            match event {
                WatchEvent::Applied(object) => {
                    let object = self.for_store(object, packer);
                    self.cache.edit(|store| {
                        advance(store);
                        store.applied(object)
                    });
                }
                WatchEvent::Removed(object) => {
                    let last = Arc::new(self.cache.trim(&object).unwrap_or(object));
                    self.cache.edit(|store| {
                        advance(store);
                        store.removed(last)
                    });
                }
                WatchEvent::Bookmark(_) => self.cache.with_store(advance),
            }
        };
        collection::watch(&self.client, &self.query(), &from, self.watch_timeout, opened, each).await
    }

    async fn list(&self, packer: &mut Packer) -> Result<String, ApiError> {
        let initial = self.cache.report(&self.namespace, |_| {}).listed_in.is_none();
        let mut relist = self.cache.with_store(Store::begin_relist);
        let each = |object| {
            let object = self.for_store(object, packer);
            self.cache.edit(|store| {
                let mut changes = store.listed(&mut relist, object);
                changes.iter_mut().for_each(|change| (change.initial, change.listed) = (initial, true));
                changes
            });
        };
        let version = collection::list(&self.client, &self.query(), each).await?;
        self.cache.edit(|store| store.end_relist(relist, &self.namespace, version.parse().unwrap_or(0)));
        self.cache.report(&self.namespace, |health| {
            *health = Health { listed_in: Some(self.epoch), unserved: false, problem: health.problem.take() };
        });
        Ok(version)
    }

    async fn report_failure(&self, error: &ApiError) {
        let kind = &self.cache.spec.kind;
        let mut problem = error.to_string();
        let mut unserved = false;
        // A 404 may mean only that our version is not served, while the objects live on under another.
        if error.is_not_served() {
            match discovery::find_kind(&self.client, &kind.qualified()).await {
                Ok(None) => unserved = true,
                Ok(Some(other)) if other.api_version() != kind.api_version() => {
                    problem =
                        format!("{} is served as {}, not {}", kind.resource(), other.api_version(), kind.api_version());
                }
                Ok(Some(_)) => {}
                Err(error) => problem = error.to_string(),
            }
        }
        if unserved {
            self.cache.empty(&self.namespace);
        }
        let before = self.cache.report(&self.namespace, |health| {
            let listed_in = if unserved { Some(self.epoch) } else { health.listed_in };
            *health = Health { listed_in, unserved, problem: Some(problem.clone()) };
        });
        if before.problem.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }
}

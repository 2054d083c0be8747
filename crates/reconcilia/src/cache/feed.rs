//! Lists, then watches, for ever.
//!
//! This takes the place of kube-runtime's `watcher`, because the store needs the list's resourceVersion and the
//! bookmarks to tell when the watch has passed one of our writes, and `watcher` hides both.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::watched::{Cache, Health};
use crate::{
    api::{ApiError, Object, Packer, Query, WatchEvent},
    failure::Backoff,
};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(100), most: Duration::from_secs(10) };

pub(super) async fn run(cache: Arc<Cache>, namespace: String) {
    let feed = Feed { query: cache.query(&namespace), cache, namespace, packer: Mutex::default() };
    let mut resume = None;
    let mut failures = 0;
    loop {
        let began = Instant::now();
        let result = feed.follow(&mut resume).await;
        // Only a watch that lasted resets the backoff, so that one which ends at once cannot spin.
        failures = if began.elapsed() >= Duration::from_secs(1) && resume.is_some() { 0 } else { failures + 1 };
        if let Err(error) = result {
            // 410: the version is too old. 504: it is too new, as after a restore of etcd.
            let expired = matches!(error.code(), Some(410 | 504));
            let was_watching = (expired || error.is_not_served()) && resume.take().is_some();
            if !was_watching {
                feed.failed(&error).await;
            }
        }
        if failures > 0 {
            tokio::time::sleep(BACKOFF.after(failures)).await;
        }
    }
}

struct Feed {
    cache: Arc<Cache>,
    namespace: String,
    query: Query,
    packer: Mutex<Packer>,
}

impl Feed {
    /// Only what the watch shows is packed. An answer to a write stays just until its echo.
    fn keep(&self, object: Object) -> Arc<Object> {
        Arc::new(self.cache.trim(&object).unwrap_or(object).packed(&mut self.packer.lock()))
    }

    /// Lists if there is no version to resume from, and then reads one watch to its end.
    async fn follow(&self, resume: &mut Option<String>) -> Result<(), ApiError> {
        let from = match resume {
            Some(version) => version.clone(),
            None => resume.insert(self.list().await?).clone(),
        };
        let opened = || {
            if self.cache.report(&self.namespace, |health| health.problem = None).problem.is_some() {
                tracing::info!("watching {} again", self.query.kind.resource());
            }
        };
        let each = |event: WatchEvent| {
            let (WatchEvent::Applied(object) | WatchEvent::Removed(object) | WatchEvent::Bookmark(object)) = &event;
            let version = object.version;
            *resume = Some(if version == 0 { object.meta().resource_version } else { version.to_string() });
            self.cache.edit(|store| {
                store.advance(&self.namespace, version);
                match event {
                    WatchEvent::Applied(object) => store.applied(self.keep(object)),
                    WatchEvent::Removed(object) => store.removed(Arc::new(self.cache.trim(&object).unwrap_or(object))),
                    WatchEvent::Bookmark(_) => Vec::new(),
                }
            });
        };
        self.cache.api.watch(&self.query, &from, self.cache.watch_length, opened, each).await
    }

    async fn list(&self) -> Result<String, ApiError> {
        let initial = !self.cache.report(&self.namespace, |_| {}).filled;
        let mut relist = Default::default();
        self.cache.edit(|store| {
            relist = store.begin_relist();
            Vec::new()
        });
        let each = |object| {
            self.cache.edit(|store| {
                let mut changes = store.listed(&mut relist, self.keep(object));
                changes.iter_mut().for_each(|change| change.initial = initial);
                changes
            });
        };
        let version = self.cache.api.list(&self.query, each).await?;
        self.cache.edit(|store| store.end_relist(relist, &self.namespace, version.parse().unwrap_or(0)));
        self.cache.report(&self.namespace, |health| {
            *health = Health { filled: true, fresh: true, unserved: false, problem: health.problem.take() };
        });
        Ok(version)
    }

    async fn failed(&self, error: &ApiError) {
        let kind = &self.query.kind;
        let mut problem = error.to_string();
        let mut unserved = false;
        // A 404 may mean only that our version is not served, while the objects live on under another.
        if error.is_not_served() {
            match self.cache.api.discover(&kind.qualified()).await {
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
            let (filled, fresh) = (health.filled || unserved, health.fresh || unserved);
            *health = Health { filled, fresh, unserved, problem: Some(problem.clone()) };
        });
        if before.problem.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }
}

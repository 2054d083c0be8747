//! Keeps one namespace of a cache filled: it lists, and then watches, for ever.
//!
//! This takes the place of kube-runtime's `watcher`, because the store needs the list's resourceVersion and the
//! bookmarks to tell when the watch has passed one of our writes, and `watcher` hides both.
//!
//! A watch is resumed only after it has ended as it was asked to. After any other end the server may have been away
//! and restored, and it would then accept a watch from a version that is yet to come, and send nothing.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use super::{
    cache::Cache,
    client::Client,
    collection::{self, Query, WatchEvent},
    discovery,
    error::{ApiError, Cause},
    health::{Absence, Activity, Epoch},
    recheck::recheck,
    store::{ALL_NAMESPACES, Store},
    timeline::Rewinds,
};
use crate::{environment::Environment, failure::Backoff, object::Object, signal::Signal};

const AFTER_REFUSAL: Backoff = Backoff { first: Duration::from_millis(100), most: Duration::from_secs(10) };
/// A try costs a server that is away nothing, and its return is to be noticed soon.
const AFTER_NO_ANSWER: Backoff = Backoff { most: Duration::from_secs(3), ..AFTER_REFUSAL };
/// Lists that many watches need at one moment are spread over this long.
const SPREAD: Duration = Duration::from_millis(200);
/// A watch that ends sooner has not worked, although it was accepted.
const LASTING: Duration = Duration::from_secs(1);

pub(super) struct Reflector {
    pub client: Arc<Client>,
    pub cache: Arc<Cache>,
    pub namespace: String,
    pub epoch: Signal<Epoch>,
    pub watch_timeout: Duration,
    pub environment: Environment,
}

/// What one try hands on to the next.
struct Position {
    /// The version to watch from. Without one, a list comes first.
    resume: Option<String>,
    tried_at: Instant,
    /// When the server accepted this try's watch.
    opened_at: Option<Instant>,
    /// Whether the last watch was accepted and did not last, so that being accepted proves nothing.
    is_flapping: bool,
    failures: u32,
}

impl Position {
    fn at(resume: Option<String>) -> Self {
        Self { resume, tried_at: Instant::now(), opened_at: None, is_flapping: false, failures: 0 }
    }
}

impl Reflector {
    pub async fn run(self) {
        loop {
            let rewinds = self.cache.rewinds();
            tokio::select! {
                biased;
                () = self.cache.timeline.until(|past| past.rewinds != rewinds) => {}
                () = self.follow(rewinds) => {}
            }
            self.await_list();
            tokio::time::sleep(self.environment.jitter(SPREAD)).await;
        }
    }

    /// Lists and watches for as long as the cluster does not go back in time.
    async fn follow(&self, rewinds: Rewinds) {
        let (mut position, mut was_answered) = (Position::at(None), true);
        loop {
            let Err(error) = self.list_and_watch(&mut position, rewinds).await else { continue };
            if self.cache.rewinds() != rewinds {
                return;
            }
            let is_answered = !matches!(error.cause, Cause::Unanswered(_));
            // Only a watch that lasted resets the backoff, so that one which ends at once cannot spin. So does a
            // server that is back, since it refuses much for a moment.
            let was_opened = position.opened_at.is_some();
            let has_lasted = position.opened_at.is_some_and(|at| at.elapsed() >= LASTING);
            position.is_flapping = was_opened && !has_lasted;
            position.failures = if has_lasted || is_answered && !was_answered { 1 } else { position.failures + 1 };
            let Position { failures, tried_at, .. } = position;
            was_answered = is_answered || was_opened;
            // A 410 says that the version is too old, and a 504 that it is too new.
            let is_expired =
                position.resume.is_some() && (matches!(error.code(), Some(410 | 504)) || error.is_not_served());
            if is_expired {
                tracing::debug!("{error}");
                self.await_list();
            } else if was_opened && failures == 1 {
                tracing::warn!("{error}");
                self.await_list();
            } else {
                let verb = if position.resume.is_some() { "watch" } else { "list" };
                Box::pin(self.report_failure(verb, &error, tried_at, rewinds)).await;
            }
            position.resume.take_if(|_| error.code() != Some(429));
            self.pause(if is_answered { AFTER_REFUSAL } else { AFTER_NO_ANSWER }, failures, tried_at).await;
        }
    }

    /// Waits out the backoff, unless there is reason to think that the try which began then would now succeed.
    async fn pause(&self, backoff: Backoff, failures: u32, tried_at: Instant) {
        tokio::select! {
            biased;
            () = self.cache.retry.notified() => return,
            () = self.cache.timeline.until(|past| past.recovered_at > Some(tried_at)), if failures > 1 => {}
            () = tokio::time::sleep(backoff.after(failures, &self.environment)) => {}
        }
        tokio::time::sleep(self.environment.jitter(SPREAD)).await;
    }

    /// Says that the cache is not to be relied on until a list has ended. A watch that is failing stays so.
    fn await_list(&self) {
        self.cache.report(&self.namespace, |health| {
            if health.problem().is_none() || health.absence.is_some() {
                health.activity = Activity::Listing(Instant::now());
            }
        });
    }

    fn query(&self) -> Query {
        Query::of_cache(&self.cache.spec, Some(&*self.namespace).filter(|namespace| *namespace != ALL_NAMESPACES))
    }

    fn listed_in(&self) -> Option<Epoch> {
        self.cache.report(&self.namespace, |_| {}).listed_in
    }

    /// Lists if there is no version to resume from, and then watches until that fails or needs a new list.
    async fn list_and_watch(&self, position: &mut Position, rewinds: Rewinds) -> Result<(), ApiError> {
        (position.tried_at, position.opened_at) = (Instant::now(), None);
        position.resume.take_if(|_| self.listed_in() < Some(self.epoch.get()));
        if position.resume.is_none() {
            position.resume = Some(self.list(rewinds).await?);
        }
        let watches = async {
            loop {
                self.watch(position).await?;
                *position = Position::at(position.resume.take());
            }
        };
        tokio::select! {
            biased;
            failed = watches => failed,
            () = self.recheck_in_each_epoch() => Ok(()),
        }
    }

    /// Ends when the cache and a list disagree.
    async fn recheck_in_each_epoch(&self) {
        loop {
            let epoch = self.epoch.until(|epoch| self.listed_in() < Some(epoch)).await;
            if !Box::pin(recheck(&self.client, &self.cache, &self.namespace, &self.query())).await {
                return;
            }
            self.cache.report(&self.namespace, |health| health.listed_in = Some(epoch));
        }
    }

    /// Reads one watch to its end.
    async fn watch(&self, Position { resume, opened_at, is_flapping, .. }: &mut Position) -> Result<(), ApiError> {
        let from = resume.clone().unwrap_or_default();
        let accepted = Notify::new();
        let opened = || {
            *opened_at = Some(Instant::now());
            if *is_flapping { accepted.notify_one() } else { self.report_watching() }
        };
        let probation = async {
            accepted.notified().await;
            tokio::time::sleep(LASTING).await;
            self.report_watching();
            pending::<Infallible>().await
        };
        let each = |event: WatchEvent| {
            let (WatchEvent::Applied(object) | WatchEvent::Removed(object) | WatchEvent::Bookmark(object)) = &event;
            let version = object.version;
            *resume = Some(if version == 0 { object.meta().resource_version.clone() } else { version.to_string() });
            let advance = |store: &mut Store| store.advance(&self.namespace, version);
            match event {
                WatchEvent::Applied(object) => match self.cache.foreign_owners(&object) {
                    Some(owners) => self.cache.edit(|store| {
                        advance(store);
                        store.pass_over(&object, owners)
                    }),
                    None => {
                        let object = self.cache.for_store(object);
                        self.cache.edit(|store| {
                            advance(store);
                            store.applied(object)
                        });
                    }
                },
                WatchEvent::Removed(object) => {
                    let last = Arc::new(self.cache.trim(&object).unwrap_or(object).packed_if_large());
                    self.cache.edit(|store| {
                        advance(store);
                        if self.cache.spec.fields.is_empty() {
                            store.removed(last)
                        } else {
                            store.left_or_removed(last)
                        }
                    });
                }
                WatchEvent::Bookmark(_) => self.cache.with_store(advance),
            }
        };
        let query = self.query();
        tokio::select! {
            biased;
            result = collection::watch(&self.client, &query, &from, self.watch_timeout, opened, each) => result,
            never = probation => match never {},
        }
    }

    fn report_watching(&self) {
        let before = self
            .cache
            .report(&self.namespace, |health| (health.activity, health.was_accepted) = (Activity::Watching, true));
        if before.problem().is_some() {
            tracing::info!("watching {} again", self.cache.spec.kind.resource());
            self.note_denial(None);
        }
    }

    /// Takes note of the verb that is denied, if one is.
    fn note_denial(&self, denied: Option<(&str, &Cause)>) {
        // It may be closed before it is ever permitted, and the primary that has asked for it says so itself.
        if self.cache.spec.is_on_demand {
            return;
        }
        for verb in ["list", "watch"] {
            let cause = denied.filter(|(denied, _)| *denied == verb).map(|(_, cause)| cause);
            self.client.denials.note(verb, &self.cache.spec.kind, self.query().namespace.as_deref(), cause);
        }
    }

    async fn list(&self, rewinds: Rewinds) -> Result<String, ApiError> {
        let (cache, before, epoch) = (&self.cache, self.cache.report(&self.namespace, |_| {}), self.epoch.get());
        let mut relist = cache.with_store(Store::begin_relist);
        (relist.initial, relist.rewound) = (before.listed_in.is_none(), before.rewinds != rewinds);
        let each = |object: Object| {
            let is_belied = !relist.rewound && cache.store().is_belied_by(&relist, &object);
            // This is asked second, since its bucket may be given up meanwhile.
            if let Some(owners) = cache.foreign_owners(&object) {
                cache.edit(|store| store.pass_over_listed(&mut relist, &object, owners));
                return cache.note_progress(&self.namespace);
            }
            // The cache has passed over the objects of a bucket that is new to it.
            if is_belied
                && (cache.get(&object.key).is_some() || !cache.portion.share.has_widened_since(before.listed_in))
            {
                cache.timeline.rewind(rewinds, format_args!("{} is older than it was", cache.address(&object.key)));
            }
            if cache.rewinds() == rewinds {
                let object = cache.for_store(object);
                cache.edit(|store| store.listed(&mut relist, object));
                cache.note_progress(&self.namespace);
            }
        };
        let text = collection::list(&self.client, &self.query(), each).await?;
        let (version, known) = (text.parse().unwrap_or(0), cache.store().highest_version(&relist, &self.namespace));
        if !relist.rewound && (1..known).contains(&version) {
            cache.timeline.rewind(rewinds, format_args!("it is at version {version}, and was at {known}"));
        }
        if cache.rewinds() != rewinds {
            return Err(self.query().error("list", Cause::Unanswered("the cluster has gone back in time".into())));
        }
        cache.edit(|store| store.end_relist(relist, &self.namespace, version));
        cache.report(&self.namespace, |health| {
            // A watch that has been failing may be one that can list and not watch.
            if health.problem().is_none() || health.absence.is_some() {
                health.activity = Activity::Watching;
            }
            (health.listed_in, health.rewinds, health.absence) = (Some(epoch), rewinds, None);
        });
        Ok(text)
    }

    /// Finds out what a failure means: that there can be nothing to list, or else what is wrong.
    async fn diagnose(&self, error: &ApiError) -> Result<Absence, String> {
        let kind = &self.cache.spec.kind;
        if self.client.is_for_lack_of(self.query().namespace.as_deref(), &error.cause).await {
            return Ok(Absence::Namespace);
        }
        if !error.is_not_served() {
            return Err(error.to_string());
        }
        // A 404 may mean only that our version is not served, while the objects live on under another.
        match discovery::find_kind(&self.client, &kind.qualified()).await.map_err(|error| error.to_string())? {
            None => Ok(Absence::Kind),
            Some(other) if other.api_version() != kind.api_version() => {
                Err(format!("{} is served as {}, not {}", kind.resource(), other.api_version(), kind.api_version()))
            }
            Some(_) => Err(error.to_string()),
        }
    }

    async fn report_failure(&self, verb: &str, error: &ApiError, tried_at: Instant, rewinds: Rewinds) {
        // The diagnosis takes requests of its own, and what the cache holds is out of date meanwhile.
        self.cache.report(&self.namespace, |health| {
            if health.activity == Activity::Watching && health.absence.is_none() {
                health.activity = Activity::Listing(Instant::now());
            }
        });
        let epoch = self.epoch.get();
        let (absence, problem) = match self.diagnose(error).await {
            Ok(Absence::Kind) => (Some(Absence::Kind), Some(error.to_string())),
            Ok(Absence::Namespace) => (Some(Absence::Namespace), None),
            Err(problem) => (None, Some(problem)),
        };
        self.note_denial(absence.is_none().then_some((verb, &error.cause)));
        if absence.is_some() {
            self.cache.empty(&self.namespace);
        }
        let before = self.cache.report(&self.namespace, |health| {
            if absence.is_some() {
                (health.listed_in, health.rewinds) = (Some(epoch), rewinds);
            }
            health.absence = absence;
            health.activity =
                problem.clone().map_or(Activity::Watching, |problem| Activity::Failing { problem, tried_at });
        });
        match problem {
            Some(problem) if before.problem() != Some(&problem) => tracing::warn!("{problem}"),
            None if before.absence != absence => tracing::info!("the namespace {} does not exist", self.namespace),
            _ => {}
        }
    }
}

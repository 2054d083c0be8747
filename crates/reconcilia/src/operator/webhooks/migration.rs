//! Rewrites the objects of a kind at its stored version, and only then says in the CRD that no other version is left.
//!
//! It goes by the CRD in the cluster, and not by this release's, so it is right during a rollout and after a rollback.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use prometheus_client::metrics::gauge::Gauge;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior};

use super::{
    named::{Watched, crd_kind, manager},
    registration::patch_state,
    versions::Versions,
};
use crate::{
    cluster::{Cluster, Permit, Query, Write},
    conversion::moved_entries,
    environment::Environment,
    failure::Backoff,
    json::{digest_of, items},
    object::{Key, Kind, Object},
    operator::site::Site,
};

/// On the CRD, while a migration is under way: its [`Progress`] as JSON.
const PROGRESS: &str = "reconcilia.dev/migration";
/// Until every API server has seen the CRD, and has finished its requests, one may still write the earlier version.
const TIME_TO_SETTLE: Duration = Duration::from_secs(10);
const RETRIES: Backoff = Backoff { first: Duration::from_secs(5), most: Duration::from_secs(1800) };

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    /// The state of the CRD that it holds for.
    crd: String,
    /// All objects up to this one, in the order of `NAMESPACE/NAME` as text, are done.
    after: String,
    remaining: usize,
}

pub(super) struct Migration {
    versions: Arc<Versions>,
    pub cluster: Arc<Cluster>,
    pub permit: Permit,
    manager: String,
    /// Objects per second.
    rate: u32,
    remaining: Gauge,
}

/// What one state of a CRD asks for.
pub(super) struct Goal {
    id: String,
    /// The version that is stored, and those at which objects may still be.
    pub stored: String,
    former: Vec<String>,
    served: Vec<String>,
    /// Whether it passes over the objects that are on record as done.
    resumes: bool,
}

impl Goal {
    pub fn of(crd: &Object) -> Self {
        let value = crd.value();
        let names = |flag: &str| {
            let versions = items(&value["spec"]["versions"]).iter().filter(|version| version[flag] == true);
            Vec::from_iter(versions.filter_map(|version| version["name"].as_str()).map(String::from))
        };
        let stored = names("storage").pop().unwrap_or_default();
        let former =
            items(&value["status"]["storedVersions"]).iter().filter_map(Value::as_str).filter(|it| *it != stored);
        Self {
            id: id_of(crd),
            former: former.map(String::from).collect(),
            served: names("served"),
            resumes: true,
            stored,
        }
    }

    /// For a CRD that is about to stop serving the others. What is on record was done with them in mind.
    pub fn serving_stored_alone(self) -> Self {
        Self { served: vec![self.stored.clone()], resumes: false, ..self }
    }

    fn is_outdated(&self, api_version: &str) -> bool {
        let version = api_version.rsplit('/').next().unwrap_or_default().to_owned();
        version != self.stored && (self.former.contains(&version) || !self.served.contains(&version))
    }

    /// The last object that is on record as done.
    fn done_through(&self, crd: &Object) -> String {
        let progress = crd.meta().annotation(PROGRESS).and_then(|text| serde_json::from_str::<Progress>(text).ok());
        progress.filter(|progress| progress.crd == self.id).unwrap_or_default().after
    }
}

/// A text that changes whenever the CRD's versions do, even if they change back. Unlike its generation, it outlasts a new CA.
fn id_of(crd: &Object) -> String {
    let value = crd.value();
    let authors = items(&value["metadata"]["managedFields"])
        .iter()
        .filter(|it| it["fieldsV1"]["f:spec"]["f:versions"].is_object());
    let written = authors.filter_map(|entry| entry["time"].as_str()).max().map_or(json!(crd.generation), Value::from);
    digest_of(json!([crd.uid, value["spec"]["versions"], written]))
}

impl Migration {
    pub fn new(site: &Site, versions: Arc<Versions>, cluster: Arc<Cluster>, permit: Permit, remaining: Gauge) -> Self {
        Self {
            versions,
            cluster,
            permit,
            manager: manager(site, "migration"),
            rate: site.options.migration_rate,
            remaining,
        }
    }

    /// Migrates once for each change of the CRD's versions. One that asks for nothing costs a list of metadata.
    pub async fn keep(self, environment: Environment) -> Infallible {
        let crd = Watched::new(&self.cluster, &crd_kind(), self.versions.key());
        let (mut seen, mut id, mut due, mut failures) = (None, None, None, 0);
        loop {
            // After a restore of etcd, what was done may be undone.
            let (live, rewinds) = (crd.get(), crd.cache.rewinds());
            let state = live.as_ref().map(|live| (live.version, rewinds));
            if std::mem::replace(&mut seen, state) != state {
                let new = live.as_ref().map(|live| (id_of(live), rewinds));
                if new != id {
                    (id, due, failures) = (new, Some(Instant::now() + TIME_TO_SETTLE), 0);
                }
            }
            if let Some(live) = live.filter(|_| due.is_some_and(|due| due <= Instant::now())) {
                due = self.run(&live, Goal::of(&live)).await.err().map(|error| {
                    tracing::warn!("the migration of {} has not finished: {error:#}", crd.key);
                    failures += 1;
                    Instant::now() + RETRIES.after(failures, &environment)
                });
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// It fails if the CRD's versions are not as in `crd` throughout.
    pub async fn run(&self, crd: &Object, goal: Goal) -> anyhow::Result<()> {
        let version = goal.served.iter().find(|it| **it == goal.stored).or(goal.served.first());
        let kind = self.versions.at(version.context("no version is served")?);
        let mut recorded = if goal.resumes { goal.done_through(crd) } else { String::new() };
        // No selector and no namespace narrows this list, since `storedVersions` speaks of every object.
        let query = Query { metadata_only: true, ..Query::new(&kind, None) };
        let is_due = |object: &Object| !goal.former.is_empty() || self.moved_entries(&goal, object).is_some();
        let mut keys = self.cluster.list_keys(&query, |it| it.key.to_string() > recorded && is_due(it)).await?;
        keys.sort_by_cached_key(Key::to_string);
        if keys.is_empty() && goal.former.is_empty() && crd.meta().annotation(PROGRESS).is_none() {
            return Ok(());
        }

        tracing::info!("migrating {} {} to {}", keys.len(), kind.resource(), goal.stored);
        let mut pace = tokio::time::interval(Duration::from_secs(1) / self.rate);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut after, mut refused, mut first_refusal, mut next_record) = (recorded.clone(), 0, None, Instant::now());
        for (done, key) in keys.iter().enumerate() {
            let remaining = keys.len() - done + refused;
            self.remaining.set(remaining as i64);
            if next_record <= Instant::now() {
                self.record(&goal, &mut recorded, &after, remaining).await?;
                next_record = Instant::now() + Duration::from_secs(2);
            }
            pace.tick().await;
            match self.rewrite(&goal, &kind, key).await {
                Ok(()) if refused == 0 => after = key.to_string(),
                Ok(()) => {}
                Err(error) => (refused, first_refusal) = (refused + 1, first_refusal.or(Some(error))),
            }
        }
        self.remaining.set(refused as i64);
        if let Some(error) = first_refusal {
            self.record(&goal, &mut recorded, &after, refused).await?;
            return Err(error.context(format!("{refused} of {} objects are left, and of the first", keys.len())));
        }
        self.finish(&goal, &recorded).await?;
        tracing::info!("all {} are stored as {}", kind.resource(), goal.stored);
        Ok(())
    }

    fn moved_entries(&self, goal: &Goal, object: &Object) -> Option<Vec<Value>> {
        let (value, stored) = (object.value(), self.versions.at(&goal.stored));
        let entries = items(&value["metadata"]["managedFields"]);
        moved_entries(&self.versions.converter, entries, stored.api_version(), |version| goal.is_outdated(version))
    }

    /// The server stores an object anew if its bytes would differ, even for a patch that changes nothing.
    async fn rewrite(&self, goal: &Goal, kind: &Kind, key: &Key) -> anyhow::Result<()> {
        for _ in 0..5 {
            let Some(live) = self.cluster.get(kind, key).await? else { return Ok(()) };
            let patch =
                self.moved_entries(goal, &live).map_or(json!({}), |all| json!({"metadata": {"managedFields": all}}));
            match patch_state(&self.cluster, &self.permit, (kind, key), &live, &self.manager, patch).await {
                Err(error) if error.is_outdated() => {}
                written => return Ok(written.map(drop)?),
            }
        }
        bail!("{kind} {key} keeps changing")
    }

    /// The CRD as the server has it, if all that we have `recorded` still holds.
    async fn confirmed(&self, goal: &Goal, recorded: &str) -> anyhow::Result<Arc<Object>> {
        let crd = self.cluster.get(&crd_kind(), &self.versions.key()).await?;
        let crd = crd.filter(|crd| id_of(crd) == goal.id).context("the CRD has changed")?;
        ensure!(*goal.done_through(&crd) >= *recorded, "its record of the progress has gone back");
        Ok(crd)
    }

    /// Another instance may be further on, and then its record stays.
    async fn record(&self, goal: &Goal, recorded: &mut String, after: &str, remaining: usize) -> anyhow::Result<()> {
        let crd = self.confirmed(goal, recorded).await?;
        let progress = Progress { crd: goal.id.clone(), after: after.into(), remaining };
        if *goal.done_through(&crd) <= *after && self.annotate(&crd, Some(json!(progress).to_string())).await? {
            *recorded = progress.after;
        }
        Ok(())
    }

    /// Says whether it was written. It is not if somebody has written the CRD since.
    async fn annotate(&self, crd: &Object, progress: Option<String>) -> anyhow::Result<bool> {
        let patch = json!({"metadata": {"annotations": {PROGRESS: progress}}});
        match patch_state(&self.cluster, &self.permit, (&crd_kind(), &crd.key), crd, &self.manager, patch).await {
            Err(error) if error.is_outdated() => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }

    async fn finish(&self, goal: &Goal, recorded: &str) -> anyhow::Result<()> {
        let mut crd = self.confirmed(goal, recorded).await?;
        if !Goal::of(&crd).former.is_empty() {
            let mut patch = json!({"status": {"storedVersions": [goal.stored]}});
            crd.guard(&mut patch, &crd.meta());
            let trim = self
                .cluster
                .write(&self.permit, &crd_kind(), &crd.key, &self.manager, None, Write::MergeStatus(&patch))
                .await?;
            crd = trim.answer.stored().context("the CRD is gone")?;
        }
        ensure!(self.annotate(&crd, None).await?, "the CRD has changed");
        Ok(())
    }
}

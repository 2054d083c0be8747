//! A site's graph of dependents.
//!
//! ```text
//! data (retained, adopted)
//! password (generated, retained if the spec says)
//! config ─┬─ migration (a Job) ── shard ── cache (on a condition) ── token
//!         ├─ backup (a run, at most once)
//!         ├─ copies (in other namespaces)
//!         └─ queues (external)
//! ```

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use k8s_openapi::{
    ByteString,
    api::{
        batch::v1::Job,
        core::v1::{ConfigMap, Secret},
    },
};
use reconcilia::prelude::*;
use serde_json::json;

use super::{
    broker::Broker,
    kinds::{Queue, QueueSpec, Shard, ShardSpec, Site},
};

/// The annotation in which the workload says what a dependent is for, as `namespace/name/uid`. The runtime takes it for
/// content, so the checks can learn an owner from it without believing a marker.
pub const MADE_FOR: &str = "simulator.reconcilia.dev/made-for";

pub(super) fn marked(site: &Site, metadata: ObjectMeta) -> ObjectMeta {
    let made_for = format!("{}/{}", Key::of(site), site.uid().unwrap_or_default());
    ObjectMeta { annotations: Some([(MADE_FOR.into(), made_for)].into()), ..metadata }
}

fn beside(site: &Site, suffix: &str) -> ObjectMeta {
    marked(site, meta(&site.namespace().unwrap_or_default(), &format!("{}-{suffix}", site.name_any())))
}

fn config_map(site: &Site, metadata: ObjectMeta) -> ConfigMap {
    let data = Some([("revision".into(), site.spec.revision.to_string())].into());
    ConfigMap { metadata, data, ..ConfigMap::default() }
}

fn job(site: &Site, suffix: &str) -> Job {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "work", "image": "work"}]});
    let spec = serde_json::from_value(json!({"ttlSecondsAfterFinished": 0, "template": {"spec": pod}})).ok();
    Job { metadata: beside(site, suffix), spec, status: None }
}

fn migration(site: &Site) -> Vec<Job> {
    Vec::from_iter((site.spec.migration > 0).then(|| job(site, &format!("migration-{}", site.spec.migration))))
}

async fn backup_key<R>(_: &R, site: &Site, _: &Context<Site>) -> anyhow::Result<Option<String>> {
    Ok((site.spec.migration > 0).then(|| site.spec.migration.to_string()))
}

async fn backup<R>(_: &R, site: &Site, _: &Context<Site>) -> anyhow::Result<Job> {
    Ok(job(site, "backup"))
}

fn shard(site: &Site) -> Shard {
    Shard { metadata: beside(site, "shard"), spec: ShardSpec { revision: site.spec.revision }, status: None }
}

fn secret(site: &Site, suffix: &str) -> Secret {
    let data = Some([("revision".into(), ByteString(site.spec.revision.to_string().into()))].into());
    Secret { metadata: beside(site, suffix), data, ..Secret::default() }
}

fn copies(site: &Site) -> Vec<Key> {
    site.spec.copies.iter().filter_map(|copy| copy.split_once('/')).map(|(space, name)| Key::new(space, name)).collect()
}

async fn queues<R>(_: &R, site: &Site, _: &Context<Site>) -> anyhow::Result<Vec<(String, Queue)>> {
    let queue =
        Queue { metadata: marked(site, ObjectMeta::default()), spec: QueueSpec { revision: site.spec.revision } };
    Ok(site.spec.queues.iter().map(|name| (name.clone(), queue.clone())).collect())
}

/// `evaluated` is told of each state from which dependents are worked out.
pub fn declare<R: Reconciler<Primary = Site>>(
    flow: &Workflow<R>,
    broker: Broker,
    evaluated: impl Fn(&Site) + Send + Sync + 'static,
) {
    flow.one("data", |site| config_map(site, beside(site, "data"))).retain().adopt();
    // Chance would make a seed's trace differ from run to run.
    let count = AtomicU32::new(0);
    let generate = move |site: &Site| Ok([format!("{:?} {}", site.resource_version(), count.fetch_add(1, Relaxed))]);
    flow.one("password", |site| secret(site, "password"))
        .generate_with(["password"], generate)
        .retain_when(|site| site.spec.keep);
    let config = flow.one("config", move |site| {
        evaluated(site);
        config_map(site, beside(site, "config"))
    });
    let migration = flow.many("migration", migration).after(config);
    flow.run("backup", backup_key::<R>, backup::<R>).after(config).at_most_once();
    let is_serving = |shard: &Shard| shard.status.as_ref().is_some_and(|it| it.serving == shard.spec.revision);
    let shard = flow.one("shard", shard).after(migration).ready_when(is_serving);
    let cache = flow.one("cache", |site| config_map(site, beside(site, "cache")));
    flow.one("token", |site| secret(site, "token")).after(cache.after(shard).when(|site| site.spec.cache));
    flow.each("copies", copies, |site, _| config_map(site, marked(site, ObjectMeta::default()))).after(config);
    // A site without queues is not polled, which would make up for any trigger that is lost.
    flow.external("queues", broker, queues::<R>)
        .after(config)
        .when(|site| !site.spec.queues.is_empty())
        .poll(Duration::from_secs(25))
        .sweep_every(Duration::from_secs(20));
}

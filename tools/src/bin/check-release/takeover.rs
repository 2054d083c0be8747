//! A cluster that the released `mirror` filled is taken over, handed back, and cleaned up.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, ensure};
use kube::Client;
use reconcilia_test::Cluster;
use serde_json::{Value, json};

use crate::{
    installation::Installation,
    object::{CONFIG_MAP, Kind, MIRROR, Object},
    operator::Operator,
};

const LEASE: Kind = Kind { api_version: "coordination.k8s.io/v1", name: "Lease" };

/// How a Mirror comes to its end.
#[derive(Clone, Copy, PartialEq)]
enum End {
    /// It is deleted while the successor runs.
    Deleted,
    /// It is deleted while no operator runs, and waits on the release's finalizer.
    Terminating,
    /// It loses its finalizer and goes while no operator runs, so only the markers say what is to be done.
    Vanished,
}

struct Mirror {
    name: &'static str,
    object: Object,
    copies: Vec<Object>,
    is_retained: bool,
    end: End,
}

/// The Mirrors in one namespace, with their copies in that one and in two others.
struct Contents {
    client: Client,
    namespaces: [String; 3],
    mirrors: Vec<Mirror>,
}

pub async fn run(cluster: &Cluster, released: &Path, successor: &Path) -> anyhow::Result<()> {
    let installation = Installation::new(cluster, released, &[]).await?;
    let lease = Object::new(&cluster.client().await?, LEASE, &installation.namespace, "mirror");
    let first = installation.start(released).await?;
    let contents = first.during(Contents::fill(cluster)).await.context("filling the cluster")?;
    let filled = contents.snapshot().await?;

    // As in a rolling update, each operator waits as a standby until the one before it has stopped.
    let mut leader = first;
    for (transitions, program, step) in [(1, successor, "taking over"), (2, released, "taking back")] {
        let standby = installation.start(program).await.context(step)?;
        leader.stop().await.context(step)?;
        if transitions > 1 {
            leader.check_no_writes().context("handing back")?;
        }
        leader = standby;
        leader.passes_without_writing(contents.mirrors.len()).await.context(step)?;
        leader.during(lease.has("/spec/leaseTransitions", json!(transitions))).await.context(step)?;
    }
    leader.stop().await?;
    leader.check_no_writes().context("taking back")?;
    ensure!(contents.snapshot().await? == filled, "the Mirrors or their copies changed between the operators");

    contents.delete_unseen().await?;
    let last = installation.start(successor).await.context("cleaning up")?;
    last.during(contents.clean_up()).await.context("cleaning up")?;
    last.stop().await?;
    contents.check_only_the_retained_is_left().await
}

/// Today's `mirror` takes over as two shards and hands back, each time beside a released one that is running.
pub async fn through_shards(cluster: &Cluster, released: &Path, todays: &Path) -> anyhow::Result<()> {
    let elected = Installation::new(cluster, released, &[]).await?;
    let leader = elected.start(released).await?;
    let contents = leader.during(Contents::fill(cluster)).await.context("filling the cluster")?;
    let sharded = Installation::at(cluster, elected.namespace.clone(), todays, &["--shard".into()]).await?;
    let shards = [sharded.start(todays).await?, sharded.start(todays).await?];
    leader.during(contents.edit("under the leader")).await?;
    shards.iter().try_for_each(Operator::check_no_writes).context("beside the leader")?;

    leader.stop().await?;
    shards[0].during(contents.edit("under the shards")).await?;
    let standby = elected.start(released).await?;
    shards[0].stop().await?;
    shards[1].during(contents.edit("under the last shard")).await?;
    standby.check_no_writes().context("beside the shards")?;

    shards[1].stop().await?;
    standby.during(contents.edit("under the next leader")).await?;
    standby.stop().await
}

impl Contents {
    async fn edit(&self, text: &str) -> anyhow::Result<()> {
        for Mirror { object, copies, .. } in &self.mirrors {
            object.patch(json!({"spec": {"data": {"name": text}}})).await?;
            for copy in copies {
                copy.has("/data/name", json!(text)).await?;
            }
        }
        Ok(())
    }

    async fn fill(cluster: &Cluster) -> anyhow::Result<Self> {
        let client = cluster.client().await?;
        let namespaces = [cluster.namespace().await?, cluster.namespace().await?, cluster.namespace().await?];
        let [home, away, third] = &namespaces;
        let mut mirrors = Vec::new();
        for (name, targets, is_retained, end) in [
            ("near", vec![home], false, End::Deleted),
            ("far", vec![away, third], false, End::Deleted),
            ("both", vec![home, away], false, End::Deleted),
            ("empty", vec![], false, End::Deleted),
            ("retained", vec![home, away], true, End::Deleted),
            ("terminating", vec![home, away], false, End::Terminating),
            ("vanished", vec![home, away], false, End::Vanished),
            ("vanished-retained", vec![home, away], true, End::Vanished),
        ] {
            let annotations = is_retained.then(|| json!({"reconcilia.dev/on-delete": "retain"}));
            let body =
                json!({"metadata": {"annotations": annotations}, "spec": {"targets": targets, "data": data(name)}});
            let object = Object::new(&client, MIRROR, home, name).create(body).await?;
            object.ready().await?;
            let copies: Vec<_> = targets.iter().map(|target| Object::new(&client, CONFIG_MAP, target, name)).collect();
            for copy in &copies {
                copy.has("/data", data(name)).await?;
            }
            mirrors.push(Mirror { name, object, copies, is_retained, end });
        }
        Ok(Self { client, namespaces, mirrors })
    }

    /// Reads every Mirror and ConfigMap in the namespaces, by kind, namespace and name.
    async fn snapshot(&self) -> anyhow::Result<BTreeMap<String, Value>> {
        let mut objects = BTreeMap::new();
        for namespace in &self.namespaces {
            for kind in [MIRROR, CONFIG_MAP] {
                for object in Object::new(&self.client, kind, namespace, "").siblings().await? {
                    let name = object["metadata"]["name"].as_str().context("an object has no name")?;
                    objects.insert(format!("{} {namespace}/{name}", kind.name), object);
                }
            }
        }
        Ok(objects)
    }

    async fn delete_unseen(&self) -> anyhow::Result<()> {
        for mirror in self.mirrors.iter().filter(|mirror| mirror.end != End::Deleted) {
            if mirror.end == End::Vanished {
                mirror.object.patch(json!({"metadata": {"finalizers": null}})).await?;
            }
            mirror.object.delete().await?;
        }
        Ok(())
    }

    async fn clean_up(&self) -> anyhow::Result<()> {
        // The sweep comes first, to show that it spares the copies of the Mirrors that are still there.
        for mirror in self.mirrors.iter().filter(|mirror| mirror.end == End::Vanished) {
            for copy in &mirror.copies {
                match mirror.is_retained {
                    true => copy.until("is released", is_released).await?,
                    false => copy.gone().await?,
                }
            }
        }
        for mirror in self.mirrors.iter().filter(|mirror| mirror.end != End::Vanished) {
            if mirror.end == End::Deleted {
                for copy in &mirror.copies {
                    ensure!(!is_released(&copy.get().await?), "{copy} was released while its Mirror exists");
                }
                mirror.object.delete().await?;
            }
            mirror.object.gone().await?;
            for copy in mirror.copies.iter().filter(|_| !mirror.is_retained) {
                copy.check_absent().await?;
            }
        }
        Ok(())
    }

    async fn check_only_the_retained_is_left(&self) -> anyhow::Result<()> {
        let mut left = self.snapshot().await?;
        for mirror in self.mirrors.iter().filter(|mirror| mirror.is_retained) {
            for copy in &mirror.copies {
                let kept = left.remove(&copy.to_string()).with_context(|| format!("{copy} was not retained"))?;
                ensure!(is_released(&kept) && kept["data"] == data(mirror.name), "{copy} was left as {kept}");
            }
        }
        ensure!(left.is_empty(), "the clean-up left {:?}", left.keys());
        Ok(())
    }
}

/// Covers text that needs escaping, an empty value, and a value that is long enough for the caches to share it.
fn data(name: &str) -> Value {
    json!({"name": name, "odd": "é😀\t\"\\\r\n", "empty": "", "long": name.repeat(200)})
}

fn is_released(copy: &Value) -> bool {
    let metadata = &copy["metadata"];
    metadata["annotations"]["reconcilia.dev/marker"].is_null()
        && metadata["labels"]["reconcilia.dev/managed-by"].is_null()
        && metadata["ownerReferences"].is_null()
}

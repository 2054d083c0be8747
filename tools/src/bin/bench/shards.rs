//! What four sharded replicas do and take, beside a single process.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use futures::try_join;
use reconcilia_test::{Process, is_ready};
use serde_json::{Value, json};
use tokio::time::sleep;
use tools::probes::{fetch, sum};

use crate::{
    arena::{Arena, memory_of},
    workloads::{Figures, millis},
};

const PARCELS: &str = "/apis/bench.reconcilia.dev/v1/namespaces/home/parcels";
const REPLICAS: usize = 4;
/// So many that some are sure to be the leaver's.
const EDITS: usize = 32;
const LISTS: &str = r#"reconcilia_handover_seconds_count{step="list"}"#;

/// Processes of `parcels`: one that is alone, or several shards.
struct Fleet(Vec<Process>);

impl Fleet {
    fn start(arena: &Arena, program: &Path, replicas: usize) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        command.args(["run", "--listen=127.0.0.1:0"]).args((replicas > 1).then_some("--shard"));
        command.env("KUBECONFIG", arena.cluster.kubeconfig());
        Ok(Self((0..replicas).map(|_| Process::start(&mut command)).collect::<Result<_, _>>()?))
    }

    /// The sum of the samples that begin with `start`, for each process. It is zero for one that has none yet.
    async fn metric(&self, start: &str) -> anyhow::Result<Vec<f64>> {
        let (name, mut sums) = (start.split_once('{').map_or(start, |(name, _)| name), Vec::new());
        for process in &self.0 {
            ensure!(process.status().is_none(), "a replica ended:\n{}", process.stderr());
            let served = fetch(process, "/metrics")
                .await
                .and_then(|metrics| sum(&metrics, name, |line| line.starts_with(start)));
            sums.push(served.unwrap_or_default());
        }
        Ok(sums)
    }

    async fn until(&self, name: &str, holds: impl Fn(&[f64]) -> bool) -> anyhow::Result<()> {
        let began = Instant::now();
        while !holds(&self.metric(name).await?) {
            ensure!(began.elapsed() < Duration::from_secs(300), "{name} stays at {:?}", self.metric(name).await?);
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Waits until the buckets are shared out evenly, and all the Parcels have had their passes.
    async fn settle(&self, parcels: usize) -> anyhow::Result<()> {
        let is_even =
            |held: &[f64]| held.iter().sum::<f64>() == 64.0 && held.iter().all(|it| *it >= (64 / held.len()) as f64);
        if self.0.len() > 1 {
            self.until("reconcilia_held_buckets", is_even).await?;
        }
        self.until("controller_runtime_reconcile_total", |passes| passes.iter().sum::<f64>() >= parcels as f64).await?;
        sleep(Duration::from_secs(1)).await;
        self.until("workqueue_depth", |depths| depths.iter().all(|depth| *depth == 0.0)).await
    }

    /// The RSS of the largest, in MiB.
    fn memory(&self) -> anyhow::Result<f64> {
        self.0.iter().try_fold(0.0, |most, process| Ok(memory_of(process, "VmRSS")?.max(most)))
    }

    /// Sends SIGTERM to one, and edits the last Parcels of `n`. Returns the seconds until those are ready, and until the
    /// others have listed.
    async fn shrink(&mut self, arena: &Arena, n: usize) -> anyhow::Result<[f64; 2]> {
        let (leaver, edits) = (self.0.pop().context("no replica is left")?, EDITS.min(n));
        let lists = self.metric(LISTS).await?;
        let is_served = |_: &str, parcel: &Value| parcel["spec"]["wait"] == 1 && is_ready(parcel);
        let (all_served, began) = (arena.watch(PARCELS, edits, is_served).await?, Instant::now());
        leaver.signal("TERM")?;
        let edit = async |offset| {
            arena.call("PATCH", &format!("{PARCELS}/p{}", n - 1 - offset), json!({"spec": {"wait": 1}})).await
        };
        let ((), served) = try_join!(arena.each(edits, 4, edit), all_served)?;
        self.until(LISTS, |now| now.iter().zip(&lists).all(|(now, before)| now > before)).await?;
        Ok([served, Instant::now()].map(|end| millis(began, end) / 1000.0))
    }

    /// In good order, so that the next need not wait for a Lease to expire.
    async fn stop(self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|process| process.signal("TERM"))?;
        for process in &self.0 {
            process.exited().await?;
        }
        Ok(())
    }
}

impl Arena {
    /// Creates the Parcels of these numbers, and returns the seconds until all are ready.
    async fn send(&self, numbers: std::ops::Range<usize>, wait: u32, parts: u8) -> anyhow::Result<f64> {
        let (all_ready, began) =
            (self.watch(PARCELS, numbers.len(), |_, parcel| is_ready(parcel)).await?, Instant::now());
        let create = async |offset: usize| {
            let (number, api_version) = (numbers.start + offset, "bench.reconcilia.dev/v1");
            let (metadata, spec) =
                (json!({"name": format!("p{number}")}), json!({"wait": wait, "parts": parts, "seed": number}));
            let parcel: Value =
                json!({"apiVersion": api_version, "kind": "Parcel", "metadata": metadata, "spec": spec});
            self.call("POST", PARCELS, parcel).await
        };
        Ok(millis(began, try_join!(self.each(numbers.len(), 4, create), all_ready)?.1) / 1000.0)
    }

    /// Each pass waits for 200 ms.
    pub async fn shard_throughput(&mut self, n: usize, program: &Path) -> Figures {
        self.cluster.install(&tools::crds(program)?).await?;
        let mut fleet = Fleet::start(self, program, REPLICAS)?;
        fleet.settle(0).await?;
        let (four, [served, listed]) = (self.send(0..n, 200, 0).await?, fleet.shrink(self, n).await?);
        // The single process is to begin with no backlog either.
        let all_gone = self.watch(PARCELS, n, |event, _| event == "DELETED").await?;
        try_join!(self.call("DELETE", PARCELS, Value::Null), all_gone)?;
        fleet.stop().await?;
        let single = Fleet::start(self, program, 1)?;
        single.settle(0).await?;
        let one = self.send(0..n, 200, 0).await?;
        Ok(vec![
            ("one process: seconds", one),
            ("four shards: seconds", four),
            ("times as much", one / four),
            ("after SIGTERM: seconds until edits are ready", served),
            ("after SIGTERM: seconds until the lists have ended", listed),
        ])
    }

    /// Each Parcel has ten ConfigMaps. The shards make them, and the single process starts afterwards.
    pub async fn shard_memory(&mut self, n: usize, program: &Path) -> Figures {
        self.cluster.install(&tools::crds(program)?).await?;
        let single = Fleet::start(self, program, 1)?;
        single.settle(0).await?;
        let empty_single = single.memory()?;
        drop(single);
        let mut fleet = Fleet::start(self, program, REPLICAS)?;
        fleet.settle(0).await?;
        let empty_shard = fleet.memory()?;
        self.send(0..n, 0, 10).await?;
        fleet.settle(n).await?;
        let (shard, [served, listed]) = (fleet.memory()? - empty_shard, fleet.shrink(self, n).await?);
        fleet.stop().await?;
        let single = Fleet::start(self, program, 1)?;
        single.settle(n).await?;
        let whole = single.memory()? - empty_single;
        Ok(vec![
            ("one process: MiB above empty", whole),
            ("the largest of four shards: MiB above empty", shard),
            ("share", shard / whole),
            ("after SIGTERM: seconds until edits are ready", served),
            ("after SIGTERM: seconds until the lists have ended", listed),
        ])
    }
}

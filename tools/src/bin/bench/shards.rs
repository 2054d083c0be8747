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

/// Processes of `parcels`: one that is alone, or several shards.
struct Fleet(Vec<Process>);

impl Fleet {
    fn start(arena: &Arena, program: &Path, replicas: usize) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        command.args(["run", "--listen=127.0.0.1:0"]).args((replicas > 1).then_some("--shard"));
        command.env("KUBECONFIG", arena.cluster.kubeconfig());
        Ok(Self((0..replicas).map(|_| Process::start(&mut command)).collect::<Result<_, _>>()?))
    }

    /// The sum of a metric's samples, for each process. It is zero for one that does not serve it yet.
    async fn metric(&self, name: &str) -> anyhow::Result<Vec<f64>> {
        let mut sums = Vec::new();
        for process in &self.0 {
            ensure!(process.status().is_none(), "a replica ended:\n{}", process.stderr());
            let served = fetch(process, "/metrics").await.and_then(|metrics| sum(&metrics, name, |_| true));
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

    /// Sends SIGTERM to one, and returns the seconds until the others work on all the buckets.
    async fn shrink(&mut self) -> anyhow::Result<f64> {
        let (leaver, began) = (self.0.pop().context("no replica is left")?, Instant::now());
        leaver.signal("TERM")?;
        self.until("reconcilia_held_buckets", |held| held.iter().sum::<f64>() == 64.0).await?;
        Ok(millis(began, Instant::now()) / 1000.0)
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
        let (four, handover) = (self.send(0..n, 200, 0).await?, fleet.shrink().await?);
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
            ("handover after SIGTERM: seconds", handover),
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
        let (shard, handover) = (fleet.memory()? - empty_shard, fleet.shrink().await?);
        fleet.stop().await?;
        let single = Fleet::start(self, program, 1)?;
        single.settle(n).await?;
        let whole = single.memory()? - empty_single;
        Ok(vec![
            ("one process: MiB above empty", whole),
            ("the largest of four shards: MiB above empty", shard),
            ("share", shard / whole),
            ("handover after SIGTERM: seconds", handover),
        ])
    }
}

//! What the contenders are put through.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::try_join;
use reconcilia_test::is_ready;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::arena::{Arena, MIRRORS, TARGETS};

pub type Figures = anyhow::Result<Vec<(&'static str, f64)>>;

const EDITS: usize = 200;
const IDLE: Duration = Duration::from_secs(5);

/// Random, so that it does not compress, and only a Mirror and its own copies have it in common.
pub fn payload() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(1024).collect()
}

/// The 50th and the 99th.
pub fn percentiles(mut values: Vec<f64>) -> [f64; 2] {
    values.sort_by(f64::total_cmp);
    [values[values.len() / 2], values[(values.len() * 99).div_ceil(100) - 1]]
}

pub fn millis(from: Instant, to: Instant) -> f64 {
    (to - from).as_secs_f64() * 1000.0
}

impl Arena {
    async fn create(&self, number: usize) -> anyhow::Result<Value> {
        let spec = json!({"targets": TARGETS, "data": {"payload": payload(), "edit": "0"}});
        let mirror = json!({"apiVersion": "examples.reconcilia.dev/v1", "kind": "Mirror", "metadata": {"name": format!("m{number}")}, "spec": spec});
        self.call("POST", MIRRORS, mirror).await
    }

    async fn delete(&self, number: usize) -> anyhow::Result<Value> {
        self.call("DELETE", &format!("{MIRRORS}/m{number}"), Value::Null).await
    }

    /// Edits a Mirror at `when`, and returns the milliseconds until its last copy has changed, or until it is ready.
    async fn edit(&self, number: usize, when: Instant, until_ready: bool) -> anyhow::Result<f64> {
        let (text, only) = (fastrand::u64(..).to_string(), format!("?fieldSelector=metadata.name%3Dm{number}"));
        let (patch, path) = (
            json!({"spec": {"data": {"edit": text}}}),
            if until_ready { MIRRORS } else { "/api/v1/namespaces/c/configmaps" },
        );
        let shows = move |_: &str, object: &Value| {
            object["data"]["edit"] == text || object["spec"]["data"]["edit"] == text && is_ready(object)
        };
        let changed = self.watch(&format!("{path}{only}"), 1, shows).await?;
        // The watch has taken the pooled connection. A handshake for a new one must not count.
        self.call("GET", "/version", Value::Null).await?;
        tokio::time::sleep_until(when.into()).await;
        let (began, path) = (Instant::now(), format!("{MIRRORS}/m{number}"));
        Ok(millis(began, try_join!(self.call("PATCH", &path, patch), changed)?.1))
    }

    async fn idle(&mut self) -> anyhow::Result<[(&'static str, f64); 2]> {
        let before = self.cpu()?;
        sleep(IDLE).await;
        Ok([
            ("idle: % of a core", (self.cpu()? - before) / IDLE.as_secs_f64() * 100.0),
            ("idle: requests", self.requests()? as f64),
        ])
    }

    pub async fn creation(&mut self, n: usize) -> Figures {
        let count = n as f64;
        self.each(n, 16, async |number| self.create(number).await).await?;
        let all_ready = self.watch(MIRRORS, n, |_, mirror| is_ready(mirror)).await?;
        let (first_ready, began) = (self.watch(MIRRORS, 1, |_, mirror| is_ready(mirror)).await?, self.start()?);
        let (first, all) = try_join!(first_ready, all_ready)?;
        let mut figures = vec![
            ("create: ms to the first pass", millis(began, first)),
            ("create: seconds", millis(began, all) / 1000.0),
        ];
        figures.push(("create: requests per Mirror", self.settle().await? / count));
        figures.extend([("create: CPU seconds", self.cpu()?), ("create: peak MiB", self.memory("VmHWM")?)]);
        Ok(figures)
    }

    pub async fn creation_and_restart(&mut self, n: usize) -> Figures {
        let (count, mut figures) = (n as f64, self.creation(n).await?);
        let began = self.start()?;
        figures.push(("restart: ms for an edit", self.edit(n / 2, began + Duration::from_millis(300), false).await?));
        figures.push(("restart: requests per Mirror", self.settle().await? / count));
        figures.extend([("restart: CPU seconds", self.cpu()?), ("restart: peak MiB", self.memory("VmHWM")?)]);
        figures.push(("restart: anonymous MiB", self.memory("RssAnon")?));
        Ok(figures)
    }

    pub async fn phases(&mut self, n: usize) -> Figures {
        let (count, mut figures) = (n as f64, self.creation_and_restart(n).await?);
        let mut latencies = Vec::new();
        for number in 0..EDITS {
            latencies.push(self.edit(number % n, Instant::now() + Duration::from_millis(10), false).await?);
        }
        figures.extend(["edit: ms, p50", "edit: ms, p99"].into_iter().zip(percentiles(latencies)));
        self.settle().await?;
        figures.extend(self.idle().await?);

        let (all_gone, began) = (self.watch(MIRRORS, n, |event, _| event == "DELETED").await?, Instant::now());
        let ((), ended) = try_join!(self.each(n, 16, async |number| self.delete(number).await), all_gone)?;
        figures.extend([
            ("delete: seconds", millis(began, ended) / 1000.0),
            ("delete: requests per Mirror", self.settle().await? / count),
        ]);
        Ok(figures)
    }

    pub async fn race(&mut self, n: usize) -> Figures {
        self.start()?;
        self.settle().await?;
        let pair = async |number| {
            self.create(number).await?;
            sleep(Duration::from_micros(fastrand::u64(..=6000))).await;
            self.delete(number).await
        };
        self.each(n, 4, pair).await?;
        self.settle().await?;
        let left = self.call("GET", "/api/v1/configmaps", Value::Null).await?;
        let is_copy = |map: &&Value| TARGETS.iter().any(|target| map["metadata"]["namespace"] == *target);
        let left = left["items"].as_array().context("the list has no items")?;
        Ok(vec![("orphans", left.iter().filter(is_copy).count() as f64)])
    }

    pub async fn backlog(&mut self, n: usize) -> Figures {
        self.each(n, 16, async |number| self.create(number).await).await?;
        let (working, _) = (self.watch(MIRRORS, 50, |_, mirror| is_ready(mirror)).await?, self.start()?);
        working.await?;
        Ok(vec![("ms until a fresh edit is Ready", self.edit(n - 1, Instant::now(), true).await?)])
    }

    pub async fn unrelated(&mut self, n: usize) -> Figures {
        self.start()?;
        self.settle().await?;
        let alone = self.memory("VmHWM")?;
        let map = |number| json!({"metadata": {"name": format!("u{number}")}, "data": {"payload": payload()}});
        self.each(n, 16, async |number| self.call("POST", "/api/v1/namespaces/a/configmaps", map(number)).await)
            .await?;
        self.start()?;
        self.settle().await?;
        Ok(vec![("peak MiB, alone", alone), ("peak MiB, beside them", self.memory("VmHWM")?)])
    }

    pub async fn churn(&mut self, n: usize) -> Figures {
        const BATCH: usize = 250;
        self.start()?;
        let mut sizes = Vec::new();
        for first in (0..n).step_by(BATCH) {
            let all_ready = self.watch(MIRRORS, BATCH, |_, mirror| is_ready(mirror)).await?;
            try_join!(self.each(BATCH, 16, async |number| self.create(first + number).await), all_ready)?;
            let all_gone = self.watch(MIRRORS, BATCH, |event, _| event == "DELETED").await?;
            try_join!(self.each(BATCH, 16, async |number| self.delete(first + number).await), all_gone)?;
            sizes.push(self.memory("VmRSS")?);
        }
        let after = |tenths: usize| sizes[(sizes.len() - 1) * tenths / 10];
        Ok(vec![("MiB after a tenth", after(1)), ("MiB after half", after(5)), ("MiB at the end", after(10))])
    }

    pub async fn timers(&mut self, n: usize, reaper: &Path) -> Figures {
        let pod = |number| {
            let metadata = json!({"name": format!("p{number}"), "labels": {"examples.reconcilia.dev/reap": "true"}});
            json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "localhost/none"}]}})
        };
        self.each(n, 16, async |number| self.call("POST", "/api/v1/namespaces/home/pods", pod(number)).await).await?;
        self.command =
            [&reaper.display().to_string(), "run", "--every=1h", "--listen=127.0.0.1:0"].map(String::from).into();
        self.start()?;
        self.settle().await?;
        Ok(self.idle().await?.into())
    }
}

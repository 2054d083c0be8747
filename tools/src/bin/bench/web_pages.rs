//! WebPages, each with a ConfigMap, a Service and a Deployment whose status keeps changing. The benchmark writes those statuses.

use std::{path::Path, time::Instant};

use anyhow::Context;
use futures::try_join;
use reconcilia_test::is_ready;
use serde_json::{Value, json};

use crate::{
    arena::Arena,
    workloads::{Figures, millis, payload},
};

const PAGES: &str = "/apis/examples.reconcilia.dev/v1/namespaces/home/webpages";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/home/deployments";

/// Whether the Deployments are available after each round. Every other round leaves `Ready` as it is.
const ROUNDS: [bool; 4] = [false, true, true, false];

impl Arena {
    pub async fn web_pages(&mut self, n: usize, example: &Path) -> Figures {
        self.cluster.install(&tools::crds(example)?).await?;
        let page = |number| {
            let (metadata, spec) = (json!({"name": format!("p{number}")}), json!({"html": payload(), "cpu": "10m"}));
            json!({"apiVersion": "examples.reconcilia.dev/v1", "kind": "WebPage", "metadata": metadata, "spec": spec})
        };
        self.each(n, 16, async |number| self.call("POST", PAGES, page(number)).await).await?;
        let all_seen = self.watch(PAGES, n, |_, page| page["status"]["observedGeneration"] == 1).await?;
        let (count, began) = (n as f64, self.start()?);
        let mut figures = vec![("create: seconds", millis(began, all_seen.await?) / 1000.0)];
        figures.push(("create: requests per WebPage", self.settle().await? / count));
        figures.push(("create: CPU seconds", self.cpu()?));

        // In the first cycle a Deployment gets its first status, and so the reason for waiting changes too.
        let cycles = [
            ["statuses: seconds", "statuses: requests per WebPage", "statuses: CPU seconds"],
            ["again: seconds", "again: requests per WebPage", "again: CPU seconds"],
        ];
        for rows in cycles {
            let (cpu, seconds) = (self.cpu()?, self.change_statuses().await?);
            figures.extend(rows.into_iter().zip([seconds, self.settle().await? / count, self.cpu()? - cpu]));
        }
        figures.push(("peak MiB", self.memory("VmHWM")?));
        Ok(figures)
    }

    /// Returns the seconds until every WebPage has shown the last round.
    async fn change_statuses(&self) -> anyhow::Result<f64> {
        let listed = self.call("GET", DEPLOYMENTS, Value::Null).await?;
        let all = listed["items"].as_array().context("the list has no items")?;
        let (began, mut was_available) = (Instant::now(), false);
        for (round, is_available) in ROUNDS.into_iter().enumerate() {
            let write = async |number: usize| {
                let (metadata, available) = (&all[number]["metadata"], u8::from(is_available));
                let progress = json!({"type": "Progressing", "status": "True", "message": format!("round {round}")});
                let status = json!({
                    "observedGeneration": metadata["generation"], "replicas": 1, "updatedReplicas": 1,
                    "readyReplicas": available, "availableReplicas": available, "conditions": [progress],
                });
                let name = metadata["name"].as_str().context("a Deployment has no name")?;
                self.call("PATCH", &format!("{DEPLOYMENTS}/{name}/status"), json!({"status": status})).await
            };
            let changing = if is_available == was_available { 0 } else { all.len() };
            let all_show_it = self.watch(PAGES, changing, move |_, page| is_ready(page) == is_available).await?;
            try_join!(self.each(all.len(), 16, write), all_show_it)?;
            was_available = is_available;
        }
        Ok(began.elapsed().as_secs_f64())
    }
}

//! The commands that show or change something once, beside `run`.

mod documents;
mod graph;
mod orphans;
mod plan;
mod tree;
mod uninstall;

use std::io::Write;

use anyhow::bail;

pub(super) use self::{
    documents::read_documents,
    graph::{Format, graph},
    uninstall::Fate,
};
use super::{Operator, Options, namespaces::Namespaces, runtime::Runtime};
use crate::api::{Lines, Writes, connect, find_cluster};

/// An operator whose caches are filled, and whose queues do not run.
pub(super) struct Inspection {
    runtime: Runtime,
    options: Options,
    default_namespace: String,
}

impl Inspection {
    pub async fn open(operator: Operator, options: Options, writes: Writes) -> anyhow::Result<Self> {
        let config = find_cluster(&operator.name).await?;
        let runtime = Runtime::connect(operator, connect(&config, Lines::Shared)?, &options, writes)
            .await
            .map_err(|error| error.at(&config))?;
        Namespaces::new(&runtime, &options, None)?.start_or_fail().await?;
        let caches = &runtime.shared.caches;
        caches.until(|| caches.all().iter().all(|cache| cache.is_filled() || !cache.problems().is_empty())).await;
        if let Some(cache) = caches.all().iter().find(|cache| !cache.is_filled()) {
            bail!("{}", cache.problems().join("; "));
        }
        Ok(Self { runtime, options, default_namespace: config.default_namespace })
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{line}")
}

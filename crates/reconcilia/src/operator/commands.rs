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
use crate::cluster::{Protocol, Term, connect, find_cluster};

/// An operator whose caches are filled, and whose queues do not run.
pub(super) struct Inspection {
    runtime: Runtime,
    options: Options,
    default_namespace: String,
}

impl Inspection {
    pub async fn open(operator: Operator, options: Options, dry_run: bool) -> anyhow::Result<Self> {
        let config = find_cluster(&operator.name).await?;
        let client = connect(&config, Protocol::Http2)?;
        let runtime = Runtime::connect(
            operator,
            client.clone(),
            &options,
            if dry_run { Term::Refused("a plan sends no write") } else { Term::Unlimited },
            dry_run,
        )
        .await
        .map_err(|error| error.at(&config))?;
        Namespaces::new(&runtime, client, &options, None)?.start_or_fail().await?;
        let caches = &runtime.shared.caches;
        caches.until(|| caches.caches().iter().all(|cache| cache.is_filled() || !cache.problems().is_empty())).await;
        if let Some(cache) = caches.caches().iter().find(|cache| !cache.is_filled()) {
            bail!("{}", cache.problems().join("; "));
        }
        Ok(Self { runtime, options, default_namespace: config.default_namespace })
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{line}")
}

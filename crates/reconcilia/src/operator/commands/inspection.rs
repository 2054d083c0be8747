//! What the commands that look at a cluster start from.

use std::{io::Write, sync::Arc};

use anyhow::bail;

use crate::{
    cluster::{Protocol, Term, connect, find_cluster},
    operator::{
        controllers::Controllers, definition::Definition, extension::Extension, host::Host,
        namespaces::NamespaceFollower, options::Options,
    },
};

/// An operator whose caches are filled for the scope that `run` would have, and whose queues do not run.
pub(in crate::operator) struct Inspection {
    pub(super) controllers: Controllers,
    pub(super) extension: Option<Arc<dyn Extension>>,
    pub(super) options: Options,
    pub(super) default_namespace: String,
}

impl Inspection {
    pub async fn open(mut operator: Definition, options: Options) -> anyhow::Result<Self> {
        let (server, extension) = (find_cluster(&operator.name).await?, operator.extension()?);
        let (client, sets) = (connect(&server, Protocol::Http2)?, operator.namespaces.take());
        let controllers = Controllers::connect(operator, client.clone(), &options, Term::Unlimited, &Host::Embedded);
        let controllers = controllers.await.map_err(|error| error.at(&server.config))?;
        NamespaceFollower::new(&controllers, client, &options, sets)?.start_or_fail().await?;
        let clusters = &controllers.shared.clusters;
        clusters
            .until(|| clusters.caches().iter().all(|cache| cache.is_filled() || !cache.problems().is_empty()))
            .await;
        if let Some(cache) = clusters.caches().iter().find(|cache| !cache.is_filled()) {
            let hint = "; if that takes conversion, keep a replica running with --webhooks-only";
            bail!("{}{}", cache.problems().join("; "), if extension.is_some() { hint } else { "" });
        }
        Ok(Self { controllers, extension, options, default_namespace: server.config.default_namespace })
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub(super) fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{line}")
}

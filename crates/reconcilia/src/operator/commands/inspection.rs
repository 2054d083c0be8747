//! What the commands that look at a cluster start from.

use std::{io::Write, sync::Arc};

use anyhow::{Context, bail, ensure};

use crate::{
    cluster::{Protocol, Term, connect, find_cluster},
    object::{Key, Object},
    operator::{
        controllers::Controllers, definition::Definition, extension::Extension, host::Host,
        namespaces::NamespaceFollower, options::Options,
    },
    runtime::{Controller, inspect},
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
        let inspection = Self { controllers, extension, options, default_namespace: server.config.default_namespace };
        inspection.fill_caches().await?;
        Ok(inspection)
    }

    /// Waits for the first list of each cache that is open, and fails if one cannot be had.
    pub(super) async fn fill_caches(&self) -> anyhow::Result<()> {
        let clusters = &self.controllers.shared.clusters;
        clusters
            .until(|| clusters.caches().iter().all(|cache| cache.is_filled() || !cache.problems().is_empty()))
            .await;
        if let Some(cache) = clusters.caches().iter().find(|cache| !cache.is_filled()) {
            let hint = "; if that takes conversion, keep a replica running with --webhooks-only, where the API server can reach it";
            bail!("{}{}", cache.problems().join("; "), if self.extension.is_some() { hint } else { "" });
        }
        Ok(())
    }

    /// Reads the key that markers are signed with. Only a command that changes nothing `may_search` for it.
    pub(super) async fn load_keys(&self, may_search: bool) -> anyhow::Result<()> {
        const WAY_OUT: &str = "give the operator's namespace as --lease-namespace";
        for controller in &self.controllers.all {
            let (Some(keyring), primaries) = (&controller.owned().keyring, &controller.primaries) else { continue };
            let home = controller.owned().clusters.home();
            let is_found = keyring.load_from_afar(&home, may_search).await?;
            let is_needed = primaries.caches().flat_map(|cache| cache.all()).any(|it| primaries.is_held_by_us(&it));
            ensure!(is_found || !is_needed, "there is no Secret {}; {WAY_OUT}", keyring.secret);
            if is_found && !may_search && self.options.lease_namespace.is_none() {
                keyring.check_is_the_only_one(&home).await.context(WAY_OUT)?;
            }
        }
        Ok(())
    }

    /// Adds every other cluster in which something has been made, and returns why each cannot be seen that cannot.
    pub(super) async fn visit_clusters(&self) -> anyhow::Result<Vec<String>> {
        let mut unseen = Vec::new();
        for controller in &self.controllers.all {
            let visits = inspect::visit_all(controller, self.options.lease_namespace.as_deref()).await?;
            unseen
                .extend(visits.unseen().map(|(secret, why)| format!("what Secret {secret} leads to: {}", why.message)));
        }
        Ok(unseen)
    }

    /// Adds every kind that a mixed node may have made.
    pub(super) async fn watch_mixed_kinds(&self) -> anyhow::Result<()> {
        for controller in &self.controllers.all {
            inspect::watch_mixed_kinds(controller, self.options.lease_namespace.as_deref()).await?;
        }
        self.fill_caches().await
    }

    /// The primaries, of any kind, that `NAME` or `NAMESPACE/NAME` stands for. It fails if there is none.
    pub(super) fn find(&self, name: &str, namespace: Option<&str>) -> anyhow::Result<Vec<(&Controller, Arc<Object>)>> {
        let given = Key::parse(name);
        let namespace = given.namespace().or(namespace).unwrap_or(&self.default_namespace);
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for controller in &self.controllers.all {
            let key = Key::at(controller.kind().is_namespaced().then_some(namespace), given.name());
            match controller.primaries.selected.get(&key) {
                Some(primary) => found.push((&**controller, primary)),
                None => missing.push(format!("{} {key}", controller.kind())),
            }
        }
        ensure!(!found.is_empty(), "found no {}", missing.join(" or "));
        Ok(found)
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub(super) fn say(line: impl std::fmt::Display) -> std::io::Result<()> {
    writeln!(std::io::stdout(), "{line}")
}

/// Another instance's dependents have another label, so to this one they look absent.
pub(super) fn warn_of_other_holder(controller: &Controller, primary: &Object) {
    if let Some(holder) = controller.primaries.finalizer.other_holder(&primary.meta()) {
        eprintln!(
            "{} is held by another instance; to see its dependents, give --instance {holder}",
            controller.title(&primary.key)
        );
    }
}

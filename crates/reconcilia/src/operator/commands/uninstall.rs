//! `uninstall`: frees a cluster from an operator that is being removed.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;

use super::inspection::{Inspection, say};
use crate::{
    cluster::{Permit, Query},
    object::{Kind, Object},
    operator::{
        extension::{Chore, Removal},
        lease::{duration_of, holder},
        site::Site,
        teardown_binding::TeardownBinding,
    },
    ownership::{Inventory, asks_to_retain},
    plan::Progress,
    runtime::{Controller, inspect},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(in crate::operator) enum Fate {
    /// They lose their markers and stay
    Retain,
    /// They are deleted, children first
    Delete,
}

/// Each step leaves a state from which the command can be run again.
pub(in crate::operator) async fn uninstall(inspection: &Inspection, fate: Fate, confirmed: bool) -> anyhow::Result<()> {
    inspection.watch_mixed_kinds().await?;
    inspection.load_keys(false).await?;
    ensure_no_leader(inspection).await?;
    inspection.visit_clusters().await?.iter().try_for_each(|what| say(format_args!("cannot see {what}")))?;
    let (retain, verb) = if fate == Fate::Retain { (true, "retain") } else { (false, "delete") };
    let permit = &inspection.controllers.permit;
    let (mut primaries, mut orphans, webhooks) = (Vec::new(), Vec::new(), installed_webhooks(inspection).await?);
    webhooks.first.iter().try_for_each(|chore| say(&chore.what))?;
    for controller in &inspection.controllers.all {
        for primary in inspect::holdings(controller) {
            say(format_args!("release {}", controller.title(&primary.key)))?;
            let meta = primary.meta();
            let verb = if asks_to_retain(&meta) { "retain" } else { verb };
            let visits = inspect::visit(controller, &primary).await?;
            for owned in controller.owned().owned_in(&visits.seen(), &primary.key, |_| false) {
                let verb = if owned.marker.is_retained() { "retain" } else { verb };
                say(format_args!("  {verb} {}", controller.owned().describe(&owned.address)))?;
            }
            match Inventory::read(&controller.owned().identity, &meta).things() {
                Ok([]) => {}
                Ok(things) => say(format_args!("  {verb} the external things {}", serde_json::to_string(things)?))?,
                Err(damaged) => say(format_args!("  {damaged}"))?,
            }
            primaries.push((controller, primary));
        }
        for found in inspect::survey(controller, &|_| true).await?.orphans {
            found.objects.iter().try_for_each(|orphan| {
                say(format_args!("{verb} the orphan {}", controller.owned().describe(&orphan.address)))
            })?;
            orphans.push((controller, found));
        }
    }
    let bindings = held_bindings(inspection).await?;
    bindings.iter().try_for_each(|binding| say(format_args!("release RoleBinding {}", binding.key)))?;
    webhooks.last.iter().try_for_each(|chore| say(&chore.what))?;
    let has_webhooks = !webhooks.first.is_empty() || !webhooks.last.is_empty();
    let is_idle = primaries.is_empty() && orphans.is_empty() && bindings.is_empty() && !has_webhooks;
    if !confirmed && !is_idle {
        eprint!("Go ahead? The operator's cleanup handlers will not run. [y/N] ");
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
        ensure!(answer.is_some_and(|answer| matches!(answer.trim(), "y" | "Y" | "yes")), "nothing was changed");
        ensure_no_leader(inspection).await?;
    }
    // Nobody answers for admission any more, whereas the steps below may need conversion.
    do_chores(webhooks.first).await?;
    // A cluster that does not answer holds up only what is there.
    let mut unswept = Vec::new();
    for controller in &inspection.controllers.all {
        unswept.extend(inspect::hand_over_strays(controller, permit).await);
    }
    if is_idle && unswept.is_empty() {
        return Ok(say("nothing to do")?);
    }
    for (controller, mut found) in orphans {
        found.retain |= retain;
        let what = format!("what {} {} has left", controller.kind(), found.owner);
        unswept.extend(inspect::sweep(controller, permit, found).await.context(what).err());
    }
    unswept.iter().try_for_each(|error| say(format_args!("{error:#}")))?;
    let mut failures = 0;
    for (done, (controller, primary)) in primaries.iter().enumerate() {
        let progress = format!("[{}/{}] {}", done + 1, primaries.len(), controller.title(&primary.key));
        match let_go(controller, permit, primary, retain, &progress).await {
            Ok(()) => say(format_args!("{progress}: released"))?,
            Err(error) => {
                failures += 1;
                say(format_args!("{progress}: {error:#}"))?;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} primaries are not released; run this again", primaries.len());
    ensure!(unswept.is_empty(), "not all orphans are gone; run this again");
    release_bindings(inspection).await?;
    do_chores(webhooks.last).await
}

async fn installed_webhooks(inspection: &Inspection) -> anyhow::Result<Removal> {
    let (Inspection { controllers, options, .. }, namespace) = (inspection, &inspection.default_namespace);
    let Some(extension) = &inspection.extension else { return Ok(Removal::default()) };
    let site = Site::new(&controllers.shared.identity.operator, namespace, options);
    extension.removal(site, controllers.shared.clusters.home(), controllers.permit.clone()).await
}

async fn do_chores(chores: Vec<Chore>) -> anyhow::Result<()> {
    for Chore { what, work } in chores {
        work.await.with_context(|| format!("cannot {what}; run this again"))?;
        say(format_args!("{what}: done"))?;
    }
    Ok(())
}

fn teardown_binding(inspection: &Inspection) -> TeardownBinding {
    TeardownBinding::new(&inspection.controllers.shared.identity.operator, &inspection.options)
}

/// The teardown bindings in scope that have our finalizer. An account that may not list them is taken to have none.
async fn held_bindings(inspection: &Inspection) -> anyhow::Result<Vec<Arc<Object>>> {
    let (shared, binding) = (&inspection.controllers.shared, teardown_binding(inspection));
    let (cluster, scope) = (shared.clusters.home(), shared.active.read().clone());
    let mut found = Vec::new();
    for namespace in scope.each() {
        if binding.may(&cluster, "list", namespace).await? {
            found.extend(cluster.list(&binding.query(namespace)).await?);
        }
    }
    found.retain(|found| binding.is_held(found));
    Ok(found)
}

/// This comes after the primaries, which may need the rights that the bindings grant.
async fn release_bindings(inspection: &Inspection) -> anyhow::Result<()> {
    let (controllers, binding) = (&inspection.controllers, teardown_binding(inspection));
    for held in held_bindings(inspection).await? {
        let released = binding.release(&controllers.shared.clusters.home(), &controllers.permit, &held).await;
        released.context("not every RoleBinding is released; run this again")?;
        say(format_args!("RoleBinding {}: released", held.key))?;
    }
    Ok(())
}

/// A Lease that names a holder is watched for its duration, since clocks may differ and a killed leader's stays.
async fn ensure_no_leader(inspection: &Inspection) -> anyhow::Result<()> {
    let name = inspection.options.installation(&inspection.controllers.shared.identity.operator);
    let query = Query::new(&Kind::of::<Lease>(), inspection.options.lease_namespace.as_deref()).named(&name);
    let held = async || {
        let leases = inspection.controllers.shared.clusters.home().list(&query).await;
        let leases = leases.context("cannot tell whether a leader is running; try --lease-namespace")?;
        anyhow::Ok(leases.into_iter().filter(|lease| holder(lease).is_some()).collect::<Vec<_>>())
    };
    let before = held().await?;
    let Some(longest) = before.iter().map(|lease| duration_of(lease)).max() else { return Ok(()) };
    eprintln!(
        "watching the lease {name} for up to {} to see whether it is renewed",
        humantime::format_duration(longest)
    );
    for _ in 0..=longest.as_millis() / 250 {
        tokio::time::sleep(Duration::from_millis(250)).await;
        if let Some(lease) = held().await?.iter().find(|now| before.iter().all(|old| old.version != now.version)) {
            bail!("{} holds the lease {}; stop the operator first", holder(lease).unwrap_or_default(), lease.key);
        }
    }
    Ok(())
}

async fn let_go(
    controller: &Arc<Controller>,
    permit: &Permit,
    primary: &Arc<Object>,
    retain: bool,
    progress: &str,
) -> anyhow::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(120);
    let (began, mut last) = (tokio::time::Instant::now(), String::new());
    while let Progress::Waiting(why) = inspect::let_go(controller, permit, primary, retain).await? {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting: {why}");
        if why != last {
            say(format_args!("{progress}: waiting: {why}"))?;
            last = why;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}

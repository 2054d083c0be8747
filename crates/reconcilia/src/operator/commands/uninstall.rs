//! `uninstall`: frees a cluster from an operator that is being removed.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::coordination::v1::Lease;

use super::{Inspection, say};
use crate::{
    cluster::Query,
    controller::Controller,
    object::{Kind, Object},
    operator::election::{duration_of, holder},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(in crate::operator) enum Fate {
    /// They lose their markers and stay
    Retain,
    /// They are deleted, children first
    Delete,
}

impl Inspection {
    /// Each step leaves a state from which the command can be run again.
    pub async fn uninstall(&self, fate: Fate, confirmed: bool) -> anyhow::Result<()> {
        self.ensure_no_leader().await?;
        let (retain, verb) = if fate == Fate::Retain { (true, "retain") } else { (false, "delete") };
        let (mut primaries, mut orphans) = (Vec::new(), Vec::new());
        for controller in &self.runtime.controllers {
            for primary in controller.holdings() {
                say(format_args!("release {} {}", controller.kind(), primary.key))?;
                let keeps = primary.meta().annotation(crate::ownership::ON_DELETE) == Some("retain");
                for owned in controller.estate().owned_by(&primary.key) {
                    let verb = if keeps || owned.marker.retain { "retain" } else { verb };
                    say(format_args!("  {verb} {} {}", owned.kind, owned.object.key))?;
                }
                if let Some(things) = primary.meta().annotation(&controller.estate().hold.externals_annotation) {
                    say(format_args!("  {} the external things {things}", if keeps { "retain" } else { verb }))?;
                }
                primaries.push((controller, primary));
            }
            for found in controller.orphans().await?.0 {
                found.objects.iter().try_for_each(|orphan| {
                    say(format_args!("{verb} the orphan {} {}", orphan.kind, orphan.object.key))
                })?;
                orphans.push((controller, found));
            }
        }
        if primaries.is_empty() && orphans.is_empty() {
            return Ok(say("nothing to do")?);
        }
        if !confirmed {
            eprint!("Go ahead? The operator's cleanup handlers will not run. [y/N] ");
            let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()?;
            ensure!(answer.is_some_and(|answer| matches!(answer.trim(), "y" | "Y" | "yes")), "nothing was changed");
            self.ensure_no_leader().await?;
        }
        for (controller, mut found) in orphans {
            found.retain |= retain;
            controller.dependents.sweep(found).await?;
        }
        let mut failures = 0;
        for (done, (controller, primary)) in primaries.iter().enumerate() {
            let progress = format!("[{}/{}] {} {}", done + 1, primaries.len(), controller.kind(), primary.key);
            match let_go(controller, primary, retain, &progress).await {
                Ok(()) => say(format_args!("{progress}: released"))?,
                Err(error) => {
                    failures += 1;
                    say(format_args!("{progress}: {error:#}"))?;
                }
            }
        }
        ensure!(failures == 0, "{failures} of {} primaries are not released; run this again", primaries.len());
        Ok(())
    }

    /// A Lease that names a holder is watched for its duration, since clocks may differ and a killed leader's stays.
    async fn ensure_no_leader(&self) -> anyhow::Result<()> {
        let name = self.options.installation(&self.runtime.shared.identity.operator);
        let query = Query::new(&Kind::of::<Lease>(), self.options.lease_namespace.as_deref());
        let query = Query { fields: format!("metadata.name={name}"), ..query };
        let held = async || {
            let leases = self.runtime.shared.caches.home().list(&query).await;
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
}

async fn let_go(
    controller: &Arc<Controller>,
    primary: &Arc<Object>,
    retain: bool,
    progress: &str,
) -> anyhow::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(120);
    let (began, mut last) = (tokio::time::Instant::now(), String::new());
    while let Some(why) = controller.let_go(primary, retain).await? {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting: {why}");
        if why != last {
            say(format_args!("{progress}: waiting: {why}"))?;
            last = why;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}

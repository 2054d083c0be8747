//! Runs a replicated Valkey. docs/stateful.md goes through it.

mod api;
mod members;
mod objects;
mod replacement;
mod versions;

use std::{process::ExitCode, time::Duration};

use k8s_openapi::api::core::v1::{Pod, Secret};
use reconcilia::{Admission, RunState, prelude::*, prometheus_client::metrics::counter::Counter};

use crate::{
    api::{ADMIN, BACKUP, BACKUPS, Cx, MEMBERS, Valkey},
    members::Members,
};

#[derive(Default)]
struct Valkeys {
    promotions: Counter,
}

impl Reconciler for Valkeys {
    type Primary = Valkey;

    fn dependents(&self, flow: &Workflow<Self>) {
        let retain = |valkey: &Valkey| valkey.spec.retain;
        let password = flow.one("password", |_| Secret::default()).generate("password").retain_when(retain);
        let admin = flow.one(ADMIN, objects::admin).generate("password");
        let service = flow.one_with("service", async |_, valkey, _| objects::service(valkey));
        let data = flow.claims("data").retain_when(retain);
        flow.one_with(MEMBERS, async |_, valkey, _| objects::members(valkey))
            .after(password)
            .after(admin)
            .after(service)
            .claims(data)
            .roll_on_change()
            .watch_pods();

        flow.operation("replacement", async |_, _, cx| replacement::revision(cx))
            .restart_on_change()
            .step("replicas", async |_, _, cx| replacement::replace(cx, |member| !member.leads()).await)
            .step("fail over", async |_, _, cx| replacement::fail_over(cx).await)
            .step("former leader", async |_, _, cx| replacement::replace(cx, |_| true).await);

        // Neither a backup under way nor a failed one makes the database unready. The condition `BackedUp` shows them.
        let backups = flow
            .one_with(BACKUPS, async |_, valkey, _| objects::backups(valkey))
            .when_with(Self::has_backups)
            .ignore("/spec/resources")
            .retain_when(retain)
            .ready_when(|_| true);
        flow.run(BACKUP, Self::backup_key, async |_, valkey, cx| objects::backup(valkey, cx))
            .after(backups)
            .at_most_once()
            .ready_when(|_| true);
    }

    fn setup(&self, setup: &mut Setup<Self>) {
        setup
            .timer("backup", Period::never(), async |_, _, _| Ok(Outcome::done()))
            .period_from(|_, valkey| valkey.spec.backup_schedule.as_ref().map(|it| Period::cron(it, "UTC")).transpose())
            .catch_up(Duration::from_secs(3600));
    }

    async fn reconcile(&self, valkey: &Valkey, cx: &Cx) -> anyhow::Result<Outcome<Valkey>> {
        let members = Members::ask(cx).await?;
        let former_leader = valkey.status.as_ref().and_then(|status| status.leader.as_deref());
        if let Some(promoted) = members.converge(former_leader, cx).await? {
            self.promotions.inc();
            cx.publish_event("Promoted", &format!("{promoted} leads"));
        }
        let backup = cx.live_all(BACKUP)?.pop().filter(|run| run.state != RunState::Running);
        let mut outcome = Outcome::done().update_status(cx, |status| {
            status.leader = members.leader().map(|leader| leader.pod.name_any()).or(status.leader.take());
            let file = backup.as_ref().filter(|run| run.state == RunState::Succeeded).map(|run| run.output.clone());
            status.last_backup = file.or(status.last_backup.take());
        });
        if let Some(run) = backup {
            outcome = outcome.condition(
                "BackedUp",
                run.state == RunState::Succeeded,
                &format!("{:?}", run.state),
                &run.failure,
            );
        }
        // No watch reports what the members say.
        Ok(match members.trouble() {
            Some(trouble) => outcome.waiting(trouble).again_after(Duration::from_millis(500)),
            None => outcome.again_after(Duration::from_secs(30)),
        })
    }
}

impl Valkeys {
    /// Their claim is made for the first backup that can be taken, and outlasts the schedule and a restore.
    async fn has_backups(&self, valkey: &Valkey, cx: &Cx) -> anyhow::Result<bool> {
        let is_due = self.backup_key(valkey, cx).await?.is_some() && objects::leader_address(cx)?.is_some();
        Ok(is_due || !cx.live_all(BACKUP)?.is_empty() || !cx.live_all(BACKUPS)?.is_empty())
    }

    /// One backup for each tick. The annotation asks for one more, also before the first tick.
    async fn backup_key(&self, valkey: &Valkey, cx: &Cx) -> anyhow::Result<Option<String>> {
        let is_asked_for = valkey.annotations().contains_key("rerun.reconcilia.dev/backup");
        Ok(cx.last_due("backup")?.map(|due| due.to_string()).or(is_asked_for.then(|| "first".into())))
    }
}

fn operator() -> Operator {
    let valkeys = Valkeys::default();
    Operator::new("valkey")
        .crd::<Valkey>()
        .conversion(versions::conversion())
        .admission(Admission::validate(versions::validate).ignore_metadata())
        .local_dependents()
        .permit::<Pod>(&["patch", "delete"])
        .metric("valkey_promotions", "Members that were made leader because there was none", valkeys.promotions.clone())
        .reconcile(valkeys)
}

#[tokio::main]
async fn main() -> ExitCode {
    operator().main().await
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{api::apps::v1::StatefulSet, apimachinery::pkg::api::resource::Quantity};
    use reconcilia::Fixtures;

    use super::*;
    use crate::api::ValkeySpec;

    #[test]
    fn conversion_loses_nothing() -> anyhow::Result<()> {
        reconcilia_test::check_round_trips(&operator(), &[])
    }

    #[tokio::test]
    async fn only_a_valkey_with_storage_has_a_claim_template() -> anyhow::Result<()> {
        for storage in [None, Some(Quantity("1Gi".into()))] {
            let valkey = Valkey::new("cache", ValkeySpec { storage: storage.clone(), ..ValkeySpec::default() });
            let set: StatefulSet = Fixtures::new().render(Valkeys::default(), &valkey).await?.get("cache")?;
            assert_eq!(set.spec.volume_claim_templates.is_some(), storage.is_some());
        }
        Ok(())
    }
}

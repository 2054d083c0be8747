//! `shards`: which replica has which primaries.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;

use super::inspection::{Inspection, say};
use crate::{
    cluster::Query,
    object::{Bucket, Buckets, Kind, Object},
    operator::{
        lease::duration_of,
        shards::{Names, Roster},
    },
};

/// A member, or the place of the buckets that none holds.
struct Row {
    member: String,
    state: String,
    buckets: Buckets,
}

pub(in crate::operator) async fn shards(
    inspection: &Inspection,
    primary: Option<String>,
    namespace: Option<String>,
) -> anyhow::Result<()> {
    let rows = rows(&read_roster(inspection).await?, inspection.controllers.shared.environment().now());
    match primary {
        Some(name) => locate(inspection, &rows, &name, namespace),
        None => list(inspection, &rows),
    }
}

async fn read_roster(inspection: &Inspection) -> anyhow::Result<Roster> {
    let (shared, options) = (&inspection.controllers.shared, &inspection.options);
    let operator = shared.identity.operator.clone();
    let names = Names { installation: options.installation(&operator), operator };
    let query = Query::new(&Kind::of::<Lease>(), options.lease_namespace.as_deref());
    let leases = shared.clusters.home().list(&Query { labels: names.selector().to_string(), ..query }).await;
    let mut by_namespace = BTreeMap::<String, Vec<Arc<Object>>>::new();
    for lease in leases.context("cannot list the Leases; try --lease-namespace")? {
        by_namespace.entry(lease.key.namespace().unwrap_or_default().into()).or_default().push(lease);
    }
    let read = |(namespace, leases)| {
        let roster = Roster::of(&names, leases);
        (!roster.is_empty()).then_some((namespace, roster))
    };
    let (namespaces, mut rosters): (Vec<String>, Vec<_>) = by_namespace.into_iter().filter_map(read).unzip();
    let name = &names.installation;
    ensure!(rosters.len() < 2, "{name} has shards in {}; choose one with --lease-namespace", namespaces.join(" and "));
    rosters.pop().with_context(|| format!("{name} has no shards; no replica has run with --shard"))
}

fn rows(roster: &Roster, now: Timestamp) -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, member) in roster.living() {
        let renewed = member.lease.value()["spec"]["renewTime"].as_str().and_then(|it| it.parse::<Timestamp>().ok());
        let silence = renewed.map_or(0, |renewed| now.duration_since(renewed).as_secs().max(0).unsigned_abs());
        let state = match member.is_leaving {
            _ if silence > duration_of(&member.lease).as_secs() => format!("silent for {silence}s"),
            true => "leaving".into(),
            false => "alive".into(),
        };
        // Whoever may write a Lease must not reach the terminal.
        let identity = member.identity.as_deref().unwrap_or_default().escape_debug().to_string();
        rows.push(Row { member: identity, state, buckets: roster.buckets_of(name) });
    }
    rows.sort_by(|a, b| a.member.cmp(&b.member));
    let unheld = Row { member: "nobody".into(), state: "-".into(), buckets: roster.unheld() };
    rows.extend((!unheld.buckets.is_empty()).then_some(unheld));
    rows
}

fn list(inspection: &Inspection, rows: &[Row]) -> anyhow::Result<()> {
    let mut primaries = Vec::from_iter(inspection.controllers.all.iter().flat_map(|it| it.primaries.reconciled()));
    // Several reconcilers may have one primary.
    primaries.sort_by(|a, b| a.uid.cmp(&b.uid));
    primaries.dedup_by(|a, b| a.uid == b.uid);
    let buckets = Vec::from_iter(primaries.iter().map(|primary| Bucket::of(&primary.key)));
    let width = rows.iter().map(|row| row.member.chars().count()).max().unwrap_or(0).clamp(6, 100);
    let state_width = rows.iter().map(|row| row.state.len()).max().unwrap_or(0).max(5);
    say(format_args!("{:width$}  {:state_width$}  PRIMARIES  BUCKETS", "MEMBER", "STATE"))?;
    for Row { member, state, buckets: held } in rows {
        let (primaries, count) = (buckets.iter().filter(|bucket| held.contain(**bucket)).count(), held.len());
        say(format_args!("{member:width$}  {state:state_width$}  {primaries:>9}  {count:>2}: {held}"))?;
    }
    Ok(())
}

fn locate(inspection: &Inspection, rows: &[Row], name: &str, namespace: Option<String>) -> anyhow::Result<()> {
    for (controller, primary) in inspection.find(name, namespace.as_deref())? {
        let (kind, key, bucket) = (controller.kind(), &primary.key, Bucket::of(&primary.key));
        for Row { member, state, .. } in rows.iter().filter(|row| row.buckets.contain(bucket)) {
            let state = if matches!(&**state, "alive" | "-") { String::new() } else { format!(" ({state})") };
            say(format_args!("{kind} {key} is in bucket {bucket}, which {member}{state} holds"))?;
        }
    }
    Ok(())
}

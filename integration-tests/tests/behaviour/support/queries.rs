//! The metrics that the dashboard and the alerts in deploy/ ask for.

use std::collections::BTreeSet;

use super::*;

pub fn queried_metrics() -> BTreeSet<String> {
    let read = |name: &str| std::fs::read_to_string(tools::root().join("deploy").join(name)).unwrap();
    let dashboard: Value = serde_json::from_str(&read("grafana-dashboard.json")).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let alerts: Value = serde_saphyr::from_str(&read("alerts.yaml")).unwrap();
    let selectors = queries.chain(alerts["groups"][0]["rules"].as_array().unwrap()).flat_map(|target| {
        target["expr"].as_str().unwrap().split_inclusive('{').filter_map(|part| part.strip_suffix('{'))
    });
    selectors.map(|before| before.rsplit(['(', ' ']).next().unwrap().into()).collect()
}

/// Only an operator with webhooks or versions has these.
pub fn is_about_webhooks(metric: &str) -> bool {
    metric.contains("webhook") || metric.contains("unmigrated")
}

/// Only a sharded replica has these.
pub fn is_about_shards(metric: &str) -> bool {
    metric.contains("buckets") || metric.contains("handover")
}

//! A chart's objects for the Prometheus Operator.

use serde_json::{Value, json};

use crate::{operator::site::Site, plan::from_yaml};

/// Each is under the name of the value that turns it on.
pub(super) fn objects(site: &Site) -> anyhow::Result<Value> {
    let object =
        |kind, spec| site.object("monitoring.coreos.com/v1", kind, Some(&site.namespace), json!({"spec": spec}));
    let pods = json!({"selector": {"matchLabels": site.labels()}, "podMetricsEndpoints": [{"port": "http"}]});
    // Every selector ends in `{}` or `,}`, which leaves room for the job that a PodMonitor gives its targets.
    let job = format!("job='{}/{}'", site.namespace, site.name());
    let alerts = include_str!("alerts.yaml").replace("{}", &format!("{{{job}}}")).replace(",}", &format!(",{job}}}"));
    Ok(
        json!({"podMonitor": object("PodMonitor", pods), "prometheusRule": object("PrometheusRule", from_yaml::<Value>(&alerts)?)}),
    )
}

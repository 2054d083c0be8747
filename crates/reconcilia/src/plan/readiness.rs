//! Whether a live object is ready. This follows kstatus, and is stricter where a gate must be.

use anyhow::bail;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::progress::Progress;
use crate::{
    json::items,
    object::{Kind, Object},
};

/// Whether the object is ready, and otherwise what it waits for. It is an error if the object has failed.
pub(crate) fn readiness(kind: &Kind, object: &Value) -> anyhow::Result<Progress> {
    let view = View { spec: &object["spec"], status: &object["status"] };
    let View { spec, status } = view;
    let generation = object["metadata"]["generation"].as_i64();
    let is_behind = |seen: &Value| seen.as_i64().zip(generation).is_some_and(|(seen, latest)| seen < latest);
    let is_workload = kind.group() == "apps" && kind.name() != "ControllerRevision";
    if is_behind(&status["observedGeneration"]) || is_workload && status["observedGeneration"].is_null() {
        return Ok(Progress::Waiting("its controller has not seen the latest change".into()));
    }
    let replicas = spec["replicas"].as_i64().unwrap_or(1);
    let phase = status["phase"].as_str().unwrap_or("Pending");
    let obstacle = match (kind.group(), kind.name()) {
        ("apps", "Deployment") => {
            if view.condition("Progressing")["reason"] == "ProgressDeadlineExceeded" {
                bail!("its rollout has passed its deadline");
            }
            view.short_of(replicas, &["updatedReplicas", "readyReplicas", "availableReplicas"])
                .or(view.surplus(replicas))
        }
        ("apps", "ReplicaSet") => {
            view.short_of(replicas, &["readyReplicas", "availableReplicas"]).or(view.surplus(replicas))
        }
        ("apps", "StatefulSet") => {
            let strategy = &spec["updateStrategy"];
            let kept = strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0);
            let updated = if strategy["type"] == "OnDelete" { 0 } else { replicas.saturating_sub(kept) };
            let ready = view.short_of(replicas, &["readyReplicas"]);
            ready.or(view.short_of(updated, &["updatedReplicas"])).or(view.surplus(replicas))
        }
        ("apps", "DaemonSet") => {
            let wanted = view.count("desiredNumberScheduled");
            view.short_of(wanted, &["updatedNumberScheduled", "numberReady", "numberAvailable"])
        }
        ("batch", "Job") if view.is("Failed") => bail!("it failed: {}", explain(view.condition("Failed"))),
        ("batch", "Job") => (!view.is("Complete")).then(|| "it is not complete".into()),
        ("", "Pod") if phase == "Failed" => bail!("it failed"),
        ("", "Pod") => (phase != "Succeeded" && !view.is("Ready")).then(|| format!("it is {phase} and not ready")),
        ("", "PersistentVolumeClaim") => (phase != "Bound").then(|| format!("it is {phase}, not Bound")),
        ("", "Service") => {
            let has_address = !items(&status["loadBalancer"]["ingress"]).is_empty();
            (spec["type"] == "LoadBalancer" && !has_address).then(|| "its load balancer has no address".into())
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => match view.condition("NamesAccepted") {
            refused if refused["status"] == "False" => bail!("its names are refused: {}", explain(refused)),
            _ => (!view.is("Established")).then(|| "it is not established".into()),
        },
        _ if view.is("Stalled") => bail!("it is stalled: {}", explain(view.condition("Stalled"))),
        _ if view.is("Reconciling") => Some(explain(view.condition("Reconciling")).into()),
        _ => match view.condition("Ready") {
            ready if is_behind(&ready["observedGeneration"]) => Some("its Ready condition is out of date".into()),
            ready => (!ready.is_null() && !view.is("Ready")).then(|| explain(ready).into()),
        },
    };
    Ok(obstacle.map_or(Progress::Done, Progress::Waiting))
}

/// The same, without decoding the fields that it does not depend on, which are most.
pub(crate) fn readiness_of_object(kind: &Kind, object: &Object) -> anyhow::Result<Progress> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Outline<S> {
        spec: S,
        status: Value,
    }
    #[derive(Default, Deserialize, Serialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Spec {
        replicas: Value,
        update_strategy: Value,
        r#type: Value,
    }
    if !object.has_status() {
        return readiness(kind, &Value::Null);
    }
    // Any other kind's spec need not be a map.
    let Outline { spec, status } = if kind.group() == "apps" || kind.is("", "Service") {
        object.part::<Outline<Spec>>()
    } else {
        Outline { spec: Spec::default(), status: object.part::<Outline<IgnoredAny>>().status }
    };
    let mut outline = json!({"metadata": {"generation": object.generation}, "spec": spec});
    outline["status"] = status;
    readiness(kind, &outline)
}

/// Whether this is a claim that may be bound only once a Pod uses it.
///
/// Its StorageClass would tell, but reading that takes a permission. So it counts as such unless it shows otherwise.
pub(crate) fn may_await_consumer(kind: &Kind, claim: &Object) -> bool {
    if !kind.is("", "PersistentVolumeClaim") {
        return false;
    }
    let claim = claim.value();
    let has = |value: &Value| value.as_str().is_some_and(|text| !text.is_empty());
    let annotation = |name: &str| has(&claim["metadata"]["annotations"][format!("volume.kubernetes.io/{name}")]);
    let is_provisioned_at_once = annotation("storage-provisioner") && !annotation("selected-node");
    claim["status"]["phase"].as_str().is_none_or(|phase| phase == "Pending")
        && has(&claim["spec"]["storageClassName"])
        && !has(&claim["spec"]["volumeName"])
        && !is_provisioned_at_once
}

#[derive(Clone, Copy)]
struct View<'a> {
    spec: &'a Value,
    status: &'a Value,
}

impl<'a> View<'a> {
    fn condition(self, name: &str) -> &'a Value {
        items(&self.status["conditions"]).iter().find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
    }

    fn is(self, name: &str) -> bool {
        self.condition(name)["status"] == "True"
    }

    fn count(self, field: &str) -> i64 {
        self.status[field].as_i64().unwrap_or(0)
    }

    fn short_of(self, wanted: i64, fields: &[&str]) -> Option<String> {
        let field = fields.iter().find(|field| self.count(field) < wanted)?;
        Some(format!("{field} is {} of {wanted}", self.count(field)))
    }

    fn surplus(self, wanted: i64) -> Option<String> {
        (self.count("replicas") > wanted).then(|| "old replicas are still there".into())
    }
}

fn explain(condition: &Value) -> &str {
    let texts = ["message", "reason"].into_iter().filter_map(|field| condition[field].as_str());
    texts.into_iter().find(|text| !text.is_empty()).unwrap_or("it gives no reason")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_judged_by_its_own_rule() {
        let (ready, waiting, failed) = (Some(true), Some(false), None);
        let is = |name: &str, status: &str| json!({"conditions": [{"type": name, "status": status}]});
        let rolled = |seen: u8, all: u8, ready: u8| json!({"observedGeneration": seen, "replicas": all, "updatedReplicas": 1, "readyReplicas": ready, "availableReplicas": ready});
        let late = json!({"observedGeneration": 2, "conditions": [{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]});
        let daemons = |ready: u8| json!({"observedGeneration": 2, "desiredNumberScheduled": 2, "updatedNumberScheduled": 2, "numberReady": ready, "numberAvailable": ready});
        let (none, balanced) = (json!({}), json!({"type": "LoadBalancer"}));
        let partitioned = json!({"replicas": 2, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
        let cases = [
            ("apps/v1", "Deployment", &none, rolled(2, 1, 1), ready),
            ("apps/v1", "Deployment", &none, rolled(1, 1, 1), waiting),
            ("apps/v1", "Deployment", &none, rolled(2, 2, 1), waiting),
            ("apps/v1", "Deployment", &none, rolled(2, 1, 0), waiting),
            ("apps/v1", "Deployment", &json!({"replicas": 0}), json!({}), waiting),
            ("apps/v1", "Deployment", &none, late, failed),
            ("apps/v1", "ReplicaSet", &none, rolled(2, 1, 1), ready),
            ("apps/v1", "ReplicaSet", &none, rolled(2, 1, 0), waiting),
            ("apps/v1", "StatefulSet", &json!({"replicas": 2}), rolled(2, 2, 2), waiting),
            ("apps/v1", "StatefulSet", &partitioned, rolled(2, 2, 2), ready),
            ("apps/v1", "DaemonSet", &none, daemons(1), waiting),
            ("apps/v1", "DaemonSet", &none, daemons(2), ready),
            ("batch/v1", "Job", &none, json!({"active": 1}), waiting),
            ("batch/v1", "Job", &none, is("Complete", "True"), ready),
            ("batch/v1", "Job", &none, is("Failed", "True"), failed),
            ("v1", "Pod", &none, json!({"phase": "Failed"}), failed),
            ("v1", "Pod", &none, json!({"phase": "Running"}), waiting),
            ("v1", "Pod", &none, is("Ready", "True"), ready),
            ("v1", "PersistentVolumeClaim", &none, json!({"phase": "Pending"}), waiting),
            ("v1", "PersistentVolumeClaim", &none, json!({"phase": "Bound"}), ready),
            ("v1", "Service", &none, json!({}), ready),
            ("v1", "Service", &balanced, json!({}), waiting),
            ("v1", "Service", &balanced, json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}), ready),
            ("apiextensions.k8s.io/v1", "CustomResourceDefinition", &none, json!({}), waiting),
            ("apiextensions.k8s.io/v1", "CustomResourceDefinition", &none, is("Established", "True"), ready),
            ("x.io/v1", "Thing", &none, json!("not even a map"), ready),
            ("x.io/v1", "Thing", &none, json!({"observedGeneration": -1}), waiting),
            ("x.io/v1", "Thing", &none, is("Ready", "False"), waiting),
            ("x.io/v1", "Thing", &Value::Bool(true), is("Ready", "False"), waiting),
            ("x.io/v1", "Thing", &none, is("Ready", "True"), ready),
            ("x.io/v1", "Thing", &none, is("Stalled", "True"), failed),
        ];
        for (api_version, kind, spec, status, expected) in cases {
            let object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
            let kind = Kind::namespaced(api_version, kind, "");
            let verdict = readiness(&kind, &object);
            let from_text = readiness_of_object(&kind, &Object::parse(&object.to_string()).unwrap());
            assert_eq!(
                format!("{:?}", from_text.map_err(|it| it.to_string())),
                format!("{:?}", verdict.as_ref().map_err(|it| it.to_string()))
            );
            assert_eq!(verdict.ok().map(|waits| waits.is_done()), expected, "{kind} {object}");
        }
    }
}

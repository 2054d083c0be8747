//! The objects that install an operator.

use serde_json::{Value, json};

use super::{
    definition::{Definition, Variable},
    options::Options,
    rbac,
};
use crate::{json::drop_nulls, object::check_dns_label};

/// What `manifests` was asked for.
pub(super) struct Installation<'a> {
    pub operator: &'a Definition,
    pub options: &'a Options,
    pub image: &'a str,
    pub namespace: &'a str,
    /// The author's own flags, which are passed on to `run`.
    pub flags: Vec<String>,
}

impl Installation<'_> {
    pub fn objects(&self) -> anyhow::Result<Vec<Value>> {
        self.options.check().and(check_dns_label("namespace", self.namespace)).map_err(anyhow::Error::msg)?;
        let (name, home) = (self.name(), Some(self.namespace));
        let mut objects = self.operator.printable_crds()?;
        objects.push(self.object("v1", "ServiceAccount", home, json!({})));
        for (place, rules) in rbac::rules(self.operator, self.options, self.namespace) {
            let (group, role) = ("rbac.authorization.k8s.io", if place.is_some() { "Role" } else { "ClusterRole" });
            let binding = json!({
                "roleRef": {"apiGroup": group, "kind": role, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
            });
            objects.push(self.object(&format!("{group}/v1"), role, place.as_deref(), json!({"rules": rules})));
            objects.push(self.object(&format!("{group}/v1"), &format!("{role}Binding"), place.as_deref(), binding));
        }
        let deployment = self.object("apps/v1", "Deployment", home, self.deployment());
        objects.push(self.operator.adjustments.iter().try_fold(deployment, |deployment, adjust| adjust(deployment))?);
        if !self.operator.observer {
            // An operator that lacks a permission is unready, and must not block a drain for that.
            let budget = json!({"spec": {
                "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": self.labels()},
            }});
            objects.push(self.object("policy/v1", "PodDisruptionBudget", home, budget));
        }
        objects.iter_mut().for_each(drop_nulls);
        Ok(objects)
    }

    fn name(&self) -> String {
        self.options.installation(&self.operator.name)
    }

    fn labels(&self) -> Value {
        json!({"app.kubernetes.io/name": self.operator.name, "app.kubernetes.io/instance": self.options.instance})
    }

    fn object(&self, api_version: &str, kind: &str, namespace: Option<&str>, mut content: Value) -> Value {
        content["apiVersion"] = json!(api_version);
        content["kind"] = json!(kind);
        content["metadata"] = json!({"name": self.name(), "namespace": namespace, "labels": self.labels()});
        content
    }

    fn arguments(&self) -> Vec<String> {
        let options = self.options;
        let mut arguments = vec!["run".to_owned()];
        arguments.extend((!self.operator.observer).then(|| "--leader-elect".into()));
        arguments.extend(options.watch_namespaces.iter().map(|namespace| format!("--watch-namespace={namespace}")));
        arguments.extend(options.target_namespaces.iter().map(|namespace| format!("--target-namespace={namespace}")));
        arguments.extend(options.namespace_selector.iter().map(|selector| format!("--namespace-selector={selector}")));
        arguments.extend((!options.selector.is_empty()).then(|| format!("--selector={}", options.selector)));
        arguments.extend((options.instance != "default").then(|| format!("--instance={}", options.instance)));
        arguments.extend(self.operator.args.iter().chain(&self.flags).map(|argument| literal(argument)));
        arguments
    }

    fn deployment(&self) -> Value {
        let env: Vec<_> = self
            .operator
            .env
            .iter()
            .map(|Variable { name, value }| json!({"name": name, "value": literal(value)}))
            .collect();
        let probe = |path: &str, period: u8| json!({"httpGet": {"path": path, "port": "http"}, "periodSeconds": period, "timeoutSeconds": 5});
        let container = json!({
            "name": "operator",
            "image": self.image,
            "args": self.arguments(),
            "env": (!env.is_empty()).then_some(env),
            "ports": [{"name": "http", "containerPort": 8080}],
            "livenessProbe": probe("/healthz", 20),
            "readinessProbe": probe("/readyz", 5),
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
            },
        });
        let spread = json!({
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": self.labels()},
        });
        json!({"spec": {
            "replicas": if self.operator.observer { 1 } else { 2 },
            "selector": {"matchLabels": self.labels()},
            "template": {
                "metadata": {"labels": self.labels()},
                "spec": {
                    "serviceAccountName": self.name(),
                    "securityContext": {
                        "runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532,
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                    "topologySpreadConstraints": [spread],
                    "containers": [container],
                },
            },
        }})
    }
}

/// The kubelet expands `$(NAME)` in arguments and variables.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

pub(super) fn yaml(objects: impl IntoIterator<Item = Value>) -> anyhow::Result<String> {
    let document = |mut object: Value| {
        drop_nulls(&mut object);
        Ok(format!("---\n{}", serde_saphyr::to_string(&object)?))
    };
    objects.into_iter().map(document).collect()
}

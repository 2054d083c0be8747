//! The objects that install an operator.

use serde_json::{Value, json};

use super::{
    definition::{Definition, Variable},
    options::Options,
    rbac::Rules,
    teardown_binding::TeardownBinding,
};
use crate::{json::drop_nulls, object::check_dns_label};

const RBAC: &str = "rbac.authorization.k8s.io";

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
        let home = Some(self.namespace);
        let mut objects = self.operator.printable_crds()?;
        objects.push(self.object("v1", "ServiceAccount", home, json!({})));
        objects.extend(self.rbac());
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

    fn rbac(&self) -> Vec<Value> {
        let Rules { by_namespace, torn_down, teardown, namespaces } =
            Rules::new(self.operator, self.options, self.namespace);
        let mut objects = Vec::new();
        for (place, rules) in by_namespace {
            let role = self.role(&self.name(), place.as_deref(), rules);
            let binding = self.binding(&self.name(), place.as_deref(), &role);
            objects.extend([role, binding]);
        }
        // Installations that need only Roles may have one name, so their own namespace tells these ClusterRoles apart.
        let name_for = |purpose: &str| format!("{}:{}:{purpose}", self.name(), self.namespace);
        if !namespaces.is_empty() {
            let role = self.role(&name_for("namespaces"), None, namespaces);
            let binding = self.binding(&name_for("namespaces"), None, &role);
            objects.extend([role, binding]);
        }
        if !torn_down.is_empty() {
            let role = self.role(&name_for("teardown"), None, teardown);
            let TeardownBinding { name, finalizer, .. } = TeardownBinding::new(&self.operator.name, self.options);
            objects.push(role.clone());
            for namespace in torn_down {
                let mut binding = self.binding(&name, Some(&namespace), &role);
                // It is there from the start, so it does not matter whether the operator has run since.
                binding["metadata"]["finalizers"] = json!([finalizer]);
                objects.push(binding);
            }
        }
        objects
    }

    fn role(&self, name: &str, namespace: Option<&str>, rules: Vec<Value>) -> Value {
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let mut role = self.object(&format!("{RBAC}/v1"), kind, namespace, json!({"rules": rules}));
        role["metadata"]["name"] = json!(name);
        role
    }

    fn binding(&self, name: &str, namespace: Option<&str>, role: &Value) -> Value {
        let kind = if namespace.is_some() { "RoleBinding" } else { "ClusterRoleBinding" };
        let content = json!({
            "roleRef": {"apiGroup": RBAC, "kind": role["kind"], "name": role["metadata"]["name"]},
            "subjects": [{"kind": "ServiceAccount", "name": self.name(), "namespace": self.namespace}],
        });
        let mut binding = self.object(&format!("{RBAC}/v1"), kind, namespace, content);
        binding["metadata"]["name"] = json!(name);
        binding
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

//! The objects that install an operator.

use anyhow::ensure;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::{Value, json};

use super::{
    definition::{Definition, Variable},
    rbac::{Rules, rule},
    site::Site,
    teardown_binding::TeardownBinding,
};
use crate::{json::drop_nulls, object::Kind};

const RBAC: &str = "rbac.authorization.k8s.io";

/// What `manifests` was asked for.
pub(super) struct Installation<'a> {
    pub operator: &'a Definition,
    pub site: Site,
    pub image: &'a str,
    /// The author's own flags, which are passed on to `run`.
    pub flags: Vec<String>,
    /// OpenShift refuses a Pod that names its user, and gives it one.
    pub fixed_user: bool,
}

impl Installation<'_> {
    pub fn objects(&self) -> anyhow::Result<Vec<Value>> {
        self.site.check()?;
        self.objects_after(self.operator.printable_crds(&self.site)?)
    }

    /// All but the CRDs, which `objects` may already have.
    pub fn objects_after(&self, mut objects: Vec<Value>) -> anyhow::Result<Vec<Value>> {
        let site = &self.site;
        ensure!(
            !(site.options.shard && self.operator.observer),
            "an observer sends no write, so it cannot hold a lease"
        );
        let home = Some(&*site.namespace);
        objects.push(site.object("v1", "ServiceAccount", home, json!({})));
        objects.extend(self.rbac());
        objects.push(site.object("apps/v1", "Deployment", home, self.deployment()));
        if !self.operator.observer {
            // An operator that lacks a permission is unready, and must not block a drain for that.
            let budget = json!({"spec": {
                "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": site.labels()},
            }});
            objects.push(site.object("policy/v1", "PodDisruptionBudget", home, budget));
        }
        self.operator.extension()?.map_or(Ok(()), |extension| extension.install(site, &mut objects))?;
        if let Some(deployment) = objects.iter_mut().find(|object| object["kind"] == "Deployment") {
            *deployment = self.operator.adjustments.iter().try_fold(deployment.take(), |it, adjust| adjust(it))?;
        }
        objects.iter_mut().for_each(drop_nulls);
        Ok(objects)
    }

    fn rbac(&self) -> Vec<Value> {
        let site = &self.site;
        let Rules { by_namespace, torn_down, teardown, namespaces } =
            Rules::new(self.operator, &site.options, &site.namespace);
        let mut objects = Vec::new();
        for (place, rules) in by_namespace {
            objects.extend(role_with_binding(site, &site.name(), place.as_deref(), rules));
        }
        if !namespaces.is_empty() {
            objects.extend(role_with_binding(site, &site.role_name("namespaces"), None, namespaces));
        }
        // A Role of its own outlasts the apply that turns sharding off, so the last members can leave in good order.
        if site.options.shard {
            let rules = vec![rule(&Kind::of::<Lease>(), &["create", "delete", "get", "list", "patch", "watch"])];
            objects.extend(role_with_binding(site, &site.role_name("shards"), Some(&site.namespace), rules));
        }
        if !torn_down.is_empty() {
            let role = role(site, &site.role_name("teardown"), None, teardown);
            let TeardownBinding { name, finalizer, .. } = TeardownBinding::new(&site.operator, &site.options);
            objects.push(role.clone());
            for namespace in torn_down {
                let mut binding = binding(site, &name, Some(&namespace), &role);
                // It is there from the start, so it does not matter whether the operator has run since.
                binding["metadata"]["finalizers"] = json!([finalizer]);
                objects.push(binding);
            }
        }
        objects
    }

    fn arguments(&self) -> Vec<String> {
        let options = &self.site.options;
        let mut arguments = vec!["run".to_owned()];
        arguments
            .extend((!self.operator.observer).then(|| if options.shard { "--shard" } else { "--leader-elect" }.into()));
        arguments.extend(options.watch_namespaces.iter().map(|namespace| format!("--watch-namespace={namespace}")));
        arguments.extend(options.target_namespaces.iter().map(|namespace| format!("--target-namespace={namespace}")));
        arguments.extend(options.namespace_selector.iter().map(|selector| format!("--namespace-selector={selector}")));
        arguments.extend((!options.selector.is_empty()).then(|| format!("--selector={}", options.selector)));
        arguments.extend((options.instance != "default").then(|| format!("--instance={}", options.instance)));
        arguments.extend(options.home_id.iter().map(|id| format!("--home-id={id}")));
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
            "labelSelector": {"matchLabels": self.site.labels()},
        });
        let user = self.fixed_user.then_some(65532);
        json!({"spec": {
            "replicas": if self.operator.observer { 1 } else { 2 },
            "selector": {"matchLabels": self.site.labels()},
            "template": {
                "metadata": {"labels": self.site.labels()},
                "spec": {
                    "serviceAccountName": self.site.name(),
                    "securityContext": {
                        "runAsNonRoot": true, "runAsUser": user, "runAsGroup": user,
                        "seccompProfile": {"type": "RuntimeDefault"},
                    },
                    "topologySpreadConstraints": [spread],
                    "containers": [container],
                },
            },
        }})
    }
}

/// Gives `rules` to the operator's ServiceAccount, in one namespace or across the cluster.
pub(super) fn role_with_binding(site: &Site, name: &str, namespace: Option<&str>, rules: Vec<Value>) -> [Value; 2] {
    let role = role(site, name, namespace, rules);
    let binding = binding(site, name, namespace, &role);
    [role, binding]
}

fn role(site: &Site, name: &str, namespace: Option<&str>, rules: Vec<Value>) -> Value {
    let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
    let mut role = site.object(&format!("{RBAC}/v1"), kind, namespace, json!({"rules": rules}));
    role["metadata"]["name"] = json!(name);
    role
}

fn binding(site: &Site, name: &str, namespace: Option<&str>, role: &Value) -> Value {
    let kind = if namespace.is_some() { "RoleBinding" } else { "ClusterRoleBinding" };
    let content = json!({
        "roleRef": {"apiGroup": RBAC, "kind": role["kind"], "name": role["metadata"]["name"]},
        "subjects": [{"kind": "ServiceAccount", "name": site.name(), "namespace": site.namespace}],
    });
    let mut binding = site.object(&format!("{RBAC}/v1"), kind, namespace, content);
    binding["metadata"]["name"] = json!(name);
    binding
}

/// The kubelet expands `$(NAME)` in arguments and variables.
pub(super) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

pub(super) fn yaml(objects: impl IntoIterator<Item = Value>) -> anyhow::Result<String> {
    let document = |mut object: Value| {
        drop_nulls(&mut object);
        Ok(format!("---\n{}", serde_saphyr::to_string(&object)?))
    };
    objects.into_iter().map(document).collect()
}

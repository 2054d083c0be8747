//! One installation of an operator, and what its objects have in common.

use serde_json::{Value, json};

use super::options::Options;
use crate::object::check_dns_label;

#[derive(Clone)]
pub(super) struct Site {
    pub operator: String,
    pub namespace: String,
    pub options: Options,
}

impl Site {
    pub fn new(operator: &str, namespace: &str, options: &Options) -> Self {
        Self { operator: operator.into(), namespace: namespace.into(), options: options.clone() }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        self.options.check().and(check_dns_label("namespace", &self.namespace)).map_err(anyhow::Error::msg)
    }

    /// What its objects are named.
    pub fn name(&self) -> String {
        self.options.installation(&self.operator)
    }

    /// Installations that need only Roles may have one name, so their own namespace tells their ClusterRoles apart.
    pub fn role_name(&self, purpose: &str) -> String {
        format!("{}:{}:{purpose}", self.name(), self.namespace)
    }

    pub fn labels(&self) -> Value {
        json!({"app.kubernetes.io/name": self.operator, "app.kubernetes.io/instance": self.options.instance})
    }

    pub fn object(&self, api_version: &str, kind: &str, namespace: Option<&str>, mut content: Value) -> Value {
        content["apiVersion"] = api_version.into();
        content["kind"] = kind.into();
        content["metadata"] = json!({"name": self.name(), "namespace": namespace, "labels": self.labels()});
        content
    }
}

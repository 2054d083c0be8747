//! Keeps a ConfigMap with a Greeting's text in the namespace that the Greeting names.

use k8s_openapi::api::core::v1::ConfigMap;
use reconcilia::prelude::*;

/// A text, and where it goes.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Greeting", namespaced)]
pub struct GreetingSpec {
    pub text: String,
    pub namespace: String,
}

struct Greetings;

impl Reconciler for Greetings {
    type Primary = Greeting;

    fn dependents(&self, flow: &Workflow<Self>) {
        flow.one("text", |greeting| ConfigMap {
            metadata: meta(&greeting.spec.namespace, &greeting.name_any()),
            data: Some([("text".into(), greeting.spec.text.clone())].into()),
            ..ConfigMap::default()
        });
    }
}

pub fn operator() -> Operator {
    Operator::new("{{project-name}}").crd::<Greeting>().reconcile(Greetings)
}
